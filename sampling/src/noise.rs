//! Gumbel-max sampling, with noise that depends only on the seed, the position and the token.
//!
//! A successor therefore draws the same token again. And two models whose distributions are close mostly draw the same
//! token, which lets a draft model guess sampled tokens too.

/// The randomness of one draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Noise {
    /// The state of a SplitMix64 generator that has one output for each token.
    pub key: u64,
}

const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

impl Noise {
    /// The seed is mixed first, so that neighbouring seeds do not give shifted copies of one stream.
    pub fn new(seed: u64, position: usize) -> Self {
        Self { key: mix(mix(seed).wrapping_add((position as u64).wrapping_mul(INCREMENT))) }
    }

    /// Picks a token with a probability in proportion to its weight. `None` if no weight is positive.
    ///
    /// The least `exponential / weight` wins, which is the largest `ln(weight)` plus Gumbel noise. In this form an
    /// unlikely token wins by a number near zero, where floating point is finest.
    #[inline(always)]
    pub fn draw(self, weights: impl IntoIterator<Item = (u32, f32)>) -> Option<u32> {
        let (mut winner, mut least) = (None, f64::INFINITY);
        for (token, weight) in weights {
            // The exponential exceeds the uniform number that it is made from, so few tokens need its logarithm.
            if self.uniform(token) < least * f64::from(weight) {
                let score = self.exponential(token) / f64::from(weight);
                if score < least {
                    (winner, least) = (Some(token), score);
                }
            }
        }
        winner
    }

    /// Exponentially distributed, with a mean of 1.
    pub fn exponential(self, token: u32) -> f64 {
        -(-self.uniform(token)).ln_1p()
    }

    /// Strictly between 0 and 1.
    #[inline(always)]
    fn uniform(self, token: u32) -> f64 {
        let word = mix(self.key.wrapping_add(u64::from(token).wrapping_mul(INCREMENT)));
        ((word >> 12) as f64 + 0.5) / (1u64 << 52) as f64
    }
}

#[inline(always)]
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(noise: Noise, weights: &[f32]) -> usize {
        noise.draw((0..).zip(weights.iter().copied())).unwrap() as usize
    }

    /// Within four standard deviations.
    fn assert_share(count: usize, draws: usize, share: f32) {
        let expected = draws as f32 * share;
        assert!((count as f32 - expected).abs() <= 4.0 * (expected * (1.0 - share)).sqrt(), "{count} for {expected}");
    }

    #[test]
    fn each_token_gets_its_share_across_seeds_and_across_positions() {
        const DRAWS: usize = 100_000;
        let shares = [0.001, 0.3, 0.0, 0.5, 0.049, 0.15];
        for noise in [|index| Noise::new(index as u64, 5), |index| Noise::new(0, index)] {
            let mut counts = [0; 6];
            (0..DRAWS).for_each(|index| counts[draw(noise(index), &shares)] += 1);
            counts.into_iter().zip(shares).for_each(|(count, share)| assert_share(count, DRAWS, share));
        }
    }

    #[test]
    fn a_long_tail_gets_its_share() {
        const DRAWS: usize = 3000;
        let weights = [&[0.9][..], &[0.1 / 2000.0; 2000]].concat();
        assert_share((0..DRAWS).filter(|&index| draw(Noise::new(1, index), &weights) > 0).count(), DRAWS, 0.1);
    }

    /// Noise of 24 or 32 bits would either never pick such a token, or pick it far too often.
    #[test]
    fn the_noise_resolves_a_chance_of_one_in_a_million_billion() {
        // `mix` leaves zero as it is, so this gives token 0 the least noise that there is.
        let luckiest = Noise { key: 0 };
        assert_eq!((draw(luckiest, &[1e-15, 1.0]), draw(luckiest, &[1e-17, 1.0])), (0, 1));
    }

    #[test]
    fn close_distributions_mostly_draw_the_same_token() {
        // They differ by 10% of their mass, and all of it lies before the tokens that they share.
        let [target, draft] = [[0.0, 10.0], [10.0, 0.0]].map(|own| [&own[..1], &[1.0; 90], &own[1..]].concat());
        let agreed = (0..2000).map(|index| Noise::new(2, index)).filter(|&n| draw(n, &target) == draw(n, &draft));
        assert_share(agreed.count(), 2000, 90.0 / 110.0);
    }
}
