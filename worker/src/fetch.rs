//! A request's blocks while they are filled from lower tiers or from other workers.

use std::collections::VecDeque;
use std::io;

use baton_blocks::OpenBlock;
use baton_protocol::wire::{Reuse, Source};
use baton_protocol::{BlockHash, Blocks};

/// Takes each block's bytes in turn, for an engine whose memory cannot be read into directly.
pub type BlockSink = Box<dyn FnMut(&[u8]) -> io::Result<()> + Send + Sync>;

pub struct Fetch {
    /// Of all of the request's blocks, a partial last one included.
    pub hashes: Vec<BlockHash>,
    /// How many of them a cache may supply. Only a prefill worker supplies the rest.
    pub reusable: Blocks,
    /// How many are in the engine already. The filled blocks follow those, in order.
    in_engine: Blocks,
    pub filled: Vec<OpenBlock>,
    pub empty: VecDeque<OpenBlock>,
    pub peer: Option<Source>,
    pub prefill: Option<Source>,
    pub reuse: Reuse,
    sink: Option<BlockSink>,
}

impl Fetch {
    /// Fills the blocks after the first `found` of `hashes` into `empty`.
    pub fn new(hashes: Vec<BlockHash>, found: Blocks, empty: VecDeque<OpenBlock>) -> Self {
        Self {
            reusable: Blocks(hashes.len()),
            hashes,
            in_engine: found,
            filled: Vec::new(),
            empty,
            peer: None,
            prefill: None,
            reuse: Reuse::default(),
            sink: None,
        }
    }

    /// Passes every block on to `sink`. The empty blocks are then scratch, used again and again.
    pub fn with_sink(mut self, sink: BlockSink) -> Self {
        self.sink = Some(sink);
        self
    }

    /// The leading blocks that have been found or filled so far.
    pub fn present(&self) -> Blocks {
        Blocks(self.in_engine.0 + self.filled.len())
    }

    pub fn needs_prefill(&self) -> bool {
        needs_prefill(self.present(), self.reusable)
    }

    /// Says that the first empty block has been filled. Returns false if the sink refused it, after
    /// which the fetch has no room for more.
    pub fn mark_filled(&mut self) -> bool {
        let Some(sink) = &mut self.sink else {
            self.filled.extend(self.empty.pop_front());
            return true;
        };
        match sink(self.empty[0].bytes_mut()) {
            Ok(()) => {
                self.in_engine.0 += 1;
                true
            }
            Err(error) => {
                tracing::warn!(%error, "cannot give a block to the engine");
                self.empty.clear();
                false
            }
        }
    }
}

/// When all complete blocks are here, computing the rest is quicker than waiting for it.
pub fn needs_prefill(present: Blocks, reusable: Blocks) -> bool {
    present < reusable || present == Blocks(0)
}
