//! Quantized formats that have no kernel of their own: their description for `encoded.cuh`, and their packing.
//!
//! A stage of the matmul may hold a single slab, so a scale that serves several slabs is repeated in each. That makes
//! a matrix up to 9% larger than in its file.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::layout::{GROUP, SLAB, padded};
use crate::quant::e4m3_code;
use crate::{ALIGNMENT_BYTES, Encoding, Format, Levels, Offset, QuantRow, ScaleType};

/// Input features in one instruction of the tensor cores.
const QUARTER: usize = 16;
const QUARTERS: usize = SLAB / QUARTER;
const FACTORS_BYTES: usize = GROUP * size_of::<f32>();
/// Of a group in one slab. A stage has this much room for it.
pub const SLAB_BYTES_MAX: usize = GROUP * (SLAB + 8);

#[derive(Clone, Copy)]
enum Coding {
    Linear4,
    Linear5,
    Linear6,
    Linear8,
    Table,
    E4m3,
}

impl Coding {
    /// Each of the kernel's loops does only the arithmetic that some format needs with its codes.
    fn of(encoding: &Encoding) -> Option<Self> {
        let Encoding { bits, levels, scale, sub_scales, offset, .. } = *encoding;
        let has_six_bits = |lowest, highest| offset == Offset::Minimum && lowest >= 0 && highest < 64;
        let is_coarse = encoding.finest_block() > QUARTER;
        let may_offset = is_coarse && sub_scales.is_none_or(|sub| has_six_bits(sub.lowest, sub.highest));
        match (levels, bits, scale, offset) {
            (Levels::Linear { .. }, 4, ScaleType::F16, _) if may_offset => Some(Self::Linear4),
            (Levels::Linear { .. }, 5, ScaleType::F16, _) if may_offset => Some(Self::Linear5),
            (Levels::Linear { .. }, 6, ScaleType::F16, Offset::None) => Some(Self::Linear6),
            (Levels::Linear { zero: 0 }, 8, ScaleType::F16, Offset::ZeroPoint) if may_offset => Some(Self::Linear8),
            (Levels::Table(_), 4, ScaleType::F16 | ScaleType::E4m3, Offset::None) => Some(Self::Table),
            (Levels::E4m3, 8, ScaleType::F32, Offset::None) if may_offset => Some(Self::E4m3),
            _ => None,
        }
    }
}

pub fn is_supported(format: Format) -> bool {
    format.encoding().is_some_and(|encoding| Coding::of(&encoding).is_some())
}

/// One kind of number in a group's slab.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Field {
    first_bit: u32,
    bits: u32,
    shift: u32,
}

impl Field {
    /// Each number serves `block` input features.
    fn new(first_bit: u32, bits: u32, block: usize) -> Self {
        Self { first_bit, bits, shift: (block.min(SLAB) / QUARTER).ilog2() }
    }

    fn bit_of(self, quarter: usize) -> u32 {
        self.first_bit + (quarter as u32 >> self.shift) * self.bits
    }

    /// Asks `number` for each of a row's in this slab, by its first input feature there.
    fn put(self, slab: &mut [u8], row: usize, number: impl Fn(usize) -> u32) {
        for quarter in (0..QUARTERS).step_by(1 << self.shift) {
            let bit = self.bit_of(row * QUARTERS + quarter) as usize;
            let bytes = (number(quarter * QUARTER) << (bit % 8)).to_le_bytes();
            let place = &mut slab[bit / 8..(bit + self.bits as usize).div_ceil(8)];
            place.iter_mut().zip(bytes).for_each(|(place, byte)| *place |= byte);
        }
    }
}

/// `Encoding` in `encoded.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct EncodingArgs {
    table: [i8; 16],
    coding: u32,
    offset: u32,
    has_factor: u32,
    minus_zero: [u16; 2],
    slab_bytes: u32,
    pub group_bytes: u32,
    scales: Field,
    integers: Field,
}

impl EncodingArgs {
    /// `None` unless [`is_supported`].
    pub fn new(format: Format, in_features: usize) -> Option<Self> {
        let encoding @ Encoding { bits, levels, block, scale, sub_scales, offset, has_factor } = format.encoding()?;
        let scale_bits = match (scale, offset) {
            (ScaleType::F32, _) | (_, Offset::Minimum) => 32,
            (ScaleType::F16, _) => 16,
            (ScaleType::E4m3, _) => 8,
        };
        let integer_bits = match (sub_scales, offset) {
            (Some(_), Offset::Minimum) => 12,
            (Some(_), _) | (_, Offset::ZeroPoint) => 8,
            _ => 0,
        };
        let scales = Field::new((GROUP * SLAB * bits) as u32, scale_bits, block);
        let integers = Field::new(scales.bit_of(GROUP * QUARTERS), integer_bits, encoding.finest_block());
        let slab_bytes = integers.bit_of(GROUP * QUARTERS) / 8;
        let slabs_bytes = padded(in_features) / SLAB * slab_bytes as usize;
        let zero = if let Levels::Linear { zero } = levels { zero } else { 0 };
        assert!(slab_bytes as usize <= SLAB_BYTES_MAX);
        Some(Self {
            table: if let Levels::Table(table) = levels { *table } else { [0; 16] },
            coding: Coding::of(&encoding)? as u32,
            offset: match offset {
                Offset::None => 0,
                Offset::Minimum => 1,
                Offset::ZeroPoint => 2,
            },
            has_factor: has_factor.into(),
            minus_zero: [bf16::from_f32(-128.0 - f32::from(zero)).to_bits(); 2],
            slab_bytes,
            // Aligned, so that one expert's groups follow another's without a gap.
            group_bytes: (slabs_bytes + usize::from(has_factor) * FACTORS_BYTES).next_multiple_of(ALIGNMENT_BYTES)
                as u32,
            scales,
            // The kernel loads one in any case, so it must lie within the slab.
            integers: if integer_bits == 0 { Field::default() } else { integers },
        })
    }

    /// Into a group that was zeroed. The row may end within its last slab, or go on beyond it.
    pub fn put_row(&self, group: &mut [u8], row: usize, weights: &QuantRow) {
        let (encoding, slabs) = (weights.encoding(), padded(weights.in_features) / SLAB);
        let codes = weights.codes.chunks(SLAB).take(slabs);
        for (index, (slab, codes)) in group.chunks_exact_mut(self.slab_bytes as usize).zip(codes).enumerate() {
            put_codes(slab, &encoding, row, codes);
            let block = |feature: usize| (index * SLAB + feature) / encoding.block;
            self.scales.put(slab, row, |feature| {
                let (scale, minimum) = (at(&weights.scales, block(feature)), at(&weights.minimums, block(feature)));
                match encoding.scale {
                    ScaleType::F32 => scale.to_bits(),
                    ScaleType::F16 => u32::from(f16::from_f32(scale).to_bits()) | u32::from(minimum.to_bits()) << 16,
                    ScaleType::E4m3 => e4m3_code(scale).into(),
                }
            });
            self.integers.put(slab, row, |feature| {
                let part = (index * SLAB + feature) / encoding.finest_block();
                u32::from(at(&weights.sub_scales, part).cast_unsigned() | at(&weights.zero_points, part))
                    | u32::from(at(&weights.sub_minimums, part)) << 6
            });
        }
        if encoding.has_factor {
            let factors = &mut group[self.group_bytes as usize - FACTORS_BYTES..];
            factors.as_chunks_mut().0[row] = weights.factor.to_le_bytes();
        }
    }
}

/// Zero where the format or the row has none.
fn at<T: Copy + Default>(numbers: &[T], index: usize) -> T {
    numbers.get(index).copied().unwrap_or_default()
}

/// A lane has two neighbours of every eight. They lie at the same place in the two halves of a word, or of 16 bits if
/// the kernel spreads those to a word first.
fn put_codes(slab: &mut [u8], encoding: &Encoding, row: usize, codes: &[u8]) {
    let Encoding { bits, levels, .. } = *encoding;
    let (low_bits, high_bits) = if bits == 8 { (8, 0) } else { (4, bits - 4) };
    // Eight bits are widened from two's complement.
    let flip = if bits == 8 && levels != Levels::E4m3 { 0x80 } else { 0 };
    let word_bits = if matches!(levels, Levels::Table(_)) { 16 } else { 32 };
    let pairs = word_bits / 2 / low_bits;
    let places: [usize; 8] = std::array::from_fn(|pair| pair / pairs * word_bits + pair % pairs * low_bits);
    let (lows, highs) = slab.split_at_mut(GROUP * SLAB * low_bits / 8);
    for t in 0..4 {
        let (mut low, mut high) = (0u128, 0u32);
        for (pair, eight) in codes.chunks_exact(8).enumerate() {
            for side in 0..2 {
                let code = u32::from(eight[2 * t + side] ^ flip) & ((1 << bits) - 1);
                low |= u128::from(code & ((1 << low_bits) - 1)) << (places[pair] + side * word_bits / 2);
                high |= code >> low_bits << ((8 * side + pair) * high_bits);
            }
        }
        let (place, low_bytes, high_bytes) = (4 * row + t, 2 * low_bits, 2 * high_bits);
        lows[place * low_bytes..][..low_bytes].copy_from_slice(&low.to_le_bytes()[..low_bytes]);
        highs[place * high_bytes..][..high_bytes].copy_from_slice(&high.to_le_bytes()[..high_bytes]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Activation, Matrix, Target};

    #[test]
    fn every_format_has_a_kernel_and_takes_at_most_a_tenth_more_than_in_its_file() {
        for format in Format::QUANTIZED {
            let file_bits = match format {
                Format::Q8_0 => 8.5,
                Format::Q4_0 | Format::Q4K | Format::Iq4Nl | Format::Nvfp4 => 4.5,
                Format::Q4_1 => 5.0,
                Format::Q5_0 | Format::Q5K => 5.5,
                Format::Q5_1 => 6.0,
                Format::Q6K => 6.5625,
                Format::Iq4Xs | Format::Mxfp4 => 4.25,
                Format::Fp8 => 8.0,
                // Without zero points, which a file may leave out.
                Format::Int4 { block } => 4.0 + 16.0 / block as f64,
                Format::Int8 { block } => 8.0 + 16.0 / block as f64,
                Format::Bf16 | Format::F16 => unreachable!(),
            };
            let (out_features, in_features, activation) = (1024, 2048, Activation::None);
            let matrix = Matrix { offset: 0, out_features, in_features, format, bias: None, activation, factor: 1.0 };
            assert!(Target::Cuda.supports(format), "{format:?}");
            let bits = 8.0 * Target::Cuda.packed_bytes(&matrix) as f64 / (out_features * in_features) as f64;
            assert!(bits <= 1.1 * file_bits, "{format:?} takes {bits} bits");
        }
    }
}
