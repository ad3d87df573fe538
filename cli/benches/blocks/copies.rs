//! The worker's own copy paths, with verification on. Each limit has as many threads as the path.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_blocks::tiers::{Config, DISK_SUBFOLDER, DiskConfig, Level, READ_THREADS, Tiers};
use baton_blocks::transfer::MAX_CONNECTIONS_PER_PULL;
use baton_blocks::{BlockCache, Chain, Destination, OpenBlock, SealedBlock};
use baton_check::transfer::{IDENTITY, Served, endpoint, pull_all, serve};
use baton_e2e::median;
use baton_protocol::BlockHash;

/// SmolLM2's, and far more of them than the CPU's caches hold.
const BLOCK_BYTES: usize = 368_640;
const BLOCKS: usize = 1500;
const ROUNDS: usize = 25;

struct Prompt {
    cache: BlockCache,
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
            cache,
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
            &Default::default(),
            Instant::now(),
        );
        let all_are_stored = async || (tiers.count_prefix(&self.hashes) == BLOCKS).then_some(());
        baton_e2e::eventually("all are stored", all_are_stored).await;
        tiers
    }

    async fn load(&mut self, tiers: &Tiers) {
        let destination = Destination::Blocks(&mut self.target);
        let recompute = Duration::from_secs(1);
        let loading = tiers.load(&self.hashes, 0, destination, Level::Disk, recompute);
        assert_eq!(loading.await.len(), BLOCKS);
    }

    /// Cuts the targets into equal runs. `fill` gets each on a thread of its own, with the index of
    /// its first block and the sources.
    fn fill_on_threads(
        &mut self,
        threads: usize,
        fill: impl Fn(usize, &mut [OpenBlock], &Chain) + Sync,
    ) {
        let per_thread = BLOCKS.div_ceil(threads);
        let runs = self.target.make_contiguous().chunks_mut(per_thread);
        let fill = |first, run| fill(first, run, &self.source);
        std::thread::scope(|scope| {
            for (number, run) in runs.enumerate() {
                scope.spawn(move || fill(number * per_thread, run));
            }
        });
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

/// Both have the same connections, and one thread per end of each.
pub async fn transfer() {
    const CONNECTIONS: usize = MAX_CONNECTIONS_PER_PULL;
    let mut blocks = Prompt::new();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2 * CONNECTIONS)
        .enable_all()
        .build()
        .unwrap();
    let endpoint = endpoint(None);
    let served = Served::Cached {
        cache: blocks.cache.clone(),
        blocks: Arc::new(blocks.source.clone()),
    };
    let listening = runtime.spawn(tokio::net::TcpListener::bind("127.0.0.1:0"));
    let listener = listening.await.unwrap().unwrap();
    let port = listener.local_addr().unwrap().port();
    runtime.spawn(serve(listener, endpoint.clone(), served));
    let ours = async |blocks: &mut Prompt| {
        let endpoint = endpoint.clone();
        let hashes = blocks.hashes.clone();
        let mut target = std::mem::take(&mut blocks.target);
        let pulling = runtime.spawn(async move {
            let destination = Destination::Blocks(&mut target);
            let pulled = pull_all(&endpoint, port, &hashes, destination, false).await;
            pulled.map(|_| target)
        });
        blocks.target = pulling.await.unwrap().unwrap();
    };
    let raw = |blocks: &mut Prompt| {
        blocks.fill_on_threads(CONNECTIONS, |first, targets, sources| {
            send_raw(&sources[first..first + targets.len()], targets);
        });
    };
    compare(
        "Transfer, against raw loopback TCP",
        &mut blocks,
        || {},
        ours,
        raw,
    )
    .await;
    runtime.shutdown_background();
}

/// Over a new connection, from a new thread.
fn send_raw(sources: &[SealedBlock], targets: &mut [OpenBlock]) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut receiving = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut sending, _) = listener.accept().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for block in sources {
                sending.write_all(block.bytes()).unwrap();
            }
        });
        for block in targets {
            receiving.read_exact(block.bytes_mut()).unwrap();
        }
    });
}

pub async fn host() {
    let mut blocks = Prompt::new();
    let tiers = blocks.stored(Some(BLOCKS), None).await;
    let memcpy = |blocks: &mut Prompt| {
        blocks.fill_on_threads(READ_THREADS, |first, targets, sources| {
            for (target, source) in targets.iter_mut().zip(&sources[first..]) {
                target.bytes_mut().copy_from_slice(source.bytes());
            }
        });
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
    File::open(&path).unwrap().sync_all().unwrap();
    let ours = async |blocks: &mut Prompt| blocks.load(&tiers).await;
    let plain = |blocks: &mut Prompt| {
        blocks.fill_on_threads(READ_THREADS, |first, targets, _| {
            let file = File::open(&path).unwrap();
            for (index, block) in (first..).zip(targets) {
                let offset = (index * BLOCK_BYTES) as u64;
                file.read_exact_at(block.bytes_mut(), offset).unwrap();
            }
        });
    };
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
