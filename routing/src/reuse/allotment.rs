//! Shares a cache's room among the classes, so that it gets the most hits.
//!
//! Keeping a class for longer brings more hits and takes more room. Room goes to whichever such
//! extension brings the most hits for what it takes, until there is none left.

use super::ages::{self, AGE_RANGES};
use super::class::CLASSES;
use super::rates::Forecast;

/// Where little is to be gained over LRU, errors in the rates would lose more. So hints begin at
/// the first of these gains, and have their full effect from the second.
const LEAST_GAIN: f64 = 0.01;
const FULL_GAIN: f64 = 0.09;
/// No class is kept for more than this many times as long as LRU would keep it. That bounds how
/// long hints can outlast the workload that they were learned from.
const MAX_STAY: f64 = 8.0;

/// What keeping blocks up to some age brings and takes.
#[derive(Clone, Copy, Default)]
struct Outlook {
    age: f64,
    /// In tokens per second.
    hits: f64,
    /// In tokens.
    room: f64,
}

impl Outlook {
    fn hits_per_room_beyond(&self, earlier: &Self) -> f64 {
        (self.hits - earlier.hits) / (self.room - earlier.room)
    }
}

/// Keeping one class up to a greater age.
struct Extension {
    class: usize,
    age: f64,
    hits_per_room: f64,
    room: f64,
}

pub struct Allotment {
    /// The best first.
    extensions: Vec<Extension>,
    /// Of all classes together, each kept up to the same age.
    lru: Vec<Outlook>,
}

impl Allotment {
    pub fn new(forecasts: &[Forecast]) -> Self {
        let mut extensions = Vec::new();
        let mut lru = vec![Outlook::default(); AGE_RANGES + 1];
        for forecast in forecasts {
            let outlooks = outlooks(forecast);
            for (total, outlook) in lru.iter_mut().zip(&outlooks) {
                total.age = outlook.age;
                total.hits += outlook.hits;
                total.room += outlook.room;
            }
            for pair in worthwhile(&outlooks).windows(2) {
                extensions.push(Extension {
                    class: forecast.class,
                    age: pair[1].age,
                    hits_per_room: pair[1].hits_per_room_beyond(&pair[0]),
                    room: pair[1].room - pair[0].room,
                });
            }
        }
        extensions.sort_by(|a, b| b.hits_per_room.total_cmp(&a.hits_per_room));
        Self { extensions, lru }
    }

    /// By class: for how many seconds longer than LRU would a cache of this size should keep it.
    pub fn shifts(&self, capacity_tokens: f64) -> Vec<f32> {
        let Some(lru) = self.lru_outlook(capacity_tokens) else {
            return vec![0.0; CLASSES];
        };
        let mut ages = vec![0.0; CLASSES];
        let mut room = capacity_tokens;
        let mut hits = 0.0;
        for extension in &self.extensions {
            hits += extension.room.min(room) * extension.hits_per_room;
            room -= extension.room;
            if room < 0.0 {
                break;
            }
            ages[extension.class] = extension.age;
        }
        let gain = hits / lru.hits.max(f64::MIN_POSITIVE) - 1.0;
        let trust = ((gain - LEAST_GAIN) / (FULL_GAIN - LEAST_GAIN)).clamp(0.0, 1.0);
        let shift = |age: f64| trust * (age.min(MAX_STAY * lru.age) - lru.age);
        ages.into_iter().map(|age| shift(age) as f32).collect()
    }

    /// `None` if there is no such cache, or LRU would keep everything.
    fn lru_outlook(&self, capacity_tokens: f64) -> Option<Outlook> {
        let [fits, overflows] = self
            .lru
            .array_windows()
            .find(|[_, next]| next.room > capacity_tokens)?;
        let share = (capacity_tokens - fits.room) / (overflows.room - fits.room);
        let outlook = Outlook {
            age: fits.age + share * (overflows.age - fits.age),
            hits: fits.hits + share * (overflows.hits - fits.hits),
            room: capacity_tokens,
        };
        (capacity_tokens > 0.0).then_some(outlook)
    }
}

/// At age 0, and at the end of each range.
fn outlooks(forecast: &Forecast) -> Vec<Outlook> {
    let mut outlook = Outlook::default();
    let mut all = vec![outlook];
    // The tokens per second that reach this age without having been reused.
    let mut waiting = forecast.tokens_per_second;
    for (range, &rate) in forecast.reuse_rates.iter().enumerate() {
        let width = ages::end(range) - ages::start(range);
        let hits = waiting * -(-rate * width).exp_m1();
        outlook.age = ages::end(range);
        outlook.hits += hits;
        outlook.room += if rate > 0.0 {
            hits / rate
        } else {
            waiting * width
        };
        waiting -= hits;
        all.push(outlook);
    }
    all
}

/// The upper convex hull of hits over room. An age below it is no place to stop: a chat seldom goes
/// on in the first seconds of a pause, so those pay only together with later ones.
fn worthwhile(outlooks: &[Outlook]) -> Vec<Outlook> {
    let mut hull = vec![outlooks[0]];
    for [earlier, outlook] in outlooks.array_windows() {
        if outlook.hits <= earlier.hits || outlook.room <= earlier.room {
            continue;
        }
        while let [.., before, last] = hull[..]
            && outlook.hits_per_room_beyond(&last) >= last.hits_per_room_beyond(&before)
        {
            hull.pop();
        }
        hull.push(*outlook);
    }
    hull
}
