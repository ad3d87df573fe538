//! The connector's socket to the worker.

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::memory::{BLOCK_TOKENS, Memory};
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
        let path = std::env::var("BATON_CONNECTOR_SOCKETS").unwrap() + "/connector-0";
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

    pub fn introduce(&self, settings: &Settings, memory: &Memory) {
        let mut groups = vec![json!({"kind": "full_attention", "block_size": BLOCK_TOKENS})];
        if let Some(window) = settings.window {
            let kind = "sliding_window";
            groups.push(json!({"kind": kind, "block_size": BLOCK_TOKENS, "window": window}));
        }
        let engine = json!({
            "groups": groups,
            "blocks": memory.blocks(),
            "ranks": settings.tensor_ranks,
            "tensor_ranks": settings.tensor_ranks,
            "pid": std::process::id(),
            "tokens_per_step": settings.tokens_per_step,
            "fingerprint": "scripted",
        });
        if settings.node_rank == 0 {
            self.send("engine", engine);
        }
        let ranks = memory.describe();
        let mut by_node = ranks.chunks(settings.tensor_ranks / settings.nodes);
        for tensors in by_node.nth(settings.node_rank).unwrap() {
            self.send("tensors", tensors.clone());
        }
    }

    pub fn send(&self, kind: &str, fields: Value) {
        self.unsent.send(json!({kind: fields})).unwrap();
    }

    pub fn try_receive(&mut self) -> Option<Reply> {
        self.replies.try_recv().ok()
    }
}
