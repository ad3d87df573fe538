//! Fills a request's blocks from wherever they are, nearest first. Any failure leaves the rest to
//! be computed.

use std::time::Duration;

use baton_blocks::tiers::Level;
use baton_blocks::transfer::{Origin, Pull, Receiver, SILENCE_LIMIT, TransferError};
use baton_protocol::wire::Source;
use baton_protocol::{BlockHash, Blocks, Ticket, Tokens};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Store;
use crate::fetch::Fetch;

/// A pull from a peer's cache ends when it has taken this much longer than computing would have.
const PEER_PULL_MARGIN: Duration = Duration::from_millis(250);
/// How far one transfer moves the estimate of their speed.
const TRANSFER_LEARNING_RATE: f64 = 0.25;

impl Store {
    pub async fn fill(&self, fetch: &mut Fetch) {
        self.load(fetch, Level::Disk).await;
        if let Some(peer) = fetch.peer.take() {
            self.pull_from_peer(fetch, &peer).await;
        }
        // A prefill worker looks in the shared pool itself.
        if let Some(prefill) = fetch.prefill.take()
            && fetch.needs_prefill()
        {
            self.pull(fetch, &prefill, Blocks(fetch.hashes.len())).await;
        } else {
            self.load(fetch, Level::SharedPool).await;
        }
    }

    /// How many of the prompt's leading blocks there will be, once the lower tiers have added
    /// theirs to the `present` ones.
    pub async fn reach(&self, prompt: &[BlockHash], present: Blocks) -> Blocks {
        Blocks(self.tiers.reach(prompt, present.0).await)
    }

    /// Returns when the prefill has its blocks and is running, or else false if it cannot be relied
    /// on.
    ///
    /// A decode calls this before it takes any blocks. If it held them for a prefill that was still
    /// queued, that prefill could in turn be waiting for blocks leased to a decode queued here.
    pub async fn await_prefill_start(&self, prefill: &Source) -> bool {
        let pull = Pull {
            lease: Ticket::from_optional_field(prefill.lease),
            awaits_start: true,
            ..Pull::default()
        };
        let started = async { self.connect(prefill, &pull).await?.receive_note().await };
        match started.await {
            // An older worker refuses the question, but still answers the pull.
            Ok(_) | Err(TransferError::Refused) => true,
            Err(TransferError::Missing) => {
                tracing::debug!(
                    from = prefill.address,
                    "the prefill was refused or given up"
                );
                false
            }
            Err(error) => {
                tracing::warn!(
                    from = prefill.address,
                    %error,
                    "computing a prompt whose prefill worker has failed"
                );
                false
            }
        }
    }

    /// What a prefill that hands over by its own means has to tell, once it is complete.
    pub async fn read_note(&self, prefill: &Source) -> Result<Vec<u8>, TransferError> {
        let pull = Pull {
            lease: Ticket::from_optional_field(prefill.lease),
            ..Pull::default()
        };
        self.connect(prefill, &pull).await?.receive_note().await
    }

    /// Loads from this worker's tiers, down to `farthest`.
    async fn load(&self, fetch: &mut Fetch, farthest: Level) {
        loop {
            let prompt = &fetch.hashes[..fetch.reusable.0];
            let present = fetch.present();
            let room = fetch.empty.len();
            let compute_time = self.block_compute_time();
            let loaded = self
                .tiers
                .load(prompt, present.0, &mut fetch.empty, farthest, compute_time)
                .await;
            // With a sink the same few blocks are filled again and again.
            let ran_out_of_room = room > 0 && loaded.len() == room;
            for (level, block) in loaded {
                fetch.empty.push_front(block);
                if !fetch.mark_filled() {
                    return;
                }
                let reused_tokens = match level {
                    Level::Host => &mut fetch.reuse.host,
                    Level::Disk => &mut fetch.reuse.disk,
                    Level::SharedPool => &mut fetch.reuse.pool,
                };
                *reused_tokens += self.block_size.get() as u32;
            }
            if !ran_out_of_room {
                return;
            }
        }
    }

    async fn pull_from_peer(&self, fetch: &mut Fetch, peer: &Source) {
        let until = fetch.reusable.min(Blocks(peer.blocks as usize));
        let missing = until.0.saturating_sub(fetch.present().0);
        let limit = self.block_compute_time() * missing as u32 + PEER_PULL_MARGIN;
        if timeout(limit, self.pull(fetch, peer, until)).await.is_err() {
            tracing::warn!(
                from = peer.address,
                "computing the blocks that a pull did not bring in time"
            );
        }
    }

    async fn connect(
        &self,
        source: &Source,
        pull: &Pull,
    ) -> Result<Receiver<TcpStream>, TransferError> {
        let stream = timeout(SILENCE_LIMIT, TcpStream::connect(&source.address)).await??;
        stream.set_nodelay(true)?;
        Receiver::request(stream, &self.token, self.identity, pull).await
    }

    /// Pulls what is missing of the first `until` blocks. Returns whether the other worker is
    /// sound, even if it lacked some of them.
    pub(super) async fn pull(&self, fetch: &mut Fetch, source: &Source, until: Blocks) -> bool {
        if fetch.present() >= until || fetch.empty.is_empty() {
            return true;
        }
        match self.try_pull(fetch, source, until).await {
            Ok(()) => true,
            Err(TransferError::Missing) => {
                tracing::debug!(from = source.address, "some blocks were no longer there");
                true
            }
            Err(error) => {
                if matches!(error, TransferError::Corrupt) {
                    self.reporter.count_rejected_block();
                }
                tracing::warn!(
                    from = source.address,
                    %error,
                    "computing the blocks that a pull did not bring"
                );
                false
            }
        }
    }

    async fn try_pull(
        &self,
        fetch: &mut Fetch,
        source: &Source,
        until: Blocks,
    ) -> Result<(), TransferError> {
        let pull = Pull {
            lease: Ticket::from_optional_field(source.lease),
            hashes: fetch.hashes[..until.0].to_vec(),
            skip: fetch.present().0,
            can_map: self.device.gpu_memory().is_some(),
            awaits_start: false,
        };
        let mut receiver = self.connect(source, &pull).await?;
        let is_mapped = receiver.consider_offer(&pull, &self.device).await?;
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
            if origin == Origin::Reused && index < fetch.reusable.0 {
                fetch.reuse.peer += self.block_size.get() as u32;
            }
            self.reporter.count_received_block();
        }
        let tokens = self.block_size.tokens_in(Blocks(until.0 - pull.skip));
        self.account_for_transfer(tokens, receiver.busy).await;
        Ok(())
    }

    async fn account_for_transfer(&self, tokens: Tokens, took: Duration) {
        let tokens = tokens.0 as f64;
        let estimate = self.reporter.transfer_token_seconds();
        if self.device.block_bytes() == 0 {
            // The Simulated engine moves no bytes, so it waits for as long as they would take.
            tokio::time::sleep(Duration::from_secs_f64(estimate * tokens)).await;
        } else {
            let measured = took.as_secs_f64() / tokens;
            let learned = estimate + (measured - estimate) * TRANSFER_LEARNING_RATE;
            self.reporter.set_transfer_token_seconds(learned);
        }
    }
}
