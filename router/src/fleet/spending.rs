//! Sends what tenants have used of their quotas to workers, which repeat it to every router.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::HEARTBEAT;
use tokio::time::{sleep, timeout};

use super::session::Session;
use super::shared::Fleet;

/// With a second worker, nothing waits while the first is being found dead.
const RELAYS: usize = 2;
/// News gathers for this long.
const MIN_INTERVAL: Duration = Duration::from_millis(4);

pub(super) async fn keep_telling(fleet: Arc<Fleet>) {
    let quotas = &fleet.tenants.quotas;
    let mut last_repeat = Instant::now();
    loop {
        let _ = timeout(HEARTBEAT, quotas.news()).await;
        // For a new replica, and for what answers have used beyond their reservations.
        let repeats = last_repeat.elapsed() >= HEARTBEAT;
        if repeats {
            last_repeat = Instant::now();
        }
        let spending = quotas.tell(repeats);
        let mut is_sent = false;
        if !spending.tenants.is_empty() {
            for session in relays(&fleet) {
                is_sent |= session.relay_spending(spending.clone());
            }
        }
        if !is_sent {
            // Nothing must wait for this message to come back.
            quotas.hear(&spending);
        }
        sleep(MIN_INTERVAL).await;
    }
}

/// Every replica chooses the same. So one that gets its own message back has also heard all that
/// the others had sent before it.
fn relays(fleet: &Fleet) -> Vec<Arc<Session>> {
    let registry = fleet.registry.lock();
    let able = registry
        .workers()
        .filter(|(_, worker)| worker.hello.relays_spending);
    let mut sessions: Vec<_> = able.map(|(_, worker)| &worker.session).collect();
    if sessions.len() > RELAYS {
        sessions.select_nth_unstable_by_key(RELAYS, |session| &session.worker_id);
    }
    sessions.into_iter().take(RELAYS).cloned().collect()
}
