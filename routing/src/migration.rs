//! Decides where prefixes go when a worker leaves, and where they come from when one joins.

use baton_protocol::Blocks;

/// A new worker pulls from this many of its peers.
const WARM_UP_PEERS: usize = 4;
/// Their prefixes fill one part in this many of its cache. More would only be copies.
const WARM_UP_PARTS: usize = 4;

/// Gives each prefix, hottest first, to the peer that then has the most room. `free_blocks` has
/// each peer's, which is negative once it would have to evict.
pub fn share_out<P>(
    prefixes: impl IntoIterator<Item = P>,
    length_of: impl Fn(&P) -> usize,
    mut free_blocks: Vec<i64>,
) -> Vec<Vec<P>> {
    let mut shares = Vec::from_iter(free_blocks.iter().map(|_| Vec::new()));
    for prefix in prefixes {
        let peers = free_blocks.iter_mut().zip(&mut shares);
        let Some((free, share)) = peers.max_by_key(|(free, _)| **free) else {
            break;
        };
        *free -= length_of(&prefix) as i64;
        share.push(prefix);
    }
    shares
}

/// The peers that a new worker with this `capacity` pulls from, and how much from each.
pub fn warm_up_sources<W>(
    mut peers: Vec<W>,
    heat_of: impl Fn(&W) -> f64,
    capacity: Blocks,
) -> (Vec<W>, Blocks) {
    peers.sort_by(|a, b| heat_of(b).total_cmp(&heat_of(a)));
    peers.truncate(WARM_UP_PEERS);
    let from_each = Blocks(capacity.0 / WARM_UP_PARTS / peers.len().max(1));
    (peers, from_each)
}
