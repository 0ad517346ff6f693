//! Attention's products: each lane holds a pair of integers, and multiplies it by a pair that all lanes share.

mod floats;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86;

use bytemuck::Pod;

use super::{LANES, Lanes};

pub type Pairs<Level> = [[Level; 2]; LANES];

/// The part of an instruction set that attention needs.
pub trait PairDots: Copy {
    /// The pair that all lanes share.
    type InputPair: Pod;
    type LoadedPairs: Copy;
    type PairSums: Copy;

    /// The numbers must fit in `i16`, and may be rounded to it.
    fn pair_up(self, first: &Lanes, second: &Lanes) -> [Self::InputPair; LANES];
    fn load_pairs_i16(self, pairs: &Pairs<i16>) -> Self::LoadedPairs;
    fn load_pairs_i8(self, pairs: &Pairs<i8>) -> Self::LoadedPairs;

    fn no_pair_sums(self) -> Self::PairSums;
    /// A sum that leaves the range of `i32` means nothing.
    fn dot_pairs(self, pairs: Self::LoadedPairs, input: Self::InputPair, sums: Self::PairSums) -> Self::PairSums;
    fn store_pair_sums(self, sums: Self::PairSums) -> Lanes;
}
