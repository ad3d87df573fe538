//! Notices when vLLM has requests and does not step. Nothing shows progress within one of its steps, so a long one is
//! told from a stall by the CPU time that it takes.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use super::Engine;

const INTERVAL: Duration = Duration::from_millis(500);
/// A hung GPU also keeps a CPU spinning.
const LONGEST_STEP: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) async fn keep_vigil(&self) -> Infallible {
        let (mut steps, mut last_step, mut ticks) =
            (self.connector.pulse.subscribe(), Instant::now(), 0);
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(pid) = self.pid.filter(|_| {
                self.accounts
                    .lock()
                    .active
                    .values()
                    .any(|active| active.is_with_vllm)
            }) else {
                // A stalled engine loses its requests. Only a sign of life ends the stall.
                if !self.stall_detector.is_stalled() || self.warm_up_once(1, 1).await.is_ok() {
                    self.stall_detector.rest_unless(|| false);
                }
                last_step = Instant::now();
                continue;
            };
            if steps.has_changed().unwrap_or(false) {
                steps.mark_unchanged();
                last_step = Instant::now();
            }
            let before = std::mem::replace(&mut ticks, cpu_ticks(pid));
            if last_step.elapsed() < INTERVAL
                || (ticks > before + 1 && last_step.elapsed() < LONGEST_STEP)
            {
                self.stall_detector.beat();
            }
        }
    }
}

/// Of a process and its descendants, in hundredths of a second.
fn cpu_ticks(pid: u32) -> u64 {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let stat = read(format!("/proc/{pid}/stat"));
    let times = stat
        .rsplit(')')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .skip(11)
        .take(2);
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    let below = children
        .split_whitespace()
        .filter_map(|child| child.parse().ok())
        .map(cpu_ticks);
    times
        .filter_map(|ticks| ticks.parse::<u64>().ok())
        .chain(below)
        .sum()
}
