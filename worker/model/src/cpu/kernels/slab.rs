//! Memory for weights, cut from large mappings. A mapping for each matrix would often be too small for huge pages,
//! without which decoding reads memory about a sixth slower.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// What is left over is never touched, so it takes no memory.
const SLAB_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(crate) struct Slabs {
    /// The newest mapping, and how much of it has been given out.
    current: Option<(Arc<MmapRaw>, usize)>,
}

/// Bytes that nothing else refers to.
pub(super) struct Cut {
    slab: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Slabs {
    pub(super) fn zeroed(&mut self, bytes: usize) -> io::Result<Cut> {
        let (slab, start) = match self.current.take() {
            Some((slab, used)) if used + bytes <= slab.len() => (slab, used),
            _ => {
                let slab = MmapRaw::from(MmapMut::map_anon(bytes.max(SLAB_BYTES))?);
                #[cfg(target_os = "linux")]
                let _ = slab.advise(memmap2::Advice::HugePage);
                (Arc::new(slab), 0)
            }
        };
        self.current = Some((slab.clone(), (start + bytes).next_multiple_of(CACHE_LINE)));
        Ok(Cut {
            slab,
            range: start..start + bytes,
        })
    }
}

impl Deref for Cut {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, which this keeps alive, and was given to no other cut.
        unsafe {
            std::slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len())
        }
    }
}

impl DerefMut for Cut {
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
    fn cuts_are_zeroed_and_apart_whatever_their_size() {
        let mut slabs = Slabs::default();
        let sizes = [100, 64, SLAB_BYTES - 192, 1, SLAB_BYTES + 1, 3];
        let mut cuts = sizes.map(|bytes| slabs.zeroed(bytes).unwrap());
        for (mark, cut) in (1..).zip(&mut cuts) {
            let last = cut.len() - 1;
            assert_eq!((cut[0], cut[last]), (0, 0));
            (cut[0], cut[last]) = (mark, mark);
        }
        for ((mark, cut), bytes) in (1..).zip(&cuts).zip(sizes) {
            assert_eq!((cut.len(), cut[0], cut[bytes - 1]), (bytes, mark, mark));
        }
    }
}
