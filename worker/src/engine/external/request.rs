//! One request's way through the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::Tokens;
use baton_protocol::wire::{Finish, Output, Source};
use futures::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use super::adapter::{Chunks, Generation, Invalid, Note, OwnHandOver};
use super::connector::{Instructions, Notice, Notices};
use super::engine::ExternalEngine;
use super::load::{CountedRequest, RequestLoad};
use super::request_blocks::RequestBlocks;
use crate::request::{Decode, Request, Work};

/// A notice leaves the engine before the tokens that follow it, but travels another way.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long an engine may take to exit once its scheduler has died.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RequestTask {
    engine: Arc<ExternalEngine>,
    request: Request,
    load: CountedRequest,
    blocks: RequestBlocks,
    /// The tokens generated so far.
    answer: Vec<u32>,
}

/// The request while the engine has it. Dropping it stops the engine's work.
struct Attempt {
    chunks: Chunks,
    notices: Notices,
    /// The mirror's count when the request was sent.
    stored_events: u64,
    reused_by_prefill: Tokens,
    /// For the decode worker, if the engine hands over by its own means.
    note: Option<Note>,
    /// Whether the connector has said that the engine is done with the request.
    has_left_scheduler: bool,
}

impl RequestTask {
    /// From here on the request counts in the worker's load.
    pub fn new(engine: Arc<ExternalEngine>, request: Request) -> Self {
        let prompt = Tokens(request.prompt.len());
        let uncomputed = if request.work.prefill_source().is_some() {
            Tokens(0)
        } else {
            let cached = engine.mirror.lock().count_prefix(&request.hashes);
            Tokens(prompt.0 - engine.block_size.tokens_in(cached).0)
        };
        let load = RequestLoad {
            prompt,
            uncomputed,
            generates: request.work.as_decode().is_some(),
            is_sent: false,
        };
        Self {
            load: engine.load.add(request.ticket, load),
            blocks: RequestBlocks::new(engine.clone(), &request),
            answer: Vec::new(),
            engine,
            request,
        }
    }

    pub async fn run(mut self) {
        if let Err(error) = self.complete().await {
            self.report(&error).await;
        } else if let Work::Prefill { lease_duration } = self.request.work {
            self.hold_lease(lease_duration).await;
        }
    }

    /// A decode worker that has pulled the blocks cancels the request before this returns.
    async fn hold_lease(&self, duration: Duration) {
        tokio::select! {
            () = tokio::time::sleep(duration) => {}
            // Under the engine's own hand-over, its own lease holds the blocks.
            () = self.engine.standstill.notified(), if self.blocks.are_lent(&self.request) => {
                tracing::warn!("giving up a lease, since requests wait and none can start");
                self.engine.load.count_abandoned_lease();
            }
        }
    }

    async fn report(&self, error: &anyhow::Error) {
        let ticket = self.request.ticket.0;
        let message = format!("{error:#}");
        let output = if error.is::<Invalid>() {
            Output::invalid(ticket, message)
        } else {
            // Routers give up on a request that crashes workers, so a crash must not look like a
            // refusal. The worker exits during this wait.
            if self.answer.is_empty() && self.engine.adapter.context_length().await.is_err() {
                tokio::time::sleep(EXIT_TIMEOUT).await;
            }
            Output::refusal(ticket, message)
        };
        self.engine.outputs.deliver([output]);
    }

    async fn complete(&mut self) -> Result<()> {
        if let Some(decode) = self.request.work.as_decode() {
            self.engine.adapter.check(decode)?;
            ensure!(
                decode.resumed_tokens == 0 || decode.json_schema.is_none(),
                "{} cannot take over an answer that has a schema",
                self.engine.adapter.name()
            );
        }
        let own_hand_over = self.prepare_own_hand_over().await;
        self.await_prefill_start().await;
        let mut attempt = self.send(own_hand_over).await?;
        self.relay(&mut attempt).await?;
        self.load.note_finish(Tokens(self.answer.len()));
        self.attend_until(&mut attempt, |_, attempt| attempt.has_left_scheduler)
            .await;
        // A connection that has been read to its end can be used again.
        let _ = timeout(NOTICE_TIMEOUT, attempt.chunks.count()).await;
        Ok(())
    }

    async fn prepare_own_hand_over(&mut self) -> Option<OwnHandOver> {
        if !self.engine.adapter.hands_over_itself() {
            return None;
        }
        if self.request.lease.is_some() {
            return Some(OwnHandOver::Send);
        }
        let prefill = self.request.work.take_prefill_source()?;
        match self.read_note(&prefill).await {
            Ok(note) => Some(OwnHandOver::Receive(note)),
            Err(error) => {
                tracing::warn!(%error, "computing the prompt, since its prefill left no note");
                None
            }
        }
    }

    /// The engine sets a request's blocks aside as soon as it can. They must not be held for a prefill
    /// that is itself still waiting for blocks.
    async fn await_prefill_start(&mut self) {
        let Some(prefill) = self.request.work.prefill_source() else {
            return;
        };
        let is_needed = self.engine.cache.is_some() && !self.blocks.are_all_local(&self.request);
        if !is_needed || !self.engine.store.await_prefill_start(prefill).await {
            self.request.work.take_prefill_source();
        }
    }

    async fn read_note(&self, prefill: &Source) -> Result<Note> {
        let note = self.engine.store.read_note(prefill).await?;
        Ok(serde_json::from_slice(&note)?)
    }

    async fn send(&self, own_hand_over: Option<OwnHandOver>) -> Result<Attempt> {
        let engine = &self.engine;
        let salt = engine.mirror.lock().salt(self.request.root);
        let stored_events = engine.mirror.lock().stored_events();
        let mut promised = Tokens(0);
        let mut reused_by_prefill = Tokens(0);
        if let Some(OwnHandOver::Receive(note)) = &own_hand_over {
            reused_by_prefill = engine.adapter.reused_by_prefill(note);
        } else {
            promised = engine
                .block_size
                .tokens_in(self.blocks.loadable(&self.request).await);
        }
        let on_device = engine
            .block_size
            .tokens_in(self.blocks.on_device(&self.request));
        self.load.note_sending(promised.max(on_device));

        engine.traffic.sent_requests.fetch_add(1, Relaxed);
        let notices = engine.connector.subscribe();
        let generation = Generation {
            prompt: &self.request.prompt,
            decode: &self.remaining_work(),
            salt: salt.as_deref(),
            instructions: Some(Instructions {
                tag: notices.tag().to_owned(),
                promised_tokens: promised.0,
                wants_blocks: self.blocks.are_wanted(&self.request),
            }),
            own_hand_over,
        };
        Ok(Attempt {
            chunks: engine.adapter.generate(generation).await?,
            notices,
            stored_events,
            reused_by_prefill,
            note: None,
            has_left_scheduler: false,
        })
    }

    /// To the engine, a prefill is a request for one token.
    fn remaining_work(&self) -> Decode {
        match &self.request.work {
            Work::Decode(decode) => decode.clone(),
            Work::Prefill { .. } => Decode {
                max_tokens: 1,
                ..Decode::default()
            },
        }
    }

    /// Passes the engine's tokens on, until the last.
    async fn relay(&mut self, attempt: &mut Attempt) -> Result<()> {
        loop {
            tokio::select! {
                notice = attempt.notices.next() => {
                    if matches!(notice, Notice::Waiting) {
                        self.give_up_if_preempted_while_lending()?;
                    }
                    self.attend(attempt, notice).await;
                }
                chunk = attempt.chunks.try_next() => {
                    let chunk = chunk?.context("the engine's answer ended early")?;
                    if chunk.note.is_some() {
                        attempt.note = chunk.note;
                    }
                    let is_last = chunk.output.finish() != Finish::None;
                    if is_last || !chunk.output.tokens.is_empty() {
                        self.deliver(attempt, chunk.output).await;
                    }
                    if is_last {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// A prefill that the engine has preempted would wait for blocks while it lends others, and
    /// while its decode worker holds blocks for it.
    fn give_up_if_preempted_while_lending(&self) -> Result<()> {
        if self.blocks.has_started() && self.blocks.are_lent(&self.request) {
            tracing::warn!("giving up a lease, since the engine has preempted its prefill");
            self.engine.load.count_abandoned_lease();
            bail!("the engine has preempted the prefill");
        }
        Ok(())
    }

    async fn deliver(&mut self, attempt: &mut Attempt, mut output: Output) {
        self.engine.traffic.token_chunks.fetch_add(1, Relaxed);
        output.ticket = self.request.ticket.0;
        if self.answer.is_empty() {
            self.attend_until(attempt, |task, _| task.blocks.reuse().is_some())
                .await;
            self.describe_first_output(attempt, &mut output);
        }
        self.answer.extend(&output.tokens);
        if let Some(lease) = &self.request.lease
            && output.finish() != Finish::None
        {
            let note = attempt.note.take().map(serde_json::Value::Object);
            lease.leave_note(note.map(|note| note.to_string()));
            output.tokens.clear();
            output.set_finish(Finish::Prefilled);
        }
        self.engine.outputs.deliver([output]);
    }

    fn describe_first_output(&self, attempt: &Attempt, output: &mut Output) {
        let mut reuse = self.blocks.reuse().unwrap_or_default();
        reuse.peer += (attempt.reused_by_prefill.0 as u32).saturating_sub(reuse.total());
        output.reuse = Some(reuse);
        self.load.note_first_token();
        let reusable = self.engine.block_size.tokens_in(self.blocks.reusable());
        if Tokens(reuse.total() as usize) < reusable {
            self.engine.load.expect_event(attempt.stored_events);
        }
    }

    /// Attends to notices until `is_done`, or until they stop coming.
    async fn attend_until(&mut self, attempt: &mut Attempt, is_done: fn(&Self, &Attempt) -> bool) {
        let has_connector = self.engine.scheduler.is_some();
        while has_connector && !is_done(self, attempt) {
            match timeout(NOTICE_TIMEOUT, attempt.notices.next()).await {
                Ok(notice) => self.attend(attempt, notice).await,
                Err(_) => return,
            }
        }
    }

    async fn attend(&mut self, attempt: &mut Attempt, notice: Notice) {
        match notice {
            Notice::Waiting => {}
            Notice::Allocated { found, load } => {
                self.blocks.fill(&mut self.request, found, load).await;
            }
            Notice::Computed(pinned) => self.blocks.save(&self.request, pinned),
            Notice::Finished => attempt.has_left_scheduler = true,
        }
    }
}
