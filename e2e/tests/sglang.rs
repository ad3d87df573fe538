//! Real SGLang, as `sglang` on PATH: the conformance suite, and a fleet of all three engines. SGLang
//! listens on every address, so `e2e/run sglang` runs this in a network namespace.

use baton_e2e::conformance::{
    self, Layouts, Subject, at_rest, find_process, request, smollm2, take_out_of_service,
};
use baton_e2e::{Api, Reply, Signal, TinyModel, merged, pool, signal, smollm2_folder};
use futures::future::join_all;
use serde_json::{Value, json};

async fn sglang() -> Subject {
    Subject::sglang(smollm2_folder().await, smollm2::BLOCK_BYTES)
}

#[tokio::test]
async fn one_worker_with_tiers_conforms() {
    conformance::one_worker_with_tiers(&sglang().await, async |api| {
        smollm2::follows_every_option(api).await;
        refuses_what_it_cannot_do(api).await;
        let worker = at_rest(api, "w-0").await;
        assert_eq!(worker["engine"], "SGLang 1.0.1");
        assert!(worker["engine_problem"].is_null(), "{worker}");
    })
    .await;
}

async fn refuses_what_it_cannot_do(api: &Api) {
    let schema = json!({"type": "json_schema", "json_schema": {"schema": {"type": "x"}}});
    for (request, cause) in [
        (json!({"prompt": [1, 49_152]}), "vocabulary"),
        (json!({"prompt": "a", "response_format": schema}), "type"),
        (
            json!({"prompt": "a", "repetition_penalty": 3}),
            "repetition_penalty",
        ),
    ] {
        let reply = api.try_ask(request).await;
        assert_eq!(reply.status, 400, "{}", reply.raw);
        assert!(reply.error().contains(cause), "{}", reply.raw);
    }
}

#[tokio::test]
async fn prefill_plus_decode_conforms() {
    conformance::prefill_and_decode_workers(&sglang().await, "Baton").await;
}

#[tokio::test]
async fn two_ranks_move_their_blocks() {
    let model = TinyModel::for_transformers(json!({}));
    let two_ranks = json!({"engine": {"args": ["--tp-size", "2"]}});
    let layouts = Layouts {
        prefill: two_ranks.clone(),
        decode: two_ranks,
        window_blocks: 0,
    };
    let sglang = Subject::sglang(&model, TinyModel::BLOCK_BYTES);
    conformance::hand_over_and_host_tier(&sglang, layouts).await;
}

#[tokio::test]
async fn the_shared_pool_and_a_peer_give_the_blocks_of_another_worker() {
    let model = TinyModel::for_transformers(json!({}));
    let sglang = Subject::sglang(&model, TinyModel::BLOCK_BYTES);
    conformance::shared_pool_and_peer(&sglang, json!({})).await;
}

#[tokio::test]
async fn without_its_linker_it_serves_and_says_why() {
    let sglang = sglang().await;
    let with_markers = smollm2::with_markers().await;
    let changes = json!({
        "model": {"name": "thinker", "path": with_markers.path()},
        "engine": {"args": ["--disable-radix-cache"]},
        "kvCache": {"host": "64Mi"},
    });
    let stack = sglang.start(json!({}), &[sglang.pool("w", changes)]).await;
    smollm2::keeps_to_a_form_after_reasoning(&stack, "thinker").await;
    let problem = &at_rest(&stack, "w-0").await["block_problem"];
    let problem = problem.as_str().unwrap();
    assert!(
        problem.contains("beside --disable-radix-cache"),
        "{problem}"
    );
}

/// It needs `vllm` on PATH too.
#[tokio::test]
async fn three_engines_serve_one_model_and_share_no_blocks() {
    let sglang = sglang().await;
    let vllm = Subject::vllm(&sglang.model, sglang.block_bytes);
    let with_a_tier = json!({"kvCache": {"host": "64Mi"}});
    let pools = [
        pool("native", &sglang.model, json!({"engine": {"threads": 1}})),
        sglang.pool("sglang", with_a_tier.clone()),
        vllm.pool("vllm", with_a_tier),
    ];
    let stack = sglang.start(json!({}), &pools).await;
    let request = request(&stack, "lamp", 100, 80).await;
    let expected = begin_on_sglang(&stack, &request).await;
    let expected = Reply::read(expected).await.token_ids();

    for reply in join_all((0..8).map(|_| stack.ask(request.clone()))).await {
        assert_eq!(reply.token_ids(), expected, "{}", reply.worker());
    }
    // Placement may leave a slower engine idle.
    for pool in ["native", "vllm"] {
        let asking = stack.with_header("x-baton-pool", pool);
        let reply = asking.ask(request.clone()).await;
        assert_eq!(reply.worker(), format!("{pool}-0"));
        assert_eq!(reply.token_ids(), expected, "{pool}");
    }
    for worker in stack.workers().await {
        assert_eq!(worker["totals"]["received_blocks"], 0, "{worker}");
    }

    let scheduler = find_process(&stack, "sglang-0", "sglang::scheduler").await;
    let stream = begin_on_sglang(&stack, &request).await;
    signal(scheduler, Signal::KILL);
    assert_eq!(Reply::read(stream).await.token_ids(), expected);
    assert_eq!(stack.metric("baton_takeovers_total").await, 1.0);
}

const OTHER_ENGINES: [&str; 2] = ["native-0", "vllm-0"];

/// On a CPU it is the slowest of the three, so a router would not choose it.
async fn begin_on_sglang(api: &Api, request: &Value) -> reqwest::Response {
    let stopped = join_all(OTHER_ENGINES.map(|id| take_out_of_service(api, id))).await;
    let streamed = merged(request.clone(), json!({"stream": true}));
    let stream = api.begin(streamed).await;
    assert_eq!(stream.headers()["x-baton-decode-worker"], "sglang-0");
    for pid in stopped {
        signal(pid, Signal::CONT);
    }
    for id in OTHER_ENGINES {
        at_rest(api, id).await;
    }
    stream
}
