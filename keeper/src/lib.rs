//! The keeper: it holds every handle and socket, and starts, watches and replaces the other processes.
//!
//! It never parses a request or a checkpoint, and never loads the CUDA driver.
//!
//! | To change | Go to |
//! |---|---|
//! | A reason to restart an executor or a gateway | `process/restart.rs` |
//! | Failover, backoff and crash loops | `process/failover/`, `process/backoff.rs` |
//! | What counts as a hang | `process/watchdog.rs` |
//! | Which model instances there are | `instances/reconcile/`; the steps are in `changes/` |
//! | The size of KV pools and batches | `instances/sizing.rs`, `instances/kv_resizing.rs`, `instances/batch_sizing.rs` |
//! | MPS and GPU faults | `gpu/mps/policy/` |
//! | Moves, wake-ups and growing KV pools | `supervisor/memory_jobs/` |
//! | Recovery from a keeper's crash, and upgrades | `handover/`, `supervisor/adoption.rs` |
//!
//! Imports point one way: `startup` and `launcher`, then `changes`, `supervisor`, `gpu`, `instances`, `handover`,
//! `state_dir`, `hardware` and `process`.

mod acceptor;
mod banner;
mod changes;
mod doctor;
mod gpu;
mod handover;
mod hardware;
mod instances;
mod launcher;
mod process;
mod settings;
mod startup;
mod state_dir;
mod supervisor;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
pub use doctor::{Verdict, examine};
pub use gpu::mps::manager::run_mps_manager;
pub use gpu::mps::private::PrivateMps;
pub use handover::relaunch::relaunch_when_orphaned;
pub use handover::upgrade::request_upgrade;
pub use hardware::probe::{check_health, find_gpu};
pub use settings::{CompatibilityKey, ReadSettings, Settings};
pub use state_dir::default_path::locate;
pub use state_dir::{ADMIN_URL_FILE, TOKEN_FILE, is_in_use};

use self::handover::launcher_protocol::{DETACHED_ROLE, KEEPER_ROLE, ROLE_VARIABLE};

/// Serves until SIGINT or SIGTERM, then drains. No child and no shared memory outlives this call.
///
/// The process that the user starts is the launcher, which runs the same command as its keeper. `state_dir` is where
/// the flags alone would put that directory, for when the configuration file cannot be read.
pub fn run(read_settings: ReadSettings, state_dir: Option<PathBuf>) -> Result<ExitCode> {
    let role = env::var(ROLE_VARIABLE).unwrap_or_default();
    if !role.is_empty() {
        // It would otherwise be listed under the number of the descriptor that started it.
        let _ = rustix::thread::set_name(c"standfast");
    }
    match &*role {
        KEEPER_ROLE => startup::run(read_settings),
        DETACHED_ROLE => launcher::run_detached(),
        _ => launcher::run(read_settings, state_dir),
    }
}
