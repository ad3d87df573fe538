//! Reads a batch of KV events. Through vLLM 0.23 an event is an array. Since then, and in SGLang, it
//! is a map.

use anyhow::{Context, Result, bail};
use baton_protocol::ImageInBlock;
use rmpv::ValueRef;

const MAX_DEPTH: usize = 32;
/// The fields of the array form, in order.
const STORED_FIELDS: &[&str] = &[
    "type",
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
const REMOVED_FIELDS: &[&str] = &["type", "block_hashes", "medium", "group_idx"];

/// The engine's own name for a block: an integer, or the last 16 bytes of a digest.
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
    /// From vLLM, only a prompt's first block has it.
    pub salt: Option<String>,
    /// The engine's name for the LoRA that computed them.
    pub lora: Option<String>,
    /// For each block, or empty if the event says nothing of images.
    pub images: Vec<Vec<ImageInBlock>>,
    pub group: Option<usize>,
    pub kind: Option<String>,
    pub window: Option<u32>,
}

/// Leaves out unknown types, and media other than the device. An error means that events were lost.
pub fn batch(mut payload: &[u8]) -> Result<Vec<Event>> {
    let batch = rmpv::decode::read_value_ref_with_max_depth(&mut payload, MAX_DEPTH)
        .context("it is not msgpack")?;
    let Some([_timestamp, ValueRef::Array(encoded_events), ..]) =
        batch.as_array().map(Vec::as_slice)
    else {
        bail!("it is not a batch of events");
    };
    let mut events = Vec::new();
    for encoded in encoded_events {
        events.extend(read_event(encoded)?);
    }
    Ok(events)
}

/// `None` if it does not concern the worker.
fn read_event(event: &ValueRef) -> Result<Option<Event>> {
    let fields = |order| Fields { event, order };
    let type_name = fields(&["type"])
        .text("type")
        .context("an event has no type")?;
    let read = match type_name {
        "BlockStored" => {
            let fields = fields(STORED_FIELDS);
            // Older versions give a LoRA only a number, and its blocks would pass for the model's.
            let has_unnamed_lora = fields.get("lora_id").is_some() && fields.lora().is_none();
            if !fields.is_on_device() || has_unnamed_lora {
                return Ok(None);
            }
            read_stored(&fields)
        }
        "BlockRemoved" => {
            let fields = fields(REMOVED_FIELDS);
            if !fields.is_on_device() {
                return Ok(None);
            }
            read_removed(&fields)
        }
        "AllBlocksCleared" => Some(Event::Cleared),
        _ => return Ok(None),
    };
    read.context("an event is malformed").map(Some)
}

fn read_stored(fields: &Fields) -> Option<Event> {
    let parent = match fields.get("parent_block_hash") {
        Some(parent) => Some(read_hash(parent)?),
        None => None,
    };
    let tokens = fields.get("token_ids")?.as_array()?;
    Some(Event::Stored(Stored {
        hashes: fields.hashes()?,
        parent,
        tokens: tokens.iter().map(number).collect::<Option<_>>()?,
        block_size: fields.number("block_size").filter(|size| *size > 0)? as usize,
        salt: fields.salt().map(str::to_owned),
        lora: fields.lora().map(str::to_owned),
        images: fields.images(),
        group: fields.group(),
        kind: fields.text("kv_cache_spec_kind").map(str::to_owned),
        window: fields.number("kv_cache_spec_sliding_window"),
    }))
}

fn read_removed(fields: &Fields) -> Option<Event> {
    Some(Event::Removed {
        hashes: fields.hashes()?,
        group: fields.group(),
    })
}

/// An event in either form.
struct Fields<'a> {
    event: &'a ValueRef<'a>,
    /// The fields' names, for the array form.
    order: &'static [&'static str],
}

impl<'a> Fields<'a> {
    /// `None` if it is absent or nil.
    fn get(&self, name: &str) -> Option<&'a ValueRef<'a>> {
        let value = match self.event {
            ValueRef::Array(values) => {
                let position = self.order.iter().position(|field| *field == name)?;
                values.get(position)?
            }
            ValueRef::Map(entries) => {
                let (_, value) = entries.iter().find(|(key, _)| text(key) == Some(name))?;
                value
            }
            _ => return None,
        };
        (!matches!(value, ValueRef::Nil)).then_some(value)
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        text(self.get(name)?)
    }

    fn number(&self, name: &str) -> Option<u32> {
        number(self.get(name)?)
    }

    fn hashes(&self) -> Option<Vec<EngineHash>> {
        self.get("block_hashes")?
            .as_array()?
            .iter()
            .map(read_hash)
            .collect()
    }

    fn group(&self) -> Option<usize> {
        self.number("group_idx").map(|group| group as usize)
    }

    fn lora(&self) -> Option<&'a str> {
        self.text("lora_name")
    }

    /// SGLang has a field for it. vLLM's extra keys have no labels, but of those that the worker
    /// causes, only the salt and a LoRA's name are strings.
    fn salt(&self) -> Option<&'a str> {
        if let Some(salt) = self.text("cache_salt") {
            return Some(salt);
        }
        let of_first_block = self.get("extra_keys")?.as_array()?.first()?;
        let mut strings = of_first_block.as_array()?.iter().filter_map(text);
        strings.rfind(|key| Some(*key) != self.lora())
    }

    /// Among a block's extra keys, an image is the pair of its digest and its offset.
    fn images(&self) -> Vec<Vec<ImageInBlock>> {
        let read_image = |key: &ValueRef| match key.as_array()?.as_slice() {
            [digest, ValueRef::Integer(offset)] => Some(ImageInBlock {
                digest: text(digest)?.to_owned(),
                offset: offset.as_i64()?,
            }),
            _ => None,
        };
        let mut images = Vec::new();
        let blocks = self.get("extra_keys").and_then(ValueRef::as_array);
        for keys in blocks.into_iter().flatten() {
            let keys = keys.as_array().into_iter().flatten();
            images.push(keys.filter_map(read_image).collect::<Vec<_>>());
        }
        if images.iter().all(Vec::is_empty) {
            images.clear();
        }
        images
    }

    /// The device is called GPU even on a CPU.
    fn is_on_device(&self) -> bool {
        self.text("medium").is_none_or(|medium| medium == "GPU")
    }
}

fn number(value: &ValueRef) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn text<'a>(value: &'a ValueRef) -> Option<&'a str> {
    match value {
        ValueRef::String(text) => text.as_str(),
        _ => None,
    }
}

fn read_hash(value: &ValueRef) -> Option<EngineHash> {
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
