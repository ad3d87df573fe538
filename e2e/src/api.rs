//! A client for a router's two ports.

use std::time::Instant;

use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::{PATIENCE, eventually, merged};

const BUSY: [&str; 4] = ["booked", "running", "waiting", "held_blocks"];

#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub admin_url: String,
    /// Sent as the bearer token, to either port.
    pub key: Option<String>,
    client: reqwest::Client,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub raw: String,
    /// The body, or each event of a stream.
    pub parts: Vec<Value>,
}

impl Api {
    pub fn new(url: &str, admin_url: &str) -> Self {
        let client = baton_worker::download::http_client()
            .no_proxy()
            .timeout(PATIENCE)
            .build()
            .unwrap();
        Self {
            url: url.into(),
            admin_url: admin_url.into(),
            key: None,
            client,
        }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self {
            key: Some(key.into()),
            ..self.clone()
        }
    }

    async fn send(&self, request: reqwest::RequestBuilder) -> reqwest::Response {
        let request = self
            .key
            .iter()
            .fold(request, reqwest::RequestBuilder::bearer_auth);
        request.send().await.unwrap()
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::read(
            self.send(self.client.get(format!("{}{path}", self.url)))
                .await,
        )
        .await
    }

    pub async fn post(&self, path: &str, body: String) -> Reply {
        Reply::read(
            self.send(self.client.post(format!("{}{path}", self.url)).body(body))
                .await,
        )
        .await
    }

    pub async fn admin(&self, path: &str) -> Reply {
        Reply::read(
            self.send(self.client.get(format!("{}{path}", self.admin_url)))
                .await,
        )
        .await
    }

    pub async fn clear(&self, query: &str) -> Reply {
        Reply::read(
            self.send(
                self.client
                    .post(format!("{}/clear_kv_blocks{query}", self.admin_url)),
            )
            .await,
        )
        .await
    }

    /// Sends a chat or a completion, as its fields imply, and returns when the headers have come. By default
    /// it is greedy, asks the model `m` and returns token ids.
    pub async fn begin(&self, request: Value) -> reqwest::Response {
        let path = if request.get("messages").is_some() {
            "chat/completions"
        } else {
            "completions"
        };
        let body = merged(
            json!({"model": "m", "temperature": 0, "return_token_ids": true}),
            request,
        );
        self.send(
            self.client
                .post(format!("{}/v1/{path}", self.url))
                .json(&body),
        )
        .await
    }

    pub async fn try_ask(&self, request: Value) -> Reply {
        Reply::read(self.begin(request).await).await
    }

    /// The reply to a request that must succeed.
    pub async fn ask(&self, request: Value) -> Reply {
        let reply = self.try_ask(request).await;
        assert!(
            reply.status == 200 && reply.finish_reason().is_some(),
            "{} {}",
            reply.status,
            reply.raw
        );
        reply
    }

    /// When each token of a streamed request arrived.
    pub async fn token_times(&self, request: Value) -> Vec<Instant> {
        let (mut response, mut unread, mut times) =
            (self.begin(request).await, Vec::new(), Vec::new());
        assert_eq!(response.status(), 200);
        while let Some(chunk) = response.chunk().await.unwrap() {
            unread.extend(chunk);
            while let Some(end) = unread.windows(2).position(|pair| pair == b"\n\n") {
                let event: Value =
                    serde_json::from_slice(&unread["data: ".len()..end]).unwrap_or_default();
                times.extend(vec![
                    Instant::now();
                    event["choices"][0]["token_ids"]
                        .as_array()
                        .map_or(0, Vec::len)
                ]);
                unread.drain(..end + 2);
            }
        }
        times
    }

    pub async fn explain(&self, reply: &Reply) -> Value {
        self.admin(&format!(
            "/explain/{}",
            reply.header("x-request-id").unwrap()
        ))
        .await
        .parts
        .remove(0)
    }

    pub async fn topology(&self) -> Value {
        self.admin("/topology").await.parts.remove(0)
    }

    pub async fn workers(&self) -> Vec<Value> {
        self.topology().await["workers"].as_array().unwrap().clone()
    }

    /// Waits until the worker's entry in `/topology` satisfies `holds`, and returns it.
    pub async fn worker_when(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let found = async || {
            self.workers()
                .await
                .into_iter()
                .find(|worker| worker["id"] == id && holds(worker))
        };
        eventually(&format!("{id} is in the expected state"), found).await
    }

    /// The sum of the samples that start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let exposed = self.admin("/metrics").await.raw;
        let samples = exposed.lines().filter(|line| line.starts_with(prefix));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values
            .reduce(|a, b| a + b)
            .unwrap_or_else(|| panic!("there is no metric {prefix}"))
    }

    /// Waits until the workers report `requests` in all, and nothing is running, held or booked.
    pub async fn at_rest(&self, requests: u64) -> Vec<Value> {
        self.workers_when(|workers| count_requests(workers) >= requests && are_zero(workers, &BUSY))
            .await
    }

    /// As [`Self::at_rest`], while a client has yet to read its answer.
    pub async fn at_rest_apart_from_bookings(&self, requests: u64) -> Vec<Value> {
        self.workers_when(|workers| {
            count_requests(workers) >= requests && are_zero(workers, &BUSY[1..])
        })
        .await
    }

    /// Waits until this many workers are ready and at rest.
    pub async fn all_ready(&self, count: usize) -> Vec<Value> {
        let are_ready = |workers: &[Value]| {
            workers
                .iter()
                .filter(|worker| worker["state"] == "Ready")
                .count()
                == count
        };
        self.workers_when(|workers| are_ready(workers) && are_zero(workers, &BUSY))
            .await
    }

    async fn workers_when(&self, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        eventually("the workers are at rest", async || {
            Some(self.workers().await).filter(|workers| holds(workers))
        })
        .await
    }

    /// One of the workers' totals, summed.
    pub async fn total_at_rest(&self, requests: u64, total: &str) -> u64 {
        self.at_rest(requests)
            .await
            .iter()
            .map(|worker| worker["totals"][total].as_u64().unwrap())
            .sum()
    }
}

fn count_requests(workers: &[Value]) -> u64 {
    workers
        .iter()
        .map(|worker| worker["totals"]["requests"].as_u64().unwrap())
        .sum()
}

fn are_zero(workers: &[Value], fields: &[&str]) -> bool {
    workers
        .iter()
        .all(|worker| fields.iter().all(|field| worker[field] == 0))
}

impl Reply {
    pub async fn read(response: reqwest::Response) -> Self {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let raw = response.text().await.unwrap();
        let parts = match raw.strip_prefix("data: ") {
            Some(events) => {
                let events = events
                    .strip_suffix("\n\ndata: [DONE]\n\n")
                    .expect("a stream ends with [DONE]");
                events
                    .split("\n\ndata: ")
                    .map(|event| serde_json::from_str(event).unwrap())
                    .collect()
            }
            None => serde_json::from_str(&raw).into_iter().collect(),
        };
        Self {
            status,
            headers,
            raw,
            parts,
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn worker(&self) -> &str {
        self.header("x-baton-decode-worker").unwrap()
    }

    fn all<'a>(&'a self, pointers: &'a [&str]) -> impl Iterator<Item = &'a Value> {
        self.parts.iter().flat_map(move |part| {
            pointers
                .iter()
                .filter_map(move |pointer| part.pointer(pointer))
        })
    }

    fn ids(&self, pointers: &[&str]) -> Vec<u32> {
        self.all(pointers)
            .flat_map(|ids| ids.as_array().unwrap())
            .map(|id| id.as_u64().unwrap() as u32)
            .collect()
    }

    pub fn token_ids(&self) -> Vec<u32> {
        self.ids(&["/choices/0/token_ids"])
    }

    pub fn prompt_token_ids(&self) -> Vec<u32> {
        self.ids(&["/prompt_token_ids", "/choices/0/prompt_token_ids"])
    }

    pub fn text(&self) -> String {
        self.all(&[
            "/choices/0/text",
            "/choices/0/message/content",
            "/choices/0/delta/content",
        ])
        .filter_map(Value::as_str)
        .collect()
    }

    pub fn finish_reason(&self) -> Option<&str> {
        self.all(&["/choices/0/finish_reason"])
            .find_map(Value::as_str)
    }

    pub fn usage(&self) -> &Value {
        self.all(&["/usage"])
            .last()
            .expect("the reply has no usage")
    }

    pub fn cached_tokens(&self) -> u64 {
        self.usage()["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
    }

    pub fn error(&self) -> &str {
        self.all(&["/error/message"])
            .find_map(Value::as_str)
            .unwrap_or_else(|| panic!("no error in {}", self.raw))
    }
}
