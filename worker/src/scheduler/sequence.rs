//! One request's tokens and blocks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use baton_blocks::tiers::Tiers;
use baton_blocks::{BlockCache, Chain, OpenBlock};
use baton_protocol::BlockHash;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::{Decode, Finish, Output, Reuse, Source};

use super::Request;
use crate::schema::SchemaConstraint;
use crate::store::Lease;

pub struct Sequence {
    pub(super) ticket: u64,
    /// Orders requests: the oldest is served first and preempted last.
    pub(super) arrival: u64,
    pub(super) work: Work,
    pub(super) peer: Option<Source>,
    pub(super) lease: Option<Lease>,
    pub guide: Option<Box<SchemaConstraint>>,
    pub(super) prompt_length: usize,
    block_size: usize,
    root: BlockHash,
    /// One for each complete block of `tokens`.
    pub(super) hashes: Vec<BlockHash>,
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    /// Leading tokens whose KV is in the blocks.
    pub computed: usize,
    /// Tokens to compute in the coming step.
    pub scheduled: usize,
    pub sealed: Chain,
    pub open: VecDeque<OpenBlock>,
    /// Tokens that were found rather than computed. `None` once it has been reported.
    pub(super) reuse: Option<Reuse>,
    preempted: bool,
    /// In blocks. It estimates the work of a request that has not started.
    pub(super) cached_on_arrival: usize,
    /// Whether some of those were below the device.
    pub(super) is_stored: bool,
    /// Leading blocks that have been offered to the lower tiers. It never goes back, even on preemption.
    offloaded: usize,
    /// After a clear, its blocks are not for others.
    is_private: bool,
}

impl Sequence {
    pub(super) fn new(request: Request, arrival: u64, block_size: usize) -> Self {
        let Request {
            ticket,
            prompt,
            root,
            hashes,
            work,
            peer,
            lease,
            guide,
        } = request;
        Self {
            ticket,
            arrival,
            work,
            peer,
            lease,
            guide,
            prompt_length: prompt.len(),
            block_size,
            root,
            hashes,
            tokens: prompt,
            computed: 0,
            scheduled: 0,
            sealed: Chain::default(),
            open: VecDeque::new(),
            reuse: Some(Reuse::default()),
            preempted: false,
            cached_on_arrival: 0,
            is_stored: false,
            offloaded: 0,
            is_private: false,
        }
    }

    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    pub(super) fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub(super) fn generates(&self) -> bool {
        matches!(self.work, Work::Decode(_))
    }

    /// How to pick a token, if the coming step ends in one.
    pub fn sampling(&self) -> Option<&Decode> {
        match &self.work {
            Work::Decode(decode) if self.scheduled == self.remaining() => Some(decode),
            _ => None,
        }
    }

    /// Where the answer starts in `tokens`. After a takeover, that is inside this worker's prompt.
    pub fn answer_start(&self) -> usize {
        match &self.work {
            Work::Decode(decode) => self.prompt_length - decode.resumed_tokens as usize,
            Work::Prefill(_) => self.prompt_length,
        }
    }

    pub(super) fn prefill_source(&self) -> Option<&Source> {
        match &self.work {
            Work::Decode(decode) => decode.prefill.as_ref(),
            Work::Prefill(_) => None,
        }
    }

    /// Other workers are asked once. From here on, whatever is missing is computed.
    pub(super) fn forget_sources(&mut self) {
        if let Work::Decode(decode) = &mut self.work {
            decode.prefill = None;
        }
        (self.peer, self.cached_on_arrival, self.is_stored) = (None, 0, false);
    }

    /// The blocks that a cache may supply. The last token is always computed, for its logits.
    pub(super) fn reusable_hashes(&self) -> &[BlockHash] {
        &self.hashes[..(self.tokens.len() - 1) / self.block_size]
    }

    /// The name of the last block, if it is partial.
    pub(super) fn partial_hash(&self) -> Option<BlockHash> {
        let rest = &self.tokens[self.hashes.len() * self.block_size..];
        (!rest.is_empty()).then(|| self.hashes.last().unwrap_or(&self.root).child(rest))
    }

    pub(super) fn missing_blocks(&self) -> usize {
        self.tokens.len().div_ceil(self.block_size) - self.sealed.len() - self.open.len()
    }

    /// Takes the cached prefix and room for all other tokens, or nothing.
    pub(super) fn reserve(&mut self, pool: &BlockCache) -> bool {
        let cached = pool.lookup(self.reusable_hashes());
        let Some(open) = pool.allocate(self.missing_blocks() - cached.len()) else {
            return false;
        };
        self.computed = cached.len() * self.block_size;
        (self.sealed, self.open) = (cached, open.into());
        self.count_device_reuse(self.computed);
        true
    }

    /// Skips blocks that another request has completed since this one took its room.
    pub(super) fn catch_up(&mut self, pool: &BlockCache) {
        while self.computed == self.sealed.len() * self.block_size
            && let Some(block) = self
                .reusable_hashes()
                .get(self.sealed.len())
                .and_then(|hash| pool.get(*hash))
        {
            self.open.pop_front();
            self.sealed.push(block);
            self.computed += self.block_size;
            self.count_device_reuse(self.block_size);
        }
    }

    fn count_device_reuse(&mut self, tokens: usize) {
        if let Some(reuse) = self.growing_reuse() {
            reuse.device += tokens as u32;
        }
    }

    /// The reuse so far, unless it is final.
    pub(super) fn growing_reuse(&mut self) -> Option<&mut Reuse> {
        self.reuse.as_mut().filter(|_| !self.preempted)
    }

    /// Gives up all blocks. What it computed itself is not reuse when it is found again.
    pub(super) fn release(&mut self) {
        self.open.clear();
        (self.sealed, self.computed, self.scheduled) = (Chain::default(), 0, 0);
        self.preempted = true;
    }

    pub(super) fn advance_to(&mut self, computed: usize) {
        self.computed = computed;
        while self.sealed.len() < computed / self.block_size {
            let block = self.open.pop_front().expect("computed tokens have blocks");
            self.sealed.push(if self.is_private {
                block.seal_private()
            } else {
                block.seal(self.hashes[self.sealed.len()])
            });
        }
    }

    /// Offers each complete block of the prompt once. Generated blocks wait until a later prompt contains them.
    pub(super) fn offload(&mut self, tiers: &Tiers, now: Instant) {
        let complete = self.sealed.len().min(self.prompt_length / self.block_size);
        if complete > self.offloaded && !tiers.is_empty() {
            tiers.offload(
                &self.hashes,
                Arc::new(Chain::from_iter(self.sealed[..complete].iter().cloned())),
                self.offloaded,
                now,
            );
            self.offloaded = complete;
        }
    }

    /// Keeps its blocks out of the lower tiers, and perhaps out of the device's cache.
    pub(super) fn withhold(&mut self, from_device: bool) {
        self.offloaded = usize::MAX;
        self.is_private |= from_device;
    }

    /// Ends a prefill: the partial last block becomes visible to the pull too.
    pub(super) fn seal_rest(&mut self) {
        if let Some((block, hash)) = self.open.pop_front().zip(self.partial_hash()) {
            self.sealed.push(block.seal_partial(hash));
        }
    }

    pub(super) fn push_token(&mut self, token: u32) -> Finish {
        self.tokens.push(token);
        if self.tokens.len().is_multiple_of(self.block_size) {
            self.hashes.extend(self.partial_hash());
        }
        match &self.work {
            Work::Decode(decode) if decode.end_tokens.contains(&token) => Finish::EndToken,
            Work::Decode(decode)
                if self.tokens.len() - self.prompt_length < decode.max_tokens as usize =>
            {
                Finish::None
            }
            _ => Finish::Length,
        }
    }

    pub(super) fn output(&mut self, tokens: Vec<u32>, finish: Finish) -> Output {
        Output {
            ticket: self.ticket,
            tokens,
            reuse: self.reuse.take(),
            finish: finish.into(),
            ..Output::default()
        }
    }
}
