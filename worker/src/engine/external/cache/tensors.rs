//! Maps an engine's KV tensors, if they are of a kind whose blocks can be copied.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_blocks::GpuRegion;
use baton_blocks::outside::{Layer, OutsideCache, Region, Shard, SharedFile, pieces};

use super::copies::EngineCache;
use super::groups::Groups;
use super::heads::{HeadLayout, LayerHeads};
use crate::engine::external::connector::{
    Introduction, Memory, PlacedLayer, RankTensors, SchedulerFacts,
};

/// CPU kernels arrange a page to suit these.
const CPU_FEATURES: [&str; 3] = ["amx_bf16", "avx512f", "i8mm"];

pub struct MappedTensors {
    pub cache: EngineCache,
    /// Names everything that a block's bytes depend on. Stored blocks are keyed by it, so a change
    /// to how it is written would lose them all.
    pub fingerprint: String,
    /// The same without the number of tensor-parallel ranks, if blocks can be regrouped.
    pub family: Option<String>,
}

/// A rank whose bytes are part of a block, and the ranks that have the same bytes.
struct StoredRank<'a> {
    tensors: &'a RankTensors,
    replicas: Vec<&'a RankTensors>,
}

/// Maps the ranks on this node, which is one of `nodes`. An error says why the blocks cannot be
/// copied.
pub fn map(introduction: &Introduction, nodes: usize) -> Result<MappedTensors> {
    let Some(scheduler) = &introduction.scheduler else {
        let cause = introduction.why_no_connector.as_deref();
        bail!("{}", cause.unwrap_or("it did not load the connector"));
    };
    let groups = Groups::new(&scheduler.groups)?;
    let own_ranks = scheduler.ranks / nodes;
    check_shared(scheduler, introduction, own_ranks)?;
    let ranks = stored_ranks(&introduction.ranks)?;

    let mut fingerprint = scheduler_fingerprint(scheduler);
    let mut shards: Vec<Vec<Shard>> = scheduler.groups.iter().map(|_| Vec::new()).collect();
    for rank in &ranks {
        for (index, memory) in rank.tensors.memories.iter().enumerate() {
            let region = map_memory(memory)?;
            let replicas = rank.replicas.iter();
            let replicas = replicas.map(|replica| map_memory(&replica.memories[index]));
            let replicas: Vec<Arc<Region>> = replicas.collect::<Result<_>>()?;
            for (group, shards) in shards.iter_mut().enumerate() {
                let placed = layers_in(rank.tensors, index, group);
                let layers: Vec<&Layer> = placed.map(|placed| &placed.layer).collect();
                let pieces = pieces(layers.iter().copied(), scheduler.blocks);
                shards.push(Shard {
                    region: region.clone(),
                    replicas: replicas.clone(),
                    pieces: pieces.map_err(|cause| anyhow!(cause))?,
                });
                fingerprint += &memory_fingerprint(&rank.tensors.backends, memory, &layers);
            }
        }
    }
    let mut tensors = Vec::new();
    for mut shards in shards {
        shards.retain(|shard| !shard.pieces.is_empty());
        tensors.push(OutsideCache::new(shards, scheduler.blocks)?);
    }

    let heads = head_layouts(scheduler, &ranks, own_ranks);
    Ok(MappedTensors {
        fingerprint,
        family: heads
            .as_ref()
            .map(|heads| family_fingerprint(scheduler, ranks[0].tensors, heads)),
        cache: EngineCache {
            groups,
            tensors,
            heads,
            tensor_ranks: scheduler.tensor_ranks,
        },
    })
}

fn check_shared(
    scheduler: &SchedulerFacts,
    introduction: &Introduction,
    own_ranks: usize,
) -> Result<()> {
    if let Some(obstacle) = &scheduler.obstacle {
        bail!("{obstacle}");
    }
    if let Some(cause) = &introduction.sharing_error {
        bail!("its tensors cannot be shared: {cause}");
    }
    ensure!(
        introduction.ranks.len() == own_ranks,
        "{} of its {own_ranks} ranks shared their tensors",
        introduction.ranks.len(),
    );
    Ok(())
}

fn stored_ranks(ranks: &[RankTensors]) -> Result<Vec<StoredRank<'_>>> {
    let mut ranks: Vec<&RankTensors> = ranks.iter().collect();
    ranks.sort_by_key(|rank| rank.rank);
    let mut stored: Vec<StoredRank> = Vec::new();
    for tensors in ranks {
        // Each node stores its own copy.
        if !tensors.is_replica || stored.is_empty() {
            stored.push(StoredRank {
                tensors,
                replicas: Vec::new(),
            });
            continue;
        }
        let is_alike = |original: &&mut StoredRank| {
            original.tensors.layers == tensors.layers
                && original.tensors.memories.len() == tensors.memories.len()
        };
        let original = stored.last_mut().filter(is_alike);
        let original = original.context("ranks with the same KV lay it out differently")?;
        original.replicas.push(tensors);
    }
    Ok(stored)
}

fn layers_in(
    rank: &RankTensors,
    memory: usize,
    group: usize,
) -> impl Iterator<Item = &PlacedLayer> {
    let layers = rank.layers.iter();
    layers.filter(move |placed| placed.memory == memory && placed.group == group)
}

fn map_memory(memory: &Memory) -> Result<Arc<Region>> {
    let region = match memory {
        Memory::File { path, offset } => {
            Region::File(SharedFile::open(path, *offset).context("cannot map its cache")?)
        }
        Memory::Cuda {
            handle,
            offset,
            uuid,
        } => {
            let region = GpuRegion::import(uuid, handle.as_slice().try_into()?, *offset);
            Region::Gpu(region.context("cannot map its cache on the GPU")?)
        }
    };
    Ok(Arc::new(region))
}

/// By group. `None` unless every layer is split by KV head, over ranks that are all on this node.
fn head_layouts(
    scheduler: &SchedulerFacts,
    ranks: &[StoredRank],
    own_ranks: usize,
) -> Option<Vec<HeadLayout>> {
    // Without its replicas, a block is already the same for any number of ranks.
    if ranks.len() != own_ranks || !own_ranks.is_multiple_of(scheduler.tensor_ranks) {
        return None;
    }
    let mut layouts = vec![HeadLayout::default(); scheduler.groups.len()];
    for stage in ranks.chunks(scheduler.tensor_ranks) {
        for (group, layout) in layouts.iter_mut().enumerate() {
            let layers = layer_heads(scheduler, stage[0].tensors, group)?;
            for rank in &stage[1..] {
                if layer_heads(scheduler, rank.tensors, group)? != layers {
                    return None;
                }
            }
            layout.stages.push(layers);
        }
    }
    Some(layouts)
}

/// In the order in which a block has them.
fn layer_heads(
    scheduler: &SchedulerFacts,
    rank: &RankTensors,
    group: usize,
) -> Option<Vec<LayerHeads>> {
    let layers = (0..rank.memories.len()).flat_map(|memory| layers_in(rank, memory, group));
    let describe = |placed: &PlacedLayer| {
        let ranks = scheduler.tensor_ranks;
        LayerHeads::of(&placed.layer, placed.heads?, ranks, scheduler.blocks)
    };
    layers.map(describe).collect()
}

/// The part of the family that needs no tensors.
pub fn scheduler_family(scheduler: &SchedulerFacts) -> String {
    format!("{} {:?}", scheduler.family, scheduler.groups)
}

/// The part of the fingerprint that needs no tensors.
fn scheduler_fingerprint(scheduler: &SchedulerFacts) -> String {
    format!("{} {:?}", scheduler.fingerprint, scheduler.groups)
}

fn memory_fingerprint(backends: &[String], memory: &Memory, layers: &[&Layer]) -> String {
    // The first axis counts blocks. It may differ between workers, and so may a layer's offset.
    let pages: Vec<_> = layers
        .iter()
        .map(|layer| (&layer.shape[1..], &layer.strides[1..], layer.item_bytes))
        .collect();
    format!(" {backends:?} {pages:?} {}", processor_fingerprint(memory))
}

fn family_fingerprint(
    scheduler: &SchedulerFacts,
    first_rank: &RankTensors,
    heads: &[HeadLayout],
) -> String {
    let scheduler = scheduler_family(scheduler);
    let backends = &first_rank.backends;
    let processor = first_rank.memories.first().map(processor_fingerprint);
    format!("{scheduler} {backends:?} {heads:?} {processor:?}")
}

fn processor_fingerprint(memory: &Memory) -> String {
    if let Memory::Cuda { .. } = memory {
        return String::new();
    }
    let cpu_info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_features = CPU_FEATURES.map(|feature| cpu_info.contains(feature));
    format!("{} {has_features:?}", std::env::consts::ARCH)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tempfile::NamedTempFile;

    use super::*;

    const BLOCKS: usize = 2;

    fn scheduler(ranks: usize) -> SchedulerFacts {
        let scheduler = json!({
            "groups": [{"kind": "full_attention", "block_size": 16}],
            "blocks": BLOCKS,
            "ranks": ranks,
            "tensor_ranks": ranks,
            "pid": 1,
            "tokens_per_step": 256,
            "fingerprint": ["0.35.0", null],
        });
        serde_json::from_value(scheduler).unwrap()
    }

    struct Engine {
        mapped: MappedTensors,
        /// By rank.
        files: Vec<NamedTempFile>,
    }

    /// It has one layer, with two bytes per head and block. Each file has its rank in every byte.
    fn engine(ranks: usize, heads: usize, is_mla: bool) -> Engine {
        let own_heads = heads.div_ceil(ranks);
        let mut introduction = Introduction {
            scheduler: Some(scheduler(ranks)),
            ..Introduction::default()
        };
        let mut files = Vec::new();
        for rank in 0..ranks {
            let file = NamedTempFile::new().unwrap();
            std::fs::write(&file, vec![rank as u8; BLOCKS * own_heads * 2]).unwrap();
            let layer = json!({
                "memory": 0, "heads": heads, "offset": 0, "item_bytes": 1,
                "shape": [BLOCKS, own_heads, 2], "strides": [own_heads * 2, 2, 1],
            });
            let tensors = json!({
                "rank": rank, "is_replica": is_mla && rank > 0, "layers": [layer], "backends": [],
                "memories": [{"file": {"path": file.path(), "offset": 0}}],
            });
            // Ranks introduce themselves in any order.
            let tensors = serde_json::from_value(tensors).unwrap();
            introduction.ranks.insert(0, tensors);
            files.push(file);
        }
        Engine {
            mapped: map(&introduction, 1).unwrap(),
            files,
        }
    }

    fn first_block(engine: &Engine) -> Vec<u8> {
        let cache = &engine.mapped.cache;
        let mut block = vec![9; cache.block_bytes()];
        cache.tensors[0].read(vec![(0, &mut block)]).unwrap();
        block
    }

    #[test]
    fn of_mla_ranks_one_is_read_and_all_are_written() {
        let split = engine(4, 1, true);
        assert_eq!(first_block(&split), [0, 0]);
        let tensors = &split.mapped.cache.tensors[0];
        tensors.write(vec![(1, &[7, 8])]).unwrap();
        for file in &split.files {
            assert_eq!(std::fs::read(file).unwrap()[2..], [7, 8]);
        }
        let alone = engine(1, 1, true);
        assert_eq!(split.mapped.fingerprint, alone.mapped.fingerprint);
    }

    #[test]
    fn other_ranks_keep_their_released_blocks_and_identity_and_gain_a_family() {
        let two = engine(2, 4, false);
        assert_eq!(first_block(&two), [0, 0, 0, 0, 1, 1, 1, 1]);
        let processor = processor_fingerprint(&Memory::File {
            path: "".into(),
            offset: 0,
        });
        let rank = format!(" [] [([2, 2], [2, 1], 1)] {processor}");
        let released = scheduler_fingerprint(&scheduler(2)) + &rank + &rank;
        assert_eq!(two.mapped.fingerprint, released);

        let four = engine(4, 4, false);
        assert_ne!(two.mapped.fingerprint, four.mapped.fingerprint);
        assert_eq!(two.mapped.family, four.mapped.family);
        assert_ne!(two.mapped.family, engine(2, 2, false).mapped.family);
    }

    #[test]
    fn the_fingerprint_is_written_as_it_was_when_blocks_were_first_stored() {
        let group = r#"CacheGroup { kind: "full_attention", block_size: 16, window: None }"#;
        assert_eq!(
            scheduler_fingerprint(&scheduler(1)),
            format!(r#"["0.35.0",null] [{group}]"#)
        );

        let layer = Layer {
            offset: 64,
            shape: vec![9, 3, 16, 128],
            strides: vec![6144, 2048, 128, 1],
            item_bytes: 2,
        };
        let memory = Memory::Cuda {
            handle: Vec::new(),
            offset: 0,
            uuid: String::new(),
        };
        assert_eq!(
            memory_fingerprint(&["FLASH_ATTN".into()], &memory, &[&layer]),
            r#" ["FLASH_ATTN"] [([3, 16, 128], [2048, 128, 1], 2)] "#
        );
    }
}
