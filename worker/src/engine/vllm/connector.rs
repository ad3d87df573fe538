//! The socket that the connector in `worker/connector` relays vLLM's calls through: one JSON object a line.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use baton_blocks::outside::Layer;
use baton_protocol::wire::CacheGroup;
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Engine(Engine),
    Tensors(Tensors),
    Unshared {
        cause: String,
    },
    Allocated {
        ticket: String,
        request: String,
        found: u32,
        to_load: Vec<usize>,
    },
    Computed {
        ticket: String,
        pin: u64,
        blocks: Vec<usize>,
    },
    Finished {
        ticket: String,
    },
    Pulse {},
}

#[derive(Clone, Deserialize)]
pub struct Engine {
    pub groups: Vec<CacheGroup>,
    pub blocks: usize,
    pub ranks: usize,
    pub pid: u32,
    /// Opaque. Engines that differ in it must not exchange blocks.
    pub meaning: Value,
    pub speculates: bool,
}

#[derive(Clone, Deserialize)]
pub struct Tensors {
    pub rank: usize,
    pub layers: Vec<PlacedLayer>,
    pub backends: Vec<String>,
    pub memories: Vec<Memory>,
}

#[derive(Clone, Deserialize)]
pub struct PlacedLayer {
    pub memory: usize,
    #[serde(flatten)]
    pub layer: Layer,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    File {
        path: PathBuf,
        offset: usize,
    },
    Cuda {
        handle: Vec<u8>,
        offset: usize,
        uuid: String,
    },
}

/// What the connector says while vLLM starts.
#[derive(Clone, Default)]
pub struct Introduction {
    pub engine: Option<Engine>,
    pub tensors: Vec<Tensors>,
    pub unshared: Option<String>,
}

/// What vLLM's scheduler has done with one request.
pub enum Notice {
    /// It has its blocks, and vLLM had `found` tokens of it.
    Allocated {
        found: u32,
        load: Option<Load>,
    },
    /// The prompt's leading blocks are complete.
    Computed(Pin),
    Finished,
}

/// Each reply answers one guard, so the guards bound the queue.
type Replies = mpsc::UnboundedSender<Value>;

/// Blocks that vLLM has set aside, and that their request waits for. Dropping it lets the request go on, and
/// vLLM computes whatever has not been filled.
pub struct Load {
    pub blocks: Vec<usize>,
    pub filled: usize,
    request: String,
    replies: Replies,
}

impl Drop for Load {
    fn drop(&mut self) {
        let _ = self
            .replies
            .send(json!({"loaded": {"request": self.request, "failed_blocks": self.blocks[self.filled..]}}));
    }
}

/// Blocks that vLLM does not reuse until this drops.
pub struct Pin {
    pub blocks: Vec<usize>,
    number: u64,
    replies: Replies,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let _ = self.replies.send(json!({"released": {"pin": self.number}}));
    }
}

#[derive(Default)]
pub struct Connector {
    pub introduction: watch::Sender<Introduction>,
    /// By ticket. A request has at most a few notices for each of its blocks.
    followers: Mutex<HashMap<String, mpsc::UnboundedSender<Notice>>>,
    /// Changes whenever the scheduler shows that it is stepping.
    pub pulse: watch::Sender<()>,
}

/// One request's notices.
pub struct Notices {
    pub ticket: String,
    pub receiver: mpsc::UnboundedReceiver<Notice>,
    connector: Arc<Connector>,
}

impl Drop for Notices {
    fn drop(&mut self) {
        self.connector.followers.lock().remove(&self.ticket);
    }
}

impl Connector {
    pub fn follow(self: &Arc<Self>) -> Notices {
        let (ticket, (sender, receiver)) = (
            format!("{:032x}", fastrand::u128(..)),
            mpsc::unbounded_channel(),
        );
        self.followers.lock().insert(ticket.clone(), sender);
        Notices {
            ticket,
            receiver,
            connector: self.clone(),
        }
    }

    /// Ends only with an error, after which vLLM could wait for ever.
    pub async fn serve(self: Arc<Self>, listener: UnixListener) -> anyhow::Error {
        let mut links = tokio::task::JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(links.spawn(self.clone().relay(stream))),
                    Err(error) => return error.into(),
                },
                Some(Ok(Err(error))) = links.join_next() => return error.context("cannot understand vLLM's connector"),
            }
        }
    }

    /// A link that closes is no error. If vLLM has ended, its exit says more.
    async fn relay(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let ((reader, mut writer), (replies, mut unsent)) =
            (stream.into_split(), mpsc::unbounded_channel::<Value>());
        // Its own task, since the connector reads only between steps, and must never wait to write.
        tokio::spawn(async move {
            while let Some(reply) = unsent.recv().await
                && writer
                    .write_all(format!("{reply}\n").as_bytes())
                    .await
                    .is_ok()
            {}
        });
        let mut lines = BufReader::new(reader).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            self.hear(serde_json::from_str(&line)?, &replies);
        }
        Ok(())
    }

    fn hear(&self, message: Message, replies: &Replies) {
        let (ticket, notice) = match message {
            Message::Engine(engine) => {
                return self
                    .introduction
                    .send_modify(|known| known.engine = Some(engine));
            }
            Message::Tensors(tensors) => {
                return self
                    .introduction
                    .send_modify(|known| known.tensors.push(tensors));
            }
            Message::Unshared { cause } => {
                return self
                    .introduction
                    .send_modify(|known| known.unshared = Some(cause));
            }
            Message::Pulse {} => return self.pulse.send_replace(()),
            Message::Allocated {
                ticket,
                request,
                found,
                to_load,
            } => {
                let load = (!to_load.is_empty()).then(|| Load {
                    blocks: to_load,
                    filled: 0,
                    request,
                    replies: replies.clone(),
                });
                (ticket, Notice::Allocated { found, load })
            }
            Message::Computed {
                ticket,
                pin,
                blocks,
            } => (
                ticket,
                Notice::Computed(Pin {
                    blocks,
                    number: pin,
                    replies: replies.clone(),
                }),
            ),
            Message::Finished { ticket } => (ticket, Notice::Finished),
        };
        // A notice for a request that has been cancelled drops here, and its guard answers.
        if let Some(follower) = self.followers.lock().get(&ticket) {
            let _ = follower.send(notice);
        }
    }
}
