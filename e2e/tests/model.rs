//! SmolLM2-135M-Instruct against `reference/smollm2-135m.jsonl`: greedy outputs of transformers 5.27 in
//! float32, with the log-probability margin to the runner-up at each position.

use baton_e2e::hand_over::Pair;
use baton_e2e::{Api, Reply, SMOLLM2, Up, pool, router, smollm2_folder};
use futures::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};

/// Below this, rounding to bf16 may choose the runner-up.
const CLOSE_CALL: f64 = 0.25;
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

    fn check(&self, reply: &Reply) {
        assert_eq!(
            reply.prompt_token_ids(),
            self.prompt_token_ids,
            "{}",
            self.name
        );
        let ids = reply.token_ids();
        match ids
            .iter()
            .zip(&self.token_ids)
            .position(|(got, want)| got != want)
        {
            Some(parting) => {
                assert!(
                    self.margins[parting] < CLOSE_CALL,
                    "{} parts at {parting}: {:?}",
                    self.name,
                    reply.text()
                )
            }
            None => assert_eq!(
                (&ids, &reply.text()),
                (&self.token_ids, &self.text),
                "{}",
                self.name
            ),
        }
    }
}

#[tokio::test]
async fn every_path_gives_the_reference_answers() {
    let (cases, folder) = (cases(), smollm2_folder().await);
    let single = Up::start(&[
        router(json!({})),
        pool("w", folder, json!({"model": {"name": SMOLLM2}})),
    ])
    .await;
    let quickstart = Up::start(&[]).await;
    let mut expected = Vec::new();
    for case in &cases {
        let (alone, hit, split) = (
            case.ask(&single, &case.name).await,
            case.ask(&single, &case.name).await,
            case.ask(&quickstart, &case.name).await,
        );
        case.check(&alone);
        assert_eq!(
            [alone.cached_tokens(), hit.cached_tokens()],
            [0, (case.prompt_token_ids.len() as u64 - 1) / 16 * 16]
        );
        assert_eq!(
            split.header("x-baton-prefill-worker"),
            Some("chat-prefill-0")
        );
        assert_eq!(
            [hit.token_ids(), split.token_ids()],
            [alone.token_ids(), alone.token_ids()],
            "{}",
            case.name
        );
        expected.push(alone.token_ids());
    }
    let decode = &quickstart.at_rest(2 * cases.len() as u64).await[0];
    assert_eq!(
        decode["totals"]["prefilled_tokens"],
        cases.len(),
        "decode computes only each prompt's last token"
    );

    let batch = cases
        .iter()
        .zip(&expected)
        .cycle()
        .take(16)
        .enumerate()
        .map(async |(index, (case, expected))| {
            assert_eq!(
                &case.ask(&single, &index.to_string()).await.token_ids(),
                expected,
                "{} in a batch",
                case.name
            );
        });
    join_all(batch).await;
}

#[tokio::test]
async fn zeroing_the_transferred_bytes_changes_the_answer() {
    let (case, pair) = (
        cases().remove(0),
        Pair::start(&smollm2_folder().await).await,
    );
    let answer =
        |edit| pair.answer_with_forged_blocks(&case.prompt_token_ids, 7, BLOCK_BYTES, edit);
    assert_eq!(answer(|_| {}).await, case.token_ids[..7]);
    assert_ne!(answer(|bytes| bytes.fill(0)).await, case.token_ids[..7]);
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
    assert!(
        events.contains("chat.completion.chunk")
            && events.contains("Paris")
            && events.ends_with("data: [DONE]\n\n"),
        "{events}"
    );
}
