//! When each block was last asked for, whether or not a cache still has it.

use hashbrown::HashMap;

use super::class::Class;

/// As many as fit a table of 6.3 MiB.
const GENERATION_ENTRIES: usize = (1 << 18) / 8 * 7;

/// A block's latest use.
#[derive(Clone, Copy)]
pub struct Use {
    /// In seconds.
    pub time: f64,
    pub class: Class,
    /// How many prompts have had the block, this one included.
    pub count: u8,
    /// Its share of the prompt's blocks of that class.
    pub weight: f32,
}

/// Two generations. When the newer is full, the older is forgotten.
#[derive(Default)]
pub struct History {
    newer: HashMap<u64, Use>,
    older: HashMap<u64, Use>,
    newer_since: f64,
    older_since: f64,
}

impl History {
    pub fn take(&mut self, key: u64) -> Option<Use> {
        self.newer.remove(&key).or_else(|| self.older.remove(&key))
    }

    pub fn insert(&mut self, key: u64, latest: Use) {
        if self.newer.len() == GENERATION_ENTRIES {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.older_since = self.newer_since;
            self.newer_since = latest.time;
        }
        self.newer.insert(key, latest);
    }

    /// Uses before this time have been forgotten.
    pub fn start(&self) -> f64 {
        self.older_since
    }
}
