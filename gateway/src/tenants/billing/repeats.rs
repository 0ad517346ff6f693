//! Requests that have run before. A further run counts in full against the limits for a minute, since it takes the same
//! work, but the budget counts only what it adds to the one bill.

use std::sync::Arc;

use standfast_control::Tenant;
use standfast_store::Bill;

use super::{Billing, TokenEstimate};
use crate::error::ApiError;

impl Billing {
    /// The bill that this server has for a request. It is part of the month's tokens unless the request is open.
    pub async fn earlier_bill(&self, id: &str) -> Result<Option<Bill>, ApiError> {
        let (turn, flusher, id) =
            (Arc::clone(&self.lookups).lock_owned().await, Arc::clone(&self.flusher), id.to_owned());
        let look = move || {
            let _turn = turn;
            flusher.bill_of(&id)
        };
        Ok(tokio::task::spawn_blocking(look).await.map_err(|_| ApiError::Failed)??)
    }

    /// `paid_tokens` need no room in the budget.
    pub(super) fn check_repeat(
        &self,
        tenant: &Tenant,
        estimate: TokenEstimate,
        paid_tokens: u64,
    ) -> Result<(), ApiError> {
        self.check_health().map_err(|_| ApiError::Overloaded("the server cannot record usage at present"))?;
        self.quota(&self.state(), tenant).check(estimate, paid_tokens)
    }

    /// Checks the one limit that holds even for a request that is running or paid for.
    pub fn check_rate(&self, tenant: &Tenant) -> Result<(), ApiError> {
        self.quota(&self.state(), tenant).check_rate()
    }
}
