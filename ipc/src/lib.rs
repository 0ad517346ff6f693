//! What Linux offers processes that must outlive each other: shared memory, leases, bells and links.
//!
//! This crate knows nothing of models or requests.

mod bell;
#[allow(unsafe_code)]
mod heap;
#[allow(unsafe_code)]
mod lease;
mod link;
#[allow(unsafe_code)]
mod mapping;
mod memory;

use std::time::Duration;

pub use bell::Bell;
pub use heap::trim_heap;
pub use lease::Lease;
pub use link::{Handles, Link};
pub use mapping::{Draft, HUGE_PAGE_BYTES, Record, SealedBytes, SharedBytes};
pub use memory::SharedMemory;

/// A clock reading that, unlike an `Instant`, another process can compare with its own.
pub fn monotonic_now() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
