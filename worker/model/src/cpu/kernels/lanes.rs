//! Sixteen running sums of bf16 products, in each instruction set, and the tile loop built on them.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute;

use crate::layout::LANES;

const HIGH_HALF: u32 = 0xffff_0000;

/// A `u32` here is a pair of bf16 values. A product of two bf16 values is exact in f32, so fused and
/// separate multiply-adds agree, and every implementation adds the high product and then the low one.
pub(super) trait Lanes: Copy {
    /// Whether the registers hold 24 of these beside their operands. Otherwise they hold four.
    const WIDE: bool = false;
    const ZERO: Self;

    /// Adds to each lane `i` the dot product of the pairs `weights[i]` and `input`.
    ///
    /// # Safety
    /// The CPU must support this instruction set, and `weights` must point to 16 readable pairs.
    unsafe fn add_products(self, weights: *const u32, input: u32) -> Self;

    fn to_array(self) -> [f32; LANES];
}

/// `R` rows by `C` vectors of sums.
pub(super) struct Tile<L, const R: usize, const C: usize>(pub [[L; C]; R]);

/// Pairs in memory, with the distance from one row to the next.
#[derive(Clone, Copy)]
pub(super) struct Strided<P> {
    pub start: P,
    pub stride: usize,
}

impl<L: Lanes, const R: usize, const C: usize> Tile<L, R, C> {
    pub const ZERO: Self = Self([[L::ZERO; C]; R]);

    /// Adds the product of `R` rows of `inputs` and `pairs` rows of `weights`. Each sum runs through
    /// the pairs in order whatever `R` and `C` are, which is why results do not depend on batching.
    /// `ahead` is how many pairs beyond each read of `weights` to prefetch.
    ///
    /// # Safety
    /// The CPU must support `L`. Each of the `R` input rows must have `pairs` readable pairs, and each
    /// of the `pairs` rows of every weight column 16.
    #[inline(always)]
    pub unsafe fn accumulate(
        &mut self,
        inputs: Strided<*const u32>,
        weights: Strided<[*const u32; C]>,
        pairs: usize,
        ahead: Option<isize>,
    ) {
        for pair in 0..pairs {
            if let Some(ahead) = ahead {
                for column in weights.start {
                    prefetch(column.wrapping_add(pair * weights.stride).wrapping_offset(ahead));
                }
            }
            for row in 0..R {
                for column in 0..C {
                    // SAFETY: these are exactly the reads that the caller has promised to be valid.
                    self.0[row][column] = unsafe {
                        let input = *inputs.start.add(row * inputs.stride + pair);
                        self.0[row][column].add_products(weights.start[column].add(pair * weights.stride), input)
                    };
                }
            }
        }
    }
}

#[inline(always)]
fn prefetch(_address: *const u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// The parts of [`Lanes`] that are the same for every type that is 16 floats in order.
macro_rules! array_conversions {
    () => {
        // SAFETY: both types are 16 `f32` values, and any bits are valid for either.
        const ZERO: Self = unsafe { transmute([0f32; LANES]) };

        #[inline(always)]
        fn to_array(self) -> [f32; LANES] {
            // SAFETY: as for `ZERO`.
            unsafe { transmute(self) }
        }
    };
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Portable([f32; LANES]);

impl Lanes for Portable {
    array_conversions!();

    #[inline(always)]
    unsafe fn add_products(mut self, weights: *const u32, input: u32) -> Self {
        // SAFETY: the caller promises 16 readable pairs.
        let weights = unsafe { weights.cast::<[u32; LANES]>().read() };
        for (sum, weight) in self.0.iter_mut().zip(weights) {
            *sum += f32::from_bits(weight & HIGH_HALF) * f32::from_bits(input & HIGH_HALF);
            *sum += f32::from_bits(weight << 16) * f32::from_bits(input << 16);
        }
        self
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx512Bf16(__m512);

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx512Bf16 {
    const WIDE: bool = true;
    array_conversions!();

    #[inline(always)]
    unsafe fn add_products(self, weights: *const u32, input: u32) -> Self {
        // SAFETY: the caller promises the CPU features and 16 readable pairs.
        unsafe {
            let weights = weights.cast::<__m512bh>().read_unaligned();
            let input = transmute::<__m512i, __m512bh>(_mm512_set1_epi32(input as i32));
            Self(_mm512_dpbf16_ps(self.0, weights, input))
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Avx2([__m256; 2]);

#[cfg(target_arch = "x86_64")]
impl Lanes for Avx2 {
    array_conversions!();

    #[inline(always)]
    unsafe fn add_products(mut self, weights: *const u32, input: u32) -> Self {
        // SAFETY: the caller promises the CPU features and 16 readable pairs.
        unsafe {
            let (mask, input) = (_mm256_set1_epi32(HIGH_HALF as i32), _mm256_set1_epi32(input as i32));
            let high_input = _mm256_castsi256_ps(_mm256_and_si256(input, mask));
            let low_input = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(input));
            for (half, sum) in self.0.iter_mut().enumerate() {
                let pairs = _mm256_loadu_si256(weights.add(half * 8).cast());
                *sum = _mm256_fmadd_ps(_mm256_castsi256_ps(_mm256_and_si256(pairs, mask)), high_input, *sum);
                *sum = _mm256_fmadd_ps(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), low_input, *sum);
            }
        }
        self
    }
}

#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Neon([float32x4_t; 4]);

#[cfg(target_arch = "aarch64")]
impl Lanes for Neon {
    array_conversions!();

    #[inline(always)]
    unsafe fn add_products(mut self, weights: *const u32, input: u32) -> Self {
        let (high_input, low_input) = (f32::from_bits(input & HIGH_HALF), f32::from_bits(input << 16));
        for (quarter, sum) in self.0.iter_mut().enumerate() {
            // SAFETY: the caller promises the CPU features and 16 readable pairs.
            unsafe {
                let pairs = vld1q_u32(weights.add(quarter * 4));
                *sum = vfmaq_n_f32(*sum, vreinterpretq_f32_u32(vandq_u32(pairs, vdupq_n_u32(HIGH_HALF))), high_input);
                *sum = vfmaq_n_f32(*sum, vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs)), low_input);
            }
        }
        self
    }
}
