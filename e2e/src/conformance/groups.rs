//! Workers that span two nodes, and workers with data-parallel ranks, on a tiny model.

use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::{Value, json};

use super::layouts::{self, Layouts};
use super::subject::{Subject, at_rest, descendants, is_running, take_out_of_service};
use crate::{Api, Reply, Signal, TinyModel, eventually, merged, signal};

/// `common` and `group` are changes to every pool, and to those that span nodes.
pub async fn two_nodes_give_the_ids_of_one(subject: &Subject, common: Value, group: Value) {
    let stack = subject
        .start(json!({}), &[subject.pool("w", common.clone())])
        .await;
    let expected = stack.ask(layouts::request()).await.token_ids();
    stack.stop().await;

    let group = merged(merged(common, json!({"nodes": 2})), group);
    let layouts = Layouts {
        prefill: group.clone(),
        decode: group,
        window_blocks: 0,
    };
    let by_every_path = layouts::hand_over_and_host_tier(subject, layouts).await;
    assert_eq!(by_every_path, expected);
}

/// `changes` are made to both pools.
pub async fn a_killed_followers_stream_is_taken_over(subject: &Subject, changes: Value) {
    let pools = [
        subject.pool("group", merged(changes.clone(), json!({"nodes": 2}))),
        subject.pool("spare", changes),
    ];
    let stack = subject.start(json!({}), &pools).await;
    let request = TinyModel::request(1, 50, 400);
    let leader = at_rest(&stack, "group-0").await;
    let follower = leader["followers"][0]["pid"].as_u64().unwrap();
    let engines = [
        descendants(leader["pid"].as_u64().unwrap()),
        descendants(follower),
    ]
    .concat();

    let spare = take_out_of_service(&stack, "spare-0").await;
    let expected = stack.ask(request.clone()).await.token_ids();
    let stream = stack
        .begin(merged(request.clone(), json!({"stream": true})))
        .await;
    assert_eq!(stream.headers()["x-baton-decode-worker"], "group-0");
    signal(follower, Signal::KILL);
    signal(spare, Signal::CONT);
    assert_eq!(Reply::read(stream).await.token_ids(), expected);
    assert!(stack.metric("baton_takeovers_total").await >= 1.0);

    let is_new = |worker: &Value| worker["pid"] != leader["pid"] && worker["state"] == "Ready";
    let healed = stack.worker_when("group-0", is_new).await;
    assert_ne!(healed["followers"][0]["pid"], follower);
    assert!(!engines.into_iter().any(is_running));
    let spare = take_out_of_service(&stack, "spare-0").await;
    assert_eq!(stack.ask(request).await.token_ids(), expected);
    signal(spare, Signal::KILL);
}

/// `changes` give the pool two data-parallel ranks.
pub async fn each_data_parallel_rank_is_routed_to(subject: &Subject, changes: Value) {
    const RANKS: [&str; 2] = ["w-0", "w-0/1"];
    let pool = subject.pool("w", merged(changes, json!({"kvCache": {"host": "16Mi"}})));
    let stack = subject.start(json!({}), &[pool]).await;
    for (rank, id) in RANKS.into_iter().enumerate() {
        let worker = at_rest(&stack, id).await;
        assert_eq!(worker["data_parallel_rank"], rank);
        assert!(worker["block_problem"].is_null(), "{worker}");
    }

    let request = |family| TinyModel::request(family, 196, 20);
    let mut first_answers = Vec::new();
    let mut prompts_by_rank = BTreeMap::<String, u64>::new();
    while prompts_by_rank.len() < RANKS.len() {
        let families = first_answers.len() as u64..first_answers.len() as u64 + 2;
        assert!(families.end <= 8, "only {prompts_by_rank:?} were used");
        for reply in join_all(families.map(|family| stack.ask(request(family)))).await {
            *prompts_by_rank.entry(reply.worker().into()).or_default() += 1;
            first_answers.push(reply);
        }
    }
    for (id, prompts) in &prompts_by_rank {
        let has_own_blocks = |worker: &Value| {
            let cached = &worker["cached_blocks"];
            cached["device"] == 13 * prompts
                && cached["host"] == 12 * prompts
                && worker["totals"]["generated_tokens"] == 20 * prompts
        };
        stack.worker_when(id, has_own_blocks).await;
    }
    for source in ["reused_device", "reused_host"] {
        for (family, first) in (0..).zip(&first_answers) {
            let again = stack.ask(request(family)).await;
            assert_eq!(again.worker(), first.worker());
            assert_eq!(again.token_ids(), first.token_ids());
            assert_eq!(stack.explain(&again).await["tokens"][source], 192);
            at_rest(&stack, again.worker()).await;
        }
        assert_eq!(stack.clear("?pool=w&tier=device").await.status, 200);
    }
    ranks_leave_with_their_leader(&stack, &RANKS).await;
}

async fn ranks_leave_with_their_leader(api: &Api, ranks: &[&str]) {
    let leader = at_rest(api, ranks[0]).await["pid"].as_u64().unwrap();
    signal(leader, Signal::KILL);
    eventually("no rank is listed", async || {
        let topology = api.topology().await;
        let listed = ["workers", "unreachable"].map(|list| topology[list].to_string());
        (!listed.concat().contains(ranks[1])).then_some(())
    })
    .await;
}
