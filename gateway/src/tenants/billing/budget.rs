//! A reply without `max_tokens` reserves its tenant's budget as it grows.
//!
//! Each choice holds one token more than its reader has been shown. So when the budget has no further one, that can
//! still go out as the last. The counts lie in the slots, and a successor ends the reply at the same place.
//!
//! It ends with `length` only if the budget is really spent. While another request's `max_tokens` holds the rest, the
//! executor goes on and the reader waits.

use std::time::Duration;

use jiff::Timestamp;
use standfast_control::Tenant;
use standfast_ipc::monotonic_now;
use standfast_journal::{EndReason, Journal, Progress, SlotRef, UsageCounter};
use standfast_store::Month;

use super::leases::Shortage;
use super::reservation::Reservation;
use super::{Billing, State};

/// For a tenant without a budget, a reply reserves this far ahead, which spares most steps the lookup.
const UNLIMITED_STEP_TOKENS: u32 = 256;
/// Long enough for two servers to sync with the store, so that this one learns of the other's requests.
const RECHECK_PAUSE: Duration = Duration::from_secs(1);

impl Billing {
    /// Shrinks a new request's reservation from its whole context to its prompt and one token for each choice.
    pub fn reserve_as_it_grows(&self, reservation: &mut Reservation, journal: &Journal) {
        reservation
            .slot_refs
            .iter()
            .for_each(|&slot_ref| journal.set_usage_counter(slot_ref, UsageCounter::Reserved, Some(1)));
        let tokens = u64::from(reservation.prompt_tokens) + reservation.slot_refs.len() as u64;
        self.state().reserve(reservation, tokens);
    }

    /// Returns as much of a choice's progress as the budget covers.
    pub fn within_budget(
        &self,
        reservation: &mut Reservation,
        journal: &Journal,
        slot_ref: SlotRef,
        progress: Progress,
    ) -> Progress {
        let Some(mut reserved) = journal.usage_counter(slot_ref, UsageCounter::Reserved) else { return progress };
        let wanted = (progress.generated + usize::from(progress.end.is_none())) as u32;
        if wanted > reserved
            && journal.usage_counter(slot_ref, UsageCounter::Cut).is_none()
            && !reservation.has_timed_out
        {
            let (granted, shortage) = self.grow(reservation, wanted - reserved);
            reserved += granted;
            journal.set_usage_counter(slot_ref, UsageCounter::Reserved, Some(reserved));
            match shortage {
                Some(Shortage::Spent) => journal.set_usage_counter(slot_ref, UsageCounter::Cut, Some(reserved)),
                Some(Shortage::Withheld | Shortage::NoAnswer) => reservation.has_timed_out = true,
                Some(Shortage::Pending) | None => {}
            }
        }
        match journal.usage_counter(slot_ref, UsageCounter::Cut).map(|cut| cut as usize) {
            Some(cut) if progress.generated >= cut => {
                journal.halt(slot_ref.slot);
                Progress { generated: cut, end: Some(EndReason::Length), ..progress }
            }
            _ if wanted <= reserved => progress,
            _ => {
                let end = reservation.has_timed_out.then_some(EndReason::Failed);
                Progress { generated: (reserved as usize).saturating_sub(1), end, ..progress }
            }
        }
    }

    /// Reserves as many of `tokens` as there is room for.
    fn grow(&self, reservation: &mut Reservation, tokens: u32) -> (u32, Option<Shortage>) {
        let tenant = self.auth.tenant(&reservation.tenant).filter(|tenant| tenant.tokens_per_month.is_some());
        let mut state = self.state();
        let Some(tenant) = tenant else {
            let granted = tokens + UNLIMITED_STEP_TOKENS;
            state.reserve(reservation, reservation.reserved_tokens + u64::from(granted));
            return (granted, None);
        };
        let (quota, month) = (self.quota(&state, &tenant), Month::of(Timestamp::now()));
        let (left, leased) =
            (quota.budget_left().saturating_sub(quota.in_flight.tokens), self.lease_left(&state, &tenant, month));
        let paid = reservation.paid_tokens().saturating_sub(reservation.reserved_tokens);
        let (left, leased) = (left.saturating_add(paid), leased.saturating_add(paid));
        let granted = u64::from(tokens).min(left).min(leased);
        state.reserve(reservation, reservation.reserved_tokens + granted);
        if granted > 0 {
            (reservation.waiting_since, reservation.was_refused) = (None, false);
        }
        let shortage = match granted {
            _ if granted == u64::from(tokens) => None,
            _ if granted < left => Some(self.await_lease(&mut state, reservation, &tenant, month)),
            _ => {
                reservation.waiting_since = None;
                Some(if state.has_tentative_tokens(&tenant.name) { Shortage::Pending } else { Shortage::Spent })
            }
        };
        (granted as u32, shortage)
    }

    /// The store counts what other servers have reserved as spent. So its refusal is final only if it comes twice, and
    /// no known request could still give tokens back.
    fn await_lease(&self, state: &mut State, reservation: &mut Reservation, tenant: &Tenant, month: Month) -> Shortage {
        let now = monotonic_now();
        let since = *reservation.waiting_since.get_or_insert(now);
        let shortage = if now < since { Shortage::Pending } else { self.ask_for_lease(state, tenant, month, 1, since) };
        let is_firm = !state.has_tentative_tokens(&tenant.name);
        if !matches!(shortage, Shortage::Spent) || is_firm && reservation.was_refused {
            return shortage;
        }
        (reservation.waiting_since, reservation.was_refused) = (Some(now + RECHECK_PAUSE), is_firm);
        Shortage::Pending
    }
}
