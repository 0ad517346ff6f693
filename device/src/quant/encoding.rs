//! What a quantized format's numbers mean, whichever way a device lays them out.

use half::f16;

/// Twice the value of each four-bit float, which makes them integers. So scales or factors are halved.
pub const E2M1_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Those of GGUF's IQ4_NL and IQ4_XS.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// A weight is `factor * (scale * sub_scale * (level - zero_point) - minimum * sub_minimum)`, without the terms that
/// its format lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// Of one weight's code: 4, 5, 6 or 8.
    pub bits: usize,
    pub levels: Levels,
    /// Input features that share a scale, and a minimum or a zero point. A power of two from 16 to 256.
    pub block: usize,
    pub scale: ScaleType,
    pub sub_scales: Option<SubScales>,
    pub offset: Offset,
    /// Whether each output has an `f32` that multiplies all of its weights.
    pub has_factor: bool,
}

/// From a code to its level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Levels {
    /// `code - zero`
    Linear {
        zero: u8,
    },
    Table(&'static [i8; 16]),
    /// See [`e4m3`].
    E4m3,
}

/// What holds a scale exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    F16,
    F32,
    E4m3,
}

/// Integers that multiply a block's scale, each for a part of the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SubScales {
    /// Input features in such a part: 16 or 32.
    pub block: usize,
    pub lowest: i8,
    pub highest: i8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offset {
    None,
    /// An F16 for each block. Beside each sub-scale there is then a sub-minimum, from 0 to 63.
    Minimum,
    /// A byte for each block.
    ZeroPoint,
}

impl Encoding {
    /// The most input features whose weights differ only by their levels.
    pub const fn finest_block(self) -> usize {
        match self.sub_scales {
            Some(sub_scales) => sub_scales.block,
            None => self.block,
        }
    }
}

impl Levels {
    #[inline]
    pub fn of(self, code: u8) -> f32 {
        match self {
            Self::Linear { zero } => f32::from(code) - f32::from(zero),
            Self::Table(levels) => levels[usize::from(code)].into(),
            Self::E4m3 => e4m3(code),
        }
    }
}

/// The value of an eight-bit float. Its two codes for "no number", 0x7f and 0xff, count as 480 and -480.
#[inline]
pub fn e4m3(code: u8) -> f32 {
    f16::from_bits(e4m3_as_f16(code)).to_f32() * E4M3_OVER_F16
}

/// What the result of [`e4m3_as_f16`] must be multiplied by, since the two exponents have different biases.
pub const E4M3_OVER_F16: f32 = 256.0;

/// The F16 with the same sign, exponent and fraction.
#[inline(always)]
pub fn e4m3_as_f16(code: u8) -> u16 {
    (i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbfff
}

/// The code of a value that [`e4m3`] can give.
#[inline]
pub fn e4m3_code(value: f32) -> u8 {
    let bits = f16::from_f32(value / E4M3_OVER_F16).to_bits();
    (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_bit_floats_have_their_defined_values() {
        for code in 0..=u8::MAX {
            let (exponent, fraction) = (i32::from(code >> 3 & 0xf), f32::from(code & 0x7) / 8.0);
            let size = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
            assert_eq!(e4m3(code), if code < 0x80 { size } else { -size });
            assert_eq!(e4m3_code(e4m3(code)), code);
        }
    }
}
