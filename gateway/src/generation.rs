//! One request's choices, from its admission to their last tokens.
//!
//! Tokens are taken one at a time, whatever the executor has ready, and in a stream the choices take turns. So the
//! text, the events and the usage depend on the tokens alone, and not on timing or on a crash.

use std::collections::VecDeque;
use std::sync::Arc;

use standfast_journal::Progress;
use standfast_store::Outcome;

use crate::admission::{Admission, Admitted};
use crate::choice::{Choice, Piece};
use crate::error::ApiError;
use crate::request::Api;
use crate::tracker::Tracker;

pub struct Generation {
    admission: Arc<Admission>,
    pub tracker: Tracker,
    /// Those that go on, in the order of their turns.
    choices: VecDeque<Choice>,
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
        Self { admission: Arc::clone(admission), tracker, choices: (0..admission.places.len()).map(choice).collect() }
    }

    pub fn is_over(&self) -> bool {
        self.choices.is_empty()
    }

    /// Must not be called after an error, or once it is over. In either case it has been billed.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        let piece = self.take_piece().await.inspect_err(|_| self.tracker.settle(Outcome::Failed))?;
        if self.is_over() {
            self.tracker.settle(Outcome::Complete);
        }
        Ok(piece)
    }

    async fn take_piece(&mut self) -> Result<Piece, ApiError> {
        let candidates = if self.admission.form.stream { 1 } else { self.choices.len() };
        let is_ready = |progress: &[Option<Progress>]| {
            self.choices.iter().take(candidates).enumerate().find_map(|(turn, choice)| {
                let progress = progress[choice.index]?;
                (progress.generated > choice.tokens || progress.end.is_some()).then_some((turn, progress))
            })
        };
        let (turn, progress) = self.tracker.wait(is_ready).await?;
        let mut choice = self.choices.remove(turn).expect("it was found there");
        let piece = choice.take_piece(progress)?;
        if piece.token.is_some() {
            self.tracker.count_token(choice.index, choice.tokens - 1);
        }
        match piece.finish {
            None => self.choices.push_back(choice),
            Some(_) if progress.end.is_none() && !self.is_over() => self.tracker.halt(choice.index),
            Some(_) => {}
        }
        Ok(piece)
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
