//! Starts, watches and replaces child processes. It knows nothing of models.

pub mod awake_clock;
pub mod backoff;
pub mod child;
pub mod failover;
pub mod fd_store;
pub mod heartbeat;
pub mod mps_control;
pub mod proc_stat;
pub mod restart;
pub mod role;
pub mod sandbox;
pub mod supervised;
pub mod watchdog;
