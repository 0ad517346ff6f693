//! NVIDIA's Multi-Process Service, which lets several executors run on one GPU at once.
//!
//! A fatal fault reaches every client of an MPS server, so a GPU that needs MPS has two *fault domains*, each with its
//! own server. The active executors are in one and their standbys in the other. After a fault all of them fail over,
//! and the emptied domain gets a new server.
//!
//! `policy/` makes the decisions, and `driver.rs` connects it to the real processes.

mod driver;
pub mod logs;
pub mod manager;
pub mod manager_handle;
pub mod policy;
pub mod private;
