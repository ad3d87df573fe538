//! Answers other workers' pulls.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::BlockCache;
use baton_blocks::tiers::Level;
use baton_blocks::transfer::{KEEP_ALIVE, Origin, Pull, Sender, TransferError};
use baton_protocol::Ticket;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::Store;
use crate::command::{Command, Commands};
use crate::lease::Progress;
use crate::stall_detector::StallDetector;

const MAX_CONNECTIONS: usize = 1024;
/// For each pull that reaches below the device.
const SCRATCH_BYTES: usize = 2 << 20;
/// How long a pull waits for its prefill request to arrive.
const PREFILL_ARRIVAL_LIMIT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A prefill that a pull follows.
struct FollowedPrefill {
    progress: watch::Receiver<Progress>,
    /// Its lease is over, so no more blocks will come.
    has_ended: bool,
}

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
        let (sender, pull) = Sender::accept(stream, &self.token, self.identity).await?;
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
        let command = match pull.lease {
            Some(ticket) if sent.is_ok() && !pull.awaits_start => Command::Cancel(ticket),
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
        let prefill = match pull.lease {
            Some(ticket) => self.follow(ticket).await,
            None => None,
        };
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
        // After its lease has ended, nobody knows whether a prefill computed a block.
        let unknown_origin = match pull.lease {
            Some(_) => Origin::Fresh,
            None => Origin::Reused,
        };
        self.send_blocks(sender, pull, prefill, unknown_origin)
            .await
    }

    async fn follow(&self, ticket: Ticket) -> Option<FollowedPrefill> {
        Some(FollowedPrefill {
            progress: self.leases.find(ticket, PREFILL_ARRIVAL_LIMIT).await?,
            has_ended: false,
        })
    }

    async fn send_blocks(
        &self,
        mut sender: Sender<TcpStream>,
        pull: &Pull,
        mut prefill: Option<FollowedPrefill>,
        unknown_origin: Origin,
    ) -> Result<(), TransferError> {
        // Released together, last block first, so that eviction keeps the prefix whole.
        let mut prefix = self.device.lookup(&pull.hashes[..pull.skip]);
        let mut lent_bytes = Vec::new();
        let mut index = pull.skip;
        while let Some(&hash) = pull.hashes.get(index) {
            if let Some(block) = self.device.get(hash) {
                let origin = prefill
                    .as_ref()
                    .map_or(unknown_origin, |prefill| prefill.origin_of(index));
                sender.send_block(origin, hash, &block).await?;
                prefix.push(block);
                index += 1;
            } else if let Some(prefill) = &prefill
                && prefill
                    .progress
                    .borrow()
                    .copy_lent(index, hash, &mut lent_bytes)
            {
                sender
                    .send(prefill.origin_of(index), hash, &lent_bytes)
                    .await?;
                index += 1;
            } else if let Some(prefill) = &mut prefill
                && !prefill.has_ended
            {
                // The prefill may still be queued, and may need these very blocks to start.
                drop(prefix);
                prefill.await_progress(&mut sender).await?;
                prefix = self.device.lookup(&pull.hashes[..index]);
            } else {
                return self.send_stored(sender, pull, index, unknown_origin).await;
            }
        }
        Ok(())
    }

    /// Goes on from the host and the disk at block `next`, without disturbing the device.
    async fn send_stored(
        &self,
        mut sender: Sender<TcpStream>,
        pull: &Pull,
        mut next: usize,
        origin: Origin,
    ) -> Result<(), TransferError> {
        let mut empty = BlockCache::scratch(SCRATCH_BYTES, self.device.block_bytes())?.into();
        while next < pull.hashes.len() {
            let compute_time = self.block_compute_time();
            let loaded = self
                .tiers
                .load(&pull.hashes, next, &mut empty, Level::Disk, compute_time)
                .await;
            if loaded.is_empty() {
                return sender.end().await;
            }
            for (_, mut block) in loaded {
                sender
                    .send(origin, pull.hashes[next], block.bytes_mut())
                    .await?;
                empty.push_back(block);
                next += 1;
            }
        }
        Ok(())
    }
}

impl FollowedPrefill {
    fn origin_of(&self, index: usize) -> Origin {
        match self.progress.borrow().reused {
            Some(reused) if index >= reused.0 => Origin::Fresh,
            _ => Origin::Reused,
        }
    }

    /// Returns when there may be news. If there is none for a while, it tells the other worker that
    /// this one is still working.
    async fn await_progress(
        &mut self,
        sender: &mut Sender<TcpStream>,
    ) -> Result<(), TransferError> {
        match timeout(KEEP_ALIVE, self.progress.changed()).await {
            Ok(changed) => self.has_ended = changed.is_err(),
            Err(_) => sender.keep_alive().await?,
        }
        Ok(())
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
        prefill.await_progress(&mut sender).await?;
    }
    sender.end().await
}

async fn until_stalled(stall_detector: &StallDetector) {
    while !stall_detector.is_stalled() {
        sleep(KEEP_ALIVE).await;
    }
}
