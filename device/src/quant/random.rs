//! Random weights in any format, for checking kernels.

use half::f16;

use super::{Levels, Offset, QuantRow, ScaleType, e4m3, e4m3_code};

impl QuantRow {
    /// Draws every number from its whole range, which rounding would not reach. The weights have a mean near zero, and
    /// about this standard deviation. `random` gives uniform bits.
    pub fn fill_random(&mut self, deviation: f32, mut random: impl FnMut() -> u32) {
        let encoding = self.encoding();
        let mask = u8::MAX >> (8 - encoding.bits);
        let is_number = |code: u8| encoding.levels != Levels::E4m3 || code & 0x7f != 0x7f;
        self.codes.fill_with(|| Some(random() as u8 & mask).filter(|&code| is_number(code)).unwrap_or(0));
        self.zero_points.fill_with(|| random() as u8 & mask);

        let levels = || (0..=mask).map(|code| encoding.levels.of(code));
        let count = f32::from(mask) + 1.0;
        let mean = levels().sum::<f32>() / count;
        let variance = levels().map(|level| (level - mean).powi(2)).sum::<f32>() / count;
        let mut scale = deviation / (variance * if encoding.offset == Offset::ZeroPoint { 2.0 } else { 1.0 }).sqrt();
        if let Some(range) = encoding.sub_scales {
            let count = u32::from(range.highest.abs_diff(range.lowest)) + 1;
            self.sub_scales.fill_with(|| range.lowest.wrapping_add_unsigned((random() % count) as u8));
            for (minimum, &scale) in self.sub_minimums.iter_mut().zip(&self.sub_scales) {
                *minimum = scale.cast_unsigned() ^ (random() % 8) as u8;
            }
            scale *= 3f32.sqrt() / f32::from(range.highest);
        }

        // From a half to one and a half.
        let near_one = |bits: u32| 0.5 + f32::from(bits as u16) / 65536.0;
        if encoding.has_factor {
            (self.factor, scale) = (scale * near_one(random()), 1.0);
        }
        for (block, out) in self.scales.iter_mut().enumerate() {
            let scale = scale * near_one(random()) * if random().is_multiple_of(2) { 1.0 } else { -1.0 };
            *out = match encoding.scale {
                ScaleType::F16 => f16::from_f32(scale).into(),
                ScaleType::F32 => scale,
                ScaleType::E4m3 => e4m3(e4m3_code(scale)),
            };
            if let Some(minimum) = self.minimums.get_mut(block) {
                *minimum = f16::from_f32(scale * (mean + near_one(random()) - 1.0));
            }
        }
    }
}
