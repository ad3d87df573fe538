//! One request's tokens and blocks.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use baton_blocks::tiers::Tiers;
use baton_blocks::{BlockCache, Chain, OpenBlock};
use baton_protocol::wire::{Finish, Logprobs, Output, Reuse, Source, Tier};
use baton_protocol::{BlockHash, BlockSize, Blocks, EvictionHint, Ticket, Tokens};

use super::shares::TenantId;
use crate::fetch::{Fetch, needs_prefill};
use crate::lease::Lease;
use crate::request::{Decode, Request, Work};
use crate::schema::{SchemaConstraint, forbid};

pub struct Sequence {
    pub(super) ticket: Ticket,
    pub(super) tenant: TenantId,
    /// Orders requests: the oldest is served first and preempted last.
    pub(super) arrival: u64,
    pub(super) work: Work,
    peer: Option<Source>,
    pub(super) lease: Option<Lease>,
    pub constraint: Option<Box<SchemaConstraint>>,
    pub(super) prompt_length: usize,
    block_size: BlockSize,
    root: BlockHash,
    /// One for each complete block of `tokens`.
    hashes: Vec<BlockHash>,
    eviction_hint: EvictionHint,
    /// When a step last ended while it was running.
    pub(super) last_step: Option<Instant>,
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    /// Leading tokens whose KV is in the blocks.
    pub computed: usize,
    /// Tokens to compute in the coming step.
    pub scheduled: usize,
    /// If it scores its prompt: those of its tokens so far, from the second on.
    pub scores: Vec<Logprobs>,
    /// The complete blocks, and then those that are still being written.
    pub sealed: Chain,
    pub open: VecDeque<OpenBlock>,
    /// Tokens that were found rather than computed. `None` once it has been reported.
    reuse: Option<Reuse>,
    /// The most tokens that it had computed when it was preempted, if it ever was.
    preempted_at: Option<usize>,
    /// Whether the worker that computes its prompt has begun to.
    prefill_has_started: bool,
    /// What this worker's caches had when it arrived. It estimates the work of a waiting request.
    cached_on_arrival: Blocks,
    /// Whether some of those were below the device.
    has_blocks_in_tiers: bool,
    /// Leading blocks that have been offered to the lower tiers. Preemption does not reset it.
    offloaded: Blocks,
    /// A clear turns these off for the requests that are under way.
    may_offload: bool,
    may_cache_on_device: bool,
}

impl Sequence {
    pub(super) fn new(request: Request, arrival: u64, block_size: BlockSize) -> Self {
        Self {
            ticket: request.ticket,
            tenant: TenantId::of(&request.tenant),
            arrival,
            work: request.work,
            peer: request.peer,
            lease: request.lease,
            constraint: request.constraint,
            prompt_length: request.prompt.len(),
            block_size,
            root: request.root,
            hashes: request.hashes,
            eviction_hint: request.eviction_hint,
            last_step: None,
            tokens: request.prompt,
            computed: 0,
            scheduled: 0,
            scores: Vec::new(),
            sealed: Chain::default(),
            open: VecDeque::new(),
            reuse: Some(Reuse::default()),
            preempted_at: None,
            prefill_has_started: false,
            cached_on_arrival: Blocks(0),
            has_blocks_in_tiers: false,
            offloaded: Blocks(0),
            may_offload: true,
            may_cache_on_device: true,
        }
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// While it scores its prompt: how many of the likeliest tokens each score has.
    pub fn scoring(&self) -> Option<usize> {
        let decode = self.work.as_decode()?;
        let is_scoring = decode.scores_prompt && self.tokens.len() == self.prompt_length;
        Some(decode.logprobs.filter(|_| is_scoring)? as usize)
    }

    /// Those of the coming step, without any whose logits score the prompt's next token.
    pub fn unscored_positions(&self) -> Range<usize> {
        let end = self.computed + self.scheduled;
        match self.scoring() {
            Some(_) => end.min(self.prompt_length - 1)..end,
            None => self.computed..end,
        }
    }

    /// Whether it is a decode rather than a prefill.
    pub fn generates(&self) -> bool {
        matches!(self.work, Work::Decode(_))
    }

    /// How to pick a token, if the coming step ends in one.
    pub fn sampling(&self) -> Option<&Decode> {
        if self.scheduled == self.remaining() {
            self.work.as_decode()
        } else {
            None
        }
    }

    /// Those that may be picked next: one bit per token, lowest first. `None` allows all.
    pub fn allowed_tokens(&self, vocab_size: usize) -> Result<Option<Vec<u8>>> {
        let decode = self.work.as_decode().expect("only a decode picks");
        let should_go_on = self.generated() < Tokens(decode.min_tokens as usize);
        if let Some(constraint) = &self.constraint {
            return constraint.allowed_tokens(should_go_on).map(Some);
        }
        if !should_go_on {
            return Ok(None);
        }
        let mut bits = vec![u8::MAX; vocab_size.div_ceil(8)];
        forbid(&mut bits, &decode.end_tokens);
        Ok(Some(bits))
    }

    /// To be called with one of the [`Self::allowed_tokens`], once it has been picked.
    pub fn follow_pick(&mut self, token: u32) -> Result<()> {
        match &mut self.constraint {
            Some(constraint) => constraint.follow(token),
            None => Ok(()),
        }
    }

    /// Where the answer starts in `tokens`. After a takeover, that is inside this worker's prompt.
    pub fn answer_start(&self) -> usize {
        match &self.work {
            Work::Decode(decode) => self.prompt_length - decode.resumed_tokens as usize,
            Work::Prefill { .. } => self.prompt_length,
        }
    }

    /// Tokens that have yet to be computed.
    pub(super) fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// Whether more than the last token is left, so that it shares the step's token budget.
    pub fn has_prompt_to_compute(&self) -> bool {
        self.remaining() > 1
    }

    /// The prompt tokens that this worker expects to compute for it.
    pub(super) fn expected_prefill(&self) -> Tokens {
        if !self.has_prompt_to_compute() || self.work.prefill_source().is_some() {
            return Tokens(0);
        }
        let at_peer = Blocks(self.peer.as_ref().map_or(0, |peer| peer.blocks as usize));
        let reusable = self
            .block_size
            .tokens_in(self.cached_on_arrival.max(at_peer));
        Tokens(
            self.tokens
                .len()
                .saturating_sub(self.computed.max(reusable.0)),
        )
    }

    /// The blocks that a cache may supply. The last token is always computed, for its logits.
    fn reusable_hashes(&self) -> &[BlockHash] {
        let tokens = match self.scoring() {
            Some(_) => self.scores.len(),
            None => self.tokens.len() - 1,
        };
        let blocks = self.block_size.complete_blocks(Tokens(tokens));
        &self.hashes[..blocks.0]
    }

    /// The hash of the tokens after the last of `hashes`, if there are any.
    fn next_hash(&self) -> Option<BlockHash> {
        let hashed = self.block_size.tokens_in(Blocks(self.hashes.len()));
        let rest = &self.tokens[hashed.0..];
        if rest.is_empty() {
            return None;
        }
        Some(self.hashes.last().unwrap_or(&self.root).child(rest))
    }

    /// The blocks that its tokens so far take.
    pub(super) fn needed_blocks(&self) -> Blocks {
        self.block_size.blocks_to_hold(Tokens(self.tokens.len()))
    }

    pub(super) fn missing_blocks(&self) -> Blocks {
        Blocks(self.needed_blocks().0 - self.sealed.len() - self.open.len())
    }

    fn sealed_tokens(&self) -> usize {
        self.block_size.tokens_in(Blocks(self.sealed.len())).0
    }

    /// Notes how much of the prompt is cached now, without holding it.
    pub(super) fn note_cached_prefix(&mut self, cache: &BlockCache, tiers: &Tiers) {
        let on_device = cache.count_prefix(self.reusable_hashes());
        let in_tiers = tiers.count_prefix(&self.reusable_hashes()[on_device..]);
        self.cached_on_arrival = Blocks(on_device + in_tiers);
        self.has_blocks_in_tiers = in_tiers > 0;
    }

    /// Whether it needs a prefill that is still queued. Until that starts, it must take no blocks.
    pub(super) fn awaits_prefill(&self) -> bool {
        self.work.prefill_source().is_some()
            && !self.prefill_has_started
            && needs_prefill(self.cached_on_arrival, Blocks(self.reusable_hashes().len()))
    }

    pub(super) fn settle_prefill(&mut self, has_started: bool) {
        self.prefill_has_started = has_started;
        if !has_started {
            self.work.take_prefill_source();
        }
    }

    /// Whether it expects blocks from a lower tier or from another worker.
    pub(super) fn expects_to_fetch(&self) -> bool {
        self.has_blocks_in_tiers || self.peer.is_some() || self.work.prefill_source().is_some()
    }

    /// Other workers are asked only once. From here on, whatever is missing is computed.
    pub(super) fn forget_sources(&mut self) {
        self.work.take_prefill_source();
        self.peer = None;
        self.cached_on_arrival = Blocks(0);
        self.has_blocks_in_tiers = false;
    }

    /// Takes the cached prefix and room for all other tokens, or else nothing.
    pub(super) fn reserve(&mut self, cache: &BlockCache) -> bool {
        let cached = cache.lookup(self.reusable_hashes());
        let Some(open) = cache.allocate(self.needed_blocks().0 - cached.len()) else {
            return false;
        };
        self.sealed = cached;
        self.open = open.into();
        self.computed = self.sealed_tokens();
        self.count_device_reuse(Tokens(self.computed));
        true
    }

    /// Moves the open blocks into a fetch, if anything could fill them.
    pub(super) fn start_fetch(&mut self, tiers: &Tiers) -> Option<Fetch> {
        let found = Blocks(self.sealed.len());
        let reusable = Blocks(self.reusable_hashes().len());
        let next_hash = self.reusable_hashes().get(found.0);
        let is_in_tiers = next_hash.is_some_and(|hash| tiers.may_supply(*hash));
        let has_more = |peer: &&Source| found < reusable.min(Blocks(peer.blocks as usize));
        let peer = self.peer.as_ref().filter(has_more).cloned();
        let mut prefill = None;
        if self.prefill_has_started && needs_prefill(found, reusable) {
            prefill = self.work.prefill_source().cloned();
        }
        if !is_in_tiers && peer.is_none() && prefill.is_none() {
            return None;
        }

        let mut hashes = self.hashes.clone();
        hashes.extend(self.next_hash());
        let mut fetch = Fetch::new(hashes, found, std::mem::take(&mut self.open));
        fetch.reusable = reusable;
        fetch.peer = peer;
        fetch.prefill = prefill;
        Some(fetch)
    }

    /// Takes the blocks back. Those that the fetch did not fill are computed.
    pub(super) fn finish_fetch(&mut self, fetch: Fetch) {
        let present = self.block_size.tokens_in(fetch.present());
        self.open = fetch.filled.into_iter().chain(fetch.empty).collect();
        if let Some(reuse) = self.unreported_reuse() {
            *reuse = Reuse {
                device: reuse.device,
                ..fetch.reuse
            };
        }
        self.advance_to(present.0.min(self.tokens.len() - 1));
    }

    /// Takes its part in the coming step. A decode runs unless its schema's mask is late, and
    /// prompts share the `budget`.
    pub(super) fn schedule(&mut self, cache: &BlockCache, budget: &mut Tokens) {
        if let Some(constraint) = &self.constraint
            && !constraint.is_ready()
        {
            self.scheduled = 0;
            return;
        }
        if !self.has_prompt_to_compute() {
            self.scheduled = 1;
        } else if budget.0 > 0 {
            self.catch_up(cache);
            self.scheduled = self.remaining().min(budget.0);
            budget.0 -= self.scheduled;
        } else {
            self.scheduled = 0;
            return;
        }
        if let Some(lease) = &self.lease {
            lease.computing_from(Blocks(self.sealed.len()));
        }
    }

    /// Skips blocks that another request has completed since this one took its room.
    fn catch_up(&mut self, cache: &BlockCache) {
        while self.computed == self.sealed_tokens()
            && let Some(hash) = self.reusable_hashes().get(self.sealed.len())
            && let Some(block) = cache.get(*hash)
        {
            self.open.pop_front();
            self.sealed.push(block);
            self.computed = self.sealed_tokens();
            self.count_device_reuse(self.block_size.tokens_in(Blocks(1)));
        }
    }

    fn count_device_reuse(&mut self, tokens: Tokens) {
        if let Some(reuse) = self.unreported_reuse() {
            reuse.device += tokens.0 as u32;
        }
    }

    /// The reuse so far, while it can still grow. What a preempted request finds again is its own
    /// work, not reuse.
    fn unreported_reuse(&mut self) -> Option<&mut Reuse> {
        if self.preempted_at.is_some() {
            return None;
        }
        self.reuse.as_mut()
    }

    /// Whether it has got further than ever before. Only then may another tenant preempt it, so
    /// that it ends however often that happens.
    pub(super) fn has_progressed(&self) -> bool {
        self.computed > self.preempted_at.unwrap_or(0)
    }

    /// Those of the coming step, without any that it had computed before it was preempted.
    pub(super) fn newly_scheduled(&self) -> Tokens {
        let known = self.computed.max(self.preempted_at.unwrap_or(0));
        Tokens((self.computed + self.scheduled).saturating_sub(known))
    }

    /// Gives up all blocks. The complete ones stay cached until they are evicted.
    pub(super) fn preempt(&mut self) {
        self.preempted_at = self.preempted_at.max(Some(self.computed));
        // It will want them again, whatever later requests do.
        self.rank_blocks(&EvictionHint::default());
        self.open.clear();
        self.sealed = Chain::default();
        self.computed = 0;
        self.scheduled = 0;
    }

    fn rank_blocks(&self, hint: &EvictionHint) {
        if let Some(now) = self.last_step {
            self.sealed.raise(hint.ranks(Tier::Device, now));
        }
    }

    /// Records that the first `computed` tokens have their KV, and seals the blocks that they fill.
    pub(super) fn advance_to(&mut self, computed: usize) {
        self.computed = computed;
        let complete = self.block_size.complete_blocks(Tokens(computed));
        while self.sealed.len() < complete.0 {
            let block = self.open.pop_front().expect("computed tokens have blocks");
            let sealed = if self.may_cache_on_device {
                block.seal(self.hashes[self.sealed.len()])
            } else {
                block.seal_private()
            };
            self.sealed.push(sealed);
        }
    }

    /// Offers each complete block of the prompt to the lower tiers, once. Generated blocks wait
    /// until a later prompt contains them.
    pub(super) fn offload(&mut self, tiers: &Tiers, now: Instant) {
        let in_prompt = self.block_size.complete_blocks(Tokens(self.prompt_length));
        let complete = in_prompt.min(Blocks(self.sealed.len()));
        if self.may_offload && complete > self.offloaded && !tiers.is_empty() {
            let blocks: Chain = self.sealed[..complete.0].iter().cloned().collect();
            tiers.offload(
                &self.hashes,
                Arc::new(blocks),
                self.offloaded.0,
                &self.eviction_hint,
                now,
            );
            self.offloaded = complete;
        }
    }

    /// After a clear, its blocks stay out of the lower tiers, and with `device` out of that too.
    pub(super) fn note_clear(&mut self, device: bool) {
        self.may_offload = false;
        if device {
            self.may_cache_on_device = false;
        }
    }

    /// Ends a prefill: the partial last block becomes visible to the pull too.
    pub(super) fn seal_partial_block(&mut self) {
        if let Some(block) = self.open.pop_front()
            && let Some(hash) = self.next_hash()
        {
            self.sealed.push(block.seal_partial(hash));
        }
    }

    /// Appends a generated token, and says whether the answer ends with it.
    pub(super) fn push_token(&mut self, token: u32) -> Finish {
        self.tokens.push(token);
        if self.tokens.len().is_multiple_of(self.block_size.get()) {
            self.hashes.extend(self.next_hash());
        }
        let decode = self.work.as_decode().expect("only a decode generates");
        if decode.end_tokens.contains(&token) {
            Finish::EndToken
        } else if self.generated() >= Tokens(decode.max_tokens as usize) {
            Finish::Length
        } else {
            Finish::None
        }
    }

    pub(super) fn generated(&self) -> Tokens {
        Tokens(self.tokens.len() - self.prompt_length)
    }

    /// The first output also carries the reuse.
    pub(super) fn output(&mut self, tokens: Vec<u32>, finish: Finish) -> Output {
        Output {
            ticket: self.ticket.0,
            tokens,
            reuse: self.reuse.take(),
            prompt_logprobs: std::mem::take(&mut self.scores),
            finish: finish.into(),
            ..Output::default()
        }
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.rank_blocks(&self.eviction_hint);
    }
}
