//! One output's quantized weights, before any device lays them out.

use half::f16;

use super::block::e2m1_code;
use super::{BLOCK, E2M1_LEVELS, Encoding, Format, Levels, Offset, QuantBlock};

/// The numbers that [`Encoding`] makes weights of. Those that the format lacks are empty, and the others are padded to
/// whole blocks, and to a multiple of [`BLOCK`] features. Whoever fills a row keeps these lengths.
///
/// Codes past `in_features` may be any, since their inputs are zero.
#[derive(Clone, Debug)]
pub struct QuantRow {
    pub format: Format,
    pub in_features: usize,
    /// One for each input feature, in its lowest bits.
    pub codes: Vec<u8>,
    /// One for each block, like the next two. The format's [`super::ScaleType`] must hold them.
    pub scales: Vec<f32>,
    /// They are subtracted. GGUF's Q4_1 and Q5_1 store their opposites.
    pub minimums: Vec<f16>,
    pub zero_points: Vec<u8>,
    pub sub_scales: Vec<i8>,
    pub sub_minimums: Vec<u8>,
    /// One, if the format has none.
    pub factor: f32,
}

impl QuantRow {
    /// Its weights are zero.
    pub fn new(format: Format, in_features: usize) -> Self {
        let Encoding { block, sub_scales, offset, .. } = format.encoding().expect("the format is quantized");
        let features = in_features.next_multiple_of(block.max(BLOCK));
        let (blocks, sub_blocks) = (features / block, sub_scales.map_or(0, |sub_scales| features / sub_scales.block));
        let only_with = |wanted, count| if offset == wanted { count } else { 0 };
        Self {
            format,
            in_features,
            codes: vec![0; features],
            scales: vec![0.0; blocks],
            minimums: vec![f16::ZERO; only_with(Offset::Minimum, blocks)],
            zero_points: vec![0; only_with(Offset::ZeroPoint, blocks)],
            sub_scales: vec![0; sub_blocks],
            sub_minimums: vec![0; only_with(Offset::Minimum, sub_blocks)],
            factor: 1.0,
        }
    }

    pub fn encoding(&self) -> Encoding {
        self.format.encoding().expect("the format is quantized")
    }

    /// Gives the first `out.len()` weights.
    pub fn dequantize(&self, out: &mut [f32]) {
        let encoding = self.encoding();
        let finest = encoding.finest_block();
        for (part, (out, codes)) in out.chunks_mut(finest).zip(self.codes.chunks(finest)).enumerate() {
            let block = part * finest / encoding.block;
            let scale = self.scales[block] * self.sub_scales.get(part).map_or(1.0, |&scale| scale.into());
            let zero_point = self.zero_points.get(block).map_or(0.0, |&zero_point| f32::from(zero_point));
            let minimum = self.minimums.get(block).map_or(0.0, |minimum| minimum.to_f32())
                * self.sub_minimums.get(part).map_or(1.0, |&minimum| minimum.into());
            for (out, &code) in out.iter_mut().zip(codes) {
                *out = self.factor * (scale * (encoding.levels.of(code) - zero_point) - minimum);
            }
        }
    }

    pub fn weights(&self) -> Vec<f32> {
        let mut weights = vec![0.0; self.in_features];
        self.dequantize(&mut weights);
        weights
    }

    /// For a format with F16 scales and a factor, once `scales` hold numbers of any size. It moves what they have in
    /// common to the factor. F16 then holds exactly all F16 scales, BF16 scales down to 2⁻³² of the row's greatest, and
    /// a row's only scale. Others are rounded.
    pub fn normalize_scales(&mut self) {
        assert!(self.encoding().has_factor);
        let greatest = self.scales.iter().fold(0.0, |greatest, scale| scale.abs().max(greatest));
        let is_one_scale = self.scales.iter().all(|&scale| scale == greatest);
        let power = f32::from_bits(greatest.to_bits() & f32::INFINITY.to_bits()) / 32768.0;
        let factor = if is_one_scale { greatest } else { power };
        self.factor = if factor.is_normal() { factor } else { 1.0 };
        for scale in &mut self.scales {
            // The greatest could be rounded up to infinity.
            let divided = *scale / self.factor;
            let divided = if divided.is_finite() { divided.clamp(f16::MIN.into(), f16::MAX.into()) } else { divided };
            *scale = f16::from_f32(divided).into();
        }
    }

    /// For Q8_0, Q4_0 and MXFP4. The format must have the block's levels.
    pub fn set_block(&mut self, index: usize, block: &QuantBlock) {
        self.scales[index] = block.scale.into();
        self.codes.as_chunks_mut::<BLOCK>().0[index] = match self.encoding().levels {
            Levels::Linear { zero } => block.levels.map(|level| zero.wrapping_add_signed(level)),
            Levels::Table(&E2M1_LEVELS) => block.levels.map(e2m1_code),
            _ => unreachable!("{:?} has other blocks", self.format),
        };
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn scales_of_checkpoints_stay_exact() {
        let narrow = [65504.0, -0.013, 6e-8, 0.0].map(|scale| f16::from_f32(scale).to_f32());
        let wide = [3e-9, -1e-12, 7e-18, 0.0].map(|scale| bf16::from_f32(scale).to_f32());
        for scales in [narrow, wide, [0.123_456_79; 4], [0.0; 4]] {
            let mut row = QuantRow::new(Format::Int4 { block: 32 }, 128);
            row.scales.copy_from_slice(&scales);
            row.normalize_scales();
            assert!(row.scales.iter().map(|&scale| f16::from_f32(scale).to_f32() * row.factor).eq(scales));
        }
    }
}
