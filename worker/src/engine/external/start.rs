//! Starts an engine, learns what it is like, and warms it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use baton_blocks::BlockCache;
use baton_crds::FrontEnd;
use baton_cuda::Gpu;
use baton_protocol::wire::{CacheGroup, CacheScope, EngineVersion, Tier, routing_group};
use baton_protocol::{BlockHash, BlockSize, Identity, Tokens};
use futures::future::{BoxFuture, select_all, try_join_all};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::adapter::{Adapter, SecondTry};
use super::admission::Admission;
use super::cache::{BlockAccess, EngineCache, FollowerBlocks, Probe};
use super::commands::run_commands;
use super::embedding;
use super::engine::ExternalEngine;
use super::events::{self, Endpoints, Mirror};
use super::follower::{self, PartKeeper};
use super::launch::{Exit, Launched, LaunchedRank, launch};
use super::load::LoadTracker;
use super::lora_host::EngineLoras;
use super::metrics::Metrics;
use super::polling::poll_metrics;
use super::room::make_room;
use super::split::Split;
use super::started::{RunningRank, Started};
use super::watchdog;
use crate::command::Command;
use crate::engine::setup::{
    Description, RankSetup, Setup, block_size_of, guess_transfer_token_seconds,
};
use crate::group::{Follower, Group};
use crate::model_config::ModelConfig;
use crate::stall_detector::StallDetector;
use crate::store::Store;
use crate::store::tiers::BlockBytes;
use crate::weights_digest;

const READINESS_POLL: Duration = Duration::from_millis(200);
const MAX_METRICS_LAG: Duration = Duration::from_secs(1);
/// Long enough for its time to be mostly that of its tokens.
const WARM_UP_TOKENS: usize = 256;

/// A rank that is ready, and that nothing watches yet.
struct Prepared {
    engine: Arc<ExternalEngine>,
    description: Description,
    events: Endpoints,
}

/// Returns when the ranks on this node can serve.
pub async fn start(
    setup: &Setup<'_>,
    ranks: Vec<RankSetup>,
    adapter: Box<dyn Adapter>,
    split: Split,
) -> Result<Started> {
    if let Group::Follower(follower) = setup.group
        && split.data == 1
    {
        return follow(setup, &ranks[0], follower, launch(setup, adapter, split)?).await;
    }
    // One member cannot start again by itself.
    let second_try = adapter.second_try().filter(|_| split.nodes == 1);
    let (prepared, failure) = match (
        try_to_start(setup, &ranks, adapter, split).await,
        second_try,
    ) {
        (Err(error), Some(second_try)) if may_help(&second_try, &error) => {
            tracing::warn!("starting the engine again, without {}", second_try.without);
            try_to_start(setup, &ranks, second_try.adapter, split).await?
        }
        (outcome, _) => outcome?,
    };
    let weights_digest = Some(prepared[0].description.weights_digest);
    let lora_host = EngineLoras {
        ranks: prepared.iter().map(|rank| rank.engine.clone()).collect(),
    };
    let mut running = Vec::new();
    let mut tasks = vec![failure];
    for (rank, prepared) in ranks.into_iter().zip(prepared) {
        running.push(RunningRank {
            description: prepared.description,
            store: prepared.engine.store.clone(),
            followers: prepared.engine.followers.clone(),
        });
        let stall_detector = rank.commands.stall_detector.clone();
        let task = run(prepared.engine, prepared.events, rank.inbox, stall_detector);
        tasks.push(Box::pin(task));
    }
    Ok(Started {
        ranks: running,
        part_store: None,
        lora_host: Some(Box::new(lora_host)),
        weights_digest,
        handle: tokio::spawn(async { Err(select_all(tasks).await.0) }),
    })
}

async fn run(
    engine: Arc<ExternalEngine>,
    endpoints: Endpoints,
    inbox: mpsc::Receiver<Command>,
    stall_detector: StallDetector,
) -> anyhow::Error {
    tokio::select! {
        never = events::follow(&endpoints, &engine.mirror) => match never {},
        never = poll_metrics(&engine) => match never {},
        never = make_room(&engine) => match never {},
        never = watchdog::watch(engine.clone(), stall_detector) => match never {},
        () = run_commands(engine.clone(), inbox) => anyhow!("nothing can command it"),
    }
}

fn may_help(second_try: &SecondTry, error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(Exit::UnknownFlag(_)) => true,
        Some(Exit::Other(..)) => !second_try.is_for_unknown_flags,
        None => false,
    }
}

/// Also gives [`Launched::failure`].
async fn try_to_start(
    setup: &Setup<'_>,
    ranks: &[RankSetup],
    adapter: Box<dyn Adapter>,
    split: Split,
) -> Result<(Vec<Prepared>, BoxFuture<'static, anyhow::Error>)> {
    let mut launched = launch(setup, adapter, split)?;
    // A data-parallel rank has all of its blocks on its own node.
    let followers = match split.data {
        1 => FollowerBlocks::new(setup.group.followers()),
        _ => FollowerBlocks::default(),
    };
    let prepare_all = async {
        let weights_digest = digest_weights(setup).await?;
        let pairs = ranks.iter().zip(launched.ranks);
        let each = pairs.map(|(rank, launched)| {
            prepare(setup, rank, launched, followers.clone(), weights_digest)
        });
        try_join_all(each).await
    };
    tokio::select! {
        error = &mut launched.failure => Err(error),
        prepared = prepare_all => Ok((prepared?, launched.failure)),
    }
}

/// For a follower whose ranks hold a part of each block.
async fn follow(
    setup: &Setup<'_>,
    rank: &RankSetup,
    follower: &Arc<Follower>,
    launched: Launched,
) -> Result<Started> {
    let Launched { ranks, mut failure } = launched;
    let nodes = setup.spec.pods_per_worker();
    let preparing = async {
        let opening = follower::prepare(follower, &ranks[0].connector, setup.group.member(), nodes);
        tokio::try_join!(opening, digest_weights(setup))
    };
    let (opening, weights_digest) = tokio::select! {
        error = &mut failure => return Err(error),
        prepared = preparing => prepared?,
    };
    let mut part_store = None;
    let mut keeper = None;
    if let Some(opening) = opening {
        let block_size = opening.cache.groups.block_size();
        let cache = Some(opening.cache.as_ref());
        let store = open_store(setup, rank, opening.identity, block_size, cache)?;
        opening.call.answer(Ok(()));
        part_store = Some(store.clone());
        keeper = Some(PartKeeper::new(opening.cache, store, rank.reporter.clone()));
    }
    let follower = follower.clone();
    let handle = tokio::spawn(async move {
        let serving = async { Some(keeper?.serve(follower).await) };
        tokio::select! {
            error = failure => Err(error),
            Some(Err(error)) = serving => Err(error),
        }
    });
    Ok(Started {
        ranks: Vec::new(),
        part_store,
        lora_host: None,
        weights_digest: Some(weights_digest),
        handle,
    })
}

async fn digest_weights(setup: &Setup<'_>) -> Result<[u8; 32]> {
    let folder = setup.folder.to_owned();
    let digest = spawn_blocking(move || weights_digest::of_files(&folder)).await?;
    digest.context("cannot read the weights")
}

async fn prepare(
    setup: &Setup<'_>,
    rank: &RankSetup,
    launched: LaunchedRank,
    followers: FollowerBlocks,
    weights_digest: [u8; 32],
) -> Result<Prepared> {
    let LaunchedRank {
        adapter,
        connector,
        events,
        pid,
    } = launched;
    let vocab_size = ModelConfig::read(setup.folder)?.size("vocab_size")?;
    let context_length = await_ready(adapter.as_ref()).await;

    let embeds = adapter.embeds(setup.folder).await?;
    ensure!(
        !(embeds && setup.spec.moves_blocks()),
        "an embedding model has no blocks to move; give its pool the role Both, and no lower tier"
    );
    let front_end = adapter.open_front_end().await?.filter(|_| !embeds);
    ensure!(
        front_end.is_some() || setup.spec.model.front_end != FrontEnd::Engine,
        "model.frontEnd is Engine, but this version of {} does not offer its front end",
        adapter.name()
    );

    let introduction = connector.introduction();
    let cache_groups = match &introduction.scheduler {
        Some(scheduler) => scheduler.groups.clone(),
        None => Vec::new(),
    };
    let probe = Probe {
        adapter: adapter.as_ref(),
        connector: &connector,
        followers: &followers,
        context_length,
        vocab_size,
    };
    let access = BlockAccess::open(&introduction, &probe).await;
    // A router knows how many blocks a worker holds, but not where it has a window.
    let can_lend = |cache: &EngineCache| !cache.groups.has_windows();
    let has_local_tier = setup.spec.kv_cache.host.is_some() || setup.spec.kv_cache.disk.is_some();
    let description = Description {
        weights_digest,
        cache_identity: access.identity,
        block_size: routing_block_size(&cache_groups).unwrap_or(block_size_of(setup.spec)?),
        cache_groups,
        vocab_size,
        max_tokens: context_length.0,
        embeds,
        lends_blocks: access.cache.as_deref().is_some_and(can_lend) && has_local_tier,
        follows_schemas: true,
        follows_grammars: adapter.follows_grammars(setup.folder),
        devices: rank.devices.clone(),
        front_end,
        version: Some(EngineVersion {
            name: adapter.name().into(),
            running: adapter.version().await.unwrap_or_default(),
            tested: adapter.tested_version().into(),
        }),
    };

    let mirror = Arc::new(Mutex::new(open_mirror(rank, &description)));
    let load = LoadTracker::new(
        adapter.name(),
        access.problem,
        mirror.clone(),
        rank.reporter.clone(),
    );
    let identity = description.identity();
    let cache = access.cache.as_deref();
    followers.open_store(cache.map(|_| identity)).await?;
    let engine = ExternalEngine {
        store: open_store(setup, rank, identity, description.block_size, cache)?,
        followers: cache.map(|_| followers).unwrap_or_default(),
        group: setup.group.clone(),
        embeds,
        admission: Arc::new(Admission::new(adapter.queue_order())),
        adapter,
        pid,
        connector,
        scheduler: introduction.scheduler,
        cache: access.cache,
        block_size: description.block_size,
        mirror,
        load: Arc::new(load),
        outputs: rank.outputs.clone(),
        clears: Default::default(),
        standstill: Default::default(),
        traffic: Default::default(),
    };
    let warmed_up = warm_up(&engine, context_length).await;
    warmed_up.with_context(|| format!("{} failed its first request", engine.adapter.name()))?;
    Ok(Prepared {
        engine: Arc::new(engine),
        description,
        events,
    })
}

/// Returns the engine's context length.
async fn await_ready(adapter: &dyn Adapter) -> Tokens {
    loop {
        match adapter.context_length().await {
            Ok(length) => return length,
            Err(_) => tokio::time::sleep(READINESS_POLL).await,
        }
    }
}

fn routing_block_size(groups: &[CacheGroup]) -> Option<BlockSize> {
    BlockSize::new(groups[routing_group(groups)?].block_size as usize)
}

fn open_mirror(rank: &RankSetup, description: &Description) -> Mirror {
    let plain_root = BlockHash::root(&description.weights_digest, &CacheScope::default());
    let reporter = rank.reporter.clone();
    let listener = move |change| reporter.record(Tier::Device, change);
    Mirror::new(description.cache_groups.clone(), plain_root, listener)
}

fn open_store(
    setup: &Setup,
    rank: &RankSetup,
    identity: Identity,
    block_size: BlockSize,
    cache: Option<&EngineCache>,
) -> Result<Store> {
    let block_bytes = cache.map(EngineCache::block_bytes);
    // The engine's blocks cannot be held from here, so the store's device cache has none.
    let device = BlockCache::new(0, block_bytes.unwrap_or(0), |_| {})?;
    // Memory that is page-locked for one GPU is page-locked for all.
    let gpu = match rank.devices.first() {
        Some(first) if cache.is_some() => Some(Gpu::with_uuid(&first.uuid)?),
        _ => None,
    };
    let seconds = guess_transfer_token_seconds(block_bytes.unwrap_or(0), block_size);
    rank.reporter.set_transfer_token_seconds(seconds);
    let block_bytes = block_bytes.map(BlockBytes::real);
    setup.open_store(rank, identity, block_size, device, gpu, block_bytes)
}

/// Gives routers rates from the start, and shows whether events come.
async fn warm_up(engine: &ExternalEngine, context_length: Tokens) -> Result<()> {
    let prompt_length = Tokens((context_length.0 / 2).clamp(1, WARM_UP_TOKENS));
    if engine.embeds {
        return embedding::warm_up(engine, prompt_length).await;
    }
    // The first request pays for compiling, so its time says nothing.
    engine.probe(Tokens(1), 2).await?;
    let before = metrics_at_rest(engine).await?;
    engine.probe(prompt_length, 4).await?;
    let after = metrics_at_rest(engine).await?;
    engine.load.record_warm_up(before, after);
    if prompt_length.0 > engine.block_size.get() {
        engine.load.expect_event(0);
    }
    Ok(())
}

/// An engine may answer a request before it has published that request's figures.
async fn metrics_at_rest(engine: &ExternalEngine) -> Result<Metrics> {
    let deadline = Instant::now() + MAX_METRICS_LAG;
    loop {
        let metrics = engine.adapter.metrics().await?;
        if metrics.held_share == 0.0 || Instant::now() > deadline {
            return Ok(metrics);
        }
        tokio::time::sleep(READINESS_POLL).await;
    }
}
