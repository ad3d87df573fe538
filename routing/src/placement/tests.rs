use baton_protocol::wire::Rates;

use super::*;
use crate::index::PerTier;
use crate::ledger::Pressure;

const RATES: Rates = Rates {
    step_seconds: 0.01,
    token_seconds: 25e-6,
    context_token_seconds: 20e-9,
    host_token_seconds: 2e-6,
    disk_token_seconds: 10e-6,
    transfer_token_seconds: 2.5e-6,
    mean_output_tokens: 200.0,
};
const JOB: Job = Job {
    prompt_tokens: 8000,
    output_tokens: 500,
    disaggregation: Disaggregation::Auto,
    may_pull: false,
    is_batch: false,
};
const PULLING: Job = Job {
    may_pull: true,
    ..JOB
};
const ALWAYS: Job = Job {
    disaggregation: Disaggregation::Always,
    ..JOB
};
const NEVER: Job = Job {
    disaggregation: Disaggregation::Never,
    ..JOB
};

/// It is idle, and holds nothing.
fn worker(role: Role) -> Candidate<'static> {
    Candidate {
        slot: Slot::default(),
        role,
        pool: 0,
        rates: &RATES,
        prefilled_tokens: 1_000_000,
        pressure: Pressure::default(),
        capacity_tokens: None,
        cached: PerTier::default(),
        identity: 0,
        family: None,
        adapter_seconds: 0.0,
        serves_pulls: true,
        location: Location::default(),
    }
}

fn both() -> Candidate<'static> {
    worker(Role::Both)
}

impl Candidate<'_> {
    fn on_disk(mut self, tokens: u32) -> Self {
        self.cached.disk = tokens;
        self
    }

    fn on_host(mut self, tokens: u32) -> Self {
        self.cached.host = tokens;
        self.on_disk(tokens)
    }

    fn on_device(mut self, tokens: u32) -> Self {
        self.cached.device = tokens;
        self.on_host(tokens)
    }

    fn queued(mut self, tokens: u64) -> Self {
        self.pressure.queued_prefill_tokens = tokens;
        self
    }

    fn decoding(mut self, decodes: u32) -> Self {
        self.pressure.decodes = decodes;
        self.pressure.decode_tokens = u64::from(decodes) * 4000;
        self
    }

    fn with_identity(self, identity: u64) -> Self {
        Self { identity, ..self }
    }

    fn with_family(self, family: Option<u64>) -> Self {
        Self { family, ..self }
    }
}

/// Each candidate's slot is its place in the list.
fn plans(job: Job, candidates: &[Candidate], keep: usize) -> Vec<Plan> {
    let mut candidates = candidates.to_vec();
    for (slot, candidate) in (0..).zip(&mut candidates) {
        candidate.slot = Slot(slot);
    }
    let answers: u32 = decode_workers(&candidates)
        .map(|worker| worker.pressure.decodes)
        .sum();
    let decode_workers = decode_workers(&candidates).count().max(1);
    place(
        &job,
        &candidates,
        f64::from(answers) / decode_workers as f64,
        keep,
    )
}

fn best(job: Job, candidates: &[Candidate]) -> Plan {
    plans(job, candidates, 1)[0]
}

#[test]
fn the_cache_wins_until_its_queue_costs_more_than_recomputing() {
    let choice = |queued| best(JOB, &[both(), both().on_device(7000).queued(queued)]).decode;
    assert_eq!(choice(0), Slot(1));
    assert_eq!(choice(10_000), Slot(1));
    assert_eq!(choice(20_000), Slot(0));
}

#[test]
fn among_equal_caches_the_lighter_decode_load_wins() {
    let candidates = [both().decoding(2), both().decoding(1)];
    assert_eq!(best(JOB, &candidates).decode, Slot(1));
}

/// As a worker of vLLM has them after a burst.
const SLOW_STEPS: Rates = Rates {
    step_seconds: 0.025,
    ..RATES
};

#[test]
fn noise_in_a_pools_rates_does_not_outweigh_a_cached_prefix() {
    let holder = Candidate {
        rates: &SLOW_STEPS,
        ..both().on_device(512)
    };
    assert_eq!(best(JOB, &[both(), holder]).decode, Slot(1));
}

#[test]
fn a_worker_that_once_seemed_slow_gets_work_as_soon_as_its_peer_has_some() {
    let rates = &Rates {
        token_seconds: RATES.token_seconds * 1.5,
        ..SLOW_STEPS
    };
    let idle = Candidate { rates, ..both() };
    let busy = both().queued(200).decoding(1);
    assert_eq!(best(JOB, &[busy, idle]).decode, Slot(1));
}

#[test]
fn a_new_workers_warm_up_does_not_keep_work_away_from_it() {
    let rates = &Rates {
        token_seconds: RATES.token_seconds * 4.3,
        ..RATES
    };
    let new = Candidate {
        rates,
        prefilled_tokens: 0,
        ..both()
    };
    for prefilled_tokens in [0, 1_000_000] {
        let busy = Candidate {
            prefilled_tokens,
            ..both().queued(200).decoding(1)
        };
        assert_eq!(best(JOB, &[busy, new]).decode, Slot(1));
        assert_eq!(best(JOB, &[busy, new, new]).decode, Slot(1));
    }
}

#[test]
fn a_slower_pool_and_a_much_slower_worker_are_not_taken_for_noise() {
    let of_another_pool = Candidate {
        pool: 1,
        rates: &SLOW_STEPS,
        ..both().on_device(512)
    };
    assert_eq!(best(JOB, &[of_another_pool, both()]).decode, Slot(1));

    let rates = &Rates {
        step_seconds: RATES.step_seconds * 10.0,
        ..RATES
    };
    let much_slower = Candidate {
        rates,
        ..both().on_device(512)
    };
    assert_eq!(best(JOB, &[much_slower, both()]).decode, Slot(1));
}

#[test]
fn a_faster_worker_wins_without_any_weight_being_set() {
    let rates = &Rates {
        token_seconds: 10e-6,
        ..RATES
    };
    let fast = Candidate { rates, ..both() };
    assert_eq!(best(JOB, &[both(), fast]).decode, Slot(1));
}

#[test]
fn a_full_worker_is_passed_over() {
    let mut full = both().on_device(1000);
    full.pressure.held_tokens = 10_000;
    full.capacity_tokens = Some(10_000);
    assert_eq!(best(JOB, &[full, both()]).decode, Slot(1));
}

#[test]
fn nearer_tiers_win_and_a_tier_slower_than_computing_is_ignored() {
    let disk = both().on_disk(7000);
    let candidates = [both(), disk, both().on_host(7000), both().on_device(7000)];
    let ranking: Vec<_> = plans(JOB, &candidates, 4)
        .iter()
        .map(|plan| plan.decode)
        .collect();
    assert_eq!(ranking, [3, 2, 1, 0].map(Slot));

    let rates = &Rates {
        disk_token_seconds: 1e-3,
        ..RATES
    };
    let slow_disk = Candidate { rates, ..disk };
    assert_eq!(best(JOB, &[slow_disk]).uncached_tokens, 8000);
}

#[test]
fn an_idle_worker_pulls_from_a_busy_peer_of_the_same_identity() {
    let busy = both().on_device(7000).queued(50_000);
    let plan = best(PULLING, &[busy, both()]);
    assert_eq!(plan.decode, Slot(1));
    assert_eq!(plan.peer, Some(Slot(0)));
    assert_eq!(plan.uncached_tokens, 1000);

    assert_eq!(best(PULLING, &[busy, both().with_identity(1)]).peer, None);
    assert_eq!(best(JOB, &[busy, both()]).peer, None);
    let on_disk = both().on_disk(7000).queued(50_000);
    assert_eq!(best(PULLING, &[on_disk, both()]).peer, Some(Slot(0)));
}

#[test]
fn auto_splits_only_when_a_prompt_would_stall_running_decodes() {
    let splits = |decode| {
        best(JOB, &[decode, worker(Role::Prefill)])
            .prefill
            .is_some()
    };
    let idle = worker(Role::Decode);
    assert!(!splits(idle));
    assert!(splits(idle.decoding(8)));
    assert!(!splits(idle.decoding(8).on_device(7900)));
}

#[test]
fn workers_of_one_family_hand_over_but_do_not_pull_from_each_other() {
    let decode = worker(Role::Decode).with_family(Some(7));
    let splits = |prefill| best(ALWAYS, &[decode, prefill]).prefill.is_some();
    let other_layout = worker(Role::Prefill).with_identity(1);
    assert!(splits(other_layout.with_family(Some(7))));
    assert!(!splits(other_layout.with_family(Some(8))));
    assert!(!splits(other_layout));
    assert!(splits(worker(Role::Prefill)), "an older worker");

    let busy = both().on_device(7000).queued(100_000).with_family(Some(7));
    assert!(best(PULLING, &[busy, decode]).peer.is_some());
    assert_eq!(best(PULLING, &[busy, decode.with_identity(1)]).peer, None);
}

#[test]
fn always_and_never_are_obeyed_and_always_falls_back() {
    let decode = worker(Role::Decode).decoding(8);
    let prefill = worker(Role::Prefill);
    let warm_decode = worker(Role::Decode).on_device(7900);
    assert_eq!(best(NEVER, &[decode, prefill]).prefill, None);
    assert_eq!(best(ALWAYS, &[warm_decode, prefill]).prefill, Some(Slot(1)));
    assert_eq!(best(ALWAYS, &[decode]).prefill, None);
    assert_eq!(
        best(ALWAYS, &[decode, prefill.with_identity(1)]).prefill,
        None
    );
    assert_eq!(
        best(ALWAYS, &[decode, both()]).prefill,
        None,
        "a Both worker never prefills for another"
    );
    assert!(plans(ALWAYS, &[prefill], 1).is_empty());
}

#[test]
fn a_hand_over_prefers_a_neighbouring_gpu_then_the_same_node_then_the_same_zone() {
    let here = Location::default();
    let on_island = Location {
        gpu_island: Some(7),
        ..here
    };
    let other_node = Location { node: 1, ..here };
    let other_zone = Location {
        node: 2,
        zone: 1,
        ..here
    };
    let at = |location, role| Candidate {
        location,
        ..worker(role)
    };
    let candidates = [
        at(on_island, Role::Decode),
        at(other_zone, Role::Prefill),
        at(other_node, Role::Prefill),
        at(here, Role::Prefill),
        at(on_island, Role::Prefill),
    ];
    let ranking: Vec<_> = plans(ALWAYS, &candidates, 4)
        .iter()
        .map(|plan| plan.prefill.unwrap())
        .collect();
    assert_eq!(ranking, [4, 3, 2, 1].map(Slot));
}

#[test]
fn a_shortlist_of_a_large_fleet_loses_little() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let mut fleet = Vec::new();
        let mut shortlist = Shortlist::new(PULLING.prompt_tokens);
        for number in 0..300 {
            let cached = if random.u8(..20) == 0 {
                random.u32(..8000)
            } else {
                0
            };
            let queued = random.u64(..20_000);
            let decodes = random.u32(..30);
            let role = random.choice([Role::Both, Role::Prefill]).unwrap();
            let mut candidate = worker(role)
                .on_device(cached)
                .queued(queued)
                .decoding(decodes);
            candidate.location.node = number.into();
            shortlist.offer(Slot(number), &LoadSketch::of(&candidate), cached);
            fleet.push(candidate);
        }
        let answers = shortlist.answers_per_worker();
        let slots = shortlist.into_slots();
        let few: Vec<_> = slots.iter().map(|slot| fleet[slot.index()]).collect();
        assert!(few.len() <= 17);
        assert!(
            place(&PULLING, &few, answers, 1)[0].cost.total()
                < 1.1 * best(PULLING, &fleet).cost.total()
        );
    }
}

#[test]
fn a_shortlist_keeps_an_idle_worker_whose_warm_up_was_slow() {
    let slow_warm_up = Rates {
        token_seconds: 4.0 * RATES.token_seconds,
        ..RATES
    };
    let newcomer = Candidate {
        rates: &slow_warm_up,
        prefilled_tokens: 0,
        ..both()
    };
    let mut shortlist = Shortlist::new(JOB.prompt_tokens);
    for number in 0..100 {
        shortlist.offer(Slot(number), &LoadSketch::of(&both().queued(2000)), 0);
    }
    shortlist.offer(Slot(100), &LoadSketch::of(&newcomer), 0);
    assert!(shortlist.into_slots().contains(&Slot(100)));
}

#[test]
fn there_is_a_choice_exactly_when_several_plans_exist() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let job = random.choice([JOB, ALWAYS, NEVER]).unwrap();
        let mut candidates = Vec::new();
        for _ in 0..random.usize(..5) {
            let role = random.choice([Role::Both, Role::Prefill, Role::Decode]);
            let family = random.choice([None, Some(0), Some(1)]).unwrap();
            let candidate = worker(role.unwrap()).with_identity(random.u64(..2));
            candidates.push(candidate.with_family(family));
        }
        let kinds = candidates.iter().map(Candidate::kind);
        assert_eq!(
            has_choice(job.disaggregation, kinds),
            plans(job, &candidates, 2).len() > 1
        );
    }
}

#[test]
fn in_a_busy_fleet_a_long_prompt_does_not_queue_to_stall_fewer_answers() {
    let long = Job {
        prompt_tokens: 60_000,
        ..JOB
    };
    let fleet = [both().decoding(30).queued(40_000), both().decoding(60)];
    assert_eq!(best(long, &fleet).decode, Slot(1));
}
