//! SmolLM2-135M-Instruct against `reference/smollm2-135m.jsonl`: greedy outputs of transformers
//! 5.27 in float32, with the log-probability margin to the runner-up at each position.

use baton_e2e::hand_over::Pair;
use baton_e2e::{Api, Reply, SMOLLM2, TinyModel, Up, pool, router, smollm2_folder};
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

/// Below this, rounding to bf16 may choose the runner-up.
const CLOSE_CALL: f64 = 0.25;
const BLOCK_SIZE: usize = 16;
const BLOCK_BYTES: usize = 368_640;

#[derive(Deserialize)]
struct Case {
    name: String,
    messages: Option<Value>,
    prompt: Option<String>,
    max_tokens: u32,
    prompt_token_ids: Vec<u32>,
    token_ids: Vec<u32>,
    margins: Vec<f64>,
    text: String,
}

fn cases() -> Vec<Case> {
    include_str!("../reference/smollm2-135m.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

impl Case {
    async fn ask(&self, api: &Api, salt: &str) -> Reply {
        let mut request =
            json!({"model": SMOLLM2, "max_tokens": self.max_tokens, "cache_salt": salt});
        match &self.messages {
            Some(messages) => request["messages"] = messages.clone(),
            None => request["prompt"] = json!(self.prompt),
        }
        api.ask(request).await
    }

    /// The reply must be the reference, or first differ from it at a close call.
    fn check(&self, reply: &Reply) {
        let name = &self.name;
        assert_eq!(reply.prompt_token_ids(), self.prompt_token_ids, "{name}");
        let ids = reply.token_ids();
        let text = reply.text();
        let first_difference = ids
            .iter()
            .zip(&self.token_ids)
            .position(|(found, expected)| found != expected);
        if let Some(position) = first_difference {
            let is_close_call = self.margins[position] < CLOSE_CALL;
            assert!(is_close_call, "{name} differs at {position}: {text:?}");
        } else {
            assert_eq!(ids, self.token_ids, "{name}");
            assert_eq!(text, self.text, "{name}");
        }
    }

    /// Whole blocks, and never the prompt's last token.
    fn reusable_tokens(&self) -> u64 {
        let blocks = (self.prompt_token_ids.len() - 1) / BLOCK_SIZE;
        (blocks * BLOCK_SIZE) as u64
    }
}

async fn one_worker() -> Up {
    let folder = smollm2_folder().await;
    let worker = pool("w", folder, json!({"model": {"name": SMOLLM2}}));
    Up::start(&[router(json!({})), worker]).await
}

#[tokio::test]
async fn every_path_gives_the_reference_answers() {
    let cases = cases();
    let single = one_worker().await;
    let quickstart = Up::start(&[]).await;
    let mut answers = Vec::new();
    for case in &cases {
        let alone = case.ask(&single, &case.name).await;
        case.check(&alone);
        assert_eq!(alone.cached_tokens(), 0);

        let hit = case.ask(&single, &case.name).await;
        assert_eq!(hit.cached_tokens(), case.reusable_tokens());
        assert_eq!(hit.token_ids(), alone.token_ids(), "{}", case.name);

        let split = case.ask(&quickstart, &case.name).await;
        let prefill_worker = split.header("x-baton-prefill-worker");
        assert_eq!(prefill_worker, Some("chat-prefill-0"));
        assert_eq!(split.token_ids(), alone.token_ids(), "{}", case.name);
        answers.push(alone.token_ids());
    }
    quickstart.at_rest(2 * cases.len() as u64).await;
    let decode = quickstart.worker_when("chat-decode-0", |_| true).await;
    assert_eq!(
        decode["totals"]["prefilled_tokens"],
        cases.len(),
        "decode computes only each prompt's last token"
    );

    let ask_in_batch = async |number: usize| {
        let index = number % cases.len();
        let case = &cases[index];
        let reply = case.ask(&single, &number.to_string()).await;
        assert_eq!(
            reply.token_ids(),
            answers[index],
            "{} in a batch",
            case.name
        );
    };
    join_all((0..16).map(&ask_in_batch)).await;
}

/// The quickstart's manifests, with caches of this many blocks.
fn quickstart_with_caches(prefill_blocks: usize, decode_blocks: usize) -> Vec<Value> {
    let text = include_str!("../../examples/quickstart.yaml");
    let mut manifests = Vec::new();
    for document in serde_yaml::Deserializer::from_str(text) {
        let mut manifest = Value::deserialize(document).unwrap();
        let spec = &mut manifest["spec"];
        if spec["role"] == "Prefill" {
            spec["kvCache"]["device"] = json!(prefill_blocks * BLOCK_BYTES);
        } else if spec["role"] == "Decode" {
            spec["kvCache"]["device"] = json!(decode_blocks * BLOCK_BYTES);
        }
        manifests.push(manifest);
    }
    manifests
}

/// The prompts are short, to save time, and the caches are small to match: the prefill worker's
/// holds fewer than four of the ten prefixes.
#[tokio::test]
async fn the_quickstart_finishes_a_burst_with_shared_prefixes() {
    const REQUESTS: u64 = 100;
    const PREFIXES: u64 = 10;
    const PREFIX_BLOCKS: usize = 6;
    const OWN_TOKENS: usize = 2 * BLOCK_SIZE;
    let random_ids = |seed, count| {
        let request = TinyModel::request(seed, count, 0);
        request["prompt"].as_array().unwrap().clone()
    };
    let request = |number| {
        let mut prompt = random_ids(number % PREFIXES, PREFIX_BLOCKS * BLOCK_SIZE);
        prompt.extend(random_ids(PREFIXES + number, OWN_TOKENS));
        json!({"model": SMOLLM2, "prompt": prompt, "max_tokens": 4, "ignore_eos": true})
    };

    let single = one_worker().await;
    let expected = join_all((0..REQUESTS).map(|number| single.ask(request(number)))).await;
    single.stop().await;

    let manifests = quickstart_with_caches(3 * PREFIX_BLOCKS + 1, 25 * PREFIX_BLOCKS);
    let quickstart = Up::start(&manifests).await;
    let replies = join_all((0..REQUESTS).map(|number| quickstart.ask(request(number)))).await;
    for (reply, expected) in replies.iter().zip(&expected) {
        assert_eq!(reply.token_ids(), expected.token_ids());
    }
    assert_ne!(
        quickstart.total_at_rest(REQUESTS, "received_blocks").await,
        0
    );
    let abandoned = quickstart.total_at_rest(REQUESTS, "abandoned_leases").await;
    assert_eq!(abandoned, 0, "the burst needed the backstop");
}

#[tokio::test]
async fn zeroing_the_transferred_bytes_changes_the_answer() {
    const TOKENS: u32 = 7;
    let case = cases().remove(0);
    let reference = &case.token_ids[..TOKENS as usize];
    let pair = Pair::start(&smollm2_folder().await).await;
    let answer =
        |edit| pair.answer_with_forged_blocks(&case.prompt_token_ids, TOKENS, BLOCK_BYTES, edit);
    assert_eq!(answer(|_| {}).await, reference);
    assert_ne!(answer(|bytes| bytes.fill(0)).await, reference);
}

#[tokio::test]
async fn the_printed_curl_line_gets_a_streamed_answer() {
    smollm2_folder().await;
    let mut quickstart = Up::start(&[]).await;
    let line = quickstart.process.line("curl ").await;
    let output = tokio::process::Command::new("sh")
        .args(["-c", &line])
        .env("no_proxy", "*")
        .output()
        .await
        .unwrap();
    let events = String::from_utf8(output.stdout).unwrap();
    assert!(events.contains("chat.completion.chunk"), "{events}");
    assert!(events.contains("Paris"), "{events}");
    assert!(events.ends_with("data: [DONE]\n\n"), "{events}");
}
