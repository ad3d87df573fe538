//! Dynamo's index on the workload of the placement benchmark.

#[path = "../../placement/workload.rs"]
mod workload;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use dynamo_kv_router::RadixTree;
use dynamo_kv_router::protocols::{
    ExternalSequenceBlockHash, KvCacheEvent, KvCacheEventData, KvCacheStoreData,
    KvCacheStoredBlockData, LocalBlockHash, RouterEvent,
};
use workload::*;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn blocks(prompt: &[u32]) -> Vec<KvCacheStoredBlockData> {
    let mut blocks = Vec::new();
    let mut prefix_hash = 0;
    for tokens in prompt.chunks(BLOCK_SIZE) {
        let tokens_hash = hash(tokens);
        prefix_hash = hash((prefix_hash, tokens_hash));
        blocks.push(KvCacheStoredBlockData {
            block_hash: ExternalSequenceBlockHash(prefix_hash),
            tokens_hash: LocalBlockHash(tokens_hash),
            mm_extra_info: None,
        });
    }
    blocks
}

fn index_every_prompt() -> RadixTree {
    let mut tree = RadixTree::new();
    for worker in 0..WORKERS {
        for number in 0..PROMPTS_PER_WORKER {
            let stored = KvCacheStoreData {
                parent_hash: None,
                start_position: None,
                blocks: blocks(&prompt(worker, number)),
            };
            let event = KvCacheEvent {
                event_id: number as u64,
                dp_rank: 0,
                data: KvCacheEventData::Stored(stored),
            };
            tree.apply_event(RouterEvent::new(worker as u64, event))
                .unwrap();
        }
    }
    tree
}

/// Hashing is left out.
fn lookup_microseconds(tree: &RadixTree, prompt: &[u32]) -> f64 {
    let blocks = blocks(prompt);
    let hashes: Vec<_> = blocks.iter().map(|block| block.tokens_hash).collect();
    let started = Instant::now();
    let found = tree.find_matches(hashes, false);
    let took = started.elapsed();
    let longest_match = *found.scores.values().max().unwrap();
    assert_eq!(longest_match as usize, blocks.len());
    took.as_secs_f64() * 1e6
}

fn main() {
    let pid = std::process::id().into();
    let bytes_before = resident_bytes(pid);
    let tree = index_every_prompt();
    let index_bytes = resident_bytes(pid) - bytes_before;
    let times = queries().map(|prompt| lookup_microseconds(&tree, &prompt));
    report(
        "Dynamo's RadixTree, lookup alone",
        times.collect(),
        index_bytes,
    );
}
