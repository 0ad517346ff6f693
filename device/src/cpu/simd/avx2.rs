use std::arch::x86_64::*;

use bytemuck::{cast, cast_ref};

use super::{LANES, Lanes, Line, Simd};
use crate::cpu::quant_layout::{ActivationBlock, QUADS};
use crate::quant::E2M1_LEVELS;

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
    /// Eight bits are signed here, and four keep their bias.
    type Unpacked = [[__m256i; 2]; QUADS];

    const NAME: &str = "avx2";
    // Twelve of the sixteen registers hold sums.
    const ROWS_SINGLE: usize = 6;
    const ROWS_PAIRED: usize = 2;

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
    fn unpack<const BITS: usize>(self, lines: &[Line; BITS]) -> Self::Unpacked {
        let mut quads: Self::Unpacked = bytemuck::Zeroable::zeroed();
        for (quad, line) in lines.iter().enumerate() {
            let halves: &[__m256i; 2] = cast_ref(line);
            // Volatile, to keep the loads in rising order. The processor's prefetcher follows no other.
            // SAFETY: the pointers come from references.
            let bytes = unsafe { [std::ptr::read_volatile(&halves[0]), std::ptr::read_volatile(&halves[1])] };
            if BITS == 8 {
                quads[quad] = both!(i => _mm256_xor_si256(bytes[i], _mm256_set1_epi8(i8::MIN)));
            } else {
                quads[quad] = both!(i => _mm256_and_si256(bytes[i], _mm256_set1_epi8(0xf)));
                quads[quad + 4] = both!(i => _mm256_and_si256(_mm256_srli_epi32::<4>(bytes[i]), _mm256_set1_epi8(0xf)));
            }
        }
        quads
    }

    #[inline(always)]
    fn look_up_e2m1(self, mut codes: Self::Unpacked) -> Self::Unpacked {
        for quad in &mut codes {
            *quad = both!(i => _mm256_shuffle_epi8(cast([E2M1_LEVELS; 2]), quad[i]));
        }
        codes
    }

    /// The products of neighbours are added in 16 bits. With four bits a whole block's fit there. With eight, two fit
    /// only once the weight's sign has moved to the input.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
    fn dot_blocks<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[Self::Unpacked; 2],
        rows: &[ActivationBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS] {
        let mut dots = [[self.splat(0.0); 2]; ROWS];
        for row in 0..ROWS {
            let mut sums: [[__m256i; 2]; 2] = bytemuck::Zeroable::zeroed();
            for quad in 0..QUADS {
                for panel in 0..2 {
                    sums[panel] = both!(i => {
                        let (weights, inputs) = (weights[panel][quad][i], _mm256_set1_epi32(rows[row].quads[quad]));
                        if BITS == 8 {
                            let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
                            _mm256_add_epi32(sums[panel][i], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
                        } else {
                            _mm256_add_epi16(sums[panel][i], _mm256_maddubs_epi16(weights, inputs))
                        }
                    });
                }
            }
            for panel in 0..2 {
                dots[row][panel] = both!(i => _mm256_cvtepi32_ps(match BITS {
                    8 => sums[panel][i],
                    _ => _mm256_add_epi32(
                        _mm256_madd_epi16(sums[panel][i], _mm256_set1_epi16(1)),
                        _mm256_set1_epi32(rows[row].correction),
                    ),
                }));
            }
        }
        dots
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
