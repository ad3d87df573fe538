//! What `/proc` says of a process and its descendants.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ProcessTree {
    /// In hundredths of a second, since the processes started.
    pub cpu_ticks: u64,
    /// Whether a signal has stopped any of them.
    pub is_stopped: bool,
    /// When the youngest of them started, in hundredths of a second since boot.
    pub latest_start: u64,
}

/// Positions in `/proc/PID/stat`, counted from the field after the program's name.
const STATE_FIELD: usize = 0;
const USER_TIME_FIELD: usize = 11;
const SYSTEM_TIME_FIELD: usize = 12;
const START_TIME_FIELD: usize = 19;

impl ProcessTree {
    /// A process that has ended counts for nothing.
    pub fn read(pid: u32) -> Self {
        let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
        let mut tree = Self::parse_stat(&read(format!("/proc/{pid}/stat"))).unwrap_or_default();
        let children = read(format!("/proc/{pid}/task/{pid}/children"));
        for child in children
            .split_whitespace()
            .filter_map(|child| child.parse().ok())
        {
            let below = Self::read(child);
            tree.cpu_ticks += below.cpu_ticks;
            tree.is_stopped |= below.is_stopped;
            tree.latest_start = tree.latest_start.max(below.latest_start);
        }
        tree
    }

    /// Nodes count from different boots. So their start times are added up, which still gives a
    /// number that grows when either starts a process.
    pub fn with_other_node(self, other: Self) -> Self {
        Self {
            cpu_ticks: self.cpu_ticks + other.cpu_ticks,
            is_stopped: self.is_stopped || other.is_stopped,
            latest_start: self.latest_start + other.latest_start,
        }
    }

    fn parse_stat(stat: &str) -> Option<Self> {
        let (_, after_name) = stat.rsplit_once(')')?;
        let fields: Vec<&str> = after_name.split_whitespace().collect();
        let ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Self {
            cpu_ticks: ticks(USER_TIME_FIELD)? + ticks(SYSTEM_TIME_FIELD)?,
            is_stopped: fields[STATE_FIELD] == "T",
            latest_start: ticks(START_TIME_FIELD)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stat_line_is_read_whatever_the_programs_name() {
        let stat = "7 (a) (b c) T 1 7 7 0 -1 4194304 90 0 0 0 30 12 0 0 20 0 1 0 5555 100 10";
        let process = ProcessTree::parse_stat(stat).unwrap();
        assert_eq!(process.cpu_ticks, 42);
        assert_eq!(process.latest_start, 5555);
        assert!(process.is_stopped);
    }
}
