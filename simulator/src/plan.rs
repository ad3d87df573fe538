//! Finds the smallest fleet that meets the targets, by replaying the trace on candidates.

use std::time::Duration;

use anyhow::{Result, bail};
use baton_crds::{Disaggregation, TimeSpan};
use baton_protocol::{BlockSize, Blocks, Tokens};

use crate::replay;
use crate::setup::{Policy, Setup};
use crate::summary::{Summary, p99, pooled_reuse};
use crate::timing::StepWork;
use crate::trace::Trace;

/// The share of requests that may miss a target.
const ALLOWED_MISSES: f64 = 0.01;
/// Each size that fails is followed by one that is this many times as large.
const GROWTH: f64 = 1.6;
/// Growing ends when that has lowered the misses by less than this share, twice in a row.
const LEAST_PROGRESS: f64 = 0.02;

/// A replay's time goes to its blocks, so the search uses ones that are half as large as the trace
/// can tell apart, if a cache holds this many of those.
const LEAST_SEARCH_BLOCKS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Candidate {
    /// In all.
    pub workers: u16,
    pub prefill_workers: u16,
    pub disaggregation: Disaggregation,
}

#[derive(Debug, Clone)]
pub struct Trial {
    pub candidate: Candidate,
    /// Of the requests so far, if it is not complete.
    pub summary: Summary,
    /// A replay ends as soon as it has too many misses.
    pub meets_targets: bool,
}

pub struct Plan {
    pub chosen: Trial,
    /// In the order in which they ran.
    pub trials: Vec<Trial>,
}

struct Search<'a> {
    trace: &'a Trace,
    setup: &'a Setup,
    on_trial: &'a dyn Fn(&Trial),
    trials: Vec<Trial>,
}

/// The error says which target no fleet of up to `max_workers` can meet, and why.
pub fn plan(
    trace: &Trace,
    setup: &Setup,
    max_workers: u16,
    on_trial: &dyn Fn(&Trial),
) -> Result<Plan> {
    let coarse = Setup {
        block_size: block_size_for_search(trace, setup),
        ..setup.clone()
    };
    let work = check_on_idle_workers(trace, &coarse)?;
    let mut search = Search {
        trace,
        setup: &coarse,
        on_trial,
        trials: Vec::new(),
    };
    let first_size = (work * GROWTH).ceil().clamp(1.0, max_workers.into()) as u16;
    let mut chosen = search.grow(first_size, max_workers)?;

    let failed = search.trials.iter().map(|trial| trial.candidate.workers);
    let mut too_few = failed
        .filter(|workers| *workers < chosen.candidate.workers)
        .max()
        .unwrap_or(0);
    while too_few + 1 < chosen.candidate.workers {
        let size = too_few.midpoint(chosen.candidate.workers);
        match search.try_like(size, chosen.candidate)? {
            Some(trial) => chosen = trial,
            None => too_few = size,
        }
    }
    // Another split may do with fewer.
    while chosen.candidate.workers > 1
        && let Some(trial) = search.try_other_splits(chosen.candidate.workers - 1)?
    {
        chosen = trial;
    }
    if coarse.block_size != setup.block_size {
        search.setup = setup;
        chosen = search.confirm(chosen.candidate, max_workers)?;
    }
    Ok(Plan {
        chosen,
        trials: search.trials,
    })
}

fn block_size_for_search(trace: &Trace, setup: &Setup) -> BlockSize {
    let cache = setup.cache_sizes.device;
    let suits = |size: &BlockSize| {
        let blocks = size.complete_blocks(cache);
        size.get() > setup.block_size.get()
            && blocks.0 >= LEAST_SEARCH_BLOCKS
            && trace.longest() <= size.tokens_in(blocks)
    };
    BlockSize::new(trace.tokens_per_id() / 2)
        .filter(suits)
        .unwrap_or(setup.block_size)
}

/// No fleet does better than an idle worker for each request, with a cache that never evicts.
/// Returns how many workers the prompts would then keep busy.
fn check_on_idle_workers(trace: &Trace, setup: &Setup) -> Result<f64> {
    let timing = &setup.timing;
    let reused = pooled_reuse(trace, setup, Blocks(usize::MAX))?;
    let mut first_tokens = Vec::new();
    let mut gaps = Vec::new();
    for (request, cached) in trace.requests.iter().zip(reused) {
        first_tokens.push(timing.prefill_seconds(cached, Tokens(request.prompt_tokens)));
        let step = StepWork {
            decodes: 1,
            context_tokens: request.prompt_tokens,
            ..StepWork::default()
        };
        gaps.push(if request.output_tokens > 1 {
            timing.seconds(step)
        } else {
            0.0
        });
    }
    let span = trace.requests.last().map(|last| setup.arrival_of(last));
    let work = first_tokens.iter().sum::<f64>() / span.unwrap_or_default().as_secs_f64().max(1.0);

    let mut problems = Vec::new();
    for (target, least, name, cause) in [
        (
            setup.targets.first_token,
            &mut first_tokens,
            "first-token",
            "to compute its prompt, with all that could be cached",
        ),
        (
            setup.targets.token_gap,
            &mut gaps,
            "token-gap",
            "for each step of its answer",
        ),
    ] {
        let best = Duration::from_secs_f64(p99(least));
        if let Some(target) = target.filter(|target| best > target.0) {
            let best = TimeSpan(Duration::from_millis(best.as_millis() as u64 + 1));
            problems.push(format!(
                "no fleet can meet --{name} {target}: alone on a worker, one request in a hundred \
                 needs {best} or more {cause}"
            ));
        }
    }
    if !problems.is_empty() {
        bail!("{}", problems.join("; and "));
    }
    Ok(work)
}

impl Search<'_> {
    /// Returns the first trial that meets the targets.
    fn grow(&mut self, mut size: u16, max_workers: u16) -> Result<Trial> {
        let mut furthest = 0;
        let mut stalls = 0;
        loop {
            let split = Candidate::split(size, usual_prefill_workers(size), Disaggregation::Always);
            if let Some(trial) = self.try_all(vec![Candidate::unsplit(size), split])? {
                return Ok(trial);
            }
            let best = self.furthest(|_| true).clone();
            let has_stalled =
                (best.summary.requests as f64) < furthest as f64 * (1.0 + LEAST_PROGRESS);
            // While workers are overloaded, even many more of them get little further.
            let is_idle = best.summary.attainment > 0.5;
            stalls = if has_stalled && is_idle {
                stalls + 1
            } else {
                0
            };
            furthest = best.summary.requests;
            if size == max_workers || stalls == 2 {
                return match self.try_other_splits(size)? {
                    Some(trial) => Ok(trial),
                    None => bail!("{}", self.why_none(size, size == max_workers)),
                };
            }
            size = (f64::from(size) * GROWTH).ceil().min(max_workers.into()) as u16;
        }
    }

    /// Tries the choice again with the real block size, and adds workers until it holds.
    fn confirm(&mut self, choice: Candidate, max_workers: u16) -> Result<Trial> {
        self.trials
            .retain(|trial| trial.candidate.workers < choice.workers);
        let mut size = choice.workers;
        let mut step = 1;
        loop {
            if let Some(trial) = self.try_like(size, choice)? {
                return Ok(trial);
            }
            if size == max_workers {
                bail!("{}", self.why_none(size, true));
            }
            size = max_workers.min(size + step);
            step *= 2;
        }
    }

    /// The trial that got furthest before it had too many misses.
    fn furthest(&self, is_eligible: impl Fn(Candidate) -> bool) -> &Trial {
        let eligible = self
            .trials
            .iter()
            .filter(|trial| is_eligible(trial.candidate));
        eligible
            .max_by_key(|trial| trial.summary.requests)
            .expect("one has been tried")
    }

    fn why_none(&self, size: u16, is_limit: bool) -> String {
        let Trial {
            candidate, summary, ..
        } = self.furthest(|_| true);
        let target = if summary.late_first_tokens >= summary.slow_answers {
            "--first-token"
        } else {
            "--token-gap"
        };
        let cause = if is_limit {
            "raise --max-workers, or the target"
        } else {
            "more workers no longer help, since single requests take too long: try larger caches, or raise the target"
        };
        format!(
            "no fleet of up to {size} workers can meet {target}: at best, with {}, {:.1}% of first \
             tokens were late and {:.1}% of answers slow; {cause}",
            candidate.workers,
            summary.late_first_tokens * 100.0,
            summary.slow_answers * 100.0,
        )
    }

    /// Splits `size` workers as `model` is, rounded both ways.
    fn try_like(&mut self, size: u16, model: Candidate) -> Result<Option<Trial>> {
        let exact = f64::from(size) * f64::from(model.prefill_workers) / f64::from(model.workers);
        let like = |prefill_workers: f64| {
            Candidate::split(size, prefill_workers as u16, model.disaggregation)
        };
        self.try_all(vec![like(exact.floor()), like(exact.ceil())])
    }

    fn try_other_splits(&mut self, size: u16) -> Result<Option<Trial>> {
        let mut found = self.try_all(vec![Candidate::unsplit(size)])?;
        // Under `Auto`, decode workers compute prompts too, so it needs fewer others.
        for (disaggregation, first) in [
            (Disaggregation::Always, usual_prefill_workers(size)),
            (Disaggregation::Auto, size / 4),
        ] {
            if found.is_none() && size > 1 {
                found = self.climb(size, disaggregation, first.max(1))?;
            }
        }
        Ok(found)
    }

    /// Tries splits that are ever nearer to the one that has got furthest.
    fn climb(
        &mut self,
        size: u16,
        disaggregation: Disaggregation,
        mut centre: u16,
    ) -> Result<Option<Trial>> {
        let mut distance = size.div_ceil(8);
        loop {
            let near = [
                centre,
                centre + distance,
                centre.saturating_sub(distance).max(1),
            ];
            let candidates = near.map(|prefill| Candidate::split(size, prefill, disaggregation));
            if let Some(trial) = self.try_all(candidates.into())? {
                return Ok(Some(trial));
            }
            let is_alike = |tried: Candidate| {
                tried == Candidate::split(size, tried.prefill_workers.max(1), disaggregation)
            };
            let best = self.furthest(is_alike).candidate.prefill_workers;
            match (best == centre, distance) {
                (true, 1) => return Ok(None),
                (true, _) => distance /= 2,
                (false, _) => centre = best,
            }
        }
    }

    /// Two at a time, until one meets the targets. None is tried twice.
    fn try_all(&mut self, candidates: Vec<Candidate>) -> Result<Option<Trial>> {
        let mut new = Vec::new();
        for candidate in candidates {
            let is_tried = self.trials.iter().any(|trial| trial.candidate == candidate);
            if !is_tried && !new.contains(&candidate) {
                new.push(candidate);
            }
        }
        let Self { trace, setup, .. } = *self;
        for pair in new.chunks(2) {
            let trials = std::thread::scope(|scope| {
                let replays = pair
                    .iter()
                    .map(|candidate| scope.spawn(move || run_trial(trace, setup, *candidate)));
                let replays = Vec::from_iter(replays).into_iter();
                replays
                    .map(|replay| replay.join().expect("a replay does not panic"))
                    .collect::<Result<Vec<_>>>()
            })?;
            for trial in &trials {
                (self.on_trial)(trial);
            }
            self.trials.extend(trials.clone());
            let passed = trials.into_iter().filter(|trial| trial.meets_targets);
            let best = passed.max_by(|a, b| a.summary.attainment.total_cmp(&b.summary.attainment));
            if best.is_some() {
                return Ok(best);
            }
        }
        Ok(None)
    }
}

/// Where the search for a split starts. Most workloads are mostly prompts.
fn usual_prefill_workers(size: u16) -> u16 {
    size - size.div_ceil(3)
}

fn run_trial(trace: &Trace, setup: &Setup, candidate: Candidate) -> Result<Trial> {
    let setup = Setup {
        workers: candidate.workers,
        prefill_workers: candidate.prefill_workers,
        disaggregation: candidate.disaggregation,
        ..setup.clone()
    };
    let most_misses = (trace.requests.len() as f64 * ALLOWED_MISSES) as usize;
    let replayed = replay::run(trace, &setup, Policy::Cost, most_misses)?;
    Ok(Trial {
        candidate,
        meets_targets: replayed.misses <= most_misses,
        summary: Summary::new(Policy::Cost, trace, &setup, replayed)?,
    })
}

impl Candidate {
    fn unsplit(workers: u16) -> Self {
        Self {
            workers,
            prefill_workers: 0,
            disaggregation: Disaggregation::Auto,
        }
    }

    /// It leaves at least one worker to decode.
    fn split(workers: u16, prefill_workers: u16, disaggregation: Disaggregation) -> Self {
        match prefill_workers.min(workers - 1) {
            0 => Self::unsplit(workers),
            prefill_workers => Self {
                workers,
                prefill_workers,
                disaggregation,
            },
        }
    }
}
