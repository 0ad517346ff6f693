//! Sixteen `f32` lanes, on whichever instructions the processor has. Every kernel is written once, against [`Simd`].

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon;
mod pair_dots;
mod portable;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use pair_dots::{PairDots, Pairs};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use super::quant_codes::QUADS;
use super::quant_inputs::InputBlock;

pub const LANES: usize = 16;

pub type Lanes = [f32; LANES];

/// One cache line of 16-bit values: two for each lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [u16; 2 * LANES]);

/// An instruction set. A value of the type proves that the processor has it.
///
/// Callers are `#[inline(always)]` all the way up to [`Simd::enter`], so that they are compiled for these
/// instructions. An ordinary closure breaks that chain, which is why the kernels use plain loops.
pub trait Simd: PairDots + Copy + Send + Sync + 'static {
    type Vector: Copy;
    /// A line of them: four for each lane.
    type Bytes: Copy;

    const NAME: &str;
    /// Rows whose sums fit in registers for one panel, and for two panels at once.
    const ROWS_SINGLE: usize;
    const ROWS_PAIRED: usize;
    /// Whether products with BF16 weights use [`Simd::dot_bf16`].
    const DOTS_BF16: bool = false;
    /// Whether [`Simd::dot_quads`] takes weights of eight bits as signed. Fewer bits never are.
    const SIGNED_BYTES: bool = false;

    fn detect() -> Option<Self>;
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, lanes: &Lanes) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> Lanes;

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Moves each lane's lowest bits into its exponent.
    fn shift_into_exponent(self, vector: Self::Vector) -> Self::Vector;

    fn widen_f16(self, values: &[u16; LANES]) -> Self::Vector;
    fn narrow_f16(self, vector: Self::Vector) -> [u16; LANES];
    fn widen_i8(self, values: &[i8; LANES]) -> Self::Vector;
    /// Each lane's lowest eight bits, and their sum.
    fn low_bytes(self, vector: Self::Vector) -> ([i8; LANES], i32);
    /// The first or second BF16 value of each lane's pair.
    fn widen_bf16(self, line: &Line, half: usize) -> Self::Vector;

    /// Adds to each lane the dot product of its BF16 pair with the BF16 pair in the bits of `pair`.
    #[inline(always)]
    fn dot_bf16(self, line: &Line, pair: f32, sums: Self::Vector) -> Self::Vector {
        let [first, second] = [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits);
        let sums = self.mul_add(self.widen_bf16(line, 1), self.splat(second), sums);
        self.mul_add(self.widen_bf16(line, 0), self.splat(first), sums)
    }

    /// Loads keep their order, because a processor's prefetcher follows only rising addresses.
    fn load_bytes(self, line: &Line) -> Self::Bytes;
    fn store_bytes(self, bytes: Self::Bytes) -> Line;
    fn splat_byte(self, byte: u8) -> Self::Bytes;
    /// `byte >> shift & mask`, where the mask keeps none of the bits that are shifted in.
    fn field(self, bytes: Self::Bytes, shift: u32, mask: u8) -> Self::Bytes;
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// The table repeats its sixteen bytes, and the codes are below sixteen.
    fn look_up(self, table: &Line, codes: Self::Bytes) -> Self::Bytes;
    /// Each row's dot products with the lanes of two panels, over a whole block or half of one. They are exact.
    fn dot_quads<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[[Self::Bytes; QUADS]; 2],
        quads: Range<usize>,
        rows: &[InputBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS];

    /// A hint, which may name any address.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// The same into the first cache, on paths where that has been seen to pay.
    #[inline(always)]
    fn prefetch_near(self, address: *const u8) {
        self.prefetch(address);
    }
}
