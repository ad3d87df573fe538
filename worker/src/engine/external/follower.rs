//! A follower whose ranks hold a part of each block. It has no scheduler and decides nothing: it
//! copies what its leader tells it to.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use baton_protocol::wire::{Load, Rates};
use baton_protocol::{Identity, Ticket};
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::cache::{self, BlockCall, EngineCache, LoadOrder, MappedPart, NodeBlocks, ProbeStore};
use super::connector::Connector;
use crate::group::{Follower, Hold, IncomingCall, Topic};
use crate::lease::Lease;
use crate::reporter::{FollowerReport, Reporter};
use crate::store::Store;

/// Changes to its tiers gather for this long.
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(4);
const MAX_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a follower needs to open its store.
pub struct Opening {
    pub cache: Arc<EngineCache>,
    pub identity: Identity,
    /// Answer it when the store is open.
    pub call: IncomingCall,
}

/// Maps its ranks' tensors, and takes part in the leader's probe. `None` if the worker moves no
/// blocks.
pub async fn prepare(
    follower: &Follower,
    connector: &Connector,
    member: usize,
    nodes: usize,
) -> Result<Option<Opening>> {
    let mut mapped_cache = None;
    let mut probe_store = ProbeStore::default();
    let no_hold: Hold = Arc::new(());
    loop {
        let call = next_call(follower).await;
        let cache = mapped_cache.clone().context("its tensors are not mapped");
        match call.request()? {
            BlockCall::MapTensors(scheduler) => {
                let mut introduction = connector.introduction();
                introduction.scheduler = scheduler;
                call.answer(cache::map(&introduction, nodes).map(|mapped| {
                    mapped_cache = Some(Arc::new(mapped.cache));
                    MappedPart {
                        fingerprint: mapped.fingerprint,
                        family: mapped.family,
                    }
                }));
            }
            BlockCall::StoreForProbe(blocks) => {
                call.answer(probe_store.store(&cache?, &blocks, no_hold.clone()).await);
            }
            BlockCall::LoadForProbe(blocks) => {
                let filled = probe_store.load(&cache?, &blocks, no_hold.clone()).await;
                call.answer(filled.map(drop));
            }
            BlockCall::OpenStore(Some(identity)) => {
                return Ok(Some(Opening {
                    cache: cache?,
                    identity: identity.of_follower(member),
                    call,
                }));
            }
            BlockCall::OpenStore(None) => {
                call.answer(Ok(()));
                return Ok(None);
            }
            _ => bail!("its leader asked for blocks before the engine was ready"),
        }
    }
}

/// When the link ends, the worker exits with a better message than one from here.
async fn next_call(follower: &Follower) -> IncomingCall {
    match follower.next_call(Topic::Blocks).await {
        Some(call) => call,
        None => std::future::pending().await,
    }
}

pub struct PartKeeper {
    cache: Arc<EngineCache>,
    store: Store,
    reporter: Reporter,
    leases: Mutex<HashMap<Ticket, Lease>>,
}

impl PartKeeper {
    pub fn new(cache: Arc<EngineCache>, store: Store, reporter: Reporter) -> Arc<Self> {
        Arc::new(Self {
            cache,
            store,
            reporter,
            leases: Mutex::default(),
        })
    }

    pub async fn serve(self: Arc<Self>, follower: Arc<Follower>) -> Result<Infallible> {
        let calls = async {
            loop {
                self.begin(next_call(&follower).await)?;
            }
        };
        tokio::select! {
            failed = calls => failed,
            never = self.report(&follower) => match never {},
        }
    }

    fn blocks(&self) -> NodeBlocks<'_> {
        NodeBlocks {
            cache: &self.cache,
            store: &self.store,
        }
    }

    /// What later calls depend on is done before it returns.
    fn begin(self: &Arc<Self>, call: IncomingCall) -> Result<()> {
        let keeper = self.clone();
        let cancelled = call.cancelled.clone();
        match call.request()? {
            BlockCall::Loadable { hashes, on_device } => answer_later(call, async move {
                Ok(keeper.blocks().loadable(&hashes, on_device).await)
            }),
            BlockCall::Load {
                order,
                token_seconds,
            } => {
                self.note_token_seconds(token_seconds);
                answer_later(call, async move { keeper.load(order, cancelled).await });
            }
            BlockCall::Save { order, lease } => {
                let (hold, released) = new_hold();
                let leases = self.leases.lock();
                let lease = lease.and_then(|ticket| leases.get(&ticket));
                self.blocks().save(&order, hold, lease);
                answer_later(call, async move {
                    released.cancelled().await;
                    Ok(())
                });
            }
            BlockCall::OpenLease(ticket) => {
                let lease = self.store.leases().open(ticket);
                self.leases.lock().insert(ticket, lease);
                answer_later(call, async move {
                    cancelled.cancelled().await;
                    keeper.leases.lock().remove(&ticket);
                    Ok(())
                });
            }
            BlockCall::GiveUpCopies(age) => {
                let tiers = self.store.tiers();
                tiers.release_old_device_blocks(age, Instant::now());
                call.answer(Ok(()));
            }
            BlockCall::Clear(request) => {
                let clearing = self.store.tiers().begin_clear();
                answer_later(call, async move {
                    clearing
                        .clear(&crate::store::tiers::levels_of(request))
                        .await
                });
            }
            BlockCall::Adopt {
                source,
                prefixes,
                cached,
            } => answer_later(call, async move {
                let adopting = keeper.store.adopt(&source, &prefixes, cached);
                cancelled.run_until_cancelled(adopting).await;
                Ok(())
            }),
            _ => bail!("its leader has started again"),
        }
        Ok(())
    }

    /// The store compares a tier's speed with it.
    fn note_token_seconds(&self, token_seconds: f64) {
        let load = Load {
            rates: Some(Rates {
                token_seconds,
                ..Rates::default()
            }),
            ..Load::default()
        };
        self.reporter.set_engine_load(load, &[]);
    }

    /// Returns only when nothing writes to the blocks any more.
    async fn load(&self, order: LoadOrder, cancelled: CancellationToken) -> Result<usize> {
        let (hold, released) = new_hold();
        let loaded = self.blocks().load(order, hold, cancelled.cancelled()).await;
        released.cancelled().await;
        Ok(loaded?.filled.0)
    }

    async fn report(&self, follower: &Follower) -> Infallible {
        loop {
            let _ = timeout(MAX_REPORT_INTERVAL, self.reporter.news()).await;
            let report = self.reporter.collect();
            let tiers = self.store.tiers().statuses().into_iter();
            let problems = tiers.filter_map(|tier| Some((tier.level.name().into(), tier.problem?)));
            follower.report(FollowerReport {
                block_changes: report.block_changes,
                rejected_blocks: report.block_totals.rejected,
                tier_problems: problems.collect(),
            });
            sleep(MIN_REPORT_INTERVAL).await;
        }
    }
}

/// The token is cancelled when the last clone of the hold has dropped.
fn new_hold() -> (Hold, CancellationToken) {
    let released = CancellationToken::new();
    (Arc::new(released.clone().drop_guard()), released)
}

fn answer_later<T: Serialize>(
    call: IncomingCall,
    work: impl Future<Output = Result<T>> + Send + 'static,
) {
    tokio::spawn(async move { call.answer(work.await) });
}
