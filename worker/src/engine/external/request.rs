//! One request's way through the worker: what it waits for before the engine has it, and after.
//!
//! ```text
//! checked ──▶ its prefill has started ──▶ its tenant's turn ──▶ in the engine ──▶ done, or leased
//!                                                                 ▲ preempted │
//!                                                                 └───────────┘
//! ```
//!
//! It holds no block until the engine has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_protocol::Tokens;
use baton_protocol::wire::{Output, Source};

use super::adapter::{Invalid, Note, OwnHandOver};
use super::attempt::{Attempt, Ending, RequestRecord};
use super::embedding;
use super::engine::ExternalEngine;
use super::load::RequestLoad;
use super::request_blocks::RequestBlocks;
use crate::request::{Request, Work};

/// How long an engine may take to exit once its scheduler has died.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RequestTask {
    engine: Arc<ExternalEngine>,
    record: RequestRecord,
    /// The part of the prompt that the engine is expected to compute.
    uncomputed: Tokens,
}

impl RequestTask {
    /// From here on the request counts in the worker's load.
    pub fn new(engine: Arc<ExternalEngine>, request: Request) -> Self {
        let prompt = Tokens(request.prompt.len());
        let uncomputed = if request.work.prefill_source().is_some() {
            Tokens(0)
        } else if request.work.scores_prompt() {
            prompt
        } else {
            let cached = engine.mirror.lock().count_prefix(&request.hashes);
            Tokens(prompt.0 - engine.block_size.tokens_in(cached).0)
        };
        let load = RequestLoad {
            prompt,
            uncomputed,
            generates: request.work.as_decode().is_some(),
            is_sent: false,
            is_batch: request.standing.is_batch,
        };
        let record = RequestRecord {
            load: engine.load.add(request.ticket, load),
            blocks: RequestBlocks::new(&engine, &request),
            answer: Vec::new(),
            piece_lengths: Vec::new(),
            preemptions: 0,
            request,
        };
        Self {
            engine,
            record,
            uncomputed,
        }
    }

    pub async fn run(mut self) {
        if let Err(error) = self.complete().await {
            self.report(&error).await;
        } else if let Work::Prefill { lease_duration } = self.record.request.work {
            self.hold_lease(lease_duration).await;
        }
    }

    async fn complete(&mut self) -> Result<()> {
        if self.engine.embeds {
            return embedding::run(&self.engine, &self.record).await;
        }
        if let Some(decode) = self.record.request.work.as_decode() {
            self.engine.adapter.check(decode)?;
            ensure!(
                decode.resumed_tokens == 0 || !decode.is_constrained(),
                "{} cannot take over an answer that has a schema",
                self.engine.adapter.name()
            );
        }
        let mut own_hand_over = self.prepare_own_hand_over().await;
        self.await_prefill_start().await;
        let tenant = &self.record.request.tenant;
        // A preempted request has had its turn, and does not queue for slots again.
        let mut slots = Some(
            self.engine
                .admission
                .await_slots(tenant, self.uncomputed)
                .await,
        );
        loop {
            let sent = Attempt::send(
                &self.engine,
                &mut self.record,
                own_hand_over.take(),
                slots.take(),
            );
            match sent.await?.run().await? {
                Ending::Finished => return Ok(()),
                Ending::CutShort => {}
                Ending::Preempted => self.record.preemptions += 1,
            }
        }
    }

    async fn prepare_own_hand_over(&mut self) -> Option<OwnHandOver> {
        if !self.engine.adapter.hands_over_itself() {
            return None;
        }
        if self.record.request.lease.is_some() {
            return Some(OwnHandOver::Send);
        }
        let prefill = self.record.request.work.take_prefill_source()?;
        match self.read_note(&prefill).await {
            Ok(note) => Some(OwnHandOver::Receive(note)),
            Err(error) => {
                tracing::warn!(%error, "computing the prompt, since its prefill left no note");
                None
            }
        }
    }

    async fn read_note(&self, prefill: &Source) -> Result<Note> {
        let note = self.engine.store.read_note(prefill).await?;
        Ok(serde_json::from_slice(&note)?)
    }

    /// The engine sets a request's blocks aside as soon as it can. They must not be held for a
    /// prefill that is itself still waiting for blocks.
    async fn await_prefill_start(&mut self) {
        let RequestRecord {
            request, blocks, ..
        } = &mut self.record;
        let Some(prefill) = request.work.prefill_source() else {
            return;
        };
        let is_needed = self.engine.cache.is_some() && !blocks.are_all_local(request);
        if !is_needed || !self.engine.store.await_prefill_start(prefill).await {
            request.work.take_prefill_source();
        }
    }

    /// A decode worker that has pulled the blocks cancels the request before this returns.
    async fn hold_lease(&self, duration: Duration) {
        // Under the engine's own hand-over, its own lease holds the blocks.
        let holds_blocks = self.record.blocks.are_lent(&self.record.request);
        if holds_blocks && self.record.blocks.lacks_window() {
            // The decode worker would wait for the window until the lease ended.
            tracing::warn!("giving up a lease, since the engine has not kept the prompt's window");
            self.engine.load.count_abandoned_lease();
            return;
        }
        tokio::select! {
            () = tokio::time::sleep(duration) => {}
            () = self.engine.standstill.notified(), if holds_blocks => {
                tracing::warn!("giving up a lease, since requests wait and none can start");
                self.engine.load.count_abandoned_lease();
            }
        }
    }

    async fn report(&self, error: &anyhow::Error) {
        let ticket = self.record.request.ticket.0;
        let message = format!("{error:#}");
        if error.is::<Invalid>() {
            self.engine
                .outputs
                .deliver([Output::invalid(ticket, message)]);
            return;
        }
        // Routers give up on a request that crashes workers, so a crash must not look like a
        // refusal. The worker exits during this wait.
        if self.record.answer.is_empty() && self.engine.adapter.context_length().await.is_err() {
            tokio::time::sleep(EXIT_TIMEOUT).await;
        }
        self.engine
            .outputs
            .deliver([Output::refusal(ticket, message)]);
    }
}
