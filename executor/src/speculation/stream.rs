//! What a draft program's pages hold of one sequence.
//!
//! Only speed depends on it, so it holds just the sequence's latest tokens, and starts afresh whenever it must.

use std::collections::VecDeque;

use standfast_device::{DraftShape, Span, StateSave, StateSlots};
use standfast_journal::SlotRef;

use super::acceptance::Acceptance;

/// The model's hidden states that are kept, for a prediction head to catch up with or to start afresh from.
const HIDDEN_STATES_MAX: usize = 64;

pub struct Stream {
    pub owner: Option<SlotRef>,
    pub acceptance: Acceptance,
    shape: DraftShape,
    /// Its page table, and then its slots of recurrent state.
    pages: Vec<u32>,
    /// The sequence's position that is the stream's first.
    base: usize,
    /// The positions that it has computed.
    len: usize,
    /// After how many of those it has saved its state, and to which slot. The latest is last.
    saves: VecDeque<(usize, usize)>,
    /// Tokens with their probabilities, to follow the sequence's first `draft_start`.
    draft: Vec<(u32, f32)>,
    draft_start: usize,
    /// Those from which the tokens before `hidden_end` were drawn.
    hidden_states: VecDeque<Vec<f32>>,
    hidden_end: usize,
    /// The head's own, from which the last draft token was drawn.
    draft_hidden_state: Vec<f32>,
}

impl Stream {
    /// `index` says which of the draft program's pages are its own.
    pub fn new(shape: DraftShape, index: usize, owner: Option<SlotRef>) -> Self {
        Self {
            owner,
            acceptance: Acceptance::NEW,
            shape,
            pages: (index * shape.stream_pages()..).take(shape.stream_pages()).map(|page| page as u32).collect(),
            base: 0,
            len: 0,
            saves: VecDeque::new(),
            draft: Vec::new(),
            draft_start: 0,
            hidden_states: VecDeque::new(),
            hidden_end: 0,
            draft_hidden_state: Vec::new(),
        }
    }

    /// Those from which the sequence's tokens were drawn, from position `start` on.
    pub fn note_hidden_states(&mut self, start: usize, values: &[f32]) {
        if start != self.hidden_end {
            self.hidden_states.clear();
        }
        self.hidden_states.extend(values.chunks(self.shape.hidden_width).map(Vec::from));
        self.hidden_states.drain(..self.hidden_states.len().saturating_sub(HIDDEN_STATES_MAX));
        self.hidden_end = start + values.len() / self.shape.hidden_width;
    }

    /// Scores its last draft against the sequence's `tokens`, and forgets what was wrong. Returns how many of them it
    /// must compute to draft again, or `None` if it lacks the hidden states.
    pub fn follow(&mut self, tokens: &[u32]) -> Option<usize> {
        self.settle_draft(tokens);
        let reach = match self.shape.hidden_width {
            0 => tokens.len().min(self.shape.context / 2),
            _ if self.hidden_end == tokens.len() => self.hidden_states.len().min(self.shape.context / 2),
            _ => return None,
        };
        // The last token is always computed, for the logits.
        self.len = self.len.min(tokens.len() - 1 - self.base);
        if self.shape.state_pages > 0 {
            self.saves.retain(|&(len, _)| len <= self.len);
            self.len = self.saves.back().map_or(0, |&(len, _)| len);
        }
        if self.lag(tokens) > reach || tokens.len() - self.base + self.shape.depth > self.shape.context {
            (self.base, self.len) = (tokens.len() - reach, 0);
            self.saves.clear();
        }
        Some(self.lag(tokens))
    }

    fn lag(&self, tokens: &[u32]) -> usize {
        tokens.len() - self.base - self.len
    }

    /// Tokens that no step has verified count too, if the sequence has come that far.
    fn settle_draft(&mut self, tokens: &[u32]) {
        if self.draft.is_empty() {
            return self.acceptance.fade();
        }
        let mut right = 0;
        for ((drafted, probability), &token) in self.draft.drain(..).zip(&tokens[self.draft_start..]) {
            self.acceptance.record(probability, drafted == token);
            if drafted != token {
                break;
            }
            right += 1;
        }
        // A head computes even the right ones again, from the model's hidden states.
        let kept = if self.shape.hidden_width == 0 { right } else { 0 };
        self.len = self.len.min(self.draft_start + kept - self.base);
    }

    pub fn draft(&self) -> Vec<u32> {
        self.draft.iter().map(|&(token, _)| token).collect()
    }

    /// Appends its next `rows` to a batch's inputs: tokens of the sequence, or else its last draft token.
    pub fn feed(&self, sequence: &[u32], rows: usize, tokens: &mut Vec<u32>, hidden_states: &mut Vec<f32>) {
        if let Some(&(token, _)) = self.draft.last() {
            tokens.push(token);
            return hidden_states.extend(&self.draft_hidden_state);
        }
        for position in (self.base + self.len..).take(rows) {
            // Models rely on their first token, such as a start token.
            let is_first = position == self.base && self.shape.hidden_width == 0;
            // Vocabularies may differ in their padding and their added tokens.
            tokens.push(sequence[if is_first { 0 } else { position }].min(self.shape.vocabulary as u32 - 1));
            if self.shape.hidden_width > 0 {
                hidden_states.extend(&self.hidden_states[position + self.hidden_states.len() - self.hidden_end]);
            }
        }
    }

    pub fn span<'a>(&'a self, tokens: &'a [u32]) -> Span<'a> {
        let (pages, slots) = self.pages.split_at(self.shape.table_pages());
        let slot = |index: usize| &slots[index * self.shape.state_pages..][..self.shape.state_pages];
        let from = self.saves.back().map_or(&[][..], |&(_, index)| slot(index));
        let saves = Vec::from_iter(self.next_slot().map(|index| StateSave { after: tokens.len(), to: slot(index) }));
        Span { tokens, start: self.len, pages, state: StateSlots { from, saves } }
    }

    fn next_slot(&self) -> Option<usize> {
        let next = self.saves.back().map_or(0, |&(_, index)| (index + 1) % self.shape.state_slots());
        (self.shape.state_pages > 0).then_some(next)
    }

    /// Call it once its span of so many `rows` has been computed.
    pub fn advance(&mut self, rows: usize) {
        self.len += rows;
        if let Some(slot) = self.next_slot() {
            self.saves.retain(|&(_, index)| index != slot);
            self.saves.push_back((self.len, slot));
        }
    }

    /// Adds the token that was drawn after its last row.
    pub fn extend_draft(&mut self, token: u32, probability: f32, hidden_state: &[f32]) {
        self.draft_start = self.base + self.len - self.draft.len();
        self.draft.push((token, probability));
        self.draft_hidden_state = hidden_state.into();
    }
}
