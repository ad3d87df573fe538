//! The leader's side of blocks that are in parts: it has every follower do for its own ranks what
//! it does itself. Only names and block numbers pass here. The bytes go from member to member.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_protocol::wire::{ClearRequest, Source};
use baton_protocol::{BlockHash, Blocks, Identity, Ticket};
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::node::{LoadOrder, SaveOrder};
use super::probe_store::ProbedBlocks;
use crate::engine::external::connector::{Introduction, SchedulerFacts};
use crate::group::{Call, FollowerLink, Hold, Topic};
use crate::publisher::CachedBlocks;

/// The first four come in this order, while the engine starts.
#[derive(Serialize, Deserialize)]
pub enum BlockCall {
    /// Answered with a [`MappedPart`].
    MapTensors(Option<SchedulerFacts>),
    StoreForProbe(ProbedBlocks),
    LoadForProbe(ProbedBlocks),
    /// With the worker's identity, or `None` if its blocks cannot be copied.
    OpenStore(Option<Identity>),
    /// These two are answered with a number of blocks.
    Loadable {
        hashes: Vec<BlockHash>,
        on_device: Blocks,
    },
    Load {
        order: LoadOrder,
        /// What computing a token takes, which only the leader measures.
        token_seconds: f64,
    },
    /// Answered when the follower has no more use for the blocks.
    Save {
        order: SaveOrder,
        lease: Option<Ticket>,
    },
    /// The lease lasts until the call is cancelled.
    OpenLease(Ticket),
    GiveUpCopies(Duration),
    Clear(ClearRequest),
    Adopt {
        source: Source,
        prefixes: Vec<Vec<BlockHash>>,
        cached: CachedBlocks,
    },
}

#[derive(Serialize, Deserialize)]
pub struct MappedPart {
    pub fingerprint: String,
    pub family: Option<String>,
}

/// Without any follower, every call returns at once.
#[derive(Clone, Default)]
pub struct FollowerBlocks(Arc<[Arc<FollowerLink>]>);

impl FollowerBlocks {
    pub fn new(followers: &[Arc<FollowerLink>]) -> Self {
        Self(followers.into())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `request` gets each follower's number.
    fn call(&self, hold: Option<Hold>, request: impl Fn(usize) -> BlockCall) -> Vec<Call> {
        let call = |follower: &Arc<FollowerLink>| {
            follower.call(
                Topic::Blocks,
                &request(follower.joining.member),
                hold.clone(),
            )
        };
        self.0.iter().map(call).collect()
    }

    async fn answers<T: DeserializeOwned>(&self, calls: Vec<Call>) -> Result<Vec<T>> {
        let answers = calls
            .into_iter()
            .zip(self.0.iter())
            .map(|(call, follower)| async {
                let answer = call.answer().await;
                answer.with_context(|| format!("on its follower {}", follower.joining.id))
            });
        try_join_all(answers).await
    }

    async fn await_all(&self, calls: Vec<Call>) -> Result<()> {
        self.answers::<()>(calls).await.map(drop)
    }

    pub(super) async fn map_tensors(&self, introduction: &Introduction) -> Result<Vec<MappedPart>> {
        let request = |_| BlockCall::MapTensors(introduction.scheduler.clone());
        self.answers(self.call(None, request)).await
    }

    pub(super) async fn store_for_probe(&self, blocks: &ProbedBlocks, hold: Hold) -> Result<()> {
        let request = |_| BlockCall::StoreForProbe(blocks.clone());
        self.await_all(self.call(Some(hold), request)).await
    }

    pub(super) async fn load_for_probe(&self, blocks: &ProbedBlocks, hold: Hold) -> Result<()> {
        let request = |_| BlockCall::LoadForProbe(blocks.clone());
        self.await_all(self.call(Some(hold), request)).await
    }

    pub async fn open_store(&self, identity: Option<Identity>) -> Result<()> {
        let request = |_| BlockCall::OpenStore(identity);
        self.await_all(self.call(None, request)).await
    }

    /// The longest start of `hashes` that all of them expect to be able to load.
    pub async fn loadable(&self, hashes: &[BlockHash], on_device: Blocks) -> Blocks {
        let request = |_| BlockCall::Loadable {
            hashes: hashes.to_vec(),
            on_device,
        };
        match self.answers(self.call(None, request)).await {
            Ok(each) => each.into_iter().fold(Blocks(hashes.len()), Blocks::min),
            Err(_) => Blocks(0),
        }
    }

    /// They begin at once. It gives how many of the table's blocks all of them have filled.
    pub fn load(
        &self,
        order: &LoadOrder,
        token_seconds: f64,
        hold: Hold,
    ) -> impl Future<Output = Result<Blocks>> + use<'_> {
        let part_of = |source: &Option<Source>, member| source.as_ref()?.for_follower(member);
        let calls = self.call(Some(hold), |member| BlockCall::Load {
            order: LoadOrder {
                hashes: order.hashes.clone(),
                found: order.found,
                table: order.table.clone(),
                peer: part_of(&order.peer, member),
                prefill: part_of(&order.prefill, member),
            },
            token_seconds,
        });
        let asked_for = Blocks(order.table.blocks.len());
        async move {
            let each = self.answers(calls).await?;
            Ok(each.into_iter().fold(asked_for, Blocks::min))
        }
    }

    pub fn save(&self, order: SaveOrder, lease: Option<Ticket>, hold: Hold) {
        let request = |_| BlockCall::Save {
            order: order.clone(),
            lease,
        };
        for call in self.call(Some(hold), request) {
            call.detach();
        }
    }

    /// Dropping the calls ends it.
    pub fn open_lease(&self, ticket: Ticket) -> Vec<Call> {
        self.call(None, |_| BlockCall::OpenLease(ticket))
    }

    pub fn give_up_copies(&self, age: Duration) {
        for call in self.call(None, |_| BlockCall::GiveUpCopies(age)) {
            call.detach();
        }
    }

    pub async fn clear(&self, request: ClearRequest) -> Result<()> {
        let calls = self.call(None, |_| BlockCall::Clear(request));
        self.await_all(calls).await
    }

    pub async fn adopt(&self, source: &Source, prefixes: &[Vec<BlockHash>], cached: CachedBlocks) {
        let calls = self.call(None, |member| BlockCall::Adopt {
            // An older router names no followers, and a pull from nowhere fails at once.
            source: source.for_follower(member).unwrap_or_default(),
            prefixes: prefixes.to_vec(),
            cached,
        });
        let _ = self.await_all(calls).await;
    }
}
