use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::{PairDots, Pairs};
use crate::cpu::simd::{Avx2, Avx512, LANES, Lanes};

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

impl<const BF16: bool> PairDots for Avx512<BF16> {
    type InputPair = i32;
    type LoadedPairs = __m512i;
    type PairSums = __m512i;

    methods! {
        pair_up(first: &Lanes, second: &Lanes) -> [i32; LANES] = {
            let second = _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(transmute::<Lanes, __m512>(*second)));
            let pairs = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_cvtps_epi32(transmute::<Lanes, __m512>(*first)), second);
            transmute::<__m512i, [i32; LANES]>(pairs)
        };
        load_pairs_i16(pairs: &Pairs<i16>) -> __m512i = transmute::<Pairs<i16>, __m512i>(*pairs);
        load_pairs_i8(pairs: &Pairs<i8>) -> __m512i = _mm512_cvtepi8_epi16(cast(*pairs));
        no_pair_sums() -> __m512i = _mm512_setzero_si512();
        // The saturating form, because the compiler splits the other into two instructions.
        dot_pairs(pairs: __m512i, input: i32, sums: __m512i) -> __m512i =
            _mm512_dpwssds_epi32(sums, pairs, _mm512_set1_epi32(input));
        store_pair_sums(sums: __m512i) -> Lanes = transmute::<__m512, Lanes>(_mm512_cvtepi32_ps(sums));
    }
}

impl PairDots for Avx2 {
    type InputPair = i32;
    type LoadedPairs = [__m256i; 2];
    type PairSums = [__m256i; 2];

    methods! {
        pair_up(first: &Lanes, second: &Lanes) -> [i32; LANES] = {
            let (first, second): ([__m256; 2], [__m256; 2]) = (cast(*first), cast(*second));
            let mut pairs = [_mm256_setzero_si256(); 2];
            for (half, pairs) in pairs.iter_mut().enumerate() {
                let second = _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(second[half]));
                *pairs = _mm256_blend_epi16::<0xaa>(_mm256_cvtps_epi32(first[half]), second);
            }
            cast(pairs)
        };
        load_pairs_i8(pairs: &Pairs<i8>) -> [__m256i; 2] = {
            let [low, high]: [__m128i; 2] = cast(*pairs);
            [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)]
        };
        no_pair_sums() -> [__m256i; 2] = [_mm256_setzero_si256(); 2];
        dot_pairs(pairs: [__m256i; 2], input: i32, sums: [__m256i; 2]) -> [__m256i; 2] = {
            let input = _mm256_set1_epi32(input);
            [
                _mm256_add_epi32(sums[0], _mm256_madd_epi16(pairs[0], input)),
                _mm256_add_epi32(sums[1], _mm256_madd_epi16(pairs[1], input)),
            ]
        };
        store_pair_sums(sums: [__m256i; 2]) -> Lanes = cast([_mm256_cvtepi32_ps(sums[0]), _mm256_cvtepi32_ps(sums[1])]);
    }

    #[inline(always)]
    fn load_pairs_i16(self, pairs: &Pairs<i16>) -> [__m256i; 2] {
        cast(*pairs)
    }
}
