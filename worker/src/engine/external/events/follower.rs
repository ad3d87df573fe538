//! Follows KV events over ZeroMQ, and asks for a replay of any that it has missed.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::timeout;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::decode;
use super::mirror::Mirror;

const REPLAY_TIMEOUT: Duration = Duration::from_secs(2);
/// A gap shows only in the next message, so after this long without one a replay is asked for.
const IDLE_CHECK_DELAY: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_secs(2);
/// The sequence number that ends a replay.
pub(super) const END_OF_REPLAY: u64 = u64::MAX;

pub struct Endpoints {
    pub live: String,
    pub replay: String,
}

impl Endpoints {
    /// vLLM gives each data-parallel rank a socket of its own only if the name has `inproc` in it.
    pub fn in_folder(folder: &Path) -> Self {
        Self {
            live: format!("ipc://{}/inproc-events", folder.display()),
            replay: format!("ipc://{}/inproc-replay", folder.display()),
        }
    }

    /// As both engines name them.
    pub fn of_rank(&self, rank: usize) -> Self {
        let suffix = match rank {
            0 => String::new(),
            _ => format!("_dp{rank}"),
        };
        Self {
            live: format!("{}{suffix}", self.live),
            replay: format!("{}{suffix}", self.replay),
        }
    }
}

pub async fn follow(endpoints: &Endpoints, mirror: &Mutex<Mirror>) -> Infallible {
    let mut follower = Follower {
        endpoints,
        mirror,
        next_sequence: 0,
    };
    loop {
        let Err(error) = follower.subscribe().await;
        tracing::warn!(
            error = format!("{error:#}"),
            "cannot follow the engine's KV events"
        );
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}

struct Follower<'a> {
    endpoints: &'a Endpoints,
    mirror: &'a Mutex<Mirror>,
    next_sequence: u64,
}

struct Batch<'a> {
    sequence: u64,
    payload: &'a [u8],
}

impl Follower<'_> {
    async fn subscribe(&mut self) -> Result<Infallible> {
        let mut socket = SubSocket::new();
        socket.connect(&self.endpoints.live).await?;
        socket.subscribe("").await?;
        let mut last_live_sequence = None;
        let mut may_have_missed_some = true;
        loop {
            let Ok(message) = timeout(IDLE_CHECK_DELAY, socket.recv()).await else {
                if may_have_missed_some {
                    self.catch_up().await;
                    may_have_missed_some = false;
                }
                continue;
            };
            may_have_missed_some = true;
            let message = message?;
            let batch = Batch::of(&message)?;
            if last_live_sequence.is_some_and(|last| batch.sequence <= last) {
                self.start_over("its numbering has started again");
                self.next_sequence = 0;
            }
            last_live_sequence = Some(batch.sequence);
            if batch.sequence > self.next_sequence {
                self.catch_up().await;
            }
            self.apply(batch);
        }
    }

    /// A failed replay leaves the gap for [`Self::apply`] to find.
    async fn catch_up(&mut self) {
        if let Err(error) = self.replay().await {
            tracing::warn!(
                error = format!("{error:#}"),
                "the engine did not replay its KV events"
            );
        }
    }

    async fn replay(&mut self) -> Result<()> {
        let mut socket = DealerSocket::new();
        timeout(REPLAY_TIMEOUT, socket.connect(&self.endpoints.replay)).await??;
        let mut request = ZmqMessage::from(Vec::new());
        request.push_back(self.next_sequence.to_be_bytes().to_vec().into());
        socket.send(request).await?;
        loop {
            let message = timeout(REPLAY_TIMEOUT, socket.recv()).await??;
            let batch = Batch::of(&message)?;
            if batch.sequence == END_OF_REPLAY {
                return Ok(());
            }
            self.apply(batch);
        }
    }

    fn apply(&mut self, batch: Batch) {
        if batch.sequence < self.next_sequence {
            return;
        }
        if batch.sequence > self.next_sequence {
            self.start_over("some are missing, and too old to be replayed");
        }
        self.next_sequence = batch.sequence.saturating_add(1);
        match decode::batch(batch.payload) {
            Ok(events) => {
                let mut mirror = self.mirror.lock();
                for event in events {
                    mirror.apply(event);
                }
            }
            Err(error) => self.start_over(&format!("{error:#}")),
        }
    }

    fn start_over(&self, cause: &str) {
        tracing::warn!(
            cause,
            "lost track of the engine's KV events; starting from an empty cache"
        );
        self.mirror.lock().start_over();
    }
}

impl<'a> Batch<'a> {
    /// It is the last two frames. What is before them varies by version and socket.
    fn of(message: &'a ZmqMessage) -> Result<Self> {
        let frames: Vec<&[u8]> = message.iter().map(|frame| frame.as_ref()).collect();
        let &[sequence, payload] = frames
            .last_chunk()
            .context("a message has too few frames")?;
        let sequence = sequence
            .try_into()
            .context("a sequence number is not 8 bytes")?;
        Ok(Self {
            sequence: u64::from_be_bytes(sequence),
            payload,
        })
    }
}
