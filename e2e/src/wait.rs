//! Waiting for another process.

use std::time::{Duration, Instant};

/// Far above what anything takes. It bounds a test that would otherwise hang, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(240);

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);

/// Polls until `check` gives a value. The pauses grow with the wait.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Option<T>) -> T {
    poll(what, SHORTEST_PAUSE, check).await
}

/// As [`eventually`], for a check that is too costly to repeat that often.
pub async fn poll<T>(
    what: &str,
    shortest_pause: Duration,
    mut check: impl AsyncFnMut() -> Option<T>,
) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(shortest_pause.max(started.elapsed() / 20)).await;
    }
}
