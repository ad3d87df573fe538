//! Pulls between two stores, over loopback.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use baton_blocks::tiers::Config;
use baton_blocks::transfer::{Origin, Pull, Sender, Stripe};
use baton_blocks::{BlockSink, BlockSource};
use baton_protocol::wire::Source;
use baton_protocol::{BlockHash, Blocks, Ticket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::*;
use crate::command::{Command, Commands};
use crate::fetch::Fetch;

const IDENTITY: Identity = Identity([1; 32]);
const TICKET: Ticket = Ticket(7);
const BLOCK_SIZE: usize = 16;
const SMALL_BLOCK_BYTES: usize = 64;
const LARGE_BLOCK_BYTES: usize = 1 << 20;
/// Of large blocks, enough for three connections.
const BLOCKS: usize = 70;

fn token() -> FleetToken {
    FleetToken::fixed("test")
}

fn hashes() -> Vec<BlockHash> {
    BlockHash([0; 16]).chain(&[0; BLOCKS], 1)
}

fn content(index: usize, block_bytes: usize) -> Vec<u8> {
    vec![index as u8 + 1; block_bytes]
}

fn store(capacity: usize, block_bytes: usize) -> Store {
    Store::new(
        BlockCache::new(capacity, block_bytes, |_| {}).unwrap(),
        Tiers::default(),
        BlockSize::new(BLOCK_SIZE).unwrap(),
        IDENTITY,
        token(),
        Reporter::default(),
    )
}

async fn listen() -> (TcpListener, Source) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let source = Source {
        address: listener.local_addr().unwrap().to_string(),
        lease: TICKET.0,
        ..Source::default()
    };
    (listener, source)
}

/// Also gives what the store tells its engine.
async fn serve(store: &Store) -> (Source, mpsc::Receiver<Command>) {
    let (listener, source) = listen().await;
    let (commands, inbox) = Commands::channel();
    tokio::spawn(store.clone().serve(listener, commands));
    (source, inbox)
}

/// An external engine's memory, on either side of a pull.
#[derive(Default)]
struct Engine {
    block_bytes: usize,
    /// How many blocks it can lend.
    computed: usize,
    delay_per_copy: Duration,
    copies: AtomicUsize,
    written: Mutex<Vec<usize>>,
}

impl Engine {
    fn begin_copy(&self) {
        self.copies.fetch_add(1, SeqCst);
        std::thread::sleep(self.delay_per_copy);
    }
}

impl BlockSource for Engine {
    fn count(&self) -> usize {
        self.computed
    }

    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> io::Result<()> {
        self.begin_copy();
        for (index, target) in targets {
            assert!(index < self.computed);
            target.copy_from_slice(&content(index, self.block_bytes));
        }
        Ok(())
    }
}

impl BlockSink for Engine {
    fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    fn write_all(&self, sources: Vec<(usize, &[u8])>) -> io::Result<()> {
        self.begin_copy();
        for (index, bytes) in sources {
            if bytes == content(index, self.block_bytes) {
                self.written.lock().push(index);
            }
        }
        Ok(())
    }
}

fn engine(block_bytes: usize, computed: usize) -> Engine {
    Engine {
        block_bytes,
        computed,
        ..Engine::default()
    }
}

/// Gives the blocks that are present afterwards.
async fn hand_over(decode: &Store, prefill: Source, found: usize, sink: Arc<Engine>) -> usize {
    let mut fetch = Fetch::with_sink(hashes(), Blocks(found), sink);
    fetch.prefill = Some(prefill);
    decode.fill(&mut fetch).await;
    fetch.present().0
}

#[tokio::test]
async fn a_large_hand_over_follows_its_prefill_in_stripes_and_then_ends_the_lease() {
    let prefill = store(0, LARGE_BLOCK_BYTES);
    let (source, mut commands) = serve(&prefill).await;
    let lease = prefill.leases().open(TICKET);
    lease.lend(&hashes(), Arc::new(engine(LARGE_BLOCK_BYTES, 30)));
    let sink = Arc::new(engine(LARGE_BLOCK_BYTES, 0));
    let decode = store(0, LARGE_BLOCK_BYTES);
    let complete_prefill = async {
        // The first stripe has all of its blocks, and ends without ending the lease.
        assert!(matches!(commands.recv().await, Some(Command::Wake)));
        lease.lend(&hashes(), Arc::new(engine(LARGE_BLOCK_BYTES, BLOCKS)));
    };
    let pulling = hand_over(&decode, source, 1, sink.clone());
    let (present, ()) = tokio::join!(pulling, complete_prefill);

    assert_eq!(present, BLOCKS);
    let mut written = sink.written.lock().clone();
    written.sort_unstable();
    assert_eq!(written, Vec::from_iter(1..BLOCKS));
    assert!(sink.copies.load(SeqCst) <= 4, "it copies in batches");
    while !matches!(commands.recv().await.unwrap(), Command::Pulled(TICKET)) {}
}

#[tokio::test]
async fn a_large_pull_keeps_the_blocks_before_the_first_that_is_missing() {
    const CACHED: usize = 40;
    let peer = store(CACHED, LARGE_BLOCK_BYTES);
    for (index, mut block) in peer
        .device
        .allocate(CACHED)
        .unwrap()
        .into_iter()
        .enumerate()
    {
        block.write(&content(index, LARGE_BLOCK_BYTES)).unwrap();
        block.seal(hashes()[index]);
    }
    let (mut source, _commands) = serve(&peer).await;
    source.lease = 0;
    let puller = store(BLOCKS, LARGE_BLOCK_BYTES);
    let empty = puller.device.allocate(BLOCKS).unwrap();
    let mut fetch = Fetch::new(hashes(), Blocks(0), empty.into());

    assert!(puller.pull(&mut fetch, &source, Blocks(BLOCKS), None).await);
    assert_eq!(fetch.filled.len(), CACHED);
    assert_eq!(fetch.empty.len(), BLOCKS - CACHED);
    for (index, block) in fetch.filled.iter_mut().enumerate() {
        assert!(block.bytes_mut() == content(index, LARGE_BLOCK_BYTES));
    }
}

#[tokio::test]
async fn a_pull_from_a_peers_host_tier_comes_in_large_batches() {
    let config = Config {
        identity: IDENTITY,
        block_bytes: LARGE_BLOCK_BYTES,
        gpu: None,
        host_blocks: Some(BLOCKS),
        disk: None,
        shared_pool: None,
    };
    let mut peer = store(0, LARGE_BLOCK_BYTES);
    peer.tiers = Tiers::start(config, |_| {}).unwrap();
    let computed = Arc::new(engine(LARGE_BLOCK_BYTES, BLOCKS));
    peer.tiers
        .offload(&hashes(), computed, 0, &Default::default(), Instant::now());
    while peer.tiers.count_prefix(&hashes()) < BLOCKS {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let (mut source, _commands) = serve(&peer).await;
    source.lease = 0;

    let sink = Arc::new(engine(LARGE_BLOCK_BYTES, 0));
    let puller = store(0, LARGE_BLOCK_BYTES);
    assert_eq!(hand_over(&puller, source, 0, sink.clone()).await, BLOCKS);
    assert_eq!(sink.written.lock().len(), BLOCKS);
    assert_eq!(sink.copies.load(SeqCst), 3);
}

/// The socket reads a stripe's blocks where they lie, long after they were given to it.
#[tokio::test]
async fn a_stripe_holds_its_blocks_until_the_receiver_has_read_them() {
    let peer = store(1, SMALL_BLOCK_BYTES);
    peer.device.allocate(1).unwrap().remove(0).seal(hashes()[0]);
    let (source, mut commands) = serve(&peer).await;
    let pull = Pull {
        hashes: hashes()[..1].to_vec(),
        stripe: Some(Stripe {
            number: 0,
            of: 1,
            run_blocks: 1,
        }),
        ..Pull::default()
    };
    let connecting = peer.endpoint.peer(&source.address, IDENTITY);
    let mut receiver = connecting.connect(&pull).await.unwrap();
    let mut bytes = [0; SMALL_BLOCK_BYTES];
    receiver.receive(hashes()[0], &mut bytes).await.unwrap();
    assert_eq!(peer.device.held(), 1);

    drop(receiver);
    commands.recv().await.unwrap();
    assert_eq!(peer.device.held(), 0);
}

/// As the first release does: it refuses a flag that it does not know, and announces no batches.
async fn answer_as_first_release(mut stream: TcpStream) {
    const REQUEST_BYTES: usize = 84;
    const REFUSAL: u8 = 5;
    let mut request = [0; REQUEST_BYTES];
    while stream.peek(&mut request).await.unwrap() < REQUEST_BYTES {}
    let skip = u32::from_le_bytes(*request.last_chunk().unwrap()) & !(0b11 << 30);
    if skip as usize > BLOCKS {
        stream.read_exact(&mut request).await.unwrap();
        let _ = stream.write_all(&[&[REFUSAL][..], &[0; 31]].concat()).await;
        return;
    }
    let (mut sender, pull) = Sender::accept(stream, &token(), IDENTITY).await.unwrap();
    for (index, hash) in pull.hashes.iter().enumerate() {
        let bytes = content(index, LARGE_BLOCK_BYTES);
        sender.send(Origin::Fresh, *hash, &bytes).await.unwrap();
    }
}

#[tokio::test]
async fn a_worker_that_refuses_stripes_is_asked_again_on_one_connection() {
    let (listener, source) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(answer_as_first_release(stream));
        }
    });
    let sink = Arc::new(engine(LARGE_BLOCK_BYTES, 0));
    let decode = store(0, LARGE_BLOCK_BYTES);
    assert_eq!(hand_over(&decode, source, 0, sink.clone()).await, BLOCKS);
    assert_eq!(*sink.written.lock(), Vec::from_iter(0..BLOCKS));
}

#[tokio::test]
async fn the_learned_rate_includes_the_copy_on_either_side() {
    const DELAY: Duration = Duration::from_millis(100);
    for (sender_delay, receiver_delay) in [(DELAY, Duration::ZERO), (Duration::ZERO, DELAY)] {
        let prefill = store(0, SMALL_BLOCK_BYTES);
        let (source, _commands) = serve(&prefill).await;
        let lease = prefill.leases().open(TICKET);
        let delayed = |delay_per_copy| Engine {
            delay_per_copy,
            ..engine(SMALL_BLOCK_BYTES, BLOCKS)
        };
        lease.lend(&hashes(), Arc::new(delayed(sender_delay)));
        let decode = store(0, SMALL_BLOCK_BYTES);
        decode.reporter.set_transfer_token_seconds(0.0);
        hand_over(&decode, source, 0, Arc::new(delayed(receiver_delay))).await;

        // One transfer moves the estimate a quarter of the way.
        let tokens = (BLOCKS * BLOCK_SIZE) as f64;
        let learned = Duration::from_secs_f64(decode.reporter.transfer_token_seconds() * tokens);
        assert!(learned >= DELAY / 5, "{learned:?}");
    }
}
