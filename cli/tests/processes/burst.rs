//! Bursts with shared prefixes on small caches, and fairness on a worker.

use baton_e2e::{Fleet, Reply};
use baton_protocol::wire::command::Action;
use baton_protocol::wire::start::Work;
use baton_protocol::wire::{CacheScope, Command, Decode, Finish, Start};
use futures::StreamExt;
use futures::future::join_all;

use super::*;

const BURST: u64 = 100;
const PREFIXES: u64 = 10;

/// Two thirds of its prompt are one of ten prefixes.
fn request_with_shared_prefix(index: u64, prompt_tokens: usize) -> Value {
    let shared = prompt_tokens * 2 / 3;
    let mut request = TinyModel::request(index % PREFIXES, shared, 8);
    let own = TinyModel::request(PREFIXES + index, prompt_tokens - shared, 8);
    let prompt = request["prompt"].as_array_mut().unwrap();
    prompt.extend_from_slice(own["prompt"].as_array().unwrap());
    request
}

async fn send_burst(stack: &Up, prompt_tokens: usize) -> Vec<Reply> {
    let ask = |index| stack.ask(request_with_shared_prefix(index, prompt_tokens));
    join_all((0..BURST).map(ask)).await
}

/// One prefill worker and some decode workers. The caches' sizes are in blocks.
async fn split_fleet(
    model: &TinyModel,
    engine: Value,
    prefill_blocks: usize,
    decode_workers: usize,
    decode_blocks: usize,
) -> Up {
    let workers = |name, role, replicas: usize, blocks: usize| {
        let cache = json!({"device": blocks * TinyModel::BLOCK_BYTES});
        let spec = json!({"role": role, "replicas": replicas, "kvCache": cache, "engine": engine});
        pool(name, model, spec)
    };
    Up::start(&[
        router(json!({"placement": {"disaggregation": "Always"}})),
        workers("prefill", "Prefill", 1, prefill_blocks),
        workers("decode", "Decode", decode_workers, decode_blocks),
    ])
    .await
}

#[tokio::test]
async fn a_burst_of_long_prompts_with_shared_prefixes_ends() {
    let model = TinyModel::new(1);
    let simulated = json!({"kind": "Simulated", "speedup": 20});
    // The prefill worker holds under four of the prompts.
    for (decode_workers, decode_blocks) in [(2, 5800), (8, 1450)] {
        let stack = split_fleet(
            &model,
            simulated.clone(),
            1450,
            decode_workers,
            decode_blocks,
        )
        .await;
        for reply in send_burst(&stack, 6000).await {
            assert_eq!(reply.token_ids().len(), 8);
        }
        stack.at_rest(2 * BURST).await;
    }
}

#[tokio::test]
async fn a_burst_on_small_caches_gives_the_answers_of_one_large_worker() {
    let model = TinyModel::new(1);
    let expected = send_burst(&one_worker(&model, json!({})).await, 300).await;
    let stack = split_fleet(&model, json!({"threads": 1}), 60, 2, 100).await;
    let replies = send_burst(&stack, 300).await;
    for (reply, expected) in replies.iter().zip(&expected) {
        assert_eq!(reply.token_ids(), expected.token_ids());
    }
    assert!(stack.total_at_rest(2 * BURST, "received_blocks").await > BURST);
}

fn start(ticket: u64, tenant: &str, prompt_tokens: usize, max_tokens: u32) -> Command {
    let start = Start {
        prompt: vec![ticket as u32; prompt_tokens],
        scope: Some(CacheScope {
            tenant: tenant.into(),
            ..CacheScope::default()
        }),
        work: Some(Work::Decode(Decode {
            max_tokens,
            ..Decode::default()
        })),
        ..Start::default()
    };
    Command {
        ticket,
        action: Some(Action::Start(start)),
    }
}

/// It speaks to the worker itself, so that no router's queue can be the one that is fair.
#[tokio::test]
async fn a_small_request_does_not_wait_for_another_tenants_long_ones() {
    const SMALL: u64 = 100;
    let model = TinyModel::new(1);
    let fleet = Fleet::default();
    // Four of the long prompts fill the cache.
    let cache = json!({"device": 4 * 363 * TinyModel::BLOCK_BYTES});
    let spec = json!({"engine": {"kind": "Simulated"}, "kvCache": cache});
    let worker = fleet.worker(&pool("w", &model, spec), 0).await;

    let mut commands: Vec<_> = (1..=40)
        .map(|ticket| start(ticket, "a", 5800, 600))
        .collect();
    commands.push(start(SMALL, "b", 48, 4));
    let commands = futures::stream::iter(commands).chain(futures::stream::pending());
    let mut client = worker.client(Fleet::token()).await;
    let mut batches = client.generate(commands).await.unwrap().into_inner();
    loop {
        for output in batches.message().await.unwrap().unwrap().outputs {
            if output.finish() != Finish::None {
                assert_eq!(output.ticket, SMALL, "a long request finished first");
                assert_eq!(output.finish(), Finish::Length);
                return;
            }
        }
    }
}
