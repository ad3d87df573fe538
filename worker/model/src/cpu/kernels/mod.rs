//! Vectorised kernels. Each is written once over [`Lanes`] and compiled for every instruction set.
#![allow(unsafe_code)]

/// Runs `$body` with the constant `$R` set to the largest of `$sizes` that is at most `$limit`, and
/// gives that size. Tile heights must be constants for the accumulators to stay in registers.
macro_rules! with_tile_height {
    ($limit:expr, [$($sizes:literal),*], $R:ident => $body:expr) => {
        $(if $sizes <= $limit { const $R: usize = $sizes; $body; $R } else)* { unreachable!("a tile has at least one row") }
    };
}

mod attention;
mod isa;
mod lanes;
mod math;
mod matmul;
mod slab;

pub(super) use attention::Attention;
pub use isa::Isa;
use lanes::Lanes;
pub(super) use math::{rms_norm, to_bf16};
pub(super) use matmul::{Matrix, Output};
pub(super) use slab::Slabs;

/// Work that [`Isa::run`] compiles for each instruction set.
trait Kernel {
    /// Implementations are `#[inline(always)]`, or they would miss the caller's target features.
    ///
    /// # Safety
    /// The CPU must support `L`.
    unsafe fn run<L: Lanes>(self);
}

/// An output buffer that parallel tasks write to in parts that do not overlap.
struct SharedOutput<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers promise that no two parts overlap.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    fn new(buffer: &'a mut [T]) -> Self {
        Self {
            start: buffer.as_mut_ptr(),
            length: buffer.len(),
            borrow: std::marker::PhantomData,
        }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    unsafe fn part(&self, offset: usize, length: usize) -> &'a mut [T] {
        assert!(offset + length <= self.length);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), length) }
    }
}
