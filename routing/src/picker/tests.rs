use baton_protocol::BlockHash;
use baton_protocol::wire::{Load, Rates, Role, Tier};

use super::*;
use crate::placement::{Job, Location};

const PROMPT_TOKENS: u32 = 1000;
const FIT: Fit = Fit {
    revision: RevisionId::FIRST,
    room: 100,
};

fn join(picker: &mut Picker, role: Role, context: u32, block_size: usize) -> Slot {
    let profile = Profile {
        revision: RevisionId::FIRST,
        role,
        context,
        identity: block_size as u64,
        family: None,
        pool: 0,
        serves_pulls: true,
        location: Location::default(),
    };
    let slot = picker.join(profile).unwrap();
    let rates = Rates {
        token_seconds: 25e-6,
        ..Rates::default()
    };
    let report = Report {
        load: &Load {
            rates: Some(rates),
            ..Load::default()
        },
        accepted: &[],
        block_size: BlockSize::new(block_size),
        takes_requests: true,
        is_index_reliable: true,
    };
    picker.report(slot, &report);
    slot
}

fn hashed(block_size: usize) -> HashedPrompt {
    let reusable = [7; PROMPT_TOKENS as usize - 1];
    HashedPrompt {
        block_size: BlockSize::new(block_size).unwrap(),
        hashes: BlockHash([0; 16]).chain(&reusable, block_size),
    }
}

fn query(ticket: u64, hashed: &[HashedPrompt]) -> Query<'_> {
    Query {
        job: Job {
            prompt_tokens: PROMPT_TOKENS,
            output_tokens: 100,
            disaggregation: Disaggregation::Auto,
            may_pull: false,
            is_batch: false,
        },
        fit: FIT,
        avoided: &[],
        adapter_costs: None,
        hashed,
        rotation: 0,
        tickets: Tickets {
            decode: Ticket(ticket),
            prefill: Ticket(ticket),
        },
        runners_up: 1,
    }
}

#[test]
fn a_pick_is_booked_before_the_next_until_it_is_released() {
    let mut picker = Picker::default();
    let first = join(&mut picker, Role::Both, 4096, 16);
    let second = join(&mut picker, Role::Both, 4096, 16);
    let hashed = [hashed(16)];
    assert_eq!(picker.pick(&query(1, &hashed)).unwrap().plan.decode, first);
    assert_eq!(picker.pick(&query(2, &hashed)).unwrap().plan.decode, second);
    picker.release(second, Ticket(2));
    assert_eq!(picker.pick(&query(3, &hashed)).unwrap().plan.decode, second);
}

#[test]
fn hashes_are_asked_for_once_per_block_size_and_only_if_there_is_a_choice() {
    let mut picker = Picker::default();
    let small = join(&mut picker, Role::Both, 4096, 16);
    assert_eq!(picker.pick(&query(1, &[])).unwrap().basis, Basis::OnlyPlan);

    let large = join(&mut picker, Role::Both, 4096, 64);
    let mut prompts = Vec::new();
    for size in [16, 64] {
        let needed = Unpicked::NeedsHashes(BlockSize::new(size).unwrap());
        assert_eq!(picker.pick(&query(2, &prompts)).unwrap_err(), needed);
        prompts.push(hashed(size));
    }
    assert_eq!(picker.bookings(small) + picker.bookings(large), 1);
    for hash in hashed(64).hashes {
        picker.index.insert(large, Tier::Device, hash);
    }
    assert_eq!(picker.pick(&query(2, &prompts)).unwrap().longest_held, 960);
}

#[test]
fn a_worker_leaves_at_once_and_its_blocks_go_in_parts_before_its_slot_is_used_again() {
    let mut picker = Picker::default();
    let leaving = join(&mut picker, Role::Both, 4096, 16);
    let hashed = [hashed(16)];
    for hash in &hashed[0].hashes {
        picker.index.insert(leaving, Tier::Host, *hash);
    }
    picker.leave(leaving);
    let unpicked = picker.pick(&query(1, &hashed)).unwrap_err();
    assert_eq!(unpicked, Unpicked::NoWorker);

    assert!(!picker.forget_some_blocks(leaving, Blocks(40)));
    assert_eq!(picker.index.counts(leaving).host, 62 - 40);
    assert_ne!(join(&mut picker, Role::Both, 4096, 16), leaving);
    assert!(picker.forget_some_blocks(leaving, Blocks(40)));
    assert_eq!(join(&mut picker, Role::Both, 4096, 16), leaving);
    assert_eq!(picker.pick(&query(1, &hashed)).unwrap().longest_held, 0);
}

#[test]
fn requests_share_a_class_when_they_fit_the_same_workers() {
    let mut picker = Picker::default();
    join(&mut picker, Role::Decode, 1000, 16);
    join(&mut picker, Role::Decode, 8000, 16);
    join(&mut picker, Role::Prefill, 8000, 16);
    let eligible = |prompt| picker.eligible(Tokens(prompt), FIT, Disaggregation::Auto);
    assert_eq!(eligible(10).class, eligible(900).class);
    assert_eq!(eligible(900).workers, 3);
    assert_ne!(eligible(900).class, eligible(901).class);
    assert_eq!(eligible(901).workers, 2);
    let unsplit = picker.eligible(Tokens(10), FIT, Disaggregation::Never);
    assert_eq!(unsplit.workers, 2);
}

#[test]
fn batch_work_is_in_the_way_of_batch_work_alone() {
    let mut picker = Picker::default();
    let warm = join(&mut picker, Role::Both, 4096, 16);
    let prompts = [hashed(16)];
    for hash in &prompts[0].hashes[..30] {
        picker.index.insert(warm, Tier::Device, *hash);
    }
    let pick = |picker: &mut Picker, ticket, is_batch| {
        let mut query = query(ticket, &prompts);
        query.job.is_batch = is_batch;
        picker.pick(&query).unwrap().plan.decode
    };
    for ticket in 0..3 {
        pick(&mut picker, ticket, true);
    }
    let cold = join(&mut picker, Role::Both, 4096, 16);
    assert_eq!(pick(&mut picker, 3, true), cold);
    picker.release(cold, Ticket(3));
    assert_eq!(pick(&mut picker, 4, false), warm);
}
