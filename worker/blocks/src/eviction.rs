//! Which cached block is evicted next: the one that has gone unused for the longest.

/// The slots that are cached and not held, as a ring in order of their last use. Every operation
/// takes constant time.
pub(crate) struct EvictionOrder {
    /// One per slot, and then the anchor, which sits between the newest slot and the oldest.
    links: Vec<Links>,
}

#[derive(Clone, Copy)]
struct Links {
    older: usize,
    newer: usize,
}

impl EvictionOrder {
    pub fn new(capacity: usize) -> Self {
        let anchor = capacity;
        let alone = Links {
            older: anchor,
            newer: anchor,
        };
        Self {
            links: vec![alone; capacity + 1],
        }
    }

    /// Adds a slot whose last holder has just let go.
    pub fn insert(&mut self, slot: usize) {
        let anchor = self.anchor();
        let newest = self.links[anchor].older;
        self.links[slot] = Links {
            older: newest,
            newer: anchor,
        };
        self.links[newest].newer = slot;
        self.links[anchor].older = slot;
    }

    /// The slot must be in the order.
    pub fn remove(&mut self, slot: usize) {
        let Links { older, newer } = self.links[slot];
        self.links[older].newer = newer;
        self.links[newer].older = older;
    }

    /// Removes the slot that should be evicted, if there is any.
    pub fn pop(&mut self) -> Option<usize> {
        let oldest = self.links[self.anchor()].newer;
        if oldest == self.anchor() {
            return None;
        }
        self.remove(oldest);
        Some(oldest)
    }

    fn anchor(&self) -> usize {
        self.links.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_leave_in_the_order_of_their_last_insertion() {
        let mut order = EvictionOrder::new(4);
        for slot in [2, 0, 3, 1] {
            order.insert(slot);
        }
        order.remove(3);
        order.remove(2);
        order.insert(2);
        let popped: Vec<_> = std::iter::from_fn(|| order.pop()).collect();
        assert_eq!(popped, [0, 1, 2]);
    }
}
