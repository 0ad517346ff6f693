use std::borrow::Cow;
use std::ops::Range;
use std::sync::mpsc::{Receiver, TryRecvError};

use standfast_device::{LogitAdjustment, NO_PAGE, PAGE_TOKENS, SamplingInput};
use standfast_grammar::GrammarMatcher;
use standfast_journal::{Paging, PrefixHash, Progress, Request, SlotRef};
use standfast_sampling::{Noise, Penalties};

use crate::speculation::NgramProposer;
use crate::states::StateTable;
use crate::token_limits::TokenLimits;

/// A request as the executor works on it. All of it derives from the journal.
pub struct Sequence {
    pub slot_ref: SlotRef,
    pub request: Request,
    /// The prompt, then the reply so far.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// Positions whose keys and values are in `pages`.
    pub cached: usize,
    /// How many positions came from the prefix cache. `None` until it has begun.
    pub reused: Option<usize>,
    pub paging: Paging,
    /// Its page table, which is empty while it waits.
    pub pages: Vec<u32>,
    pub states: StateTable,
    /// How many of its runs this executor has offered to the prefix cache.
    pub published: usize,
    /// After how many runs it parts from all that the prefix cache had when it was admitted.
    pub branch: usize,
    /// An executor has crashed while working on it, so it runs alone until it has come further.
    pub is_suspect: bool,
    /// The scheduler's number for its tenant.
    pub account: usize,
    /// The last plan in which it had work.
    pub last_step: u64,
    pub grammar: GrammarState,
    pub limits: TokenLimits,
    penalties: Penalties,
    /// How many of its tokens the penalties and the matcher have taken in. The rest wait for the next draw, which is
    /// made while the device works.
    followed: usize,
    // Made when they are first needed, which keeps a takeover quick.
    prefixes: Vec<PrefixHash>,
    proposer: Option<NgramProposer>,
}

pub enum GrammarState {
    Unconstrained,
    /// Its grammar is being compiled, and it cannot run.
    Compiling(Receiver<Option<GrammarMatcher>>),
    Ready(Box<GrammarMatcher>),
}

impl Sequence {
    pub fn new(slot_ref: SlotRef, paging: Paging, request: Request, prompt: &[u32], reply: &[u32]) -> Self {
        let mut penalties = Penalties::new(request.sampling, prompt);
        prompt.iter().rev().take(request.replied_tokens).chain(reply).for_each(|&token| penalties.count(token));
        Self {
            slot_ref,
            request,
            tokens: [prompt, reply].concat(),
            prompt_len: prompt.len(),
            cached: 0,
            reused: None,
            paging,
            pages: Vec::new(),
            states: StateTable::default(),
            published: 0,
            branch: 0,
            is_suspect: false,
            account: 0,
            last_step: 0,
            grammar: GrammarState::Unconstrained,
            limits: TokenLimits::default(),
            penalties,
            followed: prompt.len() + reply.len(),
            prefixes: Vec::new(),
            proposer: None,
        }
    }

    fn catch_up(&mut self) {
        for &token in &self.tokens[std::mem::replace(&mut self.followed, self.tokens.len())..] {
            self.penalties.count(token);
            if let GrammarState::Ready(matcher) = &mut self.grammar {
                matcher.follow(token);
            }
        }
    }

    pub fn has_slow_sampling(&self) -> bool {
        self.request.sampling.has_penalties() || !matches!(self.grammar, GrammarState::Unconstrained)
    }

    pub fn awaits_matcher(&self) -> bool {
        matches!(self.grammar, GrammarState::Compiling(_))
    }

    /// Fails if its matcher will never come.
    pub fn poll_matcher(&mut self) -> Result<(), TryRecvError> {
        let GrammarState::Compiling(matcher) = &self.grammar else { return Ok(()) };
        match matcher.try_recv() {
            Err(TryRecvError::Empty) => Ok(()),
            Ok(None) => self.poll_matcher(),
            Ok(Some(matcher)) => {
                self.grammar = GrammarState::Ready(Box::new(matcher));
                Ok(())
            }
            Err(gone) => Err(gone),
        }
    }

    /// For the next token, and for the one after each of the `draft`. Empty if any token may be drawn.
    pub fn masks(&mut self, draft: &[u32]) -> Vec<Vec<u32>> {
        self.catch_up();
        let masks =
            if let GrammarState::Ready(matcher) = &mut self.grammar { matcher.masks(draft) } else { Vec::new() };
        self.limits.narrow(masks, self.request.replied_tokens + self.generated(), 1 + draft.len())
    }

    pub fn is_low_priority(&self) -> bool {
        self.request.is_low_priority
    }

    pub fn is_scoring(&self) -> bool {
        self.request.scores_prompt && self.generated() == 0
    }

    /// The prompt's positions whose log-probabilities come from computing its next `tokens`.
    pub fn scored(&self, tokens: usize) -> Range<usize> {
        if self.is_scoring() { self.cached + 1..self.prompt_len.min(self.cached + tokens + 1) } else { 0..0 }
    }

    /// One for each of the first `runs`, which its tokens must fill.
    pub fn prefixes(&mut self, runs: usize) -> &[PrefixHash] {
        for run in self.prefixes.len()..runs {
            let before = self.prefixes.last().copied().unwrap_or_else(|| PrefixHash::empty(&self.request));
            self.prefixes.push(before.then(&self.tokens[run * PAGE_TOKENS..][..PAGE_TOKENS]));
        }
        &self.prefixes[..runs]
    }

    /// Makes the prefixes of all its full pages before they are asked for.
    pub fn hash_pages(&mut self) {
        self.prefixes(self.tokens.len() / PAGE_TOKENS);
    }

    /// Indexes its tokens before a draft is asked for.
    pub fn start_proposer(&mut self) {
        let tokens_max = self.prompt_len + self.request.max_tokens;
        self.proposer.get_or_insert_with(|| NgramProposer::new(&self.tokens, tokens_max));
    }

    /// A full batch asks for no drafts, so then this can wait until the device works.
    pub fn update_proposer(&mut self) {
        self.proposer.iter_mut().for_each(|proposer| proposer.follow(&self.tokens));
    }

    /// The token that may follow `draft`, and its chance.
    pub fn propose(&mut self, draft: &[u32]) -> Option<(u32, f32)> {
        self.start_proposer();
        self.update_proposer();
        self.proposer.as_ref()?.propose(&self.tokens, draft)
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// Tokens to compute before the next one can be drawn.
    pub fn uncached(&self) -> usize {
        self.tokens.len() - self.cached
    }

    /// How many runs of [`PAGE_TOKENS`] positions its tokens reach into.
    pub fn runs(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_TOKENS)
    }

    /// That of its last token.
    pub fn last_run(&self) -> usize {
        self.runs() - 1
    }

    /// The number of runs that no later step writes.
    pub fn full_runs(&self) -> usize {
        self.cached / PAGE_TOKENS
    }

    /// Its table's entries after those.
    pub fn unfilled(&self) -> Range<usize> {
        self.full_runs() * self.paging.groups()..self.pages.len()
    }

    /// Those of its table, and then those of its state slots.
    pub fn held_pages(&self) -> impl Iterator<Item = u32> {
        self.pages.iter().copied().filter(|&page| page != NO_PAGE).chain(self.states.pages())
    }

    /// The number of those.
    pub fn pages_held(&self) -> usize {
        let passed = self.paging.window_start(self.full_runs()) * self.paging.window_groups;
        self.pages.len() - passed + self.states.count() * self.paging.state_pages
    }

    pub fn forget_pages(&mut self) {
        (self.pages, self.states, self.cached, self.published) = (Vec::new(), StateTable::default(), 0, 0);
    }

    pub fn is_running(&self) -> bool {
        !self.pages.is_empty()
    }

    pub fn progress(&self) -> Progress {
        let (cached, reused) = (self.cached, self.reused.unwrap_or(0));
        Progress {
            generated: self.generated(),
            cached,
            reused,
            pages: self.pages.len(),
            states: self.states.held(),
            end: None,
        }
    }

    /// How to draw the next token, had those of `draft` been drawn first.
    pub fn sampling_input(&mut self, draft: &[u32]) -> SamplingInput {
        self.catch_up();
        let (request, mut penalties) = (&self.request, Cow::Borrowed(&self.penalties));
        draft.iter().for_each(|&token| penalties.to_mut().count(token));
        let biases = request.logit_bias.iter().map(|&(token, bias)| LogitAdjustment { token, penalty: 1.0, bias });
        SamplingInput {
            adjustments: penalties.adjustments().chain(biases).collect(),
            allowed: None,
            params: request.sampling,
            noise: Noise::new(request.seed, self.tokens.len() + draft.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use standfast_journal::{Journal, JournalDims, SamplingParams};

    use super::*;

    #[test]
    fn repetition_counts_the_prompt_but_presence_and_frequency_only_the_reply() {
        let slot_ref = Journal::create(JournalDims {
            slots: 1,
            context: 1,
            pages: 1,
            page_tokens: 1,
            paging: Paging::PLAIN,
            vector_len: 0,
        })
        .unwrap()
        .slot_ref(0);
        let request = Request {
            sampling: SamplingParams {
                presence_penalty: 0.5,
                frequency_penalty: 0.25,
                repetition_penalty: 2.0,
                ..SamplingParams::NEUTRAL
            },
            logit_bias: vec![(9, 3.0)],
            ..Request::default()
        };
        let input = Sequence::new(slot_ref, Paging::PLAIN, request, &[1, 2], &[2, 3]).sampling_input(&[3]);
        let adjustments: Vec<_> = input.adjustments.iter().map(|a| (a.token, a.penalty, a.bias)).collect();
        assert_eq!(adjustments, [(1, 2.0, 0.0), (2, 2.0, -0.75), (3, 2.0, -1.0), (9, 1.0, 3.0)]);
    }
}
