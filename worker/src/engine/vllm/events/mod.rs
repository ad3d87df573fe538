//! Follows vLLM's KV events over ZeroMQ, and asks for a replay of any that it has missed.

mod decode;
mod mirror;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::time::timeout;
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

pub use self::mirror::Mirror;

const REPLAY_SILENCE_LIMIT: Duration = Duration::from_secs(2);
/// A gap shows only in the next message, so after this long without one a replay is asked for anyway.
const QUIET_SPELL: Duration = Duration::from_secs(2);
const END_OF_REPLAY: u64 = u64::MAX;

pub struct Follower<'a> {
    pub mirror: &'a Mutex<Mirror>,
    pub endpoint: String,
    pub replay_endpoint: String,
    /// The number of the next batch.
    pub next: u64,
}

impl Follower<'_> {
    pub async fn run(mut self) -> Infallible {
        loop {
            let Err(error) = self.subscribe().await;
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot follow vLLM's KV events"
            );
            tokio::time::sleep(QUIET_SPELL).await;
        }
    }

    async fn subscribe(&mut self) -> Result<Infallible> {
        let mut socket = SubSocket::new();
        socket.connect(&self.endpoint).await?;
        socket.subscribe("").await?;
        let (mut last_live, mut is_checked) = (None, false);
        loop {
            let message = match timeout(QUIET_SPELL, socket.recv()).await {
                Ok(message) => message?,
                Err(_) => {
                    if !std::mem::replace(&mut is_checked, true) {
                        self.catch_up().await;
                    }
                    continue;
                }
            };
            let (sequence, payload) = split(&message)?;
            is_checked = false;
            if last_live.replace(sequence) >= Some(sequence) {
                self.lose_track("its numbering has started again");
                self.next = 0;
            }
            if sequence > self.next {
                self.catch_up().await;
            }
            self.accept(sequence, payload);
        }
    }

    /// A failed replay leaves the gap for [`Self::accept`] to find.
    async fn catch_up(&mut self) {
        if let Err(error) = self.replay().await {
            tracing::warn!(
                error = format!("{error:#}"),
                "vLLM did not replay its KV events"
            );
        }
    }

    async fn replay(&mut self) -> Result<()> {
        let mut socket = DealerSocket::new();
        timeout(REPLAY_SILENCE_LIMIT, socket.connect(&self.replay_endpoint)).await??;
        let mut request = ZmqMessage::from(Vec::new());
        request.push_back(self.next.to_be_bytes().to_vec().into());
        socket.send(request).await?;
        loop {
            match split(&timeout(REPLAY_SILENCE_LIMIT, socket.recv()).await??)? {
                (END_OF_REPLAY, _) => return Ok(()),
                (sequence, payload) => self.accept(sequence, payload),
            }
        }
    }

    fn accept(&mut self, sequence: u64, payload: &[u8]) {
        if sequence < self.next {
            return;
        }
        if sequence > self.next {
            self.lose_track("some are missing, and too old to be replayed");
        }
        self.next = sequence.saturating_add(1);
        match decode::batch(payload) {
            Ok(events) => {
                let mut mirror = self.mirror.lock();
                events.into_iter().for_each(|event| mirror.apply(event));
            }
            Err(error) => self.lose_track(&format!("{error:#}")),
        }
    }

    fn lose_track(&self, cause: &str) {
        tracing::warn!(
            cause,
            "lost track of vLLM's KV events; starting from an empty cache"
        );
        self.mirror.lock().start_over();
    }
}

/// The sequence number and the payload are the last two frames. What is before them varies by version and socket.
fn split(message: &ZmqMessage) -> Result<(u64, &[u8])> {
    ensure!(message.len() >= 2, "a message has too few frames");
    let [sequence, payload] = [2, 1].map(|from_end| {
        &message
            .get(message.len() - from_end)
            .expect("it is long enough")[..]
    });
    Ok((
        u64::from_be_bytes(
            sequence
                .try_into()
                .context("a sequence number is not 8 bytes")?,
        ),
        payload,
    ))
}
