//! Replays a trace on a virtual clock, through the worker's own scheduler and the router's own
//! picker. A replay repeats exactly.
//!
//! ```text
//! trace ──▶ replay ──▶ router ──▶ Baton's picker, or a peer's formula
//!             │  └───▶ workers ──▶ scheduler and block cache
//!             ▼
//!          summary
//! ```

mod peers;
mod replay;
mod router;
mod setup;
mod summary;
mod trace;
mod worker;

use anyhow::Result;

pub use crate::peers::PeerPolicy;
pub use crate::setup::{Policy, Setup};
pub use crate::summary::Summary;
pub use crate::trace::Trace;

/// Replays the trace under each policy, each on its own thread. Every request must fit one worker's
/// cache: see [`Trace::drop_longer_than`].
pub fn compare(trace: &Trace, setup: &Setup, policies: &[Policy]) -> Result<Vec<Summary>> {
    std::thread::scope(|scope| {
        let replays: Vec<_> = policies
            .iter()
            .map(|policy| scope.spawn(|| replay::run(trace, setup, *policy)))
            .collect();
        let pooled_hit_rate = summary::pooled_hit_rate(trace, setup)?;
        let mut summaries = Vec::new();
        for (policy, replay) in policies.iter().zip(replays) {
            let outcomes = replay.join().expect("a replay does not panic")?;
            summaries.push(Summary::new(*policy, trace, &outcomes, pooled_hit_rate));
        }
        Ok(summaries)
    })
}
