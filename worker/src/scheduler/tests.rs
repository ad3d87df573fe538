//! The scheduler drives a toy engine whose "KV" for a position is a digest of the tokens up to it, read
//! from the blocks. A wrong, stale or misplaced block therefore changes the output.

use baton_protocol::wire::{Decode, Prefill};
use hashbrown::HashMap;

use super::*;

const BLOCK_SIZE: usize = 4;
const ROOT: BlockHash = BlockHash([0; 16]);

fn mix(sum: u8, token: u32) -> u8 {
    sum.rotate_left(3).wrapping_mul(37) ^ token as u8
}

fn expected(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    let mut cells = Vec::new();
    while tokens.len() < prompt.len() + count {
        cells.push(mix(
            cells
                .iter()
                .fold(0, |sum: u8, cell| sum.wrapping_add(*cell)),
            tokens[cells.len()],
        ));
        if cells.len() == tokens.len() {
            tokens.push(cells[cells.len() - 1].into());
        }
    }
    tokens.split_off(prompt.len())
}

struct Rig {
    scheduler: Scheduler,
    pool: BlockCache,
    answers: HashMap<u64, Output>,
    now: Instant,
}

impl Rig {
    fn new(capacity: usize, chunk_tokens: usize) -> Self {
        let pool = BlockCache::new(capacity, BLOCK_SIZE, |_| {}).unwrap();
        let step_time = StepTime {
            step: 1.0,
            token: 1.0,
            context_token: 1.0,
        };
        let scheduler = Scheduler::new(
            pool.clone(),
            Tiers::default(),
            Settings {
                block_size: BLOCK_SIZE,
                chunk_tokens,
                step_time,
            },
        );
        Self {
            scheduler,
            pool,
            answers: HashMap::new(),
            now: Instant::now(),
        }
    }

    fn submit(&mut self, ticket: u64, prompt: &[u32], work: Work) {
        let hashes = ROOT.chain(prompt, BLOCK_SIZE);
        self.scheduler.submit(Request {
            ticket,
            prompt: prompt.to_vec(),
            root: ROOT,
            hashes,
            work,
            peer: None,
            lease: None,
            guide: None,
        });
    }

    fn step(&mut self) -> Option<StepShape> {
        let shape = self.scheduler.plan(self.now)?;
        let sampled: Vec<u32> = self.scheduler.batch().filter_map(compute).collect();
        for output in self.scheduler.complete(&sampled, self.now) {
            let answer = self.answers.entry(output.ticket).or_insert(Output {
                reuse: output.reuse,
                ..Output::default()
            });
            answer.tokens.extend(output.tokens);
            answer.finish = output.finish;
        }
        Some(shape)
    }

    fn run(&mut self) {
        assert!(
            (0..10_000).any(|_| self.step().is_none()),
            "the scheduler never came to rest"
        );
    }

    fn load(&self) -> Load {
        let mut load = Load::default();
        self.scheduler.report(&mut load);
        load
    }
}

fn compute(sequence: &mut Sequence) -> Option<u32> {
    let mut cells: Vec<u8> = sequence
        .sealed
        .iter()
        .flat_map(|block| block.bytes())
        .copied()
        .collect();
    cells.extend(
        sequence
            .open
            .iter_mut()
            .flat_map(|block| block.bytes_mut().to_vec()),
    );
    cells.truncate(sequence.computed);
    for position in sequence.computed..sequence.computed + sequence.scheduled {
        cells.push(mix(
            cells.iter().fold(0, |sum, cell| sum.wrapping_add(*cell)),
            sequence.tokens[position],
        ));
        sequence.open[position / BLOCK_SIZE - sequence.sealed.len()].bytes_mut()
            [position % BLOCK_SIZE] = cells[position];
    }
    sequence.sampling().map(|_| cells[cells.len() - 1].into())
}

fn decode(max_tokens: u32) -> Work {
    Work::Decode(Decode {
        max_tokens,
        ..Decode::default()
    })
}

fn prompt(length: u32) -> Vec<u32> {
    (1..=length).collect()
}

#[test]
fn a_long_prompt_is_chunked_while_decodes_keep_running() {
    let mut rig = Rig::new(64, 8);
    rig.submit(1, &[99], decode(50));
    rig.step();
    rig.submit(2, &prompt(20), decode(1));
    assert_eq!([(); 4].map(|()| rig.step().unwrap().tokens), [9, 9, 5, 1]);
    assert_eq!(rig.answers[&1].tokens.len(), 5);
    assert_eq!(rig.answers[&2].tokens, expected(&prompt(20), 1));
}

#[test]
fn a_repeated_prompt_reuses_all_but_the_block_of_its_last_token() {
    for (length, reused) in [(11, 8), (12, 8), (13, 12)] {
        let mut rig = Rig::new(16, 64);
        for ticket in [1, 2] {
            rig.submit(ticket, &prompt(length), decode(3));
            rig.run();
        }
        assert_eq!(rig.answers[&2].reuse.unwrap().device, reused);
        assert_eq!(
            rig.load().totals.unwrap().prefilled_tokens,
            u64::from(2 * length - reused)
        );
    }
}

#[test]
fn an_end_token_ends_the_answer() {
    let answer = expected(&prompt(5), 3);
    let mut rig = Rig::new(16, 64);
    rig.submit(
        1,
        &prompt(5),
        Work::Decode(Decode {
            max_tokens: 9,
            end_tokens: vec![answer[2]],
            ..Decode::default()
        }),
    );
    rig.run();
    assert_eq!(
        (&rig.answers[&1].tokens, rig.answers[&1].finish()),
        (&answer, Finish::EndToken)
    );
}

#[test]
fn a_lease_holds_blocks_until_it_is_cancelled_or_expires() {
    let mut rig = Rig::new(16, 64);
    rig.submit(1, &prompt(6), Work::Prefill(Prefill { lease_millis: 1000 }));
    rig.submit(2, &[7; 9], Work::Prefill(Prefill { lease_millis: 5000 }));
    rig.run();
    assert_eq!(
        (rig.answers[&1].finish(), rig.pool.held()),
        (Finish::Prefilled, 5)
    );
    rig.now += Duration::from_secs(1);
    rig.run();
    assert_eq!(rig.pool.held(), 3);
    rig.scheduler.cancel(2);
    assert!(rig.pool.held() == 0 && rig.scheduler.is_idle());
}

#[test]
fn a_hand_over_leaves_one_token_to_compute_and_a_broken_one_leaves_the_rest() {
    for (length, delivered, computed) in [(10, 3, 1), (12, 3, 1), (10, 1, 6), (10, 0, 10)] {
        let (mut prefill, mut rig) = (Rig::new(16, 64), Rig::new(16, 64));
        prefill.submit(
            1,
            &prompt(length),
            Work::Prefill(Prefill { lease_millis: 1000 }),
        );
        prefill.run();
        rig.submit(
            2,
            &prompt(length),
            Work::Decode(Decode {
                max_tokens: 5,
                prefill: Some(Source::default()),
                ..Decode::default()
            }),
        );
        assert_eq!((rig.step(), rig.load().queued_prefill_tokens), (None, 0));
        let mut fetch = rig.scheduler.take_fetches().remove(0);
        for index in 0..delivered {
            let block = prefill.pool.get(fetch.hashes[index]).unwrap();
            fetch.empty[0].bytes_mut().copy_from_slice(block.bytes());
            fetch.mark_filled();
        }
        rig.scheduler.fetched(fetch);
        rig.run();
        assert_eq!(rig.answers[&2].tokens, expected(&prompt(length), 5));
        assert_eq!(rig.load().totals.unwrap().prefilled_tokens, computed);
    }
}

#[test]
fn requests_under_way_at_a_clear_finish_and_leave_nothing_reusable() {
    let mut rig = Rig::new(32, 8);
    rig.submit(1, &prompt(30), decode(9));
    rig.submit(2, &prompt(20), decode(9));
    rig.step();
    rig.scheduler.clear(true);
    rig.run();
    rig.submit(3, &prompt(30), decode(9));
    rig.run();
    assert_eq!(
        [1, 2].map(|ticket| rig.answers[&ticket].tokens.clone()),
        [30, 20].map(|length| expected(&prompt(length), 9))
    );
    assert_eq!(
        (rig.answers[&3].reuse, rig.pool.held()),
        (Some(Reuse::default()), 0)
    );
}

#[test]
fn random_traffic_in_a_small_pool_gives_the_right_answers_and_leaks_nothing() {
    let mut preemptions = 0;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(12, random.usize(1..20));
        let mut wanted = HashMap::new();
        for ticket in 0..60 {
            let mut tokens = prompt(random.u32(0..20));
            tokens.extend((0..random.usize(1..8)).map(|_| random.u32(..3)));
            let count = random.usize(1..=20);
            rig.submit(ticket, &tokens, decode(count as u32));
            wanted.insert(ticket, (expected(&tokens, count), tokens.len()));
            (0..random.u8(..6)).for_each(|_| _ = rig.step());
            if random.u8(..8) == 0 {
                let cancelled = random.u64(..=ticket);
                rig.scheduler.cancel(cancelled);
                wanted.remove(&cancelled);
            }
        }
        rig.run();
        for (ticket, (tokens, prompt_length)) in wanted {
            assert_eq!(
                rig.answers[&ticket].tokens, tokens,
                "seed {seed}, ticket {ticket}"
            );
            assert!((rig.answers[&ticket].reuse.unwrap().total() as usize) < prompt_length);
        }
        assert!(rig.scheduler.is_idle() && rig.pool.held() == 0);
        preemptions += rig.load().totals.unwrap().preemptions;
    }
    assert!(
        preemptions > 100,
        "the pool was not small enough to test preemption"
    );
}
