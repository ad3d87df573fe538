//! Where the parts of a worker leave news for the publisher.
//!
//! Its lock only guards plain values: no other code runs, and no other lock is taken, while it is
//! held. So it is safe to call from anywhere, even under a cache's lock.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_blocks::Change;
use baton_protocol::wire::{Adapters, Load, Spending, Tier};
use baton_protocol::{RecentEvictions, Ticket};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

const EVICTIONS_KEPT: usize = 1 << 18;

#[derive(Clone)]
pub struct Reporter(Arc<Mailbox>);

struct Mailbox {
    report: Mutex<Report>,
    has_news: Notify,
    evictions: RecentEvictions,
}

/// What the publisher collects. The lists hold only what is new since it last did, a few
/// milliseconds ago.
#[derive(Default)]
pub struct Report {
    pub block_changes: Vec<(Tier, Change)>,
    /// Tickets that `engine_load` counts for the first time.
    pub accepted: Vec<Ticket>,
    pub spendings: Vec<Spending>,
    pub engine_load: Load,
    pub block_totals: BlockTotals,
    pub transfer_token_seconds: f64,
    pub is_draining: bool,
    /// `None` for a pool without `model.adapters`.
    pub adapters: Option<Arc<Adapters>>,
    /// By member, for a worker whose blocks are in parts.
    pub followers: BTreeMap<usize, FollowerReport>,
}

/// What a follower says of its part of the blocks.
#[derive(Default, Serialize, Deserialize)]
pub struct FollowerReport {
    pub block_changes: Vec<(Tier, Change)>,
    /// Since it started.
    pub rejected_blocks: u64,
    /// Why each degraded tier is so, by the tier's name.
    pub tier_problems: BTreeMap<String, String>,
}

/// What the store counts.
#[derive(Clone, Copy, Default)]
pub struct BlockTotals {
    pub received: u64,
    pub offloaded: u64,
    pub rejected: u64,
}

impl Default for Reporter {
    fn default() -> Self {
        Self(Arc::new(Mailbox {
            report: Mutex::default(),
            has_news: Notify::new(),
            evictions: RecentEvictions::new(EVICTIONS_KEPT),
        }))
    }
}

impl Reporter {
    pub fn record(&self, tier: Tier, change: Change) {
        if let Change::Removed(hash) = change {
            self.0.evictions.record(hash);
        }
        self.0.report.lock().block_changes.push((tier, change));
        self.0.has_news.notify_one();
    }

    pub fn add_follower_report(&self, member: usize, latest: FollowerReport) {
        let mut report = self.0.report.lock();
        let follower = report.followers.entry(member).or_default();
        let has_news = !latest.block_changes.is_empty();
        follower.block_changes.extend(latest.block_changes);
        follower.rejected_blocks = latest.rejected_blocks;
        follower.tier_problems = latest.tier_problems;
        drop(report);
        if has_news {
            self.0.has_news.notify_one();
        }
    }

    /// Replaces the engine's part of the load, which from now on counts the `accepted` tickets. The
    /// publisher adds the tiers, the block totals, the transfer rate, `draining` and `stalled`.
    pub fn set_engine_load(&self, load: Load, accepted: &[Ticket]) {
        let mut report = self.0.report.lock();
        let is_news = !accepted.is_empty() || differs_for_placement(&report.engine_load, &load);
        report.engine_load = load;
        report.accepted.extend(accepted);
        drop(report);
        if is_news {
            self.0.has_news.notify_one();
        }
    }

    pub fn count_received_block(&self) {
        self.0.report.lock().block_totals.received += 1;
        self.0.has_news.notify_one();
    }

    pub fn count_offloaded_block(&self) {
        self.0.report.lock().block_totals.offloaded += 1;
        self.0.has_news.notify_one();
    }

    pub fn count_rejected_block(&self) {
        self.0.report.lock().block_totals.rejected += 1;
        self.0.has_news.notify_one();
    }

    /// How long the engine takes to compute a token, as it last reported.
    pub fn token_seconds(&self) -> f64 {
        let rates = self.0.report.lock().engine_load.rates;
        rates.unwrap_or_default().token_seconds
    }

    /// How long one token's KV takes to come from another worker.
    pub fn transfer_token_seconds(&self) -> f64 {
        self.0.report.lock().transfer_token_seconds
    }

    pub fn set_transfer_token_seconds(&self, seconds: f64) {
        self.0.report.lock().transfer_token_seconds = seconds;
    }

    pub fn set_adapters(&self, adapters: Arc<Adapters>) {
        self.0.report.lock().adapters = Some(adapters);
        self.0.has_news.notify_one();
    }

    /// Has one router's message repeated to all of them.
    pub fn relay(&self, spending: Spending) {
        self.0.report.lock().spendings.push(spending);
        self.0.has_news.notify_one();
    }

    pub fn begin_draining(&self) {
        self.0.report.lock().is_draining = true;
        self.0.has_news.notify_one();
    }

    pub fn is_draining(&self) -> bool {
        self.0.report.lock().is_draining
    }

    pub fn evictions(&self) -> &RecentEvictions {
        &self.0.evictions
    }

    /// For the publisher: returns when there is something that routers should hear at once.
    pub async fn news(&self) {
        self.0.has_news.notified().await;
    }

    /// For the publisher: takes the lists, and copies the rest.
    pub fn collect(&self) -> Report {
        let mut report = self.0.report.lock();
        let followers = report.followers.iter_mut().map(|(member, follower)| {
            let taken = FollowerReport {
                block_changes: std::mem::take(&mut follower.block_changes),
                rejected_blocks: follower.rejected_blocks,
                tier_problems: follower.tier_problems.clone(),
            };
            (*member, taken)
        });
        Report {
            followers: followers.collect(),
            adapters: report.adapters.clone(),
            block_changes: std::mem::take(&mut report.block_changes),
            accepted: std::mem::take(&mut report.accepted),
            spendings: std::mem::take(&mut report.spendings),
            engine_load: report.engine_load.clone(),
            ..*report
        }
    }
}

/// Figures that move with every step are left out. They go with the next message, and cause none.
fn differs_for_placement(before: &Load, after: &Load) -> bool {
    before.running != after.running
        || before.waiting != after.waiting
        || before.queued_prefill_tokens != after.queued_prefill_tokens
        || before.held_blocks != after.held_blocks
}
