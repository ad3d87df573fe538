//! Finds a block's bytes in an engine's tensors, from their strides. What is inside a page stays
//! opaque.

/// One layer's tensor, whose first axis counts pages. Strides are in items, and the offset is in
/// bytes.
#[derive(Debug, Clone, PartialEq, serde::Deserialize)]
pub struct Layer {
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub item_bytes: usize,
}

/// Block `n` has `bytes` at `offset + n * stride`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Piece {
    pub offset: usize,
    pub stride: usize,
    pub bytes: usize,
}

impl Piece {
    pub(super) fn at(&self, block: usize) -> usize {
        self.offset + block * self.stride
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.offset + self.bytes == next.offset && self.stride == next.stride
    }

    /// Where it ends in the last of `blocks`. `None` if that overflows.
    pub(super) fn end(&self, blocks: usize) -> Option<usize> {
        self.stride
            .checked_mul(blocks.checked_sub(1)?)?
            .checked_add(self.offset)?
            .checked_add(self.bytes)
    }
}

/// The pieces of the layers that share one allocation, or what is wrong with their layout.
pub fn pieces<'a>(
    layers: impl IntoIterator<Item = &'a Layer>,
    blocks: usize,
) -> Result<Vec<Piece>, String> {
    let mut pieces: Vec<Piece> = Vec::new();
    for layer in layers {
        let unsupported = || {
            format!(
                "its tensors have the shape {:?} and the strides {:?}",
                layer.shape, layer.strides
            )
        };
        let pages = layer.pages(blocks).ok_or_else(unsupported)?;
        for page in 0..pages.per_block {
            let piece = Piece {
                offset: layer.offset + page * pages.stride_bytes,
                stride: pages.per_block * pages.stride_bytes,
                bytes: pages.bytes,
            };
            match pieces.last_mut() {
                Some(last) if last.is_continued_by(&piece) => last.bytes += piece.bytes,
                _ => pieces.push(piece),
            }
        }
    }
    Ok(pieces)
}

struct Pages {
    /// A kernel may split a block into several smaller pages.
    per_block: usize,
    stride_bytes: usize,
    bytes: usize,
}

impl Layer {
    /// `None` unless each page is one run of memory, and each block a whole number of pages.
    fn pages(&self, blocks: usize) -> Option<Pages> {
        let (&page_count, page_shape) = self.shape.split_first()?;
        let (&page_stride, inner_strides) = self.strides.split_first()?;
        // From the innermost axis out, each must step over exactly the items inside it.
        let mut axes: Vec<_> = inner_strides.iter().zip(page_shape).collect();
        axes.retain(|(_, size)| **size > 1);
        axes.sort_unstable();
        let mut page_items = 1;
        for (stride, size) in axes {
            if *stride != page_items {
                return None;
            }
            page_items *= size;
        }
        if page_count == 0 || !page_count.is_multiple_of(blocks) || page_stride < page_items {
            return None;
        }
        Some(Pages {
            per_block: page_count / blocks,
            stride_bytes: page_stride * self.item_bytes,
            bytes: page_items * self.item_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_layers(
        gap: usize,
        shape: [usize; 4],
        strides: [usize; 4],
    ) -> Result<Vec<Piece>, String> {
        let layers = [0, gap].map(|offset| Layer {
            offset,
            shape: shape.into(),
            strides: strides.into(),
            item_bytes: 2,
        });
        pieces(&layers, 10)
    }

    /// A piece whose blocks follow each other with no gap.
    fn dense(offset: usize, bytes: usize) -> Piece {
        Piece {
            offset,
            stride: bytes,
            bytes,
        }
    }

    #[test]
    fn pages_are_found_whatever_their_inner_order_and_scattered_ones_are_refused() {
        let by_layer = vec![dense(0, 768), dense(7680, 768)];
        assert_eq!(
            two_layers(7680, [10, 3, 16, 8], [384, 128, 8, 1]),
            Ok(by_layer.clone())
        );
        assert_eq!(
            two_layers(7680, [10, 3, 16, 8], [384, 8, 24, 1]),
            Ok(by_layer.clone()),
            "tokens before heads"
        );
        assert_eq!(
            two_layers(7680, [20, 3, 8, 8], [192, 64, 8, 1]),
            Ok(by_layer),
            "two pages per block"
        );
        assert_eq!(
            two_layers(768, [10, 3, 16, 8], [768, 128, 8, 1]),
            Ok(vec![dense(0, 1536)]),
            "blocks outermost"
        );
        assert!(
            two_layers(7680, [10, 3, 16, 8], [128, 1280, 8, 1])
                .unwrap_err()
                .contains("strides"),
            "heads outermost"
        );
        assert!(
            two_layers(7680, [2, 10, 16, 8], [1280, 128, 8, 1]).is_err(),
            "keys and values outermost"
        );
    }
}
