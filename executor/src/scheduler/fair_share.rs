//! How much each tenant has been served: the virtual token counter of Sheng et al. (OSDI 2024).

pub const PREFILL_TOKEN_COST: f64 = 1.0;
pub const DECODE_TOKEN_COST: f64 = 2.0;
/// How far a tenant that gets all it asks for may fall behind the others, in token costs at the lowest weight. It
/// bridges the moment between one of its requests and the next, and lets it make up for another's chunk of prompt.
const CREDIT_MAX: f64 = 256.0;
/// Beyond this, the lead of a tenant that has left is forgotten.
const ACCOUNTS_KEPT: usize = 1024;

#[derive(Clone, Default)]
pub struct FairShare(Vec<Account>);

#[derive(Clone)]
pub struct Account {
    tenant: String,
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
    pub fn join(&mut self, tenant: &str, weight: f64, recorded: Option<f64>) -> usize {
        let index = self.0.iter().position(|account| account.tenant == tenant).unwrap_or_else(|| self.open(tenant));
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
        let settled = || self.active().filter(|account| !account.is_returning);
        let lowest_backlogged = settled().filter(|account| account.is_backlogged).map(Account::served).reduce(f64::min);
        let highest = settled().map(Account::served).reduce(f64::max);
        let floor = lowest_backlogged.or(highest).or_else(|| self.0.iter().map(Account::served).reduce(f64::max));
        let lightest = self.active().map(|account| account.weight).fold(f64::INFINITY, f64::min);
        for account in self.0.iter_mut().filter(|account| account.sequences > 0) {
            let credit = if std::mem::take(&mut account.is_returning) { 0.0 } else { CREDIT_MAX / lightest };
            account.served = account.served.max(floor.unwrap_or(0.0) - credit);
        }
    }

    /// The total weight of the tenants that have requests.
    pub fn total_weight(&self) -> f64 {
        self.active().map(|account| account.weight).sum()
    }

    fn active(&self) -> impl Iterator<Item = &Account> {
        self.0.iter().filter(|account| account.sequences > 0)
    }

    fn open(&mut self, tenant: &str) -> usize {
        let (tenant, is_full) = (tenant.into(), self.0.len() >= ACCOUNTS_KEPT);
        let fresh =
            Account { tenant, weight: 1.0, served: 0.0, sequences: 0, is_backlogged: false, is_returning: true };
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
