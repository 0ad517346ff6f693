//! Blocks of Q8_0, Q4_0 and MXFP4, and rounding to the first two.

use half::f16;

use super::E2M1_LEVELS;

/// Input features that share a scale.
pub const BLOCK: usize = 32;

/// One output's weights in one block: each is `scale * level`. A row's last block is padded with zeros.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuantBlock {
    pub scale: f16,
    /// From -128 to 127 with eight bits, and from -8 to 7 with four. In MXFP4, twice an E2M1 value.
    pub levels: [i8; BLOCK],
}

impl QuantBlock {
    /// Rounds up to [`BLOCK`] weights. Weights that are no numbers give a scale that is none.
    pub fn of(weights: &[f32], bits: usize) -> Self {
        let scale = f16::from_f32(choose_scale(weights, bits));
        let (mut levels, factor) = ([0; BLOCK], if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() });
        levels.iter_mut().zip(weights).for_each(|(out, weight)| *out = level(weight * factor, bits) as i8);
        Self { scale, levels }
    }

    /// From an MXFP4 block's E8M0 scale and its E2M1 codes. A scale too great for F16 gives one that is no number.
    pub fn from_mxfp4(exponent: u8, codes: [u8; BLOCK]) -> Self {
        let scale = f16::from_f32(f32::from_bits(u32::from(exponent) << 23) / 2.0);
        Self { scale, levels: codes.map(|code| E2M1_LEVELS[usize::from(code & 0xf)]) }
    }

    pub fn weights(&self) -> [f32; BLOCK] {
        self.levels.map(|level| self.scale.to_f32() * f32::from(level))
    }
}

/// A level's place in [`E2M1_LEVELS`]. It takes no search, since a large model has billions of them.
#[inline]
pub fn e2m1_code(level: i8) -> u8 {
    const BY_SIZE: [u8; 13] = [0, 1, 2, 3, 4, 0, 5, 0, 6, 0, 0, 0, 7];
    let code = BY_SIZE[usize::from(level.unsigned_abs())] | u8::from(level < 0) << 3;
    assert!(E2M1_LEVELS[usize::from(code)] == level, "MXFP4 has no such level");
    code
}

/// What makes the lowest level zero.
const fn bias(bits: usize) -> i32 {
    1 << (bits - 1)
}

/// With four bits the weight of greatest size gets the lowest level, which has no opposite. The scale that follows
/// from that is then fitted to all of the block's levels.
fn choose_scale(weights: &[f32], bits: usize) -> f32 {
    let greatest = weights.iter().copied().max_by_key(|weight| weight.abs().to_bits()).unwrap_or(0.0);
    if bits == 8 || !greatest.is_normal() {
        return greatest.abs() / 127.0;
    }
    let factor = -bias(bits) as f32 / greatest;
    let (mut matmuls, mut squares) = (0.0, 0.0);
    for weight in weights {
        // Large weights matter most.
        let (level, importance) = (level(weight * factor, bits), (weight * factor).powi(2));
        (matmuls, squares) = (matmuls + importance * level * weight, squares + importance * level * level);
    }
    matmuls / squares
}

fn level(scaled: f32, bits: usize) -> f32 {
    scaled.round_ties_even().clamp(-bias(bits) as f32, (bias(bits) - 1) as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_come_back_within_a_level_whatever_their_size() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (bits, tolerance) in [(8, 0.005), (4, 0.16)] {
            for (size, count) in [0.0, 0.01, 1.0, 300.0].into_iter().flat_map(|size| [(size, BLOCK), (size, 6)]) {
                let weights: Vec<_> = (0..count).map(|_| (2.0 * rng.f32() - 1.0) * size).collect();
                let read = QuantBlock::of(&weights, bits).weights();
                assert!(weights.iter().zip(read).all(|(weight, read)| (weight - read).abs() <= tolerance * size));
                assert!(read[count..].iter().all(|&padding| padding == 0.0));
            }
        }
    }

    #[test]
    fn what_is_no_number_stays_none() {
        for (bad, bits) in [(f32::NAN, 8), (f32::INFINITY, 8), (f32::NAN, 4), (f32::NEG_INFINITY, 4)] {
            assert!(!QuantBlock::of(&[1.0, bad, 1.0], bits).scale.is_finite());
        }
    }
}
