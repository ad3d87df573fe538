//! Estimates how often blocks are asked for again, by their class and their age.
//!
//! A rate is the reuses at an age over the seconds that blocks have waited at that age. Blocks that
//! are still waiting count too, so the estimate is right from the start and after a change.

use std::ops::Range;

use baton_protocol::Tokens;

use super::ages::{self, AGE_RANGES, ByAge};
use super::class::{CLASSES, Class};
use super::history::Use;

/// Cohorts are merged once they span no more than this share of their age.
const COHORT_SPAN: f64 = 0.125;
/// How many reuses it takes to outweigh the guess that a class is like all others,
const REUSES_TO_TELL_CLASSES: f64 = 3.0;
/// and the guess that it compares with them alike at every age.
const REUSES_TO_TELL_AGES: f64 = 8.0;
/// A rate is smoothed over this many ranges on each side.
const NEARBY_RANGES: usize = 2;

#[derive(Clone)]
struct Tally {
    reuses: ByAge,
    waited: ByAge,
    /// All that have been asked for.
    tokens: f64,
}

/// The blocks whose latest use was in one span of time.
struct Cohort {
    first: f64,
    last: f64,
    /// By class.
    waiting: Vec<f64>,
}

/// What is expected of one class.
pub struct Forecast {
    /// Its index.
    pub class: usize,
    pub tokens_per_second: f64,
    /// Reuses per second, of a block that has not been reused yet.
    pub reuse_rates: ByAge,
}

pub struct Rates {
    /// By class.
    tallies: Vec<Tally>,
    /// Oldest first.
    cohorts: Vec<Cohort>,
    /// The tallies cover the waiting blocks up to here.
    updated_at: Option<f64>,
    /// The time that the tallies cover.
    seconds: f64,
}

impl Default for Rates {
    fn default() -> Self {
        let empty = Tally {
            reuses: [0.0; AGE_RANGES],
            waited: [0.0; AGE_RANGES],
            tokens: 0.0,
        };
        Self {
            tallies: vec![empty; CLASSES],
            cohorts: Vec::new(),
            updated_at: None,
            seconds: 0.0,
        }
    }
}

impl Rates {
    /// Counts all of a prompt's blocks of one class.
    pub fn note_use(&mut self, class: Class, tokens: Tokens, now: f64) {
        let updated_at = *self.updated_at.get_or_insert(now);
        if self
            .cohorts
            .last()
            .is_none_or(|newest| newest.first < updated_at)
        {
            self.cohorts.push(Cohort {
                first: now,
                last: now,
                waiting: vec![0.0; CLASSES],
            });
        }
        let newest = self.cohorts.last_mut().expect("there is one by now");
        newest.last = now;
        newest.waiting[class.index()] += 1.0;
        self.tallies[class.index()].tokens += tokens.0 as f64;
    }

    pub fn note_reuse(&mut self, earlier: Use, now: f64) {
        let index = self
            .cohorts
            .partition_point(|cohort| cohort.first <= earlier.time);
        let Some(cohort) = self.cohorts[..index].last_mut() else {
            return;
        };
        let class = earlier.class.index();
        let weight = f64::from(earlier.weight);
        cohort.waiting[class] = (cohort.waiting[class] - weight).max(0.0);

        let tally = &mut self.tallies[class];
        let age = now - earlier.time;
        if let Some(reuses) = tally.reuses.get_mut(ages::range_of(age)) {
            *reuses += weight;
        }
        let counted = (self.updated_at.unwrap_or(now) - earlier.time).max(0.0);
        for (range, seconds) in ages::between(counted, age) {
            tally.waited[range] += weight * seconds;
        }
    }

    /// Counts the time that blocks have waited, and then multiplies all counts by `kept`. Blocks
    /// from before `history_start` wait no longer, since their reuse would not be seen.
    pub fn update(&mut self, now: f64, history_start: f64, kept: f64) {
        let since = self.updated_at.replace(now).unwrap_or(now);
        self.cohorts.retain(|cohort| cohort.first >= history_start);
        for cohort in &self.cohorts {
            let used_at = cohort.first.midpoint(cohort.last);
            for (range, seconds) in ages::between((since - used_at).max(0.0), now - used_at) {
                for (tally, waiting) in self.tallies.iter_mut().zip(&cohort.waiting) {
                    tally.waited[range] += waiting * seconds;
                }
            }
        }
        self.merge_cohorts(now);

        self.seconds = (self.seconds + now - since) * kept;
        for tally in &mut self.tallies {
            tally.tokens *= kept;
            for count in tally.reuses.iter_mut().chain(&mut tally.waited) {
                *count *= kept;
            }
        }
    }

    fn merge_cohorts(&mut self, now: f64) {
        self.cohorts.dedup_by(|newer, older| {
            let is_close = newer.last - older.first <= (now - newer.last) * COHORT_SPAN;
            if is_close {
                older.last = newer.last;
                for (total, waiting) in older.waiting.iter_mut().zip(&newer.waiting) {
                    *total += waiting;
                }
            }
            is_close
        });
    }

    /// For the classes that have been seen.
    pub fn forecasts(&self) -> Vec<Forecast> {
        let usual: ByAge = std::array::from_fn(|range| {
            let reuses: f64 = self.tallies.iter().map(|tally| tally.reuses[range]).sum();
            let waited: f64 = self.tallies.iter().map(|tally| tally.waited[range]).sum();
            if waited > 0.0 { reuses / waited } else { 0.0 }
        });
        let forecast = |(class, tally): (usize, &Tally)| Forecast {
            class,
            tokens_per_second: tally.tokens / self.seconds.max(f64::MIN_POSITIVE),
            reuse_rates: tally.reuse_rates(&usual),
        };
        let seen = self
            .tallies
            .iter()
            .enumerate()
            .filter(|(_, tally)| tally.tokens >= 1.0);
        seen.map(forecast).collect()
    }
}

impl Tally {
    /// A class has few reuses at any one age. So its rate is the `usual` one, times how it has
    /// compared with that at all ages, and then at nearby ones.
    fn reuse_rates(&self, usual: &ByAge) -> ByAge {
        let compare = |ranges: Range<usize>, guess: f64, weight_of_guess: f64| {
            let seen: f64 = self.reuses[ranges.clone()].iter().sum();
            let expected: f64 = ranges.map(|range| self.waited[range] * usual[range]).sum();
            (seen + weight_of_guess) / (expected + weight_of_guess / guess)
        };
        let overall = compare(0..AGE_RANGES, 1.0, REUSES_TO_TELL_CLASSES);
        std::array::from_fn(|range| {
            let first = range.saturating_sub(NEARBY_RANGES);
            let nearby = first..AGE_RANGES.min(range + NEARBY_RANGES + 1);
            usual[range] * compare(nearby, overall, REUSES_TO_TELL_AGES)
        })
    }
}
