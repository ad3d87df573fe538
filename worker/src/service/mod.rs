//! The gRPC service: checks what routers send, and passes it to the engine.

mod leaving;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use baton_blocks::tiers::Level;
use baton_protocol::wire::worker_server::{Worker, WorkerServer};
use baton_protocol::wire::{self, command::Action, start::Work};
use baton_protocol::{BlockHash, FleetToken, MAX_MESSAGE_BYTES};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Response, Status, Streaming};

use self::leaving::Succession;
use crate::engine::{Command, Commands, Description};
use crate::outputs::{Destination, Outbox, Outputs};
use crate::publisher::Publisher;
use crate::scheduler::Request;
use crate::schema::SchemaCompiler;
use crate::store::Store;

/// A router that stops answering pings for this long loses its requests.
const ROUTER_SILENCE_LIMIT: Duration = Duration::from_secs(10);

pub struct Parts {
    pub hello: wire::Hello,
    pub description: Description,
    pub text_files: wire::TextFiles,
    pub guides: SchemaCompiler,
    pub publisher: Publisher,
    pub store: Store,
    pub outputs: Outputs,
    pub commands: Commands,
    pub succession: Succession,
}

#[derive(Clone)]
pub struct Service(Arc<Parts>);

impl Service {
    pub fn new(parts: Parts) -> Self {
        Self(Arc::new(parts))
    }

    pub async fn serve(self, listener: TcpListener, token: FleetToken) -> Result<()> {
        let server = WorkerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Server::builder()
            .http2_keepalive_interval(Some(ROUTER_SILENCE_LIMIT))
            .http2_keepalive_timeout(Some(ROUTER_SILENCE_LIMIT))
            .serve_with_incoming(
                InterceptedService::new(server, move |request| token.check(request)),
                TcpIncoming::from(listener).with_nodelay(Some(true)),
            )
            .await?)
    }

    async fn run_session(self, mut commands: Streaming<wire::Command>, outbox: Arc<Outbox>) {
        while let Ok(Some(wire::Command { ticket, action })) = commands.message().await {
            let command = match action {
                Some(Action::Start(start)) => match self.accept(ticket, start, &outbox) {
                    Ok(request) if self.needs_guide(&request) => {
                        tokio::spawn(self.clone().submit_guided(request));
                        continue;
                    }
                    Ok(request) => Command::Submit(Box::new(request)),
                    Err(error) => {
                        let is_leaving = self.0.publisher.is_draining();
                        outbox.push(if is_leaving {
                            wire::Output::leaving(ticket)
                        } else {
                            wire::Output::refusal(ticket, error)
                        });
                        outbox.flush();
                        continue;
                    }
                },
                Some(Action::Cancel(_)) => {
                    self.0.outputs.close(ticket);
                    Command::Cancel(ticket)
                }
                None => continue,
            };
            self.0.commands.send(command).await;
        }
        for ticket in self.0.outputs.close_all(&outbox) {
            self.0.commands.send(Command::Cancel(ticket)).await;
        }
    }

    fn needs_guide(&self, request: &Request) -> bool {
        !self.0.description.guides_by_itself
            && matches!(&request.work, Work::Decode(decode) if !decode.json_schema.is_empty())
    }

    /// Compiling a schema must not hold up the router's other requests.
    async fn submit_guided(self, mut request: Request) {
        let (ticket, parts) = (request.ticket, self.0.clone());
        let compiled = tokio::task::spawn_blocking(move || {
            if let Work::Decode(decode) = &request.work {
                request.guide = Some(Box::new(parts.guides.compile(
                    &parts.text_files.tokenizer_json,
                    decode,
                    &request.prompt,
                )?));
            }
            Ok(request)
        });
        match compiled
            .await
            .unwrap_or_else(|panic| Err(anyhow::Error::from(panic)))
        {
            Ok(request) => {
                self.0
                    .commands
                    .send(Command::Submit(Box::new(request)))
                    .await
            }
            Err(error) => self
                .0
                .outputs
                .deliver([wire::Output::invalid(ticket, format!("{error:#}"))]),
        }
        // A cancellation may have passed it meanwhile.
        if !self.0.outputs.is_open(ticket) {
            self.0.commands.send(Command::Cancel(ticket)).await;
        }
    }

    fn accept(
        &self,
        ticket: u64,
        start: wire::Start,
        outbox: &Arc<Outbox>,
    ) -> Result<Request, String> {
        let Parts {
            hello,
            description,
            publisher,
            store,
            outputs,
            ..
        } = &*self.0;
        if publisher.is_draining() {
            return Err("the worker is shutting down".into());
        }
        let work = start.work.ok_or("the request has no work")?;
        check(&start.prompt, &work, hello.role(), description)?;
        let stage = if matches!(work, Work::Prefill(_)) {
            "prefill"
        } else {
            "decode"
        };
        let span = tracing::info_span!("request", request_id = start.request_id, otel.name = stage);
        baton_protocol::trace::join(&span, &start.trace_parent);
        tracing::debug!(parent: &span, prompt_tokens = start.prompt.len(), "accepted");
        let root = BlockHash::root(
            &description.weights_digest,
            &start.scope.unwrap_or_default(),
        );
        let hashes = root.chain(&start.prompt, description.block_size);
        let evicted_prefix =
            (publisher.evictions().known_prefix(&hashes) * description.block_size) as u32;
        store.note_prompt(&hashes);
        outputs.open(
            ticket,
            Destination {
                outbox: outbox.clone(),
                span,
                evicted_prefix,
            },
        )?;
        Ok(Request {
            ticket,
            root,
            hashes,
            prompt: start.prompt,
            lease: matches!(work, Work::Prefill(_)).then(|| store.leases().open(ticket)),
            work,
            peer: start.peer,
            guide: None,
        })
    }
}

fn check(
    prompt: &[u32],
    work: &Work,
    role: wire::Role,
    description: &Description,
) -> Result<(), String> {
    let output_tokens = match (work, role) {
        (Work::Prefill(_), wire::Role::Prefill) => 0,
        (Work::Decode(decode), wire::Role::Decode | wire::Role::Both)
            if decode.max_tokens > 0 && decode.resumed_tokens as usize <= prompt.len() =>
        {
            decode.max_tokens as usize
        }
        _ => return Err(format!("a {role:?} worker cannot do this work")),
    };
    if prompt.is_empty() || prompt.len() + output_tokens > description.max_tokens {
        return Err(format!(
            "the request must have from 1 to {} tokens",
            description.max_tokens
        ));
    }
    match prompt
        .iter()
        .find(|token| **token as usize >= description.vocab_size)
    {
        Some(token) => Err(format!("token {token} is outside the vocabulary")),
        None => Ok(()),
    }
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Worker for Service {
    type WatchStream = BoxStream<'static, Result<wire::StateUpdate, Status>>;
    type GenerateStream = BoxStream<'static, Result<wire::OutputBatch, Status>>;
    type OfferStream = BoxStream<'static, Result<wire::Prefixes, Status>>;

    async fn offer(&self, _: tonic::Request<wire::OfferRequest>) -> Reply<Self::OfferStream> {
        self.open_offer().map(Response::new)
    }

    async fn adopt(&self, request: tonic::Request<wire::Adoption>) -> Reply<wire::Adopted> {
        self.take_in(request.into_inner()).await;
        Ok(Response::new(wire::Adopted {}))
    }

    async fn watch(&self, _: tonic::Request<wire::WatchRequest>) -> Reply<Self::WatchStream> {
        Ok(Response::new(
            self.0
                .publisher
                .subscribe(self.0.hello.clone())
                .map(Ok)
                .boxed(),
        ))
    }

    async fn get_text_files(
        &self,
        _: tonic::Request<wire::TextFilesRequest>,
    ) -> Reply<wire::TextFiles> {
        Ok(Response::new(self.0.text_files.clone()))
    }

    async fn generate(
        &self,
        request: tonic::Request<Streaming<wire::Command>>,
    ) -> Reply<Self::GenerateStream> {
        let outbox = Arc::<Outbox>::default();
        let session = tokio::spawn(
            self.clone()
                .run_session(request.into_inner(), outbox.clone()),
        );
        let batches = stream::unfold(outbox, async |outbox| {
            Some((Ok(outbox.next_batch().await), outbox))
        });
        Ok(Response::new(batches.take_until(session).boxed()))
    }

    async fn clear(&self, request: tonic::Request<wire::ClearRequest>) -> Reply<wire::Cleared> {
        let wire::ClearRequest {
            device,
            host,
            disk,
            pool,
        } = request.into_inner();
        let levels: Vec<_> = Level::ALL
            .into_iter()
            .filter(|level| [host, disk, pool][*level as usize])
            .collect();
        let _no_adoption = self.0.succession.interrupt().await;
        let (clearing, (done, engine_is_done)) =
            (self.0.store.tiers().begin_clear(), oneshot::channel());
        self.0.commands.send(Command::Clear { device, done }).await;
        let on_device = engine_is_done
            .await
            .map_err(|_| Status::unavailable("the engine has stopped"))?;
        on_device
            .and(clearing.clear(&levels).await)
            .map_err(|error| Status::unavailable(format!("{error:#}")))?;
        tracing::info!(device, host, disk, pool, "cleared");
        Ok(Response::new(wire::Cleared {
            sequence: self.0.publisher.publish_now(),
        }))
    }
}
