//! Finds a request's revision, and renders its prompts for that revision.

use std::sync::Arc;

use baton_protocol::Tokens;
use baton_protocol::wire::CacheScope;

use super::conversation;
use super::engine_render::{self, EngineOrder, EngineRenderer};
use super::error::{Error, ErrorKind};
use super::front_end::{self, EnginePart};
use super::generation::WORKER_POLL;
use super::render::{self, RenderedPrompt};
use super::request::Request;
use super::start::{Caller, MAX_QUOTED_CHARACTERS, Pipeline};
use crate::fleet::{Absent, PinnedRevision};

pub struct Prepared {
    pub pinned: PinnedRevision,
    pub prompts: Vec<RenderedPrompt>,
    pub from_engine: EngineOrder,
}

impl Pipeline {
    pub(super) async fn prepare(
        &self,
        caller: &Caller,
        request: &Arc<Request>,
    ) -> Result<Prepared, Error> {
        let mut revisions = self.pin(caller, request).await?;
        let first = revisions.remove(0);
        caller
            .meter
            .set_model(&request.model, &first.revision.model, &first.revision.name);
        let prepared = self.prepare_for(caller, request, first).await?;
        // Rendering would fetch images once more for each revision.
        if revisions.is_empty() || !conversation::has_earlier_turn(request) || request.has_images()
        {
            return Ok(prepared);
        }
        // Boxed, since only rollouts need it.
        Ok(Box::pin(self.follow_cache(caller, request, prepared, revisions)).await)
    }

    /// A conversation's lot changes as a rollout goes on. Its earlier turns are cached on the
    /// revision that it has had, so it stays with the one that holds most of its prompt.
    async fn follow_cache(
        &self,
        caller: &Caller,
        request: &Arc<Request>,
        mut best: Prepared,
        others: Vec<PinnedRevision>,
    ) -> Prepared {
        let held = |prepared: &Prepared| -> Tokens {
            let scope = cache_scope(caller, request, &prepared.pinned);
            let prompt = &prepared.prompts[0].tokens;
            self.services
                .fleet
                .longest_held(&prepared.pinned.revision, &scope, prompt)
        };
        for other in others {
            if let Ok(other) = self.prepare_for(caller, request, other).await
                && held(&other) > held(&best)
            {
                best = other;
                best.pinned
                    .steering
                    .reasons
                    .push("this one has its earlier turns cached".into());
            }
        }
        let revision = &best.pinned.revision;
        caller
            .meter
            .set_model(&request.model, &revision.model, &revision.name);
        best
    }

    async fn prepare_for(
        &self,
        caller: &Caller,
        request: &Arc<Request>,
        pinned: PinnedRevision,
    ) -> Result<Prepared, Error> {
        let (prompts, from_engine) = self.render(caller, request, &pinned).await?;
        Ok(Prepared {
            pinned,
            prompts,
            from_engine,
        })
    }

    /// Waits for a worker for as long as the Router says, and counts as demand meanwhile.
    async fn pin(&self, caller: &Caller, request: &Request) -> Result<Vec<PinnedRevision>, Error> {
        let name = &request.model;
        if !caller.tenant.may_use(name) {
            return Err(self.unknown_model(&caller.tenant, name));
        }
        let mut waiting = None;
        loop {
            let conversation = || conversation::of(&caller.tenant.name, request);
            let pinned = self
                .services
                .fleet
                .pin(name, caller.asked_pool.as_deref(), conversation);
            let (model, reason) = match pinned {
                Ok(revisions) => return Ok(revisions),
                Err(Absent::UnknownPool(pools)) => return Err(unknown_pool(caller, name, &pools)),
                Err(Absent::UnknownModel) => return Err(self.unknown_model(&caller.tenant, name)),
                Err(Absent::NoWorker { model, reason }) => (model, reason),
            };
            caller.meter.set_model(name, &model, "");
            let queue = self.services.admission.queue(&model);
            if caller.arrived.elapsed() >= self.settings.worker_wait {
                queue.note_unserved();
                return Err(Error::new(ErrorKind::NoWorker, reason));
            }
            if waiting.is_none() {
                waiting = Some(queue.await_worker().map_err(Error::overloaded)?);
            }
            tokio::time::sleep(WORKER_POLL).await;
        }
    }

    /// With the front end that suits the request.
    async fn render(
        &self,
        caller: &Caller,
        request: &Arc<Request>,
        pinned: &PinnedRevision,
    ) -> Result<(Vec<RenderedPrompt>, EngineOrder), Error> {
        request.check_purpose(pinned.revision.embeds)?;
        let fleet = &self.services.fleet;
        let mut engine = pinned.engine.clone();
        if engine.is_none() && request.has_images() {
            engine = fleet.any_engine_front_end(&pinned.revision);
        }
        if let Some(engine) = engine {
            let part = front_end::engine_part(request, &pinned.revision.text, &engine)?;
            if part != EnginePart::Nothing {
                let copy = request.clone();
                let work = move || engine_render::requests(&copy, part);
                let requests = self.compute(caller.body_size, work).await?;
                let renderer = EngineRenderer {
                    fleet,
                    request,
                    pinned,
                    engine,
                    part,
                };
                // Boxed, since most fleets never need it.
                return Box::pin(renderer.render(requests)).await;
            }
        }
        let prompts = self.render_here(caller, request, pinned).await?;
        Ok((prompts, EngineOrder::default()))
    }

    async fn render_here(
        &self,
        caller: &Caller,
        request: &Arc<Request>,
        pinned: &PinnedRevision,
    ) -> Result<Vec<RenderedPrompt>, Error> {
        let request = request.clone();
        let pinned = pinned.clone();
        let tenant = caller.tenant.clone();
        let control_tokens = self.settings.control_tokens;
        let work = move || render::prompts(&request, &pinned, &tenant.name, control_tokens);
        self.compute(caller.body_size, work).await
    }
}

pub fn cache_scope(caller: &Caller, request: &Request, pinned: &PinnedRevision) -> CacheScope {
    let adapter = pinned.adapter.as_ref();
    CacheScope {
        adapter: adapter
            .map(|adapter| adapter.digest.clone())
            .unwrap_or_default(),
        tenant: caller.tenant.name.clone(),
        salt: request.cache_salt.clone(),
    }
}

fn unknown_pool(caller: &Caller, model: &str, pools: &[String]) -> Error {
    let asked = caller.asked_pool.as_deref().unwrap_or_default();
    let asked: String = asked.chars().take(MAX_QUOTED_CHARACTERS).collect();
    let message = format!(
        "The header x-baton-pool asks for {asked:?}, but the Decode and Both pools of {model} are {pools:?}."
    );
    Error::new(ErrorKind::Invalid, message)
}
