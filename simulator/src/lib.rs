//! Replays a trace on a virtual clock, through the worker's own scheduler and the router's own
//! picker. A replay repeats exactly.
//!
//! ```text
//! trace ──▶ replay ──▶ router ──▶ Baton's picker, or a peer's formula
//!             │  └───▶ fleet ──▶ workers ──▶ scheduler and block caches
//!             ▼
//!          summary ──▶ plan
//! ```

mod admission;
pub mod calibration;
mod fleet;
mod migration;
mod peers;
pub mod plan;
mod replay;
mod router;
mod setup;
mod summary;
mod timing;
mod trace;
mod worker;

use anyhow::Result;

pub use crate::peers::PeerPolicy;
pub use crate::setup::{FleetChanges, Policy, ScheduledResize, Setup};
pub use crate::summary::Summary;
pub use crate::timing::{StepWork, TimingModel};
pub use crate::trace::Trace;

/// Replays the trace under each policy, each on its own thread. Every request must fit one worker's
/// cache: see [`Trace::drop_longer_than`].
pub fn compare(trace: &Trace, setup: &Setup, policies: &[Policy]) -> Result<Vec<Summary>> {
    std::thread::scope(|scope| {
        let replays: Vec<_> = policies
            .iter()
            .map(|policy| scope.spawn(|| replay::run(trace, setup, *policy, usize::MAX)))
            .collect();
        let pooled_hit_rate = summary::pooled_hit_rate(trace, setup)?;
        let mut summaries = Vec::new();
        for (policy, replay) in policies.iter().zip(replays) {
            let replayed = replay.join().expect("a replay does not panic")?;
            summaries.push(Summary {
                pooled_hit_rate,
                ..Summary::new(*policy, trace, setup, replayed)?
            });
        }
        Ok(summaries)
    })
}
