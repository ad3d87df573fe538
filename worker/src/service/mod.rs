//! The gRPC service that routers call.

mod interner;
mod migration;
mod session;
mod work;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_protocol::wire::worker_server::{Worker, WorkerServer};
use baton_protocol::{Blocks, FleetToken, MAX_MESSAGE_BYTES, wire};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Code, Request, Response, Status, Streaming};

use self::migration::PrefixMigration;
use self::session::Sessions;
use self::work::SharedSettings;
use crate::command::{Command, Commands};
use crate::engine::{FollowerBlocks, RunningRank};
use crate::front_end::{FrontEnd, RenderError};
use crate::lora::Library;
use crate::outputs::{Outbox, Outputs};
use crate::publisher::Publisher;
use crate::reporter::Reporter;
use crate::schema::SchemaCompiler;
use crate::store::Store;
use crate::store::tiers::levels_of;

/// A router that stops answering pings for this long loses its requests.
const ROUTER_SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long routers have to ask a draining worker for its prefixes.
const OFFER_REQUEST_LIMIT: Duration = Duration::from_secs(1);
/// How often a draining worker looks whether it is done. It also lets the last outputs be sent.
const DRAIN_POLL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Service {
    hello: Arc<wire::Hello>,
    text_files: Arc<wire::TextFiles>,
    front_end: Option<Arc<dyn FrontEnd>>,
    publisher: Publisher,
    reporter: Reporter,
    store: Store,
    followers: FollowerBlocks,
    outputs: Outputs,
    commands: Commands,
    sessions: Arc<Sessions>,
    migration: Arc<PrefixMigration>,
}

impl Service {
    /// Starts the publisher, for an engine that is ready.
    pub fn new(
        hello: wire::Hello,
        text_files: Arc<wire::TextFiles>,
        rank: RunningRank,
        loras: Option<Arc<Library>>,
        reporter: Reporter,
        outputs: Outputs,
        commands: Commands,
    ) -> Self {
        let RunningRank {
            description: engine,
            store,
            followers,
        } = rank;
        let publisher = Publisher::start(
            reporter.clone(),
            store.tiers().clone(),
            engine.block_size,
            followers.len(),
            commands.stall_detector.clone(),
        );
        let to_wake = commands.clone();
        let front_end = engine.front_end.clone();
        let sessions = Sessions {
            role: hello.role(),
            loras,
            shared_settings: SharedSettings::default(),
            schemas: SchemaCompiler::new(engine.vocab_size, move || to_wake.wake()),
            engine,
            text_files: text_files.clone(),
            reporter: reporter.clone(),
            store: store.clone(),
            outputs: outputs.clone(),
            commands: commands.clone(),
        };
        Self {
            hello: Arc::new(hello),
            text_files,
            front_end,
            migration: Arc::new(PrefixMigration::new(
                store.clone(),
                followers.clone(),
                publisher.clone(),
            )),
            sessions: Arc::new(sessions),
            publisher,
            reporter,
            store,
            followers,
            outputs,
            commands,
        }
    }

    pub async fn serve(self, listener: TcpListener, token: FleetToken) -> Result<()> {
        let server = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let authenticated = InterceptedService::new(server, move |request| token.check(request));
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        Server::builder()
            .http2_keepalive_interval(Some(ROUTER_SILENCE_LIMIT))
            .http2_keepalive_timeout(Some(ROUTER_SILENCE_LIMIT))
            .serve_with_incoming(authenticated, connections)
            .await?;
        Ok(())
    }

    /// Refuses new requests, and returns when the others have finished and peers have taken its
    /// prefixes. At `limit` it gives the remaining requests back to their routers.
    pub async fn drain(&self, limit: Duration) {
        self.reporter.begin_draining();
        let started = Instant::now();
        let drained = async {
            while !self.is_drained(started.elapsed()) {
                sleep(DRAIN_POLL).await;
            }
        };
        if timeout(limit, drained).await.is_err() {
            tracing::warn!("handing over the requests that are still under way");
            let tickets = self.outputs.tickets().into_iter();
            self.outputs
                .deliver(tickets.map(|ticket| wire::Output::leaving(ticket.0)));
        }
        sleep(DRAIN_POLL).await;
    }

    fn is_drained(&self, draining_for: Duration) -> bool {
        let router_may_ask_for_prefixes = self.publisher.has_subscribers()
            && !self.migration.has_offered()
            && draining_for < OFFER_REQUEST_LIMIT;
        self.outputs.is_empty() && !self.migration.has_open_offers() && !router_may_ask_for_prefixes
    }

    async fn clear_tiers(&self, request: wire::ClearRequest) -> Result<()> {
        let levels = levels_of(request);
        let _no_adoptions = self.migration.pause_adoptions().await;
        let clearing = self.store.tiers().begin_clear();
        let (done, engine_is_done) = oneshot::channel();
        let device = request.device;
        self.commands.send(Command::Clear { device, done }).await;
        let Ok(device_outcome) = engine_is_done.await else {
            anyhow::bail!("the engine has stopped");
        };
        // The lower tiers are cleared even if the device could not be.
        let (here, on_followers) =
            tokio::join!(clearing.clear(&levels), self.followers.clear(request));
        device_outcome.and(here).and(on_followers)
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Worker for Service {
    type WatchStream = BoxStream<'static, Result<wire::StateUpdate, Status>>;
    type GenerateStream = BoxStream<'static, Result<wire::OutputBatch, Status>>;
    type OfferStream = BoxStream<'static, Result<wire::Prefixes, Status>>;

    async fn watch(&self, _: Request<wire::WatchRequest>) -> Reply<Self::WatchStream> {
        let updates = self
            .publisher
            .subscribe(wire::Hello::clone(&self.hello))
            .await;
        Ok(Response::new(updates.map(Ok).boxed()))
    }

    async fn get_text_files(&self, _: Request<wire::TextFilesRequest>) -> Reply<wire::TextFiles> {
        Ok(Response::new(wire::TextFiles::clone(&self.text_files)))
    }

    async fn render(&self, request: Request<wire::RenderRequest>) -> Reply<wire::Rendered> {
        let Some(front_end) = &self.front_end else {
            return Err(Status::unimplemented("its engine has no front end"));
        };
        let error = match front_end.render(request.get_ref()).await {
            Ok(rendered) => return Ok(Response::new(rendered)),
            Err(error) => error,
        };
        let code = match error {
            RenderError::Invalid(_) => Code::InvalidArgument,
            RenderError::TooLong(_) => Code::OutOfRange,
            RenderError::Overloaded => Code::ResourceExhausted,
            RenderError::Failed(_) => Code::Unavailable,
        };
        Err(Status::new(code, error.to_string()))
    }

    async fn generate(
        &self,
        request: Request<Streaming<wire::Command>>,
    ) -> Reply<Self::GenerateStream> {
        let outbox = Arc::<Outbox>::default();
        let session = tokio::spawn(
            self.sessions
                .clone()
                .run(request.into_inner(), outbox.clone()),
        );
        let batches = stream::unfold(outbox, async |outbox| {
            let batch = outbox.next_batch().await;
            Some((Ok(batch), outbox))
        });
        Ok(Response::new(batches.take_until(session).boxed()))
    }

    async fn clear(&self, request: Request<wire::ClearRequest>) -> Reply<wire::Cleared> {
        let request = request.into_inner();
        if let Err(error) = self.clear_tiers(request).await {
            return Err(Status::unavailable(format!("{error:#}")));
        }
        let wire::ClearRequest {
            device,
            host,
            disk,
            pool,
        } = request;
        tracing::info!(device, host, disk, pool, "cleared");
        let sequence = self.publisher.publish_now().await;
        Ok(Response::new(wire::Cleared { sequence }))
    }

    async fn offer(&self, request: Request<wire::OfferRequest>) -> Reply<Self::OfferStream> {
        let sample = Blocks(request.into_inner().sample_blocks as usize);
        if sample > Blocks(0) {
            let prefixes = self.migration.hottest(sample);
            return Ok(Response::new(stream::iter([Ok(prefixes)]).boxed()));
        }
        if !self.reporter.is_draining() {
            return Err(Status::failed_precondition("the worker is not leaving"));
        }
        Ok(Response::new(self.migration.offer()))
    }

    async fn adopt(&self, request: Request<wire::Adoption>) -> Reply<wire::Adopted> {
        let adoption = request.into_inner();
        if let Some(source) = &adoption.source
            && !self.reporter.is_draining()
        {
            self.migration.adopt(source, &adoption.prefixes).await;
            // The adoption may have held blocks that a waiting request needs.
            self.commands.wake();
            self.publisher.publish_now().await;
        }
        Ok(Response::new(wire::Adopted {}))
    }
}
