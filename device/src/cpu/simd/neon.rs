#![allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;
use std::ops::Range;

use super::{LANES, Lanes, Line, Simd};
use crate::cpu::quant_codes::QUADS;
use crate::cpu::quant_inputs::InputBlock;

/// NEON, and with `DOTS` its integer dot product. A vector is four registers.
#[derive(Clone, Copy, Debug)]
pub struct Neon<const DOTS: bool>(());

/// A panel's weights in one block, by quad and then by register.
type Panel = [[int8x16_t; 4]; QUADS];

/// Evaluates `$result` for each of a vector's four registers.
macro_rules! each {
    ($quarter:ident => $result:expr) => {
        each!($quarter in 0 1 2 3 => $result)
    };
    ($quarter:ident in $($number:literal)* => $result:expr) => {
        // SAFETY: these intrinsics touch no memory and need only the features that `detect`, the only
        // constructor of `self`, has found. The transmutes are between types that accept any bits.
        unsafe {
            [$({
                let $quarter = $number;
                $result
            }),*]
        }
    };
}

macro_rules! lanewise {
    ($($name:ident($a:ident, $b:ident) => $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            each!(i => {
                let ($a, $b) = (a[i], b[i]);
                $result
            })
        }
    )*};
}

impl<const DOTS: bool> Simd for Neon<DOTS> {
    type Vector = [float32x4_t; 4];
    type Bytes = [int8x16_t; 4];

    const NAME: &str = if DOTS { "neon-dot" } else { "neon" };
    // Up to twenty of the thirty-two registers hold sums. With one more row, either kind of tile spills.
    const ROWS_SINGLE: usize = 5;
    const ROWS_PAIRED: usize = 1;
    const SIGNED_BYTES: bool = true;

    fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon") && (!DOTS || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        fn plain<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "dotprod")]
        #[inline(never)]
        fn with_dots<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: with `DOTS`, `detect`, the only constructor of `self`, has found this feature.
        if DOTS { unsafe { with_dots(kernel) } } else { plain(kernel) }
    }

    lanewise! {
        add(a, b) => vaddq_f32(a, b);
        sub(a, b) => vsubq_f32(a, b);
        mul(a, b) => vmulq_f32(a, b);
        div(a, b) => vdivq_f32(a, b);
        // NEON's own instructions give either the NaN or the number, whichever side it is on.
        max(a, b) => vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) => vbslq_f32(vcltq_f32(a, b), a, b);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        each!(_i => vdupq_n_f32(value))
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Self::Vector {
        // SAFETY: both types accept any bits.
        unsafe { transmute::<Lanes, Self::Vector>(*lanes) }
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> Lanes {
        // SAFETY: both types accept any bits.
        unsafe { transmute::<Self::Vector, Lanes>(vector) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        each!(i => vfmaq_f32(c[i], a[i], b[i]))
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Self::Vector) -> Self::Vector {
        each!(i => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(vector[i]))))
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Self::Vector {
        each!(i => {
            let eight = transmute::<[u16; LANES], [float16x8_t; 2]>(*values)[i / 2];
            if i % 2 == 0 { vcvt_f32_f16(vget_low_f16(eight)) } else { vcvt_high_f32_f16(eight) }
        })
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Self::Vector) -> [u16; LANES] {
        let values = each!(i => transmute::<float16x4_t, [u16; 4]>(vcvt_f16_f32(vector[i])));
        bytemuck::cast(values)
    }

    #[inline(always)]
    fn widen_bf16(self, line: &Line, half: usize) -> Self::Vector {
        let pairs = registers(line);
        each!(i => vreinterpretq_f32_u32(match half {
            0 => vshlq_n_u32::<16>(pairs[i]),
            _ => vandq_u32(pairs[i], vdupq_n_u32(!0xffff)),
        }))
    }

    #[inline(always)]
    fn widen_i8(self, values: &[i8; LANES]) -> Self::Vector {
        each!(i => {
            let eight = vmovl_s8(transmute::<[i8; LANES], [int8x8_t; 2]>(*values)[i / 2]);
            vcvtq_f32_s32(if i % 2 == 0 { vmovl_s16(vget_low_s16(eight)) } else { vmovl_high_s16(eight) })
        })
    }

    #[inline(always)]
    fn low_bytes(self, vector: Self::Vector) -> ([i8; LANES], i32) {
        let words = each!(i => vmovn_s32(vreinterpretq_s32_f32(vector[i])));
        // SAFETY: as in `each`.
        unsafe {
            let (low, high) = (vcombine_s16(words[0], words[1]), vcombine_s16(words[2], words[3]));
            let bytes = vcombine_s8(vmovn_s16(low), vmovn_s16(high));
            (transmute::<int8x16_t, [i8; LANES]>(bytes), vaddlvq_s8(bytes).into())
        }
    }

    #[inline(always)]
    fn load_bytes(self, line: &Line) -> Self::Bytes {
        each!(i => vreinterpretq_s8_u32(registers(line)[i]))
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Self::Bytes) -> Line {
        // SAFETY: both types accept any bits.
        unsafe { transmute::<Self::Bytes, Line>(bytes) }
    }

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::Bytes {
        each!(_i => vdupq_n_s8(byte.cast_signed()))
    }

    #[inline(always)]
    fn field(self, bytes: Self::Bytes, shift: u32, mask: u8) -> Self::Bytes {
        each!(i => {
            let shifted = vshlq_u8(vreinterpretq_u8_s8(bytes[i]), vdupq_n_s8(-(shift as i8)));
            vreinterpretq_s8_u8(vandq_u8(shifted, vdupq_n_u8(mask)))
        })
    }

    #[inline(always)]
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        each!(i => veorq_s8(a[i], b[i]))
    }

    #[inline(always)]
    fn look_up(self, table: &Line, codes: Self::Bytes) -> Self::Bytes {
        each!(i => vqtbl1q_s8(vreinterpretq_s8_u32(registers(table)[0]), vreinterpretq_u8_s8(codes[i])))
    }

    #[inline(always)]
    fn dot_quads<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[[Self::Bytes; QUADS]; 2],
        quads: Range<usize>,
        rows: &[InputBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS] {
        let mut dots = [[self.splat(0.0); 2]; ROWS];
        if DOTS {
            let first = each!(i => dot_by_quads(&weights[0], i, &quads, rows));
            let second = each!(i => dot_by_quads(&weights[1], i, &quads, rows));
            for row in 0..ROWS {
                dots[row][0] = each!(i => vcvtq_f32_s32(first[i][row]));
                dots[row][1] = each!(i => vcvtq_f32_s32(second[i][row]));
            }
        } else {
            for row in 0..ROWS {
                dots[row][0] = each!(i => vcvtq_f32_s32(dot_by_bytes::<BITS>(&weights[0], i, &quads, &rows[row])));
                dots[row][1] = each!(i => vcvtq_f32_s32(dot_by_bytes::<BITS>(&weights[1], i, &quads, &rows[row])));
            }
        }
        dots
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults and changes nothing, and every AArch64 processor has it.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}

#[inline(always)]
fn registers(line: &Line) -> &[uint32x4_t; 4] {
    // SAFETY: a line has the size of four registers and a stricter alignment, and they accept any bits.
    unsafe { transmute(line) }
}

/// Each row's dot products with one register's lanes. The rows share each weight while it is loaded.
///
/// # Safety
/// The processor must have the dot product.
#[inline(always)]
unsafe fn dot_by_quads<const ROWS: usize>(
    weights: &Panel,
    quarter: usize,
    quads: &Range<usize>,
    rows: &[InputBlock; ROWS],
) -> [int32x4_t; ROWS] {
    // SAFETY: the caller vouches for the feature, and the transmute is between types that accept any bits.
    unsafe {
        let mut sums = [vdupq_n_s32(0); ROWS];
        for row in 0..ROWS {
            sums[row] = vdupq_n_s32(rows[row].start(quads));
        }
        for half in quads.start / 4..quads.end / 4 {
            for row in 0..ROWS {
                let inputs = transmute::<[i32; QUADS], [int8x16_t; 2]>(rows[row].quads)[half];
                sums[row] = add_dots::<0>(sums[row], weights[4 * half][quarter], inputs);
                sums[row] = add_dots::<1>(sums[row], weights[4 * half + 1][quarter], inputs);
                sums[row] = add_dots::<2>(sums[row], weights[4 * half + 2][quarter], inputs);
                sums[row] = add_dots::<3>(sums[row], weights[4 * half + 3][quarter], inputs);
            }
        }
        sums
    }
}

/// One row's dot products with one register's lanes. Products are added in 16 bits for as long as they fit there: two
/// with eight bits, four with six, and a whole block's with fewer.
#[inline(always)]
fn dot_by_bytes<const BITS: usize>(
    weights: &Panel,
    quarter: usize,
    quads: &Range<usize>,
    row: &InputBlock,
) -> int32x4_t {
    let run = quads.len().min(if BITS == 8 { 2 } else { 1 << (8 - BITS) });
    // SAFETY: these intrinsics and instructions touch no memory, and AArch64 Linux always has NEON.
    unsafe {
        let (mut low_pairs, mut high_pairs) = (vdupq_n_s32(0), vdupq_n_s32(0));
        for number in quads.start / run..quads.end / run {
            let (mut low, mut high) = (vdupq_n_s16(0), vdupq_n_s16(0));
            for quad in number * run..(number + 1) * run {
                // Given the intrinsics, the compiler takes each weight's upper half apart in an instruction of its own.
                macro_rules! multiply {
                    ($instruction:literal, $direction:ident) => {
                        asm!(
                            concat!($instruction, " {low:v}.8h, {weights:v}.8b, {inputs:v}.8b"),
                            concat!($instruction, "2 {high:v}.8h, {weights:v}.16b, {inputs:v}.16b"),
                            low = $direction(vreg) low,
                            high = $direction(vreg) high,
                            weights = in(vreg) weights[quad][quarter],
                            inputs = in(vreg) vdupq_n_s32(row.quads[quad]),
                            options(pure, nomem, nostack, preserves_flags),
                        )
                    };
                }
                if quad % run == 0 { multiply!("smull", out) } else { multiply!("smlal", inout) }
            }
            (low_pairs, high_pairs) = (vpadalq_s16(low_pairs, low), vpadalq_s16(high_pairs, high));
        }
        vaddq_s32(vpaddq_s32(low_pairs, high_pairs), vdupq_n_s32(row.start(quads)))
    }
}

/// Adds to each lane the dot product of its four `weights` with one quad of `inputs`. The intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn add_dots<const QUAD: usize>(mut sums: int32x4_t, weights: int8x16_t, inputs: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction uses only these registers, and this function's callers vouch for its feature.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {weights:v}.16b, {inputs:v}.4b[{quad}]",
            sums = inout(vreg) sums,
            weights = in(vreg) weights,
            inputs = in(vreg) inputs,
            quad = const QUAD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::Kernels;

    #[test]
    fn max_and_min_give_the_second_where_either_is_no_number() {
        let simd = Neon::<false>::detect().unwrap();
        let (number, none) = (simd.splat(1.0), simd.splat(f32::NAN));
        for pick in [Neon::max, Neon::min] {
            assert_eq!(simd.store(pick(simd, none, number)), [1.0; LANES]);
            assert!(simd.store(pick(simd, number, none)).iter().all(|lane| lane.is_nan()));
        }
    }

    /// Without this, a fault in detection would only make the other tests pass over a path.
    #[test]
    fn the_fastest_path_is_chosen() {
        let expected = if is_aarch64_feature_detected!("dotprod") { "neon-dot" } else { "neon" };
        assert_eq!("auto".parse::<Kernels>().unwrap().to_string(), expected);
    }
}
