//! The shared record of one executor's requests. It is the truth: all that a process knows of them derives from it.
//!
//! A request lives in a numbered *slot*. The gateway writes what was asked ([`Journal`]), the executor writes how far
//! it has come ([`Writer`]), and no field has two writers. Readers check every length and index that they find,
//! and what they rely on has a checksum, because any process that maps it may have gone wrong.

mod blame;
mod dims;
mod heartbeat;
mod held_states;
mod journal;
mod kv_validity;
mod layout;
mod migration;
mod pages;
#[allow(unsafe_code)]
mod records;
mod remote;
mod request;
mod share_table;
mod states;
#[cfg(test)]
mod tests;
mod usage;
mod usage_state;
mod writer;

pub use dims::{Extent, INPUT_TOKENS_MAX, INPUTS_MAX, JournalDims, TOP_LOGPROBS_MAX};
pub use heartbeat::Heartbeat;
pub use held_states::{HeldStates, STATE_SLOTS_MAX};
pub use journal::{Damaged, Journal};
pub use layout::{REQUEST_BYTES_MAX, WRITER_THREADS_MAX};
pub use migration::{MigrationStage, MigrationState};
pub use pages::PrefixHash;
pub use records::Counters;
pub use remote::{Assignment, ResultBatch, Rows, numerics_digest};
pub use request::{EarlierRuns, EndReason, Progress, Request, RequestNumber, SlotRef, UsageCounter};
pub use share_table::{ShareSlot, ShareTable};
pub use standfast_control::Paging;
pub use standfast_sampling::SamplingParams;
pub use usage_state::{SpoolHeader, TenantUsage, TokenBucket, UsageState};
pub use writer::{Fenced, Writer};
