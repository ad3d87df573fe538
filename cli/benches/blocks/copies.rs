//! The worker's own copy paths, with verification on.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use baton_blocks::tiers::{Config, DISK_SUBFOLDER, Level, Tiers};
use baton_blocks::transfer::{Origin, Pull, Receiver, Sender};
use baton_blocks::{BlockCache, Chain, OpenBlock};
use baton_e2e::{Fleet, median};
use baton_protocol::{BlockHash, Identity};
use tokio::net::{TcpListener, TcpStream};

/// SmolLM2's, and far more of them than the CPU's caches hold.
const BLOCK_BYTES: usize = 368_640;
const BLOCKS: usize = 1500;
const ROUNDS: usize = 25;
const IDENTITY: Identity = Identity([1; 32]);

struct Blocks {
    hashes: Vec<BlockHash>,
    source: Chain,
    target: VecDeque<OpenBlock>,
    pool: BlockCache,
}

impl Blocks {
    fn new() -> Self {
        let pool = BlockCache::new(2 * BLOCKS, BLOCK_BYTES, |_| {}).unwrap();
        let mut blocks = pool.allocate(2 * BLOCKS).unwrap();
        blocks
            .iter_mut()
            .for_each(|block| fastrand::fill(block.bytes_mut()));
        let (target, hashes) = (
            blocks.split_off(BLOCKS).into(),
            BlockHash([0; 16]).chain(&[0; BLOCKS], 1),
        );
        let source = blocks
            .into_iter()
            .zip(&hashes)
            .map(|(block, hash)| block.seal(*hash))
            .collect();
        Self {
            hashes,
            source,
            target,
            pool,
        }
    }

    async fn stored(&self, host_blocks: Option<usize>, disk: Option<&Path>) -> Tiers {
        let disk = disk.map(|folder| (folder.to_owned(), BLOCKS));
        let config = Config {
            identity: IDENTITY,
            block_bytes: self.pool.block_bytes(),
            gpu: None,
            host_blocks,
            disk,
            pool: None,
        };
        let tiers = Tiers::start(config, |_| {}).unwrap();
        tiers.offload(
            &self.hashes,
            std::sync::Arc::new(self.source.clone()),
            0,
            Instant::now(),
        );
        baton_e2e::eventually("all are stored", async || {
            (tiers.count_prefix(&self.hashes) == BLOCKS).then_some(())
        })
        .await;
        tiers
    }

    async fn load(&mut self, tiers: &Tiers) {
        let loaded = tiers
            .load(
                &self.hashes,
                0,
                &mut self.target,
                Level::Disk,
                Duration::from_secs(1),
            )
            .await;
        self.target = loaded.into_iter().map(|(_, block)| block).collect();
        assert_eq!(self.target.len(), BLOCKS);
    }

    fn read_from(&mut self, mut source: impl Read) {
        self.target
            .iter_mut()
            .for_each(|block| source.read_exact(block.bytes_mut()).unwrap());
    }
}

/// The two take turns. Each figure is a median.
async fn compare(
    what: &str,
    blocks: &mut Blocks,
    prepare: impl Fn(),
    ours: impl AsyncFn(&mut Blocks),
    limit: impl Fn(&mut Blocks),
) {
    let mut speeds = [Vec::new(), Vec::new()];
    for round in 0..2 * ROUNDS {
        prepare();
        let started = Instant::now();
        if round % 2 == 0 {
            ours(blocks).await
        } else {
            limit(blocks)
        }
        speeds[round % 2]
            .push((BLOCKS * BLOCK_BYTES) as f64 / 1e9 / started.elapsed().as_secs_f64());
    }
    let [ours, limit] = speeds.map(median);
    println!(
        "{what}: {ours:.2} GB/s against {limit:.2}, {:.2}×",
        ours / limit
    );
}

pub async fn transfer() {
    let ours = async |blocks: &mut Blocks| {
        let (listener, source) = (
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
            blocks.source.clone(),
        );
        let stream = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        tokio::spawn(async move {
            let stream = listener.accept().await.unwrap().0;
            stream.set_nodelay(true).unwrap();
            let (mut sender, pull) = Sender::accept(stream, &Fleet::token(), IDENTITY)
                .await
                .unwrap();
            for (hash, block) in pull.hashes.iter().zip(source.iter()) {
                sender
                    .send(Origin::Reused, *hash, block.bytes())
                    .await
                    .unwrap();
            }
        });
        let pull = Pull {
            hashes: blocks.hashes.clone(),
            ..Pull::default()
        };
        // On the runtime's threads, as in a worker.
        let mut target = std::mem::take(&mut blocks.target);
        let receiving = tokio::spawn(async move {
            let mut receiver = Receiver::request(stream, &Fleet::token(), IDENTITY, &pull)
                .await
                .unwrap();
            for (hash, block) in pull.hashes.iter().zip(&mut target) {
                receiver.receive(*hash, block.bytes_mut()).await.unwrap();
            }
            target
        });
        blocks.target = receiving.await.unwrap();
    };
    let raw = |blocks: &mut Blocks| {
        let (listener, source) = (
            std::net::TcpListener::bind("127.0.0.1:0").unwrap(),
            blocks.source.clone(),
        );
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            source
                .iter()
                .for_each(|block| stream.write_all(block.bytes()).unwrap());
        });
        blocks.read_from(stream);
    };
    compare(
        "Transfer, against raw loopback TCP",
        &mut Blocks::new(),
        || {},
        ours,
        raw,
    )
    .await;
}

pub async fn host() {
    let mut blocks = Blocks::new();
    let tiers = blocks.stored(Some(BLOCKS), None).await;
    let memcpy = |Blocks { source, target, .. }: &mut Blocks| {
        target
            .iter_mut()
            .zip(source.iter())
            .for_each(|(target, source)| target.bytes_mut().copy_from_slice(source.bytes()));
    };
    compare(
        "Host loads, against memcpy",
        &mut blocks,
        || {},
        async |blocks| blocks.load(&tiers).await,
        memcpy,
    )
    .await;
}

pub async fn disk() {
    let (mut blocks, folder) = (
        Blocks::new(),
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    );
    let tiers = blocks.stored(None, Some(folder.path())).await;
    let path = folder
        .path()
        .join(DISK_SUBFOLDER)
        .join(format!("{}-0.blocks", IDENTITY.name()));
    std::fs::File::open(&path).unwrap().sync_all().unwrap();
    let ours = async |blocks: &mut Blocks| blocks.load(&tiers).await;
    let plain = |blocks: &mut Blocks| blocks.read_from(std::fs::File::open(&path).unwrap());
    compare(
        "Disk loads from the page cache, against plain reads",
        &mut blocks,
        || {},
        ours,
        plain,
    )
    .await;
    let evict = || {
        let arguments = [
            &format!("if={}", path.display()),
            "iflag=nocache",
            "count=0",
            "status=none",
        ];
        assert!(
            Command::new("dd")
                .args(arguments)
                .status()
                .unwrap()
                .success()
        );
    };
    compare(
        "Disk loads from the device, against plain reads",
        &mut blocks,
        evict,
        ours,
        plain,
    )
    .await;
}
