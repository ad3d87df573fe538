//! What benchmarks share.

use std::time::Duration;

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

pub fn percentile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

/// What a process has used, on Linux.
pub struct Usage {
    /// Of its living threads.
    pub cpu: Duration,
    pub resident_mib: f64,
    pub peak_mib: f64,
}

impl Usage {
    pub fn of(pid: u64) -> Self {
        let first_number = |text: &str| {
            text.split_whitespace()
                .next()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let times = threads.filter_map(|thread| {
            std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()
        });
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let mib = |field| {
            first_number(
                status
                    .lines()
                    .find_map(|line| line.strip_prefix(field))
                    .unwrap(),
            ) as f64
                / 1024.0
        };
        Self {
            cpu: Duration::from_nanos(times.map(|line| first_number(&line)).sum()),
            resident_mib: mib("VmRSS:"),
            peak_mib: mib("VmHWM:"),
        }
    }
}
