//! In a worker that spans nodes, each member keeps its own part of a block in its own tiers. The
//! worker holds the block only while all of them do.

use baton_blocks::Change;
use baton_protocol::BlockHash;
use baton_protocol::wire::Tier;
use hashbrown::HashMap;

/// Sets of members have one bit for each, and the leader's is the lowest.
pub struct Parts {
    all_members: u64,
    holders: HashMap<(Tier, BlockHash), u64>,
}

impl Parts {
    pub fn new(followers: usize) -> Self {
        Self {
            all_members: u64::MAX >> (u64::BITS as usize - 1 - followers),
            holders: HashMap::new(),
        }
    }

    /// Turns one member's changes into the worker's.
    pub fn apply(
        &mut self,
        member: usize,
        mut changes: Vec<(Tier, Change)>,
    ) -> Vec<(Tier, Change)> {
        if self.all_members > 1 {
            // The engine keeps the device's blocks alike on all nodes.
            changes
                .retain(|&(tier, change)| tier == Tier::Device || self.note(member, tier, change));
        }
        changes
    }

    /// Returns whether it changes what the worker holds.
    fn note(&mut self, member: usize, tier: Tier, change: Change) -> bool {
        let (Change::Stored(hash) | Change::Removed(hash)) = change;
        let before = self.holders.remove(&(tier, hash)).unwrap_or(0);
        let after = match change {
            Change::Stored(_) => before | 1 << member,
            Change::Removed(_) => before & !(1 << member),
        };
        if after != 0 {
            self.holders.insert((tier, hash), after);
        }
        (before == self.all_members) != (after == self.all_members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: Change = Change::Stored(BlockHash([1; 16]));
    const REMOVED: Change = Change::Removed(BlockHash([1; 16]));

    #[test]
    fn a_block_is_held_only_while_every_member_has_its_part_in_that_tier() {
        let mut parts = Parts::new(2);
        let mut passes =
            |member, tier, change| !parts.apply(member, vec![(tier, change)]).is_empty();
        assert!(passes(0, Tier::Device, STORED));
        assert!(!passes(0, Tier::Host, STORED));
        assert!(!passes(1, Tier::Host, STORED));
        assert!(!passes(1, Tier::Host, STORED));
        assert!(!passes(2, Tier::Disk, STORED));
        assert!(passes(2, Tier::Host, STORED));
        assert!(passes(1, Tier::Host, REMOVED));
        assert!(!passes(0, Tier::Host, REMOVED));
        assert!(!passes(1, Tier::Host, STORED));
        assert!(passes(0, Tier::Host, STORED));
    }

    #[test]
    fn the_largest_group_has_a_bit_for_each_member() {
        let followers = usize::from(baton_crds::MAX_NODES) - 1;
        let mut parts = Parts::new(followers);
        let passed = (0..=followers).map(|member| parts.apply(member, vec![(Tier::Host, STORED)]));
        assert_eq!(
            passed.into_iter().position(|changes| !changes.is_empty()),
            Some(followers)
        );
    }
}
