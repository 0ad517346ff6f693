use std::arch::x86_64::*;
use std::ops::Range;

use bytemuck::{cast, cast_ref};

use super::{LANES, Lanes, Line, Simd};
use crate::cpu::quant_codes::QUADS;
use crate::cpu::quant_inputs::InputBlock;

/// AVX2 with FMA and F16C. A vector is two registers.
#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

/// Evaluates `$result` for each of a vector's two registers.
macro_rules! both {
    ($half:ident => $result:expr) => {
        // SAFETY: these intrinsics touch no memory and need only the features that `detect`, the only
        // constructor of `self`, has found.
        unsafe {
            [
                {
                    let $half = 0;
                    $result
                },
                {
                    let $half = 1;
                    $result
                },
            ]
        }
    };
}

macro_rules! lanewise {
    ($($name:ident => $intrinsic:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            both!(i => $intrinsic(a[i], b[i]))
        }
    )*};
}

impl Simd for Avx2 {
    type Vector = [__m256; 2];
    type Bytes = [__m256i; 2];

    const NAME: &str = "avx2";
    // Twelve of the sixteen registers hold sums.
    const ROWS_SINGLE: usize = 6;
    const ROWS_PAIRED: usize = 2;
    const SIGNED_BYTES: bool = true;

    fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `detect`, the only constructor of `self`, has found these features.
        unsafe { enabled(kernel) }
    }

    lanewise! {
        add => _mm256_add_ps;
        sub => _mm256_sub_ps;
        mul => _mm256_mul_ps;
        div => _mm256_div_ps;
        max => _mm256_max_ps;
        min => _mm256_min_ps;
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        both!(_i => _mm256_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> Self::Vector {
        cast(*lanes)
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> Lanes {
        cast(vector)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        both!(i => _mm256_fmadd_ps(a[i], b[i], c[i]))
    }

    #[inline(always)]
    fn shift_into_exponent(self, vector: Self::Vector) -> Self::Vector {
        both!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(vector[i]))))
    }

    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Self::Vector {
        let values: [__m128i; 2] = cast(*values);
        both!(i => _mm256_cvtph_ps(values[i]))
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Self::Vector) -> [u16; LANES] {
        let values = both!(i => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector[i]));
        cast(values)
    }

    #[inline(always)]
    fn widen_bf16(self, line: &Line, half: usize) -> Self::Vector {
        let pairs: &[__m256i; 2] = cast_ref(line);
        if half == 0 {
            // Volatile, so that the other half loads the line again: keeping it would push sums out of registers.
            // SAFETY: the pointers come from references.
            let pairs = unsafe { [std::ptr::read_volatile(&pairs[0]), std::ptr::read_volatile(&pairs[1])] };
            both!(i => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs[i])))
        } else {
            both!(i => _mm256_castsi256_ps(_mm256_and_si256(pairs[i], _mm256_set1_epi32(!0xffff))))
        }
    }

    #[inline(always)]
    fn widen_i8(self, values: &[i8; LANES]) -> Self::Vector {
        let values: [i64; 2] = cast(*values);
        both!(i => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(values[i]))))
    }

    #[inline(always)]
    fn low_bytes(self, vector: Self::Vector) -> ([i8; LANES], i32) {
        let [low, high] = both!(i => _mm256_and_si256(_mm256_castps_si256(vector[i]), _mm256_set1_epi32(0xff)));
        // SAFETY: as in `both`.
        with_sum(unsafe {
            // Packing works within each half of a register.
            let words = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words))
        })
    }

    #[inline(always)]
    fn load_bytes(self, line: &Line) -> Self::Bytes {
        let halves: &[__m256i; 2] = cast_ref(line);
        // SAFETY: the pointers come from references.
        unsafe { [std::ptr::read_volatile(&halves[0]), std::ptr::read_volatile(&halves[1])] }
    }

    #[inline(always)]
    fn store_bytes(self, bytes: Self::Bytes) -> Line {
        cast(bytes)
    }

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::Bytes {
        both!(_i => _mm256_set1_epi8(byte.cast_signed()))
    }

    #[inline(always)]
    fn field(self, bytes: Self::Bytes, shift: u32, mask: u8) -> Self::Bytes {
        let mask = self.splat_byte(mask);
        both!(i => _mm256_and_si256(_mm256_srl_epi32(bytes[i], _mm_cvtsi32_si128(shift.cast_signed())), mask[i]))
    }

    #[inline(always)]
    fn xor(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        both!(i => _mm256_xor_si256(a[i], b[i]))
    }

    #[inline(always)]
    fn look_up(self, table: &Line, codes: Self::Bytes) -> Self::Bytes {
        let table: &Self::Bytes = cast_ref(table);
        both!(i => _mm256_shuffle_epi8(table[0], codes[i]))
    }

    /// The products of neighbours are added in 16 bits, for as many quads as fit there: a whole block's with four bits,
    /// and half as many with each further bit. With eight, even two products fit only once the weight's sign has moved
    /// to the input.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
    fn dot_quads<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[[Self::Bytes; QUADS]; 2],
        quads: Range<usize>,
        rows: &[InputBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS] {
        let run = const { if BITS == 8 { 1 } else { QUADS >> (BITS - 4) } };
        let mut dots = [[self.splat(0.0); 2]; ROWS];
        for row in 0..ROWS {
            let mut sums = [both!(_i => _mm256_set1_epi32(rows[row].start(&quads))); 2];
            let mut pairs = [self.splat_byte(0); 2];
            for quad in quads.clone() {
                for panel in 0..2 {
                    pairs[panel] = both!(i => {
                        let (weights, inputs) = (weights[panel][quad][i], _mm256_set1_epi32(rows[row].quads[quad]));
                        let products = match BITS {
                            8 => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)),
                            _ => _mm256_maddubs_epi16(weights, inputs),
                        };
                        _mm256_add_epi16(pairs[panel][i], products)
                    });
                    if (quad + 1).is_multiple_of(run) || quad + 1 == quads.end {
                        sums[panel] = both!(i => {
                            _mm256_add_epi32(sums[panel][i], _mm256_madd_epi16(pairs[panel][i], _mm256_set1_epi16(1)))
                        });
                        pairs[panel] = self.splat_byte(0);
                    }
                }
            }
            dots[row] = [both!(i => _mm256_cvtepi32_ps(sums[0][i])), both!(i => _mm256_cvtepi32_ps(sums[1][i]))];
        }
        dots
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

#[inline(always)]
pub fn with_sum(bytes: __m128i) -> ([i8; LANES], i32) {
    // SAFETY: these intrinsics touch no memory, and every x86-64 processor has them.
    let biased = unsafe { _mm_sad_epu8(_mm_xor_si128(bytes, _mm_set1_epi8(i8::MIN)), _mm_setzero_si128()) };
    let [low, _, high, _]: [i32; 4] = cast(biased);
    (cast(bytes), low + high - 128 * LANES as i32)
}
