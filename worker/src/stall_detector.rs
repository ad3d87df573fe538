//! Tells a stalled engine from a busy one. An engine beats within a step too, so a long prefill is no stall.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// With a heartbeat to carry the news, routers know within five seconds.
const STALL_AFTER: Duration = Duration::from_secs(3);

/// Since when the engine has owed a beat.
#[derive(Clone, Default)]
pub struct StallDetector(Arc<Mutex<Option<Instant>>>);

impl StallDetector {
    /// The engine has got on, and has more to do.
    pub fn beat(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    /// Gives the engine a command, and for one that `is_work`, expects it to get on.
    pub fn expect_if(&self, is_work: bool, give: impl FnOnce()) {
        let mut since = self.0.lock();
        give();
        *since = since.or(is_work.then(Instant::now));
    }

    /// The engine has nothing to do, unless `has_work` says otherwise. No command can be given in between.
    pub fn rest_unless(&self, has_work: impl FnOnce() -> bool) {
        let mut since = self.0.lock();
        *since = has_work().then(Instant::now);
    }

    pub fn is_stalled(&self) -> bool {
        self.0
            .lock()
            .is_some_and(|since| since.elapsed() > STALL_AFTER)
    }
}
