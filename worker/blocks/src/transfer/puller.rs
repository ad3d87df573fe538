//! One connection of a pull, from its request until its blocks are in place.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_protocol::{FleetToken, Identity};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use super::arrivals::{Arrivals, Arrived};
use super::connection::{TransferError, in_time};
use super::format::Pull;
use super::receiver::Receiver;
use super::stripe::max_batch_blocks;
use crate::loan::{LentBlocks, Targets};
use crate::staging::Staging;

/// A worker to pull from.
#[derive(Clone)]
pub struct Peer {
    pub(super) address: String,
    pub(super) token: FleetToken,
    /// Of its blocks.
    pub(super) identity: Identity,
}

impl Peer {
    /// If the `outcome` of a first try may mean that the peer has yet to get a new fleet token, the
    /// same peer with the old one. A refusal may be lost to a reset.
    pub fn for_a_second_try<T>(&self, outcome: &Result<T, TransferError>) -> Option<Self> {
        let may_be_refusal = matches!(outcome, Err(TransferError::Refused | TransferError::Io(_)));
        let token = may_be_refusal.then(|| self.token.previous())??;
        Some(Self {
            token,
            ..self.clone()
        })
    }

    pub async fn connect(&self, pull: &Pull) -> Result<Receiver<TcpStream>, TransferError> {
        let stream = in_time(TcpStream::connect(&self.address)).await?;
        stream.set_nodelay(true)?;
        Receiver::request(stream, &self.token, self.identity, pull).await
    }
}

pub(super) struct Puller {
    /// Among the pull's connections.
    pub number: usize,
    pub pull: Pull,
    pub targets: Targets,
    pub staging: Staging,
    pub arrivals: watch::Sender<Arrivals>,
}

/// How far a connection has got.
struct Cursor {
    /// How long the sender's copy of the current batch was waited for.
    waited: Duration,
    /// The index of the first block that has not been received.
    next: usize,
    /// Of the last batch, to the device. It reports its own outcome.
    upload: Option<JoinHandle<()>>,
}

impl Puller {
    pub async fn run(self, peer: Peer) {
        let mut cursor = Cursor {
            waited: Duration::ZERO,
            next: self.pull.skip,
            upload: None,
        };
        let mut outcome = self.receive_all(&peer, &mut cursor).await;
        let first = self.pull.run_from(self.pull.skip).map(|run| run.start);
        if Some(cursor.next) <= first
            && let Some(peer) = peer.for_a_second_try(&outcome)
        {
            outcome = self.receive_all(&peer, &mut cursor).await;
        }
        if let Err(error) = outcome {
            let missing = self.pull.run_from(cursor.next);
            let index = missing.map_or(cursor.next, |run| run.start);
            self.arrivals.send_modify(|all| all.fail(index, error));
        }
    }

    async fn receive_all(&self, peer: &Peer, cursor: &mut Cursor) -> Result<(), TransferError> {
        let mut receiver = peer.connect(&self.pull).await?;
        if let Targets::OnGpu(blocks) = &self.targets
            && self.pull.can_map
        {
            receiver.consider_offer(&blocks.cache).await?;
        }
        let max_blocks = max_batch_blocks(self.targets.as_sink().block_bytes());
        while let Some(run) = self.pull.run_from(cursor.next) {
            cursor.next = run.start;
            let batch = receiver.next_batch().await?;
            let indices = run.start..run.start + batch.blocks.min(run.len()).min(max_blocks);
            cursor.waited = batch.waited_for_copy;
            match &self.targets {
                Targets::OnGpu(blocks) if batch.is_mapped => {
                    self.copy_slots(&mut receiver, blocks, indices, cursor)
                        .await?;
                }
                Targets::OnHost(blocks) => {
                    self.read_in_place(&mut receiver, blocks, indices, cursor)
                        .await?;
                }
                Targets::OnGpu(_) | Targets::InEngine(_) => {
                    self.read_and_upload(&mut receiver, indices, cursor).await?;
                }
            }
        }
        Ok(())
    }

    fn report(&self, arrived: Arrived) {
        self.arrivals
            .send_modify(|all| all.add(self.number, arrived));
    }

    async fn confirm_batch(&self, receiver: &mut Receiver<TcpStream>) {
        if self.pull.stripe.is_some() {
            receiver.confirm_batch().await;
        }
    }

    async fn read_in_place(
        &self,
        receiver: &mut Receiver<TcpStream>,
        blocks: &LentBlocks,
        indices: Range<usize>,
        cursor: &mut Cursor,
    ) -> Result<(), TransferError> {
        let started = Instant::now();
        let first = indices.start;
        let mut origins = Vec::new();
        let read_each = async {
            for index in indices {
                let hash = self.pull.hashes[index];
                origins.push(receiver.receive_into(hash, blocks.get(index)).await?);
            }
            self.confirm_batch(receiver).await;
            Ok(())
        };
        let outcome = read_each.await;
        cursor.next += origins.len();
        self.report(Arrived {
            first,
            origins,
            receiving: cursor.waited + started.elapsed(),
            copying: Duration::ZERO,
            is_mapped: false,
        });
        outcome
    }

    /// It returns while the upload is still under way.
    async fn read_and_upload(
        &self,
        receiver: &mut Receiver<TcpStream>,
        indices: Range<usize>,
        cursor: &mut Cursor,
    ) -> Result<(), TransferError> {
        let started = Instant::now();
        let sink = self.targets.as_sink();
        // The sender has the whole batch ready, so the buffer is not held while a prefill computes.
        let mut buffer = self.staging.take(indices.len(), sink.block_bytes()).await?;
        let first = indices.start;
        let mut origins = Vec::new();
        let read_each = async {
            for (number, hash) in self.pull.hashes[indices].iter().enumerate() {
                origins.push(receiver.receive(*hash, buffer.block_mut(number)).await?);
            }
            self.confirm_batch(receiver).await;
            Ok(())
        };
        let outcome = read_each.await;
        let receiving = cursor.waited + started.elapsed();
        if origins.is_empty() {
            return outcome;
        }

        if let Some(previous) = cursor.upload.take() {
            previous.await.map_err(io::Error::from)?;
        }
        cursor.next += origins.len();
        let number = self.number;
        let arrivals = self.arrivals.clone();
        cursor.upload = Some(spawn_blocking(move || {
            let started = Instant::now();
            let uploaded = buffer.upload(sink.as_ref(), first..first + origins.len());
            // An engine learns that a load has ended when its sink drops.
            drop(sink);
            let arrived = Arrived {
                first,
                origins,
                receiving,
                copying: started.elapsed(),
                is_mapped: false,
            };
            arrivals.send_modify(|all| match uploaded {
                Ok(()) => all.add(number, arrived),
                Err(error) => all.fail(first, TransferError::NotCopied(error)),
            });
        }));
        outcome
    }

    async fn copy_slots(
        &self,
        receiver: &mut Receiver<TcpStream>,
        blocks: &Arc<LentBlocks>,
        indices: Range<usize>,
        cursor: &mut Cursor,
    ) -> Result<(), TransferError> {
        let started = Instant::now();
        let first = indices.start;
        let hashes = &self.pull.hashes[indices];
        let origins = receiver.copy_slots(hashes, blocks.clone(), first).await?;
        cursor.next += origins.len();
        self.report(Arrived {
            first,
            origins,
            receiving: cursor.waited + started.elapsed(),
            copying: Duration::ZERO,
            is_mapped: true,
        });
        Ok(())
    }
}
