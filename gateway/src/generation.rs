//! One request from its admission to its last token.
//!
//! Tokens are taken one at a time, whatever the executor has ready. So the text, the place where a stop string ends
//! it, and the usage depend on the tokens alone, and not on timing or on a crash.

use std::mem;
use std::sync::{Arc, Weak};

use standfast_ipc::monotonic_now;
use standfast_journal::{End, Progress};
use standfast_store::Outcome;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::admission::{Admission, Admitted};
use crate::desk::Claim;
use crate::error::ApiError;
use crate::observe::Meter;
use crate::request::Api;
use crate::state::{Gateway, Model};
use crate::stop::StopFilter;
use crate::utf8::Characters;

pub struct Generation {
    gateway: Arc<Gateway>,
    model: Arc<Model>,
    admission: Arc<Admission>,
    /// Weak, so that the slot is closed by the thread that serves.
    claim: Weak<Claim>,
    /// `None` if the request has lost its slot.
    progress: Option<watch::Receiver<Option<Progress>>>,
    /// How far it had come under an earlier gateway, whose metrics have counted that.
    inherited: Option<Progress>,
    arrival: Instant,
    completion_tokens: usize,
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
    pub fn new(gateway: Arc<Gateway>, Admitted { admission, model, claim, .. }: &Admitted) -> Self {
        let progress = claim.as_ref().map(|claim| claim.progress.clone());
        let arrival = Instant::now() - monotonic_now().saturating_sub(admission.arrival);
        Self {
            meter: Meter::new(&model.id, gateway.tenant_labels.of(&admission.tenant), arrival),
            gateway,
            claim: claim.as_ref().map(Arc::downgrade).unwrap_or_default(),
            model: Arc::clone(model),
            admission: Arc::clone(admission),
            inherited: progress.as_ref().and_then(|progress| *progress.borrow()),
            progress,
            arrival,
            completion_tokens: 0,
            // A chat's reply is a text of its own, rather than the prompt's continuation.
            drops_first_space: admission.form.api == Api::Chat && model.text.pads_first_word(),
            characters: Characters::new(),
            stops: StopFilter::new(admission.form.stops.clone()),
        }
    }

    /// Returns once the executor has started on the job, so that a wait in vain can still get its HTTP status.
    pub async fn start(&mut self) -> Result<(), ApiError> {
        self.leave_queue().await.inspect_err(|_| self.settle(Outcome::Failed))
    }

    /// Must not be called again after an error, or after a piece with a `finish`. Either has been billed.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        let piece = self.take_piece().await.inspect_err(|_| self.settle(Outcome::Failed))?;
        self.claim.upgrade().inspect(|claim| claim.note_tokens(self.completion_tokens));
        if piece.finish.is_some() {
            self.settle(Outcome::Complete);
        }
        Ok(piece)
    }

    pub fn settle(&self, outcome: Outcome) {
        self.claim.upgrade().inspect(|claim| claim.settle(outcome));
    }

    async fn leave_queue(&mut self) -> Result<(), ApiError> {
        let patience = self.gateway.limits().queue_timeout;
        let displaced = self.claim.upgrade().ok_or(ApiError::Failed)?.displaced.clone();
        let progress = tokio::select! {
            biased;
            () = displaced.cancelled() => Err(ApiError::Overloaded("this model's queue is full, and this tenant has more than its share of it")),
            started = timeout_at(self.arrival + patience, self.wait_until(|_| true)) => {
                started.unwrap_or(Err(ApiError::QueueTimeout(patience)))
            }
        }?;
        self.claim.upgrade().inspect(|claim| claim.note_tokens(0));
        if progress.generated == 0 && progress.end.is_some() {
            return Err(ApiError::Failed);
        }
        if self.inherited.is_none() {
            self.meter.started(self.admission.prompt_tokens);
        }
        Ok(())
    }

    async fn take_piece(&mut self) -> Result<Piece, ApiError> {
        let index = self.completion_tokens;
        let progress = self.wait_until(|progress| progress.generated > index || progress.end.is_some()).await?;
        if progress.generated <= index {
            return Err(ApiError::Failed);
        }
        let Admission { place, prompt_tokens, top_logprobs, .. } = *self.admission;
        let (journal, slot, position) = (self.model.desk.journal(), place.slot, prompt_tokens + index);
        let token = journal.tokens(slot, position..position + 1)?[0];
        let logprobs = top_logprobs.map(|top| journal.logprobs(slot, index, top.min(self.model.vocabulary)));
        let logprobs = logprobs.transpose()?.unwrap_or_default();
        let finish = match progress.end.filter(|_| progress.generated == index + 1) {
            Some(End::Stop) => Some(Finish::Stop),
            Some(End::Length) => Some(Finish::Length),
            Some(End::Closed | End::Failed) | None => None,
        };

        let (text, stopped) = self.spell(token, finish);
        let finish = if stopped { Some(Finish::Stop) } else { finish };
        self.completion_tokens += 1;
        match self.inherited {
            Some(inherited) if index < inherited.generated => self.meter.skip_token(),
            _ => self.meter.token(),
        }
        Ok(Piece { token, text, logprobs, finish })
    }

    /// Whether the rest of the reply is independent of the tokens so far. Not after a `finish`.
    pub fn is_clear(&self) -> bool {
        !self.drops_first_space && self.characters.is_clear() && self.stops.is_clear()
    }

    /// For a new one: goes on after these tokens, where it was clear or had not begun.
    pub fn skip(&mut self, tokens: usize) {
        if tokens > 0 {
            (self.completion_tokens, self.drops_first_space) = (tokens, false);
            self.meter.skip_token();
        }
    }

    /// Prompt and completion tokens, up to the last piece.
    pub fn usage(&self) -> (usize, usize) {
        (self.admission.prompt_tokens, self.completion_tokens)
    }

    pub fn cached_tokens(&self) -> usize {
        self.progress.as_ref().and_then(|progress| *progress.borrow()).map_or(0, |progress| progress.reused)
    }

    fn spell(&mut self, token: u32, finish: Option<Finish>) -> (String, bool) {
        let is_silent = matches!(finish, Some(Finish::Stop)) || self.model.text.is_control(token);
        let bytes = if is_silent { Vec::new() } else { self.model.text.token_bytes(token) };
        let drops_space = !bytes.is_empty() && mem::take(&mut self.drops_first_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(&bytes);
        self.stops.push(&self.characters.push(bytes, finish.is_some()), finish.is_some())
    }

    async fn wait_until(&mut self, enough: impl Fn(&Progress) -> bool) -> Result<Progress, ApiError> {
        let (progress, patience) =
            (self.progress.as_mut().ok_or(ApiError::Failed)?, self.gateway.limits().request_timeout);
        tokio::select! {
            biased;
            progress = progress.wait_for(|progress| progress.as_ref().is_some_and(&enough)) => {
                progress.ok().and_then(|progress| *progress).ok_or(ApiError::Failed)
            }
            () = sleep_until(self.arrival + patience) => Err(ApiError::RequestTimeout(patience)),
            () = self.gateway.aborting.cancelled() => Err(ApiError::ShuttingDown),
        }
    }
}
