use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::{LANES, Lanes, Line, Simd};
use crate::cpu::quant_codes::{QUADS, in_each_byte};
use crate::cpu::quant_inputs::InputBlock;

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
    type Bytes = [u32; LANES];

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
    fn widen_i8(self, values: &[i8; LANES]) -> Lanes {
        values.map(f32::from)
    }

    #[inline(always)]
    fn low_bytes(self, vector: Self::Vector) -> ([i8; LANES], i32) {
        let bytes = vector.map(|value| value.to_bits() as i8);
        (bytes, bytes.iter().map(|&byte| i32::from(byte)).sum())
    }

    #[inline(always)]
    fn load_bytes(self, line: &Line) -> Self::Bytes {
        bytemuck::cast(*line)
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Self::Bytes) -> Line {
        bytemuck::cast(bytes)
    }

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::Bytes {
        [in_each_byte(byte); LANES]
    }

    #[inline(always)]
    fn field(self, bytes: Self::Bytes, shift: u32, mask: u8) -> Self::Bytes {
        bytes.map(|word| word >> shift & in_each_byte(mask))
    }

    #[inline(always)]
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        from_fn(|lane| a[lane] ^ b[lane])
    }

    #[inline(always)]
    fn look_up(self, table: &Line, codes: Self::Bytes) -> Self::Bytes {
        look_up(bytemuck::cast_ref(table), bytemuck::cast_ref(&codes))
    }

    #[inline(always)]
    fn dot_quads<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[[Self::Bytes; QUADS]; 2],
        quads: Range<usize>,
        rows: &[InputBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS] {
        from_fn(|row| from_fn(|panel| dot(&weights[panel], quads.clone(), &rows[row])))
    }
}

/// Not inlined, like the next one: a copy in each kernel would take long to compile, and gain little.
#[inline(never)]
fn look_up(table: &[u8; 4 * LANES], codes: &[u8; 4 * LANES]) -> [u32; LANES] {
    bytemuck::cast(codes.map(|code| table[usize::from(code & 0xf)]))
}

#[inline(never)]
fn dot(weights: &[[u32; LANES]; QUADS], quads: Range<usize>, row: &InputBlock) -> Lanes {
    let mut sums = [row.start(&quads); LANES];
    for (words, inputs) in weights[quads.clone()].iter().zip(&row.quads[quads]) {
        for (step, input) in inputs.to_le_bytes().into_iter().enumerate() {
            for (sum, word) in sums.iter_mut().zip(words) {
                *sum += (word >> (8 * step) & 0xff).cast_signed() * i32::from(input.cast_signed());
            }
        }
    }
    sums.map(|sum| sum as f32)
}
