//! Fills a request's blocks from wherever they are, nearest first. Any failure leaves the rest to
//! be computed.

use std::time::{Duration, Instant};

use baton_blocks::tiers::Level;
use baton_blocks::transfer::{Origin, Peer, Pull, Pulled, TransferError};
use baton_protocol::wire::Source;
use baton_protocol::{BlockHash, Blocks, Identity, Ticket, Tokens};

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
        if fetch.prefill.is_some() && fetch.needs_prefill() {
            self.pull_from_prefill(fetch).await;
        } else {
            fetch.prefill = None;
            self.load(fetch, Level::SharedPool).await;
        }
    }

    /// Pulls all that is missing from the fetch's prefill, and looks in no tier.
    pub async fn pull_from_prefill(&self, fetch: &mut Fetch) {
        if let Some(prefill) = fetch.prefill.take() {
            let until = Blocks(fetch.hashes.len());
            self.pull(fetch, &prefill, until, None).await;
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
        match self.ask_for_note(prefill, &pull).await {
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
        self.ask_for_note(prefill, &pull).await
    }

    async fn ask_for_note(&self, prefill: &Source, pull: &Pull) -> Result<Vec<u8>, TransferError> {
        let ask = async |peer: &Peer| peer.connect(pull).await?.receive_note().await;
        let peer = self.peer(prefill);
        let outcome = ask(&peer).await;
        match peer.for_a_second_try(&outcome) {
            Some(peer) => ask(&peer).await,
            None => outcome,
        }
    }

    /// Loads from this worker's tiers, down to `farthest`.
    async fn load(&self, fetch: &mut Fetch, farthest: Level) {
        let prompt = fetch.hashes[..fetch.reusable.0].to_vec();
        let present = fetch.present().0;
        let compute_time = self.block_compute_time();
        let destination = fetch.destination();
        let loading = self
            .tiers
            .load(&prompt, present, destination, farthest, compute_time);
        for level in loading.await {
            fetch.mark_filled();
            let reused_tokens = match level {
                Level::Host => &mut fetch.reuse.host,
                Level::Disk => &mut fetch.reuse.disk,
                Level::SharedPool => &mut fetch.reuse.pool,
            };
            *reused_tokens += self.block_size.get() as u32;
        }
    }

    async fn pull_from_peer(&self, fetch: &mut Fetch, peer: &Source) {
        let until = fetch.reusable.min(Blocks(peer.blocks as usize));
        let missing = until.0.saturating_sub(fetch.present().0);
        let limit = self.block_compute_time() * missing as u32 + PEER_PULL_MARGIN;
        self.pull(fetch, peer, until, Some(limit)).await;
    }

    /// A prefill worker may have another cache identity, if its blocks are regrouped here.
    fn peer(&self, source: &Source) -> Peer {
        let identity = source.identity[..]
            .try_into()
            .map_or(self.identity, Identity);
        self.endpoint.peer(&source.address, identity)
    }

    /// Pulls what is missing of the first `until` blocks, within the `limit`. Returns whether the
    /// other worker is sound, even if it lacked some of them.
    pub(super) async fn pull(
        &self,
        fetch: &mut Fetch,
        source: &Source,
        until: Blocks,
        limit: Option<Duration>,
    ) -> bool {
        let started = Instant::now();
        let first = fetch.present().0;
        let pull = Pull {
            lease: Ticket::from_optional_field(source.lease),
            hashes: fetch.hashes[..until.0].to_vec(),
            skip: first,
            can_map: true,
            ..Pull::default()
        };
        let peer = self.peer(source);
        let pulling = self.endpoint.pull(&peer, pull, fetch.destination(), limit);
        let Pulled {
            origins,
            error,
            took,
            is_mapped,
        } = pulling.await;
        let blocks = origins.len();
        tracing::debug!(from = source.address, blocks, ?took, is_mapped, "pulled");

        for (index, origin) in (first..).zip(origins) {
            fetch.mark_filled();
            if origin == Origin::Reused && index < fetch.reusable.0 {
                fetch.reuse.peer += self.block_size.get() as u32;
            }
            self.reporter.count_received_block();
        }
        let tokens = self.block_size.tokens_in(Blocks(blocks));
        match error {
            None if blocks == 0 => true,
            None => {
                let time_left = limit.map(|limit| limit.saturating_sub(started.elapsed()));
                self.account_for_transfer(tokens, took, time_left).await;
                true
            }
            Some(error) => {
                // Otherwise a path that is always too slow would never be known as slow.
                if blocks > 0 && matches!(error, TransferError::Late) {
                    self.learn_transfer_rate(tokens, took);
                }
                self.note_failed_pull(source, &error)
            }
        }
    }

    /// Returns whether the other worker is sound.
    fn note_failed_pull(&self, source: &Source, error: &TransferError) -> bool {
        match error {
            TransferError::Missing => {
                tracing::debug!(from = source.address, "some blocks were no longer there");
                return true;
            }
            TransferError::Corrupt => self.reporter.count_rejected_block(),
            _ => {}
        }
        tracing::warn!(
            from = source.address,
            %error,
            "computing the blocks that a pull did not bring"
        );
        false
    }

    async fn account_for_transfer(&self, tokens: Tokens, took: Duration, limit: Option<Duration>) {
        if self.device.block_bytes() > 0 {
            return self.learn_transfer_rate(tokens, took);
        }
        // The Simulated engine moves no bytes, so it waits for as long as they would take.
        let seconds = self.reporter.transfer_token_seconds() * tokens.0 as f64;
        let wait = Duration::from_secs_f64(seconds).min(limit.unwrap_or(Duration::MAX));
        tokio::time::sleep(wait).await;
    }

    fn learn_transfer_rate(&self, tokens: Tokens, took: Duration) {
        let estimate = self.reporter.transfer_token_seconds();
        let measured = took.as_secs_f64() / tokens.0 as f64;
        let learned = estimate + (measured - estimate) * TRANSFER_LEARNING_RATE;
        self.reporter.set_transfer_token_seconds(learned);
    }
}
