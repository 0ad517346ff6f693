//! Masks for the tokens that a request allows, and for the least length of its reply.

use standfast_journal::Request;

#[derive(Default)]
pub struct TokenLimits {
    /// One bit for each token. Empty if the request has neither limit.
    allowed: Vec<u32>,
    allows_all: bool,
    /// The reply's first `min_tokens` are none of these.
    ending: Vec<u32>,
    min_tokens: usize,
}

impl TokenLimits {
    pub fn new(request: &Request, vocabulary: usize, end_tokens: &[u32]) -> Self {
        let allows_all = request.allowed_mask.is_empty();
        if allows_all && request.min_tokens == 0 {
            return Self::default();
        }
        let word = |index: usize| {
            let asked = if allows_all { u32::MAX } else { request.allowed_mask.get(index).copied().unwrap_or(0) };
            asked & u32::MAX >> (32 * (index + 1)).saturating_sub(vocabulary)
        };
        let (allowed, ending) = ((0..vocabulary.div_ceil(32)).map(word).collect(), [end_tokens, &request.stop_tokens]);
        Self { allowed, allows_all, ending: ending.concat(), min_tokens: request.min_tokens }
    }

    /// Narrows a grammar's `masks`, of which there may be none, for so many `draws` after `replied` tokens.
    pub fn narrow(&self, masks: Vec<Vec<u32>>, replied: usize, draws: usize) -> Vec<Vec<u32>> {
        if self.allowed.is_empty() || self.allows_all && replied >= self.min_tokens {
            return masks;
        }
        let mut masks = masks.into_iter();
        let narrowed = |position| {
            let both = |mask: Vec<u32>| mask.iter().zip(&self.allowed).map(|(left, right)| left & right).collect();
            let mask = masks.next().map_or_else(|| self.allowed.clone(), both);
            if position < self.min_tokens { self.without_end(mask) } else { mask }
        };
        (replied..replied + draws).map(narrowed).collect()
    }

    /// A reply that can only end, as at the end of its grammar, may do so.
    fn without_end(&self, mask: Vec<u32>) -> Vec<u32> {
        let mut rest = mask.clone();
        for &token in &self.ending {
            rest.get_mut(token as usize / 32).into_iter().for_each(|bits| *bits &= !(1 << (token % 32)));
        }
        if rest.iter().any(|&bits| bits != 0) { rest } else { mask }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_draw_is_masked_by_its_own_position_and_a_finished_grammar_may_end() {
        let request = Request { min_tokens: 3, stop_tokens: vec![33], ..Request::default() };
        let limits = TokenLimits::new(&request, 35, &[0]);
        assert_eq!(limits.narrow(Vec::new(), 2, 2), [[!1, 0b101], [!0, 0b111]]);
        assert!(limits.narrow(Vec::new(), 3, 2).is_empty());
        assert_eq!(limits.narrow(vec![vec![0b11], vec![0b01]], 0, 2), [[0b10], [0b01]]);

        let limits = TokenLimits::new(&Request { allowed_mask: vec![0b0111], ..request }, 35, &[0]);
        assert_eq!(limits.narrow(Vec::new(), 2, 2), [[0b110, 0], [0b111, 0]]);
        assert_eq!(limits.narrow(vec![vec![0b1100, 1]], 9, 1), [[0b100, 0]]);
    }
}
