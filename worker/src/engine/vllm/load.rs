//! The worker's load and health: what it knows of its own requests, and what vLLM's metrics add.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use baton_protocol::Ticket;
use baton_protocol::wire::{Load, Rates, Totals, routing_group};
use hashbrown::HashMap;

use super::Engine;
use super::metrics::Metrics;

/// Each reading costs vLLM's API server some milliseconds.
const METRICS_INTERVAL: Duration = Duration::from_millis(500);
/// Counters lag behind the last request, and an event may, so this many readings follow it.
const READINGS_AFTER_WORK: u32 = 6;
const EVENT_PATIENCE: Duration = Duration::from_secs(2);
/// Above this share of held blocks, copies that have fallen behind give theirs back.
const CROWDED: f64 = 0.9;

pub struct Active {
    pub prompt_tokens: usize,
    pub uncached_tokens: usize,
    pub generates: bool,
    pub is_with_vllm: bool,
}

#[derive(Default)]
pub struct Accounts {
    pub active: HashMap<Ticket, Active>,
    pub requests: u64,
    pub metrics: Metrics,
    pub rates: Rates,
    /// Why Baton cannot move its blocks, or empty.
    pub block_problem: String,
    /// What the warm-up left in vLLM's counters.
    pub baseline: Metrics,
    /// When vLLM computed a block that it has yet to report, and how many reports there had been before.
    unreported: Option<(Instant, u64)>,
}

impl Engine {
    /// Changes the accounts, and tells routers.
    pub(super) fn account(&self, accepted: Option<Ticket>, edit: impl FnOnce(&mut Accounts)) {
        let (groups, stored_events) = {
            let mirror = self.mirror.lock();
            (mirror.groups.clone(), mirror.stored_events)
        };
        let mut accounts = self.accounts.lock();
        edit(&mut accounts);
        accounts
            .unreported
            .take_if(|(_, before)| stored_events > *before);
        let is_silent = accounts
            .unreported
            .is_some_and(|(since, _)| since.elapsed() > EVENT_PATIENCE);
        let mut load = Load::default();
        accounts.report(&mut load);
        load.routing_problem = match routing_group(&groups) {
            _ if is_silent => {
                "vLLM computes blocks but sends no KV events; is prefix caching off?".into()
            }
            None if groups.iter().all(|group| group.kind == "unknown") => {
                "vLLM has not revealed its cache groups".into()
            }
            None => "the model has no full-attention or MLA cache group".into(),
            Some(_) => String::new(),
        };
        load.cache_groups = groups;
        self.reporter.set_engine_load(load, accepted.as_slice());
        self.has_work.notify_one();
    }

    /// The request is about to be sent, and is expected to reuse `tokens`.
    pub(super) fn note_sending(&self, ticket: Ticket, tokens: usize) {
        self.account(None, |accounts| {
            if let Some(active) = accounts.active.get_mut(&ticket) {
                active.is_with_vllm = true;
                active.uncached_tokens = active.uncached_tokens.min(active.prompt_tokens - tokens);
            }
        });
    }

    /// `expects_event` is set if the request has computed a whole block.
    pub(super) fn note_first_token(&self, ticket: Ticket, expects_event: Option<(Instant, u64)>) {
        self.account(None, |accounts| {
            accounts
                .active
                .get_mut(&ticket)
                .into_iter()
                .for_each(|active| active.uncached_tokens = 0);
            accounts.unreported = accounts.unreported.or(expects_event);
        });
    }

    pub(super) fn note_finish(&self, ticket: Ticket, output_tokens: usize) {
        self.account(None, |accounts| {
            if accounts
                .active
                .remove(&ticket)
                .is_some_and(|active| active.generates)
            {
                let rates = &mut accounts.rates;
                rates.mean_output_tokens +=
                    (output_tokens as f64 - rates.mean_output_tokens) / 32.0;
            }
        });
    }

    pub(super) async fn read_metrics(&self) -> anyhow::Result<Metrics> {
        let metrics = Metrics::parse(&self.client.get("/metrics").await?);
        self.account(None, |accounts| {
            metrics.learn(&accounts.metrics, &mut accounts.rates);
            accounts.metrics = metrics;
        });
        Ok(metrics)
    }

    /// An idle worker leaves vLLM alone.
    pub(super) async fn follow_metrics(&self) -> Infallible {
        let (mut readings_left, mut requests) = (READINGS_AFTER_WORK, 0);
        loop {
            let (is_busy, seen) = {
                let accounts = self.accounts.lock();
                (
                    !accounts.active.is_empty() || accounts.metrics.usage > 0.0,
                    accounts.requests,
                )
            };
            if is_busy || std::mem::replace(&mut requests, seen) != seen {
                readings_left = READINGS_AFTER_WORK;
            } else if readings_left == 0 {
                self.has_work.notified().await;
                continue;
            }
            readings_left -= 1;
            tokio::time::sleep(METRICS_INTERVAL).await;
            match self.read_metrics().await {
                Ok(metrics) if metrics.usage > CROWDED => {
                    _ = self
                        .store
                        .tiers()
                        .release_old_device_blocks(METRICS_INTERVAL, Instant::now())
                }
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "cannot read vLLM's metrics"),
            }
        }
    }
}

impl Accounts {
    fn report(&self, load: &mut Load) {
        let (metrics, baseline) = (&self.metrics, &self.baseline);
        let decodes = || self.active.values().filter(|active| active.generates);
        load.queued_prefill_tokens = self
            .active
            .values()
            .map(|active| active.uncached_tokens as u64)
            .sum();
        (load.decodes, load.decode_tokens) = (
            decodes().count() as u32,
            decodes().map(|active| active.prompt_tokens as u64).sum(),
        );
        // The metrics are up to half a second old, and the number of requests is not.
        load.waiting = (metrics.waiting as u32).min(self.active.len() as u32);
        load.running = self.active.len() as u32 - load.waiting;
        (load.held_blocks, load.capacity_blocks) = (
            (metrics.usage * metrics.blocks).round() as u64,
            metrics.blocks as u64,
        );
        load.rates = Some(self.rates);
        load.block_problem = self.block_problem.clone();
        let totals = load.totals.get_or_insert_default();
        *totals = Totals {
            requests: self.requests,
            prefilled_tokens: (metrics.computed_tokens - baseline.computed_tokens) as u64,
            generated_tokens: (metrics.generated_tokens - baseline.generated_tokens) as u64,
            preemptions: metrics.preemptions as u64,
            ..*totals
        };
    }
}
