//! Makes room in the engine for requests that wait, when the engine cannot do so by itself.

use std::convert::Infallible;
use std::time::Duration;

use super::engine::ExternalEngine;

/// How long copies to the lower tiers may keep a blocked engine from its blocks.
const MAX_OFFLOAD_DELAY: Duration = Duration::from_millis(500);
/// How long leases may do so.
const MAX_STANDSTILL: Duration = Duration::from_secs(5);

pub async fn make_room(engine: &ExternalEngine) -> Infallible {
    let mut heartbeats = engine.connector.heartbeats();
    loop {
        heartbeats
            .changed()
            .await
            .expect("the engine keeps its connector");
        engine.admission.preempt_for_waiting_tenants();
        let blocked_since = heartbeats.borrow_and_update().blocked_since;
        if let Some(since) = blocked_since {
            engine.give_up_copies(MAX_OFFLOAD_DELAY);
            if since.elapsed() >= MAX_STANDSTILL {
                engine.standstill.notify_waiters();
            }
        }
    }
}
