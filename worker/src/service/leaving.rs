//! A worker's last moments, and its part in a peer's.

use std::time::Duration;

use baton_protocol::{BlockHash, wire};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;
use tonic::Status;

use super::Service;

/// How long routers have to ask for its prefixes.
const OFFER_PATIENCE: Duration = Duration::from_secs(1);
/// Also lets the last outputs reach the socket.
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Succession {
    open_offers: TaskTracker,
    has_offered: watch::Sender<bool>,
    adopting: Mutex<()>,
    interruptions: watch::Sender<()>,
}

impl Succession {
    /// Stops the adoptions that have been asked for, and keeps new ones waiting while the guard lives.
    pub async fn interrupt(&self) -> MutexGuard<'_, ()> {
        self.interruptions.send_replace(());
        self.adopting.lock().await
    }
}

impl Service {
    /// Refuses new requests, and returns when the others have finished and peers have taken its prefixes. At `limit`
    /// it gives the remaining requests back to their routers.
    pub async fn drain(&self, limit: Duration) {
        let super::Parts {
            publisher,
            outputs,
            succession,
            ..
        } = &*self.0;
        publisher.report([], |load| load.draining = true);
        let started = Instant::now();
        let awaits_a_router = || {
            publisher.has_subscribers()
                && !*succession.has_offered.borrow()
                && started.elapsed() < OFFER_PATIENCE
        };
        let finished = async {
            while !outputs.is_empty() || !succession.open_offers.is_empty() || awaits_a_router() {
                sleep(POLL).await;
            }
        };
        if timeout(limit, finished).await.is_err() {
            tracing::warn!("handing over the requests that are still under way");
            outputs.deliver(outputs.tickets().into_iter().map(wire::Output::leaving));
        }
        sleep(POLL).await;
    }

    pub(super) fn open_offer(
        &self,
    ) -> Result<BoxStream<'static, Result<wire::Prefixes, Status>>, Status> {
        if !self.0.publisher.is_draining() {
            return Err(Status::failed_precondition("the worker is not leaving"));
        }
        let open = self.0.succession.open_offers.token();
        self.0.succession.has_offered.send_replace(true);
        let packed = self
            .0
            .store
            .take_offer()
            .into_iter()
            .map(|hashes| hashes.iter().flat_map(|hash| hash.0).collect());
        let until_hung_up = stream::once(async move {
            let _open = open;
            std::future::pending().await
        });
        Ok(stream::iter([Ok(wire::Prefixes {
            prefixes: packed.collect(),
        })])
        .chain(until_hung_up)
        .boxed())
    }

    pub(super) async fn take_in(&self, adoption: wire::Adoption) {
        let Some(source) = adoption.source.filter(|_| !self.0.publisher.is_draining()) else {
            return;
        };
        let mut interrupted = self.0.succession.interruptions.subscribe();
        let _turn = self.0.succession.adopting.lock().await;
        let prefixes = adoption
            .prefixes
            .iter()
            .map(|packed| BlockHash::unpack(packed).collect())
            .collect();
        tokio::select! {
            biased;
            _ = interrupted.changed() => {}
            () = self.0.store.adopt(&source, prefixes) => {}
        }
        self.0.commands.wake();
        self.0.publisher.publish_now();
    }
}
