//! The worker's own copy paths, with verification on.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_blocks::tiers::{Config, DISK_SUBFOLDER, DiskConfig, Level, Tiers};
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

struct Prompt {
    hashes: Vec<BlockHash>,
    source: Chain,
    target: VecDeque<OpenBlock>,
}

impl Prompt {
    fn new() -> Self {
        let cache = BlockCache::new(2 * BLOCKS, BLOCK_BYTES, |_| {}).unwrap();
        let mut blocks = cache.allocate(2 * BLOCKS).unwrap();
        for block in &mut blocks {
            fastrand::fill(block.bytes_mut());
        }
        let target = blocks.split_off(BLOCKS).into();
        let hashes = BlockHash([0; 16]).chain(&[0; BLOCKS], 1);
        let source = blocks
            .into_iter()
            .zip(&hashes)
            .map(|(block, hash)| block.seal(*hash))
            .collect();
        Self {
            hashes,
            source,
            target,
        }
    }

    async fn stored(&self, host_blocks: Option<usize>, disk: Option<DiskConfig>) -> Tiers {
        let config = Config {
            identity: IDENTITY,
            block_bytes: BLOCK_BYTES,
            gpu: None,
            host_blocks,
            disk,
            shared_pool: None,
        };
        let tiers = Tiers::start(config, |_| {}).unwrap();
        tiers.offload(
            &self.hashes,
            Arc::new(self.source.clone()),
            0,
            Instant::now(),
        );
        let all_are_stored = async || (tiers.count_prefix(&self.hashes) == BLOCKS).then_some(());
        baton_e2e::eventually("all are stored", all_are_stored).await;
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
        for block in &mut self.target {
            source.read_exact(block.bytes_mut()).unwrap();
        }
    }
}

/// The two take turns. Each figure is a median.
async fn compare(
    what: &str,
    blocks: &mut Prompt,
    prepare: impl Fn(),
    ours: impl AsyncFn(&mut Prompt),
    limit: impl Fn(&mut Prompt),
) {
    let speed_since = |started: Instant| {
        let gigabytes = (BLOCKS * BLOCK_BYTES) as f64 / 1e9;
        gigabytes / started.elapsed().as_secs_f64()
    };
    let mut our_speeds = Vec::new();
    let mut limit_speeds = Vec::new();
    for _ in 0..ROUNDS {
        prepare();
        let started = Instant::now();
        ours(blocks).await;
        our_speeds.push(speed_since(started));

        prepare();
        let started = Instant::now();
        limit(blocks);
        limit_speeds.push(speed_since(started));
    }
    let ours = median(our_speeds);
    let limit = median(limit_speeds);
    println!(
        "{what}: {ours:.2} GB/s against {limit:.2}, {:.2}×",
        ours / limit
    );
}

pub async fn transfer() {
    let ours = async |blocks: &mut Prompt| {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let source = blocks.source.clone();
        let stream = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        tokio::spawn(async move {
            let (stream, _) = listener.accept().await.unwrap();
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
    let raw = |blocks: &mut Prompt| {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let source = blocks.source.clone();
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            for block in source.iter() {
                stream.write_all(block.bytes()).unwrap();
            }
        });
        blocks.read_from(stream);
    };
    compare(
        "Transfer, against raw loopback TCP",
        &mut Prompt::new(),
        || {},
        ours,
        raw,
    )
    .await;
}

pub async fn host() {
    let mut blocks = Prompt::new();
    let tiers = blocks.stored(Some(BLOCKS), None).await;
    let memcpy = |Prompt { source, target, .. }: &mut Prompt| {
        for (target, source) in target.iter_mut().zip(source.iter()) {
            target.bytes_mut().copy_from_slice(source.bytes());
        }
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
    let mut blocks = Prompt::new();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let disk = DiskConfig {
        folder: folder.path().into(),
        capacity: BLOCKS,
    };
    let tiers = blocks.stored(None, Some(disk)).await;
    let path = folder
        .path()
        .join(DISK_SUBFOLDER)
        .join(format!("{}-0.blocks", IDENTITY.name()));
    std::fs::File::open(&path).unwrap().sync_all().unwrap();
    let ours = async |blocks: &mut Prompt| blocks.load(&tiers).await;
    let plain = |blocks: &mut Prompt| blocks.read_from(std::fs::File::open(&path).unwrap());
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
