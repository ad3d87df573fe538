//! What an engine that has started gives back.

use anyhow::Result;
use tokio::task::JoinHandle;

use super::cache::FollowerBlocks;
use crate::engine::setup::Description;
use crate::lora::LoraHost;
use crate::store::Store;

pub struct Started {
    /// One for each rank on this node, or none on a follower that routers do not talk to.
    pub ranks: Vec<RunningRank>,
    /// On a follower that holds a part of each block.
    pub part_store: Option<Store>,
    /// `None` if this member has no weights.
    pub weights_digest: Option<[u8; 32]>,
    /// `None` if the engine takes no LoRAs, or only its leader loads them.
    pub lora_host: Option<Box<dyn LoraHost>>,
    /// It ends only if the engine fails.
    pub handle: JoinHandle<Result<()>>,
}

pub struct RunningRank {
    pub description: Description,
    pub store: Store,
    pub followers: FollowerBlocks,
}

impl Started {
    /// For one of Baton's own engines.
    pub fn one_rank(
        description: Description,
        store: Store,
        handle: JoinHandle<Result<()>>,
    ) -> Self {
        Self {
            weights_digest: Some(description.weights_digest),
            ranks: vec![RunningRank {
                description,
                store,
                followers: FollowerBlocks::default(),
            }],
            part_store: None,
            lora_host: None,
            handle,
        }
    }

    /// For a follower of the Simulated engine, which only keeps its place in the group.
    pub fn idle() -> Self {
        Self {
            ranks: Vec::new(),
            part_store: None,
            lora_host: None,
            weights_digest: None,
            handle: tokio::spawn(std::future::pending()),
        }
    }
}
