//! One request's choices, from its admission to their last tokens.
//!
//! Tokens are taken one at a time, whatever the executor has ready, and in a stream the choices take turns. So the
//! text, the events and the usage depend on the tokens alone, and not on timing or on a crash.

use std::collections::VecDeque;
use std::sync::Arc;

use standfast_journal::{End, Progress};
use standfast_store::Outcome;

use crate::admission::{Admission, Admitted};
use crate::choice::{Choice, Piece};
use crate::error::ApiError;
use crate::output_memory;
use crate::request::Api;
use crate::tracker::Tracker;

pub struct Generation {
    admission: Arc<Admission>,
    pub tracker: Tracker,
    /// Those that go on, in the order of their turns.
    choices: VecDeque<Choice>,
    /// Twins that read on while a turn waits for a queued choice, only to halt those that the gateway will end.
    scouts: Vec<Choice>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Generation {
    pub fn new(tracker: Tracker, Admitted { admission, model, .. }: &Admitted) -> Self {
        let syntax = Arc::new(admission.form.syntax.clone());
        let choice = |index| Choice::new(index, Arc::clone(admission), Arc::clone(model), Arc::clone(&syntax));
        let Admission { places, form, .. } = &**admission;
        let may_end_early = !form.stops.is_empty() || syntax.calls.as_ref().is_some_and(|calls| !calls.is_parallel);
        let scouts =
            (0..places.len()).filter(|_| form.stream && places.len() > 1 && may_end_early).map(choice).collect();
        Self { admission: Arc::clone(admission), tracker, choices: (0..places.len()).map(choice).collect(), scouts }
    }

    pub fn is_over(&self) -> bool {
        self.choices.is_empty()
    }

    /// Must not be called after an error, or once it is over. In either case its outcome has been noted.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        // A reply that its own schema has ended is paid for, or any could be had for nothing.
        let outcome = |error: &ApiError| {
            if matches!(error, ApiError::Invalid { .. }) { Outcome::HungUp } else { Outcome::Failed }
        };
        let piece = self.take_piece().await.inspect_err(|error| self.tracker.settle(outcome(error)))?;
        if self.is_over() {
            self.tracker.settle(Outcome::Complete);
        }
        Ok(piece)
    }

    async fn take_piece(&mut self) -> Result<Piece, ApiError> {
        let (turn, progress) = self.await_turn().await?;
        let mut choice = self.choices.remove(turn).expect("it was found there");
        // Nothing else halts a choice that has not come to its end.
        let is_cut_off = progress.end == Some(End::Closed) && progress.generated <= choice.tokens;
        if is_cut_off && self.admission.form.top_logprobs.is_some() {
            return Err(ApiError::Overloaded(output_memory::EXHAUSTED));
        }
        let piece = choice.take_piece(progress)?;
        if piece.token.is_some() {
            self.tracker.count_token(choice.index, choice.tokens - 1);
        }
        self.tracker.note_piece(&piece);
        match piece.finish {
            None => self.choices.push_back(choice),
            Some(_) if progress.end.is_none() && !self.is_over() => self.tracker.halt(choice.index),
            Some(_) => {}
        }
        Ok(piece)
    }

    async fn await_turn(&mut self) -> Result<(usize, Progress), ApiError> {
        let candidates = if self.admission.form.stream { 1 } else { self.choices.len() };
        loop {
            let find = |slots: &[Option<Progress>]| {
                let mut readers = self.choices.iter().take(candidates).chain(&self.scouts).enumerate();
                readers.find_map(|(reader, choice)| Some((reader, choice.news(slots)?)))
            };
            let (reader, progress) = self.tracker.wait(find).await?;
            let Some(scout) = reader.checked_sub(candidates) else { return Ok((reader, progress)) };
            if !self.scouts[scout].take_piece(progress).is_ok_and(|piece| piece.finish.is_none()) {
                self.tracker.halt(self.scouts.remove(scout).index);
            }
        }
    }

    /// The text offset, if the rest of the reply is independent of the tokens so far.
    pub fn clear_text_offset(&self) -> Option<usize> {
        let Admission { places, form, .. } = &*self.admission;
        let is_simple = places.len() == 1 && form.echoes.is_empty() && form.api != Api::Responses;
        self.choices.front().filter(|choice| is_simple && choice.is_clear()).map(|choice| choice.text_offset)
    }

    /// For a new one: goes on after these tokens, where it was clear or had not begun.
    pub fn skip(&mut self, tokens: usize, text_offset: usize) {
        if tokens > 0 {
            self.choices[0].skip(tokens, text_offset);
            self.tracker.skip_tokens(tokens);
        }
    }

    pub fn usage(&self) -> Usage {
        let (cached_tokens, completion_tokens) = (self.tracker.cached_tokens(), self.tracker.completion_tokens);
        Usage { prompt_tokens: self.admission.prompt_tokens(), cached_tokens, completion_tokens }
    }
}
