//! What the executor does as a process, around its step loop.

pub mod interruption;
pub mod kv_mapping;
mod migration;
mod shutdown;
mod time_slices;

use std::thread;

pub use migration::MigrationHook;
pub use shutdown::ShutdownGuard;
pub use time_slices::TimeSlicer;

/// For warming up, so that it delays neither a takeover nor the executor that is at work.
pub fn in_background(work: impl FnOnce() + Send + 'static) {
    thread::spawn(move || {
        // On Linux this lowers the priority of the calling thread alone.
        let _ = rustix::process::nice(19);
        work();
    });
}
