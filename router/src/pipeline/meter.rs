//! Counts what one request uses, for the metrics and for its quota. When the request is over, however
//! that came, it ends its span and writes the line of the access log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::{Targets, Tenant};
use baton_protocol::trace;
use parking_lot::Mutex;
use tracing::Span;

use super::error::Error;
use super::services::Services;
use crate::explain::{LiveUsage, TokenUsage};
use crate::metrics::TenantCounters;
use crate::tenants::{Cost, QuotaState, Refusal, Reservation};

/// In the log, as nginx has it: the client went away before its response began.
const HUNG_UP: u16 = 499;

pub struct Meter {
    services: Arc<Services>,
    request_id: String,
    route: String,
    arrived: Instant,
    span: Span,
    /// `explain` shows it too.
    pub usage: LiveUsage,
    facts: Mutex<Facts>,
}

/// Each is empty until it is known. None is a client's own word.
#[derive(Default)]
struct Facts {
    tenant: String,
    /// It may be an adapter of `base_model`.
    model: String,
    base_model: String,
    revision: String,
    /// Of the last decode worker.
    pool: String,
    first_token: Option<Duration>,
    /// Those that it is held to.
    targets: Targets,
    /// Whether any of its answers has missed the target for gaps.
    is_slow: bool,
    status: Option<u16>,
    counters: Option<TenantCounters>,
    quota: Option<QuotaState>,
    reservation: Option<Reservation>,
}

impl Meter {
    pub(super) fn new(
        services: Arc<Services>,
        request_id: &str,
        route: &str,
        span: Span,
    ) -> Arc<Self> {
        Arc::new(Self {
            services,
            request_id: request_id.to_owned(),
            route: route.to_owned(),
            arrived: Instant::now(),
            span,
            usage: LiveUsage::default(),
            facts: Mutex::default(),
        })
    }

    pub fn set_tenant(&self, name: &str) {
        name.clone_into(&mut self.facts.lock().tenant);
    }

    /// That of the response, or of the error that ends a stream.
    pub fn set_status(&self, status: u16) {
        self.facts.lock().status = Some(status);
    }

    pub(super) fn set_model(&self, model: &str, base_model: &str, revision: &str) {
        let mut facts = self.facts.lock();
        model.clone_into(&mut facts.model);
        base_model.clone_into(&mut facts.base_model);
        revision.clone_into(&mut facts.revision);
    }

    pub(super) fn set_pool(&self, name: &str) {
        name.clone_into(&mut self.facts.lock().pool);
    }

    /// For a request that is not batch work.
    pub(super) fn hold_to_targets(&self) {
        let targets = *self.services.fleet.targets.lock();
        self.facts.lock().targets = targets;
    }

    /// Fails if the tenant's quota has no room for the request.
    pub(super) async fn reserve(&self, tenant: &Tenant, cost: Cost) -> Result<(), Error> {
        let Some(limit) = tenant.tokens_per_minute else {
            return Ok(());
        };
        let prompts = cost.prompts;
        let quotas = &self.services.fleet.tenants.quotas;
        let (state, reservation) = quotas.reserve(&tenant.name, limit, cost).await;
        let mut facts = self.facts.lock();
        facts.quota = Some(state);
        facts.reservation = reservation;
        let reason = match state.refusal {
            None => return Ok(()),
            Some(Refusal::LargerThanTheQuota) => format!("and this request's input has {prompts}"),
            Some(Refusal::NoRoom { tokens, .. }) => {
                format!(
                    "of which {} are left, and this request may need {tokens}",
                    state.remaining
                )
            }
        };
        let name = &tenant.name;
        Err(Error::overloaded(&format!(
            "The tenant {name} may use {limit} tokens a minute, {reason}."
        )))
    }

    /// As it was when the request had reserved its tokens. `None` without a quota.
    pub fn quota(&self) -> Option<QuotaState> {
        self.facts.lock().quota
    }

    /// Every choice has its first token, this long after the body's last byte.
    pub(super) fn note_started(&self, waited: Duration) {
        let mut facts = self.facts.lock();
        facts.first_token = Some(waited);
        self.services
            .metrics
            .first_token(&facts.base_model, &facts.pool, waited);
        self.services.traffic.count(&facts.pool, |traffic| {
            traffic.first_token_seconds.add(waited.as_secs_f64(), 1.0);
            let counts = &mut traffic.counts;
            counts.requests += 1;
            counts.checked_requests += u64::from(facts.targets != Targets::default());
            counts.late_first_tokens += u64::from(facts.targets.is_late(waited));
        });
    }

    /// Once for each choice, whose `gaps` between tokens have together taken `time`.
    pub(super) fn note_answer(&self, time: Duration, gaps: u32) {
        let mut facts = self.facts.lock();
        let is_first_slow_one = !facts.is_slow && facts.targets.is_slow(time, gaps);
        facts.is_slow |= is_first_slow_one;
        self.services.traffic.count(&facts.pool, |traffic| {
            traffic.counts.slow_answers += u64::from(is_first_slow_one);
            traffic
                .token_gap_seconds
                .add(time.as_secs_f64(), gaps.into());
        });
    }

    /// Once for each prompt, when it has been computed.
    pub(super) fn count_prompt(&self, tokens: usize, cached: usize) {
        let cached = cached.min(tokens);
        self.services
            .traffic
            .count(&self.facts.lock().pool, |traffic| {
                traffic.hit_rate.add(cached as f64, tokens as f64);
            });
        self.count(TokenUsage {
            computed: (tokens - cached) as u64,
            cached: cached as u64,
            output: 0,
        });
    }

    pub(super) fn count_output(&self, tokens: usize) {
        self.count(TokenUsage {
            output: tokens as u64,
            ..TokenUsage::default()
        });
    }

    fn count(&self, more: TokenUsage) {
        self.usage.add(more);
        let facts = &mut *self.facts.lock();
        let find = || self.services.metrics.tenant(&facts.tenant, &facts.model);
        facts.counters.get_or_insert_with(find).add(more);
        if let Some(reservation) = &mut facts.reservation {
            reservation.spend(more.computed + more.cached, more.output);
        }
    }
}

/// By OpenTelemetry's names, where it has one.
fn operation_of(route: &str) -> &'static str {
    match route {
        "/v1/chat/completions" | "/v1/responses" | "/v1/messages" => "chat",
        "/v1/completions" => "text_completion",
        "/v1/embeddings" => "embeddings",
        _ => "tokenize",
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let facts = self.facts.get_mut();
        if let Some(status) = facts.status {
            let metrics = &self.services.metrics;
            metrics.count_response(status, &facts.base_model, &facts.pool);
        }
        let usage = self.usage.so_far();
        let status = facts.status.unwrap_or(HUNG_UP);
        let inference = trace::Inference {
            operation: operation_of(&self.route),
            route: &self.route,
            model: &facts.model,
            status,
            input_tokens: usage.computed + usage.cached,
            cached_tokens: usage.cached,
            output_tokens: usage.output,
        };
        trace::describe(&self.span, &inference);
        if status >= 400 && status != HUNG_UP {
            trace::mark_failed(&self.span, &status.to_string());
        }
        tracing::info!(
                   target: "access",
                   parent: None,
                   request_id = self.request_id,
                   route = self.route,
                   status,
        tenant = facts.tenant,
                   model = facts.model,
                   pool = facts.pool,
                   revision = facts.revision,
                   computed_tokens = usage.computed,
                   cached_tokens = usage.cached,
                   output_tokens = usage.output,
                   first_token_ms = facts.first_token.map(|time| time.as_millis() as u64),
                   duration_ms = self.arrived.elapsed().as_millis() as u64,
                   "access"
               );
    }
}
