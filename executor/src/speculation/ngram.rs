//! Prompt lookup: proposes that a sequence goes on as it did where its last tokens occurred before.
//!
//! It scores its proposals whether or not a step verified them, so learning that they do not pay costs nothing.

/// A shorter match says too little.
const MATCH_MIN: usize = 2;
/// The earlier occurrences that are compared. With [`MATCH_MAX`] it bounds the work for a token.
const CANDIDATES_MAX: usize = 16;
const MATCH_MAX: usize = 16;
/// Matches of at least these lengths are scored together, and start out with these chances.
const PRIORS: [(usize, f32); 5] = [(MATCH_MIN, 0.15), (3, 0.3), (4, 0.5), (8, 0.75), (MATCH_MAX, 0.9)];
/// How many samples a prior is worth, and about how many recent samples a score averages over.
const SAMPLE_COUNTS: [f32; 2] = [6.0, 32.0];
const BUCKET_BITS_MAX: u32 = 16;

pub struct NgramProposer {
    /// For a hash of two tokens, the last position that followed such a pair. Zero is none.
    buckets: Vec<u32>,
    /// For each position that it has seen, the one before it in its bucket.
    links: Vec<u32>,
    /// The position whose token may come next, and how many before it match the sequence's last ones.
    continuation: Option<(usize, usize)>,
    /// The share of accepted drafts, and their number, as in [`PRIORS`].
    scores: [(f32, f32); PRIORS.len()],
}

impl NgramProposer {
    pub fn new(tokens: &[u32], tokens_max: usize) -> Self {
        let buckets = vec![0; 1 << tokens_max.next_power_of_two().ilog2().min(BUCKET_BITS_MAX)];
        let scores = PRIORS.map(|(_, chance)| (chance, SAMPLE_COUNTS[0]));
        let mut proposer = Self { buckets, links: Vec::new(), continuation: None, scores };
        (0..tokens.len()).for_each(|position| proposer.link(tokens, position));
        proposer.continuation = proposer.search(tokens);
        proposer
    }

    /// Takes note of those of `tokens` that it has not seen.
    pub fn follow(&mut self, tokens: &[u32]) {
        (self.links.len()..tokens.len()).for_each(|last| self.follow_last(&tokens[..=last]));
    }

    fn follow_last(&mut self, tokens: &[u32]) {
        let last = tokens.len() - 1;
        self.link(tokens, last);
        let continued = self.continuation.and_then(|(position, matched)| {
            let (is_right, (chance, samples)) = (tokens[position] == tokens[last], &mut self.scores[class(matched)]);
            *samples = (*samples + 1.0).min(SAMPLE_COUNTS[1]);
            *chance += (f32::from(is_right) - *chance) / *samples;
            is_right.then_some((position + 1, matched + 1))
        });
        self.continuation = continued.or_else(|| self.search(tokens));
    }

    /// The token after `tokens` and the earlier draft tokens in `draft`, and its chance if those are right.
    pub fn propose(&self, tokens: &[u32], draft: &[u32]) -> Option<(u32, f32)> {
        let (position, matched) = self.continuation?;
        let position = position + draft.len();
        let token = tokens.get(position).unwrap_or_else(|| &draft[position - tokens.len()]);
        Some((*token, self.scores[class(matched + draft.len())].0))
    }

    fn link(&mut self, tokens: &[u32], position: usize) {
        let bucket = self.bucket(&tokens[..position]);
        self.links.push(bucket.map_or(0, |bucket| std::mem::replace(&mut self.buckets[bucket], position as u32)));
    }

    /// The longest match, and of those the latest.
    fn search(&self, tokens: &[u32]) -> Option<(usize, usize)> {
        let latest = self.buckets[self.bucket(tokens)?] as usize;
        let positions = std::iter::successors(Some(latest), |&position| Some(self.links[position] as usize));
        let matches = positions.take_while(|&position| position > 0).take(CANDIDATES_MAX).map(|position| {
            let pairs = tokens[..position].iter().rev().zip(tokens.iter().rev()).take(MATCH_MAX);
            (position, pairs.take_while(|(earlier, later)| earlier == later).count())
        });
        matches.filter(|&(_, matched)| matched >= MATCH_MIN).max_by_key(|&(position, matched)| (matched, position))
    }

    fn bucket(&self, tokens: &[u32]) -> Option<usize> {
        let &[first, second] = tokens.last_chunk()?;
        let hash = (u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Some((hash >> (u64::BITS - BUCKET_BITS_MAX)) as usize % self.buckets.len())
    }
}

fn class(matched: usize) -> usize {
    PRIORS.partition_point(|&(least, _)| least <= matched) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The draft tokens after `tokens`, of which the first `prompt` were there from the start.
    fn drafts(tokens: &[u32], prompt: usize, count: usize) -> (Vec<u32>, f32) {
        let mut proposer = NgramProposer::new(&tokens[..prompt], 4096);
        proposer.follow(tokens);
        let mut draft = Vec::new();
        let chance = proposer.propose(tokens, &draft).map_or(0.0, |(_, chance)| chance);
        (0..count).for_each(|_| draft.extend(proposer.propose(tokens, &draft).map(|(token, _)| token)));
        (draft, chance)
    }

    #[test]
    fn the_longest_match_is_continued_even_beyond_the_end() {
        assert_eq!(drafts(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 12, 2).0, [4, 5]);
        assert_eq!(drafts(&[7, 1, 2, 1, 2], 1, 5).0, [1, 2, 1, 2, 1]);
        assert_eq!(drafts(&[1, 2, 3, 2], 1, 5).0, [0; 0]);
    }

    #[test]
    fn chances_follow_the_record() {
        let mut rng = fastrand::Rng::with_seed(1);
        let text: Vec<_> = (0..300).map(|_| rng.u32(..)).collect();
        assert!(drafts(&[&text[..], &text[..200]].concat(), 300, 0).1 > 0.99);
        let openings: Vec<_> = text.iter().flat_map(|&word| [word, 1, 2, 3, 4]).collect();
        assert!(drafts(&openings, 1, 0).1 < 0.05);
    }
}
