//! Real vLLM, as `vllm` on PATH. A server takes most of a minute to start, so each test has several stages.

use baton_e2e::{Api, Reply, Signal, Up, eventually, merged, pool, router, signal, smollm2_folder};
use serde_json::{Value, json};

/// Words, so that the model's choices are clear ones, and bf16 rounding does not decide them.
fn text(topic: &str, sentences: usize) -> String {
    (1..=sentences)
        .map(|number| format!("The {topic} number {number} is in room {number}.\n"))
        .collect()
}

/// A request whose prompt has exactly `prompt_tokens`.
async fn request(api: &Api, topic: &str, prompt_tokens: usize, output_tokens: usize) -> Value {
    // A token-id prompt needs the ids, and the native engine in the same stack is quick to give them.
    let probe =
        json!({"model": "native", "prompt": text(topic, prompt_tokens / 9 + 1), "max_tokens": 1});
    let mut prompt = api.ask(probe).await.prompt_token_ids();
    prompt.truncate(prompt_tokens);
    json!({"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": true})
}

async fn stack(placement: Value, pools: &[(&str, Value)]) -> Up {
    let model = smollm2_folder().await;
    let vllm = |(name, changes): &(&str, Value)| {
        pool(
            name,
            &model,
            merged(json!({"engine": {"kind": "VLLM"}}), changes.clone()),
        )
    };
    let others = [
        router(json!({"placement": placement})),
        pool("z-native", &model, json!({"model": {"name": "native"}})),
    ];
    Up::start(
        &others
            .into_iter()
            .chain(pools.iter().map(vllm))
            .collect::<Vec<_>>(),
    )
    .await
}

async fn at_rest(api: &Api, id: &str) -> Value {
    api.worker_when(id, |worker| {
        worker["running"] == 0 && worker["waiting"] == 0 && worker["held_blocks"] == 0
    })
    .await
}

async fn await_total(api: &Api, id: &str, total: &str, expected: u64) {
    api.worker_when(id, |worker| {
        worker["totals"][total].as_u64() >= Some(expected)
    })
    .await;
    assert_eq!(at_rest(api, id).await["totals"][total], expected, "{total}");
}

fn descendants(pid: u64) -> Vec<u64> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten();
    let lists =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("children")).ok());
    let children: Vec<u64> = lists
        .collect::<String>()
        .split_whitespace()
        .map(|child| child.parse().unwrap())
        .collect();
    children
        .iter()
        .flat_map(|child| [vec![*child], descendants(*child)].concat())
        .collect()
}

fn name_of(pid: u64) -> String {
    std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

#[tokio::test]
async fn one_vllm_with_tiers() {
    let folder = tempfile::tempdir().unwrap();
    // The device has 33 blocks.
    let cache =
        json!({"device": "12Mi", "host": "64Mi", "disk": {"size": "64Mi", "path": folder.path()}});
    let stack = stack(
        json!({}),
        &[(
            "w",
            json!({"kvCache": cache, "engine": {"args": ["--max-model-len", "512"]}}),
        )],
    )
    .await;
    let usual = request(&stack, "chair", 196, 50).await;
    let expected = offloads_twelve_and_then_none(&stack, &usual).await;
    an_evicted_prefix_comes_back_from_the_host(&stack, &usual, &expected).await;
    a_failed_load_is_computed(&stack, &usual, &expected, folder.path()).await;
    passes_on_options_and_cancellation(&stack).await;
    clears_idle_and_busy(&stack, &usual, &expected).await;
    a_frozen_engine_is_left_until_it_recovers(&stack, &usual, &expected).await;
    restarts(&stack, &usual, &expected).await;
}

async fn offloads_twelve_and_then_none(api: &Api, usual: &Value) -> Vec<u32> {
    let first = api.ask(usual.clone()).await;
    assert!(first.text().contains("is in room"), "{}", first.text());
    await_total(api, "w-0", "offloaded_blocks", 12).await;
    let again = api.ask(usual.clone()).await;
    assert_eq!(
        (
            first.cached_tokens(),
            again.cached_tokens(),
            again.token_ids()
        ),
        (0, 192, first.token_ids())
    );
    await_total(api, "w-0", "prefilled_tokens", 200).await;
    let worker = at_rest(api, "w-0").await;
    assert_eq!(
        worker["cached_blocks"],
        json!({"device": 15, "host": 12, "disk": 12})
    );
    assert_eq!(
        (&worker["totals"]["offloaded_blocks"], &worker["routed_by"]),
        (&json!(12), &json!("cache and load"))
    );
    first.token_ids()
}

async fn an_evicted_prefix_comes_back_from_the_host(api: &Api, usual: &Value, expected: &[u32]) {
    api.ask(request(api, "table", 500, 1).await).await;
    let reply = api.ask(usual.clone()).await;
    assert_eq!(
        (reply.token_ids(), reply.cached_tokens()),
        (expected.to_vec(), 192)
    );
    assert!(api.explain(&reply).await["tokens"]["reused_host"].as_u64() >= Some(160));
}

async fn a_failed_load_is_computed(
    api: &Api,
    usual: &Value,
    expected: &[u32],
    folder: &std::path::Path,
) {
    at_rest(api, "w-0").await;
    assert_eq!(api.clear("?tier=device,host").await.status, 200);
    let files = std::fs::read_dir(folder.join("baton-kv"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let path = files
        .into_iter()
        .find(|path| path.extension().unwrap() == "blocks")
        .unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[5 * 368_640..6 * 368_640].fill(0x41);
    std::fs::write(path, bytes).unwrap();
    let reply = api
        .ask(merged(usual.clone(), json!({"max_tokens": 10})))
        .await;
    assert_eq!(
        (&reply.token_ids()[..], reply.cached_tokens()),
        (&expected[..10], 80)
    );
    await_total(api, "w-0", "rejected_blocks", 1).await;
}

async fn passes_on_options_and_cancellation(api: &Api) {
    let chat = |changes| {
        merged(
            json!({"messages": [{"role": "user", "content": "What is the capital of France?"}]}),
            changes,
        )
    };
    let reply = api.ask(chat(json!({"cache_salt": "a"}))).await;
    assert_eq!(
        (reply.text().as_str(), reply.finish_reason()),
        ("The capital of France is Paris.", Some("stop"))
    );
    let cached = async |salt| {
        api.ask(chat(json!({"cache_salt": salt, "max_tokens": 1})))
            .await
            .cached_tokens()
    };
    assert_eq!([cached("a").await, cached("b").await], [32, 0]);
    // Each has its own salt, since a cache hit changes vLLM's rounding.
    let sampled = async |seed| {
        let options = json!({"temperature": 2, "seed": seed, "max_tokens": 5, "cache_salt": fastrand::u64(..).to_string()});
        api.ask(chat(options)).await.token_ids()
    };
    let scored = api
        .ask(chat(
            json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 1}),
        ))
        .await
        .parts
        .remove(0);
    let first = &scored["choices"][0]["logprobs"]["content"][0];
    assert_eq!(
        [&first["token"], &first["top_logprobs"][0]["token"]],
        ["The"; 2]
    );
    assert!(
        first["logprob"].as_f64() > first["top_logprobs"][1]["logprob"].as_f64(),
        "{first}"
    );
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["Rome"]}}});
    assert_eq!(
        api.ask(chat(json!({"response_format": format})))
            .await
            .text(),
        "\"Rome\""
    );
    assert_eq!(sampled(-1).await, sampled(-1).await);
    assert_ne!(sampled(-1).await, sampled(2).await);
    for field in ["kv_transfer_params", "vllm_xargs"] {
        assert_eq!(
            api.try_ask(chat(json!({field: {"x": 1}}))).await.status,
            400
        );
    }

    let generated = async || {
        at_rest(api, "w-0").await["totals"]["generated_tokens"]
            .as_u64()
            .unwrap()
    };
    let before = generated().await;
    drop(
        api.begin(chat(
            json!({"stream": true, "ignore_eos": true, "max_tokens": 450}),
        ))
        .await,
    );
    api.ask(chat(json!({"max_tokens": 20, "ignore_eos": true})))
        .await;
    assert!(
        generated().await < before + 200,
        "the stream went on after its client had gone"
    );
}

async fn clears_idle_and_busy(api: &Api, usual: &Value, expected: &[u32]) {
    let cached = async || at_rest(api, "w-0").await["cached_blocks"].take();
    assert_eq!(api.clear("").await.status, 200);
    assert_eq!(
        api.workers().await[0]["cached_blocks"],
        json!({"device": 0, "host": 0, "disk": 0})
    );
    let stream = api
        .begin(merged(
            usual.clone(),
            json!({"stream": true, "stream_options": {"include_usage": true}}),
        ))
        .await;
    assert_eq!(api.clear("").await.status, 200);
    let disturbed = Reply::read(stream).await;
    assert_eq!(
        (disturbed.cached_tokens(), disturbed.token_ids()),
        (0, expected.to_vec())
    );
    assert_eq!(cached().await, json!({"device": 0, "host": 0, "disk": 0}));
    assert_eq!(
        api.ask(merged(usual.clone(), json!({"max_tokens": 1})))
            .await
            .cached_tokens(),
        0
    );
    api.worker_when("w-0", |worker| {
        worker["cached_blocks"] == json!({"device": 12, "host": 12, "disk": 12})
    })
    .await;
}

async fn a_frozen_engine_is_left_until_it_recovers(api: &Api, usual: &Value, expected: &[u32]) {
    let processes = descendants(at_rest(api, "w-0").await["pid"].as_u64().unwrap());
    let core = *processes
        .iter()
        .find(|pid| name_of(**pid).contains("EngineCore"))
        .unwrap();
    let stream = api
        .begin(merged(
            usual.clone(),
            json!({"stream": true, "max_tokens": 20}),
        ))
        .await;
    signal(core, Signal::STOP);
    let is_noticed = async || {
        api.topology().await["unreachable"][0]["problem"] == "its engine has stopped stepping"
    };
    eventually("the stall is noticed", async || {
        is_noticed().await.then_some(())
    })
    .await;
    signal(core, Signal::CONT);
    assert_eq!(Reply::read(stream).await.token_ids(), expected[..20]);
}

async fn restarts(api: &Api, usual: &Value, expected: &[u32]) {
    let worker = at_rest(api, "w-0").await["pid"].as_u64().unwrap();
    let processes = descendants(worker);
    signal(
        *processes
            .iter()
            .find(|pid| name_of(**pid).contains("\0serve\0"))
            .unwrap(),
        Signal::KILL,
    );
    eventually("its blocks have left the index", async || {
        (api.workers().await.len() == 1).then_some(())
    })
    .await;
    eventually("its processes are gone", async || {
        processes
            .iter()
            .all(|pid| name_of(*pid).is_empty())
            .then_some(())
    })
    .await;
    let successor = api
        .worker_when("w-0", |successor| successor["state"] == "Ready")
        .await;
    assert_eq!(
        successor["cached_blocks"],
        json!({"device": 0, "host": 0, "disk": 12})
    );
    let reply = api
        .ask(merged(usual.clone(), json!({"max_tokens": 10})))
        .await;
    assert_eq!(
        (&reply.token_ids()[..], reply.cached_tokens()),
        (&expected[..10], 192)
    );
}

/// `BATON_E2E_TRANSFER=Nixl` runs it with vLLM's own connector.
#[tokio::test]
async fn prefill_plus_decode_gives_the_ids_of_one_vllm() {
    let transfer = std::env::var("BATON_E2E_TRANSFER").unwrap_or("Baton".into());
    let with_role = |role| json!({"role": role, "engine": {"transfer": transfer}});
    let stack = stack(
        json!({"disaggregation": "Always"}),
        &[
            ("decode", with_role("Decode")),
            ("prefill", with_role("Prefill")),
        ],
    )
    .await;
    let usual = request(&stack, "lamp", 196, 20).await;
    let split = stack.ask(usual.clone()).await;
    assert_eq!(
        (
            split.header("x-baton-prefill-worker"),
            split.cached_tokens()
        ),
        (Some("prefill-0"), 0)
    );
    await_total(&stack, "prefill-0", "prefilled_tokens", 196).await;
    let decode = stack
        .worker_when("decode-0", |worker| {
            worker["totals"]["generated_tokens"] == 20
        })
        .await;
    assert!(
        decode["totals"]["prefilled_tokens"].as_u64() <= Some(4),
        "{decode}"
    );
    assert_eq!(
        decode["totals"]["received_blocks"],
        if transfer == "Baton" { 12 } else { 0 }
    );

    stack.clear("?pool=decode").await;
    let again = stack.ask(usual.clone()).await;
    assert_eq!(
        (again.token_ids(), again.cached_tokens()),
        (split.token_ids(), 192),
        "the prefill worker's hit is reuse"
    );

    signal(
        at_rest(&stack, "prefill-0").await["pid"].as_u64().unwrap(),
        Signal::KILL,
    );
    stack.clear("?pool=decode").await;
    let alone = stack.ask(usual).await;
    assert_eq!(
        (
            alone.header("x-baton-prefill-worker"),
            alone.cached_tokens()
        ),
        (None, 0)
    );
    assert_eq!(alone.token_ids(), split.token_ids());
}

#[tokio::test]
async fn a_hybrid_model_and_a_silent_engine_are_served_and_explained() {
    let layers = ["sliding_attention", "full_attention"].repeat(15);
    let hybrid = json!({"engine": {"args": ["--hf-overrides", json!({"sliding_window": 32, "layer_types": layers}).to_string()]}});
    let silent =
        json!({"model": {"name": "silent"}, "engine": {"args": ["--no-enable-prefix-caching"]}});
    let stack = stack(
        json!({}),
        &[
            (
                "hybrid",
                merged(hybrid, json!({"kvCache": {"host": "64Mi"}})),
            ),
            ("silent", silent),
        ],
    )
    .await;
    let usual = request(&stack, "desk", 150, 1).await;
    assert_eq!(
        [
            stack.ask(usual.clone()).await.cached_tokens(),
            stack.ask(usual.clone()).await.cached_tokens()
        ],
        [0, 144]
    );
    let worker = stack
        .worker_when("hybrid-0", |worker| worker["cached_blocks"]["device"] == 9)
        .await;
    let groups = json!([{"kind": "sliding_window", "block_size": 16, "window": 32}, {"kind": "full_attention", "block_size": 16}]);
    assert_eq!(
        (&worker["cache_groups"], &worker["routed_by"]),
        (&groups, &json!("cache and load"))
    );
    assert!(
        worker["block_problem"]
            .as_str()
            .unwrap()
            .contains("sliding_window + full_attention"),
        "{worker}"
    );

    stack.ask(merged(usual, json!({"model": "silent"}))).await;
    stack
        .worker_when("silent-0", |worker| {
            worker["routed_by"]
                .as_str()
                .unwrap()
                .contains("sends no KV events")
        })
        .await;
}
