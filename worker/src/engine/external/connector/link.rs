//! The socket that the connector relays the engine's calls through: one JSON object per line.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use baton_protocol::Tokens;
use hashbrown::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::OwnedWriteHalf;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::introduction::{Introduction, RankTensors, SchedulerFacts};
use super::notice::{Notice, PendingLoad, Pin, PinnedBlocks, Replies, Reply};
use super::pages::{PageIndex, PageKey};
use super::table::{BlockTable, Run};

/// What the worker asks of the connector for one request.
#[derive(Serialize)]
pub struct Instructions {
    /// Names the request in the connector's messages.
    pub tag: String,
    /// The length of the prefix that the worker expects to load.
    pub promised_tokens: usize,
    /// Whether the prompt's blocks are to be pinned and reported once they are computed.
    pub wants_blocks: bool,
    /// For a model with window groups: the length of the one prefix whose window is wanted. No
    /// block after it is reported.
    pub checkpoint_tokens: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    Engine(SchedulerFacts),
    Tensors(RankTensors),
    Unshared {
        cause: String,
    },
    Unasked {},
    Allocated {
        tag: String,
        request_id: String,
        found_tokens: usize,
        to_load: Vec<usize>,
        #[serde(default)]
        other_groups: Vec<Run>,
    },
    Computed {
        tag: String,
        pin: u64,
        blocks: Vec<usize>,
        #[serde(default)]
        other_groups: Vec<Run>,
    },
    Finished {
        tag: String,
    },
    Heartbeat {
        /// The tags of the requests that wait for room, and hold no blocks.
        waiting: Vec<String>,
        /// Requests wait for room, and nothing has been computed since the last heartbeat.
        is_blocked: bool,
    },
    LoraLoaded(LoraId),
    /// The engine has set pages aside, and waits for them to be loaded.
    PagesWanted {
        tag: String,
        request_id: String,
        keys: Vec<PageKey>,
        pages: Vec<usize>,
    },
    /// These pages are in the engine's cache. They and all before them are pinned.
    PagesCached {
        pin: u64,
        keys: Vec<PageKey>,
        pages: Vec<usize>,
    },
}

#[derive(Default, Deserialize)]
struct LoraId {
    name: String,
    /// The engine's keys for the LoRA's pages depend on it.
    id: String,
}

#[derive(Clone, Copy, Default)]
pub struct Heartbeat {
    /// Since when requests have waited for room while the engine has computed nothing.
    pub blocked_since: Option<Instant>,
}

#[derive(Default)]
pub struct Connector {
    introduction: Mutex<Introduction>,
    /// By tag. A request reads its notices as they come, except during a load, when none come.
    subscribers: Mutex<HashMap<String, mpsc::UnboundedSender<Notice>>>,
    /// Its lock is taken before that of `subscribers`.
    pub(super) pages: Mutex<PageIndex>,
    message_count: AtomicU64,
    heartbeats: watch::Sender<Heartbeat>,
    last_lora: watch::Sender<LoraId>,
}

/// One request's notices.
pub struct Notices {
    tag: String,
    receiver: mpsc::UnboundedReceiver<Notice>,
    connector: Arc<Connector>,
}

impl Notices {
    pub fn tag(&self) -> &str {
        &self.tag
    }

    pub async fn next(&mut self) -> Notice {
        self.receiver
            .recv()
            .await
            .expect("the sender stays until this drops")
    }
}

impl Drop for Notices {
    fn drop(&mut self) {
        self.connector.subscribers.lock().remove(&self.tag);
    }
}

impl Connector {
    /// For an engine that is started without the connector. It is to share nothing, unless there is
    /// an `obstacle`.
    pub fn absent(obstacle: Option<String>) -> Self {
        let introduction = Introduction {
            is_unasked: obstacle.is_none(),
            why_no_connector: obstacle,
            ..Introduction::default()
        };
        Self {
            introduction: Mutex::new(introduction),
            ..Self::default()
        }
    }

    /// It is complete once the engine is ready.
    pub fn introduction(&self) -> Introduction {
        self.introduction.lock().clone()
    }

    /// Once the engine is ready, all messages come from its scheduler, and show that it is alive.
    pub fn message_count(&self) -> u64 {
        self.message_count.load(Relaxed)
    }

    /// They come several times a second while the scheduler has anything to do.
    pub fn heartbeats(&self) -> watch::Receiver<Heartbeat> {
        self.heartbeats.subscribe()
    }

    /// Of the LoRA that is being loaded.
    pub async fn lora_id(&self, name: &str) -> String {
        let mut loras = self.last_lora.subscribe();
        let loaded = loras.wait_for(|lora| lora.name == name).await;
        loaded.expect("it has the sender").id.clone()
    }

    /// Makes a tag for a request that is about to be sent.
    pub fn subscribe(self: &Arc<Self>) -> Notices {
        let tag = format!("{:032x}", fastrand::u128(..));
        let (sender, receiver) = mpsc::unbounded_channel();
        self.subscribers.lock().insert(tag.clone(), sender);
        Notices {
            tag,
            receiver,
            connector: self.clone(),
        }
    }

    /// Ends only with an error, after which the engine could wait for ever.
    pub async fn serve(self: Arc<Self>, listener: UnixListener) -> anyhow::Error {
        let mut links = JoinSet::new();
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        links.spawn(self.clone().read_messages(stream));
                    }
                    Err(error) => return error.into(),
                },
                Some(ended) = links.join_next() => {
                    if let Ok(Err(error)) = ended {
                        return error.context("cannot understand the engine's connector");
                    }
                }
            }
        }
    }

    /// A link that closes is no error. If the engine has ended, its exit says more.
    async fn read_messages(self: Arc<Self>, stream: UnixStream) -> Result<()> {
        let (reader, writer) = stream.into_split();
        let (replies, unsent) = mpsc::unbounded_channel();
        // The connector reads only between steps, so a write may wait. Reading must go on
        // meanwhile, or the connector would wait too.
        tokio::spawn(write_replies(writer, unsent));
        let mut lines = BufReader::new(reader).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            self.handle(serde_json::from_str(&line)?, &replies);
        }
        Ok(())
    }

    fn handle(&self, message: Message, replies: &Replies) {
        self.message_count.fetch_add(1, Relaxed);
        match message {
            Message::Engine(facts) => self.introduction.lock().scheduler = Some(facts),
            Message::Tensors(tensors) => self.introduction.lock().ranks.push(tensors),
            Message::Unshared { cause } => self.introduction.lock().sharing_error = Some(cause),
            Message::Unasked {} => self.introduction.lock().is_unasked = true,
            Message::Heartbeat {
                waiting,
                is_blocked,
            } => self.beat(&waiting, is_blocked),
            Message::Allocated {
                tag,
                request_id,
                found_tokens,
                to_load,
                other_groups,
            } => {
                let table = BlockTable {
                    blocks: to_load,
                    other_groups,
                };
                let is_load = !table.blocks.is_empty();
                let load = is_load.then(|| PendingLoad::new(table, request_id, replies));
                let found = Tokens(found_tokens);
                self.notify(&tag, Notice::Allocated { found, load });
            }
            Message::Computed {
                tag,
                pin,
                blocks,
                other_groups,
            } => {
                let pinned = PinnedBlocks {
                    table: BlockTable {
                        blocks,
                        other_groups,
                    },
                    _pin: Pin::new(pin, replies),
                };
                self.notify(&tag, Notice::Computed(pinned));
            }
            Message::LoraLoaded(lora) => {
                self.last_lora.send_replace(lora);
            }
            Message::Finished { tag } => self.notify(&tag, Notice::Finished),
            Message::PagesWanted {
                tag,
                request_id,
                keys,
                pages,
            } => {
                let load = PendingLoad::new(BlockTable::of_one_group(pages), request_id, replies);
                if let Some(found) = self.pages.lock().tokens_before(&tag, &keys) {
                    let load = Some(load);
                    self.notify(&tag, Notice::Allocated { found, load });
                }
            }
            Message::PagesCached { pin, keys, pages } => {
                let pin = Pin::new(pin, replies);
                let mut index = self.pages.lock();
                for (tag, notice) in index.note_cached(&keys, &pages, &pin) {
                    self.notify(&tag, notice);
                }
            }
        }
    }

    /// Says that the scheduler is alive, and which requests wait for room.
    pub(super) fn beat(&self, waiting: &[String], is_blocked: bool) {
        self.message_count.fetch_add(1, Relaxed);
        for tag in waiting {
            self.notify(tag, Notice::Waiting);
        }
        self.heartbeats.send_modify(|heartbeat| {
            let since = heartbeat.blocked_since.unwrap_or_else(Instant::now);
            heartbeat.blocked_since = is_blocked.then_some(since);
        });
    }

    /// A notice for a request that has been cancelled drops here, and its guard replies.
    pub(super) fn notify(&self, tag: &str, notice: Notice) {
        if let Some(subscriber) = self.subscribers.lock().get(tag) {
            let _ = subscriber.send(notice);
        }
    }
}

async fn write_replies(mut writer: OwnedWriteHalf, mut unsent: mpsc::UnboundedReceiver<Reply>) {
    while let Some(reply) = unsent.recv().await {
        let mut line = serde_json::to_vec(&reply).expect("a reply has only strings and numbers");
        line.push(b'\n');
        if writer.write_all(&line).await.is_err() {
            return;
        }
    }
}
