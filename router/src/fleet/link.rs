//! The connection to one worker. It is made again whenever it breaks or is in doubt.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_protocol::MAX_MESSAGE_BYTES;
use baton_protocol::wire::worker_client::WorkerClient;
use baton_protocol::wire::{TextFiles, TextFilesRequest};
use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use super::front_end::FrontEnd;
use super::member::Member;
use super::registry::LinkStatus;
use super::session::{Client, Session};
use super::shared::Fleet;
use super::subscription::{SILENCE_LIMIT, Subscription};
use super::worker::ConnectedWorker;
use crate::discovery::Endpoint;

const TEXT_FILES_LIMIT: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn maintain(fleet: Arc<Fleet>, endpoint: Endpoint) {
    let mut pause = SHORTEST_PAUSE;
    let mut logged_problem = None;
    loop {
        let started = Instant::now();
        let Err(error) = follow(&fleet, &endpoint).await;
        let problem = describe(&error);
        if logged_problem.as_ref() != Some(&problem) {
            tracing::info!(worker = endpoint.id, problem, "worker is not available");
            logged_problem = Some(problem.clone());
        }
        fleet.set_link_status(&endpoint, LinkStatus::Failed(problem));
        pause = if started.elapsed() > LONGEST_PAUSE {
            SHORTEST_PAUSE
        } else {
            LONGEST_PAUSE.min(pause * 2)
        };
        tokio::time::sleep(pause).await;
    }
}

/// The outermost and the innermost cause. gRPC's layers in between repeat each other.
fn describe(error: &anyhow::Error) -> String {
    let root = error.root_cause();
    let detail = match root.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().to_owned(),
        None => root.to_string(),
    };
    if error.chain().count() > 1 {
        format!("{error}: {detail}")
    } else {
        detail
    }
}

/// Has the worker in the fleet until the connection fails.
async fn follow(fleet: &Arc<Fleet>, endpoint: &Endpoint) -> Result<Infallible> {
    let client = connect(fleet, endpoint).await?;
    let subscription = Subscription::open(client.clone()).await?;
    let hello = subscription.hello.clone();
    let model = hello.model.as_ref().context("it named no model")?;
    let text = fleet
        .text_models
        .get(&model.text_digest, fetch_text_files(client.clone()))
        .await
        .context("cannot use its tokenizer")?;
    let revision = fleet.registry.lock().revisions.find_or_add(model, text);
    let front_end = FrontEnd::choose(&hello, &revision, client.clone()).await?;
    let (session, outputs) = timeout(
        SILENCE_LIMIT,
        Session::open(client.clone(), endpoint, &hello),
    )
    .await??;
    let other_ranks = hello.other_ranks.iter();
    let _other_ranks: Vec<RankLink> = other_ranks
        .filter(|_| endpoint.is_from_discovery())
        .filter_map(|rank| Some(RankLink::open(fleet.clone(), endpoint.of_rank(rank)?)))
        .collect();
    let worker = ConnectedWorker::new(
        endpoint.clone(),
        hello,
        revision,
        front_end,
        session.clone(),
    );
    let member = Member::join(fleet.clone(), worker)?;
    tokio::select! {
        ended = member.mirror(client, subscription) => ended,
        ended = session.relay(outputs) => ended,
    }
}

/// The link to another data-parallel rank of a worker. It lasts as long as that to rank 0.
struct RankLink {
    fleet: Arc<Fleet>,
    endpoint: Endpoint,
    _task: AbortOnDropHandle<()>,
}

impl RankLink {
    fn open(fleet: Arc<Fleet>, endpoint: Endpoint) -> Self {
        let status = LinkStatus::Untried;
        fleet
            .registry
            .lock()
            .endpoints
            .insert(endpoint.clone(), status);
        // With the box, the type of `maintain` need not contain itself.
        let link: BoxFuture<()> = Box::pin(maintain(fleet.clone(), endpoint.clone()));
        Self {
            _task: AbortOnDropHandle::new(tokio::spawn(link)),
            fleet,
            endpoint,
        }
    }
}

impl Drop for RankLink {
    fn drop(&mut self) {
        self.fleet.registry.lock().endpoints.remove(&self.endpoint);
    }
}

async fn connect(fleet: &Fleet, endpoint: &Endpoint) -> Result<Client> {
    let channel = Channel::from_shared(format!("http://{}", endpoint.address))?
        .connect_timeout(SILENCE_LIMIT)
        .connect()
        .await
        .context("cannot connect")?;
    let client = WorkerClient::with_interceptor(channel, fleet.token.clone());
    Ok(client.max_decoding_message_size(MAX_MESSAGE_BYTES))
}

async fn fetch_text_files(mut client: Client) -> Result<TextFiles> {
    let files = timeout(TEXT_FILES_LIMIT, client.get_text_files(TextFilesRequest {})).await??;
    Ok(files.into_inner())
}
