//! What a batch needs of billing: the room that other requests leave, and the bills that a crash has kept back.

use std::sync::Arc;

use jiff::Timestamp;
use standfast_control::Tenant;
use standfast_store::{Bill, Month};

use super::Billing;
use crate::error::ApiError;

impl Billing {
    /// Whether a request of low priority would leave enough of its tenant's limits to the others.
    pub fn has_spare_room(&self, tenant: &Tenant) -> bool {
        let state = self.state();
        let low_priority = state.in_flight.get(&tenant.name).map_or(0, |open| open.low_priority);
        self.quota(&state, tenant).has_spare_room(low_priority)
    }

    /// Writes those of the `bills` that have not been written, and returns once they are on the disk. Their requests
    /// must have ended. Call it on the main thread.
    pub async fn restore(self: &Arc<Self>, bills: Vec<Bill>) -> Result<(), ApiError> {
        if bills.is_empty() {
            return Ok(());
        }
        self.sync().await;
        self.check_health()?;
        let billing = Arc::clone(self);
        let missing = tokio::task::spawn_blocking(move || billing.open_store()?.unrecorded(bills)).await;
        let month = Month::of(Timestamp::now());
        for bill in missing.map_err(|_| ApiError::Failed)?? {
            self.write(&bill);
            let mut state = self.state();
            if Month::of(bill.time) == month {
                self.usage_state.of(&bill.tenant).add_month_tokens(month.number(), bill.tokens());
            }
            state.note_use(&bill.tenant);
        }
        self.sync().await;
        Ok(())
    }
}
