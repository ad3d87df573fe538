//! What the connector says about the engine while it starts.

use std::path::PathBuf;

use baton_blocks::outside::Layer;
use baton_protocol::wire::CacheGroup;
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Default)]
pub struct Introduction {
    /// `None` if the engine has not loaded the connector.
    pub scheduler: Option<SchedulerFacts>,
    pub ranks: Vec<RankTensors>,
    /// Why a rank could not share its tensors.
    pub sharing_error: Option<String>,
}

#[derive(Clone, Deserialize)]
pub struct SchedulerFacts {
    pub groups: Vec<CacheGroup>,
    pub blocks: usize,
    pub ranks: usize,
    pub pid: u32,
    /// The most that one step computes.
    pub tokens_per_step: usize,
    /// Opaque. Engines that differ in it must not exchange blocks.
    pub fingerprint: Value,
    pub speculates: bool,
}

#[derive(Clone, Deserialize)]
pub struct RankTensors {
    pub rank: usize,
    pub layers: Vec<PlacedLayer>,
    /// The names of its attention kernels.
    pub backends: Vec<String>,
    pub memories: Vec<Memory>,
}

#[derive(Clone, Deserialize)]
pub struct PlacedLayer {
    /// An index into the rank's memories.
    pub memory: usize,
    #[serde(flatten)]
    pub layer: Layer,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Memory {
    File {
        path: PathBuf,
        offset: usize,
    },
    Cuda {
        handle: Vec<u8>,
        offset: usize,
        uuid: String,
    },
}
