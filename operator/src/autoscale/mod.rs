//! Sizes the pools that have `autoscaling`. A size lives here and in the pool's Deployment, and
//! never in its spec.

mod figures;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_crds::WorkerPool;
use baton_protocol::topology::Topology;
use baton_routing::{Autoscaler, Resize, SCALING_INTERVAL};
use futures::channel::mpsc::UnboundedSender;
use futures::future::join_all;
use kube::core::DeserializeGuard;
use kube::runtime::events::EventType;
use kube::runtime::reflector::Store;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;

use crate::events;
use crate::observe::Observer;
use crate::problem::{Problem, Reason};

/// By the pool's uid.
#[derive(Default)]
pub struct Sizes(Mutex<HashMap<String, SizedPool>>);

struct SizedPool {
    autoscaler: Autoscaler,
    sizing: Sizing,
}

#[derive(Clone, PartialEq)]
pub struct Sizing {
    pub size: u32,
    /// Why the size is held.
    pub problem: Option<Problem>,
}

/// A Router's namespace and name.
type RouterName = (String, String);
/// From each of a Router's replicas.
type Looks = HashMap<RouterName, Vec<Topology>>;

impl Sizes {
    /// A pool that is new here keeps its `present` size, as after the operator's restart.
    pub fn of(&self, uid: String, present: u32) -> Sizing {
        let mut pools = self.0.lock();
        let sized = pools.entry(uid).or_insert_with(|| SizedPool {
            autoscaler: Autoscaler::default(),
            sizing: Sizing {
                size: present,
                problem: None,
            },
        });
        sized.sizing.clone()
    }

    /// Decides from time to time, and wakes the controller of pools to carry that out.
    pub async fn follow(
        &self,
        client: &Client,
        observer: &Observer,
        known_pools: Store<DeserializeGuard<WorkerPool>>,
        wake_pools: UnboundedSender<()>,
    ) {
        let mut earlier = Looks::new();
        let mut looked_at = Instant::now();
        loop {
            tokio::time::sleep(SCALING_INTERVAL).await;
            let known: Vec<Arc<_>> = known_pools.state();
            let readable = known.iter().filter_map(|pool| pool.0.as_ref().ok());
            let pools = Vec::from_iter(readable.filter(|pool| pool.spec.autoscaling.is_some()));
            let is_listed = |uid: &String| {
                pools
                    .iter()
                    .any(|pool| pool.metadata.uid.as_ref() == Some(uid))
            };
            self.0.lock().retain(|uid, _| is_listed(uid));

            let latest = look(observer, &pools).await;
            let elapsed = std::mem::replace(&mut looked_at, Instant::now()).elapsed();
            for pool in pools {
                let Some((before, resize)) = self.decide(pool, &earlier, &latest, elapsed) else {
                    continue;
                };
                let _ = wake_pools.unbounded_send(());
                if let Some(Resize { size, reason }) = resize {
                    let direction = if size > before {
                        "ScaledUp"
                    } else {
                        "ScaledDown"
                    };
                    let note = format!("from {before} to {size} workers: {reason}");
                    events::record(client, pool, EventType::Normal, direction, note).await;
                }
            }
            earlier = latest;
        }
    }

    /// If anything has changed, returns the size before, with the change to it.
    fn decide(
        &self,
        pool: &WorkerPool,
        earlier: &Looks,
        latest: &Looks,
        elapsed: Duration,
    ) -> Option<(u32, Option<Resize>)> {
        let router = router_of(pool);
        let [earlier, latest] =
            [earlier, latest].map(|looks| looks.get(&router).map_or(&[][..], Vec::as_slice));
        let figures = figures::between(earlier, latest, &pool.name_any());

        let mut pools = self.0.lock();
        let SizedPool { autoscaler, sizing } = pools.get_mut(&pool.uid()?)?;
        let before = sizing.clone();
        let resize = autoscaler.decide(
            pool.spec.autoscaling?,
            sizing.size,
            figures.as_ref().ok(),
            elapsed,
        );
        if let Some(resize) = &resize {
            sizing.size = resize.size;
        }
        // One look is how every start and every gap ends, and is no problem in itself.
        let is_first_look = earlier.is_empty() && !latest.is_empty();
        if !is_first_look {
            let held = |cause| {
                Problem::new(
                    Reason::NoFigures,
                    format!("its size is held, since {cause}"),
                )
            };
            sizing.problem = figures.err().map(held);
        }
        (*sizing != before).then_some((before.size, resize))
    }
}

fn router_of(pool: &WorkerPool) -> RouterName {
    (
        pool.namespace().unwrap_or_default(),
        pool.spec.router.clone(),
    )
}

/// It leaves out a Router unless all of its ready replicas answer, since any may have the demand.
async fn look(observer: &Observer, pools: &[&WorkerPool]) -> Looks {
    let mut routers = Vec::from_iter(pools.iter().map(|pool| router_of(pool)));
    routers.sort();
    routers.dedup();
    let asking = routers.into_iter().map(|router| async move {
        let asked = observer
            .topology_from_each_replica(&router.0, &router.1)
            .await;
        let log = |error: &_| tracing::debug!(router = router.1, %error, "cannot ask a router");
        let replicas = asked.inspect_err(log).ok()?;
        Some((router, replicas))
    });
    join_all(asking).await.into_iter().flatten().collect()
}
