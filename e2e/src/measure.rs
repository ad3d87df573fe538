//! What benchmarks share.

use std::fs;
use std::time::{Duration, Instant};

/// Whether the command line names this part of a benchmark, or names none.
pub fn wanted(part: &str) -> bool {
    let parts: Vec<_> = std::env::args()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .collect();
    parts.is_empty() || parts.iter().any(|named| named == part)
}

pub fn median(values: Vec<f64>) -> f64 {
    percentile(values, 0.5)
}

/// `share` is at least 0 and below 1.
pub fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

/// From each time to the next.
pub fn gaps_in_millis(times: &[Instant]) -> Vec<f64> {
    times
        .array_windows()
        .map(|[earlier, later]| (*later - *earlier).as_secs_f64() * 1e3)
        .collect()
}

/// What a process has used, on Linux.
pub struct Usage {
    /// Of the threads that are still running.
    pub cpu: Duration,
    pub resident_mib: f64,
    pub peak_mib: f64,
}

impl Usage {
    pub fn of(pid: u64) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        Self {
            cpu: cpu_time(pid),
            resident_mib: mib_in_status(&status, "VmRSS:"),
            peak_mib: mib_in_status(&status, "VmHWM:"),
        }
    }
}

fn cpu_time(pid: u64) -> Duration {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        // A thread may have ended since it was listed.
        if let Ok(statistics) = fs::read_to_string(thread.path().join("schedstat")) {
            total += Duration::from_nanos(first_number(&statistics));
        }
    }
    total
}

fn mib_in_status(status: &str, field: &str) -> f64 {
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = first_number(value.unwrap());
    kib as f64 / 1024.0
}

fn first_number(text: &str) -> u64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
