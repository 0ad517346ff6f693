//! Rounds weights to a format whose levels are evenly spaced.
//!
//! A *part* is the weights that share a scale. Several grids are laid over it, each is fitted to the levels that it
//! gives by least squares, and the best is kept. The parts of 256 weights are searched together, one in each SIMD lane.

use std::array::from_fn;

use half::f16;

use super::{BLOCK, Format, Levels, Offset, QuantBlock, QuantRow};

const TILE: usize = 256;
const SUB_MINIMUM_MAX: f32 = 63.0;
/// By how many levels a first grid puts the least and the greatest weight beyond its own ends.
const OVERHANGS: [(f32, f32); 9] =
    [(0.0, 0.0), (0.4, 0.4), (0.4, 0.0), (0.0, 0.4), (-0.3, 0.3), (0.3, -0.3), (-0.3, -0.3), (0.0, -0.5), (-0.5, 0.0)];
/// The same for a grid through zero, whose lowest level goes to the weight of greatest size.
const CENTRED_OVERHANGS: [f32; 10] = [0.0, 0.3, 0.6, -0.3, -0.6, -0.9, -1.2, -1.6, -2.0, -3.0];
/// How often the best grid is fitted again to its own levels.
const REFITS: usize = 2;

impl QuantRow {
    /// Weights that are no numbers give scales that are none.
    pub fn round(&mut self, weights: &[f32]) {
        match self.format {
            Format::Q8_0 | Format::Q4_0 => {
                let bits = self.encoding().bits;
                for (index, weights) in weights.chunks(BLOCK).enumerate() {
                    self.set_block(index, &QuantBlock::of(weights, bits));
                }
            }
            Format::Q4_1 | Format::Q5_0 | Format::Q5_1 | Format::Q4K | Format::Q5K => self.search::<32, 8>(weights),
            Format::Q6K => self.search::<16, 16>(weights),
            format => unreachable!("nothing is rounded to {format:?}"),
        }
    }

    fn search<const PART: usize, const LANES: usize>(&mut self, weights: &[f32]) {
        let encoding = self.encoding();
        let Levels::Linear { zero } = encoding.levels else { unreachable!("the levels are evenly spaced") };
        let (lowest, highest) = (-f32::from(zero), f32::from((1 << encoding.bits) - 1 - zero));
        for (index, weights) in weights.chunks(TILE).enumerate() {
            let tile = Tile::<PART, LANES>::new(weights, lowest, highest, encoding.offset == Offset::Minimum);
            let grids = match encoding.sub_scales {
                Some(range) => self.store_sub_scales(index, &tile, [range.lowest, range.highest].map(f32::from)),
                None => self.store_scales(index, tile.best_grids()),
            };
            let (inverses, codes) = (grids.scales.map(inverse), &mut self.codes[index * TILE..]);
            for (lane, codes) in codes.as_chunks_mut::<PART>().0.iter_mut().take(LANES).enumerate() {
                let level = |step: usize| tile.level(tile.weights[step][lane], grids.minimums[lane], inverses[lane]);
                *codes = from_fn(|step| (level(step) - lowest + ROUNDER).to_bits() as u8);
            }
        }
        if !weights.iter().fold(true, |are_finite, weight| are_finite & weight.is_finite()) {
            self.scales.fill(f32::NAN);
        }
    }

    /// Returns the grids as they are stored. So does the next.
    fn store_scales<const LANES: usize>(&mut self, index: usize, grids: Grids<LANES>) -> Grids<LANES> {
        let grids = Grids { scales: grids.scales.map(in_f16), minimums: grids.minimums.map(in_f16) };
        self.scales[index * LANES..].iter_mut().zip(grids.scales).for_each(|(out, scale)| *out = scale);
        let minimums = self.minimums.iter_mut().skip(index * LANES);
        minimums.zip(grids.minimums).for_each(|(out, minimum)| *out = f16::from_f32(minimum));
        grids
    }

    /// Each part takes the best of the integers on either side of its scale and its minimum.
    fn store_sub_scales<const PART: usize, const LANES: usize>(
        &mut self,
        index: usize,
        tile: &Tile<PART, LANES>,
        [lowest, highest]: [f32; 2],
    ) -> Grids<LANES> {
        let ideal = tile.best_grids();
        let scale = in_f16(greatest(ideal.scales) / if lowest < 0.0 { lowest } else { highest });
        let minimum = in_f16(greatest(ideal.minimums) / SUB_MINIMUM_MAX);
        let multiply = |integers: &Grids<LANES>| Grids {
            scales: integers.scales.map(|integer| integer * scale),
            minimums: integers.minimums.map(|integer| integer * minimum),
        };
        let mut best = Best::new(Grids { scales: [0.0; LANES], minimums: [0.0; LANES] });
        let sides = [(-0.5, -0.5), (0.5, 0.5), (-0.5, 0.5), (0.5, -0.5)];
        for &(scale_side, minimum_side) in &sides[..if tile.has_minimums { 4 } else { 2 }] {
            let integers = Grids {
                scales: ideal.scales.map(|ideal| nearest(ideal * inverse(scale) + scale_side, lowest, highest)),
                minimums: (ideal.minimums)
                    .map(|ideal| nearest(ideal * inverse(minimum) + minimum_side, 0.0, SUB_MINIMUM_MAX)),
            };
            best.offer(&integers, tile.errors(&multiply(&integers)));
        }
        self.scales[index] = scale;
        self.sub_scales.as_chunks_mut().0[index] = best.grids.scales.map(|integer| integer as i8);
        if tile.has_minimums {
            self.minimums[index] = f16::from_f32(minimum);
            self.sub_minimums.as_chunks_mut().0[index] = best.grids.minimums.map(|integer| integer as u8);
        }
        multiply(&best.grids)
    }
}

struct Tile<const PART: usize, const LANES: usize> {
    weights: [[f32; LANES]; PART],
    /// How much each weight's squared error counts. Large weights matter most.
    importances: [[f32; LANES]; PART],
    /// Each part's sum of importances, and its sum of weights times those.
    sums: [[f32; LANES]; 2],
    lowest: f32,
    highest: f32,
    has_minimums: bool,
}

/// In each part a weight is `scale * level - minimum`.
#[derive(Clone, Copy)]
struct Grids<const LANES: usize> {
    scales: [f32; LANES],
    minimums: [f32; LANES],
}

struct Best<const LANES: usize> {
    grids: Grids<LANES>,
    errors: [f32; LANES],
}

impl<const PART: usize, const LANES: usize> Tile<PART, LANES> {
    fn new(row: &[f32], lowest: f32, highest: f32, has_minimums: bool) -> Self {
        let mut padded = [0.0; TILE];
        padded[..row.len()].copy_from_slice(row);
        let weights: [[f32; LANES]; PART] = from_fn(|step| from_fn(|lane| padded[lane * PART + step]));
        let squares = Self::fold(&weights, |sum, weight| sum + weight * weight);
        let usual = squares.map(|squares| (squares / PART as f32).sqrt());
        let importances = weights.map(|weights| from_fn(|lane| usual[lane] + weights[lane].abs()));
        let products = from_fn(|step| from_fn(|lane| importances[step][lane] * weights[step][lane]));
        let sums = [&importances, &products].map(|terms| Self::fold(terms, |sum, term| sum + term));
        Self { weights, importances, sums, lowest, highest, has_minimums }
    }

    /// Over each part, from zero.
    fn fold(values: &[[f32; LANES]; PART], join: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
        values.iter().fold([0.0; LANES], |joined, values| from_fn(|lane| join(joined[lane], values[lane])))
    }

    #[inline(always)]
    fn level(&self, weight: f32, minimum: f32, inverse_scale: f32) -> f32 {
        nearest((weight + minimum) * inverse_scale, self.lowest, self.highest)
    }

    fn best_grids(&self) -> Grids<LANES> {
        let least = Self::fold(&self.weights, |least, weight| if weight < least { weight } else { least });
        let most = Self::fold(&self.weights, |most, weight| if weight > most { weight } else { most });
        let first_grids = |(below, above): (f32, f32)| {
            if self.has_minimums {
                let scales: [_; LANES] = from_fn(|lane| (most[lane] - least[lane]) / (self.highest + below + above));
                return Grids { scales, minimums: from_fn(|lane| -least[lane] - below * scales[lane]) };
            }
            let scales = from_fn(|lane| greatest([least[lane], most[lane]]) / (self.lowest - below));
            Grids { scales, minimums: [0.0; LANES] }
        };
        let centred = CENTRED_OVERHANGS.map(|below| (below, 0.0));
        let mut best = Best::new(first_grids((0.0, 0.0)));
        for &overhangs in if self.has_minimums { &OVERHANGS[..] } else { &centred } {
            self.fit(&first_grids(overhangs), &mut best);
        }
        for _ in 0..REFITS {
            self.fit(&{ best.grids }, &mut best);
        }
        best.grids
    }

    /// Offers the grids that best fit the levels which these give.
    fn fit(&self, grids: &Grids<LANES>, best: &mut Best<LANES>) {
        let (inverses, [mut levels, mut squares, mut products]) = (grids.scales.map(inverse), [[0.0; LANES]; 3]);
        for (weights, importances) in self.weights.iter().zip(&self.importances) {
            for lane in 0..LANES {
                let level = self.level(weights[lane], grids.minimums[lane], inverses[lane]);
                let weighted = importances[lane] * level;
                levels[lane] += weighted;
                squares[lane] += weighted * level;
                products[lane] += weighted * weights[lane];
            }
        }
        let (mut fitted, mut errors, [importances, weights]) = (*grids, [0.0; LANES], &self.sums);
        for lane in 0..LANES {
            let spread = importances[lane] * squares[lane] - levels[lane] * levels[lane];
            let minimum = (levels[lane] * products[lane] - squares[lane] * weights[lane]) / spread;
            // Equal levels leave only rounding in the spread, and no sub-minimum is negative.
            let is_usable = self.has_minimums && spread > 1e-4 * importances[lane] * squares[lane] && minimum > 0.0;
            let minimum = if is_usable { minimum } else { 0.0 };
            let scale = (products[lane] + minimum * levels[lane]) / squares[lane];
            (fitted.scales[lane], fitted.minimums[lane]) = (scale, minimum);
            // Less the weights' own squares, which are the same for every grid.
            errors[lane] = minimum * weights[lane] - scale * products[lane];
        }
        best.offer(&fitted, errors);
    }

    fn errors(&self, grids: &Grids<LANES>) -> [f32; LANES] {
        let (inverses, mut errors) = (grids.scales.map(inverse), [0.0; LANES]);
        for (weights, importances) in self.weights.iter().zip(&self.importances) {
            for lane in 0..LANES {
                let level = self.level(weights[lane], grids.minimums[lane], inverses[lane]);
                let error = grids.scales[lane] * level - grids.minimums[lane] - weights[lane];
                errors[lane] += importances[lane] * error * error;
            }
        }
        errors
    }
}

impl<const LANES: usize> Best<LANES> {
    /// A part keeps its grid from these if it is offered no error that is a number, as when its weights are zero.
    fn new(grids: Grids<LANES>) -> Self {
        Self { grids, errors: [f32::INFINITY; LANES] }
    }

    #[inline(always)]
    fn offer(&mut self, grids: &Grids<LANES>, errors: [f32; LANES]) {
        let keep_better = |old: [f32; LANES], new: [f32; LANES]| {
            from_fn(|lane| if errors[lane] < self.errors[lane] { new[lane] } else { old[lane] })
        };
        let scales = keep_better(self.grids.scales, grids.scales);
        let minimums = keep_better(self.grids.minimums, grids.minimums);
        *self = Self { grids: Grids { scales, minimums }, errors: keep_better(self.errors, errors) };
    }
}

/// Adding it rounds a small number, and leaves it in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// Each step is one instruction on every processor, which `clamp` and `round` are not.
#[inline(always)]
fn nearest(value: f32, lowest: f32, highest: f32) -> f32 {
    let value = if value > lowest { value } else { lowest };
    (if value < highest { value } else { highest }) + ROUNDER - ROUNDER
}

#[inline(always)]
fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

fn in_f16(value: f32) -> f32 {
    f16::from_f32(value).into()
}

/// In size, with its sign.
#[inline(always)]
fn greatest<const N: usize>(values: [f32; N]) -> f32 {
    values.into_iter().fold(0.0, |greatest, value| if value.abs() > greatest.abs() { value } else { greatest })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEARCHED: [Format; 6] = [Format::Q4_1, Format::Q5_0, Format::Q5_1, Format::Q4K, Format::Q5K, Format::Q6K];

    #[test]
    fn weights_of_any_size_sign_and_number_come_back_within_a_level() {
        let mut rng = fastrand::Rng::with_seed(1);
        for format in SEARCHED {
            for len in [6, 300, 512] {
                let mut row = QuantRow::new(format, len);
                let levels = f32::from(1u8 << row.encoding().bits);
                for (mean, width) in [(0.0, 300.0), (0.0, 0.0), (0.0, 0.02), (1.0, 0.0), (-1.0, 0.0), (-1.0, 0.1)] {
                    let weights: Vec<_> = (0..len).map(|_| mean + (2.0 * rng.f32() - 1.0) * width).collect();
                    row.round(&weights);
                    let step = 2.0 * (f32::abs(mean) + width) / (levels - 1.0);
                    let is_near = weights.iter().zip(row.weights()).all(|(weight, read)| (weight - read).abs() <= step);
                    assert!(is_near, "{len} in {format:?}, within {width} of {mean}");
                    assert!(row.codes.iter().all(|&code| f32::from(code) < levels));
                }
            }
        }
    }

    #[test]
    fn what_is_no_number_stays_none() {
        for (format, bad) in SEARCHED.into_iter().flat_map(|format| [(format, f32::NAN), (format, f32::INFINITY)]) {
            let mut row = QuantRow::new(format, 3);
            row.round(&[1.0, bad, 1.0]);
            assert!(row.weights()[1].is_nan(), "{format:?}");
        }
    }
}
