//! The load that routers are told of: what the worker knows of its own requests, and what the
//! engine's metrics add.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::wire::{CacheGroup, Load, Rates, Totals, routing_group};
use baton_protocol::{Ticket, Tokens};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::events::{Mirror, UNKNOWN_KIND};
use super::metrics::Metrics;
use crate::reporter::Reporter;
use crate::scheduler::{FIRST_OUTPUT_GUESS, OUTPUT_LEARNING_RATE};

/// An engine that has computed a block, and sends no event for this long, is taken to send none.
const EVENT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct LoadTracker {
    engine_name: &'static str,
    /// Why Baton cannot move the engine's blocks.
    block_problem: Option<String>,
    /// It is never locked together with the accounts.
    mirror: Arc<Mutex<Mirror>>,
    reporter: Reporter,
    accounts: Mutex<Accounts>,
    changed: Notify,
}

/// What one request adds to the load.
pub struct RequestLoad {
    pub prompt: Tokens,
    /// The part of the prompt that the engine is expected to compute yet.
    pub uncomputed: Tokens,
    /// False for a prefill.
    pub generates: bool,
    pub is_sent: bool,
    pub is_batch: bool,
}

#[derive(Default)]
struct Accounts {
    requests: HashMap<Ticket, RequestLoad>,
    accepted_requests: u64,
    abandoned_leases: u64,
    /// Those of the worker, for fairness. The engine counts its own.
    preemptions: u64,
    rates: Rates,
    metrics: Metrics,
    /// What the warm-up left in the engine's counters.
    baseline: Metrics,
    expected_event: Option<ExpectedEvent>,
}

/// The engine has computed a block, and has yet to say so.
struct ExpectedEvent {
    since: Instant,
    stored_events_before: u64,
}

/// Whether the engine's metrics may be changing.
#[derive(PartialEq)]
pub enum Activity {
    Busy,
    Idle { accepted_requests: u64 },
}

impl LoadTracker {
    pub fn new(
        engine_name: &'static str,
        block_problem: Option<String>,
        mirror: Arc<Mutex<Mirror>>,
        reporter: Reporter,
    ) -> Self {
        let mut accounts = Accounts::default();
        accounts.rates.mean_output_tokens = FIRST_OUTPUT_GUESS;
        Self {
            engine_name,
            block_problem,
            mirror,
            reporter,
            accounts: Mutex::new(accounts),
            changed: Notify::new(),
        }
    }

    pub fn add(self: &Arc<Self>, ticket: Ticket, load: RequestLoad) -> CountedRequest {
        self.update_and_accept(&[ticket], |accounts| {
            accounts.accepted_requests += 1;
            accounts.requests.insert(ticket, load);
        });
        CountedRequest {
            tracker: self.clone(),
            ticket,
        }
    }

    pub fn count_abandoned_lease(&self) {
        self.update(|accounts| accounts.abandoned_leases += 1);
    }

    pub fn count_preemption(&self) {
        self.update(|accounts| accounts.preemptions += 1);
    }

    pub fn record_metrics(&self, metrics: Metrics) {
        self.update(|accounts| {
            metrics.update_rates(&accounts.metrics, &mut accounts.rates);
            accounts.metrics = metrics;
        });
    }

    /// Takes the rates from the last warm-up request alone, and keeps it out of the totals.
    pub fn record_warm_up(&self, before: Metrics, after: Metrics) {
        self.update(|accounts| {
            after.update_rates(&before, &mut accounts.rates);
            accounts.metrics = after;
            accounts.baseline = after;
        });
    }

    pub fn set_token_time(&self, time: Duration) {
        self.update(|accounts| accounts.rates.token_seconds = time.as_secs_f64());
    }

    /// Says that the engine has computed a whole block since the mirror had this count.
    pub fn expect_event(&self, stored_events_before: u64) {
        self.update(|accounts| {
            let since = Instant::now();
            accounts.expected_event.get_or_insert(ExpectedEvent {
                since,
                stored_events_before,
            });
        });
    }

    /// Of the requests that the engine has now.
    pub fn sent_prompt_tokens(&self) -> Tokens {
        let accounts = self.accounts.lock();
        let sent = accounts.requests.values().filter(|request| request.is_sent);
        Tokens(sent.map(|request| request.prompt.0).sum())
    }

    pub fn time_to_compute(&self, tokens: Tokens) -> Duration {
        Duration::from_secs_f64(self.accounts.lock().rates.token_seconds * tokens.0 as f64)
    }

    pub fn activity(&self) -> Activity {
        let accounts = self.accounts.lock();
        if accounts.requests.is_empty() && accounts.metrics.held_share == 0.0 {
            Activity::Idle {
                accepted_requests: accounts.accepted_requests,
            }
        } else {
            Activity::Busy
        }
    }

    /// Returns when anything may have changed. Only one task may wait for it.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    fn update(&self, edit: impl FnOnce(&mut Accounts)) {
        self.update_and_accept(&[], edit);
    }

    /// Edits the accounts, and tells routers.
    fn update_and_accept(&self, accepted: &[Ticket], edit: impl FnOnce(&mut Accounts)) {
        let mirror = self.mirror.lock();
        let cache_groups = mirror.groups().to_vec();
        let stored_events = mirror.stored_events();
        drop(mirror);

        let mut accounts = self.accounts.lock();
        edit(&mut accounts);
        accounts
            .expected_event
            .take_if(|event| stored_events > event.stored_events_before);
        let load = Load {
            routing_problem: self
                .routing_problem(&accounts, &cache_groups)
                .unwrap_or_default(),
            block_problem: self.block_problem.clone().unwrap_or_default(),
            cache_groups,
            ..accounts.load()
        };
        self.reporter.set_engine_load(load, accepted);
        self.changed.notify_one();
    }

    fn routing_problem(&self, accounts: &Accounts, groups: &[CacheGroup]) -> Option<String> {
        let name = self.engine_name;
        if let Some(event) = &accounts.expected_event
            && event.since.elapsed() > EVENT_TIMEOUT
        {
            Some(format!(
                "{name} computes blocks but sends no KV events; is prefix caching off?"
            ))
        } else if routing_group(groups).is_some() {
            None
        } else if groups.iter().all(|group| group.kind == UNKNOWN_KIND) {
            Some(format!("{name} has not revealed its cache groups"))
        } else {
            Some("the model has no full-attention or MLA cache group".into())
        }
    }
}

impl Accounts {
    fn load(&self) -> Load {
        let metrics = &self.metrics;
        let requests = self.requests.len() as u32;
        let sent = self
            .requests
            .values()
            .filter(|request| request.is_sent)
            .count() as u32;
        // The metrics are up to half a second old, and the number of requests is not.
        let running = sent.saturating_sub(metrics.waiting_requests as u32);
        let mut load = Load {
            running,
            waiting: requests - running,
            held_blocks: (metrics.held_share * metrics.capacity_blocks).round() as u64,
            capacity_blocks: metrics.capacity_blocks as u64,
            rates: Some(self.rates),
            totals: Some(self.totals()),
            ..Load::default()
        };
        for request in self.requests.values() {
            load.queued_prefill_tokens += request.uncomputed.0 as u64;
            if request.is_batch {
                load.batch_prefill_tokens += request.uncomputed.0 as u64;
                load.batch_tokens += request.prompt.0 as u64;
            }
            if request.generates {
                load.decodes += 1;
                load.decode_tokens += request.prompt.0 as u64;
            }
        }
        load
    }

    fn totals(&self) -> Totals {
        let Self {
            metrics, baseline, ..
        } = self;
        Totals {
            requests: self.accepted_requests,
            prefilled_tokens: (metrics.prefilled_tokens - baseline.prefilled_tokens) as u64,
            generated_tokens: (metrics.generated_tokens - baseline.generated_tokens) as u64,
            preemptions: metrics.preemptions as u64 + self.preemptions,
            abandoned_leases: self.abandoned_leases,
            ..Totals::default()
        }
    }
}

/// A request's share of the load. Dropping it takes the request off the accounts.
pub struct CountedRequest {
    tracker: Arc<LoadTracker>,
    ticket: Ticket,
}

impl CountedRequest {
    /// The request is about to be sent, and is expected to reuse this much of its prompt.
    pub fn note_sending(&self, reused: Tokens) {
        self.edit(|request| {
            request.is_sent = true;
            request.uncomputed = request.uncomputed.min(Tokens(request.prompt.0 - reused.0));
        });
    }

    pub fn note_first_token(&self) {
        self.edit(|request| request.uncomputed = Tokens(0));
    }

    pub fn note_finish(&self, answer: Tokens) {
        self.tracker.update(|accounts| {
            if let Some(request) = accounts.requests.remove(&self.ticket)
                && request.generates
            {
                let mean = &mut accounts.rates.mean_output_tokens;
                *mean += (answer.0 as f64 - *mean) * OUTPUT_LEARNING_RATE;
            }
        });
    }

    fn edit(&self, edit: impl FnOnce(&mut RequestLoad)) {
        self.tracker.update(|accounts| {
            if let Some(request) = accounts.requests.get_mut(&self.ticket) {
                edit(request);
            }
        });
    }
}

impl Drop for CountedRequest {
    fn drop(&mut self) {
        self.tracker.update(|accounts| {
            accounts.requests.remove(&self.ticket);
        });
    }
}
