//! What has gone wrong for one choice so far, and which workers it should therefore avoid.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::fleet::Session;

/// Bounded, so that a request that fails wherever it goes comes to an end.
const MAX_FAILURES: u32 = 6;
const MAX_FAILURES_WITHOUT_A_TOKEN: u32 = 3;
/// A worker that has turned a choice down is asked again after this long, if no other can take it.
const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Setbacks {
    avoided: Vec<Avoided>,
    failed_workers: Vec<String>,
    failures: u32,
    failures_without_a_token: u32,
    last_cause: Option<String>,
}

struct Avoided {
    session: Arc<Session>,
    /// `None` for a worker that is leaving.
    may_retry_at: Option<Instant>,
}

impl Setbacks {
    /// The worker refused the choice, or was lost.
    pub fn note_failure(&mut self, session: Arc<Session>, error: &str, now: Instant) {
        self.failures += 1;
        self.failures_without_a_token += 1;
        if !self.failed_workers.contains(&session.worker_id) {
            self.failed_workers.push(session.worker_id.clone());
        }
        self.last_cause = Some(format!("{} could not go on ({error})", session.worker_id));
        self.avoid(session, Some(now + REFUSAL_PAUSE));
    }

    pub fn note_leaving(&mut self, session: Arc<Session>, error: &str) {
        self.last_cause = Some(format!("{} could not go on ({error})", session.worker_id));
        self.avoid(session, None);
    }

    pub fn note_full(&mut self, session: Arc<Session>, now: Instant) {
        self.last_cause = Some(format!("{} has too many requests", session.worker_id));
        self.avoid(session, Some(now + REFUSAL_PAUSE));
    }

    pub fn note_token(&mut self) {
        self.failures_without_a_token = 0;
    }

    fn avoid(&mut self, session: Arc<Session>, may_retry_at: Option<Instant>) {
        self.avoided.push(Avoided {
            session,
            may_retry_at,
        });
    }

    pub fn avoided(&self) -> Vec<Arc<Session>> {
        let sessions = self.avoided.iter().map(|avoided| avoided.session.clone());
        sessions.collect()
    }

    /// Stops avoiding the workers whose pause is over. Returns whether there were any.
    pub fn forgive(&mut self, now: Instant) -> bool {
        let before = self.avoided.len();
        self.avoided
            .retain(|avoided| avoided.may_retry_at.is_none_or(|time| now < time));
        self.avoided.len() < before
    }

    pub fn last_cause(&self) -> Option<&str> {
        self.last_cause.as_deref()
    }

    /// Why the choice is not to be tried again, if it has failed too often.
    pub fn reason_to_give_up(&self) -> Option<String> {
        if self.failures < MAX_FAILURES
            && self.failures_without_a_token < MAX_FAILURES_WITHOUT_A_TOKEN
        {
            return None;
        }
        let cause = self.last_cause()?;
        Some(match self.failed_workers.len() {
            1 => format!(
                "{cause}, and it has been tried there {} times",
                self.failures
            ),
            workers => format!("{cause}, and it has been tried on {workers} workers"),
        })
    }
}
