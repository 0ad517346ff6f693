//! What one request counts for while it runs, and its bills.

use std::time::Duration;

use jiff::Timestamp;
use standfast_journal::{EarlierRuns, Journal, Request, SlotRef, UsageCounter};
use standfast_store::{Bill, Outcome};

/// A request that counts against its tenant's limits until it is settled.
pub struct Reservation {
    pub(super) id: String,
    pub(super) tenant: String,
    key: String,
    model: String,
    /// Its reply is delivered whole or not at all, and only then has a bill. It does not count for `max_concurrent`
    /// against requests of normal priority.
    pub(super) is_low_priority: bool,
    pub(super) slot_refs: Vec<SlotRef>,
    /// The slot of each prompt's first choice, which pays for the prompt.
    prompt_slots: Vec<SlotRef>,
    /// For an embedding model, the number of tokens in each input.
    inputs: Vec<usize>,
    pub(super) prompt_tokens: u32,
    /// What it counts for in the limit for a minute, and in the month's budget.
    pub(super) counted_tokens: u64,
    pub(super) reserved_tokens: u64,
    /// Without `max_tokens`, it reserves tokens only as they are generated.
    pub(super) grows: bool,
    /// What an earlier gateway has billed, if that died just before or just after it recorded the reply's end.
    pub(super) billed_tokens: Option<u64>,
    pub(super) earlier_runs: EarlierRuns,
    /// What the reply says of the prefix cache, if an earlier run has fixed that.
    pub cached_tokens: Option<u32>,
    /// The tokens that had been sent at the last partial bill.
    pub(super) partial_bill_tokens: Option<u32>,
    /// Since when it has waited for a lease from the shared store, and whether that wait has timed out.
    pub(super) waiting_since: Option<Duration>,
    pub(super) has_timed_out: bool,
    /// The shared store has said once that the budget is spent.
    pub(super) was_refused: bool,
    /// It is set when the reply ends. A request that is settled without one has lost its client.
    pub(super) outcome: Option<Outcome>,
}

impl Reservation {
    pub(super) fn new(choices: &[(&Request, SlotRef)], journal: &Journal, model: &str) -> Self {
        let prompt_slots: Vec<_> =
            choices.iter().filter(|(request, _)| !request.repeats_prompt).map(|&(_, slot_ref)| slot_ref).collect();
        let prompt_tokens: u64 = prompt_slots.iter().map(|slot_ref| journal.prompt_len(slot_ref.slot) as u64).sum();
        let reserved = |&(request, slot_ref): &(&Request, SlotRef)| {
            journal.usage_counter(slot_ref, UsageCounter::Reserved).map_or(request.max_tokens as u64, u64::from)
        };
        let (request, first) = choices[0];
        let billed_tokens = journal.usage_counter(first, UsageCounter::Billed).map(u64::from);
        let counted_tokens = match billed_tokens {
            Some(_) => {
                journal.usage_counter(first, UsageCounter::Read).map_or(0, |read| prompt_tokens + u64::from(read))
            }
            None => prompt_tokens + choices.iter().map(|(request, _)| request.reserved_tokens).sum::<u64>(),
        };
        Self {
            id: request.id.clone(),
            tenant: request.tenant.clone(),
            key: request.key_id.clone(),
            model: model.into(),
            is_low_priority: request.is_low_priority,
            slot_refs: choices.iter().map(|&(_, slot_ref)| slot_ref).collect(),
            prompt_slots,
            inputs: request.inputs.clone(),
            prompt_tokens: prompt_tokens as u32,
            counted_tokens,
            reserved_tokens: prompt_tokens + choices.iter().map(reserved).sum::<u64>(),
            grows: journal.usage_counter(first, UsageCounter::Reserved).is_some(),
            billed_tokens,
            earlier_runs: request.earlier_runs.unwrap_or_default(),
            cached_tokens: None,
            partial_bill_tokens: None,
            waiting_since: None,
            has_timed_out: false,
            was_refused: false,
            outcome: None,
        }
    }

    /// Only a failure replaces an earlier outcome.
    pub fn set_outcome(&mut self, outcome: Outcome) {
        self.outcome = self.outcome.filter(|_| outcome != Outcome::Failed).or(Some(outcome));
    }

    pub fn is_complete(&self) -> bool {
        self.outcome == Some(Outcome::Complete)
    }

    /// A further reader may still get the whole reply.
    pub fn reopen(&mut self) {
        self.outcome = self.outcome.filter(|_| self.is_complete());
    }

    /// What the month's tokens have for this request so far.
    pub(super) fn month_tokens(&self) -> u64 {
        self.billed_tokens.unwrap_or(self.earlier_runs.counted_tokens)
    }

    /// The tokens that need no room in the budget.
    pub(super) fn paid_tokens(&self) -> u64 {
        self.billed_tokens.unwrap_or(0).max(self.earlier_runs.paid_tokens)
    }

    pub fn complete_bill(&self, journal: &Journal) -> Option<Bill> {
        self.bill(Outcome::Complete, journal, Timestamp::now()).map(|(bill, _)| bill)
    }

    pub(super) fn is_billed(&self) -> bool {
        self.billed_tokens.is_some()
    }

    /// What it holds of the budget, beyond what is billed.
    pub(super) fn held_tokens(&self) -> u64 {
        self.reserved_tokens.saturating_sub(self.paid_tokens())
    }

    /// The held tokens that are reserved for `max_tokens`, and so may be given back.
    pub(super) fn tentative_tokens(&self) -> u64 {
        if self.grows { 0 } else { self.held_tokens() }
    }

    /// Returns its bill, and all the tokens that were computed for it. `None` if it has never left the queue.
    pub(super) fn bill(&self, outcome: Outcome, journal: &Journal, time: Timestamp) -> Option<(Bill, u64)> {
        let [read, sent] = [UsageCounter::Read, UsageCounter::Sent]
            .map(|usage_counter| journal.usage_counter(self.slot_refs[0], usage_counter));
        let (read, (prompt, cached)) = (read.max(sent)?, self.prompt_usage(outcome, journal));
        let (prompt_tokens, completion_tokens) = match outcome {
            Outcome::Complete | Outcome::HungUp => (prompt, read),
            Outcome::Failed | Outcome::Running => sent.map_or((0, 0), |sent| (prompt, sent)),
        };
        let [id, tenant, key, model] = [&self.id, &self.tenant, &self.key, &self.model].map(String::clone);
        let cached_tokens = self.cached_tokens.unwrap_or(cached).min(prompt_tokens);
        let bill = Bill { id, time, tenant, key, model, outcome, prompt_tokens, cached_tokens, completion_tokens };
        Some((bill, u64::from(prompt) + u64::from(read)))
    }

    pub(super) fn log_end(&self, outcome: Outcome, bill: Option<&Bill>) {
        let Self { id, tenant, key, model, .. } = self;
        let (prompt_tokens, completion_tokens) =
            bill.map_or((0, 0), |bill| (bill.prompt_tokens, bill.completion_tokens));
        tracing::info!(id, tenant, key, model, %outcome, prompt_tokens, completion_tokens, "a request has ended");
    }

    /// Prompt tokens, and the cached ones among them. A reply that is cut short pays for no prompt or input that was
    /// still waiting.
    fn prompt_usage(&self, outcome: Outcome, journal: &Journal) -> (u32, u32) {
        let (mut begun, mut cached) = (0, 0);
        for SlotRef { slot, .. } in &self.prompt_slots {
            let Some(progress) = journal.progress(*slot) else { continue };
            begun += if self.inputs.is_empty() {
                journal.prompt_len(*slot)
            } else {
                self.inputs.iter().take(progress.generated).sum()
            };
            cached += progress.reused;
        }
        // Whatever was sent came from a prompt, even if its slot has been damaged since.
        let is_whole = outcome == Outcome::Complete || outcome != Outcome::HungUp && self.prompt_slots.len() == 1;
        (if is_whole { self.prompt_tokens } else { (begun as u32).min(self.prompt_tokens) }, cached as u32)
    }
}
