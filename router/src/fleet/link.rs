//! The connection to one worker: subscribes to its state, and starts again whenever that is in doubt.

use std::convert::Infallible;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::worker_client::WorkerClient;
use baton_protocol::wire::{Changes, Hello, StateUpdate, TextFilesRequest, WatchRequest};
use baton_protocol::{HEARTBEAT, Identity, MAX_MESSAGE_BYTES};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;
use tonic::transport::Channel;

use super::cursor::{Cursor, Verdict};
use super::session::{Client, Ending, Session};
use super::{Fleet, Revision, Worker};
use crate::discovery::Endpoint;
use crate::index::Slot;
use crate::placement::Ledger;

/// A worker that misses three heartbeats is frozen or cut off.
const SILENCE_LIMIT: Duration = Duration::from_millis(HEARTBEAT.as_millis() as u64 * 7 / 2);
const TEXT_FILES_LIMIT: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LAST_RETRY: Duration = Duration::from_secs(1);

pub(super) async fn maintain(fleet: Arc<Fleet>, endpoint: Endpoint) {
    let (mut pause, mut last_problem) = (FIRST_RETRY, String::new());
    loop {
        let started = Instant::now();
        let Err(error) = follow(&fleet, &endpoint).await;
        let problem = describe(&error);
        if problem != last_problem {
            tracing::info!(worker = endpoint.id, problem, "worker is not available");
        }
        fleet.note_outcome(&mut fleet.state.lock(), &endpoint, problem.clone());
        pause = if started.elapsed() > LAST_RETRY {
            FIRST_RETRY
        } else {
            LAST_RETRY.min(pause * 2)
        };
        last_problem = problem;
        tokio::time::sleep(pause).await;
    }
}

/// The outermost and the innermost cause. gRPC's layers in between repeat each other.
fn describe(error: &anyhow::Error) -> String {
    let root = error.root_cause();
    let detail = root
        .downcast_ref::<tonic::Status>()
        .map_or_else(|| root.to_string(), |status| status.message().to_owned());
    if error.chain().count() > 1 {
        format!("{error}: {detail}")
    } else {
        detail
    }
}

async fn follow(fleet: &Arc<Fleet>, endpoint: &Endpoint) -> Result<Infallible> {
    let channel = Channel::from_shared(format!("http://{}", endpoint.address))?
        .connect_timeout(SILENCE_LIMIT);
    let channel = channel.connect().await.context("cannot connect")?;
    let client = WorkerClient::with_interceptor(channel, fleet.token.clone())
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let subscription = Subscription::open(client.clone()).await?;
    let model = subscription
        .hello
        .model
        .clone()
        .context("it named no model")?;
    let fetch = async {
        let files = timeout(
            TEXT_FILES_LIMIT,
            client.clone().get_text_files(TextFilesRequest {}),
        )
        .await??;
        Ok(files.into_inner())
    };
    let text = fleet
        .text_models
        .get(&model.text_digest, fetch)
        .await
        .context("cannot use its tokenizer")?;
    let (session, outputs) =
        timeout(SILENCE_LIMIT, Session::open(client.clone(), &endpoint.id)).await??;
    let revision = Revision {
        number: 0,
        model: model.name,
        weights_digest: model.weights_digest,
        text,
        vocab_size: model.vocab_size,
    };
    let member = Member::join(
        fleet,
        endpoint,
        &subscription.hello,
        revision,
        session.clone(),
    )?;
    tokio::select! {
        ended = member.mirror(client, subscription) => ended,
        ended = session.relay(outputs) => ended,
    }
}

struct Subscription {
    hello: Hello,
    cursor: Cursor,
    updates: Streaming<StateUpdate>,
}

impl Subscription {
    async fn open(mut client: Client) -> Result<Self> {
        let response = timeout(SILENCE_LIMIT, client.watch(WatchRequest {}))
            .await
            .context("it does not answer")?;
        let mut updates = response.context("cannot subscribe")?.into_inner();
        match next(&mut updates).await? {
            StateUpdate {
                sequence,
                update: Some(Update::Hello(hello)),
            } => Ok(Self {
                hello,
                cursor: Cursor(sequence),
                updates,
            }),
            _ => bail!("its stream did not open with a hello"),
        }
    }
}

async fn next(updates: &mut Streaming<StateUpdate>) -> Result<StateUpdate> {
    let update = timeout(SILENCE_LIMIT, updates.message())
        .await
        .context("it went silent")?;
    update
        .context("the connection broke")?
        .context("it closed its stream")
}

/// A worker's place in the fleet. Dropping it removes the worker and its blocks, and fails its requests over.
struct Member {
    fleet: Arc<Fleet>,
    slot: Slot,
}

impl Member {
    fn join(
        fleet: &Arc<Fleet>,
        endpoint: &Endpoint,
        hello: &Hello,
        revision: Revision,
        session: Arc<Session>,
    ) -> Result<Self> {
        let mut hello = hello.clone();
        let topology = hello.topology.get_or_insert_default();
        // A pod cannot read its node's zone, but the EndpointSlice has it.
        for (own, discovered) in [
            (&mut topology.node, &endpoint.node),
            (&mut topology.zone, &endpoint.zone),
        ] {
            if own.is_empty() {
                own.clone_from(discovered);
            }
        }
        let numbers = BuildHasherDefault::<DefaultHasher>::default();
        let (node, zone) = (
            numbers.hash_one(&topology.node),
            numbers.hash_one(&topology.zone),
        );
        let reachable = topology
            .devices
            .iter()
            .flat_map(|gpu| gpu.peer_uuids.iter().chain([&gpu.uuid]));
        let gpu_island = reachable.min().map_or(0, |first| numbers.hash_one(first));
        let identity = numbers.hash_one(Identity::new(
            &revision.weights_digest,
            &hello.cache_identity.clone().unwrap_or_default(),
        ));

        let mut state = fleet.state.lock();
        let revision = state.revisions.intern(revision);
        let free = state
            .workers
            .iter()
            .position(Option::is_none)
            .unwrap_or(state.workers.len());
        ensure!(
            free < usize::from(Slot::MAX),
            "the router has too many workers"
        );
        if free == state.workers.len() {
            state.workers.push(None);
            state.briefs.push(Default::default());
        }
        state.workers[free] = Some(Worker {
            revision,
            role: hello.role(),
            max_tokens: hello.model.as_ref().map_or(0, |model| model.max_tokens),
            identity,
            gpu_island,
            node,
            zone,
            mirrored: None,
            ledger: Ledger::default(),
            heat: Default::default(),
            session,
            load: Default::default(),
            endpoint: endpoint.clone(),
            hello,
        });
        Ok(Self {
            fleet: fleet.clone(),
            slot: free as Slot,
        })
    }

    /// Keeps the index equal to the worker's inventory. Requests go on while a snapshot is fetched again.
    async fn mirror(&self, client: Client, mut subscription: Subscription) -> Result<Infallible> {
        let mut bequest = None;
        loop {
            let StateUpdate { sequence, update } = next(&mut subscription.updates).await?;
            let is_leaving = matches!(&update, Some(Update::Changes(Changes { load: Some(load), .. })) if load.draining);
            let is_sound = match update {
                Some(Update::Snapshot(part)) if sequence == subscription.cursor.0 => {
                    self.fleet
                        .apply_blocks(&mut self.fleet.state.lock(), self.slot, &part);
                    true
                }
                Some(Update::Changes(changes))
                    if changes.load.as_ref().is_some_and(|load| load.stalled) =>
                {
                    bail!("its engine has stopped stepping")
                }
                Some(Update::Changes(changes)) => match subscription.cursor.advance(sequence) {
                    Verdict::Next => self.fleet.apply_changes(self.slot, sequence, changes),
                    Verdict::Repeat => true,
                    Verdict::Gap => false,
                },
                _ => true,
            };
            if is_leaving && bequest.is_none() {
                bequest = Some(AbortOnDropHandle::new(tokio::spawn(
                    self.fleet.clone().bequeath(self.slot, client.clone()),
                )));
            }
            if !is_sound {
                tracing::debug!(
                    slot = self.slot,
                    sequence,
                    "missed a change; taking a new snapshot"
                );
                tokio::time::sleep(FIRST_RETRY).await;
                let fresh = Subscription::open(client.clone()).await?;
                ensure!(fresh.hello == subscription.hello, "it has restarted");
                self.fleet.state.lock().index.forget(self.slot);
                subscription = fresh;
            }
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut state = self.fleet.state.lock();
        state.index.forget(self.slot);
        let worker = state.workers[usize::from(self.slot)].take();
        state.briefs[usize::from(self.slot)] = Default::default();
        drop(state);
        if let Some(worker) = worker {
            let ending = if worker.load.draining {
                Ending::Drained
            } else {
                Ending::Crashed
            };
            worker.session.end(ending);
        }
    }
}
