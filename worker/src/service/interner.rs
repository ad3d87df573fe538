//! Keeps one copy of a large value that many requests carry.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;

/// By the digest of each value's bytes.
pub struct Interner<T: ?Sized>(Mutex<HashMap<blake3::Hash, Arc<T>>>);

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: ?Sized> Interner<T> {
    /// Returns the copy that other requests hold, or else the one that `make` gives.
    pub fn intern(&self, digest: blake3::Hash, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let mut values = self.0.lock();
        if let Some(shared) = values.get(&digest) {
            return shared.clone();
        }
        values.retain(|_, value| Arc::strong_count(value) > 1);
        values.entry(digest).or_insert_with(make).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_values_are_shared_and_unused_ones_are_dropped() {
        let interner = Interner::<str>::default();
        let intern = |text: &str| interner.intern(blake3::hash(text.as_bytes()), || text.into());
        let first = intern("a");
        assert!(Arc::ptr_eq(&first, &intern("a")));
        let unused = Arc::downgrade(&intern("b"));
        assert_eq!(&*intern("c"), "c");
        assert!(unused.upgrade().is_none());
        assert!(Arc::ptr_eq(&first, &intern("a")));
    }
}
