//! Gives each request its eviction hint.

use std::time::Instant;

use baton_protocol::Tokens;
use baton_protocol::wire::EvictionHint;
use baton_routing::HashedPrompt;

use super::order::Order;
use super::shared::Fleet;

impl Fleet {
    /// `None` if nothing was hashed, which leaves the hint to the worker. The registry must not be
    /// locked.
    pub(super) fn eviction_hint(
        &self,
        order: &Order,
        hashed: &[HashedPrompt],
        is_first_attempt: bool,
    ) -> Option<EvictionHint> {
        // Always the same size, since a block's name depends on it.
        let prompt = hashed.iter().max_by_key(|prompt| prompt.block_size.get())?;
        // Another choice or a takeover repeats the prompt, and must not count as its reuse.
        if order.nth > 0 || !is_first_attempt {
            return Some(EvictionHint::default());
        }
        let revision = &order.request.revision;
        let now = Instant::now();
        let mut learner = revision.learner.lock();
        if learner.is_due(now) {
            let capacity = self.registry.lock().picker.capacity_tokens(revision.id);
            learner.update(capacity, now);
        }
        let length = Tokens(order.prompt.len());
        Some(learner.observe(&prompt.hashes, prompt.block_size, length, now))
    }
}
