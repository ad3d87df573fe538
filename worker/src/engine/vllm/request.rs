//! One request's way through vLLM: what is loaded before it, what is saved from it, and its tokens.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_blocks::{BlockCache, BlockSource};
use baton_protocol::Blocks;
use baton_protocol::wire::{Finish, Output, Reuse, Source};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Engine;
use super::cache::Pinned;
use super::client::{Invalid, completion_body};
use super::connector::{Load, Notice, Notices, Pin};
use crate::fetch::Fetch;
use crate::request::{Decode, Request, Work};

/// The connector's word on a request leaves vLLM before the tokens do, but travels another way.
const NOTICE_PATIENCE: Duration = Duration::from_secs(1);
/// Blocks are verified here on their way into vLLM's memory.
const SCRATCH_BYTES: usize = 4 << 20;

pub struct Job {
    engine: Arc<Engine>,
    request: Request,
    notices: Notices,
    /// Changes when a cache is cleared, after which the request saves nothing and loads no more.
    cleared: watch::Receiver<()>,
    /// `Some` from when vLLM has admitted the request.
    reuse: Option<Reuse>,
    offloaded: usize,
    has_finished: bool,
}

impl Job {
    pub fn new(engine: Arc<Engine>, request: Request) -> Self {
        let (notices, cleared) = (engine.connector.follow(), engine.cleared.subscribe());
        Self {
            engine,
            request,
            notices,
            cleared,
            reuse: None,
            offloaded: 0,
            has_finished: false,
        }
    }

    pub async fn run(mut self) {
        let ticket = self.request.ticket;
        match (self.complete().await, &self.request.work) {
            (Ok(()), Work::Prefill { lease_duration }) => tokio::time::sleep(*lease_duration).await,
            (Ok(()), Work::Decode(_)) => {}
            (Err(error), _) => {
                let output = if error.is::<Invalid>() {
                    Output::invalid
                } else {
                    Output::refusal
                };
                self.engine
                    .outputs
                    .deliver([output(ticket.0, format!("{error:#}"))]);
            }
        }
    }

    fn reusable(&self) -> usize {
        (self.request.prompt.len() - 1) / self.engine.block_size
    }

    fn prefill_source(&self) -> Option<&Source> {
        match &self.request.work {
            Work::Decode(decode) => decode.prefill.as_ref(),
            Work::Prefill { .. } => None,
        }
    }

    async fn complete(&mut self) -> Result<()> {
        let (engine, ticket) = (self.engine.clone(), self.request.ticket);
        let decode = match &self.request.work {
            Work::Decode(decode) => decode.clone(),
            Work::Prefill { .. } => Decode {
                max_tokens: 1,
                ..Decode::default()
            },
        };
        ensure!(
            decode.resumed_tokens == 0 || decode.json_schema.is_none(),
            "vLLM cannot take over an answer that has a schema"
        );
        let (salt, stored_events) = {
            let mirror = engine.mirror.lock();
            (mirror.salt(self.request.root), mirror.stored_events)
        };
        let params = self.transfer_params().await;
        let reused_by_prefill = params["remote_prefill_cached_tokens"].as_u64().unwrap_or(0) as u32;
        let mut completion = engine
            .client
            .complete(&completion_body(
                &self.request.prompt,
                &decode,
                salt.as_deref(),
                params,
            ))
            .await?;
        let (mut is_first, mut output_tokens) = (true, 0);
        loop {
            let mut output = tokio::select! {
                output = completion.next() => output?,
                Some(notice) = self.notices.receiver.recv() => {
                    self.attend(notice).await;
                    continue;
                }
            };
            if std::mem::take(&mut is_first) {
                self.await_notices(|job| job.reuse.is_some()).await;
                let mut reuse = self.reuse.unwrap_or_default();
                reuse.peer += reused_by_prefill.saturating_sub(reuse.total());
                let is_new = self.reusable() * engine.block_size > reuse.total() as usize;
                engine.note_first_token(ticket, is_new.then(|| (Instant::now(), stored_events)));
                output.reuse = Some(reuse);
            }
            output_tokens += output.tokens.len();
            output.ticket = ticket.0;
            if output.finish() == Finish::None {
                engine.outputs.deliver([output]);
                continue;
            }
            if let Some(lease) = &self.request.lease {
                lease.leave_note(completion.kv_transfer_params.as_ref().map(Value::to_string));
                output = Output {
                    ticket: ticket.0,
                    reuse: output.reuse,
                    finish: Finish::Prefilled.into(),
                    ..Output::default()
                };
            }
            engine.outputs.deliver([output]);
            engine.note_finish(ticket, output_tokens);
            self.await_notices(|job| job.has_finished).await;
            let _ = timeout(NOTICE_PATIENCE, completion.close()).await;
            return Ok(());
        }
    }

    async fn transfer_params(&mut self) -> Value {
        let engine = self.engine.clone();
        let hashes = &self.request.hashes[..self.reusable()];
        let on_device = engine.mirror.lock().count_prefix(hashes);
        let from_peer = self
            .request
            .peer
            .as_ref()
            .map_or(0, |peer| peer.blocks as usize);
        let mut promised = match &engine.cache {
            None => 0,
            Some(_) if self.prefill_source().is_some() && !engine.uses_nixl => hashes.len(),
            Some(_) => engine
                .store
                .reach(hashes, Blocks(on_device))
                .await
                .0
                .max(from_peer.min(hashes.len())),
        };
        let mut params = json!({});
        if engine.uses_nixl && self.request.lease.is_some() {
            params["do_remote_decode"] = true.into();
        } else if engine.uses_nixl
            && let Work::Decode(decode) = &mut self.request.work
            && let Some(prefill) = decode.prefill.take()
        {
            match engine
                .store
                .read_note(&prefill)
                .await
                .context("it gave none")
                .and_then(|note| Ok(serde_json::from_slice(&note)?))
            {
                Ok(Value::Object(note)) => (params, promised) = (note.into(), 0),
                other => {
                    tracing::warn!(error = ?other.err(), "computing the prompt, since the prefill worker's NIXL details are missing")
                }
            }
        }
        let hands_over = self.request.lease.is_some() && !engine.uses_nixl;
        let wants_blocks =
            engine.cache.is_some() && (hands_over || !engine.store.tiers().is_empty());
        engine.note_sending(
            self.request.ticket,
            promised.max(on_device) * engine.block_size,
        );
        params["baton"] = json!({"ticket": self.notices.ticket, "promised": promised * engine.block_size, "wants_blocks": wants_blocks});
        params
    }

    async fn await_notices(&mut self, is_enough: impl Fn(&Self) -> bool) {
        while self.engine.has_connector
            && !is_enough(self)
            && let Ok(Some(notice)) = timeout(NOTICE_PATIENCE, self.notices.receiver.recv()).await
        {
            self.attend(notice).await;
        }
    }

    async fn attend(&mut self, notice: Notice) {
        match notice {
            Notice::Allocated { found, load } => {
                // Later allocations follow a load or a preemption, and find what this request put there.
                self.reuse.get_or_insert(Reuse {
                    device: found,
                    ..Reuse::default()
                });
                if let Some(load) = load
                    && let Err(error) = self
                        .load(found as usize / self.engine.block_size, load)
                        .await
                {
                    tracing::warn!(%error, "computing the blocks that could not be loaded");
                }
                let reused = self.reuse.unwrap_or_default().total() as usize;
                self.request.lease.iter().for_each(|lease| {
                    lease.computing_from(Blocks(reused / self.engine.block_size))
                });
            }
            Notice::Computed(pin) => self.save(pin),
            Notice::Finished => self.has_finished = true,
        }
    }

    async fn load(&mut self, found: usize, mut load: Load) -> Result<()> {
        let cache = self.engine.cache.clone().context("nothing was promised")?;
        let hashes = self
            .request
            .hashes
            .get(..found + load.blocks.len())
            .context("more was asked for than promised")?;
        let scratch = BlockCache::scratch(SCRATCH_BYTES, cache.block_bytes())?;
        let write = Box::new(move |bytes: &[u8]| {
            cache.write(load.blocks[load.filled], bytes)?;
            load.filled += 1;
            Ok(())
        });
        let mut fetch = Fetch::new(hashes.to_vec(), Blocks(found), scratch.into()).with_sink(write);
        (fetch.peer, fetch.prefill) = (self.request.peer.take(), self.prefill_source().cloned());
        tokio::select! {
            biased;
            () = changed(self.cleared.clone()) => {}
            () = self.engine.store.fill(&mut fetch) => {}
        }
        self.reuse = self.reuse.map(|reuse| Reuse {
            device: reuse.device,
            ..fetch.reuse
        });
        Ok(())
    }

    /// The position moves by what vLLM has computed, and never goes back.
    fn save(&mut self, pin: Pin) {
        let is_wanted = !self.cleared.has_changed().unwrap_or(true)
            && pin.blocks.len() <= self.request.hashes.len();
        let Some(cache) = self
            .engine
            .cache
            .clone()
            .filter(|_| is_wanted && pin.blocks.len() > self.offloaded)
        else {
            return;
        };
        let blocks: Arc<dyn BlockSource> = Arc::new(Pinned { cache, pin });
        let from = std::mem::replace(&mut self.offloaded, blocks.count());
        self.engine.store.tiers().offload(
            &self.request.hashes,
            blocks.clone(),
            from,
            Instant::now(),
        );
        if let Some(lease) = self
            .request
            .lease
            .as_ref()
            .filter(|_| !self.engine.uses_nixl)
        {
            lease.lend(&self.request.hashes, blocks);
        }
    }
}

async fn changed(mut receiver: watch::Receiver<()>) {
    let _ = receiver.changed().await;
}
