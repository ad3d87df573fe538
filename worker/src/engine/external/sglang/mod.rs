//! An unmodified `sglang serve`.

mod arguments;
mod embeddings;
mod generate;
mod keys;
mod load;
mod lora;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_crds::WorkerPoolSpec;
use baton_protocol::wire::CacheIdentity;
use baton_protocol::{BlockSize, Tokens};
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Command;

use self::arguments::Linker;
pub use self::arguments::split;
use self::load::Snapshot;
use super::adapter::{Adapter, Chunks, EmbeddingInput, Generation, Invalid, Launch, SecondTry};
use super::connector::Connector;
use super::http::{CALL_TIMEOUT, HttpClient, Server, free_port};
use super::lora_host::MAX_LOADED;
use super::metrics::Metrics;
use super::schema_check::SchemaCheck;
use super::shares::QueueOrder;
use super::supervisor::find_program;
use crate::engine_args;
use crate::lora::LoadedLora;
use crate::request::Decode;

const NAME: &str = "SGLang";
/// A pause takes effect when the step under way has ended.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Sglang {
    spec: WorkerPoolSpec,
    linker: Linker,
    http: HttpClient,
    /// `None` without data parallelism.
    rank: Option<usize>,
    connector: Arc<Connector>,
    schemas: SchemaCheck,
    /// It is known once the engine is ready, since a kernel may need another than was asked for.
    page_size: OnceLock<BlockSize>,
    last_snapshot: Mutex<Snapshot>,
    generated_tokens: Arc<AtomicUsize>,
    /// One flush must not end the pause of another, not even another rank's.
    flushing: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Deserialize)]
struct ServerInfo {
    version: String,
    page_size: usize,
    max_total_num_tokens: usize,
    /// A prompt must be shorter than this.
    max_req_input_len: usize,
}

pub fn check_arguments(spec: &WorkerPoolSpec) -> Result<()> {
    if spec.model.adapters.is_some() {
        engine_args::refuse(spec, lora::RESERVED)?;
    }
    engine_args::refuse(spec, arguments::RESERVED)
}

impl Sglang {
    pub fn new(spec: &WorkerPoolSpec, server: Server) -> Result<Self> {
        let linker = Linker::of(spec, split(spec)?);
        Ok(Self::with_linker(spec, HttpClient::new(server)?, linker))
    }

    fn with_linker(spec: &WorkerPoolSpec, http: HttpClient, linker: Linker) -> Self {
        let connector = match &linker {
            Linker::Used => Connector::default(),
            Linker::Unneeded => Connector::absent(None),
            Linker::Unusable(cause) => Connector::absent(Some(cause.clone())),
        };
        Self {
            spec: spec.clone(),
            linker,
            http,
            rank: None,
            connector: Arc::new(connector),
            schemas: SchemaCheck::new(NAME),
            page_size: OnceLock::new(),
            last_snapshot: Mutex::default(),
            generated_tokens: Arc::default(),
            flushing: Arc::default(),
        }
    }

    async fn server_info(&self) -> Result<ServerInfo> {
        Ok(serde_json::from_str(&self.http.get("/server_info").await?)?)
    }

    async fn flush(&self) -> Result<()> {
        // With a `timeout`, it would wait for its queue to empty even while it is paused.
        let request = self.http.post("/flush_cache");
        let response = request.timeout(CALL_TIMEOUT).send().await?;
        let status = response.status();
        let body = response.text().await?;
        ensure!(
            status.is_success(),
            "SGLang did not flush its cache, and answered {status} {}",
            body.trim()
        );
        Ok(())
    }

    async fn control(&self, route: &str, body: Value) -> Result<()> {
        let request = self.http.post(route).json(&body).timeout(PAUSE_TIMEOUT);
        request.send().await?.error_for_status()?;
        Ok(())
    }
}

#[tonic::async_trait]
impl Adapter for Sglang {
    fn name(&self) -> &'static str {
        NAME
    }

    fn tested_version(&self) -> &'static str {
        "1.0.1"
    }

    async fn version(&self) -> Result<String> {
        Ok(self.server_info().await?.version)
    }

    fn command(&self, launch: &Launch) -> Result<Command> {
        let program = find_program("sglang")
            .context("engine.kind is SGLang, but there is no `sglang` on PATH")?;
        let mut command = Command::new(program);
        let mut address = self.http.server.address;
        if launch.is_follower() {
            // There it serves only a health check, which nothing reads.
            address = (Ipv4Addr::LOCALHOST, free_port()?).into();
        }
        command.args(arguments::build(&self.spec, &self.linker, launch, address)?);
        if self.spec.model.adapters.is_some() {
            lora::enable(&self.spec, &mut command);
        }
        embeddings::enable(&self.spec, launch.model_folder, &mut command);
        // Without one, SGLang refuses to pause, and to load LoRAs.
        command.env("SGLANG_ADMIN_API_KEY", &self.http.server.key);
        let host = match launch.member {
            Some(_) => launch.host,
            // Its processes talk only to each other.
            None => Ipv4Addr::LOCALHOST.into(),
        };
        command.env("SGLANG_HOST_IP", host.to_string());
        // Otherwise they would depend on the temperature.
        command.env("SGLANG_RETURN_ORIGINAL_LOGPROB", "1");
        Ok(command)
    }

    fn for_rank(&self, rank: usize) -> Box<dyn Adapter> {
        Box::new(Self {
            rank: Some(rank),
            flushing: self.flushing.clone(),
            ..Self::with_linker(&self.spec, self.http.clone(), self.linker.clone())
        })
    }

    fn connector(&self) -> Arc<Connector> {
        self.connector.clone()
    }

    fn second_try(&self) -> Option<SecondTry> {
        if self.linker != Linker::Used {
            return None;
        }
        let cause = "it does not start with an external linker; its log has the cause";
        let linker = Linker::Unusable(cause.into());
        Some(SecondTry {
            adapter: Box::new(Self::with_linker(&self.spec, self.http.clone(), linker)),
            without: "Baton's linker",
            is_for_unknown_flags: false,
        })
    }

    async fn context_length(&self) -> Result<Tokens> {
        self.http.get("/ready").await?;
        let info = self.server_info().await?;
        let page_size = BlockSize::new(info.page_size).context("SGLang named no page size")?;
        self.page_size.get_or_init(|| page_size);
        // It cuts an answer short that would leave less than this of its cache free.
        let in_cache = info.max_total_num_tokens.saturating_sub(2 * info.page_size);
        Ok(Tokens(in_cache.min(info.max_req_input_len - 1)))
    }

    fn cache_identity(&self, fingerprint: &str) -> CacheIdentity {
        CacheIdentity {
            dtype: "sglang".into(),
            layout: format!("sglang-v1/{}", blake3::hash(fingerprint.as_bytes())),
            ..CacheIdentity::default()
        }
    }

    fn follows_grammars(&self, _model_folder: &Path) -> bool {
        true
    }

    fn queue_order(&self) -> QueueOrder {
        arguments::queue_order(&self.spec)
    }

    fn check(&self, decode: &Decode) -> Result<(), Invalid> {
        self.schemas.check(decode)
    }

    async fn generate(&self, generation: Generation<'_>) -> Result<Chunks> {
        let page_size = *self.page_size.get().context("SGLang is not ready")?;
        let sending = generate::send(
            &self.http,
            self.rank,
            &self.connector,
            page_size,
            generation,
        );
        let generated_tokens = self.generated_tokens.clone();
        let chunks = sending.await?.inspect_ok(move |chunk| {
            generated_tokens.fetch_add(chunk.output.tokens.len(), Relaxed);
        });
        Ok(Box::pin(chunks))
    }

    async fn embeds(&self, model_folder: &Path) -> Result<bool> {
        embeddings::is_all_it_does(&self.http, model_folder).await
    }

    async fn embed(&self, input: EmbeddingInput<'_>) -> Result<Vec<f32>> {
        embeddings::send(&self.http, input).await
    }

    async fn metrics(&self) -> Result<Metrics> {
        let route = format!("/v1/loads?dp_rank={}", self.rank.unwrap_or(0));
        let snapshot = Snapshot::parse(&self.http.get(&route).await?)?;
        let page = self.http.get("/metrics").await?;
        let before = std::mem::replace(&mut *self.last_snapshot.lock(), snapshot.clone());
        if let Some(round) = snapshot.round_since(&before) {
            self.connector
                .note_round(round.admits_none, round.is_blocked);
        }
        let page_size = *self.page_size.get().context("SGLang is not ready")?;
        Ok(Metrics {
            generated_tokens: self.generated_tokens.load(Relaxed) as f64,
            ..snapshot.metrics(&page, self.rank, page_size)
        })
    }

    async fn reset_cache(&self, preempts: bool) -> Result<()> {
        let _alone = self.flushing.lock().await;
        if !preempts {
            return self.flush().await;
        }
        // Running requests go back to its queue, and compute their tokens again afterwards.
        let paused = self.control("/pause_generation", json!({"mode": "retract"}));
        let flushed = match paused.await {
            Ok(()) => self.flush().await,
            Err(error) => Err(error),
        };
        let keep_memory = json!({"torch_empty_cache": false});
        self.control("/continue_generation", keep_memory).await?;
        flushed
    }

    fn lora_capacity(&self) -> usize {
        MAX_LOADED
    }

    fn check_lora(&self, config: &Value) -> Result<()> {
        lora::check(config)
    }

    async fn load_lora(&self, digest: &str, folder: &Path) -> Result<LoadedLora> {
        let name = lora::load(&self.http, digest, folder).await?;
        let mut engine_id = None;
        if self.linker == Linker::Used {
            let told = tokio::time::timeout(CALL_TIMEOUT, self.connector.lora_id(&name)).await;
            engine_id = Some(told.context("the linker has not heard of the load")?);
        }
        Ok(LoadedLora { name, engine_id })
    }

    async fn unload_lora(&self, lora: &LoadedLora) -> Result<()> {
        lora::unload(&self.http, &lora.name).await
    }

    fn keeps_blocks_of_unloaded_loras(&self) -> bool {
        false
    }
}
