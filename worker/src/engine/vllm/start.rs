//! Starts vLLM, learns what it is like, and warms it up.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use baton_blocks::BlockCache;
use baton_cuda::Gpu;
use baton_protocol::wire::{CacheIdentity, Finish, Tier, routing_group};
use baton_protocol::{BlockHash, BlockSize, Ticket};
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::task::spawn_blocking;

use super::client::{Client, completion_body};
use super::connector::{Connector, Introduction};
use super::events::Mirror;
use super::process::{self, CONNECTOR_SOCKET, Home};
use super::{Engine, arguments, cache};
use crate::engine::gpus::describe;
use crate::engine::setup::{Description, Running, Setup, guess_transfer_token_seconds};
use crate::request::Decode;
use crate::scheduler::FIRST_OUTPUT_GUESS;
use crate::store::tiers::BlockBytes;

const READINESS_POLL: Duration = Duration::from_millis(200);
/// Long enough for its time to be mostly that of its tokens.
const WARM_UP_TOKENS: usize = 256;

pub async fn start(setup: Setup<'_>) -> Result<Running> {
    let (home, port, connector) = (
        Home::new()?,
        process::free_port()?,
        Arc::<Connector>::default(),
    );
    let listener = UnixListener::bind(home.folder.join(CONNECTOR_SOCKET))
        .context("cannot open the connector's socket")?;
    let mut relaying = tokio::spawn(connector.clone().serve(listener));
    let mut child = home.spawn(setup.spec, setup.folder, port, setup.host, setup.gpu_share)?;
    let mut failure = Box::pin(async move {
        tokio::select! {
            error = process::exit_of(&mut child) => error,
            ended = &mut relaying => ended.unwrap_or_else(anyhow::Error::from),
        }
    });
    let (engine, description) = tokio::select! {
        error = &mut failure => return Err(error),
        prepared = prepare(&setup, Client::new(port)?, connector) => prepared?,
    };
    let (store, inbox) = (engine.store.clone(), setup.inbox);
    let handle = tokio::spawn(async move {
        // All of it, or the guard would be dropped here, and end vLLM.
        let home = home;
        tokio::select! {
            error = failure => Err(error),
            () = engine.run(inbox, &home.folder) => Err(anyhow!("nothing can send it commands")),
        }
    });
    Ok(Running {
        description,
        store,
        handle,
    })
}

async fn prepare(
    setup: &Setup<'_>,
    client: Client,
    connector: Arc<Connector>,
) -> Result<(Arc<Engine>, Description)> {
    let (spec, folder, reporter) = (setup.spec, setup.folder.to_owned(), setup.reporter.clone());
    let vocab_size = crate::engine::model_config::ModelConfig::read(&folder)?.size("vocab_size")?;
    let weights_digest = spawn_blocking(move || digest_weights(&folder))
        .await?
        .context("cannot read the weights")?;
    let max_tokens = loop {
        match client.context_length().await {
            Ok(length) => break length,
            Err(_) => tokio::time::sleep(READINESS_POLL).await,
        }
    };
    let introduction: Introduction = connector.introduction.borrow().clone();
    let groups = introduction
        .engine
        .as_ref()
        .map(|engine| engine.groups.clone())
        .unwrap_or_default();
    let block_size = routing_group(&groups)
        .map_or(spec.kv_cache.block_size, |index| groups[index].block_size)
        as usize;
    let (uses_nixl, engine_facts) = (arguments::uses_nixl(spec), introduction.engine.clone());
    let (cache, meaning, block_problem) = match cache::open(introduction) {
        Ok((cache, meaning)) => (Some(Arc::new(cache)), meaning, String::new()),
        Err(error) => {
            let problem = format!("Baton cannot move this engine's blocks, since {error:#}");
            tracing::warn!(
                problem,
                "serving without lower tiers, peer pulls or Baton's hand-over"
            );
            // NIXL can still hand over. Otherwise a name of its own keeps routers from pairing this worker.
            let shared = engine_facts
                .as_ref()
                .filter(|_| uses_nixl)
                .map(|engine| format!("{} {groups:?}", engine.meaning));
            (
                None,
                shared.unwrap_or_else(|| fastrand::u128(..).to_string()),
                problem,
            )
        }
    };
    let layout = format!(
        "vllm-v1/{}/{}",
        if uses_nixl { "nixl" } else { "baton" },
        blake3::hash(meaning.as_bytes())
    );
    let block_bytes = cache.as_ref().map(|cache| cache.block_bytes());
    let description = Description {
        weights_digest,
        cache_identity: CacheIdentity {
            dtype: "vllm".into(),
            layout,
        },
        cache_groups: groups.clone(),
        block_size: BlockSize::new(block_size).context("its block size is 0")?,
        vocab_size,
        max_tokens,
        lends_blocks: cache.is_some()
            && (spec.kv_cache.host.is_some() || spec.kv_cache.disk.is_some()),
        follows_schemas: true,
        devices: (0..spec.gpus.into())
            .filter_map(|gpu| setup.gpu_share.facts(gpu))
            .map(describe)
            .collect(),
    };
    // vLLM's own blocks cannot be held from here, so the store's device has none.
    let device = BlockCache::new(0, block_bytes.unwrap_or(0), |_| {})?;
    // With several GPUs, blocks go through each one's own pinned buffer instead of straight into the host tier.
    let gpu = description
        .devices
        .first()
        .filter(|_| spec.gpus == 1 && cache.is_some())
        .map(|gpu| Gpu::with_uuid(&gpu.uuid));
    let store = setup.open_store(
        &description,
        device,
        gpu.transpose()?,
        block_bytes.map(|bytes| BlockBytes {
            counted: bytes,
            stored: bytes,
        }),
    )?;
    let heard = reporter.clone();
    let mirror = Mirror::new(
        groups,
        BlockHash::root(&weights_digest, &Default::default()),
        move |change| heard.record(Tier::Device, change),
    );
    let engine = Arc::new(Engine {
        client,
        has_connector: engine_facts.is_some(),
        pid: engine_facts.map(|engine| engine.pid),
        connector,
        cache,
        mirror: Mutex::new(mirror),
        accounts: Mutex::default(),
        block_size,
        uses_nixl,
        store,
        reporter,
        outputs: setup.outputs.clone(),
        stall_detector: setup.commands.stall_detector.clone(),
        cleared: Default::default(),
        has_work: Default::default(),
    });
    engine
        .warm_up(WARM_UP_TOKENS.min(max_tokens / 2).max(1))
        .await
        .context("vLLM failed its first request")?;
    let transfer_token_seconds =
        guess_transfer_token_seconds(block_bytes.unwrap_or(0), description.block_size);
    engine
        .reporter
        .set_transfer_token_seconds(transfer_token_seconds);
    engine.account(None, |accounts| {
        accounts.block_problem = block_problem;
        accounts.rates.mean_output_tokens = FIRST_OUTPUT_GUESS;
    });
    Ok((engine, description))
}

impl Engine {
    /// Gives routers rates from the start, and shows whether events come. The first request only pays for compiling.
    async fn warm_up(&self, prompt_tokens: usize) -> Result<()> {
        for (length, max_tokens) in [(1, 2), (prompt_tokens, 4)] {
            self.account(None, |accounts| {
                accounts.rates.step_seconds = 0.0;
                accounts.rates.token_seconds = 0.0;
            });
            self.warm_up_once(length, max_tokens).await?;
            let metrics = self.read_metrics().await?;
            self.account(None, |accounts| accounts.baseline = metrics);
        }
        self.note_first_token(
            Ticket(0),
            (prompt_tokens > self.block_size).then(|| (Instant::now(), 0)),
        );
        Ok(())
    }

    pub(super) async fn warm_up_once(&self, prompt_tokens: usize, max_tokens: u32) -> Result<()> {
        // No request has this salt, so its blocks are never indexed or reused.
        let body = completion_body(
            &vec![0; prompt_tokens],
            &Decode {
                max_tokens,
                ..Decode::default()
            },
            Some("warm-up"),
            ().into(),
        );
        let mut completion = self.client.complete(&body).await?;
        while completion.next().await?.finish() == Finish::None {}
        completion.close().await;
        Ok(())
    }
}

/// Of the files that vLLM loads, in order.
fn digest_weights(folder: &Path) -> std::io::Result<[u8; 32]> {
    let is_weights = |path: &Path| {
        path.extension().is_some_and(|ending| {
            ["safetensors", "bin", "pt", "gguf"]
                .iter()
                .any(|known| ending == *known)
        })
    };
    let mut paths = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| is_weights(path));
    paths.sort();
    let mut hasher = blake3::Hasher::new_derive_key("baton vllm weights v1");
    for path in [folder.join("config.json")].into_iter().chain(paths) {
        hasher.update(
            blake3::Hasher::new()
                .update_reader(std::fs::File::open(path)?)?
                .finalize()
                .as_bytes(),
        );
    }
    Ok(hasher.finalize().into())
}
