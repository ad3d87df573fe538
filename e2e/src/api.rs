//! A client for a router's two ports.

use std::time::Instant;

use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use crate::json::merged;
use crate::reply::Reply;
use crate::wait::{PATIENCE, eventually};

#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub admin_url: String,
    /// Sent as the bearer token, to either port.
    pub key: Option<String>,
    headers: Vec<(&'static str, String)>,
    client: reqwest::Client,
}

impl Api {
    pub fn new(url: &str, admin_url: &str) -> Self {
        let client = baton_worker::local_http_client()
            .timeout(PATIENCE)
            .build()
            .unwrap();
        Self {
            url: url.into(),
            admin_url: admin_url.into(),
            key: None,
            headers: Vec::new(),
            client,
        }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self {
            key: Some(key.into()),
            ..self.clone()
        }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.push((name, value.into()));
        api
    }

    async fn send(&self, mut request: RequestBuilder) -> Response {
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        request.send().await.unwrap()
    }

    async fn send_and_read(&self, request: RequestBuilder) -> Reply {
        Reply::read(self.send(request).await).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        let url = format!("{}{path}", self.url);
        self.send_and_read(self.client.get(url)).await
    }

    pub async fn post(&self, path: &str, body: String) -> Reply {
        let url = format!("{}{path}", self.url);
        self.send_and_read(self.client.post(url).body(body)).await
    }

    pub async fn admin(&self, path: &str) -> Reply {
        let url = format!("{}{path}", self.admin_url);
        self.send_and_read(self.client.get(url)).await
    }

    pub async fn clear(&self, query: &str) -> Reply {
        let url = format!("{}/clear_kv_blocks{query}", self.admin_url);
        self.send_and_read(self.client.post(url)).await
    }

    /// Sends a chat or a completion, as its fields imply, and returns when the headers have come.
    /// By default it is greedy, asks the model `m` and returns token ids.
    pub async fn begin(&self, request: Value) -> Response {
        let path = if request.get("messages").is_some() {
            "/v1/chat/completions"
        } else {
            "/v1/completions"
        };
        let defaults = json!({"model": "m", "temperature": 0, "return_token_ids": true});
        let body = merged(defaults, request);
        let url = format!("{}{path}", self.url);
        self.send(self.client.post(url).json(&body)).await
    }

    pub async fn try_ask(&self, request: Value) -> Reply {
        Reply::read(self.begin(request).await).await
    }

    /// The reply to a request that must succeed.
    pub async fn ask(&self, request: Value) -> Reply {
        let reply = self.try_ask(request).await;
        let has_succeeded = reply.status == 200 && reply.finish_reason().is_some();
        assert!(has_succeeded, "{} {}", reply.status, reply.raw);
        reply
    }

    /// When each token of a streamed request arrived.
    pub async fn token_times(&self, request: Value) -> Vec<Instant> {
        let mut response = self.begin(request).await;
        assert_eq!(response.status(), 200);
        let mut unread = Vec::new();
        let mut times = Vec::new();
        while let Some(chunk) = response.chunk().await.unwrap() {
            unread.extend(chunk);
            while let Some(event) = take_event(&mut unread) {
                if let Some(tokens) = event["choices"][0]["token_ids"].as_array() {
                    times.extend(vec![Instant::now(); tokens.len()]);
                }
            }
        }
        times
    }

    pub async fn explain(&self, reply: &Reply) -> Value {
        let path = format!("/explain/{}", reply.header("x-request-id").unwrap());
        self.admin(&path).await.parts.remove(0)
    }

    pub async fn topology(&self) -> Value {
        self.admin("/topology").await.parts.remove(0)
    }

    pub async fn workers(&self) -> Vec<Value> {
        self.topology().await["workers"].as_array().unwrap().clone()
    }

    /// Waits until the worker's entry in `/topology` satisfies `holds`, and returns it.
    pub async fn worker_when(&self, id: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("{id} is in the expected state"), async || {
            let mut workers = self.workers().await.into_iter();
            workers.find(|worker| worker["id"] == id && holds(worker))
        })
        .await
    }

    /// The sum of the samples that start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> f64 {
        let metrics = self.admin("/metrics").await.raw;
        let values: Vec<f64> = metrics
            .lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "there is no metric {prefix}");
        values.iter().sum()
    }

    /// Waits until the workers report `requests` in all, and nothing is running, held or booked.
    pub async fn at_rest(&self, requests: u64) -> Vec<Value> {
        self.workers_when(|workers| {
            sum_total(workers, "requests") >= requests && workers.iter().all(is_at_rest)
        })
        .await
    }

    /// As [`Self::at_rest`], while a client has yet to read its answer.
    pub async fn at_rest_apart_from_bookings(&self, requests: u64) -> Vec<Value> {
        self.workers_when(|workers| {
            sum_total(workers, "requests") >= requests && workers.iter().all(is_idle)
        })
        .await
    }

    /// Waits until this many workers are ready, and all are at rest.
    pub async fn all_ready(&self, count: usize) -> Vec<Value> {
        self.workers_when(|workers| {
            let ready = workers.iter().filter(|worker| worker["state"] == "Ready");
            ready.count() == count && workers.iter().all(is_at_rest)
        })
        .await
    }

    /// One of the workers' totals, summed once they are [at rest](Self::at_rest).
    pub async fn total_at_rest(&self, requests: u64, total: &str) -> u64 {
        sum_total(&self.at_rest(requests).await, total)
    }

    async fn workers_when(&self, holds: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        eventually("the workers are at rest", async || {
            let workers = self.workers().await;
            holds(&workers).then_some(workers)
        })
        .await
    }
}

/// Removes the first whole server-sent event from `unread`. One that is not JSON gives null.
fn take_event(unread: &mut Vec<u8>) -> Option<Value> {
    const END: &[u8] = b"\n\n";
    let length = unread.windows(END.len()).position(|bytes| bytes == END)?;
    let data = &unread["data: ".len()..length];
    let event = serde_json::from_slice(data).unwrap_or_default();
    unread.drain(..length + END.len());
    Some(event)
}

fn sum_total(workers: &[Value], total: &str) -> u64 {
    workers
        .iter()
        .map(|worker| worker["totals"][total].as_u64().unwrap())
        .sum()
}

fn is_idle(worker: &Value) -> bool {
    worker["running"] == 0 && worker["waiting"] == 0 && worker["held_blocks"] == 0
}

fn is_at_rest(worker: &Value) -> bool {
    is_idle(worker) && worker["booked"] == 0
}
