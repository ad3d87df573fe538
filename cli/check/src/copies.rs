//! Blocks through each tier and through a second process, by the paths that a worker uses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_blocks::tiers::{Config, DiskConfig, Level, Tiers};
use baton_blocks::transfer::{Origin, Pull, Receiver, Sender};
use baton_blocks::{BlockCache, Chain, OpenBlock, Place};
use baton_cuda::Gpu;
use baton_protocol::{BlockHash, FleetToken, Identity};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const IDENTITY: Identity = Identity([0; 32]);
const PATIENCE: Duration = Duration::from_secs(120);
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

fn fill_with_content(hash: BlockHash, bytes: &mut [u8]) {
    fastrand::Rng::with_seed(hash.short()).fill(bytes);
}

impl Prompt {
    pub fn new(gpu: Option<&Arc<Gpu>>, shape: Shape) -> Result<Self> {
        let place = gpu.map_or(Place::Host, Place::Gpu);
        let cache = BlockCache::at(place, 2 * shape.blocks, shape.block_bytes, |_| {})?;
        let hashes = BlockHash([0; 16]).chain(&vec![0; shape.blocks], 1);
        let blocks = cache.allocate(shape.blocks).expect("the cache is new");
        let mut source = Chain::default();
        for (mut block, hash) in blocks.into_iter().zip(&hashes) {
            fill_with_content(*hash, block.bytes_mut());
            block.commit()?;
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
        for block in &mut blocks {
            block.bytes_mut().fill(0);
            block.commit()?;
        }
        Ok(blocks.into())
    }

    fn verify(&self, blocks: impl ExactSizeIterator<Item = OpenBlock>) -> Result<()> {
        ensure!(
            blocks.len() == self.hashes.len(),
            "{} of {} arrived",
            blocks.len(),
            self.hashes.len()
        );
        let mut expected = vec![0; self.shape.block_bytes];
        let mut buffer = Vec::new();
        for (block, hash) in blocks.zip(&self.hashes) {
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
        let mut config = Config {
            identity: IDENTITY,
            block_bytes: self.shape.block_bytes,
            gpu: self.gpu.clone(),
            host_blocks: None,
            disk: None,
            shared_pool: None,
        };
        let capacity = self.shape.blocks;
        if level == Level::Host {
            config.host_blocks = Some(capacity);
        } else {
            let folder = folder.path().into();
            config.disk = Some(DiskConfig { folder, capacity });
        }
        let tiers = Tiers::start(config, |_| {})?;
        // The first time pays for fresh pages.
        self.offload_and_load(&tiers, level).await?;
        tiers.begin_clear().clear(&[level]).await?;
        self.offload_and_load(&tiers, level).await
    }

    async fn offload_and_load(&self, tiers: &Tiers, level: Level) -> Result<CopyTimes> {
        let mut targets = self.targets()?;
        let last_block = &self.hashes[self.hashes.len() - 1..];
        let started = Instant::now();
        tiers.offload(&self.hashes, self.source.clone(), 0, started);
        while tiers.count_prefix(last_block) == 0 {
            ensure!(
                started.elapsed() < PATIENCE,
                "the {} tier did not take them: {:?}",
                level.name(),
                tiers.statuses()[0].problem
            );
            std::thread::sleep(Duration::from_micros(100));
        }
        let offload = started.elapsed();
        let loaded = tiers
            .load(&self.hashes, 0, &mut targets, level, PATIENCE)
            .await;
        let load = started.elapsed() - offload;
        self.verify(loaded.into_iter().map(|(_, block)| block))?;
        Ok(CopyTimes { offload, load })
    }

    /// Answers one pull, and says which way the blocks went.
    async fn serve(&self, listener: &TcpListener) -> Result<&'static str> {
        let (stream, _) = listener.accept().await?;
        let (mut sender, pull) = Sender::accept(stream, &token(), IDENTITY).await?;
        let is_mapped = sender.offer(&pull, &self.cache).await?;
        for (hash, block) in pull.hashes.iter().zip(self.source.iter()) {
            sender.send_block(Origin::Reused, *hash, block).await?;
        }
        Ok(if is_mapped { "CUDA IPC" } else { "TCP" })
    }

    async fn pull(&self, port: u16, can_map: bool) -> Result<()> {
        let pull = Pull {
            hashes: self.hashes.clone(),
            can_map,
            ..Pull::default()
        };
        let mut targets = self.targets()?;
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        let mut receiver = Receiver::request(stream, &token(), IDENTITY, &pull).await?;
        receiver.consider_offer(&pull, &self.cache).await?;
        for (hash, block) in pull.hashes.iter().zip(&mut targets) {
            receiver.receive_block(*hash, block).await?;
        }
        self.verify(targets.into_iter())
    }
}

fn token() -> FleetToken {
    FleetToken::fixed("check")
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
    let serve = async {
        let mut ways = vec![prompt.serve(&listener).await?];
        if gpu.is_some() {
            ways.push(prompt.serve(&listener).await?);
        }
        anyhow::Ok(ways)
    };
    let ends = async {
        ensure!(second.wait().await?.success(), "the second process failed");
        Ok(())
    };
    let (ways, ()) = timeout(PATIENCE, async { tokio::try_join!(serve, ends) }).await??;
    println!(
        "ok    blocks reach a second process, by {}",
        ways.join(" and by ")
    );
    Ok(())
}

/// What the second process does. On a GPU it pulls a second time, offering to map the memory.
pub async fn pull(gpu: Option<&Arc<Gpu>>, port: u16) -> Result<()> {
    let prompt = Prompt::new(gpu, RAGGED)?;
    prompt.pull(port, false).await?;
    if gpu.is_some() {
        prompt.pull(port, true).await?;
    }
    Ok(())
}
