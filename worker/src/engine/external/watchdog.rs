//! Notices when the engine has requests and does not step. Nothing shows progress within one of its
//! steps, so a long one is told from a stall by the CPU time that it takes.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use baton_protocol::Tokens;

use super::engine::ExternalEngine;
use crate::stall_detector::StallDetector;

const INTERVAL: Duration = Duration::from_millis(500);
/// A hung GPU also keeps a CPU spinning.
const LONGEST_STEP: Duration = Duration::from_secs(60);
/// Of the fields of `/proc/PID/stat` after the name, the user time and then the system time.
const TIME_FIELDS: std::ops::Range<usize> = 11..13;

pub async fn watch(engine: &ExternalEngine, stall_detector: &StallDetector) -> Infallible {
    let mut heartbeats = engine.connector.heartbeats();
    let mut last_step = Instant::now();
    let mut last_ticks = 0;
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Some(scheduler) = &engine.scheduler
            && engine.load.has_sent_requests()
        {
            if heartbeats.has_changed().unwrap_or(false) {
                heartbeats.mark_unchanged();
                last_step = Instant::now();
            }
            let ticks = cpu_ticks(scheduler.pid);
            let is_computing = ticks > last_ticks + 1 && last_step.elapsed() < LONGEST_STEP;
            last_ticks = ticks;
            if last_step.elapsed() < INTERVAL || is_computing {
                stall_detector.beat();
            }
        } else {
            // A stalled engine loses its requests. Only a sign of life ends the stall.
            if !stall_detector.is_stalled() || engine.probe(Tokens(1), 1).await.is_ok() {
                stall_detector.rest_unless(|| false);
            }
            last_step = Instant::now();
        }
    }
}

/// Of a process and its descendants, in hundredths of a second.
fn cpu_ticks(pid: u32) -> u64 {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let stat = read(format!("/proc/{pid}/stat"));
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let fields: Vec<&str> = after_name.split_whitespace().collect();
    let times = fields.get(TIME_FIELDS).unwrap_or_default();
    let own: u64 = times
        .iter()
        .filter_map(|ticks| ticks.parse::<u64>().ok())
        .sum();
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    let children = children
        .split_whitespace()
        .filter_map(|child| child.parse().ok());
    own + children.map(cpu_ticks).sum::<u64>()
}
