//! Tells a stalled engine from a busy one. An engine reports progress within a step too, so a long
//! prefill is no stall.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The next heartbeat carries the news, so routers know within five seconds.
const STALL_AFTER: Duration = Duration::from_secs(3);
/// An engine that stays stalled for this many seconds is not expected to recover.
pub const HUNG_AFTER_SECONDS: u32 = 30;

#[derive(Clone, Default)]
pub struct StallDetector {
    /// When the engine last made progress or was given work. `None` while it has no work.
    last_progress: Arc<Mutex<Option<Instant>>>,
}

impl StallDetector {
    /// The engine has made progress, and has more to do.
    pub fn record_progress(&self) {
        *self.last_progress.lock() = Some(Instant::now());
    }

    /// Calls `give`, which gives the engine a command. If that `is_work`, progress is now expected.
    pub fn give_command(&self, is_work: bool, give: impl FnOnce()) {
        let mut last_progress = self.last_progress.lock();
        give();
        if is_work && last_progress.is_none() {
            *last_progress = Some(Instant::now());
        }
    }

    /// The engine is idle, unless `has_work` says otherwise. No command can be given in between.
    pub fn mark_idle_unless(&self, has_work: impl FnOnce() -> bool) {
        let mut last_progress = self.last_progress.lock();
        *last_progress = has_work().then(Instant::now);
    }

    pub fn is_stalled(&self) -> bool {
        let last_progress = *self.last_progress.lock();
        last_progress.is_some_and(|last_progress| last_progress.elapsed() > STALL_AFTER)
    }

    /// Returns once the engine has been stalled for [`HUNG_AFTER_SECONDS`] without a break.
    pub async fn until_hung(&self) {
        until_stalled_without_a_break(|| self.is_stalled()).await;
    }
}

/// It counts checks, not time, so that a pause of the whole process is not held against the engine.
async fn until_stalled_without_a_break(mut is_stalled: impl FnMut() -> bool) {
    let mut stalled_checks = 0;
    while stalled_checks < HUNG_AFTER_SECONDS {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if is_stalled() {
            stalled_checks += 1;
        } else {
            stalled_checks = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stalls_with_progress_between_them_do_not_add_up() {
        let mut checks = 0;
        let last_progress = 10 * HUNG_AFTER_SECONDS;
        until_stalled_without_a_break(|| {
            checks += 1;
            checks > last_progress || checks % HUNG_AFTER_SECONDS != 0
        })
        .await;
        assert_eq!(checks, last_progress + HUNG_AFTER_SECONDS);
    }
}
