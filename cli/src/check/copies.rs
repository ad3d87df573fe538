//! Blocks through each tier and through a second process, by the paths that a worker uses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use baton_blocks::tiers::{Config, Level, Tiers};
use baton_blocks::transfer::{Origin, Pull, Receiver, Sender};
use baton_blocks::{BlockCache, Chain, OpenBlock, Place};
use baton_cuda::{Gpu, HostBuffer, Memory, Stream};
use baton_protocol::{BlockHash, FleetToken, Identity};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const IDENTITY: Identity = Identity([0; 32]);
const PATIENCE: Duration = Duration::from_secs(120);
/// A size that is no multiple of anything, and one of a model with eight billion parameters.
const RAGGED: Shape = Shape {
    blocks: 9,
    block_bytes: 70_002,
};
const LARGE: Shape = Shape {
    blocks: 256,
    block_bytes: 2 << 20,
};

#[derive(Clone, Copy)]
struct Shape {
    blocks: usize,
    block_bytes: usize,
}

struct Blocks {
    shape: Shape,
    gpu: Option<Arc<Gpu>>,
    pool: BlockCache,
    hashes: Vec<BlockHash>,
    source: Arc<Chain>,
}

fn content(hash: BlockHash, bytes: &mut [u8]) {
    fastrand::Rng::with_seed(hash.short()).fill(bytes);
}

impl Blocks {
    fn new(gpu: Option<&Arc<Gpu>>, shape: Shape) -> Result<Self> {
        let pool = BlockCache::at(
            gpu.map_or(Place::Host, Place::Gpu),
            2 * shape.blocks,
            shape.block_bytes,
            |_| {},
        )?;
        let hashes = BlockHash([0; 16]).chain(&vec![0; shape.blocks], 1);
        let mut source = Chain::default();
        for (mut block, hash) in pool
            .allocate(shape.blocks)
            .expect("the pool is new")
            .into_iter()
            .zip(&hashes)
        {
            content(*hash, block.bytes_mut());
            block.commit()?;
            source.push(block.seal(*hash));
        }
        Ok(Self {
            shape,
            gpu: gpu.cloned(),
            pool,
            hashes,
            source: Arc::new(source),
        })
    }

    /// The other half of the pool, wiped.
    fn targets(&self) -> Result<VecDeque<OpenBlock>> {
        let mut blocks = self
            .pool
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
        let (mut expected, mut buffer) = (vec![0; self.shape.block_bytes], Vec::new());
        for (block, hash) in blocks.zip(&self.hashes) {
            content(*hash, &mut expected);
            ensure!(
                block.seal_private().read(&mut buffer)? == expected,
                "a block's bytes differ"
            );
        }
        Ok(())
    }

    /// Gives the time of the offload and of the load.
    async fn through(&self, level: Level) -> Result<[Duration; 2]> {
        let (
            Shape {
                blocks,
                block_bytes,
            },
            folder,
        ) = (self.shape, tempfile::tempdir()?);
        let (host_blocks, disk) = (
            (level == Level::Host).then_some(blocks),
            (level == Level::Disk).then(|| (folder.path().into(), blocks)),
        );
        let tiers = Tiers::start(
            Config {
                identity: IDENTITY,
                block_bytes,
                gpu: self.gpu.clone(),
                host_blocks,
                disk,
                pool: None,
            },
            |_| {},
        )?;
        let mut times = [Duration::ZERO; 2];
        // The first round pays for fresh pages.
        for _ in 0..2 {
            tiers.begin_clear().clear(&[level]).await?;
            let (mut targets, started) = (self.targets()?, Instant::now());
            tiers.offload(&self.hashes, self.source.clone(), 0, Instant::now());
            while tiers.count_prefix(&self.hashes[blocks - 1..]) == 0 {
                ensure!(
                    started.elapsed() < PATIENCE,
                    "the {} tier did not take them: {:?}",
                    level.name(),
                    tiers.statuses()[0].problem
                );
                std::thread::sleep(Duration::from_micros(100));
            }
            times[0] = started.elapsed();
            let loaded = tiers
                .load(&self.hashes, 0, &mut targets, level, PATIENCE)
                .await;
            times[1] = started.elapsed() - times[0];
            self.verify(loaded.into_iter().map(|(_, block)| block))?;
        }
        Ok(times)
    }
}

fn token() -> FleetToken {
    FleetToken::fixed("check")
}

pub async fn round_trips(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let blocks = Blocks::new(gpu, RAGGED)?;
    for level in [Level::Host, Level::Disk] {
        blocks.through(level).await?;
        println!("ok    blocks come back from the {} tier", level.name());
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut second = tokio::process::Command::new(std::env::current_exe()?);
    second.args([
        "check",
        "--device",
        if gpu.is_some() { "cuda" } else { "cpu" },
        "--pull-from",
    ]);
    let mut second = second
        .arg(listener.local_addr()?.port().to_string())
        .kill_on_drop(true)
        .spawn()?;
    let serve = async {
        let mut ways = Vec::new();
        for _ in 0..1 + usize::from(gpu.is_some()) {
            let (mut sender, pull) =
                Sender::accept(listener.accept().await?.0, &token(), IDENTITY).await?;
            ways.push(if sender.offer(&pull, &blocks.pool).await? {
                "CUDA IPC"
            } else {
                "TCP"
            });
            for (hash, block) in pull.hashes.iter().zip(blocks.source.iter()) {
                sender.send_block(Origin::Reused, *hash, block).await?;
            }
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

pub async fn pull(gpu: Option<&Arc<Gpu>>, port: u16) -> Result<()> {
    let blocks = Blocks::new(gpu, RAGGED)?;
    for can_map in [false].into_iter().chain(gpu.map(|_| true)) {
        let (pull, mut targets) = (
            Pull {
                hashes: blocks.hashes.clone(),
                can_map,
                ..Pull::default()
            },
            blocks.targets()?,
        );
        let mut receiver = Receiver::request(
            TcpStream::connect(("127.0.0.1", port)).await?,
            &token(),
            IDENTITY,
            &pull,
        )
        .await?;
        receiver.consider_offer(&pull, &blocks.pool).await?;
        for (hash, block) in pull.hashes.iter().zip(&mut targets) {
            receiver.receive_block(*hash, block).await?;
        }
        blocks.verify(targets.into_iter())?;
    }
    Ok(())
}

pub async fn speeds(gpu: Option<&Arc<Gpu>>) -> Result<()> {
    let bytes = LARGE.blocks * LARGE.block_bytes;
    let (limit, limits) = match gpu {
        Some(gpu) => {
            let (stream, memory, mut host) = (
                Stream::new(gpu)?,
                Memory::new(gpu, bytes)?,
                HostBuffer::new(gpu, bytes)?,
            );
            (
                "one large pinned copy",
                [
                    fastest(|| stream.download(&memory, 0, &mut host))?,
                    fastest(|| stream.upload(&memory, 0, &host))?,
                ],
            )
        }
        None => {
            let (source, mut target) = (vec![1u8; bytes], vec![0; bytes]);
            let copy = || {
                std::hint::black_box(&mut target).copy_from_slice(&source);
                Ok(())
            };
            ("one large memcpy", [fastest(copy)?; 2])
        }
    };
    let times = Blocks::new(gpu, LARGE)?.through(Level::Host).await?;
    for ((what, time), limit_time) in ["offload to the host tier", "load from the host tier"]
        .into_iter()
        .zip(times)
        .zip(limits)
    {
        super::report_speed(
            what,
            bytes as f64 / time.as_secs_f64(),
            limit,
            bytes as f64 / limit_time.as_secs_f64(),
        );
    }
    Ok(())
}

fn fastest(mut work: impl FnMut() -> std::io::Result<()>) -> Result<Duration> {
    (0..3).try_fold(Duration::MAX, |best, _| {
        let started = Instant::now();
        work()?;
        Ok(best.min(started.elapsed()))
    })
}
