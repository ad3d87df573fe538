//! Eviction hints for requests that bring none. A router that has one worker hashes nothing, and
//! that worker sees every turn. A router of the first release gives no hints at all.

use std::time::Instant;

use baton_blocks::tiers::Level;
use baton_protocol::{BlockHash, Blocks, Tokens, wire};
use baton_routing::{PerTier, ReuseLearner};

use super::Store;

impl Store {
    pub fn own_hint(&self, hashes: &[BlockHash], prompt: Tokens) -> wire::EvictionHint {
        let now = Instant::now();
        let mut learner = self.learner.lock();
        let learner = learner.get_or_insert_with(|| ReuseLearner::new(now));
        if learner.is_due(now) {
            learner.update(self.capacity_tokens(), now);
        }
        learner.observe(hashes, self.block_size, prompt, now)
    }

    fn capacity_tokens(&self) -> PerTier<u64> {
        let statuses = self.tiers.statuses();
        let blocks_of = |level| {
            let status = statuses.iter().find(|status| status.level == level);
            status.map_or(0, |status| status.capacity)
        };
        let blocks = PerTier {
            device: self.device.capacity(),
            host: blocks_of(Level::Host),
            disk: blocks_of(Level::Disk),
        };
        blocks.map(|blocks| self.block_size.tokens_in(Blocks(*blocks)).0 as u64)
    }
}
