//! The disk tier's index file, version 1. Integers are little-endian.
//!
//! ```text
//! header  "BATONKV\0" | version u64 | block bytes u64 | cache identity 32 | 8 zero bytes
//! entry   block hash 16 | parent's first 8 | depth u64 | stamp u64 | block checksum u64
//!         | 8 zero bytes | entry checksum u64
//! ```
//!
//! Entry `n` describes the `n`th block of the blocks file, and is all zeros while there is none.

use baton_protocol::{BlockHash, Identity};
use hashbrown::HashMap;

use crate::checksum::checksum;

/// Of the header and of each entry. None straddles a page, so a killed process leaves each whole or
/// absent.
pub const RECORD_BYTES: usize = 64;
const MAGIC_AND_VERSION: &[u8; 16] = b"BATONKV\0\x01\0\0\0\0\0\0\0";

/// What a prompt's first block has as its parent.
const NO_PARENT: u64 = 0;

pub type Record = [u8; RECORD_BYTES];

/// The entry of a slot that has no block.
pub const EMPTY: Record = [0; RECORD_BYTES];

/// Where a slot's entry starts in the index, after the header.
pub fn entry_offset(slot: usize) -> u64 {
    ((1 + slot) * RECORD_BYTES) as u64
}

pub fn header(identity: Identity, block_bytes: usize) -> Record {
    record(&[
        MAGIC_AND_VERSION,
        &(block_bytes as u64).to_le_bytes(),
        &identity.0,
    ])
}

pub fn is_this_version(index: &[u8]) -> bool {
    index.starts_with(MAGIC_AND_VERSION)
}

/// The fields end to end, and then zeros.
fn record(fields: &[&[u8]]) -> Record {
    let bytes = fields.concat();
    let mut record = EMPTY;
    record[..bytes.len()].copy_from_slice(&bytes);
    record
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Entry {
    pub hash: BlockHash,
    /// [`BlockHash::short`] of the block before it.
    pub parent: Option<u64>,
    pub depth: u64,
    /// Counts the writes.
    pub stamp: u64,
    pub checksum: u64,
}

impl Entry {
    pub fn encode(&self, identity: Identity) -> Record {
        let mut record = record(&[
            &self.hash.0,
            &self.parent.unwrap_or(NO_PARENT).to_le_bytes(),
            &self.depth.to_le_bytes(),
            &self.stamp.to_le_bytes(),
            &self.checksum.to_le_bytes(),
        ]);
        let (covered, entry_checksum) = record
            .split_last_chunk_mut()
            .expect("a record is long enough");
        *entry_checksum = checksum(identity.key(self.hash), covered).to_le_bytes();
        record
    }

    /// `None` if the record is damaged.
    pub fn decode(record: &Record, identity: Identity) -> Option<Self> {
        let (hash, numbers) = record.split_first_chunk()?;
        let [parent, depth, stamp, checksum] =
            numbers.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let entry = Self {
            hash: BlockHash(*hash),
            parent: if parent == NO_PARENT {
                None
            } else {
                Some(parent)
            },
            depth,
            stamp,
            checksum,
        };
        (entry.encode(identity) == *record).then_some(entry)
    }
}

/// Sorts for eviction, first to go first. A block is as recent as its latest descendant, and
/// outlasts it.
pub fn sort_for_eviction<T>(entries: &mut [(Entry, T)]) {
    // Deepest first, so that each block has heard from its descendants by its turn.
    entries.sort_by_key(|(entry, _)| std::cmp::Reverse(entry.depth));
    let mut latest_descendant = HashMap::new();
    for (entry, _) in entries.iter_mut() {
        if let Some(&stamp) = latest_descendant.get(&entry.hash.short()) {
            entry.stamp = entry.stamp.max(stamp);
        }
        if let Some(parent) = entry.parent {
            let latest = latest_descendant.entry(parent).or_insert(entry.stamp);
            *latest = entry.stamp.max(*latest);
        }
    }
    // The sort is stable, so among equals the deepest still go first.
    entries.sort_by_key(|(entry, _)| entry.stamp);
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: Identity = Identity([1; 32]);

    #[test]
    fn any_flipped_bit_makes_an_entry_damaged() {
        let entry = Entry {
            hash: BlockHash([2; 16]),
            parent: Some(3),
            depth: 4,
            stamp: 5,
            checksum: 6,
        };
        assert_eq!(
            Entry::decode(&entry.encode(IDENTITY), IDENTITY),
            Some(entry)
        );
        assert_eq!(
            Entry::decode(&entry.encode(IDENTITY), Identity([9; 32])),
            None
        );
        for bit in 0..RECORD_BYTES * 8 {
            let mut record = entry.encode(IDENTITY);
            record[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Entry::decode(&record, IDENTITY), None, "bit {bit}");
        }
    }
}
