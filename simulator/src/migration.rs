//! Prefix migration between simulated workers. A prefix is there at once, and then keeps the
//! adopter's link busy for as long as its transfer would take.

use std::time::Duration;

use baton_protocol::wire::Tier;
use baton_protocol::{BlockHash, Blocks, EvictionHint};
use baton_routing::{share_out, warm_up_sources};
use baton_worker::adoption_room;

use crate::worker::Worker;

/// A worker, with what the router knows of it.
pub struct Peer<'a> {
    pub worker: &'a mut Worker,
    pub cached: Blocks,
    pub heat: f64,
}

/// `capacity` is that of each worker.
pub fn pass_on(leaving: &Worker, peers: Vec<Peer>, capacity: Blocks, now: Duration) {
    let free = peers
        .iter()
        .map(|peer| capacity.0 as i64 - peer.cached.0 as i64);
    let shares = share_out(offer(leaving, Blocks(usize::MAX)), Vec::len, free.collect());
    for (peer, share) in peers.into_iter().zip(shares) {
        adopt(
            peer.worker,
            &share,
            adoption_room(capacity, peer.cached),
            now,
        );
    }
}

pub fn warm_up(joined: &mut Worker, peers: Vec<Peer>, capacity: Blocks, now: Duration) {
    let (sources, from_each) = warm_up_sources(peers, |peer| peer.heat, capacity);
    for source in sources {
        adopt(joined, &offer(source.worker, from_each), capacity, now);
    }
}

fn offer(worker: &Worker, limit: Blocks) -> Vec<Vec<BlockHash>> {
    worker
        .hot_prefixes
        .clone()
        .offer(limit, |hashes| worker.held(hashes))
}

fn adopt(worker: &mut Worker, prefixes: &[Vec<BlockHash>], mut room: Blocks, now: Duration) {
    let mut adopted = Vec::new();
    for hashes in prefixes {
        let held = worker.held(hashes);
        let moved = room.min(Blocks(hashes.len() - held.0));
        room.0 -= moved.0;
        worker.receive(now, moved);
        adopted.push(&hashes[..held.0 + moved.0]);
    }
    // The hottest is stored last, and so evicted last.
    for hashes in adopted.into_iter().rev() {
        worker.hot_prefixes.record(hashes);
        if worker.has_lower_tiers() {
            worker.offload(hashes, &EvictionHint::default(), now);
        } else {
            worker.store(Tier::Device, hashes, &EvictionHint::default(), now);
        }
    }
}
