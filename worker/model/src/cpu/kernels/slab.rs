//! Memory for weights, cut from large mappings. A mapping for each matrix would often be too small
//! for huge pages, without which decoding reads memory about a sixth slower.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// What is left over is never touched, so it takes no memory.
const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(crate) struct Slabs {
    newest: Option<Arc<MmapRaw>>,
    /// How much of the newest mapping has been given out.
    used: usize,
}

/// Bytes that nothing else refers to.
pub(super) struct Allocation {
    slab: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Slabs {
    pub(super) fn zeroed(&mut self, bytes: usize) -> io::Result<Allocation> {
        let slab = match &self.newest {
            Some(slab) if self.used + bytes <= slab.len() => slab.clone(),
            _ => {
                let slab = MmapRaw::from(MmapMut::map_anon(bytes.max(SLAB_BYTES))?);
                #[cfg(target_os = "linux")]
                let _ = slab.advise(memmap2::Advice::HugePage);
                self.used = 0;
                self.newest.insert(Arc::new(slab)).clone()
            }
        };
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(CACHE_LINE);
        Ok(Allocation {
            slab,
            range: start..start + bytes,
        })
    }
}

impl Deref for Allocation {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which this keeps alive, and was given to no
        // other allocation.
        unsafe {
            std::slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl DerefMut for Allocation {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.slab.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn allocations_are_zeroed_and_apart_whatever_their_size() {
        let mut slabs = Slabs::default();
        let sizes = [100, 64, SLAB_BYTES - 192, 1, SLAB_BYTES + 1, 3];
        let mut allocations = sizes.map(|bytes| slabs.zeroed(bytes).unwrap());
        for (mark, allocation) in (1..).zip(&mut allocations) {
            let last = allocation.len() - 1;
            assert_eq!([allocation[0], allocation[last]], [0, 0]);
            allocation[0] = mark;
            allocation[last] = mark;
        }
        for ((mark, allocation), bytes) in (1..).zip(&allocations).zip(sizes) {
            assert_eq!(allocation.len(), bytes);
            assert_eq!([allocation[0], allocation[bytes - 1]], [mark, mark]);
        }
    }
}
