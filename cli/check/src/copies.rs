//! Blocks through each tier and through a second process, by the paths that a worker uses.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_blocks::tiers::{Config, DiskConfig, Level, Tiers};
use baton_blocks::{BlockCache, BlockSource, Chain, Destination, OpenBlock, Place};
use baton_cuda::Gpu;
use baton_protocol::BlockHash;
use tokio::net::TcpListener;
use tokio::time::timeout;

use crate::transfer::{IDENTITY, Served, endpoint, pull_all, serve};

pub const PATIENCE: Duration = Duration::from_secs(120);
/// A size that is no multiple of anything.
const RAGGED: Shape = Shape {
    blocks: 9,
    block_bytes: 70_002,
};

#[derive(Clone, Copy)]
pub struct Shape {
    pub blocks: usize,
    pub block_bytes: usize,
}

pub struct CopyTimes {
    pub offload: Duration,
    pub load: Duration,
}

/// Blocks with known bytes, in a cache that has room for as many again.
pub struct Prompt {
    shape: Shape,
    gpu: Option<Arc<Gpu>>,
    cache: BlockCache,
    hashes: Vec<BlockHash>,
    source: Arc<Chain>,
}

pub fn hashes(blocks: usize) -> Vec<BlockHash> {
    BlockHash([0; 16]).chain(&vec![0; blocks], 1)
}

fn fill_with_content(hash: BlockHash, bytes: &mut [u8]) {
    fastrand::Rng::with_seed(hash.short()).fill(bytes);
}

impl Prompt {
    pub fn new(gpu: Option<&Arc<Gpu>>, shape: Shape) -> Result<Self> {
        let place = gpu.map_or(Place::Host, Place::Gpu);
        let cache = BlockCache::at(place, 2 * shape.blocks, shape.block_bytes, |_| {})?;
        let hashes = hashes(shape.blocks);
        let blocks = cache.allocate(shape.blocks).expect("the cache is new");
        let mut source = Chain::default();
        let mut bytes = vec![0; shape.block_bytes];
        for (mut block, hash) in blocks.into_iter().zip(&hashes) {
            fill_with_content(*hash, &mut bytes);
            block.write(&bytes)?;
            source.push(block.seal(*hash));
        }
        Ok(Self {
            shape,
            gpu: gpu.cloned(),
            cache,
            hashes,
            source: Arc::new(source),
        })
    }

    /// The other half of the cache, wiped.
    fn targets(&self) -> Result<VecDeque<OpenBlock>> {
        let mut blocks = self
            .cache
            .allocate(self.shape.blocks)
            .context("blocks have leaked")?;
        let zeros = vec![0; self.shape.block_bytes];
        for block in &mut blocks {
            block.write(&zeros)?;
        }
        Ok(blocks.into())
    }

    fn verify(&self, blocks: VecDeque<OpenBlock>) -> Result<()> {
        let mut expected = vec![0; self.shape.block_bytes];
        let mut buffer = Vec::new();
        for (block, hash) in blocks.into_iter().zip(&self.hashes) {
            fill_with_content(*hash, &mut expected);
            ensure!(
                block.seal_private().read(&mut buffer)? == expected,
                "a block's bytes differ"
            );
        }
        Ok(())
    }

    /// Offloads the blocks to the host or the disk, and loads them back.
    pub async fn round_trip(&self, level: Level) -> Result<CopyTimes> {
        let folder = tempfile::tempdir()?;
        let disk = (level == Level::Disk).then(|| folder.path());
        let tiers = one_tier(self.gpu.clone(), self.shape, disk)?;
        // The first time pays for fresh pages.
        self.offload_and_load(&tiers, level).await?;
        self.offload_and_load(&tiers, level).await
    }

    async fn offload_and_load(&self, tiers: &Tiers, level: Level) -> Result<CopyTimes> {
        let mut targets = self.targets()?;
        let offload = time_offload(tiers, level, &self.hashes, self.source.clone()).await?;
        let load = time_load(tiers, &self.hashes, Destination::Blocks(&mut targets)).await?;
        self.verify(targets)?;
        Ok(CopyTimes { offload, load })
    }

    /// Says which way the blocks came.
    async fn pull(&self, port: u16, can_map: bool) -> Result<&'static str> {
        let mut targets = self.targets()?;
        let destination = Destination::Blocks(&mut targets);
        let endpoint = endpoint(self.gpu.as_ref());
        let pulled = pull_all(&endpoint, port, &self.hashes, destination, can_map).await?;
        self.verify(targets)?;
        Ok(if pulled.is_mapped { "CUDA IPC" } else { "TCP" })
    }
}

/// A disk tier in the folder `disk`, or else the host tier, with room for the blocks.
pub fn one_tier(gpu: Option<Arc<Gpu>>, shape: Shape, disk: Option<&Path>) -> Result<Tiers> {
    let mut config = Config {
        identity: IDENTITY,
        block_bytes: shape.block_bytes,
        gpu,
        host_blocks: None,
        disk: None,
        shared_pool: None,
    };
    let capacity = shape.blocks;
    match disk {
        Some(folder) => {
            let folder = folder.into();
            config.disk = Some(DiskConfig { folder, capacity });
        }
        None => config.host_blocks = Some(capacity),
    }
    Tiers::start(config, |_| {})
}

/// Empties the one tier, and then times storing the blocks there.
pub async fn time_offload(
    tiers: &Tiers,
    level: Level,
    hashes: &[BlockHash],
    source: Arc<dyn BlockSource>,
) -> Result<Duration> {
    tiers.begin_clear().clear(&[level]).await?;
    let last_block = &hashes[hashes.len() - 1..];
    let started = Instant::now();
    tiers.offload(hashes, source, 0, &Default::default(), started);
    while tiers.count_prefix(last_block) == 0 {
        let problem = tiers.statuses().remove(0).problem;
        ensure!(
            problem.is_none() && started.elapsed() < PATIENCE,
            "the {} tier did not take them: {}",
            level.name(),
            problem.as_deref().unwrap_or("it is too slow")
        );
        // The runtime's timers are too coarse.
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(started.elapsed())
}

pub async fn time_load(
    tiers: &Tiers,
    hashes: &[BlockHash],
    destination: Destination<'_>,
) -> Result<Duration> {
    let started = Instant::now();
    let loading = tiers.load(hashes, 0, destination, Level::Disk, PATIENCE);
    let loaded = loading.await.len();
    let took = started.elapsed();
    ensure!(
        loaded == hashes.len(),
        "{loaded} of {} were loaded: {}",
        hashes.len(),
        tiers.statuses()[0]
            .problem
            .as_deref()
            .unwrap_or("one is damaged")
    );
    Ok(took)
}

pub async fn round_trips(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let prompt = Prompt::new(gpu, RAGGED)?;
    for level in [Level::Host, Level::Disk] {
        prompt.round_trip(level).await?;
        println!("ok    blocks come back from the {} tier", level.name());
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let device = if gpu.is_some() { "cuda" } else { "cpu" };
    let mut second = tokio::process::Command::new(std::env::current_exe()?)
        .args(["check", "--device", device, "--pull-from"])
        .arg(listener.local_addr()?.port().to_string())
        .kill_on_drop(true)
        .spawn()?;
    let served = Served::Cached {
        cache: prompt.cache,
        blocks: prompt.source,
    };
    let ends = async {
        ensure!(second.wait().await?.success(), "the second process failed");
        Ok(())
    };
    tokio::select! {
        error = serve(listener, endpoint(gpu), served) => Err(error),
        ended = timeout(PATIENCE, ends) => ended?,
    }
}

/// What the second process does. On a GPU it pulls a second time, offering to map the memory.
pub async fn pull(gpu: Option<&Arc<Gpu>>, port: u16) -> Result<()> {
    let prompt = Prompt::new(gpu, RAGGED)?;
    let mut ways = vec![prompt.pull(port, false).await?];
    if gpu.is_some() {
        ways.push(prompt.pull(port, true).await?);
    }
    println!(
        "ok    blocks reach a second process, by {}",
        ways.join(" and by ")
    );
    Ok(())
}
