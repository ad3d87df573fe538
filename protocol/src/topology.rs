//! The body of a router's `GET /topology`, which the operator and `baton status` read.
//!
//! The reader may be older or newer than the router. So a missing field has its default, an unknown
//! field is skipped, and each enum keeps a value that it does not know as `Other`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::wire;

/// In a worker's id, it stands before the number of a data-parallel rank other than 0.
pub const RANK_SEPARATOR: char = '/';

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    pub router: Router,
    /// `None` without API keys, and from a router of the first release.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenants: Option<Tenants>,
    pub pools: Vec<Pool>,
    /// The workers that the router is connected to, sorted by id.
    pub workers: Vec<Worker>,
    /// The workers that discovery lists and the router cannot use, sorted by id.
    pub unreachable: Vec<UnreachableWorker>,
}

/// The replica that answered.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Router {
    pub id: String,
    pub pid: u32,
    /// 0 from a router of the first release.
    pub serving_port: u16,
    pub totals: RouterTotals,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouterTotals {
    pub requests: u64,
    pub index_lookups: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tenants {
    /// Why the keys' Secret is not in force as it is.
    pub secret_problem: Option<String>,
    /// Those that have a key or are listed, sorted by name.
    pub all: Vec<Tenant>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tenant {
    pub name: String,
    /// How many it has.
    pub keys: usize,
    pub weight: u16,
    pub is_batch: bool,
    pub tokens_per_minute: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pool {
    pub name: String,
    pub model: String,
    pub role: Role,
    /// The share of its model's conversations, if it is a canary.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary_percent: Option<u8>,
    /// For a Prefill pool: why no decode worker can pair with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pairing_problem: Option<String>,
    /// Says that the name of one of its adapters is taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_problem: Option<String>,
    /// `None` from a router of the first release.
    pub traffic: Option<Traffic>,
}

/// What the replica that answered has seen of a pool. A request counts for its decode pool.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traffic {
    /// The requests for its model that are under way or wait now.
    pub demand: usize,
    /// The rest count from the replica's start.
    pub requests: u64,
    /// Those that were held to the Router's targets, which batch requests are not.
    pub checked_requests: u64,
    pub late_first_tokens: u64,
    pub slow_answers: u64,
    pub recent: Recent,
}

/// Means over about the last hundred requests. Each is `None` before the first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Recent {
    /// The share of prompt tokens that were reused.
    pub hit_rate: Option<f64>,
    pub first_token_seconds: Option<f64>,
    pub token_gap_seconds: Option<f64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Worker {
    /// In a cluster, its pod's name. Each data-parallel rank is listed as a worker, as in `pod/1`.
    pub id: String,
    pub pool: String,
    pub role: Role,
    pub state: WorkerState,
    pub pid: u32,
    pub address: String,
    pub model: String,
    /// Equal for workers with the same weights and text files. Empty from an older router.
    pub revision: String,
    /// The longest request that it takes, prompt and output together.
    pub max_tokens: u32,
    /// The Hub commit that its model is from.
    pub commit: Option<String>,
    /// The name and version of an external engine.
    pub engine: Option<String>,
    /// Says that Baton has not been run with that version.
    pub engine_problem: Option<String>,
    /// `None` from an older router.
    pub front_end: Option<FrontEnd>,
    /// Why it is the engine's.
    pub front_end_reason: Option<String>,
    /// The name of one of Baton's formats, or those of the engine's parsers.
    pub reply_format: String,
    /// Why neither front end can read its tool calls.
    pub reply_format_problem: Option<String>,
    /// Sorted by name.
    pub adapters: Vec<wire::Adapter>,
    pub node: String,
    pub zone: String,
    pub devices: Vec<wire::Device>,
    /// Its pods on other nodes. Under data parallelism, rank 0 lists them.
    pub followers: Vec<Follower>,
    pub data_parallel_rank: Option<u32>,
    pub cache_groups: Vec<CacheGroup>,
    pub routed_by: RoutedBy,
    /// Why it has no lower tiers and exchanges no blocks.
    pub block_problem: Option<String>,
    /// Which caches it has shrunk to stay within its memory limit.
    pub memory_problem: Option<String>,
    /// Requests that hold blocks.
    pub running: u32,
    /// Requests that wait for blocks.
    pub waiting: u32,
    /// Prompt tokens that it has yet to compute.
    pub queued_prefill_tokens: u64,
    /// Requests that generate or will, and their tokens so far.
    pub decodes: u32,
    pub decode_tokens: u64,
    /// The most prompt tokens in one of its steps, if that is known.
    pub chunk_tokens: Option<u32>,
    /// Requests that this router has placed on it, and that its load does not count yet.
    pub booked: usize,
    /// How much its cache has been reused lately.
    pub heat: f64,
    /// Device blocks that are in use or leased.
    pub held_blocks: u64,
    /// All of its device blocks.
    pub capacity_blocks: u64,
    pub cached_blocks: CachedBlocks,
    /// The tiers below the device. In JSON, an object with their names as keys.
    #[serde(serialize_with = "write_tiers", deserialize_with = "read_tiers")]
    pub tiers: Vec<Tier>,
    /// Digests of what the router's index holds for the device, host and disk tiers, in hex.
    pub index_digests: Vec<String>,
    pub rates: wire::Rates,
    pub totals: wire::Totals,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Follower {
    pub id: String,
    pub pid: u32,
    pub node: String,
    pub devices: Vec<wire::Device>,
}

impl From<&wire::Follower> for Follower {
    fn from(follower: &wire::Follower) -> Self {
        let place = follower.topology.clone().unwrap_or_default();
        Self {
            id: follower.id.clone(),
            pid: follower.pid,
            node: place.node,
            devices: place.devices,
        }
    }
}

impl Worker {
    /// The pod that discovery names for it.
    pub fn pod(&self) -> &str {
        self.id.split(RANK_SEPARATOR).next().unwrap_or_default()
    }

    pub fn tier(&self, name: &str) -> Option<&Tier> {
        self.tiers.iter().find(|tier| tier.name == name)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UnreachableWorker {
    pub id: String,
    pub pool: String,
    pub address: String,
    /// `None` until the first attempt to connect has ended.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Prefill,
    Decode,
    #[default]
    Both,
    #[serde(untagged)]
    Other(String),
}

impl From<wire::Role> for Role {
    fn from(role: wire::Role) -> Self {
        match role {
            wire::Role::Prefill => Self::Prefill,
            wire::Role::Decode => Self::Decode,
            wire::Role::Both => Self::Both,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Other(name) => formatter.write_str(name),
            known => write!(formatter, "{known:?}"),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkerState {
    /// The router does not have the whole snapshot of its blocks yet.
    #[default]
    Syncing,
    Ready,
    /// It is shutting down, and takes no new request.
    Draining,
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for WorkerState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Other(name) => formatter.write_str(name),
            known => write!(formatter, "{known:?}"),
        }
    }
}

/// What renders a worker's chats.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrontEnd {
    Baton,
    Engine,
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for FrontEnd {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Other(name) => formatter.write_str(name),
            known => write!(formatter, "{known:?}"),
        }
    }
}

/// What placement knows about a worker. In JSON it is the phrase that `Display` gives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum RoutedBy {
    #[default]
    CacheAndLoad,
    /// The router cannot tell what the worker has cached.
    LoadAlone {
        cause: String,
    },
    Other(String),
}

impl RoutedBy {
    const CACHE_AND_LOAD: &str = "cache and load";
    const LOAD_ALONE_PREFIX: &str = "load alone: ";
}

impl fmt::Display for RoutedBy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::CacheAndLoad => formatter.write_str(Self::CACHE_AND_LOAD),
            Self::LoadAlone { cause } => write!(formatter, "{}{cause}", Self::LOAD_ALONE_PREFIX),
            Self::Other(phrase) => formatter.write_str(phrase),
        }
    }
}

impl From<RoutedBy> for String {
    fn from(routed_by: RoutedBy) -> Self {
        routed_by.to_string()
    }
}

impl From<String> for RoutedBy {
    fn from(phrase: String) -> Self {
        if phrase == Self::CACHE_AND_LOAD {
            Self::CacheAndLoad
        } else if let Some(cause) = phrase.strip_prefix(Self::LOAD_ALONE_PREFIX) {
            Self::LoadAlone {
                cause: cause.to_owned(),
            }
        } else {
            Self::Other(phrase)
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheGroup {
    pub kind: String,
    /// Tokens per block, once that is known.
    pub block_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<u32>,
}

impl From<&wire::CacheGroup> for CacheGroup {
    fn from(group: &wire::CacheGroup) -> Self {
        Self {
            kind: group.kind.clone(),
            block_size: (group.block_size > 0).then_some(group.block_size),
            window: group.window,
        }
    }
}

/// How many blocks the router's index has for each of a worker's tiers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CachedBlocks {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tier {
    /// `host`, `disk`, or `pool` for the shared pool.
    #[serde(skip)]
    pub name: String,
    pub state: TierState,
    /// Why it is degraded.
    pub problem: Option<String>,
    /// `None` for the shared pool.
    pub capacity_blocks: Option<u64>,
}

impl From<&wire::TierStatus> for Tier {
    fn from(status: &wire::TierStatus) -> Self {
        let mut tier = Self {
            name: status.name.clone(),
            state: TierState::Ready,
            problem: None,
            capacity_blocks: (status.capacity_blocks > 0).then_some(status.capacity_blocks),
        };
        if !status.problem.is_empty() {
            tier.state = TierState::Degraded;
            tier.problem = Some(status.problem.clone());
        }
        tier
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TierState {
    #[default]
    Ready,
    Degraded,
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for TierState {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Other(name) => formatter.write_str(name),
            known => write!(formatter, "{known:?}"),
        }
    }
}

fn write_tiers<S: Serializer>(tiers: &[Tier], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(tiers.iter().map(|tier| (&tier.name, tier)))
}

/// The tiers come out sorted by name.
fn read_tiers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Tier>, D::Error> {
    let by_name = BTreeMap::<String, Tier>::deserialize(deserializer)?;
    let tiers = by_name
        .into_iter()
        .map(|(name, tier)| Tier { name, ..tier });
    Ok(tiers.collect())
}

/// Reads a field of [`wire::Rates`]. JSON has no infinity, and an infinite rate is written as null.
pub(crate) fn read_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::INFINITY))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json, to_value};

    use super::*;

    /// A worker as the first release describes it.
    fn released_worker() -> Value {
        json!({
            "id": "a-0", "pool": "a", "role": "Decode", "state": "Draining", "pid": 7,
            "address": "127.0.0.1:7000", "model": "m", "max_tokens": 8192, "node": "n", "zone": "",
            "devices": [{
                "name": "H100", "uuid": "GPU-1", "memory_bytes": 80, "pci_address": "0:1",
                "numa_node": null, "peer_uuids": ["GPU-2"],
            }],
            "cache_groups": [
                {"kind": "full_attention", "block_size": null},
                {"kind": "sliding_window", "block_size": 16, "window": 128},
            ],
            "routed_by": "load alone: no events", "block_problem": null,
            "running": 1, "waiting": 2, "booked": 3, "heat": 40.0,
            "held_blocks": 5, "capacity_blocks": 6,
            "cached_blocks": {"device": 4, "host": 3, "disk": 0},
            "tiers": {
                "host": {"state": "Ready", "problem": null, "capacity_blocks": 9},
                "pool": {"state": "Degraded", "problem": "refused", "capacity_blocks": null},
            },
            "index_digests": ["00000000000000aa", "00000000000000bb", "0000000000000000"],
            "rates": {
                "step_seconds": 0.5, "token_seconds": 0.25, "context_token_seconds": 0.0,
                "host_token_seconds": 0.125, "disk_token_seconds": null,
                "transfer_token_seconds": 1.0, "mean_output_tokens": 64.0,
            },
            "totals": {
                "requests": 1, "prefilled_tokens": 2, "received_blocks": 3, "offloaded_blocks": 4,
                "rejected_blocks": 5, "generated_tokens": 6, "preemptions": 7,
            },
        })
    }

    /// Later releases may add fields.
    fn assert_has_all_of(written: &Value, released: &Value) {
        match released {
            Value::Object(fields) => {
                for (name, field) in fields {
                    assert_has_all_of(written.get(name).expect(name), field);
                }
            }
            Value::Array(items) => {
                assert_eq!(written.as_array().unwrap().len(), items.len());
                for (index, item) in items.iter().enumerate() {
                    assert_has_all_of(&written[index], item);
                }
            }
            _ => assert_eq!(written, released),
        }
    }

    #[test]
    fn the_released_body_is_read_and_written_back() {
        let body = json!({
            "router": {"id": "r", "pid": 1, "totals": {"requests": 2, "index_lookups": 3}},
            "pools": [{"name": "a", "model": "m", "role": "Decode"}],
            "workers": [released_worker()],
            "unreachable": [{"id": "a-1", "pool": "a", "address": "[::1]:7000", "problem": null}],
        });
        let topology: Topology = from_value(body.clone()).unwrap();
        let worker = &topology.workers[0];
        let cause = "no events".to_owned();
        assert_eq!(worker.routed_by, RoutedBy::LoadAlone { cause });
        assert_eq!(worker.state, WorkerState::Draining);
        assert_eq!(worker.tier("pool").unwrap().state, TierState::Degraded);
        assert_eq!(worker.rates.disk_token_seconds, f64::INFINITY);
        assert_has_all_of(&to_value(topology).unwrap(), &body);
    }

    #[test]
    fn unknown_values_are_kept_and_unknown_or_missing_fields_do_no_harm() {
        let newer = json!({
            "role": "Encode", "state": "Asleep", "routed_by": "affinity",
            "tiers": {"tape": {"state": "Rewinding"}},
        });
        let mut with_more = newer.clone();
        with_more["followers"] = json!([{"pid": 1}]);
        with_more["totals"] = json!({"naps": 1});
        with_more["rates"] = json!({});
        let worker: Worker = from_value(with_more).unwrap();
        assert_eq!(worker.state.to_string(), "Asleep");
        assert_has_all_of(&to_value(worker).unwrap(), &newer);
    }
}
