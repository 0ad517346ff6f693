use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;

use bytemuck::cast;

use super::avx2::with_sum;
use super::{LANES, Lanes, Line, Simd};
use crate::cpu::quant_codes::QUADS;
use crate::cpu::quant_inputs::InputBlock;

/// AVX-512 with the integer dot product, and with `BF16` that format's too. A vector is one register.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const BF16: bool>(());

macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $returns:ty = $result:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $returns {
            // SAFETY: these intrinsics read no memory and need only the features that `detect`, the only
            // constructor of `self`, has found. The transmutes are between 64-byte types that accept any bits.
            unsafe { $result }
        }
    )*};
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;
    type Bytes = __m512i;

    const NAME: &str = if BF16 { "avx512" } else { "avx512-vnni" };
    // Twenty-four of the thirty-two registers hold sums. Widening BF16 instead needs half of those for inputs.
    const ROWS_SINGLE: usize = if BF16 { 12 } else { 6 };
    const ROWS_PAIRED: usize = Self::ROWS_SINGLE;
    const DOTS_BF16: bool = BF16;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni,avx512bf16")]
        #[inline(never)]
        fn with_bf16<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        #[inline(never)]
        fn without<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `detect`, the only constructor of `self`, has found these features.
        unsafe { if BF16 { with_bf16(kernel) } else { without(kernel) } }
    }

    methods! {
        splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        load(lanes: &Lanes) -> __m512 = transmute::<Lanes, __m512>(*lanes);
        store(vector: __m512) -> Lanes = transmute::<__m512, Lanes>(vector);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        shift_into_exponent(vector: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector)));
        widen_f16(values: &[u16; LANES]) -> __m512 = _mm512_cvtph_ps(cast(*values));
        narrow_f16(vector: __m512) -> [u16; LANES] = cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
        widen_bf16(line: &Line, half: usize) -> __m512 = {
            let pairs = transmute::<Line, __m512i>(*line);
            _mm512_castsi512_ps(match half {
                0 => _mm512_slli_epi32::<16>(pairs),
                _ => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)),
            })
        };
        dot_bf16(line: &Line, pair: f32, sums: __m512) -> __m512 = {
            assert!(BF16, "only that path has looked for this instruction");
            let pairs = transmute::<__m512, __m512bh>(_mm512_set1_ps(pair));
            _mm512_dpbf16_ps(sums, transmute::<Line, __m512bh>(*line), pairs)
        };
        widen_i8(values: &[i8; LANES]) -> __m512 = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values)));
        low_bytes(vector: __m512) -> ([i8; LANES], i32) = with_sum(_mm512_cvtepi32_epi8(_mm512_castps_si512(vector)));
        store_bytes(bytes: __m512i) -> Line = transmute::<__m512i, Line>(bytes);
        splat_byte(byte: u8) -> __m512i = _mm512_set1_epi8(byte.cast_signed());
        field(bytes: __m512i, shift: u32, mask: u8) -> __m512i = _mm512_and_si512(
            _mm512_srl_epi32(bytes, _mm_cvtsi32_si128(shift.cast_signed())),
            _mm512_set1_epi8(mask.cast_signed()),
        );
        xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        look_up(table: &Line, codes: __m512i) -> __m512i = _mm512_shuffle_epi8(transmute::<Line, __m512i>(*table), codes);
        prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        prefetch_near(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(always)]
    fn load_bytes(self, line: &Line) -> __m512i {
        // SAFETY: the pointer comes from a reference to an aligned line, and a register accepts any bits.
        unsafe { std::ptr::from_ref(line).cast::<__m512i>().read_volatile() }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant bounds are what unrolls these loops into registers")]
    fn dot_quads<const BITS: usize, const ROWS: usize>(
        self,
        weights: &[[Self::Bytes; QUADS]; 2],
        quads: Range<usize>,
        rows: &[InputBlock; ROWS],
    ) -> [[Self::Vector; 2]; ROWS] {
        // SAFETY: as in `methods`.
        unsafe {
            let (mut sums, mut dots) = ([[_mm512_setzero_si512(); 2]; ROWS], [[_mm512_setzero_ps(); 2]; ROWS]);
            for row in 0..ROWS {
                sums[row] = [_mm512_set1_epi32(rows[row].start(&quads)); 2];
            }
            for quad in quads {
                for row in 0..ROWS {
                    let inputs = _mm512_set1_epi32(rows[row].quads[quad]);
                    for panel in 0..2 {
                        sums[row][panel] = _mm512_dpbusd_epi32(sums[row][panel], weights[panel][quad], inputs);
                    }
                    keep_order(&mut sums[row]);
                }
            }
            for row in 0..ROWS {
                dots[row] = [_mm512_cvtepi32_ps(sums[row][0]), _mm512_cvtepi32_ps(sums[row][1])];
            }
            dots
        }
    }
}

/// Left to itself, the compiler loads all inputs first and finishes one sum after another, which spills the weights.
#[target_feature(enable = "avx512f")]
#[inline]
fn keep_order([first, second]: &mut [__m512i; 2]) {
    // SAFETY: there is no instruction.
    unsafe {
        asm!("/* {} {} */", inout(zmm_reg) * first, inout(zmm_reg) * second, options(nomem, nostack, preserves_flags))
    }
}
