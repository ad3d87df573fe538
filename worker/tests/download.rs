//! Downloads from a small stand-in for the Hub, on loopback.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::http::{HeaderMap, StatusCode, Uri};
use baton_crds::WorkerPoolSpec;
use baton_worker::download::Hub;
use serde_json::json;

const CONFIG: &str = include_str!("../model/tests/fixtures/qwen3/config.json");
const INDEX: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
const FILES: [(&str, &str); 6] = [
    ("config.json", CONFIG),
    ("tokenizer.json", "{}"),
    ("model.safetensors.index.json", INDEX),
    ("one.safetensors", "1"),
    ("two.safetensors", "2"),
    ("pytorch_model.bin", "unwanted"),
];

/// Serves `org/model` to the token `secret`, fails its first request for a shard, and counts file
/// requests.
async fn hub(cache: &std::path::Path) -> (Hub, Arc<AtomicUsize>) {
    let requests = Arc::new(AtomicUsize::new(0));
    let shard_requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    let answer = async move |uri: Uri, headers: HeaderMap| {
        if headers
            .get("authorization")
            .is_none_or(|header| header != "Bearer secret")
        {
            return Err(StatusCode::UNAUTHORIZED);
        } else if uri.path() == "/api/models/org/model/revision/main" {
            let files = FILES.map(|(name, _)| json!({"rfilename": name}));
            return Ok(json!({"sha": "abc", "siblings": files}).to_string());
        }
        let file = uri
            .path()
            .strip_prefix("/org/model/resolve/abc/")
            .ok_or(StatusCode::NOT_FOUND)?;
        counted.fetch_add(1, SeqCst);
        if file.ends_with(".safetensors") && shard_requests.fetch_add(1, SeqCst) == 0 {
            return Err(StatusCode::BAD_GATEWAY);
        }
        FILES
            .iter()
            .find(|(name, _)| *name == file)
            .map(|(_, content)| content.to_string())
            .ok_or(StatusCode::NOT_FOUND)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    let hub = Hub {
        endpoint,
        cache: cache.into(),
        token: Some("secret".into()),
        offline: false,
    };
    (hub, requests)
}

fn spec(name: &str) -> WorkerPoolSpec {
    serde_json::from_value(json!({"router": "r", "model": {"name": name}})).unwrap()
}

#[tokio::test]
async fn workers_that_share_a_cache_download_once_and_then_need_no_hub() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, requests) = hub(cache.path()).await;
    let spec = spec("org/model");
    let (first, second) = tokio::join!(hub.model_folder(&spec), hub.model_folder(&spec));
    let folder = first.unwrap();
    assert_eq!(
        folder,
        cache.path().join("models--org--model/snapshots/abc")
    );
    assert_eq!(second.unwrap(), folder);
    assert_eq!(
        std::fs::read_to_string(folder.join("two.safetensors")).unwrap(),
        "2"
    );
    assert_eq!(
        requests.load(SeqCst),
        6,
        "five files, and one of them twice"
    );

    let offline = Hub {
        offline: true,
        ..hub
    };
    assert_eq!(offline.model_folder(&spec).await.unwrap(), folder);
    std::fs::remove_file(folder.join("two.safetensors")).unwrap();
    assert!(
        format!("{:#}", offline.model_folder(&spec).await.unwrap_err()).contains("HF_HUB_OFFLINE")
    );
}

#[tokio::test]
async fn a_refusal_names_the_model_and_the_fields_to_check() {
    let cache = tempfile::tempdir().unwrap();
    let (hub, _) = hub(cache.path()).await;
    for (hub, name, cause) in [
        (hub.clone(), "org/absent", "404 Not Found: check model.name"),
        (
            Hub {
                token: None,
                ..hub.clone()
            },
            "org/model",
            "model.tokenSecretRef",
        ),
        (hub, "../model", "not a Hub id"),
    ] {
        let error = format!("{:#}", hub.model_folder(&spec(name)).await.unwrap_err());
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
}
