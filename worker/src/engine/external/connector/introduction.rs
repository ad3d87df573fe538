//! What the connector says about the engine while it starts.

use std::path::PathBuf;

use baton_blocks::outside::Layer;
use baton_protocol::wire::CacheGroup;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Default)]
pub struct Introduction {
    /// `None` if the engine has not loaded the connector.
    pub scheduler: Option<SchedulerFacts>,
    /// If the engine was started without it: the cause, as a clause such as "it uses ...".
    pub why_no_connector: Option<String>,
    pub ranks: Vec<RankTensors>,
    /// Why a rank could not share its tensors.
    pub sharing_error: Option<String>,
    /// The engine was not asked to share its tensors, and does not.
    pub is_unasked: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SchedulerFacts {
    pub groups: Vec<CacheGroup>,
    pub blocks: usize,
    /// Those that have a part of its cache, on all nodes.
    pub ranks: usize,
    /// How many consecutive ranks share each layer.
    pub tensor_ranks: usize,
    pub pid: u32,
    /// The most that one step computes.
    pub tokens_per_step: usize,
    /// Opaque. Engines that differ in it must not exchange blocks.
    pub fingerprint: Value,
    /// The same, in a form that does not depend on the number of ranks.
    #[serde(default)]
    pub family: Value,
    /// A setting that rules out copying its blocks, as a clause such as "it uses ...".
    pub obstacle: Option<String>,
}

#[derive(Clone, Deserialize)]
pub struct RankTensors {
    pub rank: usize,
    /// Its cache has the same bytes as that of the rank before it, as with MLA.
    #[serde(default)]
    pub is_replica: bool,
    pub layers: Vec<PlacedLayer>,
    /// The names of its attention kernels.
    pub backends: Vec<String>,
    pub memories: Vec<Memory>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct PlacedLayer {
    /// An index into the cache groups.
    #[serde(default)]
    pub group: usize,
    /// The layer's KV heads on all ranks together, if its second axis counts this rank's.
    pub heads: Option<usize>,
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
