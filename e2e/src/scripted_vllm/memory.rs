//! The KV tensors: a file per rank and cache group, which the worker can map.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use super::settings::Settings;

pub const BLOCK_TOKENS: usize = 16;
const HEADS: usize = 4;
const HEAD_BYTES: usize = 64;
/// Of one group, on all ranks together.
pub const BLOCK_BYTES: usize = BLOCK_TOKENS * HEADS * HEAD_BYTES;
pub const WINDOW_GROUP: usize = 1;

pub struct Memory {
    /// By rank, and then by group.
    files: Vec<Vec<File>>,
    blocks: usize,
    window: Option<usize>,
    tokens_per_block: usize,
}

impl Memory {
    /// The nodes of one engine open the same files in `folder`, so that the first can compute alone.
    pub fn new(settings: &Settings, folder: &Path) -> Self {
        let blocks = settings.cache_bytes / BLOCK_BYTES;
        let tokens_per_block = BLOCK_TOKENS * settings.block_span;
        let bytes = blocks * tokens_per_block * HEADS / settings.tensor_ranks * HEAD_BYTES;
        let file = |rank: usize, group: usize| {
            let file = match settings.master_port {
                Some(port) => {
                    let path = folder.join(format!("{port}-{rank}-{group}"));
                    File::options()
                        .read(true)
                        .write(true)
                        .create(true)
                        .truncate(false)
                        .open(path)
                        .unwrap()
                }
                None => tempfile::tempfile().unwrap(),
            };
            file.set_len(bytes as u64).unwrap();
            file
        };
        let groups = if settings.window.is_some() { 2 } else { 1 };
        let files_of_rank = |rank| (0..groups).map(|group| file(rank, group)).collect();
        Self {
            files: (0..settings.tensor_ranks).map(files_of_rank).collect(),
            blocks,
            window: settings.window,
            tokens_per_block,
        }
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    fn heads_per_rank(&self) -> usize {
        HEADS / self.files.len()
    }

    /// The window group needs no allocator of its own, but numbers a request's blocks differently.
    fn block_in_group(&self, group: usize, block: usize) -> usize {
        if group == WINDOW_GROUP {
            self.blocks - 1 - block
        } else {
            block
        }
    }

    /// Tokens are outermost in a block, and then come heads.
    fn offset(&self, group: usize, blocks: &[usize], position: usize) -> u64 {
        let block = self.block_in_group(group, blocks[position / self.tokens_per_block]);
        let token = block * self.tokens_per_block + position % self.tokens_per_block;
        (token * self.heads_per_rank() * HEAD_BYTES) as u64
    }

    /// The tokens that a group needs, of those before `position`.
    fn reach(&self, group: usize, position: usize) -> Range<usize> {
        match self.window {
            Some(window) if group == WINDOW_GROUP => position.saturating_sub(window - 1)..position,
            _ => 0..position,
        }
    }

    /// Writes the KV of the token at `position`.
    pub fn write(&self, blocks: &[usize], position: usize, token: u32) {
        for (rank, files) in self.files.iter().enumerate() {
            for (group, file) in files.iter().enumerate() {
                let first_head = rank * self.heads_per_rank();
                let mut bytes = Vec::new();
                for head in first_head..first_head + self.heads_per_rank() {
                    let values = [group as u32, head as u32, position as u32, token];
                    let item = values.map(u32::to_le_bytes).concat();
                    bytes.extend(item.repeat(HEAD_BYTES / item.len()));
                }
                let offset = self.offset(group, blocks, position);
                file.write_all_at(&bytes, offset).unwrap();
            }
        }
    }

    /// A hash of the KV that the last of `length` tokens attends to, as the blocks have it now. It
    /// does not depend on the number of ranks.
    pub fn attend(&self, blocks: &[usize], length: usize) -> blake3::Hash {
        let row_bytes = self.heads_per_rank() * HEAD_BYTES;
        let mut kv = Vec::new();
        let mut pages = vec![vec![0; self.tokens_per_block * row_bytes]; self.files.len()];
        for group in 0..self.files[0].len() {
            let first = self.reach(group, length - 1).start;
            for position in first..length {
                let row = position % self.tokens_per_block;
                for (files, page) in self.files.iter().zip(&mut pages) {
                    if row == 0 || position == first {
                        let offset = self.offset(group, blocks, position - row);
                        files[group].read_exact_at(page, offset).unwrap();
                    }
                    kv.extend_from_slice(&page[row * row_bytes..][..row_bytes]);
                }
            }
        }
        blake3::hash(&kv)
    }

    /// The connector's `other_groups`: the window group's blocks among `wanted`, of a request that
    /// has `blocks`.
    pub fn window_runs(&self, blocks: &[usize], wanted: Range<usize>) -> Value {
        if self.window.is_none() || wanted.is_empty() {
            return json!([]);
        }
        let reach = self.reach(WINDOW_GROUP, wanted.end * BLOCK_TOKENS);
        let first = wanted.start.max(reach.start / BLOCK_TOKENS);
        let in_group = |block: &usize| self.block_in_group(WINDOW_GROUP, *block);
        let blocks: Vec<usize> = blocks[first..wanted.end].iter().map(in_group).collect();
        json!([{"group": WINDOW_GROUP, "first": first, "blocks": blocks}])
    }

    /// The connector's `tensors` message for each rank.
    pub fn describe(&self) -> Vec<Value> {
        let row_bytes = self.heads_per_rank() * HEAD_BYTES;
        let layer = |group| {
            json!({
                "group": group,
                "heads": HEADS,
                "memory": group,
                "offset": 0,
                "shape": [self.blocks, self.heads_per_rank(), self.tokens_per_block, HEAD_BYTES],
                "strides": [self.tokens_per_block * row_bytes, HEAD_BYTES, row_bytes, 1],
                "item_bytes": 1,
            })
        };
        let memory = |file: &File| {
            let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
            json!({"file": {"path": path, "offset": 0}})
        };
        let describe_rank = |(rank, files): (usize, &Vec<File>)| {
            json!({
                "rank": rank,
                "layers": (0..files.len()).map(layer).collect::<Value>(),
                "backends": ["scripted"],
                "memories": files.iter().map(memory).collect::<Value>(),
            })
        };
        self.files.iter().enumerate().map(describe_rank).collect()
    }
}
