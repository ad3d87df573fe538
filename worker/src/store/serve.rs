//! Answers other workers' pulls.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::transfer::{KEEP_ALIVE, Pull, Sender, TransferError};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::Store;
use super::supply::{FollowedPrefill, PullSupply};
use crate::command::{Command, Commands};
use crate::lease::Progress;
use crate::stall_detector::StallDetector;

const MAX_CONNECTIONS: usize = 1024;
/// How long a pull waits for its prefill request to arrive.
const PREFILL_ARRIVAL_LIMIT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

impl Store {
    pub async fn serve(self, listener: TcpListener, engine: Commands) {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let store = self.clone();
                    let engine = engine.clone();
                    tokio::spawn(async move {
                        if let Err(error) = store.answer(stream, &engine, permit).await {
                            tracing::debug!(%peer, %error, "a pull ended early");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a pull");
                    sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn answer(
        &self,
        stream: TcpStream,
        engine: &Commands,
        permit: OwnedSemaphorePermit,
    ) -> Result<(), TransferError> {
        stream.set_nodelay(true)?;
        let (sender, pull) = self.endpoint.accept(stream, self.identity).await?;
        if pull.awaits_start {
            // There is one such call per queued prefill. They must not keep out the pulls that they
            // wait for.
            drop(permit);
        }
        let sent = tokio::select! {
            sent = self.send_reply(sender, &pull) => sent,
            // A stalled engine would keep the other worker waiting for blocks that never come.
            () = until_stalled(&engine.stall_detector), if pull.lease.is_some() => {
                Err(TransferError::Missing)
            }
        };
        // Either way the engine wakes, and sees that the blocks just sent are no longer held.
        let is_whole_pull = !pull.awaits_start && pull.stripe.is_none();
        let command = match pull.lease {
            Some(ticket) if sent.is_ok() && is_whole_pull => Command::Pulled(ticket),
            _ => Command::Wake,
        };
        engine.send(command).await;
        sent
    }

    async fn send_reply(
        &self,
        mut sender: Sender<TcpStream>,
        pull: &Pull,
    ) -> Result<(), TransferError> {
        sender.offer(pull, &self.device).await?;
        let progress = match pull.lease {
            Some(ticket) => self.leases.find(ticket, PREFILL_ARRIVAL_LIMIT).await,
            None => None,
        };
        let prefill = progress.map(FollowedPrefill::new);
        if pull.hashes.is_empty() {
            let note_of = |progress: &Progress| {
                if pull.awaits_start {
                    progress.reused.map(|_| String::new())
                } else {
                    progress.note.clone()
                }
            };
            return send_note(sender, prefill, note_of).await;
        }
        let mut supply = PullSupply::new(self, pull, prefill);
        self.endpoint.send(sender, pull, &mut supply).await
    }
}

/// Waits until `note_of` gives the note, or the lease ends.
async fn send_note(
    mut sender: Sender<TcpStream>,
    prefill: Option<FollowedPrefill>,
    note_of: impl Fn(&Progress) -> Option<String>,
) -> Result<(), TransferError> {
    let Some(mut prefill) = prefill else {
        return sender.end().await;
    };
    while !prefill.has_ended {
        let note = note_of(&prefill.progress.borrow());
        if let Some(note) = note {
            return sender.send_note(note.as_bytes()).await;
        }
        if timeout(KEEP_ALIVE, prefill.await_progress()).await.is_err() {
            sender.keep_alive().await?;
        }
    }
    sender.end().await
}

async fn until_stalled(stall_detector: &StallDetector) {
    while !stall_detector.is_stalled() {
        sleep(KEEP_ALIVE).await;
    }
}
