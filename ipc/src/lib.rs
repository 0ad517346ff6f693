//! What Linux offers processes that must outlive each other: shared memory, leases, notifiers, links and keeper
//! channels.
//!
//! This crate knows nothing of models or requests.

#[allow(unsafe_code)]
mod accept;
mod connection;
#[allow(unsafe_code)]
mod crash_record;
mod handles;
#[allow(unsafe_code)]
mod heap;
mod keeper_channel;
#[allow(unsafe_code)]
mod lease;
mod link;
mod log;
#[allow(unsafe_code)]
mod mapping;
mod memory;
mod notifier;
#[allow(unsafe_code)]
mod signals;
#[allow(unsafe_code)]
mod socket;
mod socket_dir;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use connection::{CONNECTION_LOG_BYTES, Connection, make_room_for_connections};
pub use crash_record::{CrashRecord, exit_failing, thread_id};
pub use handles::{Handles, NamedFd, UNNAMED};
pub use heap::trim_heap;
pub use keeper_channel::{
    AdoptionReply, ChannelEvent, KeeperChannel, KeeperMessage, SOCKET_DIR_HANDLE, SOCKET_HANDLE, STDERR_HANDLE,
    StoredFds,
};
pub use lease::Lease;
pub use link::Link;
pub use log::{dropped_log_lines, flush_log, on_dropped_log_lines, queue_log, write_log};
pub use mapping::{HUGE_PAGE_BYTES, Record, SealedBytes, SharedBytes, UnsealedBytes};
pub use memory::SharedMemory;
pub use notifier::Notifier;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, clock_gettime};
pub use signals::hold_signals;
pub use socket::{listener_pid, tcp_positions};
pub use socket_dir::{SocketDir, SocketListener};

/// A clock reading that, unlike an `Instant`, another process can compare with its own.
pub fn monotonic_now() -> Duration {
    read_clock(ClockId::Monotonic)
}

/// The processor time that the calling thread has used.
pub fn thread_time() -> Duration {
    read_clock(ClockId::ThreadCPUTime)
}

fn read_clock(clock: ClockId) -> Duration {
    let now = clock_gettime(clock);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// `Duration::MAX` waits for ever. A pidfd is readable once its process has ended.
pub fn is_readable_within(handle: BorrowedFd<'_>, timeout: Duration) -> io::Result<bool> {
    let timeout = timeout.try_into().ok();
    Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&handle, PollFlags::IN)], timeout.as_ref()))? > 0)
}
