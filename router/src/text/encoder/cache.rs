//! The ids of recent segments of text. A conversation sends its history again with every turn.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;

/// Of each of the two generations.
const GENERATION_BYTES: usize = 8 << 20;
/// What an entry takes beside its ids.
const ENTRY_OVERHEAD_BYTES: usize = 96;
/// Shorter segments are encoded as fast as they are looked up.
const MIN_SEGMENT_BYTES: usize = 128;

/// A digest, so that no text is kept.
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
    /// `None` for a segment that is not worth keeping.
    pub fn key(tenant: &str, segment: &str) -> Option<Key> {
        if segment.len() < MIN_SEGMENT_BYTES {
            return None;
        }
        let tenant_key = blake3::hash(tenant.as_bytes());
        Some(blake3::keyed_hash(tenant_key.as_bytes(), segment.as_bytes()).into())
    }

    pub fn get(&self, key: Key) -> Option<Arc<[u32]>> {
        let mut generations = self.0.lock();
        if let Some(ids) = generations.young.get(&key) {
            return Some(ids.clone());
        }
        let ids = generations.old.remove(&key)?;
        generations.insert(key, ids.clone());
        Some(ids)
    }

    pub fn insert(&self, key: Key, ids: Arc<[u32]>) {
        self.0.lock().insert(key, ids);
    }
}

impl Generations {
    fn insert(&mut self, key: Key, ids: Arc<[u32]>) {
        self.young_bytes += ENTRY_OVERHEAD_BYTES + size_of_val(&*ids);
        self.young.insert(key, ids);
        if self.young_bytes > GENERATION_BYTES {
            self.old = std::mem::take(&mut self.young);
            self.young_bytes = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let cache = SegmentCache::default();
        let key = |number: u8| [number; 32];
        for number in 0..=40 {
            cache.insert(key(number), vec![0; GENERATION_BYTES / 32].into());
            assert!(cache.get(key(0)).is_some());
        }
        assert!(cache.get(key(1)).is_none());
        assert!(cache.get(key(40)).is_some());
    }

    #[test]
    fn tenants_share_no_entry() {
        let segment = "x".repeat(200);
        assert_ne!(
            SegmentCache::key("a", &segment),
            SegmentCache::key("b", &segment)
        );
    }
}
