use std::array::from_fn;

use half::f16;

use super::{LANES, Lanes, Line, Simd};
use crate::BLOCK;
use crate::cpu::quant_layout::ActivationBlock;
use crate::quant::E2M1_LEVELS;

/// Plain Rust: the reference for the other paths, and the path of processors that have none.
///
/// With `LIKE_AVX512` it takes that path's tiles and rounding, so that tests cover them on any processor.
#[derive(Clone, Copy, Debug)]
pub struct Portable<const LIKE_AVX512: bool = false>;

macro_rules! lanewise {
    ($($name:ident($a:ident, $b:ident) => $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Lanes, b: Lanes) -> Lanes {
            from_fn(|lane| {
                let ($a, $b) = (a[lane], b[lane]);
                $result
            })
        }
    )*};
}

impl<const LIKE_AVX512: bool> Simd for Portable<LIKE_AVX512> {
    type Vector = Lanes;
    /// By lane, then by step.
    type Unpacked = [[u8; BLOCK]; LANES];

    const NAME: &str = "portable";
    const ROWS_SINGLE: usize = if LIKE_AVX512 { 12 } else { 2 };
    const ROWS_PAIRED: usize = if LIKE_AVX512 { 12 } else { 1 };
    const DOTS_BF16: bool = LIKE_AVX512;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    lanewise! {
        add(a, b) => a + b;
        sub(a, b) => a - b;
        mul(a, b) => a * b;
        div(a, b) => a / b;
        max(a, b) => if a > b { a } else { b };
        min(a, b) => if a < b { a } else { b };
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Lanes {
        *lanes
    }

    #[inline(always)]
    fn store(self, vector: Lanes) -> Lanes {
        vector
    }

    /// Not fused: without the instruction, a fused product is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Lanes) -> Lanes {
        vector.map(|value| f32::from_bits(value.to_bits() << 23))
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Lanes {
        values.map(|bits| f16::from_bits(bits).to_f32())
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Lanes) -> [u16; LANES] {
        vector.map(|value| f16::from_f32(value).to_bits())
    }

    #[inline(always)]
    fn widen_bf16(self, line: &Line, half: usize) -> Lanes {
        let pairs: &[u32; LANES] = bytemuck::cast_ref(line);
        pairs.map(|pair| f32::from_bits(if half == 0 { pair << 16 } else { pair & 0xffff_0000 }))
    }

    #[inline(always)]
    fn unpack<const BITS: usize>(self, lines: &[Line; BITS]) -> Self::Unpacked {
        let weight = |lane: usize, step: usize| {
            let bytes: &[[u8; 4]; LANES] = bytemuck::cast_ref(&lines[step / 4 % BITS]);
            bytes[lane][step % 4] >> (step / 4 / BITS * BITS) & u8::MAX >> (8 - BITS)
        };
        from_fn(|lane| from_fn(|step| weight(lane, step)))
    }

    #[inline(always)]
    fn look_up_e2m1(self, mut codes: Self::Unpacked) -> Self::Unpacked {
        for code in codes.as_flattened_mut() {
            *code = E2M1_LEVELS[usize::from(*code & 0xf)] as u8 ^ 0x80;
        }
        codes
    }

    #[inline(always)]
    fn dot_blocks<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[Self::Unpacked; 2],
        rows: &[ActivationBlock; ROWS],
    ) -> [[Lanes; 2]; ROWS] {
        let dot = |weights: &[u8; BLOCK], row: &ActivationBlock| {
            let inputs: &[i8; BLOCK] = bytemuck::cast_ref(&row.quads);
            let products = weights.iter().zip(inputs).map(|(&weight, &input)| i32::from(weight) * i32::from(input));
            (row.correction + products.sum::<i32>()) as f32
        };
        from_fn(|row| from_fn(|panel| from_fn(|lane| dot(&weights[panel][lane], &rows[row]))))
    }
}
