//! Finds a block's bytes in an engine's tensors, from their strides. What is inside a page stays opaque.

/// One layer's tensor, whose first axis counts pages. Strides are in items, and the offset is in bytes.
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
        let (pages, page_stride, page_bytes) = layer.pages(blocks).ok_or_else(unsupported)?;
        // A kernel may split a block into several smaller pages.
        for page in 0..pages {
            let piece = Piece {
                offset: layer.offset + page * page_stride,
                stride: pages * page_stride,
                bytes: page_bytes,
            };
            match pieces.last_mut() {
                Some(last)
                    if (last.offset + last.bytes, last.stride) == (piece.offset, piece.stride) =>
                {
                    last.bytes += piece.bytes
                }
                _ => pieces.push(piece),
            }
        }
    }
    Ok(pieces)
}

impl Layer {
    /// Pages a block, and their stride and size in bytes. `None` unless each page is one run of memory.
    fn pages(&self, blocks: usize) -> Option<(usize, usize, usize)> {
        let ((count, shape), (stride, strides)) =
            self.shape.split_first().zip(self.strides.split_first())?;
        let mut axes: Vec<_> = strides
            .iter()
            .zip(shape)
            .filter(|(_, size)| **size > 1)
            .collect();
        axes.sort_unstable();
        let items = axes.into_iter().try_fold(1, |items, (stride, size)| {
            (*stride == items).then(|| items * size)
        })?;
        let is_whole = blocks > 0 && *count > 0 && count.is_multiple_of(blocks) && *stride >= items;
        is_whole.then(|| {
            (
                count / blocks,
                stride * self.item_bytes,
                items * self.item_bytes,
            )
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
    ) -> Result<Vec<[usize; 3]>, String> {
        let layers = [0, gap].map(|offset| Layer {
            offset,
            shape: shape.into(),
            strides: strides.into(),
            item_bytes: 2,
        });
        Ok(pieces(&layers, 10)?
            .iter()
            .map(|piece| [piece.offset, piece.stride, piece.bytes])
            .collect())
    }

    #[test]
    fn pages_are_found_whatever_their_inner_order_and_scattered_ones_are_refused() {
        let by_layer = vec![[0, 768, 768], [7680, 768, 768]];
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
            "two pages a block"
        );
        assert_eq!(
            two_layers(768, [10, 3, 16, 8], [768, 128, 8, 1]),
            Ok(vec![[0, 1536, 1536]]),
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
