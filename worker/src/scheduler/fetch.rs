//! A request's blocks while they are filled from elsewhere.

use std::collections::VecDeque;
use std::io;

use baton_blocks::OpenBlock;
use baton_blocks::tiers::Tiers;
use baton_protocol::BlockHash;
use baton_protocol::wire::{Reuse, Source};

use super::Sequence;

/// One that the scheduler gave out must come back through [`super::Scheduler::fetched`], whatever happens.
pub struct Fetch {
    pub ticket: u64,
    /// The names of all of the request's blocks, a partial last one included.
    pub hashes: Vec<BlockHash>,
    /// How many of them a cache may supply. Only a prefill worker supplies the rest.
    pub reusable: usize,
    /// How many were on the device. The filled blocks follow those, in order.
    found: usize,
    pub filled: Vec<OpenBlock>,
    pub empty: VecDeque<OpenBlock>,
    pub peer: Option<Source>,
    pub prefill: Option<Source>,
    pub reuse: Reuse,
    pass_on: Option<PassOn>,
}

/// Takes each block in turn, for an engine whose memory cannot be read into directly.
type PassOn = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send + Sync>;

impl Fetch {
    /// Takes the sequence's open blocks, if anything could fill them.
    pub(super) fn of(sequence: &mut Sequence, tiers: &Tiers) -> Option<Self> {
        let (found, reusable) = (sequence.sealed.len(), sequence.reusable_hashes().len());
        let is_stored = sequence
            .reusable_hashes()
            .get(found)
            .is_some_and(|next| tiers.may_supply(*next));
        let peer = sequence
            .peer
            .clone()
            .filter(|peer| found < reusable.min(peer.blocks as usize));
        let prefill = sequence
            .prefill_source()
            .filter(|_| needs_prefill(found, reusable))
            .cloned();
        (is_stored || peer.is_some() || prefill.is_some()).then(|| Self {
            ticket: sequence.ticket,
            hashes: sequence
                .hashes
                .iter()
                .copied()
                .chain(sequence.partial_hash())
                .collect(),
            reusable,
            found,
            filled: Vec::new(),
            empty: std::mem::take(&mut sequence.open),
            peer,
            prefill,
            reuse: Reuse::default(),
            pass_on: None,
        })
    }

    /// Fills `hashes[found..]` into `empty`. With `pass_on`, those are scratch blocks that it uses again and again.
    pub fn unscheduled(
        hashes: Vec<BlockHash>,
        found: usize,
        empty: Vec<OpenBlock>,
        pass_on: Option<PassOn>,
    ) -> Self {
        let (reusable, empty) = (hashes.len(), empty.into());
        Self {
            ticket: 0,
            hashes,
            reusable,
            found,
            filled: Vec::new(),
            empty,
            peer: None,
            prefill: None,
            reuse: Reuse::default(),
            pass_on,
        }
    }

    pub fn present(&self) -> usize {
        self.found + self.filled.len()
    }

    pub fn needs_prefill(&self) -> bool {
        needs_prefill(self.present(), self.reusable)
    }

    /// Says that the first empty block has been filled. Returns false if it could not be passed on, and then has no
    /// room for more.
    pub fn mark_filled(&mut self) -> bool {
        let Some(pass_on) = &mut self.pass_on else {
            self.filled.extend(self.empty.pop_front());
            return true;
        };
        let passed = pass_on(self.empty[0].bytes_mut());
        match &passed {
            Ok(()) => self.found += 1,
            Err(error) => {
                tracing::warn!(%error, "cannot give a block to the engine");
                self.empty.clear();
            }
        }
        passed.is_ok()
    }
}

/// With all complete blocks here, the rest is sooner computed than waited for.
fn needs_prefill(present: usize, reusable: usize) -> bool {
    present < reusable || present == 0
}
