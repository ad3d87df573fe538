//! Gives an idle connection more time than one whose headers have begun. hyper has one limit for
//! both, so its timer is replaced.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};

/// Above the 600 s of cloud load balancers. One that found its connection closed would answer 502.
pub const IDLE_LIMIT: Duration = Duration::from_secs(650);
/// From the first byte of a request to the end of its headers.
pub const HEADER_LIMIT: Duration = Duration::from_secs(75);

/// One connection's. hyper starts a sleep whenever it begins to wait for a request.
#[derive(Clone, Default)]
pub struct RequestTimer {
    has_read: Arc<AtomicBool>,
}

struct RequestWait {
    sleep: Pin<Box<tokio::time::Sleep>>,
    /// `None` once the request has begun.
    timer: Option<RequestTimer>,
}

impl RequestTimer {
    pub fn note_read(&self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.has_read.store(true, Relaxed);
        }
    }
}

impl Timer for RequestTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(self.now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.has_read.store(false, Relaxed);
        Box::pin(RequestWait {
            sleep: Box::pin(tokio::time::sleep_until(deadline.into())),
            timer: Some(self.clone()),
        })
    }

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into()
    }
}

impl Sleep for RequestWait {}

impl Future for RequestWait {
    type Output = ();

    /// hyper polls it after each read that leaves the headers unfinished.
    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        let has_begun = self.timer.take_if(|timer| timer.has_read.load(Relaxed));
        if has_begun.is_some() {
            let deadline = tokio::time::Instant::now() + HEADER_LIMIT;
            self.sleep.as_mut().reset(deadline);
        }
        self.sleep.as_mut().poll(context)
    }
}
