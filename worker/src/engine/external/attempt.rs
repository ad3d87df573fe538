//! One stay of a request in the engine, until it finishes or is preempted.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::Tokens;
use baton_protocol::wire::{Finish, Image, Output};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use tokio::time::timeout;

use super::adapter::{Chunks, Generation, LoadedImages, Note, OwnHandOver};
use super::admission::{QueueSlots, Share};
use super::connector::{Notice, Notices};
use super::engine::ExternalEngine;
use super::load::CountedRequest;
use super::request_blocks::RequestBlocks;
use crate::request::{Decode, PromptImages, Request, Work};

/// A notice leaves the engine before the tokens that follow it, but travels another way.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this many, a request is left to finish.
const MAX_PREEMPTIONS: u32 = 8;
/// Of an answer's allowance, no more than this counts in its tenant's share. It is often the whole
/// context, and seldom used.
const MAX_COUNTED_ANSWER: u32 = 512;

/// What lasts from one attempt to the next.
pub struct RequestRecord {
    pub request: Request,
    pub load: CountedRequest,
    pub blocks: RequestBlocks,
    /// The tokens generated so far.
    pub answer: Vec<u32>,
    /// If the engine reads the reply: the number of those tokens in each of its pieces.
    pub piece_lengths: Vec<u32>,
    pub preemptions: u32,
}

pub enum Ending {
    Finished,
    Preempted,
    /// The engine has stopped at an end token of its own.
    CutShort,
}

/// Dropping it stops the engine's work.
pub struct Attempt<'a> {
    engine: &'a ExternalEngine,
    record: &'a mut RequestRecord,
    chunks: Chunks,
    notices: Notices,
    share: Share,
    /// The mirror's count when the request was sent.
    stored_events: u64,
    /// Whether the engine fetches or keeps the prompt's blocks by its own means. That works once.
    has_own_hand_over: bool,
    reused_by_prefill: Tokens,
    /// For the decode worker, under the engine's own hand-over.
    note: Option<Note>,
    has_generated: bool,
    /// Whether the connector has said that the engine is done with the request.
    has_left_scheduler: bool,
}

impl RequestRecord {
    /// To the engine, a prefill is a request for one token.
    fn remaining_work(&self) -> Decode {
        match &self.request.work {
            Work::Decode(decode) => {
                let mut rest = decode.clone();
                rest.max_tokens -= self.answer.len() as u32;
                rest.min_tokens = rest.min_tokens.saturating_sub(self.answer.len() as u32);
                rest.scores_prompt &= self.answer.is_empty();
                rest.resumed_tokens += self.answer.len() as u32;
                if let Some(reading) = &mut rest.engine_reading {
                    reading.piece_lengths.extend(&self.piece_lengths);
                }
                rest
            }
            Work::Prefill { .. } => Decode {
                max_tokens: 1,
                ..Decode::default()
            },
        }
    }
}

/// Whether the engine goes on with the same answer, when its first tokens come as part of the
/// prompt. A schema would start again, and these penalties would forget them.
fn can_resume(decode: &Decode) -> bool {
    !decode.is_constrained()
        && decode.sampling.presence_penalty == 0.0
        && decode.sampling.frequency_penalty == 0.0
}

/// Tensors are large, so they are made only when the engine is about to get the request.
async fn load_images(
    engine: &ExternalEngine,
    request: &mut Request,
) -> Result<Option<LoadedImages>> {
    let Some(expected) = &request.images else {
        return Ok(None);
    };
    let mut loaded = engine.adapter.load_images(&expected.chat).await?;
    let lengths = |images: &[Image]| Vec::from_iter(images.iter().map(|image| image.length));
    ensure!(
        lengths(&loaded.images) == lengths(&expected.images),
        "its images now take another number of tokens than when it was rendered"
    );
    // The text around them may have changed, as a template's date does at midnight.
    for (image, expected) in loaded.images.iter_mut().zip(&expected.images) {
        image.offset = expected.offset;
    }
    // A URL may give another picture by now, whose blocks must not get the first one's names.
    if loaded.images != expected.images {
        let images = PromptImages {
            images: loaded.images.clone(),
            chat: expected.chat.clone(),
        };
        request.set_images(images, engine.block_size);
    }
    Ok(Some(loaded))
}

impl<'a> Attempt<'a> {
    pub async fn send(
        engine: &'a ExternalEngine,
        record: &'a mut RequestRecord,
        own_hand_over: Option<OwnHandOver>,
        slots: Option<QueueSlots>,
    ) -> Result<Self> {
        let images = load_images(engine, &mut record.request).await?;
        let request = &record.request;
        let mut promised = Tokens(0);
        let mut reused_by_prefill = Tokens(0);
        if let Some(OwnHandOver::Receive(note)) = &own_hand_over {
            reused_by_prefill = engine.adapter.reused_by_prefill(note);
        } else {
            promised = engine
                .block_size
                .tokens_in(record.blocks.loadable(request).await);
        }
        let on_device = engine
            .block_size
            .tokens_in(record.blocks.note_sending(request));
        record.load.note_sending(promised.max(on_device));
        engine.traffic.sent_requests.fetch_add(1, Relaxed);

        let prompt = [request.prompt.as_slice(), &record.answer].concat();
        let decode = record.remaining_work();
        let size = Tokens(prompt.len() + decode.max_tokens.min(MAX_COUNTED_ANSWER) as usize);
        let share = engine.admission.enter(request, size, slots);
        let notices = engine.connector.subscribe();

        let stored_events = engine.mirror.lock().stored_events();
        let has_own_hand_over = own_hand_over.is_some();
        let generation = Generation {
            prompt: &prompt,
            images,
            decode: &decode,
            lora: request.lora.as_deref(),
            salt: record.blocks.salt(),
            priority: share.priority(),
            instructions: Some(record.blocks.instructions(request, notices.tag(), promised)),
            own_hand_over,
        };
        Ok(Self {
            chunks: engine.adapter.generate(generation).await?,
            engine,
            record,
            notices,
            share,
            stored_events,
            has_own_hand_over,
            reused_by_prefill,
            note: None,
            has_generated: false,
            has_left_scheduler: false,
        })
    }

    pub async fn run(mut self) -> Result<Ending> {
        let ending = self.relay().await?;
        match ending {
            Ending::Finished => {
                self.record
                    .load
                    .note_finish(Tokens(self.record.answer.len()));
                self.attend_until(|attempt| attempt.has_left_scheduler)
                    .await;
                // A connection that has been read to its end can be used again.
                let _ = timeout(NOTICE_TIMEOUT, self.chunks.count()).await;
            }
            Ending::Preempted => self.leave().await,
            Ending::CutShort => {
                self.attend_until(|attempt| attempt.has_left_scheduler)
                    .await;
            }
        }
        Ok(ending)
    }

    /// Passes the engine's tokens on.
    async fn relay(&mut self) -> Result<Ending> {
        loop {
            self.share.set_preemptible(self.is_preemptible());
            tokio::select! {
                () = self.share.preempted() => return Ok(Ending::Preempted),
                notice = self.notices.next() => {
                    if matches!(notice, Notice::Waiting) {
                        self.give_up_if_lending()?;
                    }
                    self.attend(notice).await;
                }
                chunk = self.chunks.try_next() => {
                    let chunk = chunk?.context("the engine's answer ended early")?;
                    if chunk.note.is_some() {
                        self.note = chunk.note;
                    }
                    let is_last = chunk.output.finish() != Finish::None;
                    if is_last || !chunk.output.is_empty() {
                        self.deliver(chunk.output).await;
                    }
                    if is_last {
                        self.share.set_preemptible(false);
                        return Ok(Ending::Finished);
                    }
                    if chunk.is_cut_short {
                        return Ok(Ending::CutShort);
                    }
                }
            }
        }
    }

    fn is_preemptible(&self) -> bool {
        let RequestRecord {
            request,
            blocks,
            answer,
            preemptions,
            ..
        } = &*self.record;
        if *preemptions >= MAX_PREEMPTIONS || (self.has_own_hand_over && answer.is_empty()) {
            return false;
        }
        match &request.work {
            // A decode worker holds blocks for a prefill that has started.
            Work::Prefill { .. } => !blocks.has_started(),
            Work::Decode(_) if answer.is_empty() => true,
            Work::Decode(decode) => can_resume(decode) && answer.len() < decode.max_tokens as usize,
        }
    }

    /// Stops the engine's work, and waits until the engine has freed the request's blocks.
    async fn leave(&mut self) {
        tracing::debug!("preempted for another tenant");
        if self.record.blocks.has_started() {
            self.engine.load.count_preemption();
        }
        self.chunks = stream::empty().boxed();
        let left = async {
            while !self.has_left_scheduler {
                // A load that comes now is dropped, and so ends at once.
                self.has_left_scheduler = matches!(self.notices.next().await, Notice::Finished);
            }
        };
        let _ = timeout(NOTICE_TIMEOUT, left).await;
    }

    /// A prefill that the engine has preempted would wait for blocks while it lends others, and
    /// while its decode worker holds blocks for it.
    fn give_up_if_lending(&self) -> Result<()> {
        let RequestRecord {
            request, blocks, ..
        } = &*self.record;
        if blocks.has_started() && blocks.are_lent(request) {
            tracing::warn!("giving up a lease, since the engine has preempted its prefill");
            self.engine.load.count_abandoned_lease();
            bail!("the engine has preempted the prefill");
        }
        Ok(())
    }

    async fn deliver(&mut self, mut output: Output) {
        self.engine.traffic.token_chunks.fetch_add(1, Relaxed);
        output.ticket = self.record.request.ticket.0;
        if !self.has_generated {
            self.has_generated = true;
            // Without a connector, this is the first sign of it.
            self.share.note_admitted();
        }
        if self.record.answer.is_empty() {
            self.attend_until(|attempt| attempt.record.blocks.has_started())
                .await;
            self.describe_first_output(&mut output);
        }
        self.record.answer.extend(&output.tokens);
        self.record.piece_lengths.extend(output.piece_lengths());
        if let Some(lease) = &self.record.request.lease
            && output.finish() != Finish::None
        {
            lease.leave_note(self.note.take().map(|note| Value::Object(note).to_string()));
            output.tokens.clear();
            output.set_finish(Finish::Prefilled);
        }
        self.engine.outputs.deliver([output]);
    }

    fn describe_first_output(&self, output: &mut Output) {
        let mut reuse = self.record.blocks.reuse().unwrap_or_default();
        reuse.peer += (self.reused_by_prefill.0 as u32).saturating_sub(reuse.total());
        output.reuse = Some(reuse);
        self.record.load.note_first_token();
        let reusable = self
            .engine
            .block_size
            .tokens_in(self.record.blocks.reusable());
        if Tokens(reuse.total() as usize) < reusable {
            self.engine.load.expect_event(self.stored_events);
        }
    }

    /// Attends to notices until `is_done`, or until they stop coming.
    async fn attend_until(&mut self, is_done: fn(&Self) -> bool) {
        // Without a connector, only an adapter sends notices, and those are here already.
        let limit = match self.engine.scheduler {
            Some(_) => NOTICE_TIMEOUT,
            None => Duration::ZERO,
        };
        while !is_done(self) {
            match timeout(limit, self.notices.next()).await {
                Ok(notice) => self.attend(notice).await,
                Err(_) => return,
            }
        }
    }

    async fn attend(&mut self, notice: Notice) {
        let RequestRecord {
            request, blocks, ..
        } = &mut *self.record;
        match notice {
            Notice::Waiting => self.share.note_waiting(),
            Notice::Allocated { found, load } => {
                self.share.note_admitted();
                if load.is_some() {
                    self.share.set_preemptible(false);
                }
                blocks.fill(request, found, load).await;
            }
            Notice::Started { reused } => {
                self.share.note_admitted();
                blocks.note_start(request, reused);
            }
            Notice::Computed(pinned) => blocks.save(request, pinned),
            Notice::Finished => self.has_left_scheduler = true,
        }
    }
}
