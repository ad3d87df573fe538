//! What a cache is told about how long a prompt's blocks are worth keeping.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::units::{BlockSize, Tokens};
use crate::wire::{self, Tier};

/// A hint moves a block's last use by at most this, either way.
const MAX_SHIFT_SECONDS: f32 = 86_400.0;

/// Blocks are evicted in this order, lowest first. It is the time of a block's last use, moved by
/// the hint that came with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(Instant);

/// The default moves nothing, which makes a cache least recently used.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct EvictionHint(Vec<Span>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Span {
    /// In blocks.
    end: usize,
    /// By [`Tier`].
    seconds: [f32; Tier::ALL.len()],
}

impl EvictionHint {
    /// Whatever the message says, no block ranks below one that follows it. That keeps prefixes
    /// whole.
    pub fn new(message: &wire::EvictionHint, block_size: BlockSize) -> Self {
        let mut least = [-MAX_SHIFT_SECONDS; Tier::ALL.len()];
        let mut spans = Vec::new();
        for span in message.spans.iter().rev() {
            let given = [span.device_seconds, span.host_seconds, span.disk_seconds];
            for (least, seconds) in least.iter_mut().zip(given) {
                *least = least.max(seconds).min(MAX_SHIFT_SECONDS);
            }
            spans.push(Span {
                end: block_size.complete_blocks(Tokens(span.end as usize)).0,
                seconds: least,
            });
        }
        spans.reverse();
        Self(spans)
    }

    /// For each block of a prompt that is used `now`, without end.
    pub fn ranks(&self, tier: Tier, now: Instant) -> impl Iterator<Item = Rank> {
        // An `Instant` cannot go back very far, so all ranks are moved forward alike.
        let rank = move |seconds: f32| {
            let shift = f64::from(MAX_SHIFT_SECONDS) + f64::from(seconds);
            Rank(now + Duration::from_secs_f64(shift))
        };
        let mut spans = self.0.iter();
        let mut current = rank(0.0);
        let mut end = 0;
        (0..).map(move |block| {
            while block >= end
                && let Some(span) = spans.next()
            {
                current = rank(span.seconds[tier as usize]);
                end = span.end;
            }
            current
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shifts(spans: &[(u32, f32)]) -> Vec<f32> {
        let spans = spans.iter().map(|&(end, host_seconds)| wire::HintSpan {
            end,
            host_seconds,
            ..wire::HintSpan::default()
        });
        let message = wire::EvictionHint {
            spans: spans.collect(),
        };
        let hint = EvictionHint::new(&message, BlockSize::new(16).unwrap());
        let now = Instant::now();
        let shift = |rank: Rank| (rank.0 - now).as_secs_f32() - MAX_SHIFT_SECONDS;
        hint.ranks(Tier::Host, now).take(4).map(shift).collect()
    }

    #[test]
    fn the_last_span_covers_the_rest_and_no_span_moves_nothing() {
        assert_eq!(shifts(&[(32, 5.0), (48, -3.0)]), [5.0, 5.0, -3.0, -3.0]);
        assert_eq!(shifts(&[]), [0.0; 4]);
    }

    #[test]
    fn ranks_never_rise_along_a_prompt_whatever_the_message() {
        assert_eq!(
            shifts(&[(16, 1.0), (32, 7.0), (64, 2.0)]),
            [7.0, 7.0, 2.0, 2.0]
        );
        let hostile = shifts(&[(48, f32::NAN), (16, f32::INFINITY), (0, f32::MIN)]);
        assert!(hostile.is_sorted_by(|a, b| a >= b), "{hostile:?}");
    }
}
