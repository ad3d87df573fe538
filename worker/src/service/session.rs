//! One router's stream of commands: starts and cancels its requests.

use std::sync::Arc;
use std::time::Duration;

use baton_protocol::wire::{self, Output, Role, command::Action};
use baton_protocol::{BlockHash, Blocks, EvictionHint, Standing, Ticket, Tokens};
use tonic::Streaming;

use super::work::{self, SharedSettings};
use crate::command::{Command, Commands};
use crate::engine::Description;
use crate::lora::Library;
use crate::outputs::{Destination, Outbox, Outputs};
use crate::reporter::Reporter;
use crate::request::{PromptImages, Request, Work};
use crate::schema::SchemaCompiler;
use crate::store::Store;

/// How often a request that waits for its schema or its adapter looks whether it has been cancelled.
const CANCELLATION_CHECK: Duration = Duration::from_millis(100);

/// What all routers' sessions share.
pub struct Sessions {
    pub role: Role,
    pub engine: Description,
    pub text_files: Arc<wire::TextFiles>,
    pub schemas: SchemaCompiler,
    pub loras: Option<Arc<Library>>,
    pub shared_settings: SharedSettings,
    pub reporter: Reporter,
    pub store: Store,
    pub outputs: Outputs,
    pub commands: Commands,
}

impl Sessions {
    /// Returns when the stream has ended, and the requests that it left have been cancelled.
    pub async fn run(self: Arc<Self>, mut stream: Streaming<wire::Command>, outbox: Arc<Outbox>) {
        while let Ok(Some(command)) = stream.message().await {
            let ticket = Ticket(command.ticket);
            match command.action {
                Some(Action::Start(start)) => self.start(ticket, start, &outbox).await,
                Some(Action::Cancel(_)) => {
                    self.outputs.close(ticket);
                    self.commands.send(Command::Cancel(ticket)).await;
                }
                Some(Action::Spending(spending)) => self.reporter.relay(spending),
                None => {}
            }
        }
        for ticket in self.outputs.close_all(&outbox) {
            self.commands.send(Command::Cancel(ticket)).await;
        }
    }

    async fn start(self: &Arc<Self>, ticket: Ticket, start: wire::Start, outbox: &Arc<Outbox>) {
        let scope = start.scope.as_ref();
        let lora = scope
            .map(|scope| scope.adapter.clone())
            .filter(|digest| !digest.is_empty());
        match self.accept(ticket, start, outbox) {
            Ok(mut request) => {
                if let (Some(digest), Some(library)) = (&lora, &self.loras) {
                    request.lora = library.find(digest);
                }
                let lora_to_load = lora.filter(|_| request.lora.is_none());
                // Neither of these must hold up the router's other requests.
                if lora_to_load.is_some() || self.needs_constraint(&request) {
                    tokio::spawn(self.clone().submit_when_prepared(request, lora_to_load));
                } else {
                    self.commands.send(Command::Submit(Box::new(request))).await;
                }
            }
            Err(cause) => {
                let output = if self.reporter.is_draining() {
                    Output::leaving(ticket.0)
                } else {
                    Output::refusal(ticket.0, cause)
                };
                outbox.push(output);
                outbox.flush();
            }
        }
    }

    /// Checks the request and opens the way for its outputs. An error says why it is refused.
    fn accept(
        &self,
        ticket: Ticket,
        start: wire::Start,
        outbox: &Arc<Outbox>,
    ) -> Result<Request, String> {
        if self.reporter.is_draining() {
            return Err("the worker is shutting down".into());
        }
        let standing = Standing::of(&start);
        let work = start.work.ok_or("the request has no work")?;
        work::check(&start.prompt, &work, self.role, &self.engine)?;
        let work = work::from_wire(work, &self.shared_settings);
        let is_read_by_engine = work
            .as_decode()
            .is_some_and(|decode| decode.engine_reading.is_some());
        if self.engine.front_end.is_none() && (is_read_by_engine || !start.images.is_empty()) {
            return Err("its engine has no front end".into());
        }
        let is_prefill = matches!(work, Work::Prefill { .. });

        let stage = if is_prefill { "prefill" } else { "decode" };
        let span = tracing::info_span!(
            "request",
            request_id = start.request_id,
            otel.name = stage,
            otel.kind = "server"
        );
        baton_protocol::trace::join(&span, &start.trace_parent);
        tracing::debug!(parent: &span, prompt_tokens = start.prompt.len(), "accepted");

        let scope = start.scope.unwrap_or_default();
        let root = BlockHash::root(&self.engine.weights_digest, &scope);
        let block_size = self.engine.block_size;
        let mut request = Request::new(ticket, start.prompt, root, block_size, work);
        request.tenant = scope.tenant;
        request.standing = standing;
        request.peer = start.peer;
        if !start.images.is_empty() {
            let images = PromptImages {
                images: start.images,
                chat: self.shared_settings.chat(start.chat_with_images),
            };
            request.set_images(images, block_size);
        }

        let own_hint = || {
            self.store
                .own_hint(&request.hashes, Tokens(request.prompt.len()))
        };
        let hint = start.eviction_hint.unwrap_or_else(own_hint);
        request.eviction_hint = EvictionHint::new(&hint, block_size);

        let evicted = Blocks(self.reporter.evictions().known_prefix(&request.hashes));
        self.store.note_prompt(&request.hashes);
        let destination = Destination {
            outbox: outbox.clone(),
            span,
            evicted_prefix: block_size.tokens_in(evicted),
        };
        self.outputs.open(ticket, destination)?;
        if is_prefill {
            request.lease = Some(self.store.leases().open(ticket));
        }
        Ok(request)
    }

    fn needs_constraint(&self, request: &Request) -> bool {
        request.work.as_decode().is_some_and(|decode| {
            let has_own_schema = decode.json_schema.is_some() && !self.engine.follows_schemas;
            has_own_schema || decode.grammar.is_some()
        })
    }

    async fn submit_when_prepared(self: Arc<Self>, request: Request, lora_to_load: Option<String>) {
        let ticket = request.ticket;
        // A cancelled request must not keep its place in the queue of schemas to compile.
        let cancelled = async {
            while self.outputs.is_open(ticket) {
                tokio::time::sleep(CANCELLATION_CHECK).await;
            }
        };
        let prepared = tokio::select! {
            prepared = self.prepare(request, lora_to_load) => prepared,
            () = cancelled => return,
        };
        match prepared {
            Ok(request) => self.commands.send(Command::Submit(Box::new(request))).await,
            Err(failure) => self.outputs.deliver([*failure]),
        }
        // A cancellation may have overtaken the request meanwhile.
        if !self.outputs.is_open(ticket) {
            self.commands.send(Command::Cancel(ticket)).await;
        }
    }

    /// An error is the request's last output.
    async fn prepare(
        &self,
        mut request: Request,
        lora_to_load: Option<String>,
    ) -> Result<Request, Box<Output>> {
        let ticket = request.ticket.0;
        if let Some(digest) = lora_to_load {
            let loaded = match &self.loras {
                Some(library) => library.load(&digest).await,
                None => Err(anyhow::anyhow!("its pool has none")),
            };
            let refusal =
                |error| Output::refusal(ticket, format!("cannot load the adapter: {error:#}"));
            request.lora = Some(loaded.map_err(refusal)?);
        }
        if !self.needs_constraint(&request) {
            return Ok(request);
        }
        let constrained = self.add_constraint(request).await;
        constrained.map_err(|error| Output::invalid(ticket, format!("{error:#}")).into())
    }

    async fn add_constraint(&self, mut request: Request) -> anyhow::Result<Request> {
        let Some(decode) = request.work.as_decode() else {
            return Ok(request);
        };
        let Some(schema) = decode.grammar.as_ref().or(decode.json_schema.as_ref()) else {
            return Ok(request);
        };
        if self.engine.follows_schemas {
            self.schemas.check(schema).await?;
            return Ok(request);
        }
        let answer_start = request.prompt.len() - decode.resumed_tokens as usize;
        let answered = &request.prompt[answer_start..];
        let tokenizer = &self.text_files.tokenizer_json;
        let compiling = self
            .schemas
            .compile(tokenizer, schema, &decode.end_tokens, answered);
        request.constraint = Some(Box::new(compiling.await?));
        Ok(request)
    }
}
