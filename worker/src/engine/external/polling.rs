//! Reads the engine's metrics while it has work. An idle worker leaves its engine alone.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::engine::ExternalEngine;
use super::load::Activity;

/// Each reading costs the engine's server some milliseconds.
const INTERVAL: Duration = Duration::from_millis(500);
/// Counters and events lag behind the last request, so this many readings follow it.
const READINGS_AFTER_WORK: u32 = 6;
/// Above this share of held blocks, copies to lower tiers that have fallen behind are given up.
const CROWDED_SHARE: f64 = 0.9;

pub async fn poll_metrics(engine: &ExternalEngine) -> Infallible {
    let mut readings_left = READINGS_AFTER_WORK;
    let mut last_activity = Activity::Busy;
    loop {
        let activity = engine.load.activity();
        if activity == Activity::Busy || activity != last_activity {
            readings_left = READINGS_AFTER_WORK;
        }
        last_activity = activity;
        if readings_left == 0 {
            engine.load.changed().await;
            continue;
        }
        readings_left -= 1;
        tokio::time::sleep(INTERVAL).await;
        read_metrics(engine).await;
    }
}

async fn read_metrics(engine: &ExternalEngine) {
    match engine.adapter.metrics().await {
        Ok(metrics) => {
            engine.traffic.server_answers.fetch_add(1, Relaxed);
            engine.load.record_metrics(metrics);
            if metrics.held_share > CROWDED_SHARE {
                engine.give_up_copies(INTERVAL);
            }
        }
        Err(error) => tracing::debug!(%error, "cannot read the engine's metrics"),
    }
}
