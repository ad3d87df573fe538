//! The blocks that routers have been told of, tier by tier.

use baton_blocks::Change;
use baton_protocol::wire::{BlockChange, Tier};
use baton_protocol::{BlockHash, Blocks};
use hashbrown::HashSet;

/// A router applies one part of a snapshot at a time, while placement waits.
const HASHES_PER_SNAPSHOT_PART: usize = 8192;

#[derive(Default)]
pub struct Inventory([TierInventory; Tier::ALL.len()]);

#[derive(Default)]
struct TierInventory {
    hashes: HashSet<BlockHash>,
    /// The XOR of the hashes' short forms, by which a router checks its copy.
    digest: u64,
}

/// How many blocks each tier holds.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct CachedBlocks {
    pub device: Blocks,
    pub host: Blocks,
    pub disk: Blocks,
}

impl Inventory {
    /// Returns the changes that altered anything, in order, with neighbours of one kind merged.
    pub fn apply(&mut self, changes: Vec<(Tier, Change)>) -> Vec<BlockChange> {
        let mut runs: Vec<BlockChange> = Vec::new();
        for (tier, change) in changes {
            let inventory = &mut self.0[tier as usize];
            let (Change::Stored(hash) | Change::Removed(hash)) = change;
            let removed = matches!(change, Change::Removed(_));
            let is_altered = if removed {
                inventory.hashes.remove(&hash)
            } else {
                inventory.hashes.insert(hash)
            };
            if !is_altered {
                continue;
            }
            inventory.digest ^= hash.short();
            match runs.last_mut() {
                Some(run) if run.tier() == tier && run.removed == removed => {
                    run.hashes.extend(hash.0);
                }
                _ => runs.push(BlockChange {
                    tier: tier.into(),
                    removed,
                    hashes: hash.0.to_vec(),
                }),
            }
        }
        runs
    }

    pub fn snapshot(&self) -> Vec<BlockChange> {
        let mut parts = Vec::new();
        for (tier, inventory) in Tier::ALL.into_iter().zip(&self.0) {
            let hashes: Vec<_> = inventory.hashes.iter().map(|hash| hash.0).collect();
            for part in hashes.chunks(HASHES_PER_SNAPSHOT_PART) {
                parts.push(BlockChange {
                    tier: tier.into(),
                    removed: false,
                    hashes: part.concat(),
                });
            }
        }
        parts
    }

    pub fn digests(&self) -> Vec<u64> {
        self.0.iter().map(|tier| tier.digest).collect()
    }

    pub fn count(&self) -> CachedBlocks {
        let blocks_in = |tier: Tier| Blocks(self.0[tier as usize].hashes.len());
        CachedBlocks {
            device: blocks_in(Tier::Device),
            host: blocks_in(Tier::Host),
            disk: blocks_in(Tier::Disk),
        }
    }
}
