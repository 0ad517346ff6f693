//! What the keeper and its children say to each other. Only data: nothing here does any I/O.
//!
//! Each message names the handles that travel with it, in their order.

mod settings;
mod status;

use std::time::Duration;

use serde::{Deserialize, Serialize};
pub use settings::{Limits, Tenant};
pub use status::{ModelStatus, Process, Recovery, Role, Status};

/// A loader's one order.
#[derive(Debug, Serialize, Deserialize)]
pub struct LoadOrder {
    pub source: String,
    pub memory_available_bytes: u64,
}

/// An executor's one order. Handles: weights, model, KV, journal, request bell, token bell, core board.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExecuteOrder {
    pub kernels: String,
    pub threads: usize,
    /// This executor's place on the core board.
    pub seat: usize,
    pub limits: Limits,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum GatewayOrder {
    /// Always the first. Handles: public listener, admin listener.
    Start(GatewaySettings),
    /// Handles: text, journal, request bell, token bell.
    Serve {
        model: String,
        vocabulary: usize,
        created_unix_s: u64,
    },
    Status(Status),
    /// Finish the replies in flight, then exit.
    Drain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatewaySettings {
    pub limits: Limits,
    pub tenants: Vec<Tenant>,
    /// Whether a request without a tenant's key is served.
    pub open: bool,
    pub admin_token: String,
}

/// From any child to the keeper. Times are on the machine's monotonic clock.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Handles: weights, model, text.
    Loaded(ModelFacts),
    /// The child cannot go on, and is about to exit.
    Failed(String),
    /// An executor has warmed up and waits for the lease.
    Standby,
    /// An executor or gateway got its turn at `since`, and has been able to serve from `ready`.
    Active { since: Duration, ready: Duration },
    /// The gateway answers by a status in which start-up is over.
    Serving,
}

/// What the keeper must know of a model to give it memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ModelFacts {
    pub weight_bytes: u64,
    pub vocabulary: usize,
    pub context_max: usize,
    pub page_tokens: usize,
    pub page_bytes: u64,
    pub has_chat_template: bool,
}

/// What an executor must know of a model. `P` is the device's program.
#[derive(Debug, Serialize, Deserialize)]
pub struct Model<P> {
    pub program: P,
    pub end_tokens: Vec<u32>,
}
