//! With a shared store, a server spends a tenant's budget only within its lease, which it takes ahead of need.
//!
//! A ceiling is lowered here before the store hears of it, and raised only after the store has granted it. So the
//! servers' ceilings never add up to more than the budget, whichever of them dies or is cut off.

use std::collections::{HashMap, HashSet};
use std::sync::MutexGuard;
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use standfast_control::Tenant;
use standfast_ipc::monotonic_now;
use standfast_store::{Lease, LeaseRequest, LeasedElsewhere, Month, Result, SharedStore};
use tokio::sync::watch;

use super::quota::{SHORT_WAIT, TokenEstimate};
use super::{Billing, State, lock};
use crate::error::{ApiError, Limit};

/// A server leases this fraction of the remaining budget ahead of need, about a day's worth of a month.
const SPARE_DIVISOR: u64 = 32;
/// It leases at least this many tokens ahead, unless that is more than half of its even share.
const SPARE_TOKENS_MIN: u64 = 2048;
/// How long a request waits for a lease. Other servers need one round of syncing to give some of theirs back.
const LEASE_TIMEOUT: Duration = Duration::from_secs(3);
const RENEWAL_PAUSE: Duration = Duration::from_millis(10);
const PAGE_TENANTS: usize = 1000;
/// The databases' integers are signed, and the sums over all servers must fit them.
const BUDGET_MAX: u64 = 1 << 52;

#[derive(Default)]
pub struct Leases {
    held: HashMap<String, HeldLease>,
    /// The tenants whose usage has changed since it was last reported to the store.
    changed: HashSet<String>,
    /// For each tenant, the fewest tokens that a request is waiting for.
    wanted: HashMap<String, u64>,
    is_store_down: bool,
}

struct HeldLease {
    month: Month,
    lease: Lease,
    /// What the other servers had billed and reserved, and when the store was asked.
    used_elsewhere: u64,
    asked: Duration,
}

pub enum Shortage {
    /// There may be room soon.
    Pending,
    Spent,
    /// The rest is leased to a server that does not give it back.
    Withheld,
    NoAnswer,
}

impl Billing {
    /// Checks the limits, and waits for a lease if need be. While the guard is held, no lease is lowered.
    pub async fn admit(
        &self,
        tenant: &Tenant,
        estimate: TokenEstimate,
        paid_tokens: u64,
    ) -> std::result::Result<MutexGuard<'_, ()>, ApiError> {
        let (since, mut updates) = (monotonic_now(), self.lease_updates());
        loop {
            if let Some(admitting) = self.try_admit(tenant, estimate, paid_tokens, since)? {
                return Ok(admitting);
            }
            let _ = tokio::time::timeout(SHORT_WAIT, updates.changed()).await;
        }
    }

    /// It changes when the store has answered for some leases, or has failed to.
    pub fn lease_updates(&self) -> watch::Receiver<()> {
        self.lease_updates.subscribe()
    }

    fn try_admit(
        &self,
        tenant: &Tenant,
        estimate: TokenEstimate,
        paid_tokens: u64,
        since: Duration,
    ) -> std::result::Result<Option<MutexGuard<'_, ()>>, ApiError> {
        let admitting = lock(&self.admitting);
        self.check_repeat(tenant, estimate, paid_tokens)?;
        let tokens = estimate.certain_tokens.saturating_sub(paid_tokens);
        let Some(budget) = tenant.tokens_per_month else { return Ok(Some(admitting)) };
        let (mut state, month) = (self.state(), Month::of(Timestamp::now()));
        if self.lease_left(&state, tenant, month) >= tokens {
            return Ok(Some(admitting));
        }
        let is_store_down = state.leases.as_ref().is_some_and(|leases| leases.is_store_down);
        match self.ask_for_lease(&mut state, tenant, month, tokens, since) {
            Shortage::Pending if !is_store_down => Ok(None),
            Shortage::Spent | Shortage::Withheld => {
                let headers = self.quota(&state, tenant).headers();
                Err(ApiError::Limited { limit: Limit::Budget(budget.get()), wait: SHORT_WAIT, headers })
            }
            _ => Err(ApiError::Store("this server needs the shared store to spend more of the month's budget".into())),
        }
    }

    /// What this server may still reserve.
    pub(super) fn lease_left(&self, state: &State, tenant: &Tenant, month: Month) -> u64 {
        let Some((leases, budget)) = state.leases.as_ref().zip(budget(tenant)) else { return u64::MAX };
        leases.ceiling(&tenant.name, month, budget).saturating_sub(self.used(state, &tenant.name, month))
    }

    /// Asks for a lease of `tokens` more, for which a request has been waiting since `since`.
    pub(super) fn ask_for_lease(
        &self,
        state: &mut State,
        tenant: &Tenant,
        month: Month,
        tokens: u64,
        since: Duration,
    ) -> Shortage {
        let needed = self.used(state, &tenant.name, month) + tokens;
        let Some((leases, budget)) = state.leases.as_mut().zip(budget(tenant)) else { return Shortage::Spent };
        let answer = leases.held.get(&tenant.name).filter(|held| held.month == month && held.asked > since);
        let has_timed_out = monotonic_now().saturating_sub(since) > LEASE_TIMEOUT;
        match answer {
            Some(held) if needed + held.used_elsewhere > budget => return Shortage::Spent,
            Some(_) if has_timed_out && !leases.is_store_down => return Shortage::Withheld,
            _ if has_timed_out => return Shortage::NoAnswer,
            _ => {}
        }
        leases.wanted.entry(tenant.name.clone()).and_modify(|least| *least = tokens.min(*least)).or_insert(tokens);
        leases.note_change(&tenant.name);
        self.lease_wanted.notify_one();
        Shortage::Pending
    }

    fn used(&self, state: &State, tenant: &str, month: Month) -> u64 {
        let reserved = state.in_flight.get(tenant).map_or(0, |in_flight| in_flight.tokens);
        self.usage_state.of(tenant).month_here(month.number()) + reserved
    }
}

/// The methods that the store sync calls.
impl Billing {
    pub(super) fn load_leases(&self) -> Result<()> {
        let month = Month::of(Timestamp::now());
        let held = |(tenant, lease)| (tenant, HeldLease { month, lease, used_elsewhere: 0, asked: Duration::ZERO });
        let saved = self.open_store()?.leases(month)?;
        self.with_leases(|leases| leases.held.extend(saved.into_iter().map(held)));
        self.lease_updates.send_replace(());
        Ok(())
    }

    /// Whether the last attempt to reach the shared store has failed.
    pub fn is_store_down(&self) -> bool {
        self.state().leases.as_ref().is_some_and(|leases| leases.is_store_down)
    }

    pub(super) fn note_store_down(&self) {
        self.with_leases(|leases| leases.is_store_down = true);
        self.lease_updates.send_replace(());
    }

    /// Call it once in each round. After a new connection, and in a new month, it reviews every lease.
    pub(super) fn review_leases(&self, shared: &mut SharedStore, reviewed: &mut Option<Month>) -> Result<()> {
        let month = Month::of(Timestamp::now());
        let is_first = reviewed.replace(month) != Some(month);
        let due = if is_first { shared.leased_tenants(month) } else { shared.wanted_leases(month) }?;
        self.with_leases(|leases| {
            leases.is_store_down = false;
            leases.changed.extend(due);
            leases.changed.extend(leases.held.keys().filter(|_| is_first).cloned());
        });
        self.renew_leases(shared)
    }

    /// Spends the pause between two rounds renewing the leases that requests wait for.
    pub(super) fn renew_leases_for(&self, shared: &mut SharedStore, pause: Duration) -> Result<()> {
        let end = Instant::now() + pause;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let is_idle = |state: &mut State| state.leases.as_ref().is_none_or(|leases| leases.wanted.is_empty());
            if self.lease_wanted.wait_timeout_while(self.state(), left, is_idle).is_ok_and(|(_, wait)| wait.timed_out())
            {
                break;
            }
            self.renew_leases(shared)?;
            thread::sleep(RENEWAL_PAUSE);
        }
        Ok(())
    }

    fn renew_leases(&self, shared: &SharedStore) -> Result<()> {
        let (month, asked) = (Month::of(Timestamp::now()), monotonic_now());
        let take = |leases: &mut Leases| (std::mem::take(&mut leases.changed), std::mem::take(&mut leases.wanted));
        let (changed, wanted) = self.with_leases(take).unwrap_or_default();
        let with_budget = |name: String| Some(budget(&*self.auth.tenant(&name)?)?).map(|budget| (name, budget));
        let budgets: HashMap<_, _> = changed.into_iter().filter_map(with_budget).collect();
        for page in Vec::from_iter(budgets.keys()).chunks(PAGE_TENANTS) {
            let others = shared.leased_elsewhere(month, page)?;
            let (mut requests, mut lowered) = (Vec::new(), Vec::new());
            for others in &others {
                let (tenant, _admitting, mut state) = (&others.tenant, lock(&self.admitting), self.state());
                let (budget, used) = (budgets[tenant], self.used(&state, tenant, month));
                let Some(leases) = &mut state.leases else { continue };
                let ceiling = leases.ceiling(tenant, month, budget);
                let request = plan(budget, used, wanted.get(tenant).copied().unwrap_or(0), ceiling, others);
                let lease = Lease { budget, ceiling: ceiling.min(request.ceiling) };
                leases.held.insert(tenant.clone(), HeldLease { month, lease, used_elsewhere: others.used, asked });
                lowered.push((tenant.clone(), lease));
                requests.push(request);
            }
            shared.replica().save_leases(month, &lowered)?;
            let mut granted = Vec::new();
            for (tenant, ceiling) in shared.lease(month, &requests)? {
                let lease = Lease { budget: budgets[&tenant], ceiling };
                let _admitting = lock(&self.admitting);
                self.with_leases(|leases| leases.held.get_mut(&tenant).map(|held| held.lease = lease));
                granted.push((tenant, lease));
            }
            self.lease_updates.send_replace(());
            shared.replica().save_leases(month, &granted)?;
        }
        Ok(())
    }

    fn with_leases<T>(&self, work: impl FnOnce(&mut Leases) -> T) -> Option<T> {
        self.state().leases.as_mut().map(work)
    }
}

impl Leases {
    pub fn note_change(&mut self, tenant: &str) {
        if !self.changed.contains(tenant) {
            self.changed.insert(tenant.into());
        }
    }

    fn ceiling(&self, tenant: &str, month: Month, budget: u64) -> u64 {
        let held = self.held.get(tenant).filter(|held| held.month == month && held.lease.budget <= budget);
        held.map_or(0, |held| held.lease.ceiling)
    }
}

fn budget(tenant: &Tenant) -> Option<u64> {
    tenant.tokens_per_month.map(|budget| budget.get().min(BUDGET_MAX))
}

/// Decides what to ask of the store. Each server's spare part shrinks with what all servers need, so a request that
/// fits the budget gets its room once the others have synced.
fn plan(budget: u64, used: u64, wanted: u64, ceiling: u64, others: &LeasedElsewhere) -> LeaseRequest {
    let needed = if used + wanted + others.used <= budget { used + wanted } else { used };
    let free = budget.saturating_sub(needed + others.needed);
    let spare = (free / SPARE_DIVISOR).max(SPARE_TOKENS_MIN).min(free / (2 * (others.servers + 1)));
    // It asks for all that it needs or none of it. Two servers that each held a part would both wait for ever.
    let aim = if needed + others.ceiling <= budget { needed } else { used } + spare;
    let may_keep = !others.is_wanted && (aim..=aim + spare).contains(&ceiling);
    let (tenant, version) = (others.tenant.clone(), others.version);
    LeaseRequest { tenant, budget, used, needed, ceiling: if may_keep { ceiling } else { aim }, version }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Clone, Copy, Default)]
    struct Server {
        used: u64,
        needed: u64,
        ceiling: u64,
    }

    /// One renewal, with the store's part.
    fn renew(servers: &mut [Server], own: usize, budget: u64, wanted: u64) {
        let mut others = LeasedElsewhere::default();
        for (_, server) in servers.iter().enumerate().filter(|&(index, _)| index != own) {
            others.servers += 1;
            others.used += server.used;
            others.needed += server.needed.max(server.used);
            others.ceiling += server.ceiling;
            others.is_wanted |= server.needed > server.ceiling;
        }
        let Server { used, ceiling, .. } = servers[own];
        let request = plan(budget, used, wanted, ceiling, &others);
        servers[own] = Server { used, needed: request.needed, ceiling: request.ceiling.min(budget - others.ceiling) };
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_request_that_fits_the_budget_gets_its_room_after_one_round_of_the_others(
            count in 1..50usize,
            budget in 1..1_000_000u64,
            asks in prop::collection::vec((0..50usize, 0..=110u64), 1..40),
        ) {
            let mut servers = vec![Server::default(); count];
            for (own, percent) in asks.into_iter().map(|(own, percent)| (own % count, percent)) {
                let left = budget - servers.iter().map(|server| server.used).sum::<u64>();
                let wanted = (left * percent.pow(4) / 100u64.pow(4)).max(1);
                renew(&mut servers, own, budget, wanted);
                if servers[own].needed > servers[own].ceiling {
                    (0..count).filter(|&other| other != own).for_each(|other| renew(&mut servers, other, budget, 0));
                    renew(&mut servers, own, budget, wanted);
                }
                let has_room = servers[own].used + wanted <= servers[own].ceiling;
                prop_assert_eq!(has_room, wanted <= left);
                servers[own].used += if has_room { wanted } else { 0 };
                prop_assert!(servers.iter().all(|server| server.used <= server.ceiling));
            }
        }
    }
}
