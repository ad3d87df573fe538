use baton_protocol::wire::Load;

use super::*;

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
    pulls: false,
};

fn worker(role: Role, cached: u32) -> Candidate<'static> {
    Candidate {
        role,
        rates: &RATES,
        pressure: Pressure::default(),
        cached: [cached; 3],
        identity: 0,
        lends: true,
        gpu_island: 0,
        node: 0,
        zone: 0,
    }
}

fn both(cached: u32) -> Candidate<'static> {
    worker(Role::Both, cached)
}

fn queued(tokens: u64) -> Pressure {
    Pressure {
        queued_prefill_tokens: tokens,
        ..Pressure::default()
    }
}

fn decoding(decodes: u32) -> Pressure {
    Pressure {
        decodes,
        decode_tokens: u64::from(decodes) * 4000,
        ..Pressure::default()
    }
}

fn best(job: Job, candidates: &[Candidate]) -> Plan {
    place(&job, candidates, 1)[0]
}

#[test]
fn the_cache_wins_until_its_queue_costs_more_than_recomputing() {
    let choice = |tokens| {
        best(
            JOB,
            &[
                both(0),
                Candidate {
                    pressure: queued(tokens),
                    ..both(7000)
                },
            ],
        )
        .decode
    };
    assert_eq!([0, 10_000, 20_000].map(choice), [1, 1, 0]);
}

#[test]
fn among_equal_caches_the_lighter_decode_load_wins() {
    assert_eq!(
        best(
            JOB,
            &[
                Candidate {
                    pressure: decoding(2),
                    ..both(0)
                },
                Candidate {
                    pressure: decoding(1),
                    ..both(0)
                }
            ]
        )
        .decode,
        1
    );
}

#[test]
fn a_faster_worker_wins_without_any_weight_being_set() {
    let fast = Rates {
        token_seconds: 10e-6,
        ..RATES
    };
    assert_eq!(
        best(
            JOB,
            &[
                both(0),
                Candidate {
                    rates: &fast,
                    ..both(0)
                }
            ]
        )
        .decode,
        1
    );
}

#[test]
fn a_full_worker_is_passed_over() {
    let full = Pressure {
        held_tokens: 10_000,
        capacity_tokens: 10_000,
        ..Pressure::default()
    };
    assert_eq!(
        best(
            JOB,
            &[
                Candidate {
                    pressure: full,
                    ..both(1000)
                },
                both(0)
            ]
        )
        .decode,
        1
    );
}

#[test]
fn nearer_tiers_win_and_a_tier_slower_than_computing_is_ignored() {
    let [disk, host] =
        [[0, 0, 7000], [0, 7000, 7000]].map(|cached| Candidate { cached, ..both(0) });
    assert_eq!(
        place(&JOB, &[both(0), disk, host, both(7000)], 4)
            .iter()
            .map(|plan| plan.decode)
            .collect::<Vec<_>>(),
        [3, 2, 1, 0]
    );
    let slow = Rates {
        disk_token_seconds: 1e-3,
        ..RATES
    };
    assert_eq!(
        best(
            JOB,
            &[Candidate {
                rates: &slow,
                ..disk
            }]
        )
        .uncached_tokens,
        8000
    );
}

#[test]
fn an_idle_worker_pulls_from_a_busy_peer_of_the_same_identity() {
    let busy = Candidate {
        pressure: queued(50_000),
        ..both(7000)
    };
    let plan = best(Job { pulls: true, ..JOB }, &[busy, both(0)]);
    assert_eq!(
        (plan.decode, plan.peer, plan.uncached_tokens),
        (1, Some(0), 1000)
    );
    assert_eq!(
        best(
            Job { pulls: true, ..JOB },
            &[
                busy,
                Candidate {
                    identity: 1,
                    ..both(0)
                }
            ]
        )
        .peer,
        None
    );
    assert_eq!(best(JOB, &[busy, both(0)]).peer, None);
    let on_disk = Candidate {
        cached: [0, 0, 7000],
        ..busy
    };
    assert_eq!(
        best(Job { pulls: true, ..JOB }, &[on_disk, both(0)]).peer,
        Some(0)
    );
}

#[test]
fn auto_splits_only_when_a_prompt_would_stall_running_decodes() {
    let splits = |decodes, cached| {
        best(
            JOB,
            &[
                Candidate {
                    pressure: decoding(decodes),
                    ..worker(Role::Decode, cached)
                },
                worker(Role::Prefill, 0),
            ],
        )
        .prefill
        .is_some()
    };
    assert_eq!(
        [splits(0, 0), splits(8, 0), splits(8, 7900)],
        [false, true, false]
    );
}

#[test]
fn always_and_never_are_obeyed_and_always_falls_back() {
    let (decode, prefill) = (
        Candidate {
            pressure: decoding(8),
            ..worker(Role::Decode, 0)
        },
        worker(Role::Prefill, 0),
    );
    let [always, never] =
        [Disaggregation::Always, Disaggregation::Never].map(|disaggregation| Job {
            disaggregation,
            ..JOB
        });
    assert_eq!(best(never, &[decode, prefill]).prefill, None);
    assert_eq!(
        best(always, &[worker(Role::Decode, 7900), prefill]).prefill,
        Some(1)
    );
    assert_eq!(best(always, &[decode]).prefill, None);
    assert_eq!(
        best(
            always,
            &[
                decode,
                Candidate {
                    identity: 1,
                    ..prefill
                }
            ]
        )
        .prefill,
        None
    );
    assert_eq!(
        best(always, &[decode, both(0)]).prefill,
        None,
        "a Both worker never prefills for another"
    );
    assert!(place(&always, &[prefill], 1).is_empty());
}

#[test]
fn a_hand_over_prefers_a_neighbouring_gpu_then_the_same_node_then_the_same_zone() {
    let at = |node, zone| Candidate {
        node,
        zone,
        ..worker(Role::Prefill, 0)
    };
    let job = Job {
        disaggregation: Disaggregation::Always,
        ..JOB
    };
    let on_island = |worker| Candidate {
        gpu_island: 7,
        ..worker
    };
    let plans = place(
        &job,
        &[
            on_island(worker(Role::Decode, 0)),
            at(2, 1),
            at(1, 0),
            at(0, 0),
            on_island(at(0, 0)),
        ],
        4,
    );
    assert_eq!(
        plans
            .iter()
            .map(|plan| plan.prefill.unwrap())
            .collect::<Vec<_>>(),
        [4, 3, 2, 1]
    );
}

#[test]
fn a_shortlist_of_a_large_fleet_loses_little() {
    let (mut random, job) = (fastrand::Rng::with_seed(1), Job { pulls: true, ..JOB });
    for _ in 0..50 {
        let draw = |node| {
            let cached = if random.u8(..20) == 0 {
                random.u32(..8000)
            } else {
                0
            };
            let pressure = Pressure {
                queued_prefill_tokens: random.u64(..20_000),
                ..decoding(random.u32(..30))
            };
            Candidate {
                pressure,
                node,
                ..worker([Role::Both, Role::Prefill][random.usize(..2)], cached)
            }
        };
        let fleet: Vec<_> = (0..300).map(draw).collect();
        let sketches = fleet
            .iter()
            .enumerate()
            .map(|(index, worker)| (index, Sketch::of(worker), worker.cached[2]));
        let few: Vec<_> = shortlist(job.prompt_tokens, sketches)
            .into_iter()
            .map(|index| fleet[index])
            .collect();
        assert!(
            few.len() <= 17 && best(job, &few).cost.total() < 1.1 * best(job, &fleet).cost.total()
        );
    }
}

#[test]
fn there_is_a_choice_exactly_when_several_plans_exist() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let disaggregation = [
            Disaggregation::Auto,
            Disaggregation::Always,
            Disaggregation::Never,
        ][random.usize(..3)];
        let candidates: Vec<_> = (0..random.usize(..5))
            .map(|_| Candidate {
                identity: random.u64(..2),
                ..worker(
                    [Role::Both, Role::Prefill, Role::Decode][random.usize(..3)],
                    0,
                )
            })
            .collect();
        assert_eq!(
            has_choice(
                disaggregation,
                candidates
                    .iter()
                    .map(|worker| (worker.role, worker.identity))
            ),
            place(
                &Job {
                    disaggregation,
                    ..JOB
                },
                &candidates,
                2
            )
            .len()
                > 1
        );
    }
}

#[test]
fn a_booking_counts_until_the_worker_reports_it_or_it_is_released() {
    let mut ledger = Ledger::default();
    ledger.book(1, queued(100));
    ledger.book(2, queued(20));
    ledger.report(
        &Load {
            queued_prefill_tokens: 3,
            ..Load::default()
        },
        16,
        &[],
    );
    assert_eq!(ledger.pressure(), queued(123));
    ledger.report(
        &Load {
            queued_prefill_tokens: 103,
            ..Load::default()
        },
        16,
        &[1],
    );
    ledger.release(1);
    assert_eq!(ledger.pressure(), queued(123));
    ledger.release(2);
    assert_eq!((ledger.pressure(), ledger.bookings()), (queued(103), 0));
}
