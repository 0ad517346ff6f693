//! What makes two runs of one body the same request.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use standfast_store::REPEATABLE_SUFFIX;

/// A request that has one is repeatable: each run gives the same reply, and all runs have one bill.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// It must be unique among all tenants' requests.
    pub number: u128,
    /// For a body that has none.
    pub seed: u64,
    pub created_unix_s: u64,
}

impl Identity {
    pub fn fresh() -> Self {
        Self { number: fresh_number(), seed: fastrand::u64(..), created_unix_s: Timestamp::now().as_second() as u64 }
    }

    pub fn id(&self, prefix: &str) -> String {
        format!("{prefix}{:032x}{REPEATABLE_SUFFIX}", self.number)
    }
}

/// The time comes first, so that the ledger's index grows at its end, and a commit writes few pages.
pub(super) fn fresh_number() -> u128 {
    (Timestamp::now().as_millisecond() as u128) << 80 | fastrand::u128(..1 << 80)
}
