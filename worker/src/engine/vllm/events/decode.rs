//! Reads a batch of KV events. Through vLLM 0.23 an event is an array, and from 0.24 a map.

use anyhow::{Context, Result};
use rmpv::ValueRef;

const MAX_DEPTH: usize = 32;
/// The fields of the array form, in order, after the type's name.
const STORED_FIELDS: &[&str] = &[
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
];
const REMOVED_FIELDS: &[&str] = &["block_hashes", "medium", "group_idx"];

/// vLLM's own name for a block: an integer, or the last 16 bytes of a digest. It is only ever compared.
pub type EngineHash = u128;

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    Stored(Stored),
    Removed {
        hashes: Vec<EngineHash>,
        group: Option<usize>,
    },
    Cleared,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stored {
    pub hashes: Vec<EngineHash>,
    pub parent: Option<EngineHash>,
    pub tokens: Vec<u32>,
    pub block_size: usize,
    /// Only a prompt's first block has it.
    pub salt: Option<String>,
    pub group: Option<usize>,
    pub kind: Option<String>,
    pub window: Option<u32>,
}

/// Leaves out unknown types, adapters' blocks, and media other than the device. An error means that events were lost.
pub fn batch(mut payload: &[u8]) -> Result<Vec<Event>> {
    let batch = rmpv::decode::read_value_ref_with_max_depth(&mut payload, MAX_DEPTH)
        .context("it is not msgpack")?;
    let events = batch
        .as_array()
        .and_then(|batch| batch.get(1)?.as_array())
        .context("it is not a batch of events")?;
    let events = events
        .iter()
        .map(|event| read(&Fields(event)).context("an event is malformed"));
    events.filter_map(Result::transpose).collect()
}

struct Fields<'a>(&'a ValueRef<'a>);

impl<'a> Fields<'a> {
    fn get(&self, order: &[&str], name: &str) -> Option<&'a ValueRef<'a>> {
        let value = match self.0 {
            ValueRef::Array(values) => values.get(
                order
                    .iter()
                    .position(|field| *field == name)
                    .map_or(0, |place| place + 1),
            ),
            ValueRef::Map(entries) => entries
                .iter()
                .find(|(key, _)| text(key) == Some(name))
                .map(|(_, value)| value),
            _ => None,
        };
        value.filter(|value| !matches!(value, ValueRef::Nil))
    }
}

/// `None` if it is malformed, and `Some(None)` if it does not concern us.
fn read(fields: &Fields) -> Option<Option<Event>> {
    let (order, is_stored) = match text(fields.get(&[], "type")?)? {
        "BlockStored" => (STORED_FIELDS, true),
        "BlockRemoved" => (REMOVED_FIELDS, false),
        "AllBlocksCleared" => return Some(Some(Event::Cleared)),
        _ => return Some(None),
    };
    let get = |name| fields.get(order, name);
    let number = |name| {
        get(name)
            .and_then(ValueRef::as_u64)
            .and_then(|number| u32::try_from(number).ok())
    };
    // The device is called GPU even on a CPU.
    if get("medium")
        .and_then(text)
        .is_some_and(|medium| medium != "GPU")
        || (is_stored && get("lora_id").is_some())
    {
        return Some(None);
    }
    let hashes = get("block_hashes")?
        .as_array()?
        .iter()
        .map(hash)
        .collect::<Option<_>>()?;
    let group = number("group_idx").map(|group| group as usize);
    if !is_stored {
        return Some(Some(Event::Removed { hashes, group }));
    }
    let first_keys = get("extra_keys").and_then(|keys| keys.as_array()?.first()?.as_array());
    Some(Some(Event::Stored(Stored {
        hashes,
        parent: get("parent_block_hash").map_or(Some(None), |parent| hash(parent).map(Some))?,
        tokens: get("token_ids")?
            .as_array()?
            .iter()
            .map(|token| token.as_u64()?.try_into().ok())
            .collect::<Option<_>>()?,
        block_size: number("block_size").filter(|size| *size > 0)? as usize,
        salt: first_keys
            .and_then(|keys| keys.iter().find_map(text))
            .map(str::to_owned),
        group,
        kind: get("kv_cache_spec_kind").and_then(text).map(str::to_owned),
        window: number("kv_cache_spec_sliding_window"),
    })))
}

fn text<'a>(value: &'a ValueRef) -> Option<&'a str> {
    match value {
        ValueRef::String(text) => text.as_str(),
        _ => None,
    }
}

fn hash(value: &ValueRef) -> Option<EngineHash> {
    match value {
        ValueRef::Integer(number) => number
            .as_u64()
            .or(number.as_i64().map(i64::cast_unsigned))
            .map(u128::from),
        ValueRef::Binary(bytes) => Some(
            bytes
                .iter()
                .fold(0, |hash, byte| hash << 8 | u128::from(*byte)),
        ),
        _ => None,
    }
}
