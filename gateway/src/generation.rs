//! One request from its admission to its last token.
//!
//! Tokens are taken one at a time, whatever the executor has ready. So the text, the place where a stop string ends
//! it, and the usage depend on the tokens alone, and not on timing or on a crash.

use std::mem;
use std::sync::Arc;

use standfast_journal::{End, Progress};
use tokio::time::{Instant, sleep_until};

use crate::desk::Claim;
use crate::error::ApiError;
use crate::observe::Meter;
use crate::request::Job;
use crate::state::{Gateway, Model};
use crate::stop::StopFilter;
use crate::utf8::Characters;

pub struct Generation {
    gateway: Arc<Gateway>,
    model: Arc<Model>,
    /// Until the reply has ended.
    claim: Option<Claim>,
    deadline: Instant,
    prompt_tokens: usize,
    completion_tokens: usize,
    top_logprobs: Option<usize>,
    drops_first_space: bool,
    characters: Characters,
    stops: StopFilter,
    meter: Meter,
}

/// What one token adds to a reply.
pub struct Piece {
    pub token: u32,
    pub text: String,
    /// If asked for: the token, then the likeliest ones.
    pub logprobs: Vec<(u32, f32)>,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    Stop,
    Length,
}

impl Generation {
    /// Returns once the executor has started on the job, so that a wait in vain can still get its HTTP status.
    pub async fn start(gateway: &Arc<Gateway>, job: &Job) -> Result<Self, ApiError> {
        let (limits, arrival) = (&gateway.limits, Instant::now());
        let claim = job.model.desk.submit(&job.request, &job.prompt, limits.requests_max());
        let mut generation = Self {
            gateway: Arc::clone(gateway),
            model: Arc::clone(&job.model),
            claim: Some(claim.ok_or(ApiError::Overloaded("this model's queue is full"))?),
            deadline: arrival + limits.request_timeout,
            prompt_tokens: job.prompt.len(),
            completion_tokens: 0,
            top_logprobs: job.request.logprobs,
            drops_first_space: job.starts_a_text && job.model.text.pads_first_word(),
            characters: Characters::new(),
            stops: StopFilter::new(job.stops.clone()),
            meter: Meter::new(&job.model.id, &job.request.tenant, arrival),
        };
        let started = tokio::time::timeout(limits.queue_timeout, generation.wait_until(|_| true)).await;
        started.unwrap_or(Err(ApiError::QueueTimeout(limits.queue_timeout)))?;
        generation.meter.started(job.prompt.len());
        Ok(generation)
    }

    /// Must not be called again after an error, or after a piece with a `finish`.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        let index = self.completion_tokens;
        let (slot, progress) = self.wait_until(|progress| progress.generated > index || progress.end.is_some()).await?;
        if progress.generated <= index {
            return Err(ApiError::Failed);
        }
        let (journal, position) = (self.model.desk.journal(), self.prompt_tokens + index);
        let token = journal.tokens(slot, position..position + 1)?[0];
        let logprobs = self.top_logprobs.map(|top| journal.logprobs(slot, index, top.min(self.model.vocabulary)));
        let logprobs = logprobs.transpose()?.unwrap_or_default();
        let finish = match progress.end.filter(|_| progress.generated == index + 1) {
            Some(End::Stop) => Some(Finish::Stop),
            Some(End::Length) => Some(Finish::Length),
            Some(End::Closed | End::Failed) | None => None,
        };

        let (text, stopped) = self.spell(token, finish);
        let finish = if stopped { Some(Finish::Stop) } else { finish };
        self.claim.take_if(|_| finish.is_some());
        self.completion_tokens += 1;
        self.meter.token();
        Ok(Piece { token, text, logprobs, finish })
    }

    /// Prompt and completion tokens, up to the last piece.
    pub fn usage(&self) -> (usize, usize) {
        (self.prompt_tokens, self.completion_tokens)
    }

    fn spell(&mut self, token: u32, finish: Option<Finish>) -> (String, bool) {
        let is_silent = matches!(finish, Some(Finish::Stop)) || self.model.text.is_control(token);
        let bytes = if is_silent { Vec::new() } else { self.model.text.token_bytes(token) };
        let drops_space = !bytes.is_empty() && mem::take(&mut self.drops_first_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(&bytes);
        self.stops.push(&self.characters.push(bytes, finish.is_some()), finish.is_some())
    }

    async fn wait_until(&mut self, enough: impl Fn(&Progress) -> bool) -> Result<(usize, Progress), ApiError> {
        let claim = self.claim.as_mut().expect("the reply has not ended");
        tokio::select! {
            biased;
            progress = claim.progress.wait_for(|progress| progress.as_ref().is_some_and(&enough)) => {
                Ok((claim.slot, progress.ok().and_then(|progress| *progress).ok_or(ApiError::Failed)?))
            }
            () = sleep_until(self.deadline) => Err(ApiError::RequestTimeout(self.gateway.limits.request_timeout)),
            () = self.gateway.aborting.cancelled() => Err(ApiError::ShuttingDown),
        }
    }
}
