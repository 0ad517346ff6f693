//! One request's choices, from its admission to their last tokens.
//!
//! Tokens are taken one at a time, whatever the executor has ready, and in a stream the choices take turns. So the
//! text, the events and the usage depend on the tokens alone, and not on timing or on a crash.

use std::collections::VecDeque;
use std::sync::Arc;

use standfast_journal::{EndReason, Progress};
use standfast_store::Outcome;

use super::Engine;
use super::admission::{AdmittedRequest, RequestInfo};
use super::detokenizer::{Detokenizer, TokenOutput};
use super::output_memory::OUTPUT_MEMORY_FULL;
use super::tracker::RequestTracker;
use crate::error::ApiError;

pub struct Generation {
    pub info: Arc<RequestInfo>,
    pub tracker: RequestTracker,
    /// The unfinished choices, in the order of their turns.
    choices: VecDeque<Detokenizer>,
    /// A second detokenizer for each choice. While the stream waits for a queued choice, these read ahead to find the
    /// choices that a stop string or a tool call ends, so that the executor stops working on them.
    lookaheads: Vec<Detokenizer>,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Generation {
    pub fn new(engine: Arc<Engine>, request: &AdmittedRequest) -> Self {
        let (tracker, AdmittedRequest { info, model, .. }) = (RequestTracker::new(engine, request), request);
        let syntax = Arc::new(info.options.syntax.clone());
        let choice = |index| Detokenizer::new(index, Arc::clone(info), Arc::clone(model), Arc::clone(&syntax));
        let RequestInfo { slot_refs, options, .. } = &**info;
        let may_end_early = !options.stops.is_empty() || syntax.calls.as_ref().is_some_and(|calls| !calls.is_parallel);
        let lookaheads = (0..slot_refs.len())
            .filter(|_| options.stream && slot_refs.len() > 1 && may_end_early)
            .map(choice)
            .collect();
        Self { info: Arc::clone(info), tracker, choices: (0..slot_refs.len()).map(choice).collect(), lookaheads }
    }

    pub fn is_over(&self) -> bool {
        self.choices.is_empty()
    }

    /// Do not call it after an error, or once the generation is over. In either case the outcome has been set.
    pub async fn next(&mut self) -> Result<TokenOutput, ApiError> {
        // A reply that fails through its own schema is billed like a hang-up, or any reply could be had for free.
        let outcome = |error: &ApiError| {
            if matches!(error, ApiError::Invalid { .. }) { Outcome::HungUp } else { Outcome::Failed }
        };
        let output = self.next_output().await.inspect_err(|error| self.tracker.finish(outcome(error)))?;
        if self.is_over() {
            self.tracker.finish(Outcome::Complete);
        }
        Ok(output)
    }

    async fn next_output(&mut self) -> Result<TokenOutput, ApiError> {
        let (turn, progress) = self.await_turn().await?;
        let mut choice = self.choices.remove(turn).expect("it was found there");
        // Only the limit on output memory halts a choice before its end.
        let is_cut_off = progress.end == Some(EndReason::Closed) && progress.generated <= choice.tokens;
        if is_cut_off && self.info.options.recorded_logprobs().is_some() {
            return Err(ApiError::Overloaded(OUTPUT_MEMORY_FULL));
        }
        let output = choice.next_output(progress)?;
        if output.token.is_some() {
            self.tracker.count_token(choice.index, choice.tokens - 1);
        }
        self.tracker.record_output(&output);
        match output.finish {
            None => self.choices.push_back(choice),
            Some(_) if progress.end.is_none() && !self.is_over() => self.tracker.halt(choice.index),
            Some(_) => {}
        }
        Ok(output)
    }

    async fn await_turn(&mut self) -> Result<(usize, Progress), ApiError> {
        let candidates = if self.info.options.stream { 1 } else { self.choices.len() };
        loop {
            let find = |slots: &[Option<Progress>]| {
                let mut readers = self.choices.iter().take(candidates).chain(&self.lookaheads).enumerate();
                readers.find_map(|(reader, choice)| Some((reader, choice.new_progress(slots)?)))
            };
            let (reader, progress) = self.tracker.wait(find).await?;
            let Some(lookahead) = reader.checked_sub(candidates) else { return Ok((reader, progress)) };
            if !self.lookaheads[lookahead].next_output(progress).is_ok_and(|output| output.finish.is_none()) {
                self.tracker.halt(self.lookaheads.remove(lookahead).index);
            }
        }
    }

    /// The text offset, if the rest of the reply is independent of the tokens so far.
    pub fn clear_text_offset(&self) -> Option<usize> {
        let RequestInfo { slot_refs, options, .. } = &*self.info;
        let is_simple = slot_refs.len() == 1 && options.echoes.is_empty();
        self.choices.front().filter(|choice| is_simple && choice.is_clear()).map(|choice| choice.text_offset)
    }

    /// Makes a new generation start after these tokens. The earlier one must have been clear there.
    pub fn skip(&mut self, tokens: usize, text_offset: usize) {
        if tokens > 0 {
            self.choices[0].skip(tokens, text_offset);
            self.tracker.skip_tokens(tokens);
        }
    }

    pub fn usage(&self) -> Usage {
        let (cached_tokens, completion_tokens) = (self.tracker.cached_tokens(), self.tracker.completion_tokens);
        Usage { prompt_tokens: self.info.prompt_tokens(), cached_tokens, completion_tokens }
    }
}
