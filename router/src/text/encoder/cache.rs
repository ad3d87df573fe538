//! The ids of recent segments of text. A conversation sends its history again with every turn.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;

/// Of each of the two generations.
const GENERATION_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 96;
/// Shorter segments are encoded as fast as they are looked up.
const SHORTEST: usize = 128;

type Key = [u8; 32];

#[derive(Default)]
pub struct SegmentCache(Mutex<Generations>);

/// When the young one is full the old one is dropped, so whatever was used lately stays.
#[derive(Default)]
struct Generations {
    young: HashMap<Key, Arc<[u32]>>,
    young_bytes: usize,
    old: HashMap<Key, Arc<[u32]>>,
}

impl SegmentCache {
    /// `None` for a segment that is not worth keeping. No text is kept.
    pub fn key(tenant: &str, segment: &str) -> Option<Key> {
        (segment.len() >= SHORTEST).then(|| {
            blake3::keyed_hash(
                blake3::hash(tenant.as_bytes()).as_bytes(),
                segment.as_bytes(),
            )
            .into()
        })
    }

    pub fn get(&self, key: Key) -> Option<Arc<[u32]>> {
        let mut generations = self.0.lock();
        generations.young.get(&key).cloned().or_else(|| {
            let ids = generations.old.remove(&key)?;
            generations.insert(key, ids.clone());
            Some(ids)
        })
    }

    pub fn insert(&self, key: Key, ids: Arc<[u32]>) {
        self.0.lock().insert(key, ids);
    }
}

impl Generations {
    fn insert(&mut self, key: Key, ids: Arc<[u32]>) {
        self.young_bytes += ENTRY_BYTES + size_of_val(&*ids);
        self.young.insert(key, ids);
        if self.young_bytes > GENERATION_BYTES {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let cache = SegmentCache::default();
        for filler in 0..=40 {
            cache.insert([filler; 32], vec![0; GENERATION_BYTES / 32].into());
            assert!(cache.get([0; 32]).is_some());
        }
        assert!(cache.get([1; 32]).is_none() && cache.get([40; 32]).is_some());
        assert_ne!(
            SegmentCache::key("a", &"x".repeat(200)),
            SegmentCache::key("b", &"x".repeat(200))
        );
    }
}
