//! The connector's socket to the worker.

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::cache::{BLOCK_TOKENS, Cache, TOKEN_BYTES};
use super::settings::Settings;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Released {
        pin: u64,
    },
    Loaded {
        request_id: String,
        failed_blocks: Vec<usize>,
    },
}

pub struct Link {
    unsent: mpsc::UnboundedSender<Value>,
    replies: mpsc::UnboundedReceiver<Reply>,
}

impl Link {
    pub async fn connect() -> Self {
        let path = std::env::var("BATON_CONNECTOR_SOCKET").unwrap();
        let (reader, mut writer) = UnixStream::connect(path).await.unwrap().into_split();
        let (unsent, mut messages) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(message) = messages.recv().await {
                let _ = writer.write_all(format!("{message}\n").as_bytes()).await;
            }
        });
        let (received, replies) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut lines = BufReader::new(reader).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                received.send(serde_json::from_str(&line).unwrap()).unwrap();
            }
        });
        Self { unsent, replies }
    }

    pub fn introduce(&self, settings: &Settings, cache: &Cache) {
        let engine = json!({
            "groups": [{"kind": "full_attention", "block_size": BLOCK_TOKENS}],
            "blocks": cache.capacity(),
            "ranks": 1,
            "pid": std::process::id(),
            "tokens_per_step": settings.tokens_per_step,
            "fingerprint": "scripted",
            "speculates": false,
        });
        self.send("engine", engine);
        let layer = json!({
            "memory": 0,
            "offset": 0,
            "shape": [cache.capacity(), BLOCK_TOKENS, TOKEN_BYTES],
            "strides": [BLOCK_TOKENS * TOKEN_BYTES, TOKEN_BYTES, 1],
            "item_bytes": 1,
        });
        let tensors = json!({
            "rank": 0,
            "layers": [layer],
            "backends": ["scripted"],
            "memories": [{"file": {"path": cache.path(), "offset": 0}}],
        });
        self.send("tensors", tensors);
    }

    pub fn send(&self, kind: &str, fields: Value) {
        self.unsent.send(json!({kind: fields})).unwrap();
    }

    pub fn try_receive(&mut self) -> Option<Reply> {
        self.replies.try_recv().ok()
    }
}
