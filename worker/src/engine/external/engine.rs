//! A running external engine, or one of its data-parallel ranks: what its requests and its
//! background tasks share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use baton_protocol::wire::Finish;
use baton_protocol::{BlockSize, Tokens};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::adapter::{Adapter, Generation};
use super::admission::Admission;
use super::cache::{EngineCache, FollowerBlocks, NodeBlocks};
use super::connector::{Connector, SchedulerFacts};
use super::embedding;
use super::events::Mirror;
use super::load::LoadTracker;
use crate::group::Group;
use crate::outputs::Outputs;
use crate::request::Decode;
use crate::store::Store;

/// Blocks that a copy or a NIXL lease holds make a reset fail, so it is tried again after each.
const RESET_RETRY_MILLIS: [u64; 5] = [200, 500, 1000, 2000, 4000];
/// No request has this salt, so a probe's blocks are never indexed or reused.
const PROBE_SALT: &str = "warm-up";

pub struct ExternalEngine {
    pub adapter: Box<dyn Adapter>,
    /// Of the process that the worker started. On a leader it serves HTTP.
    pub pid: u32,
    pub group: Group,
    pub embeds: bool,
    pub connector: Arc<Connector>,
    /// `None` if the engine has not loaded the connector.
    pub scheduler: Option<SchedulerFacts>,
    /// `None` if its blocks cannot be copied.
    pub cache: Option<Arc<EngineCache>>,
    /// Those that hold a part of each block in `cache`.
    pub followers: FollowerBlocks,
    pub block_size: BlockSize,
    pub mirror: Arc<Mutex<Mirror>>,
    pub load: Arc<LoadTracker>,
    pub admission: Arc<Admission>,
    pub store: Store,
    pub outputs: Outputs,
    /// Changes whenever a tier is cleared.
    pub clears: watch::Sender<()>,
    /// Wakes the complete prefills, so that they give up their leases.
    pub standstill: Notify,
    pub traffic: Traffic,
}

/// What has gone to and from the engine's server. The watchdog looks for changes.
#[derive(Default)]
pub struct Traffic {
    pub sent_requests: AtomicU64,
    /// Pieces of answers. Each shows that both the server and the scheduler are alive.
    pub token_chunks: AtomicU64,
    /// Those that do not involve the scheduler.
    pub server_answers: AtomicU64,
}

impl ExternalEngine {
    /// `None` if its blocks cannot be copied.
    pub fn own_blocks(&self) -> Option<NodeBlocks<'_>> {
        Some(NodeBlocks {
            cache: self.cache.as_ref()?,
            store: &self.store,
        })
    }

    /// Gives up the copies to lower tiers that have held the engine's blocks for this long.
    pub fn give_up_copies(&self, age: Duration) {
        let tiers = self.store.tiers();
        tiers.release_old_device_blocks(age, Instant::now());
        self.followers.give_up_copies(age);
    }

    /// Runs a request of the worker's own.
    pub async fn probe(&self, prompt_length: Tokens, max_tokens: u32) -> Result<()> {
        if self.embeds {
            return embedding::probe(self, prompt_length).await;
        }
        let generation = Generation {
            prompt: &vec![0; prompt_length.0],
            images: None,
            lora: None,
            decode: &Decode {
                max_tokens,
                ..Decode::default()
            },
            salt: Some(PROBE_SALT),
            priority: None,
            instructions: None,
            own_hand_over: None,
        };
        let chunks: Vec<_> = self
            .adapter
            .generate(generation)
            .await?
            .try_collect()
            .await?;
        let last = chunks
            .iter()
            .find(|chunk| chunk.output.finish() != Finish::None);
        last.context("the engine's answer ended early")?;
        self.traffic.token_chunks.fetch_add(1, Relaxed);
        Ok(())
    }

    /// An engine resets only while nothing holds a block, so retries preempt what is running.
    pub async fn reset_cache(&self) -> Result<()> {
        let mut outcome = self.adapter.reset_cache(false).await;
        for millis in RESET_RETRY_MILLIS {
            if outcome.is_ok() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(millis)).await;
            outcome = self.adapter.reset_cache(true).await;
        }
        outcome
    }
}
