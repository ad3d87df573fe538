//! A cache's accounts: which block each slot has, and who holds it. There are no bytes or locks
//! here.

use baton_protocol::{BlockHash, Rank};
use hashbrown::HashMap;

use crate::eviction::EvictionOrder;

/// A change to the set of cached blocks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Change {
    Stored(BlockHash),
    Removed(BlockHash),
}

/// How long a named block can be found.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Retention {
    /// Until it is evicted. Only such blocks are announced.
    Cached,
    WhileHeld,
}

#[derive(Clone, Copy)]
struct Name {
    hash: BlockHash,
    retention: Retention,
}

#[derive(Clone, Default)]
struct Slot {
    references: u32,
    name: Option<Name>,
}

impl Slot {
    fn is_cached(&self) -> bool {
        self.name
            .is_some_and(|name| name.retention == Retention::Cached)
    }
}

/// Each slot is free, or held, or evictable.
pub(crate) struct SlotTable {
    slots: Vec<Slot>,
    /// The last is used first.
    free: Vec<usize>,
    held: usize,
    evictable: EvictionOrder,
    by_hash: HashMap<BlockHash, usize>,
    listener: Box<dyn FnMut(Change) + Send>,
}

impl SlotTable {
    pub fn new(capacity: usize, listener: Box<dyn FnMut(Change) + Send>) -> Self {
        Self {
            slots: vec![Slot::default(); capacity],
            free: (0..capacity).rev().collect(),
            held: 0,
            evictable: EvictionOrder::new(capacity),
            by_hash: HashMap::new(),
            listener,
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn contains(&self, hash: BlockHash) -> bool {
        self.by_hash.contains_key(&hash)
    }

    /// Holds a slot with no block in it, evicting one if need be. Not all slots may be held.
    pub fn acquire_empty(&mut self) -> usize {
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None => {
                let slot = self.evictable.pop().expect("some slot is not held");
                self.remove_name(slot);
                slot
            }
        };
        self.evictable.reset(slot);
        self.slots[slot].references = 1;
        self.held += 1;
        slot
    }

    /// Holds the slot that has this block.
    pub fn acquire(&mut self, hash: BlockHash) -> Option<usize> {
        let slot = *self.by_hash.get(&hash)?;
        if self.slots[slot].references == 0 {
            self.evictable.remove(slot);
            self.held += 1;
        }
        self.slots[slot].references += 1;
        Some(slot)
    }

    /// The slot must be held already.
    pub fn add_reference(&mut self, slot: usize) {
        self.slots[slot].references += 1;
    }

    /// The slot must be held.
    pub fn raise(&mut self, slot: usize, rank: Rank) {
        self.evictable.raise(slot, rank);
    }

    pub fn release(&mut self, slot: usize) {
        self.slots[slot].references -= 1;
        if self.slots[slot].references > 0 {
            return;
        }
        self.held -= 1;
        if self.slots[slot].is_cached() {
            self.evictable.insert(slot);
        } else {
            self.remove_name(slot);
            self.free.push(slot);
        }
    }

    /// The slot must be held and have no name, and no other slot may have this one.
    pub fn set_name(&mut self, slot: usize, hash: BlockHash, retention: Retention) {
        self.by_hash.insert(hash, slot);
        self.slots[slot].name = Some(Name { hash, retention });
        if retention == Retention::Cached {
            (self.listener)(Change::Stored(hash));
        }
    }

    pub fn forget(&mut self, hash: BlockHash) {
        if let Some(&slot) = self.by_hash.get(&hash) {
            self.forget_slot(slot);
        }
    }

    pub fn forget_all(&mut self) {
        // Backwards, so that the first slots are used again first.
        for slot in (0..self.slots.len()).rev() {
            self.forget_slot(slot);
        }
    }

    fn forget_slot(&mut self, slot: usize) {
        if self.slots[slot].is_cached() && self.slots[slot].references == 0 {
            self.evictable.remove(slot);
            self.free.push(slot);
        }
        self.remove_name(slot);
    }

    fn remove_name(&mut self, slot: usize) {
        let Some(name) = self.slots[slot].name.take() else {
            return;
        };
        self.by_hash.remove(&name.hash);
        if name.retention == Retention::Cached {
            (self.listener)(Change::Removed(name.hash));
        }
    }
}
