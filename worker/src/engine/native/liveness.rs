//! Every request ends, with the right answer, in any fleet and under any order of arrival.
//!
//! Each seed builds a random fleet of real schedulers, step loops, stores and tiers, which pull
//! from each other over loopback. Only the model is a toy, and the test itself plays the routers.
//! Leases never expire here, so no timer can hide a cycle of waits. `BATON_LIVENESS_SEEDS` makes a
//! longer run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_blocks::BlockCache;
use baton_crds::KvCache;
use baton_protocol::wire::{Finish, Output, Source};
use baton_protocol::{BlockHash, FleetToken, Identity, Ticket, Tokens};
use fastrand::Rng;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::executor::Executor;
use super::picking::Pick;
use super::step_loop::StepLoop;
use crate::command::{Command, Commands};
use crate::outputs::{Destination, Outbox, Outputs};
use crate::reporter::Reporter;
use crate::request::{Decode, Request, Work};
use crate::scheduler::toy_model::{self, BLOCK_SIZE, STEP_TIME, block_size};
use crate::scheduler::{Scheduler, Sequence, Settings, StepShape, StepTime};
use crate::stall_detector::StallDetector;
use crate::store::Store;
use crate::store::tiers::{self, BlockBytes};

const DEFAULT_SEEDS: u64 = 40;
const REQUESTS_PER_SEED: u64 = 60;
/// The longest request, prompt and output together, takes this many blocks.
const LONGEST_REQUEST_BLOCKS: usize = 14;
/// A seed takes about a second. This only bounds one that hangs.
const HANG_LIMIT: Duration = Duration::from_secs(60);
const ENDLESS_LEASE: Duration = Duration::from_secs(86_400);

struct ToyExecutor {
    is_stopped: Arc<AtomicBool>,
}

impl Executor for ToyExecutor {
    fn prepare(&mut self, _: &BlockCache) -> Result<StepTime> {
        Ok(STEP_TIME)
    }

    fn execute(
        &mut self,
        batch: Vec<&mut Sequence>,
        _: StepShape,
        _: &StallDetector,
    ) -> Result<Vec<Pick>> {
        ensure!(!self.is_stopped.load(Ordering::SeqCst), "the test is over");
        let tokens = batch.into_iter().filter_map(toy_model::compute);
        Ok(tokens
            .map(|token| Pick::Token {
                token,
                logprobs: None,
            })
            .collect())
    }
}

struct TestWorker {
    cache: BlockCache,
    store: Store,
    reporter: Reporter,
    outputs: Outputs,
    commands: Commands,
    transfer_address: String,
    is_stopped: Arc<AtomicBool>,
    _server: AbortOnDropHandle<()>,
    _disk: tempfile::TempDir,
}

impl TestWorker {
    /// Its cache holds from one to three of the longest requests.
    async fn start(random: &mut Rng) -> Self {
        let capacity = random.usize(LONGEST_REQUEST_BLOCKS..=3 * LONGEST_REQUEST_BLOCKS);
        let cache = BlockCache::new(capacity, BLOCK_SIZE, |_| {}).unwrap();
        let reporter = Reporter::default();
        let outputs = Outputs::default();
        let (commands, inbox) = Commands::channel();

        let identity = Identity([0; 32]);
        let disk = tempfile::tempdir().unwrap();
        let tier_spec = random_tiers(random, &disk);
        let config = tiers::config(&tier_spec, None, identity, BlockBytes::real(BLOCK_SIZE));
        let tiers = tiers::start(config.unwrap(), reporter.clone(), commands.clone()).unwrap();
        let token = FleetToken::fixed("test");
        let store = Store::new(
            cache.clone(),
            tiers.clone(),
            block_size(),
            identity,
            token,
            reporter.clone(),
        );
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let transfer_address = listener.local_addr().unwrap().to_string();
        let server = tokio::spawn(store.clone().serve(listener, commands.clone()));

        let settings = Settings {
            block_size: block_size(),
            chunk_tokens: Tokens(random.usize(4..64)),
            step_time: STEP_TIME,
        };
        let is_stopped = Arc::<AtomicBool>::default();
        let step_loop = StepLoop::new(
            Scheduler::new(cache.clone(), tiers, settings),
            Box::new(ToyExecutor {
                is_stopped: is_stopped.clone(),
            }),
            store.clone(),
            reporter.clone(),
            outputs.clone(),
            commands.clone(),
        );
        // Not one of the runtime's threads, which a failing test would wait for.
        let runtime = Handle::current();
        std::thread::spawn(move || {
            let _runtime = runtime.enter();
            step_loop.run(inbox)
        });
        Self {
            cache,
            store,
            reporter,
            outputs,
            commands,
            transfer_address,
            is_stopped,
            _server: AbortOnDropHandle::new(server),
            _disk: disk,
        }
    }

    async fn submit(&self, mut request: Request) -> Arc<Outbox> {
        let outbox = Arc::<Outbox>::default();
        let destination = Destination {
            outbox: outbox.clone(),
            span: tracing::Span::none(),
            evicted_prefix: Tokens(0),
        };
        self.outputs.open(request.ticket, destination).unwrap();
        if request.work.as_decode().is_none() {
            request.lease = Some(self.store.leases().open(request.ticket));
        }
        self.commands.send(Command::Submit(Box::new(request))).await;
        outbox
    }

    async fn cancel(&self, ticket: Ticket) {
        self.outputs.close(ticket);
        self.commands.send(Command::Cancel(ticket)).await;
    }

    /// The step loop ends with its next step.
    async fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        let work = Work::Decode(Decode::default());
        let root = BlockHash([0; 16]);
        self.submit(Request::new(
            Ticket(u64::MAX),
            vec![0],
            root,
            block_size(),
            work,
        ))
        .await;
    }
}

fn random_tiers(random: &mut Rng, disk: &tempfile::TempDir) -> KvCache {
    let mut spec = json!({});
    if random.u8(..3) == 0 {
        spec["host"] = json!(random.usize(4..80) * BLOCK_SIZE);
    }
    if random.u8(..4) == 0 {
        spec["disk"] = json!({"path": disk.path(), "size": "64Ki"});
    }
    serde_json::from_value(spec).unwrap()
}

struct TestFleet {
    prefill_workers: Vec<TestWorker>,
    decode_workers: Vec<TestWorker>,
}

impl TestFleet {
    async fn start(random: &mut Rng) -> Self {
        let mut fleet = Self {
            prefill_workers: Vec::new(),
            decode_workers: Vec::new(),
        };
        for _ in 0..random.usize(0..=3) {
            fleet.prefill_workers.push(TestWorker::start(random).await);
        }
        for _ in 0..random.usize(1..=3) {
            fleet.decode_workers.push(TestWorker::start(random).await);
        }
        fleet
    }

    fn workers(&self) -> Vec<&TestWorker> {
        self.prefill_workers
            .iter()
            .chain(&self.decode_workers)
            .collect()
    }

    /// Does what a router does with one request, and checks the answer unless it hangs up.
    async fn serve(&self, ticket: Ticket, mut random: Rng) {
        let prompt = random_prompt(&mut random);
        let max_tokens = random.usize(1..=LONGEST_REQUEST_BLOCKS * BLOCK_SIZE - prompt.len());
        let tenant = random.u8(..3);
        let request = |work| {
            let root = BlockHash([tenant / 2; 16]);
            let mut request = Request::new(ticket, prompt.clone(), root, block_size(), work);
            request.tenant = tenant.to_string();
            request.standing.is_batch = tenant == 2;
            request
        };
        let decode_worker = random.choice(&self.decode_workers).unwrap();
        let mut prefill_worker = None;
        if random.u8(..5) > 0 {
            prefill_worker = random.choice(&self.prefill_workers);
        }
        let mut peer = None;
        if random.u8(..3) == 0 {
            peer = Some(Source {
                address: random
                    .choice(self.workers())
                    .unwrap()
                    .transfer_address
                    .clone(),
                blocks: random.u32(1..10),
                ..Source::default()
            });
        }

        // The pauses make workers see requests in different orders, as under several routers.
        if let Some(worker) = prefill_worker {
            let mut prefill = request(Work::Prefill {
                lease_duration: ENDLESS_LEASE,
            });
            prefill.peer = peer.take();
            sleep(Duration::from_millis(random.u64(..10))).await;
            worker.submit(prefill).await;
        }
        let mut decode = request(Work::Decode(Decode {
            max_tokens: max_tokens as u32,
            prefill: prefill_worker.map(|worker| Source {
                address: worker.transfer_address.clone(),
                lease: ticket.0,
                ..Source::default()
            }),
            ..Decode::default()
        }));
        decode.peer = peer;
        sleep(Duration::from_millis(random.u64(..10))).await;
        let outbox = decode_worker.submit(decode).await;

        let answer = read_answer(&outbox, ticket, prefill_worker);
        let outcome = if random.u8(..6) == 0 {
            timeout(Duration::from_millis(random.u64(..20)), answer)
                .await
                .ok()
        } else {
            Some(answer.await)
        };
        if let Some(tokens) = outcome {
            assert_eq!(tokens, toy_model::expected_answer(&prompt, max_tokens));
            return;
        }
        decode_worker.cancel(ticket).await;
        if let Some(worker) = prefill_worker {
            worker.cancel(ticket).await;
        }
    }

    async fn until_nothing_is_held(&self) {
        while self.workers().iter().any(|worker| worker.cache.held() > 0) {
            sleep(Duration::from_millis(2)).await;
        }
    }
}

/// One of four prefixes, or part of it, and then tokens of its own.
fn random_prompt(random: &mut Rng) -> Vec<u32> {
    let family = random.u32(..4);
    let shared = random.choice([0, 15, 28, 28]).unwrap();
    let mut prompt: Vec<u32> = (0..shared).map(|position| family * 50 + position).collect();
    prompt.extend((0..random.usize(1..16)).map(|_| random.u32(..256)));
    prompt
}

/// Like a router, it releases the prefill at the first token.
async fn read_answer(
    outbox: &Outbox,
    ticket: Ticket,
    mut prefill_worker: Option<&TestWorker>,
) -> Vec<u32> {
    let mut answer = Output::default();
    while answer.finish() == Finish::None {
        for output in outbox.next_batch().await.outputs {
            answer.absorb(output);
        }
        if let Some(worker) = prefill_worker {
            worker.cancel(ticket).await;
            prefill_worker = None;
        }
    }
    answer.tokens
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_request_ends_with_the_right_answer_and_nothing_stays_held() {
    let seeds = match std::env::var("BATON_LIVENESS_SEEDS") {
        Ok(seeds) => seeds.parse().unwrap(),
        Err(_) => DEFAULT_SEEDS,
    };
    let mut received_blocks = 0;
    let mut offloaded_blocks = 0;
    let mut preemptions = 0;
    for seed in 0..seeds {
        let mut random = Rng::with_seed(seed);
        let fleet = TestFleet::start(&mut random).await;
        let requests =
            (1..=REQUESTS_PER_SEED).map(|ticket| fleet.serve(Ticket(ticket), random.fork()));
        let served = timeout(HANG_LIMIT, futures::future::join_all(requests)).await;
        assert!(served.is_ok(), "with seed {seed}, requests never ended");
        let released = timeout(HANG_LIMIT, fleet.until_nothing_is_held()).await;
        assert!(released.is_ok(), "with seed {seed}, blocks stayed held");

        for worker in fleet.workers() {
            let report = worker.reporter.collect();
            let totals = report.engine_load.totals.unwrap_or_default();
            assert_eq!(
                totals.abandoned_leases, 0,
                "seed {seed} needed the backstop"
            );
            received_blocks += report.block_totals.received;
            offloaded_blocks += report.block_totals.offloaded;
            preemptions += totals.preemptions;
            worker.stop().await;
        }
    }
    // Otherwise the fleets were too idle or too roomy to prove anything.
    assert!(received_blocks > 10 * seeds);
    assert!(offloaded_blocks > 10 * seeds);
    assert!(preemptions > seeds);
}
