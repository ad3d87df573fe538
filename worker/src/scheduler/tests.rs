//! The scheduler, driven step by step with the toy model.

use baton_protocol::wire::{Reuse, Source};
use baton_protocol::{BlockHash, Blocks};
use hashbrown::HashMap;

use super::toy_model::{BLOCK_SIZE, STEP_TIME, block_size, compute, expected_answer};
use super::*;
use crate::request::Decode;

const ROOT: BlockHash = BlockHash([0; 16]);

struct Rig {
    scheduler: Scheduler,
    cache: BlockCache,
    /// Each request's outputs so far, merged, by ticket.
    answers: HashMap<u64, Output>,
    now: Instant,
}

impl Rig {
    fn new(capacity: Blocks, chunk_tokens: Tokens) -> Self {
        let cache = BlockCache::new(capacity.0, BLOCK_SIZE, |_| {}).unwrap();
        let settings = Settings {
            block_size: block_size(),
            chunk_tokens,
            step_time: STEP_TIME,
        };
        Self {
            scheduler: Scheduler::new(cache.clone(), Tiers::default(), settings),
            cache,
            answers: HashMap::new(),
            now: Instant::now(),
        }
    }

    fn submit(&mut self, ticket: u64, prompt: &[u32], work: Work) {
        self.submit_for("", ticket, prompt, work);
    }

    fn submit_for(&mut self, tenant: &str, ticket: u64, prompt: &[u32], work: Work) {
        let mut request = Request::new(Ticket(ticket), prompt.to_vec(), ROOT, block_size(), work);
        request.tenant = tenant.into();
        request.standing.weight = if tenant == "heavy" { 3 } else { 1 };
        request.standing.is_batch = tenant == "batch";
        self.scheduler.submit(request);
    }

    fn step(&mut self) -> Option<StepShape> {
        let shape = self.scheduler.plan(self.now)?;
        let sampled: Vec<u32> = self.scheduler.batch().filter_map(compute).collect();
        for output in self.scheduler.complete(&sampled, self.now) {
            let answer = self.answers.entry(output.ticket).or_insert(Output {
                reuse: output.reuse,
                ..Output::default()
            });
            answer.absorb(output);
        }
        Some(shape)
    }

    fn run(&mut self) {
        for _ in 0..100_000 {
            if self.step().is_none() {
                return;
            }
        }
        panic!("the scheduler never came to rest");
    }

    fn tokens_of(&self, tickets: std::ops::Range<u64>) -> f64 {
        let answers = tickets.filter_map(|ticket| self.answers.get(&ticket));
        answers.map(|answer| answer.tokens.len() as f64).sum()
    }

    fn totals(&self) -> Totals {
        self.scheduler.load().totals.unwrap()
    }
}

fn decode(max_tokens: u32) -> Work {
    Work::Decode(Decode {
        max_tokens,
        ..Decode::default()
    })
}

fn decode_after_prefill(max_tokens: u32) -> Work {
    Work::Decode(Decode {
        max_tokens,
        prefill: Some(Source::default()),
        ..Decode::default()
    })
}

fn prefill(lease_seconds: u64) -> Work {
    Work::Prefill {
        lease_duration: Duration::from_secs(lease_seconds),
    }
}

fn prompt(length: u32) -> Vec<u32> {
    (1..=length).collect()
}

#[test]
fn a_long_prompt_is_chunked_while_decodes_keep_running() {
    let mut rig = Rig::new(Blocks(64), Tokens(8));
    rig.submit(1, &[99], decode(50));
    rig.step();
    rig.submit(2, &prompt(20), decode(1));
    for tokens in [9, 9, 5, 1] {
        assert_eq!(rig.step().unwrap().tokens, tokens);
    }
    assert_eq!(rig.answers[&1].tokens.len(), 5);
    assert_eq!(rig.answers[&2].tokens, expected_answer(&prompt(20), 1));
}

#[test]
fn a_repeated_prompt_reuses_all_but_the_block_of_its_last_token() {
    for (length, reused) in [(11, 8), (12, 8), (13, 12)] {
        let mut rig = Rig::new(Blocks(16), Tokens(64));
        for ticket in [1, 2] {
            rig.submit(ticket, &prompt(length), decode(3));
            rig.run();
        }
        assert_eq!(rig.answers[&2].reuse.unwrap().device, reused);
        assert_eq!(
            rig.totals().prefilled_tokens,
            u64::from(2 * length - reused)
        );
    }
}

#[test]
fn an_end_token_ends_the_answer() {
    let answer = expected_answer(&prompt(5), 3);
    let mut rig = Rig::new(Blocks(16), Tokens(64));
    let work = Work::Decode(Decode {
        max_tokens: 9,
        end_tokens: vec![answer[2]],
        ..Decode::default()
    });
    rig.submit(1, &prompt(5), work);
    rig.run();
    assert_eq!(rig.answers[&1].tokens, answer);
    assert_eq!(rig.answers[&1].finish(), Finish::EndToken);
}

#[test]
fn a_lease_holds_blocks_until_it_is_cancelled_or_expires() {
    let mut rig = Rig::new(Blocks(16), Tokens(64));
    rig.submit(1, &prompt(6), prefill(1));
    rig.submit(2, &[7; 9], prefill(5));
    rig.run();
    assert_eq!(rig.answers[&1].finish(), Finish::Prefilled);
    assert_eq!(rig.cache.held(), 5);
    rig.now += Duration::from_secs(1);
    rig.run();
    assert_eq!(rig.cache.held(), 3);
    rig.scheduler.cancel(Ticket(2));
    assert_eq!(rig.cache.held(), 0);
    assert!(rig.scheduler.is_idle());
}

#[test]
fn leases_are_given_up_and_counted_only_when_they_stop_waiting_work() {
    let mut rig = Rig::new(Blocks(8), Tokens(64));
    rig.submit(1, &prompt(20), prefill(1000));
    rig.run();
    rig.now += 2 * MAX_STANDSTILL;
    rig.submit(2, &[7; 20], prefill(1000));
    rig.run();
    rig.now += MAX_STANDSTILL / 2;
    rig.run();
    assert_eq!(rig.totals().abandoned_leases, 0);

    rig.now += MAX_STANDSTILL / 2;
    rig.run();
    assert_eq!(rig.totals().abandoned_leases, 1);
    rig.run();
    assert_eq!(rig.answers[&2].finish(), Finish::Prefilled);
}

#[test]
fn a_hand_over_leaves_one_token_to_compute_and_a_broken_one_leaves_the_rest() {
    for (length, delivered, computed) in [(10, 3, 1), (12, 3, 1), (10, 1, 6), (10, 0, 10)] {
        let mut prefill_worker = Rig::new(Blocks(16), Tokens(64));
        prefill_worker.submit(1, &prompt(length), prefill(1));
        prefill_worker.run();

        let mut rig = Rig::new(Blocks(16), Tokens(64));
        rig.submit(2, &prompt(length), decode_after_prefill(5));
        rig.scheduler.settle_prefill(Ticket(2), true);
        assert_eq!(rig.step(), None);
        assert_eq!(rig.scheduler.load().queued_prefill_tokens, 0);
        let (ticket, mut fetch) = rig.scheduler.take_fetches().remove(0);
        for index in 0..delivered {
            let block = prefill_worker.cache.get(fetch.hashes[index]).unwrap();
            fetch.empty[0].bytes_mut().copy_from_slice(block.bytes());
            fetch.mark_filled();
        }
        rig.scheduler.fetched(ticket, fetch);
        rig.run();
        assert_eq!(rig.answers[&2].tokens, expected_answer(&prompt(length), 5));
        assert_eq!(rig.totals().prefilled_tokens, computed);
    }
}

#[test]
fn a_decode_holds_nothing_and_lets_others_pass_until_its_prefill_has_started() {
    let mut rig = Rig::new(Blocks(8), Tokens(64));
    rig.submit(1, &prompt(30), decode_after_prefill(1));
    rig.submit(2, &[7; 30], decode(1));
    rig.run();
    assert_eq!(rig.answers[&2].finish(), Finish::Length);
    assert_eq!(rig.cache.held(), 0);

    rig.scheduler.settle_prefill(Ticket(1), false);
    rig.run();
    assert_eq!(rig.answers[&1].tokens, expected_answer(&prompt(30), 1));
}

#[test]
fn requests_under_way_at_a_clear_finish_and_leave_nothing_reusable() {
    let mut rig = Rig::new(Blocks(32), Tokens(8));
    rig.submit(1, &prompt(30), decode(9));
    rig.submit(2, &prompt(20), decode(9));
    rig.step();
    rig.scheduler.clear(true);
    rig.run();
    rig.submit(3, &prompt(30), decode(9));
    rig.run();
    assert_eq!(rig.answers[&1].tokens, expected_answer(&prompt(30), 9));
    assert_eq!(rig.answers[&2].tokens, expected_answer(&prompt(20), 9));
    assert_eq!(rig.answers[&3].reuse, Some(Reuse::default()));
    assert_eq!(rig.cache.held(), 0);
}

#[test]
fn random_traffic_in_a_small_cache_gives_the_right_answers_and_leaks_nothing() {
    let mut preemptions = 0;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(Blocks(12), Tokens(random.usize(1..20)));
        let mut wanted = HashMap::new();
        for ticket in 0..60 {
            let mut tokens = prompt(random.u32(0..20));
            tokens.extend((0..random.usize(1..8)).map(|_| random.u32(..3)));
            let count = random.usize(1..=20);
            let tenant = ["a", "batch", "heavy", "b"][random.usize(..=seed as usize % 4)];
            rig.submit_for(tenant, ticket, &tokens, decode(count as u32));
            wanted.insert(ticket, (expected_answer(&tokens, count), tokens.len()));
            for _ in 0..random.u8(..6) {
                rig.step();
            }
            if random.u8(..8) == 0 {
                let cancelled = random.u64(..=ticket);
                rig.scheduler.cancel(Ticket(cancelled));
                wanted.remove(&cancelled);
            }
        }
        rig.run();
        for (ticket, (tokens, prompt_length)) in wanted {
            let answer = &rig.answers[&ticket];
            assert_eq!(answer.tokens, tokens, "seed {seed}, ticket {ticket}");
            assert!((answer.reuse.unwrap().total() as usize) < prompt_length);
        }
        assert!(rig.scheduler.is_idle());
        assert_eq!(rig.cache.held(), 0);
        preemptions += rig.totals().preemptions;
    }
    assert!(
        preemptions > 100,
        "the cache was not small enough to test preemption"
    );
}

/// A prompt that shares no block with that of another `number`.
fn distinct_prompt(number: u64, length: usize) -> Vec<u32> {
    vec![number as u32; length]
}

/// Submits a request of four tokens for the tenant `b`, and counts the steps until its first token.
fn steps_until_first_token_of_b(rig: &mut Rig) -> usize {
    const TICKET: u64 = 9999;
    rig.submit_for("b", TICKET, &prompt(4), decode(8));
    let mut steps = 0;
    while !rig.answers.contains_key(&TICKET) {
        rig.step().unwrap();
        steps += 1;
    }
    steps
}

#[test]
fn a_tenant_that_fills_the_cache_gives_way_to_another_and_loses_no_token() {
    let mut rig = Rig::new(Blocks(40), Tokens(1000));
    for ticket in 1..=12 {
        rig.submit_for("a", ticket, &distinct_prompt(ticket, 37), decode(40));
    }
    rig.step();
    assert_eq!(rig.cache.held(), 40);
    assert_eq!(steps_until_first_token_of_b(&mut rig), 1);

    // It is not preempted in turn when the others grow.
    for _ in 1..8 {
        rig.step();
    }
    assert_eq!(rig.answers[&9999].tokens, expected_answer(&prompt(4), 8));
    rig.run();
    for ticket in 1..=12 {
        let expected = expected_answer(&distinct_prompt(ticket, 37), 40);
        assert_eq!(rig.answers[&ticket].tokens, expected);
    }
}

#[test]
fn a_tenant_that_fills_the_batch_gives_way_to_another() {
    let mut rig = Rig::new(Blocks(4000), Tokens(4000));
    for ticket in 1..=300 {
        rig.submit_for("a", ticket, &distinct_prompt(ticket, 2), decode(20));
    }
    rig.step();
    assert_eq!(rig.scheduler.load().running as usize, MAX_RUNNING);
    assert_eq!(steps_until_first_token_of_b(&mut rig), 1);
}

#[test]
fn long_prompts_of_one_tenant_do_not_take_every_step() {
    let mut rig = Rig::new(Blocks(4000), Tokens(8));
    for ticket in 1..=10 {
        rig.submit_for("a", ticket, &distinct_prompt(ticket, 200), decode(1));
    }
    rig.step();
    assert_eq!(steps_until_first_token_of_b(&mut rig), 1);

    rig.submit_for("b", 11, &distinct_prompt(11, 400), decode(1));
    for _ in 0..2 * 200 / 8 {
        rig.step();
    }
    assert!(
        rig.answers.contains_key(&1),
        "the two tenants did not take turns"
    );
}

#[test]
fn a_tenant_whose_leases_fill_the_cache_gives_way_to_another() {
    let mut rig = Rig::new(Blocks(20), Tokens(1000));
    for ticket in 1..=6 {
        rig.submit_for("a", ticket, &distinct_prompt(ticket, 20), prefill(10));
    }
    rig.run();
    rig.submit_for("b", 7, &prompt(4), prefill(10));
    rig.step();
    assert_eq!(rig.answers[&7].finish(), Finish::Prefilled);
}

#[test]
fn two_tenants_that_both_fill_the_worker_are_served_alike() {
    let mut rig = Rig::new(Blocks(60), Tokens(64));
    for ticket in 0..200 {
        let tenant = if ticket < 100 { "a" } else { "b" };
        rig.submit_for(tenant, ticket, &distinct_prompt(ticket, 20), decode(20));
    }
    for _ in 0..200 {
        rig.step();
    }
    let ratio = rig.tokens_of(0..100) / rig.tokens_of(100..200);
    assert!((0.8..1.25).contains(&ratio), "{ratio}");
}

#[test]
fn a_request_that_needs_the_whole_cache_is_not_passed_for_ever() {
    let mut rig = Rig::new(Blocks(16), Tokens(64));
    rig.submit_for("b", 1000, &prompt(2), decode(2));
    rig.step();
    rig.submit_for("a", 0, &distinct_prompt(0, 61), decode(3));
    for ticket in 1..200 {
        rig.submit_for("b", ticket, &distinct_prompt(ticket, 2), decode(2));
        rig.step();
        rig.now += Duration::from_secs(1);
    }
    assert_eq!(
        rig.answers[&0].tokens,
        expected_answer(&distinct_prompt(0, 61), 3)
    );
}

#[test]
fn tenants_get_tokens_by_weight_whatever_is_scarce() {
    // The step's prompt tokens, the blocks, and the places in the batch.
    for (blocks, chunk, prompt_tokens, output_tokens, count) in [
        (4000, 16, 40, 1, 200),
        (160, 64, 8, 24, 400),
        (4000, 4000, 2, 20, 4000),
    ] {
        let mut rig = Rig::new(Blocks(blocks), Tokens(chunk));
        // A tenant that wants little must not blur the shares of those that want more.
        rig.submit_for(
            "quiet",
            99_999,
            &prompt(2),
            decode(if blocks > 160 { 400 } else { 1 }),
        );
        for ticket in 0..2 * count {
            let tenant = if ticket < count { "heavy" } else { "b" };
            let prompt = distinct_prompt(ticket, prompt_tokens);
            rig.submit_for(tenant, ticket, &prompt, decode(output_tokens));
        }
        for _ in 0..300 {
            rig.step();
        }
        let ratio = rig.tokens_of(0..count) / rig.tokens_of(count..2 * count);
        assert!((2.7..3.3).contains(&ratio), "{ratio} with {blocks} blocks");
    }
}

#[test]
fn batch_work_gives_up_the_whole_cache_and_loses_no_token() {
    let mut rig = Rig::new(Blocks(40), Tokens(1000));
    for ticket in 1..=12 {
        rig.submit_for("batch", ticket, &distinct_prompt(ticket, 37), decode(40));
    }
    rig.step();
    assert_eq!(rig.scheduler.load().batch_prefill_tokens, 8 * 37);
    for ticket in 21..=24 {
        rig.submit_for("a", ticket, &distinct_prompt(ticket, 37), decode(1));
    }
    rig.step();
    assert_eq!(rig.tokens_of(21..25), 4.0);
    rig.run();
    for ticket in 1..=12 {
        let expected = expected_answer(&distinct_prompt(ticket, 37), 40);
        assert_eq!(rig.answers[&ticket].tokens, expected);
    }
}

#[test]
fn batch_prompts_do_not_lengthen_a_step_that_computes_another_prompt() {
    let mut rig = Rig::new(Blocks(4000), Tokens(64));
    rig.submit_for("batch", 1, &distinct_prompt(1, 1000), decode(1));
    rig.step();
    rig.submit_for("a", 2, &distinct_prompt(2, 100), decode(5));
    for tokens in [64, 36, 65] {
        assert_eq!(rig.step().unwrap().tokens, tokens);
    }
    assert_eq!(rig.answers[&2].tokens.len(), 2);
}
