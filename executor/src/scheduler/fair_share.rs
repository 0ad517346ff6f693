//! How much each tenant has been served: the virtual token counter of Sheng et al. (OSDI 2024).
//!
//! A tenant has an account for each priority, and only accounts of the same priority are compared.

use standfast_journal::Request;

pub const PREFILL_TOKEN_COST: f64 = 1.0;
pub const DECODE_TOKEN_COST: f64 = 2.0;
/// How far a tenant that gets all it asks for may fall behind the others, in token costs at the lowest weight. It
/// bridges the moment between one of its requests and the next, and lets it make up for another's chunk of prompt.
const CREDIT_MAX: f64 = 256.0;
/// Beyond this, the lead of a tenant that has left is forgotten.
const ACCOUNTS_KEPT: usize = 1024;
/// What low-priority work counts for when executors divide a device.
const LOW_PRIORITY_DEVICE_WEIGHT: f64 = 0.01;

#[derive(Clone, Default)]
pub struct FairShare(Vec<Account>);

#[derive(Clone)]
pub struct Account {
    tenant: String,
    is_low_priority: bool,
    /// The weight of its latest request.
    pub weight: f64,
    /// The cost of its tokens, divided by its weight. The lowest goes first.
    pub served: f64,
    pub sequences: usize,
    /// Whether the last step left some of its work undone.
    pub is_backlogged: bool,
    is_returning: bool,
}

impl FairShare {
    /// Returns the account of a new sequence. `recorded` is what the journal shows of its counter.
    pub fn join(&mut self, request: &Request, recorded: Option<f64>) -> usize {
        let &Request { ref tenant, weight, is_low_priority, .. } = request;
        let is_own = |account: &Account| account.tenant == *tenant && account.is_low_priority == is_low_priority;
        let index = self.0.iter().position(is_own).unwrap_or_else(|| self.open(tenant, is_low_priority));
        let account = &mut self.0[index];
        account.is_returning = recorded.is_none() && (account.is_returning || account.sequences == 0);
        (account.weight, account.served) = (weight, account.served.max(recorded.unwrap_or(0.0)));
        account.sequences += 1;
        index
    }

    pub fn leave(&mut self, account: usize) {
        self.0[account].sequences -= 1;
    }

    /// Raises the counters of tenants that have fallen behind. Call it before each step, so that idleness earns no
    /// credit.
    pub fn lift(&mut self) {
        self.lift_within(false);
        self.lift_within(true);
    }

    fn lift_within(&mut self, is_low_priority: bool) {
        let is_peer = |account: &Account| account.is_low_priority == is_low_priority;
        let settled = || self.active(is_low_priority).filter(|account| !account.is_returning);
        let lowest_backlogged = settled().filter(|account| account.is_backlogged).map(Account::served).reduce(f64::min);
        let highest = settled().map(Account::served).reduce(f64::max);
        let highest_ever = || self.0.iter().filter(|account| is_peer(account)).map(Account::served).reduce(f64::max);
        let floor = lowest_backlogged.or(highest).or_else(highest_ever);
        let lightest = self.active(is_low_priority).map(|account| account.weight).fold(f64::INFINITY, f64::min);
        for account in self.0.iter_mut().filter(|account| account.sequences > 0 && is_peer(account)) {
            let credit = if std::mem::take(&mut account.is_returning) { 0.0 } else { CREDIT_MAX / lightest };
            account.served = account.served.max(floor.unwrap_or(0.0) - credit);
        }
    }

    /// The weight with which the executor asks for its device.
    pub fn total_weight(&self) -> f64 {
        self.weight_of(false) + LOW_PRIORITY_DEVICE_WEIGHT * self.weight_of(true)
    }

    /// The total weight of the tenants that have requests of one priority.
    pub fn weight_of(&self, is_low_priority: bool) -> f64 {
        self.active(is_low_priority).map(|account| account.weight).sum()
    }

    fn active(&self, is_low_priority: bool) -> impl Iterator<Item = &Account> {
        self.0.iter().filter(move |account| account.sequences > 0 && account.is_low_priority == is_low_priority)
    }

    fn open(&mut self, tenant: &str, is_low_priority: bool) -> usize {
        let (tenant, is_full) = (tenant.into(), self.0.len() >= ACCOUNTS_KEPT);
        let fresh = Account {
            tenant,
            is_low_priority,
            weight: 1.0,
            served: 0.0,
            sequences: 0,
            is_backlogged: false,
            is_returning: true,
        };
        let idle = (0..self.0.len()).filter(|&index| is_full && self.0[index].sequences == 0);
        match idle.min_by(|&left, &right| self.0[left].served.total_cmp(&self.0[right].served)) {
            Some(index) => {
                self.0[index] = fresh;
                index
            }
            None => {
                self.0.push(fresh);
                self.0.len() - 1
            }
        }
    }
}

impl Account {
    fn served(&self) -> f64 {
        self.served
    }
}

impl std::ops::Index<usize> for FairShare {
    type Output = Account;

    fn index(&self, account: usize) -> &Account {
        &self.0[account]
    }
}

impl std::ops::IndexMut<usize> for FairShare {
    fn index_mut(&mut self, account: usize) -> &mut Account {
        &mut self.0[account]
    }
}
