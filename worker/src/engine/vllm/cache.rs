//! Maps vLLM's KV tensors, if they are of a kind whose blocks can be copied.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_blocks::outside::{OutsideCache, Region, SharedFile, pieces};
use baton_blocks::{BlockSource, GpuRegion};
use baton_protocol::wire::routing_group;

use super::connector::{Introduction, Memory, Pin};

/// The cache, and a name for everything that its bytes depend on. An error says why it cannot be handled.
pub fn open(
    Introduction {
        engine,
        mut tensors,
        unshared,
    }: Introduction,
) -> Result<(OutsideCache, String)> {
    let engine = engine.context("vLLM did not load the connector")?;
    let kinds: Vec<_> = engine
        .groups
        .iter()
        .map(|group| group.kind.as_str())
        .collect();
    ensure!(
        kinds.len() == 1 && routing_group(&engine.groups).is_some(),
        "its cache groups are {}",
        kinds.join(" + ")
    );
    ensure!(!engine.speculates, "it uses speculative decoding");
    if let Some(cause) = unshared {
        bail!("its tensors cannot be shared: {cause}");
    }
    ensure!(
        tensors.len() == engine.ranks,
        "{} of its {} ranks shared their tensors",
        tensors.len(),
        engine.ranks
    );
    tensors.sort_by_key(|rank| rank.rank);

    let (mut regions, mut meaning) = (
        Vec::new(),
        format!("{} {:?}", engine.meaning, engine.groups),
    );
    for rank in &tensors {
        for (number, memory) in rank.memories.iter().enumerate() {
            let layers: Vec<_> = rank
                .layers
                .iter()
                .filter(|placed| placed.memory == number)
                .map(|placed| &placed.layer)
                .collect();
            regions.push((
                region(memory)?,
                pieces(layers.iter().copied(), engine.blocks).map_err(|cause| anyhow!(cause))?,
            ));
            // The number of blocks, and with it each layer's offset, may differ between workers.
            let pages = layers
                .iter()
                .map(|layer| (&layer.shape[1..], &layer.strides[1..], layer.item_bytes));
            meaning += &format!(
                " {:?} {:?} {}",
                rank.backends,
                Vec::from_iter(pages),
                kernels(memory)
            );
        }
    }
    Ok((OutsideCache::new(regions, engine.blocks)?, meaning))
}

fn region(memory: &Memory) -> Result<Box<dyn Region>> {
    match memory {
        Memory::File { path, offset } => Ok(Box::new(
            SharedFile::open(path, *offset).context("cannot map its cache")?,
        )),
        Memory::Cuda {
            handle,
            offset,
            uuid,
        } => Ok(Box::new(
            GpuRegion::import(uuid, handle[..].try_into()?, *offset)
                .context("cannot map its cache on the GPU")?,
        )),
    }
}

/// vLLM's CPU kernels arrange a page to suit the instruction set.
fn kernels(memory: &Memory) -> String {
    let Memory::File { .. } = memory else {
        return String::new();
    };
    let features = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    format!(
        "{} {:?}",
        std::env::consts::ARCH,
        ["amx_bf16", "avx512f", "i8mm"].map(|feature| features.contains(feature))
    )
}

/// A prompt's leading blocks, in vLLM's memory.
pub struct Pinned {
    pub cache: Arc<OutsideCache>,
    pub pin: Pin,
}

impl BlockSource for Pinned {
    fn count(&self) -> usize {
        self.pin.blocks.len()
    }

    fn block_bytes(&self) -> usize {
        self.cache.block_bytes()
    }

    fn copy_all(&self, targets: Vec<(usize, &mut [u8])>) -> std::io::Result<()> {
        self.cache.read(
            targets
                .into_iter()
                .map(|(index, target)| (self.pin.blocks[index], target))
                .collect(),
        )
    }
}
