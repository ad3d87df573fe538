//! KV blocks in a file that the worker can map, with reference counts and a prefix cache.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::events::Events;

pub const BLOCK_TOKENS: usize = 16;
pub const TOKEN_BYTES: usize = 256;
pub const BLOCK_BYTES: usize = BLOCK_TOKENS * TOKEN_BYTES;

pub struct Cache {
    memory: File,
    blocks: Vec<Block>,
    /// The blocks that nothing holds. The first is the next to be evicted.
    free: VecDeque<usize>,
    by_hash: HashMap<u64, usize>,
    events: Events,
}

#[derive(Clone, Default)]
struct Block {
    references: u32,
    hash: Option<u64>,
}

pub fn hash_of(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One for each complete block of `tokens`.
fn block_hashes(tokens: &[u32], salt: Option<&str>) -> Vec<u64> {
    let mut hashes = Vec::new();
    for block in tokens.as_chunks::<BLOCK_TOKENS>().0 {
        hashes.push(hash_of((hashes.last(), salt, block)));
    }
    hashes
}

impl Cache {
    pub fn new(capacity: usize, events: Events) -> Self {
        let memory = tempfile::tempfile().unwrap();
        memory.set_len((capacity * BLOCK_BYTES) as u64).unwrap();
        Self {
            memory,
            blocks: vec![Block::default(); capacity],
            free: (0..capacity).collect(),
            by_hash: HashMap::new(),
            events,
        }
    }

    pub fn path(&self) -> String {
        format!(
            "/proc/{}/fd/{}",
            std::process::id(),
            self.memory.as_raw_fd()
        )
    }

    pub fn capacity(&self) -> usize {
        self.blocks.len()
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// The cached blocks that `tokens` start with. It does not hold them.
    pub fn find_prefix(&self, tokens: &[u32], salt: Option<&str>) -> Vec<usize> {
        let hashes = block_hashes(tokens, salt);
        let found = hashes.iter().map_while(|hash| self.by_hash.get(hash));
        found.copied().collect()
    }

    /// Holds `found`, and new blocks up to `total`. It holds nothing if too few are free.
    pub fn allocate(&mut self, found: &[usize], total: usize) -> Option<Vec<usize>> {
        let is_held = |block: &&usize| self.blocks[**block].references > 0;
        if total - found.iter().filter(is_held).count() > self.free.len() {
            return None;
        }
        self.hold(found);
        let mut blocks = found.to_vec();
        while blocks.len() < total {
            let block = self.free[0];
            if let Some(hash) = self.blocks[block].hash.take() {
                self.by_hash.remove(&hash);
                self.events.removed(hash);
            }
            self.hold(&[block]);
            blocks.push(block);
        }
        Some(blocks)
    }

    pub fn hold(&mut self, blocks: &[usize]) {
        self.free.retain(|block| !blocks.contains(block));
        for block in blocks {
            self.blocks[*block].references += 1;
        }
    }

    pub fn release(&mut self, blocks: &[usize]) {
        for &block in blocks.iter().rev() {
            self.blocks[block].references -= 1;
            if self.blocks[block].references > 0 {
                continue;
            }
            if self.blocks[block].hash.is_some() {
                self.free.push_back(block);
            } else {
                self.free.push_front(block);
            }
        }
    }

    /// Makes the complete blocks of `tokens` reusable.
    pub fn remember(&mut self, blocks: &[usize], tokens: &[u32], salt: Option<&str>) {
        let mut parent = None;
        for (index, hash) in block_hashes(tokens, salt).into_iter().enumerate() {
            if let Entry::Vacant(entry) = self.by_hash.entry(hash) {
                entry.insert(blocks[index]);
                self.blocks[blocks[index]].hash = Some(hash);
                let block_tokens = &tokens[index * BLOCK_TOKENS..][..BLOCK_TOKENS];
                self.events.stored(hash, parent, block_tokens, salt);
            }
            parent = Some(hash);
        }
    }

    /// It fails while any block is held.
    pub fn reset(&mut self) -> bool {
        if self.free.len() < self.capacity() {
            return false;
        }
        self.blocks.fill(Block::default());
        self.by_hash.clear();
        self.events.cleared();
        true
    }

    /// Writes the KV of the token at `position`.
    pub fn write(&self, blocks: &[usize], position: usize, token: u32) {
        let value = hash_of((position, token)).to_le_bytes();
        let block = blocks[position / BLOCK_TOKENS];
        let offset = block * BLOCK_BYTES + position % BLOCK_TOKENS * TOKEN_BYTES;
        let bytes = value.repeat(TOKEN_BYTES / value.len());
        self.memory.write_all_at(&bytes, offset as u64).unwrap();
    }

    /// A hash of the KV of a sequence's first `length` tokens, as the blocks have it now.
    pub fn attend(&self, blocks: &[usize], length: usize) -> u64 {
        let mut bytes = vec![0; length * TOKEN_BYTES];
        for (block, part) in blocks.iter().zip(bytes.chunks_mut(BLOCK_BYTES)) {
            let offset = block * BLOCK_BYTES;
            self.memory.read_exact_at(part, offset as u64).unwrap();
        }
        let digest = blake3::hash(&bytes);
        hash_of(digest.as_bytes())
    }
}
