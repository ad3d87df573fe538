//! Where keys and values sit inside a KV block.

use anyhow::{Result, ensure};

use crate::config::Config;

/// Values that a kernel handles at once.
pub(crate) const LANES: usize = 16;

/// A block holds, for each layer and then each KV head, the keys as `[head_size / 2][token][2]` and
/// the values as `[token / 2][padded_head_size][2]`, all bf16. Each innermost pair runs along the
/// axis that attention sums over, which is the form that bf16 dot-product instructions read.
#[derive(Debug, Clone, Copy)]
pub struct KvLayout {
    pub(crate) block_size: usize,
    pub(crate) head_size: usize,
    pub(crate) kv_heads: usize,
    layers: usize,
}

impl KvLayout {
    pub const DTYPE: &'static str = "bf16";

    pub fn new(config: &Config, block_size: usize) -> Result<Self> {
        ensure!(
            block_size > 0 && block_size.is_multiple_of(2),
            "kvCache.blockSize is {block_size}, but the native engine needs an even number"
        );
        Ok(Self {
            block_size,
            head_size: config.head_size,
            kv_heads: config.kv_heads,
            layers: config.layers(),
        })
    }

    /// Names this arrangement in the cache identity. Any change to the arrangement needs a new
    /// name.
    pub fn name(&self) -> String {
        format!(
            "pairs-v1/{}x{}x{}x{}",
            self.layers, self.kv_heads, self.block_size, self.head_size
        )
    }

    pub fn block_bytes(&self) -> usize {
        self.block_pairs() * size_of::<u32>()
    }

    pub(crate) fn block_pairs(&self) -> usize {
        self.layers * self.kv_heads * self.head_pairs()
    }

    pub(crate) fn padded_head_size(&self) -> usize {
        self.head_size.next_multiple_of(LANES)
    }

    /// Pairs that one head's keys take up. Its values follow them.
    pub(crate) fn key_pairs(&self) -> usize {
        self.head_size / 2 * self.block_size
    }

    fn head_pairs(&self) -> usize {
        self.key_pairs() + self.block_size / 2 * self.padded_head_size()
    }

    /// The pairs of a block that belong to one head of one layer.
    pub(crate) fn head_range(&self, layer: usize, head: usize) -> std::ops::Range<usize> {
        let start = (layer * self.kv_heads + head) * self.head_pairs();
        start..start + self.head_pairs()
    }

    /// Stores one token's keys and values, each `[kv_heads][head_size]`, in `slot` of `block`.
    pub(crate) fn store(
        &self,
        block: &mut [u8],
        layer: usize,
        slot: usize,
        keys: &[u16],
        values: &[u16],
    ) {
        let block: &mut [[u16; 2]] = bytemuck::cast_slice_mut(block);
        let heads = keys
            .chunks_exact(self.head_size)
            .zip(values.chunks_exact(self.head_size));
        for (head, (key, value)) in heads.enumerate() {
            let region = &mut block[self.head_range(layer, head)];
            if slot == 0 {
                // Attention multiplies unused slots by zero, which a stale NaN would survive. A
                // partial block also travels whole, and must not carry another request's data.
                region.fill([0; 2]);
            }
            let (key_region, value_region) = region.split_at_mut(self.key_pairs());
            let key_rows = key_region.chunks_exact_mut(self.block_size);
            for (row, pair) in key_rows.zip(key.as_chunks().0) {
                row[slot] = *pair;
            }
            let value_row = &mut value_region[slot / 2 * self.padded_head_size()..];
            for (pair, value) in value_row.iter_mut().zip(value) {
                pair[slot % 2] = *value;
            }
        }
    }
}
