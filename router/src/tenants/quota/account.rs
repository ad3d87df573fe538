//! What one tenant has used in the last minute, on every replica. It has no clock and does no I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use baton_protocol::wire::{self, TenantSpending};
use hashbrown::HashMap;

/// Tokens are counted in slots of this length, and each counts until a minute after its end.
const SLOT: Duration = Duration::from_secs(1);
const LIFETIME: Duration = Duration::from_secs(61);
/// A replica that has been silent for this long has gone, and its requests with it.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// Before others have heard of it, a replica takes only one part in this many of what is left. So
/// this many replicas together cannot take more than there is.
const UNHEARD_PARTS: u64 = 8;
const FIRST_OUTPUT_GUESS: f64 = 512.0;
const OUTPUT_LEARNING_RATE: f64 = 1.0 / 8.0;

pub struct Account {
    own: Spending,
    /// By replica.
    others: HashMap<u64, Heard>,
    /// What this replica has granted, by the number of the message that tells of it.
    unheard: VecDeque<(u64, u64)>,
    mean_output: f64,
    /// Whether others should hear of it soon.
    pub has_news: bool,
}

#[derive(Default)]
struct Spending {
    /// For requests under way, and not used yet.
    reserved: u64,
    /// Oldest first.
    slots: VecDeque<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    expiry: Instant,
    tokens: u64,
}

struct Heard {
    sequence: u64,
    at: Instant,
    spending: Spending,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Granted,
    /// Ask again when the other replicas have heard of this one's earlier grants.
    TooSoon,
    Refused {
        retry_after: Duration,
    },
}

/// How far the messages to the other replicas have come.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub sent: u64,
    pub heard: u64,
}

impl Default for Account {
    fn default() -> Self {
        Self {
            own: Spending::default(),
            others: HashMap::new(),
            unheard: VecDeque::new(),
            mean_output: FIRST_OUTPUT_GUESS,
            has_news: false,
        }
    }
}

impl Account {
    /// Reserves `tokens` if the `limit` has room for them.
    pub fn ask(&mut self, tokens: u64, limit: u64, progress: Progress, now: Instant) -> Verdict {
        let left = limit.saturating_sub(self.used(now));
        if tokens > left {
            let retry_after = self.time_until_below(limit - tokens, now);
            return Verdict::Refused { retry_after };
        }
        self.unheard
            .retain(|(message, _)| *message > progress.heard);
        let unheard: u64 = self.unheard.iter().map(|(_, tokens)| tokens).sum();
        if unheard > 0 && unheard + tokens > (left + unheard) / UNHEARD_PARTS {
            return Verdict::TooSoon;
        }
        match self.unheard.back_mut() {
            Some((message, earlier)) if *message > progress.sent => *earlier += tokens,
            _ => self.unheard.push_back((progress.sent + 1, tokens)),
        }
        self.own.reserved += tokens;
        self.has_news = true;
        Verdict::Granted
    }

    /// `from_reserve` of the tokens had been reserved.
    pub fn spend(&mut self, tokens: u64, from_reserve: u64, now: Instant) {
        self.own.reserved -= from_reserve;
        match self.own.slots.back_mut() {
            Some(last) if last.expiry + SLOT > now + LIFETIME => last.tokens += tokens,
            _ => self.own.slots.push_back(Slot {
                expiry: now + LIFETIME,
                tokens,
            }),
        }
    }

    pub fn release(&mut self, unused: u64) {
        self.own.reserved -= unused;
        self.has_news = true;
    }

    pub fn note_answer(&mut self, tokens: u64) {
        self.mean_output += (tokens as f64 - self.mean_output) * OUTPUT_LEARNING_RATE;
    }

    /// What to reserve for an answer whose length the client has left open.
    pub fn likely_output(&self) -> u64 {
        (2.0 * self.mean_output).ceil() as u64
    }

    /// With what is reserved.
    pub fn used(&mut self, now: Instant) -> u64 {
        self.own.expire(now);
        self.others.retain(|_, heard| {
            heard.spending.expire(now);
            if now > heard.at + SILENCE_LIMIT {
                heard.spending.reserved = 0;
            }
            now < heard.at + LIFETIME
        });
        let reserved: u64 = self.all().map(|spending| spending.reserved).sum();
        reserved + self.slots().map(|slot| slot.tokens).sum::<u64>()
    }

    /// Until no more than `tokens` count as used, apart from what is reserved.
    pub fn time_until_below(&self, tokens: u64, now: Instant) -> Duration {
        let mut slots: Vec<Slot> = self.slots().copied().collect();
        slots.sort_by_key(|slot| std::cmp::Reverse(slot.expiry));
        let mut kept = 0;
        let last_to_go = slots.iter().find(|slot| {
            kept += slot.tokens;
            kept > tokens
        });
        last_to_go.map_or(Duration::ZERO, |slot| slot.expiry - now)
    }

    fn all(&self) -> impl Iterator<Item = &Spending> {
        let others = self.others.values().map(|heard| &heard.spending);
        others.chain([&self.own])
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.all().flat_map(|spending| &spending.slots)
    }

    /// Whether this replica has anything that counts.
    pub fn is_in_use(&mut self, now: Instant) -> bool {
        self.own.expire(now);
        self.own.reserved > 0 || !self.own.slots.is_empty()
    }

    /// All of this replica's part, so a message that is lost or repeated does no harm. It has times
    /// that are relative, so clocks need not agree.
    pub fn tell(&self, tenant: &str, now: Instant) -> TenantSpending {
        let slots = self.own.slots.iter().map(|slot| wire::SpentTokens {
            tokens: slot.tokens,
            millis_left: (slot.expiry - now).as_millis() as u32,
        });
        TenantSpending {
            tenant: tenant.to_owned(),
            reserved: self.own.reserved,
            spent: slots.collect(),
        }
    }

    pub fn hear(&mut self, replica: u64, sequence: u64, told: &TenantSpending, now: Instant) {
        if self
            .others
            .get(&replica)
            .is_some_and(|known| known.sequence >= sequence)
        {
            return;
        }
        let slots = told.spent.iter().map(|spent| Slot {
            expiry: now + Duration::from_millis(spent.millis_left.into()),
            tokens: spent.tokens,
        });
        let spending = Spending {
            reserved: told.reserved,
            slots: slots.collect(),
        };
        let at = now;
        self.others.insert(
            replica,
            Heard {
                sequence,
                at,
                spending,
            },
        );
    }
}

impl Spending {
    fn expire(&mut self, now: Instant) {
        while self.slots.pop_front_if(|slot| slot.expiry <= now).is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 10_000;
    const ALL_HEARD: Progress = Progress {
        sent: 0,
        heard: u64::MAX,
    };

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn tokens_count_for_a_minute_and_a_refusal_says_how_long_that_is() {
        let start = Instant::now();
        let mut account = Account::default();
        for (second, tokens) in [(0, 6000), (20, 3000)] {
            let now = start + seconds(second);
            assert_eq!(
                account.ask(tokens + 500, LIMIT, ALL_HEARD, now),
                Verdict::Granted
            );
            account.spend(tokens, tokens, now);
            account.release(500);
        }
        for (tokens, wait) in [(1001, 31), (7000, 31), (7001, 51)] {
            let verdict = account.ask(tokens, LIMIT, ALL_HEARD, start + seconds(30));
            assert_eq!(
                verdict,
                Verdict::Refused {
                    retry_after: seconds(wait)
                }
            );
        }
        assert_eq!(account.used(start + seconds(61)), 3000);
    }

    #[test]
    fn a_replica_that_has_gone_keeps_what_it_spent_and_loses_what_it_reserved() {
        let now = Instant::now();
        let (mut gone, mut left) = (Account::default(), Account::default());
        gone.ask(900, LIMIT, ALL_HEARD, now);
        let earlier = gone.tell("a", now);
        gone.spend(400, 400, now);
        left.hear(1, 2, &gone.tell("a", now), now);
        left.hear(1, 1, &earlier, now);
        assert_eq!(
            [0, 10, 62].map(|later| left.used(now + seconds(later))),
            [900, 400, 0]
        );
    }

    #[test]
    fn replicas_that_all_ask_at_once_stay_near_the_limit() {
        let now = Instant::now();
        let mut replicas: [Account; 5] = Default::default();
        let mut granted = 0;
        for round in 0..100 {
            let progress = Progress {
                sent: round,
                heard: round,
            };
            for account in &mut replicas {
                while account.ask(100, LIMIT, progress, now) == Verdict::Granted {
                    granted += 100;
                }
            }
            let told = replicas.each_ref().map(|account| account.tell("a", now));
            for (to, account) in replicas.iter_mut().enumerate() {
                for (from, told) in told.iter().enumerate().filter(|(from, _)| *from != to) {
                    account.hear(from as u64, round + 1, told, now);
                }
            }
        }
        assert!((LIMIT..LIMIT + 500).contains(&granted), "{granted}");
    }
}
