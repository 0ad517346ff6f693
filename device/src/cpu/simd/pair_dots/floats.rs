//! Paths without a 16-bit dot product multiply in `f32`. NEON's widening products do no more in an instruction than
//! that, and most ARM servers run them on half as many units.

use std::array::from_fn;

use super::{PairDots, Pairs};
use crate::cpu::simd::{LANES, Lanes, Portable, Simd};

macro_rules! in_floats {
    ($path:ty) => {
        impl<const VARIANT: bool> PairDots for $path {
            type InputPair = [f32; 2];
            type LoadedPairs = [<Self as Simd>::Vector; 2];
            type PairSums = <Self as Simd>::Vector;

            #[inline(always)]
            fn pair_up(self, first: &Lanes, second: &Lanes) -> [[f32; 2]; LANES] {
                from_fn(|lane| [first[lane], second[lane]])
            }

            #[inline(always)]
            fn load_pairs_i16(self, pairs: &Pairs<i16>) -> Self::LoadedPairs {
                widen(self, pairs)
            }

            #[inline(always)]
            fn load_pairs_i8(self, pairs: &Pairs<i8>) -> Self::LoadedPairs {
                widen(self, pairs)
            }

            #[inline(always)]
            fn no_pair_sums(self) -> Self::PairSums {
                self.splat(0.0)
            }

            #[inline(always)]
            fn dot_pairs(self, pairs: Self::LoadedPairs, input: [f32; 2], sums: Self::PairSums) -> Self::PairSums {
                self.mul_add(pairs[1], self.splat(input[1]), self.mul_add(pairs[0], self.splat(input[0]), sums))
            }

            #[inline(always)]
            fn store_pair_sums(self, sums: Self::PairSums) -> Lanes {
                self.store(sums)
            }
        }
    };
}

in_floats!(Portable<VARIANT>);
#[cfg(target_arch = "aarch64")]
in_floats!(crate::cpu::simd::Neon<VARIANT>);

#[inline(always)]
fn widen<S: Simd, L: Copy + Into<f32>>(simd: S, pairs: &Pairs<L>) -> [S::Vector; 2] {
    let (mut first, mut second) = ([0.0; LANES], [0.0; LANES]);
    for (lane, pair) in pairs.iter().enumerate() {
        (first[lane], second[lane]) = (pair[0].into(), pair[1].into());
    }
    [simd.load(&first), simd.load(&second)]
}
