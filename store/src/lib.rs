//! What a server keeps on disk: tenants, keys, added models, the audit log and the usage ledger. Several servers
//! can also keep theirs in step, through a [`SharedStore`].
//!
//! Several processes may have it open. It knows nothing of HTTP or journals, and only a [`ReplyStore`] holds
//! tenants' text.

mod audit;
mod bill;
mod calls;
mod configuration;
mod database;
mod error;
mod keys;
mod ledger;
mod models;
mod owners;
mod repair;
mod replies;
mod schema;
mod secret;
mod shared;
mod spool;
mod tenants;
#[cfg(test)]
mod tests;
mod updates;

pub use bill::{Bill, Outcome, REPEATABLE_SUFFIX, is_repeatable};
pub use calls::{Call, Caller};
pub use configuration::Configuration;
pub use database::{DATABASE_FILE, Store, TENANTS_MARKER};
pub use error::{Error, Result, parse_fields};
pub use keys::Key;
pub use ledger::{Grouping, Month, UsageQuery};
pub use owners::Owner;
pub use replies::{Expiry, IdempotencyKey, KeyState, NewResponse, Part, REPLIES_FILE, ReplyStore, StoredResponse};
pub use secret::KeyDigest;
pub use shared::{
    Address, BucketUsage, InFlight, Lease, LeaseRequest, LeasedElsewhere, SharedStore, TIMEOUT as SHARED_STORE_TIMEOUT,
    Unit,
};
pub use spool::{SPOOL_FILE, Spool};
pub use updates::TenantUpdates;
