//! Takes a request from its key to its first tokens.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::ControlTokensInMessages;
use baton_protocol::wire::{CacheScope, Decode};
use tokio::sync::Semaphore;
use tracing::Span;

use super::allowance::MAX_ANSWER_BYTES;
use super::answer::Answer;
use super::choices::Choices;
use super::engine_render::{self, EngineOrder, EngineRenderer};
use super::error::{Error, ErrorKind};
use super::front_end::{self, EnginePart};
use super::generation::{CrashRecord, WORKER_POLL};
use super::keys::ApiKeys;
use super::render::{self, RenderedPrompt};
use super::request::{MaxTokens, Request};
use super::services::Services;
use crate::fleet::{Absent, PinnedRevision, SharedOrder};
use crate::metrics::Metrics;
use crate::text::Stops;

/// The largest body that is read or written without a change of thread.
const SMALL_BODY_BYTES: usize = 4096;
/// Of an unknown name, in the error.
pub(super) const MAX_QUOTED_CHARACTERS: usize = 200;

pub struct Settings {
    /// Without keys, all clients are one tenant.
    pub keys: Option<Arc<ApiKeys>>,
    /// How long a request waits while its model has no worker.
    pub worker_wait: Duration,
    pub control_tokens: ControlTokensInMessages,
}

pub struct Pipeline {
    pub(super) services: Arc<Services>,
    pub(super) settings: Settings,
    /// Limits the threads that work on large bodies, so that they leave a core to the streams.
    large_body_threads: Arc<Semaphore>,
}

/// Who sent a request, and when.
pub struct Caller {
    pub request_id: String,
    pub tenant: String,
    /// When the body had been received.
    pub arrived: Instant,
    pub body_size: BodySize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BodySize {
    Small,
    /// It is worked on by another thread, so that it delays no stream.
    Large,
}

impl BodySize {
    pub fn of(bytes: usize) -> Self {
        if bytes > SMALL_BODY_BYTES {
            Self::Large
        } else {
            Self::Small
        }
    }
}

impl Pipeline {
    pub fn new(services: Arc<Services>, settings: Settings) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            services,
            settings,
            large_body_threads: Arc::new(Semaphore::new((cores - 1).max(1))),
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.services.metrics
    }

    pub fn new_request_id(&self) -> String {
        crate::explain::new_request_id(&self.services.replica)
    }

    /// The tenant that `key` belongs to, if any. The one tenant of a Router without keys has an
    /// empty name.
    pub fn authenticate(&self, key: Option<&[u8]>) -> Option<String> {
        match &self.settings.keys {
            Some(keys) => keys.tenant(key?),
            None => Some(String::new()),
        }
    }

    /// Every model of the pools, with its longest context while a worker is up.
    pub async fn models(&self) -> BTreeMap<String, Option<u32>> {
        self.services.fleet.first_sync().await;
        self.services.fleet.models()
    }

    pub fn unknown_model(&self, model: &str) -> Error {
        let served: Vec<_> = self.services.fleet.models().into_keys().collect();
        let model: String = model.chars().take(MAX_QUOTED_CHARACTERS).collect();
        let message = format!("The model {model:?} does not exist. This router serves {served:?}.");
        Error::new(ErrorKind::UnknownModel, message).in_field("model")
    }

    /// Does work whose cost grows with a body's size, where it delays no stream.
    pub async fn compute<T: Send + 'static>(
        &self,
        size: BodySize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if size == BodySize::Small {
            return work();
        }
        let permit = self.large_body_threads.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        match task.await {
            Ok(outcome) => outcome,
            Err(_) => Err(Error::new(
                ErrorKind::Internal,
                "Reading this request failed.",
            )),
        }
    }

    /// Returns once every choice has its first token, so that a dialect can still answer most
    /// errors with a status.
    pub async fn start(&self, caller: Caller, request: Request) -> Result<Answer, Error> {
        request.check()?;
        let request = Arc::new(request);
        let services = &self.services;
        let Prepared {
            mut pinned,
            mut prompts,
            mut from_engine,
        } = self.prepare(&caller, &request).await?;

        caller
            .meter
            .reserve(&caller.tenant, cost(&request, &prompts))
            .await?;
        // An adapter shares its model's workers, and so its queue.
        let queue = services.admission.queue(&pinned.revision.model);
        let mut pass = queue.enter(&caller.tenant.name, caller.standing(), request.choices());
        let stops = Stops::new(&request.stop_strings, MAX_ANSWER_BYTES / request.choices());
        let crashes = Arc::<CrashRecord>::default();
        let mut may_pin_again = true;
        let started = loop {
            let mut order = shared_order(&caller, &request, &pinned, &prompts)?;
            from_engine.add_to(&mut order);
            let choices = Choices {
                services,
                per_prompt: request.choices_per_prompt as usize,
                prompts: &prompts,
                stops: &stops,
                order: Arc::new(order),
                pass: &pass,
                crashes: &crashes,
            };
            let error = match choices.start().await {
                Ok(started) => break started,
                Err(error) => error,
            };
            let is_replaced = error.kind == ErrorKind::NoWorker && self.is_outdated(&choices.order);
            if !(is_replaced && may_pin_again) {
                return Err(error);
            }
            may_pin_again = false;
            Prepared {
                pinned,
                prompts,
                from_engine,
            } = self.prepare(&caller, &request).await?;
        };
        pass.note_started();
        let waited = caller.arrived.elapsed();
        services.metrics.first_token(&request.model, waited);
        Ok(Answer::new(
            caller.request_id,
            request.model.clone(),
            pinned.revision,
            prompts,
            started,
            pass,
        ))
    }

    /// Renders the request's first prompt, and generates nothing.
    pub async fn tokenize(&self, caller: Caller, mut request: Request) -> Result<Tokenized, Error> {
        request.purpose = Purpose::Tokenize;
        request.check()?;
        let Prepared {
            pinned,
            mut prompts,
            ..
        } = self.prepare(&caller, &Arc::new(request)).await?;
        let tokens = prompts.swap_remove(0).tokens;
        Ok(Tokenized { tokens, pinned })
    }

    /// Whether a rollout has replaced its revision, its adapter or the front end that rendered it.
    fn is_outdated(&self, order: &SharedOrder) -> bool {
        let fleet = &self.services.fleet;
        let is_gone = |engine| !fleet.has_engine_front_end(&order.revision, engine);
        fleet.has_replaced(&order.revision) || order.engine.as_deref().is_some_and(is_gone)
    }

    /// Waits for a worker for as long as the Router says, and counts as demand meanwhile.
    async fn pin(&self, caller: &Caller, model: &str) -> Result<PinnedRevision, Error> {
        let mut waiting = None;
        loop {
            let reason = match self.services.fleet.pin(model) {
                Ok(pinned) => return Ok(pinned),
                Err(Absent::UnknownModel) => return Err(self.unknown_model(model)),
                Err(Absent::NoWorker(reason)) => reason,
            };
            let queue = self.services.admission.queue(model);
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
        let fleet = &self.services.fleet;
        let mut engine = pinned.engine.clone();
        if engine.is_none() && front_end::has_images(request) {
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
        let work = move || render::prompts(&request, &pinned, &tenant, control_tokens);
        self.compute(caller.body_size, work).await
    }
}

fn shared_order(
    caller: &Caller,
    request: &Request,
    pinned: &PinnedRevision,
    prompts: &[RenderedPrompt],
) -> Result<SharedOrder, Error> {
    for (field, is_lacking) in [
        (
            "min_tokens",
            request.min_tokens > 0 && !pinned.reads_min_tokens,
        ),
        ("echo", request.scores_prompts() && !pinned.scores_prompts),
    ] {
        if is_lacking {
            let what = format_args!("While the model has workers of an older release, `{field}`");
            return Err(Error::unsupported(field, what));
        }
    }
    let revision = &pinned.revision;
    // Only a chat has one, and a chat is its request's only prompt.
    let grammar = prompts[0].reply.grammar.as_deref();
    let schema = &request.constraint.schema;
    let mut end_tokens = request.stop_token_ids.clone();
    // After a schema's last character, only an end token can follow.
    if !request.ignore_eos || schema.is_some() {
        end_tokens.extend(&revision.text.end_tokens);
    }
    end_tokens.retain(|token| *token < revision.vocab_size);
    let defaults = &revision.text.defaults;
    Ok(SharedOrder {
        request_id: caller.request_id.clone(),
        trace_parent: baton_protocol::trace::parent_for_others(&Span::current()),
        revision: revision.clone(),
        adapter: pinned.adapter.clone(),
        scope: cache_scope(caller, request, pinned),
        steering: pinned.steering.clone(),
        standing: caller.standing(),
        engine: None,
        images: Vec::new(),
        chat_with_images: String::new(),
        decode: Decode {
            sampling: Some(request.sampling.resolve(defaults, revision.vocab_size)?),
            end_tokens,
            logprobs: request.logprobs,
            json_schema: match grammar {
                Some(_) => String::new(),
                None => schema.clone().unwrap_or_default(),
            },
            grammar: grammar.unwrap_or_default().into(),
            min_tokens: request.min_tokens,
            scores_prompt: request.scores_prompts(),
            embeds: request.purpose == Purpose::Embed,
            ..Decode::default()
        },
        is_allowance_defaulted: !matches!(request.max_tokens, MaxTokens::Asked(_)),
    })
}
