//! An unmodified `vllm serve`.

mod arguments;
mod completions;
mod embeddings;
mod fields;
mod front_end;
mod grammars;
mod limits;
mod lora;
mod metrics;
mod stream_event;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use baton_crds::WorkerPoolSpec;
use baton_protocol::Tokens;
use baton_protocol::wire::CacheIdentity;
use reqwest::StatusCode;
use serde_json::Value;
use tokio::process::Command;

pub use self::arguments::split;
use self::front_end::VllmFrontEnd;
use super::adapter::{
    Adapter, Chunks, EmbeddingInput, Generation, Invalid, Launch, LoadedImages, Note, SecondTry,
};
use super::http::{CALL_TIMEOUT, HttpClient, Server, free_port};
use super::metrics::Metrics;
use super::schema_check::SchemaCheck;
use super::shares::QueueOrder;
use super::supervisor::find_program;
use crate::engine_args;
use crate::front_end::FrontEnd;
use crate::lora::LoadedLora;
use crate::request::Decode;

/// Of an answer of vLLM's that is quoted in an error.
const MAX_QUOTED_CHARACTERS: usize = 300;

pub struct Vllm {
    spec: WorkerPoolSpec,
    http: HttpClient,
    /// `None` without data parallelism.
    rank: Option<usize>,
    schemas: SchemaCheck,
    /// Older versions refuse to start with the flag that opens the front end.
    asks_for_front_end: bool,
    front_end: OnceLock<Arc<VllmFrontEnd>>,
}

pub fn check_arguments(spec: &WorkerPoolSpec) -> Result<()> {
    engine_args::refuse(spec, arguments::RESERVED)?;
    if spec.model.adapters.is_some() {
        engine_args::refuse(spec, lora::RESERVED)?;
    }
    front_end::flags::check(spec)
}

impl Vllm {
    pub fn new(spec: &WorkerPoolSpec, server: Server) -> Result<Self> {
        Ok(Self::with_client(spec, HttpClient::new(server)?))
    }

    fn with_client(spec: &WorkerPoolSpec, http: HttpClient) -> Self {
        Self {
            spec: spec.clone(),
            http,
            rank: None,
            schemas: SchemaCheck::new("vLLM"),
            asks_for_front_end: true,
            front_end: OnceLock::new(),
        }
    }

    fn opened_front_end(&self) -> Result<&VllmFrontEnd> {
        let front_end = self.front_end.get().map(Arc::as_ref);
        front_end.context("this version of vLLM does not offer its front end")
    }
}

#[tonic::async_trait]
impl Adapter for Vllm {
    fn name(&self) -> &'static str {
        "vLLM"
    }

    fn tested_version(&self) -> &'static str {
        "0.35.0"
    }

    async fn version(&self) -> Result<String> {
        let answer: Value = serde_json::from_str(&self.http.get("/version").await?)?;
        let version = answer["version"].as_str();
        Ok(version.context("vLLM named no version")?.to_owned())
    }

    fn command(&self, launch: &Launch) -> Result<Command> {
        let program =
            find_program("vllm").context("engine.kind is VLLM, but there is no `vllm` on PATH")?;
        let mut command = Command::new(program);
        let server = &self.http.server;
        command.args(arguments::build(&self.spec, launch, server.address));
        if self.asks_for_front_end {
            front_end::flags::enable(&self.spec, &mut command);
        }
        if self.spec.model.adapters.is_some() {
            lora::enable(&self.spec, &mut command, launch.is_follower());
        }
        // For /reset_prefix_cache.
        command.env("VLLM_SERVER_DEV_MODE", "1");
        command.env("VLLM_API_KEY", &server.key);
        if self.hands_over_itself() {
            command.env("VLLM_NIXL_SIDE_CHANNEL_HOST", launch.host.to_string());
            command.env("VLLM_NIXL_SIDE_CHANNEL_PORT", free_port()?.to_string());
        }
        if launch.member.is_some() {
            command.env("VLLM_HOST_IP", launch.host.to_string());
        } else if !self.hands_over_itself() {
            // Its processes talk only to each other.
            command.env("VLLM_HOST_IP", "127.0.0.1");
        }
        Ok(command)
    }

    fn for_rank(&self, rank: usize) -> Box<dyn Adapter> {
        let http = self.http.clone().with_header("x-data-parallel-rank", rank);
        Box::new(Self {
            rank: Some(rank),
            asks_for_front_end: self.asks_for_front_end,
            ..Self::with_client(&self.spec, http)
        })
    }

    fn second_try(&self) -> Option<SecondTry> {
        let older = Self {
            asks_for_front_end: false,
            ..Self::with_client(&self.spec, self.http.clone())
        };
        Some(SecondTry {
            adapter: Box::new(older),
            without: "the flags for its front end",
            is_for_unknown_flags: true,
        })
    }

    async fn open_front_end(&self) -> Result<Option<Arc<dyn FrontEnd>>> {
        if !self.asks_for_front_end {
            return Ok(None);
        }
        let Some(opened) = VllmFrontEnd::open(&self.spec, &self.http).await? else {
            return Ok(None);
        };
        Ok(Some(
            self.front_end.get_or_init(|| Arc::new(opened)).clone(),
        ))
    }

    async fn load_images(&self, chat: &str) -> Result<LoadedImages> {
        self.opened_front_end()?.load_images(chat).await
    }

    async fn context_length(&self) -> Result<Tokens> {
        self.http.get("/health").await?;
        let models: Value = serde_json::from_str(&self.http.get("/v1/models").await?)?;
        let length = models["data"][0]["max_model_len"].as_u64();
        Ok(Tokens(
            length.context("vLLM named no max_model_len")? as usize
        ))
    }

    fn cache_identity(&self, fingerprint: &str) -> CacheIdentity {
        let transfer = if self.hands_over_itself() {
            "nixl"
        } else {
            "baton"
        };
        let digest = blake3::hash(fingerprint.as_bytes());
        CacheIdentity {
            dtype: "vllm".into(),
            layout: format!("vllm-v1/{transfer}/{digest}"),
            ..CacheIdentity::default()
        }
    }

    fn follows_grammars(&self, model_folder: &Path) -> bool {
        // Versions without the front end keep to the compiler that their first schema got.
        self.front_end.get().is_some() && grammars::may_use_llguidance(&self.spec, model_folder)
    }

    fn queue_order(&self) -> QueueOrder {
        arguments::queue_order(&self.spec)
    }

    fn check(&self, decode: &Decode) -> Result<(), Invalid> {
        limits::check_sampling(decode)?;
        self.schemas.check(decode)
    }

    async fn generate(&self, generation: Generation<'_>) -> Result<Chunks> {
        let decode = generation.decode;
        // Only that route can make a schema apply at once, whatever the reasoning parser says.
        let prefers_front_end = decode.is_constrained() && self.front_end.get().is_some();
        if prefers_front_end || decode.engine_reading.is_some() || generation.images.is_some() {
            self.opened_front_end()?;
            return front_end::generate::send(&self.http, generation).await;
        }
        completions::send(&self.http, generation).await
    }

    async fn embeds(&self, _: &Path) -> Result<bool> {
        embeddings::is_all_it_does(&self.http).await
    }

    async fn embed(&self, input: EmbeddingInput<'_>) -> Result<Vec<f32>> {
        embeddings::send(&self.http, input).await
    }

    async fn metrics(&self) -> Result<Metrics> {
        Ok(metrics::parse(&self.http.get("/metrics").await?, self.rank))
    }

    async fn reset_cache(&self, preempts: bool) -> Result<()> {
        let path = format!("/reset_prefix_cache?reset_running_requests={preempts}");
        let response = self.http.post(&path).timeout(CALL_TIMEOUT).send().await?;
        check_reset(response.status(), &response.text().await?)
    }

    fn lora_capacity(&self) -> usize {
        lora::capacity(&self.spec)
    }

    async fn load_lora(&self, digest: &str, folder: &Path) -> Result<LoadedLora> {
        lora::load(&self.http, digest, folder).await
    }

    async fn unload_lora(&self, lora: &LoadedLora) -> Result<()> {
        lora::unload(&self.http, lora).await
    }

    fn keeps_blocks_of_unloaded_loras(&self) -> bool {
        true
    }

    fn hands_over_itself(&self) -> bool {
        arguments::uses_nixl(&self.spec)
    }

    fn reused_by_prefill(&self, note: &Note) -> Tokens {
        let tokens = note
            .get("remote_prefill_cached_tokens")
            .and_then(Value::as_u64);
        Tokens(tokens.unwrap_or(0) as usize)
    }
}

fn check_reset(status: StatusCode, body: &str) -> Result<()> {
    // Versions through 0.25 answer with nothing.
    let says_success = body.is_empty()
        || serde_json::from_str::<Value>(body).is_ok_and(|body| body["success"] == true);
    let quoted: String = body.chars().take(MAX_QUOTED_CHARACTERS).collect();
    ensure!(
        status.is_success() && says_success,
        "vLLM did not reset its cache, and answered {status} {quoted}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_that_says_it_failed_is_a_failure_whatever_its_status() {
        check_reset(StatusCode::OK, r#"{"success":true}"#).unwrap();
        check_reset(StatusCode::OK, "").unwrap();
        let error = check_reset(StatusCode::OK, r#"{"success":false}"#).unwrap_err();
        assert!(error.to_string().contains("false"));
        assert!(check_reset(StatusCode::INTERNAL_SERVER_ERROR, "").is_err());
    }
}
