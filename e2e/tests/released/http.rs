//! A router's routes, the JSON that they return, and its metrics.

use baton_e2e::{Api, Fleet, Reply, TinyModel, Worker, eventually, merged, pool, proxy};
use baton_protocol::wire::state_update::Update;
use baton_protocol::wire::{CacheGroup, Device};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::release::{Facts, Release};

const ROUTES_FILE: &str = "routes.txt";
const METRICS_FILE: &str = "metrics.txt";
/// Programs compare the values of these keys with fixed words.
const ENUM_KEYS: [&str; 8] = [
    "code",
    "finish_reason",
    "kind",
    "object",
    "role",
    "routed_by",
    "state",
    "type",
];

pub async fn record(release: &Release) {
    let seen = Observations::gather().await;
    release.write_facts(ROUTES_FILE, &seen.routes);
    release.write_facts(METRICS_FILE, &seen.metrics);
}

#[tokio::test]
async fn every_route_key_metric_and_label_is_still_offered() {
    let current = Observations::gather().await;
    for release in Release::all() {
        release.assert_all_kept(&release.facts(ROUTES_FILE), &current.routes);
        release.assert_all_kept(&release.facts(METRICS_FILE), &current.metrics);
    }
}

#[derive(Default)]
struct Observations {
    routes: Facts,
    metrics: Facts,
}

impl Observations {
    /// Add to what this asks, but change nothing: the fixtures hold the answers.
    async fn gather() -> Self {
        let model = TinyModel::new(1);
        let fleet = Fleet::default();
        // It never answers, so it serves as a degraded shared pool and as an unreachable worker.
        let silent_listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let silent_address = silent_listener.local_addr().unwrap();
        let disk = tempfile::tempdir().unwrap();
        let tiers = json!({
            "host": "1Mi",
            "disk": {"size": "1Mi", "path": disk.path()},
            "pool": {"url": format!("redis://{silent_address}")},
        });
        let prefill = pool("w", &model, json!({"role": "Prefill", "kvCache": tiers}));
        let prefill = fleet.worker(&prefill, 0).await;
        let decode = pool("w", &model, json!({"role": "Decode"}));
        let decode = fleet.worker(&decode, 0).await;

        let mut seen = Self::default();
        let split = json!({"placement": {"disaggregation": "Always"}});
        let (_router, api) = fleet
            .router(split, &[prefill.address, decode.address])
            .await;
        api.worker_when("w0", |worker| {
            worker["tiers"]["pool"]["state"] == "Degraded"
        })
        .await;
        seen.add_reply("GET /topology", &api.admin("/topology").await);
        seen.ask_serving_port(&api).await;
        seen.ask_admin_port(&api).await;

        let gpu_worker = disguise_as_gpu_worker(&decode).await;
        let (mut router, api) = fleet.router(json!({}), &[gpu_worker]).await;
        Fleet::set_workers(&mut router, &[gpu_worker, silent_address]).await;
        let topology = eventually("a worker is unreachable", async || {
            let reply = api.admin("/topology").await;
            reply.parts[0]["unreachable"][0]["problem"]
                .is_string()
                .then_some(reply)
        });
        seen.add_reply("GET /topology", &topology.await);
        seen
    }

    async fn ask_serving_port(&mut self, api: &Api) {
        self.add_reply("GET /v1/models", &api.get("/v1/models").await);

        let completion = merged(TinyModel::request(1, 40, 3), json!({"logprobs": 2}));
        let completed = api.ask(completion.clone()).await;
        self.add_reply("POST /v1/completions", &completed);
        let id = completed.header("x-request-id").unwrap();
        self.add_reply(
            "GET /explain/ID",
            &api.admin(&format!("/explain/{id}")).await,
        );

        let mut chat = json!({
            "messages": [{"role": "user", "content": "hello"}],
            "max_tokens": 3,
            "logprobs": true,
            "top_logprobs": 2,
        });
        // Every token is a whole character, so that every event has text.
        chat["logit_bias"] = json!({b'a'.to_string(): 100});
        self.add_reply("POST /v1/chat/completions", &api.ask(chat.clone()).await);

        // Tokens that reach the router together share an event, so a short answer may be just one.
        let streaming = json!({
            "stream": true,
            "stream_options": {"include_usage": true},
            "max_tokens": 500,
            "ignore_eos": true,
        });
        let streamed = api.ask(merged(completion, streaming.clone())).await;
        self.add_reply("POST /v1/completions (streamed)", &streamed);
        let streamed = api.ask(merged(chat.clone(), streaming)).await;
        self.add_reply("POST /v1/chat/completions (streamed)", &streamed);

        let refused = api
            .try_ask(merged(chat.clone(), json!({"temperature": -1})))
            .await;
        self.add_reply("POST /v1/chat/completions (bad field)", &refused);
        let refused = api.try_ask(merged(chat, json!({"model": "other"}))).await;
        self.add_reply("POST /v1/chat/completions (unknown model)", &refused);
    }

    async fn ask_admin_port(&mut self, api: &Api) {
        for path in ["/healthz", "/readyz", "/topology"] {
            self.add_reply(&format!("GET {path}"), &api.admin(path).await);
        }
        self.add_reply("POST /clear_kv_blocks", &api.clear("?tier=device").await);
        let metrics = api.admin("/metrics").await;
        self.add_reply("GET /metrics", &metrics);
        self.add_metrics(&metrics.raw);
    }

    fn add_reply(&mut self, route: &str, reply: &Reply) {
        self.routes
            .insert(format!("{route} status {}", reply.status));
        for name in reply.headers.keys() {
            if name.as_str().starts_with("x-") {
                self.routes.insert(format!("{route} header {name}"));
            }
        }
        for part in &reply.parts {
            self.add_json(&format!("{route} body"), part);
        }
    }

    fn add_json(&mut self, path: &str, value: &Value) {
        let key = path.rsplit('.').next().unwrap();
        let description = match value {
            Value::Null => "null".to_owned(),
            Value::Bool(_) => "a boolean".to_owned(),
            Value::Number(number) if number.is_f64() => "a number".to_owned(),
            Value::Number(_) => "an integer".to_owned(),
            // Any prose after a colon may change.
            Value::String(text) if ENUM_KEYS.contains(&key) => {
                format!("{:?}", text.split(':').next().unwrap())
            }
            Value::String(_) => "a string".to_owned(),
            Value::Array(items) => {
                for item in items {
                    self.add_json(&format!("{path}[]"), item);
                }
                "a list".to_owned()
            }
            Value::Object(fields) => {
                // A completion's `top_logprobs` has tokens for keys.
                if key != "top_logprobs[]" || fields.contains_key("logprob") {
                    for (name, field) in fields {
                        self.add_json(&format!("{path}.{name}"), field);
                    }
                }
                "an object".to_owned()
            }
        };
        self.routes.insert(format!("{path} is {description}"));
    }

    /// Each metric's type, and each label that each of its series has.
    fn add_metrics(&mut self, text: &str) {
        for line in text.lines() {
            if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
                self.metrics.insert(name_and_type.to_owned());
            } else if !line.starts_with('#') {
                let (name, rest) = line.split_once('{').unwrap_or((line, "}"));
                let (labels, _) = rest.split_once('}').unwrap();
                let name = name.split(' ').next().unwrap();
                for label in labels.split(',') {
                    self.metrics.insert(format!("{name}{{{label}}}"));
                }
            }
        }
    }
}

/// Makes a worker report what only one on a GPU, or with a sliding window, would.
async fn disguise_as_gpu_worker(worker: &Worker) -> std::net::SocketAddr {
    proxy(worker, |mut message, _| {
        match &mut message.update {
            Some(Update::Hello(hello)) => {
                hello.topology.get_or_insert_default().devices = vec![Device {
                    numa_node: Some(0),
                    peer_uuids: vec!["GPU-1".into()],
                    ..Device::default()
                }];
            }
            Some(Update::Changes(changes)) => {
                let load = changes.load.get_or_insert_default();
                load.cache_groups = vec![CacheGroup {
                    kind: "sliding_window".into(),
                    block_size: 16,
                    window: Some(64),
                }];
                load.routing_problem = "a problem".into();
                load.block_problem = "a problem".into();
            }
            _ => {}
        }
        vec![message]
    })
    .await
}
