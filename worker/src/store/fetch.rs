//! Fills a request's blocks from wherever they are. Any failure leaves the rest to be computed.

use std::time::Duration;

use baton_blocks::transfer::{Origin, Pull, Receiver, SILENCE_LIMIT, TransferError};
use baton_protocol::wire::Source;
use tokio::net::TcpStream;

use super::Store;
use crate::scheduler::Fetch;

impl Store {
    pub async fn fill(&self, fetch: &mut Fetch) {
        if let Some(peer) = fetch.peer.take() {
            self.pull(fetch, &peer, fetch.reusable.min(peer.blocks as usize)).await;
        }
        if let Some(prefill) = fetch.prefill.take() {
            self.pull(fetch, &prefill, fetch.hashes.len()).await;
        }
    }

    async fn pull(&self, fetch: &mut Fetch, source: &Source, until: usize) {
        if fetch.present >= until {
            return;
        }
        match self.try_pull(fetch, source, until).await {
            Ok(()) => {}
            Err(TransferError::Missing) => tracing::debug!(from = source.address, "some blocks were no longer there"),
            Err(error) => {
                self.0
                    .state
                    .count(|totals| totals.rejected_blocks += u64::from(matches!(error, TransferError::Corrupt)));
                tracing::warn!(from = source.address, %error, "computing the blocks that a pull did not bring");
            }
        }
    }

    async fn try_pull(&self, fetch: &mut Fetch, source: &Source, until: usize) -> Result<(), TransferError> {
        let stream = tokio::time::timeout(SILENCE_LIMIT, TcpStream::connect(&source.address)).await??;
        stream.set_nodelay(true)?;
        let pull = Pull { lease: source.lease, hashes: fetch.hashes[..until].to_vec(), skip: fetch.present };
        let mut receiver = Receiver::request(stream, &self.0.token, self.0.identity, &pull).await?;
        for hash in &pull.hashes[pull.skip..] {
            let origin = receiver.receive(*hash, fetch.next_block()).await?;
            if origin == Origin::Reused && fetch.present < fetch.reusable {
                fetch.reuse.peer += self.0.block_size as u32;
            }
            fetch.present += 1;
            self.0.state.count(|totals| totals.received_blocks += 1);
        }
        let tokens = ((until - pull.skip) * self.0.block_size) as f64;
        if self.0.device.block_bytes() == 0 {
            // The Simulated engine moves no bytes, so it waits for as long as they would take.
            let seconds = self.0.state.with_rates(|rates| rates.transfer_token_seconds) * tokens;
            tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
        } else {
            self.0
                .state
                .with_rates(|rates| blend(&mut rates.transfer_token_seconds, receiver.busy.as_secs_f64() / tokens));
        }
        Ok(())
    }
}

fn blend(rate: &mut f64, measured: f64) {
    *rate += (measured - *rate) / 4.0;
}
