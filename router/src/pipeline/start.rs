//! Takes a request from its key to its first tokens.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::{ControlTokensInMessages, Tenant};
use baton_protocol::Standing;
use baton_protocol::wire::Decode;
use tokio::sync::Semaphore;
use tracing::Span;

use super::allowance::MAX_ANSWER_BYTES;
use super::answer::Answer;
use super::choices::Choices;
use super::error::{Error, ErrorKind};
use super::generation::CrashRecord;
use super::meter::Meter;
use super::prepare::{Prepared, cache_scope};
use super::render::RenderedPrompt;
use super::request::{MaxTokens, Purpose, Request};
use super::services::Services;
use crate::fleet::{PinnedRevision, ServedModel, SharedOrder};
use crate::tenants::Cost;
use crate::text::Stops;

/// The largest body that is read or written without a change of thread.
const SMALL_BODY_BYTES: usize = 4096;
/// Of an unknown name, in the error.
pub(super) const MAX_QUOTED_CHARACTERS: usize = 200;

pub struct Settings {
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
    pub tenant: Arc<Tenant>,
    pub asked_pool: Option<String>,
    /// When the body had been received.
    pub arrived: Instant,
    pub body_size: BodySize,
    pub meter: Arc<Meter>,
}

impl Caller {
    fn standing(&self) -> Standing {
        Standing {
            weight: self.tenant.weight_or_default().into(),
            is_batch: self.tenant.is_batch(),
        }
    }
}

/// A prompt as a worker would get it.
pub struct Tokenized {
    pub tokens: Vec<u32>,
    pub pinned: PinnedRevision,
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

    pub fn new_meter(&self, request_id: &str, route: &str, span: tracing::Span) -> Arc<Meter> {
        Meter::new(self.services.clone(), request_id, route, span)
    }

    pub fn is_ready(&self) -> bool {
        self.services.fleet.is_ready()
    }

    pub fn new_request_id(&self) -> String {
        crate::explain::new_request_id(&self.services.replica)
    }

    /// The tenant that `key` belongs to, if any. Until discovery has looked once, a tenant's limits
    /// and the pools are not known, so this waits for that.
    pub async fn authenticate(&self, key: Option<&[u8]>) -> Result<Option<Arc<Tenant>>, Error> {
        let synced = self.services.fleet.first_sync().await;
        synced.map_err(|cause| Error::new(ErrorKind::NoWorker, cause))?;
        Ok(self.services.fleet.tenants.authenticate(key))
    }

    /// Every model and adapter that the tenant may use.
    pub fn models(&self, tenant: &Tenant) -> BTreeMap<String, ServedModel> {
        let mut models = self.services.fleet.models();
        models.retain(|name, _| tenant.may_use(name));
        models
    }

    /// To a tenant, a model that it may not use does not exist.
    pub fn unknown_model(&self, tenant: &Tenant, model: &str) -> Error {
        let served: Vec<_> = self.models(tenant).into_keys().collect();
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
                meter: &caller.meter,
            };
            let error = match choices.start().await {
                Ok(started) => break started,
                Err(error) => error,
            };
            if error.kind != ErrorKind::NoWorker {
                return Err(error);
            }
            // If its last worker has gone, it waits for the next as a new request would.
            let may_wait = caller.arrived.elapsed() < self.settings.worker_wait
                && !services.fleet.has_worker_for(&choices.order);
            if !may_wait {
                let may_change_revision = may_pin_again && self.is_outdated(&choices.order);
                if !may_change_revision {
                    return Err(error);
                }
                may_pin_again = false;
            }
            Prepared {
                pinned,
                prompts,
                from_engine,
            } = self.prepare(&caller, &request).await?;
        };
        pass.note_started();
        caller.meter.note_started(caller.arrived.elapsed());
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
        fleet.has_replaced(order) || order.engine.as_deref().is_some_and(is_gone)
    }
}

fn cost(request: &Request, prompts: &[RenderedPrompt]) -> Cost {
    let allowances = prompts.iter().map(|prompt| u64::from(prompt.max_tokens));
    Cost {
        prompts: prompts
            .iter()
            .map(|prompt| prompt.tokens.len() as u64)
            .sum(),
        choices: request.choices() as u64,
        most_output: allowances.sum::<u64>() * u64::from(request.choices_per_prompt),
        is_output_asked: matches!(request.max_tokens, MaxTokens::Asked(_)),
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
