//! A request as the relay holds it. All but its attempt derives from the journal.

use std::time::Duration;

use standfast_journal::{Damaged, EndReason, Journal, PrefixHash, Progress, ResultBatch, Rows, SlotRef, Writer};

use crate::routing::Node;

pub struct RelayedRequest<H> {
    pub slot_ref: SlotRef,
    pub id: String,
    pub tenant: String,
    /// An earlier choice of its request has the same prompt.
    pub repeats_prompt: bool,
    pub is_low_priority: bool,
    rows: Rows,
    /// `None` until a node has begun it.
    pub progress: Option<Progress>,
    /// The digest of the numerics id that has computed its results, once it has any, or that it asks for.
    pub numerics: Option<u64>,
    /// One for each full page of its prompt.
    pub prefixes: Vec<PrefixHash>,
    pub attempt: Option<Attempt<H>>,
    /// Attempts that have been lost since it last came further.
    pub losses: u32,
    /// Since when no node has been fit to go on with it.
    pub unroutable_since: Option<Duration>,
}

/// One node's work on a job. Dropping it hangs up, and whatever still comes of it is ignored.
pub struct Attempt<H> {
    pub number: u64,
    pub node: Node,
    /// The node has accepted the request.
    pub is_taken: bool,
    numerics: u64,
    first_row: usize,
    received: usize,
    _handle: H,
}

/// A result batch that breaks the protocol.
pub struct ProtocolError;

impl<H> RelayedRequest<H> {
    pub fn derive(journal: &Journal, slot_ref: SlotRef, vocabulary: usize) -> Result<Self, Damaged> {
        let (request, progress) = (journal.request(slot_ref.slot)?, journal.progress(slot_ref.slot));
        let rows = journal.rows(slot_ref.slot, &request, vocabulary);
        let then = |prefix: &mut PrefixHash, page| {
            *prefix = prefix.then(page);
            Some(*prefix)
        };
        // An encoder's origin is zero, and it has no prefix cache.
        let prompt = journal.tokens(slot_ref.slot, 0..rows.origin)?;
        let prefixes =
            prompt.chunks_exact(journal.dims().page_tokens).scan(PrefixHash::empty(&request), then).collect();
        let has_results = progress.is_some_and(|progress| progress.generated > 0);
        Ok(Self {
            slot_ref,
            id: request.id,
            tenant: request.tenant,
            repeats_prompt: request.repeats_prompt,
            is_low_priority: request.is_low_priority,
            rows,
            progress,
            numerics: request
                .numerics
                .map(Ok)
                .or_else(|| has_results.then(|| journal.numerics(slot_ref)))
                .transpose()?,
            prefixes,
            attempt: None,
            losses: 0,
            unroutable_since: None,
        })
    }

    pub fn generated(&self) -> usize {
        self.progress.map_or(0, |progress| progress.generated)
    }

    pub fn begin(&mut self, number: u64, node: Node, numerics: u64, handle: H) {
        let first_row = self.rows.committed(self.progress.unwrap_or_default());
        self.attempt =
            Some(Attempt { number, node, is_taken: false, numerics, first_row, received: 0, _handle: handle });
        self.unroutable_since = None;
    }

    /// Stages what a result batch of its attempt brings: all of it, or nothing.
    pub fn receive(
        &mut self,
        result_batch: &ResultBatch,
        vocabulary: usize,
        writer: &mut Writer<'_>,
    ) -> Result<(), ProtocolError> {
        let (rows, attempt) = (self.rows, self.attempt.as_mut().ok_or(ProtocolError)?);
        let next = attempt.first_row + attempt.received;
        let until = next + result_batch.rows.len();
        let ends_well = match result_batch.end {
            None => until < rows.end,
            Some(EndReason::Length) => until == rows.end && until > next,
            Some(EndReason::Stop) => until > next.max(rows.origin) && (rows.origin > 0 || until == rows.end),
            Some(EndReason::Failed | EndReason::Stuck) => true,
            Some(EndReason::Closed) => false,
        };
        let is_row = |(token, words): &(u32, Vec<u64>)| (*token as usize) < vocabulary && words.len() == rows.words;
        if !(result_batch.sent == attempt.received
            && until <= rows.end
            && ends_well
            && result_batch.rows.iter().all(is_row))
        {
            return Err(ProtocolError);
        }
        (attempt.is_taken, attempt.received) = (true, attempt.received + result_batch.rows.len());
        (next..).zip(&result_batch.rows).for_each(|(index, row)| writer.append_row(self.slot_ref, rows, index, row));
        let generated = until.saturating_sub(rows.origin);
        if generated > 0 && self.numerics.is_none() {
            writer.note_numerics(self.slot_ref, *self.numerics.insert(attempt.numerics));
        }
        // A later node's cache says nothing of what the client's prompt has cost.
        let reused =
            self.progress.map(|progress| progress.reused).or(result_batch.reused.map(|reused| reused.min(rows.origin)));
        let progress =
            Progress { generated, reused: reused.unwrap_or(0), end: result_batch.end, ..Progress::default() };
        if (reused.is_some() || generated > 0 || result_batch.end.is_some()) && self.progress != Some(progress) {
            writer.stage(self.slot_ref, progress);
            self.progress = Some(progress);
        }
        Ok(())
    }
}
