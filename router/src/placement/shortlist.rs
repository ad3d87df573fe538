//! Narrows a large fleet to the few workers that could win, from a few bytes about each. Reading all that is
//! known of a thousand workers would take longer than everything else.

use baton_crds::Disaggregation;
use baton_protocol::wire::Role;

use super::{COPY_SURCHARGE, Candidate, Cheapest, DECODE_WEIGHT, Job, RECOMPUTE_SURCHARGE};

/// Up to this many workers are all scored.
const SMALL_FLEET: usize = 32;
/// Of each role: this many for what they hold, and this many for being free.
const PICKS: usize = 4;
/// The request that a worker's load is sized up for.
const TYPICAL: Job = Job {
    prompt_tokens: 2048,
    output_tokens: 256,
    disaggregation: Disaggregation::Auto,
    pulls: false,
};

#[derive(Debug, Clone, Copy, Default)]
pub struct Sketch {
    pub role: Role,
    /// What its load would cost a typical request, in seconds.
    backlog: f32,
    token_seconds: f32,
}

impl Sketch {
    pub fn of(worker: &Candidate) -> Self {
        let queue = super::queue_seconds(&TYPICAL, worker);
        let decode = if worker.role == Role::Prefill {
            0.0
        } else {
            DECODE_WEIGHT * super::decode_seconds(&TYPICAL, worker)
        };
        Self {
            role: worker.role,
            backlog: (queue + decode) as f32,
            token_seconds: worker.rates.token_seconds as f32,
        }
    }
}

/// Each worker comes with the prompt tokens that it holds. The result keeps their order, and so their ties.
pub fn shortlist(
    prompt_tokens: u32,
    workers: impl Iterator<Item = (usize, Sketch, u32)>,
) -> Vec<usize> {
    let (mut warm, mut free) = (
        [(); 2].map(|()| Cheapest::new(PICKS)),
        [(); 2].map(|()| Cheapest::new(PICKS)),
    );
    let (mut first, mut longest) = (Vec::with_capacity(SMALL_FLEET + 1), (0, None));
    workers.enumerate().for_each(
        |(
            place,
            (
                worker,
                Sketch {
                    role,
                    backlog,
                    token_seconds,
                },
                cached,
            ),
        )| {
            let cost = |tokens: u32, surcharge: f64| {
                f64::from(backlog) + f64::from(tokens as f32 * token_seconds) * surcharge
            };
            let role = usize::from(role == Role::Prefill);
            free[role].offer(cost(prompt_tokens, COPY_SURCHARGE), (place, worker));
            if cached > 0 {
                warm[role].offer(
                    cost(prompt_tokens - cached, 1.0 + RECOMPUTE_SURCHARGE),
                    (place, worker),
                );
            }
            if cached > longest.0 {
                // However busy it is, it may be pulled from.
                longest = (cached, Some((place, worker)));
            }
            if place <= SMALL_FLEET {
                first.push(worker);
            }
        },
    );
    if first.len() <= SMALL_FLEET {
        return first;
    }
    let mut picks: Vec<_> = warm
        .into_iter()
        .chain(free)
        .flat_map(Cheapest::into_items)
        .chain(longest.1)
        .collect();
    picks.sort_unstable();
    picks.dedup();
    picks.into_iter().map(|(_, worker)| worker).collect()
}
