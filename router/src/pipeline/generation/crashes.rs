//! Keeps one request from taking down worker after worker.
//!
//! A request is given up on when two workers crash under choices that have had no token. Workers
//! that die together, as on a lost node, say no more about the request than one does. So the second
//! crash counts only if that worker was seen alive after the first.

use std::time::Instant;

use tokio::sync::watch;

/// Shared by all of a request's choices, on whichever revision.
#[derive(Default)]
pub struct CrashRecord(watch::Sender<Option<FirstCrash>>);

struct FirstCrash {
    noticed: Instant,
    worker_id: String,
    /// The choices that have had a crash under them, and no token since.
    suspects: usize,
}

pub struct Crash<'a> {
    pub worker_id: &'a str,
    pub last_seen_alive: Option<Instant>,
    pub noticed: Instant,
    /// Whether it is the first under this choice.
    pub makes_a_suspect: bool,
}

impl CrashRecord {
    /// Fails, with a message for the client, if the request must be given up on.
    pub fn add(&self, crash: &Crash) -> Result<(), String> {
        let mut verdict = Ok(());
        self.0.send_modify(|record| {
            let first = record.get_or_insert_with(|| FirstCrash {
                noticed: crash.noticed,
                worker_id: crash.worker_id.to_owned(),
                suspects: 0,
            });
            if crash.makes_a_suspect {
                first.suspects += 1;
            }
            if crash.last_seen_alive > Some(first.noticed) {
                verdict = Err(format!(
                    "The request was given up on, because two workers crashed under it before its \
                     first token ({}, and then {}).",
                    first.worker_id, crash.worker_id
                ));
            }
        });
        verdict
    }

    /// A suspect has had a token. Once all have, the crash was not this request's doing.
    pub fn clear_suspect(&self) {
        self.0.send_modify(|record| {
            if let Some(first) = record {
                first.suspects -= 1;
                if first.suspects == 0 {
                    *record = None;
                }
            }
        });
    }

    /// When the crash that the request is suspected of was noticed.
    pub fn suspected_since(&self) -> Option<Instant> {
        self.0.borrow().as_ref().map(|first| first.noticed)
    }

    /// Waits until the request is suspected of a crash that was noticed after `known`.
    pub async fn suspected_after(&self, known: Option<Instant>) -> Instant {
        let mut changes = self.0.subscribe();
        loop {
            match self.suspected_since() {
                Some(noticed) if Some(noticed) > known => return noticed,
                _ => changes.changed().await.expect("the sender is in `self`"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A crash under a new suspect, with its times in seconds since `start`.
    fn crash(start: Instant, last_seen_alive: u64, noticed: u64) -> Crash<'static> {
        Crash {
            worker_id: "w",
            last_seen_alive: Some(start + Duration::from_secs(last_seen_alive)),
            noticed: start + Duration::from_secs(noticed),
            makes_a_suspect: true,
        }
    }

    #[test]
    fn only_a_worker_that_outlived_the_first_crash_makes_a_second() {
        let start = Instant::now();
        let record = CrashRecord::default();
        assert!(record.add(&crash(start, 0, 1)).is_ok());
        assert!(record.add(&crash(start, 0, 4)).is_ok());
        assert!(record.add(&crash(start, 2, 5)).is_err());
    }

    #[test]
    fn a_crash_is_forgotten_when_every_choice_under_it_has_had_a_token() {
        let start = Instant::now();
        let record = CrashRecord::default();
        record.add(&crash(start, 0, 1)).unwrap();
        record.add(&crash(start, 0, 1)).unwrap();
        record.clear_suspect();
        assert!(record.suspected_since().is_some());
        record.clear_suspect();
        assert!(record.add(&crash(start, 2, 3)).is_ok());
    }
}
