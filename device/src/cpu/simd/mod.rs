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

use bytemuck::{Pod, Zeroable};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use pair_dots::{PairDots, Pairs};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use super::quant_layout::ActivationBlock;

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
    /// One panel's weights in a quantized block.
    type Unpacked;

    const NAME: &str;
    /// Rows whose sums fit in registers for one panel, and for two panels at once.
    const ROWS_SINGLE: usize;
    const ROWS_PAIRED: usize;
    /// Whether products with BF16 weights use [`Simd::dot_bf16`].
    const DOTS_BF16: bool = false;
    /// How far ahead one row's quantized weights are fetched. The fewer instructions a line takes, the nearer is best.
    const ONE_ROW_AHEAD_BYTES: usize = 8192;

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
    /// The first or second BF16 value of each lane's pair.
    fn widen_bf16(self, line: &Line, half: usize) -> Self::Vector;

    /// Adds to each lane the dot product of its BF16 pair with the BF16 pair in the bits of `pair`.
    #[inline(always)]
    fn dot_bf16(self, line: &Line, pair: f32, sums: Self::Vector) -> Self::Vector {
        let [first, second] = [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits);
        let sums = self.mul_add(self.widen_bf16(line, 1), self.splat(second), sums);
        self.mul_add(self.widen_bf16(line, 0), self.splat(first), sums)
    }

    fn unpack<const BITS: usize>(self, lines: &[Line; BITS]) -> Self::Unpacked;
    /// Turns four unpacked bits into the level that they stand for in E2M1, as if eight had been unpacked.
    fn look_up_e2m1(self, codes: Self::Unpacked) -> Self::Unpacked;
    /// Each row's dot products with the lanes of two panels, without their scales. They are exact.
    fn dot_blocks<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[Self::Unpacked; 2],
        rows: &[ActivationBlock; ROWS],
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
