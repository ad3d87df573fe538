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
    let mut parent = 0;
    let block = |tokens| {
        let own = hash(tokens);
        parent = hash((parent, own));
        KvCacheStoredBlockData {
            block_hash: ExternalSequenceBlockHash(parent),
            tokens_hash: LocalBlockHash(own),
            mm_extra_info: None,
        }
    };
    prompt.chunks(BLOCK_SIZE).map(block).collect()
}

fn main() {
    let before = resident_bytes(std::process::id().into());
    let mut tree = RadixTree::new();
    for worker in 0..WORKERS {
        for number in 0..PROMPTS_A_WORKER {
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
    let bytes = resident_bytes(std::process::id().into()) - before;
    let time = |prompt: Vec<u32>| {
        let hashes: Vec<_> = blocks(&prompt)
            .iter()
            .map(|block| block.tokens_hash)
            .collect();
        let started = Instant::now();
        let found = tree.find_matches(hashes, false);
        let took = started.elapsed();
        assert!(
            found
                .scores
                .values()
                .any(|depth| *depth as usize == PROMPT_TOKENS / BLOCK_SIZE)
        );
        took.as_secs_f64() * 1e6
    };
    report(
        "Dynamo's RadixTree, lookup alone",
        queries().map(time).collect(),
        bytes,
    );
}
