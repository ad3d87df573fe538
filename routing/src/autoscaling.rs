//! Decides how many workers a pool should have. The operator and the simulator both call it.
//!
//! The size follows the work that the pool is given, so it grows before any target is missed. It
//! has spare workers for bursts, in proportion to the square root of that work, as queueing theory
//! advises. How many it takes depends on the targets and the prompts, so misses adjust the factor.

use std::collections::VecDeque;
use std::time::Duration;

use baton_crds::Autoscaling;
use baton_protocol::wire::{Load, Role, Totals};

/// How often it is to be asked.
pub const SCALING_INTERVAL: Duration = Duration::from_secs(10);

/// The most of a worker's time that may go to tokens. The rest is the fixed cost of steps.
const MOST_BUSY: f64 = 0.8;
/// Spare workers for the square root of the work: at first, at least and at most.
const FIRST_HEADROOM: f64 = 0.75;
const LEAST_HEADROOM: f64 = 0.25;
const MOST_HEADROOM: f64 = 6.0;
/// The share of its device blocks that a worker's requests may hold.
const MOST_HELD: f64 = 0.75;
/// One request in a hundred for each target, and one more for those that no fleet could serve in
/// time, such as very long prompts.
const ALLOWED_MISSES: f64 = 0.03;
/// The headroom changes by this many times the share of requests beyond the allowed misses.
const LEARNING_RATE: f64 = 1.0;
/// A few requests say little. They count as if they were among this many.
const LEAST_REQUESTS: f64 = 20.0;
/// With this share of misses, waiting requests count for themselves.
const SEVERE_MISSES: f64 = 0.25;
const SMOOTHING_SECONDS: f64 = 40.0;
/// Work that has risen over this time is expected to rise as much again, while new workers start.
const TREND_SECONDS: f64 = 90.0;
/// Queued prompts count as work that is to be done within this time.
const BACKLOG_SECONDS: f64 = 60.0;
/// A size is kept for this long after it was last needed, or for two of the workers' starts.
const LEAST_HOLD_SECONDS: f64 = 120.0;
const MOST_HOLD_SECONDS: f64 = 1200.0;

/// What a pool has done since the last decision.
#[derive(Debug, Clone, Copy, Default)]
pub struct PoolFigures {
    pub ready_workers: f64,
    /// Spent on tokens, by all workers together.
    pub busy_seconds: f64,
    /// What the queued prompts will take.
    pub queued_seconds: f64,
    /// How many workers' device blocks its requests need.
    pub full_workers: f64,
    pub running: u32,
    pub waiting: u32,
    /// Whether the pool's model has had a request, or has one that waits.
    pub has_demand: bool,
    /// Those that were held to a target, and the targets that they missed.
    pub requests: u64,
    pub misses: u64,
}

impl PoolFigures {
    /// Late first tokens are the Prefill pool's to mend if there is one, and slow answers never are.
    pub fn count_misses(&mut self, role: Role, has_prefill_workers: bool, late: u64, slow: u64) {
        self.misses = match role {
            Role::Prefill => late,
            Role::Decode | Role::Both if has_prefill_workers => slow,
            Role::Decode | Role::Both => late + slow,
        };
    }

    /// `share` is below 1 for one of a worker's data-parallel ranks.
    pub fn add_worker(&mut self, load: &Load, earlier: &Totals, share: f64) {
        let rates = load.rates.unwrap_or_default();
        let totals = load.totals.unwrap_or_default();
        let prefilled = totals
            .prefilled_tokens
            .saturating_sub(earlier.prefilled_tokens) as f64;
        let generated = totals
            .generated_tokens
            .saturating_sub(earlier.generated_tokens) as f64;
        let context = load.decode_tokens as f64 / f64::from(load.decodes.max(1));
        let busy_seconds = (prefilled + generated) * rates.token_seconds
            + generated * context * rates.context_token_seconds;
        let held = load.held_blocks as f64 / load.capacity_blocks.max(1) as f64;
        let with_waiting = f64::from(load.running + load.waiting) / f64::from(load.running.max(1));

        self.ready_workers += share;
        self.busy_seconds += share * busy_seconds;
        self.queued_seconds += share * load.queued_prefill_tokens as f64 * rates.token_seconds;
        self.full_workers += share * held * with_waiting;
        self.running += load.running;
        self.waiting += load.waiting;
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Resize {
    pub size: u32,
    pub reason: String,
}

/// What is remembered of one pool between decisions.
#[derive(Debug, Clone)]
pub struct Autoscaler {
    /// Seconds since the first decision.
    now: f64,
    /// These three are smoothed, and in workers.
    busy: Option<f64>,
    earlier_busy: Option<f64>,
    full: Option<f64>,
    headroom: f64,
    /// Oldest first.
    needs: VecDeque<Need>,
    starting_since: Option<f64>,
    hold_seconds: f64,
}

#[derive(Debug, Clone)]
struct Need {
    time: f64,
    size: u32,
}

impl Default for Autoscaler {
    fn default() -> Self {
        Self {
            now: 0.0,
            busy: None,
            earlier_busy: None,
            full: None,
            headroom: FIRST_HEADROOM,
            needs: VecDeque::new(),
            starting_since: None,
            hold_seconds: LEAST_HOLD_SECONDS,
        }
    }
}

impl Autoscaler {
    /// `size` counts workers that are still starting. Without `figures`, the size is held.
    pub fn decide(
        &mut self,
        limits: Autoscaling,
        size: u32,
        figures: Option<&PoolFigures>,
        elapsed: Duration,
    ) -> Option<Resize> {
        let seconds = elapsed.as_secs_f64().max(f64::EPSILON);
        self.now += seconds;
        if let Some(figures) = figures {
            self.time_starts(size, figures);
        }
        // Workers that are not ready have no figures to give.
        let figures = figures.filter(|figures| figures.ready_workers > 0.0 || size == 0);
        if self.needs.is_empty() || figures.is_none() {
            self.needs.push_back(Need {
                time: self.now,
                size,
            });
        }
        let mut reason = "spec.autoscaling does not allow the size that it had".to_owned();
        if let Some(figures) = figures {
            self.learn(figures, seconds);
            let need = self.need(figures);
            self.needs.push_back(Need {
                time: self.now,
                size: limits.limit(need.size),
            });
            if limits.limit(size) == size {
                reason = need.reason;
            }
        }
        self.needs
            .retain(|need| need.time > self.now - self.hold_seconds);
        let most_needed = self.needs.iter().map(|need| need.size).max();
        let wanted = limits.limit(most_needed.unwrap_or(size));
        (wanted != size).then_some(Resize {
            size: wanted,
            reason,
        })
    }

    fn time_starts(&mut self, size: u32, figures: &PoolFigures) {
        if figures.ready_workers.round() < f64::from(size) {
            self.starting_since.get_or_insert(self.now);
        } else if let Some(since) = self.starting_since.take() {
            let two_starts = 2.0 * (self.now - since);
            self.hold_seconds = two_starts.clamp(LEAST_HOLD_SECONDS, MOST_HOLD_SECONDS);
        }
    }

    fn learn(&mut self, figures: &PoolFigures, seconds: f64) {
        let smooth = |known: &mut Option<f64>, latest: f64, over_seconds: f64| {
            let known = known.get_or_insert(latest);
            *known += (1.0 - (-seconds / over_seconds).exp()) * (latest - *known);
            *known
        };
        smooth(&mut self.full, figures.full_workers, SMOOTHING_SECONDS);
        let busy = smooth(
            &mut self.busy,
            figures.busy_seconds / seconds,
            SMOOTHING_SECONDS,
        );
        smooth(&mut self.earlier_busy, busy, TREND_SECONDS);

        let requests = figures.requests as f64;
        let excess =
            (figures.misses as f64 - ALLOWED_MISSES * requests) / requests.max(LEAST_REQUESTS);
        let wanted = self.workers_for(busy).ceil().max(1.0);
        // Misses say nothing of the headroom while the pool lacks it, and their absence says nothing
        // while the pool has more.
        let is_telling = if excess > 0.0 {
            figures.ready_workers >= wanted
        } else {
            figures.ready_workers <= wanted
        };
        if is_telling {
            let learned = self.headroom + LEARNING_RATE * excess.min(SEVERE_MISSES);
            self.headroom = learned.clamp(LEAST_HEADROOM, MOST_HEADROOM);
        }
    }

    fn workers_for(&self, work: f64) -> f64 {
        work / MOST_BUSY + self.headroom * work.sqrt()
    }

    fn need(&self, figures: &PoolFigures) -> Resize {
        let resize = |workers: f64, reason: String| Resize {
            size: workers.ceil() as u32,
            reason,
        };
        if !figures.has_demand {
            return resize(0.0, "its model has had no request".into());
        }
        if figures.ready_workers == 0.0 {
            return resize(1.0, "its model has requests".into());
        }
        let busy = self.busy.unwrap_or(0.0);
        let rise = (busy - self.earlier_busy.unwrap_or(busy)).max(0.0);
        let work = busy + rise + figures.queued_seconds / BACKLOG_SECONDS;
        let workers = self.workers_for(work);
        let full = self.full.unwrap_or(0.0);
        let mut needs = vec![
            resize(
                full / MOST_HELD,
                format!("requests hold the device cache of {full:.1} workers"),
            ),
            resize(
                workers.max(1.0),
                format!(
                    "there is work for {work:.1} workers, and with room for bursts it takes {workers:.1}"
                ),
            ),
        ];
        // An engine may limit its batch, so that requests wait although it is neither busy nor full.
        let PoolFigures {
            running,
            waiting,
            misses,
            requests,
            ..
        } = *figures;
        if waiting > 0 && misses as f64 > SEVERE_MISSES * (requests as f64).max(LEAST_REQUESTS) {
            let growth = 1.0 + (f64::from(waiting) / f64::from(running.max(1))).min(1.0);
            let reason =
                format!("{waiting} requests wait, and {requests} have missed {misses} targets");
            needs.push(resize(figures.ready_workers * growth, reason));
        }
        needs
            .into_iter()
            .max_by_key(|need| need.size)
            .expect("there are at least two")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Pool {
        autoscaler: Autoscaler,
        limits: Autoscaling,
        size: u32,
        reason: String,
    }

    impl Pool {
        fn of(size: u32) -> Self {
            Self {
                autoscaler: Autoscaler::default(),
                limits: Autoscaling {
                    min_replicas: Some(0),
                    max_replicas: 10,
                },
                size,
                reason: String::new(),
            }
        }

        /// Its workers start at once. Returns its size after so many decisions.
        fn run(&mut self, decisions: usize, figures: Option<PoolFigures>) -> u32 {
            for _ in 0..decisions {
                let figures = figures.map(|figures| PoolFigures {
                    ready_workers: self.size.into(),
                    ..figures
                });
                let decided = self.autoscaler.decide(
                    self.limits,
                    self.size,
                    figures.as_ref(),
                    SCALING_INTERVAL,
                );
                if let Some(resize) = decided {
                    self.size = resize.size;
                    self.reason = resize.reason;
                }
            }
            self.size
        }
    }

    /// Work for so many workers, with so many misses in a hundred requests.
    fn busy(workers: f64, misses: u64) -> PoolFigures {
        PoolFigures {
            busy_seconds: workers * SCALING_INTERVAL.as_secs_f64(),
            has_demand: true,
            requests: 100,
            misses,
            ..PoolFigures::default()
        }
    }

    #[test]
    fn it_grows_at_once_shrinks_after_a_while_and_wakes_from_zero() {
        let mut pool = Pool::of(2);
        assert_eq!(pool.run(1, Some(busy(2.0, 3))), 4);
        assert!(
            pool.reason.contains("work for 2.0 workers"),
            "{}",
            pool.reason
        );
        let idle = Some(PoolFigures::default());
        assert_eq!(pool.run(11, idle), 4);
        assert_eq!(pool.run(1, idle), 0);
        assert_eq!(pool.reason, "its model has had no request");
        assert_eq!(pool.run(1, Some(busy(0.0, 0))), 1);
    }

    #[test]
    fn missing_figures_hold_the_size_within_the_limits() {
        let mut pool = Pool::of(6);
        assert_eq!(pool.run(100, None), 6);
        assert_eq!(pool.run(11, Some(PoolFigures::default())), 6);
        pool.limits.max_replicas = 4;
        assert_eq!(pool.run(1, None), 4);
        assert!(pool.reason.contains("spec.autoscaling"));
    }

    #[test]
    fn the_same_work_gets_more_workers_while_it_misses_its_targets() {
        let settled = |misses| Pool::of(2).run(200, Some(busy(1.2, misses)));
        assert_eq!([settled(0), settled(3), settled(10)], [2, 3, 9]);
    }

    #[test]
    fn full_caches_and_waiting_requests_count_without_any_work() {
        let full = PoolFigures {
            full_workers: 2.0,
            ..busy(0.0, 0)
        };
        assert_eq!(Pool::of(2).run(1, Some(full)), 3);
        let waiting = PoolFigures {
            running: 16,
            waiting: 50,
            ..busy(0.0, 60)
        };
        assert_eq!(Pool::of(2).run(1, Some(waiting)), 4);
    }
}
