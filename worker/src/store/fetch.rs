//! Fills a request's blocks from wherever they are, nearest first. Any failure leaves the rest to be computed.

use std::time::Duration;

use baton_blocks::tiers::Level;
use baton_blocks::transfer::{Origin, Pull, Receiver, SILENCE_LIMIT, TransferError};
use baton_protocol::BlockHash;
use baton_protocol::wire::Source;
use tokio::net::TcpStream;

use super::Store;
use crate::scheduler::Fetch;

/// A pull from a peer's cache ends when it has taken this much longer than computing would have.
const PEER_PATIENCE: Duration = Duration::from_millis(250);

impl Store {
    pub async fn fill(&self, fetch: &mut Fetch) {
        self.load(fetch, Level::Disk).await;
        if let Some(peer) = fetch.peer.take() {
            let until = fetch.reusable.min(peer.blocks as usize);
            let deadline = self.recompute_time() * until.saturating_sub(fetch.present()) as u32
                + PEER_PATIENCE;
            if tokio::time::timeout(deadline, self.pull(fetch, &peer, until))
                .await
                .is_err()
            {
                tracing::warn!(
                    from = peer.address,
                    "computing the blocks that a pull did not bring in time"
                );
            }
        }
        // A prefill worker looks in the shared pool itself.
        match fetch.prefill.take() {
            Some(prefill) if fetch.needs_prefill() => {
                _ = self.pull(fetch, &prefill, fetch.hashes.len()).await
            }
            _ => self.load(fetch, Level::SharedPool).await,
        }
    }

    /// How many of the prompt's blocks the lower tiers are expected to bring it to.
    pub async fn reach(&self, prompt: &[BlockHash], present: usize) -> usize {
        self.0.tiers.reach(prompt, present).await
    }

    /// What a prefill that hands over by its own means has to tell, once it is complete.
    pub async fn read_note(&self, prefill: &Source) -> Result<Vec<u8>, TransferError> {
        self.connect(
            prefill,
            &Pull {
                lease: prefill.lease,
                ..Pull::default()
            },
        )
        .await?
        .receive_note()
        .await
    }

    async fn load(&self, fetch: &mut Fetch, farthest: Level) {
        loop {
            let (prompt, present, room) = (
                &fetch.hashes[..fetch.reusable],
                fetch.present(),
                fetch.empty.len(),
            );
            let loaded = self
                .0
                .tiers
                .load(
                    prompt,
                    present,
                    &mut fetch.empty,
                    farthest,
                    self.recompute_time(),
                )
                .await;
            let ran_out_of_room = room > 0 && loaded.len() == room;
            for (level, block) in loaded {
                fetch.empty.push_front(block);
                if !fetch.mark_filled() {
                    return;
                }
                *match level {
                    Level::Host => &mut fetch.reuse.host,
                    Level::Disk => &mut fetch.reuse.disk,
                    Level::SharedPool => &mut fetch.reuse.pool,
                } += self.0.block_size as u32;
            }
            if !ran_out_of_room {
                return;
            }
        }
    }

    async fn connect(
        &self,
        source: &Source,
        pull: &Pull,
    ) -> Result<Receiver<TcpStream>, TransferError> {
        let stream =
            tokio::time::timeout(SILENCE_LIMIT, TcpStream::connect(&source.address)).await??;
        stream.set_nodelay(true)?;
        Receiver::request(stream, &self.0.token, self.0.identity, pull).await
    }

    /// Returns whether the other worker is sound, even if it lacked some blocks.
    pub(super) async fn pull(&self, fetch: &mut Fetch, source: &Source, until: usize) -> bool {
        if fetch.present() >= until || fetch.empty.is_empty() {
            return true;
        }
        match self.try_pull(fetch, source, until).await {
            Ok(()) => {}
            Err(TransferError::Missing) => {
                tracing::debug!(from = source.address, "some blocks were no longer there")
            }
            Err(error) => {
                let is_damage = matches!(error, TransferError::Corrupt);
                self.0
                    .publisher
                    .count(|totals| totals.rejected_blocks += u64::from(is_damage));
                tracing::warn!(from = source.address, %error, "computing the blocks that a pull did not bring");
                return false;
            }
        }
        true
    }

    async fn try_pull(
        &self,
        fetch: &mut Fetch,
        source: &Source,
        until: usize,
    ) -> Result<(), TransferError> {
        let can_map = self.0.device.gpu_memory().is_some();
        let pull = Pull {
            lease: source.lease,
            hashes: fetch.hashes[..until].to_vec(),
            skip: fetch.present(),
            can_map,
        };
        let mut receiver = self.connect(source, &pull).await?;
        let is_mapped = receiver.consider_offer(&pull, &self.0.device).await?;
        tracing::debug!(from = source.address, is_mapped, "pulling");
        for (index, hash) in pull.hashes.iter().enumerate().skip(pull.skip) {
            // A stalled read may have kept some of the request's blocks.
            let Some(block) = fetch.empty.front_mut() else {
                return Ok(());
            };
            let origin = receiver.receive_block(*hash, block).await?;
            if !fetch.mark_filled() {
                return Ok(());
            }
            if origin == Origin::Reused && index < fetch.reusable {
                fetch.reuse.peer += self.0.block_size as u32;
            }
            self.0.publisher.count(|totals| totals.received_blocks += 1);
        }
        let tokens = ((until - pull.skip) * self.0.block_size) as f64;
        if self.0.device.block_bytes() == 0 {
            // The Simulated engine moves no bytes, so it waits for as long as they would take.
            let seconds = self
                .0
                .publisher
                .with_rates(|rates| rates.transfer_token_seconds)
                * tokens;
            tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        } else {
            let measured = receiver.busy.as_secs_f64() / tokens;
            self.0
                .publisher
                .with_rates(|rates| blend(&mut rates.transfer_token_seconds, measured));
        }
        Ok(())
    }
}

fn blend(rate: &mut f64, measured: f64) {
    *rate += (measured - *rate) / 4.0;
}
