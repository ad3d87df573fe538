//! Answers other workers' pulls.

use std::sync::Arc;
use std::time::Duration;

use baton_blocks::BlockCache;
use baton_blocks::tiers::Level;
use baton_blocks::transfer::{KEEP_ALIVE, Origin, Pull, Sender, TransferError};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::Store;
use super::leases::Progress;
use crate::engine::{Command, Commands};

const MAX_CONNECTIONS: usize = 1024;
/// For each pull that reaches below the device.
const SCRATCH_BYTES: usize = 2 << 20;
/// How long a pull waits for its prefill request to arrive.
const LEASE_PATIENCE: Duration = Duration::from_secs(1);

impl Store {
    pub async fn serve(self, listener: TcpListener, engine: Commands) {
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let (store, engine) = (self.clone(), engine.clone());
                    tokio::spawn(async move {
                        if let Err(error) = store.answer(stream, &engine).await {
                            tracing::debug!(%peer, %error, "a pull ended early");
                        }
                        drop(permit);
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a pull");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn answer(&self, stream: TcpStream, engine: &Commands) -> Result<(), TransferError> {
        stream.set_nodelay(true)?;
        let (sender, pull) = Sender::accept(stream, &self.0.token, self.0.identity).await?;
        // A stalled engine would keep the other worker waiting for blocks that never come.
        let stalled = async {
            while pull.lease == 0 || !engine.stall_detector.is_stalled() {
                tokio::time::sleep(KEEP_ALIVE).await;
            }
        };
        let sent = tokio::select! {
            sent = self.send_blocks(sender, &pull) => sent,
            () = stalled => Err(TransferError::Missing),
        };
        // Either way the engine wakes, and sees that the blocks just sent are no longer held.
        engine
            .send(if sent.is_ok() && pull.lease != 0 {
                Command::Cancel(pull.lease)
            } else {
                Command::Wake
            })
            .await;
        sent
    }

    async fn send_blocks(
        &self,
        mut sender: Sender<TcpStream>,
        pull: &Pull,
    ) -> Result<(), TransferError> {
        sender.offer(pull, &self.0.device).await?;
        let mut progress = match pull.lease {
            0 => None,
            ticket => self.0.leases.find(ticket, LEASE_PATIENCE).await,
        };
        if pull.hashes.is_empty() {
            return send_note(sender, progress).await;
        }
        let (mut held, mut copy) = (self.0.device.lookup(&pull.hashes[..pull.skip]), Vec::new());
        let mut more_may_come = progress.is_some();
        for (index, hash) in pull.hashes.iter().enumerate().skip(pull.skip) {
            let block = loop {
                let is_lent = progress
                    .as_ref()
                    .is_some_and(|progress| progress.borrow().copy(index, *hash, &mut copy));
                match (self.0.device.get(*hash), &mut progress) {
                    (None, _) if is_lent => break None,
                    (None, Some(progress)) if more_may_come => {
                        more_may_come = await_more(&mut sender, progress).await?
                    }
                    (None, _) => return self.send_stored(sender, pull, index).await,
                    (block, _) => break block,
                }
            };
            let origin = match &progress {
                Some(progress)
                    if progress
                        .borrow()
                        .first_fresh
                        .is_some_and(|first| index >= first) =>
                {
                    Origin::Fresh
                }
                // After its lease has ended, nobody knows whether a prefill computed this block.
                None if pull.lease != 0 => Origin::Fresh,
                _ => Origin::Reused,
            };
            match block {
                Some(block) => sender
                    .send_block(origin, *hash, &block)
                    .await
                    .map(|()| held.push(block))?,
                None => sender.send(origin, *hash, &copy).await?,
            }
        }
        Ok(())
    }

    /// Goes on from the host and the disk, without disturbing the device.
    async fn send_stored(
        &self,
        mut sender: Sender<TcpStream>,
        pull: &Pull,
        mut next: usize,
    ) -> Result<(), TransferError> {
        let mut empty = BlockCache::scratch(SCRATCH_BYTES, self.0.device.block_bytes())?.into();
        let origin = if pull.lease == 0 {
            Origin::Reused
        } else {
            Origin::Fresh
        };
        while next < pull.hashes.len() {
            let loaded = self
                .0
                .tiers
                .load(
                    &pull.hashes,
                    next,
                    &mut empty,
                    Level::Disk,
                    self.recompute_time(),
                )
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

/// Returns when there may be news, and says whether the lease still runs.
async fn await_more(
    sender: &mut Sender<TcpStream>,
    progress: &mut watch::Receiver<Progress>,
) -> Result<bool, TransferError> {
    match timeout(KEEP_ALIVE, progress.changed()).await {
        Ok(changed) => Ok(changed.is_ok()),
        Err(_) => sender.keep_alive().await.map(|()| true),
    }
}

async fn send_note(
    mut sender: Sender<TcpStream>,
    progress: Option<watch::Receiver<Progress>>,
) -> Result<(), TransferError> {
    let Some(mut progress) = progress else {
        return sender.end().await;
    };
    loop {
        let note = progress.borrow().note.clone();
        if let Some(note) = note {
            return sender.send_note(note.as_bytes()).await;
        } else if !await_more(&mut sender, &mut progress).await? {
            return sender.end().await;
        }
    }
}
