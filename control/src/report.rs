//! What the children tell the keeper, and the changes that a gateway asks it for.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{DeviceName, GpuInfo, GpuLoad, GpuUsage, ModelFacts, ModelSettings, NodeStatus};

/// From any child to the keeper. Times are on the machine's monotonic clock.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// With the version of its files, if it has any. Handles: weights, model, text.
    Loaded(ModelFacts, Option<String>),
    /// The answer to [`crate::LoadCommand::compare_with`].
    Changed(bool),
    /// The child cannot go on, and is about to exit.
    Failed(String),
    /// An executor or gateway has warmed up and waits for the lease.
    Standby,
    /// An executor or gateway got its turn at `since`, and has been able to serve from `ready`.
    /// `takeover` is an executor's number among those that have had the journal.
    Active {
        since: Duration,
        ready: Duration,
        takeover: u64,
    },
    /// A gateway has a status in which start-up is over, or an MPS manager's daemon takes clients.
    Serving,
    /// A gateway has finished the last reply of a drain, and is about to exit.
    Drained,
    /// From a relay, again and again.
    Nodes(Vec<NodeStatus>),
    /// From a gateway, for the admin API.
    Ask(Box<Change>, Requester),
    /// From an executor or an MPS manager: the GPU or the MPS server has failed. If `suspect`, memory may be damaged.
    Fault {
        error: String,
        suspect: bool,
    },

    /// From an executor that is about to exit: the driver has contained its wild access, so no other is affected.
    Contained(String),

    // The answers to a `GpuCommand` or a `MigrateCommand`.
    NoDriver(String),
    Gpus {
        cuda_version: i32,
        gpus: Vec<GpuInfo>,
    },
    Usage(GpuUsage),
    /// From a loader or a migrator. `Passed` follows, and then the answer to its command.
    SelfTestStarted,
    Passed,
    /// The real sizes. Handles: the memories.
    Allocated(Vec<u64>),
    /// This many more bytes must be free.
    NeedsMemory(u64),
    /// For each GPU that is watched.
    Loads(Vec<GpuLoad>),
    /// How long the executor stood still, and how many pages were copied meanwhile.
    Moved {
        pause: Duration,
        pages: usize,
    },

    // The answers to an `MpsCommand`.
    Client {
        pid: u32,
        server: Option<u32>,
    },
    Ended {
        pid: u32,
    },
    /// The processes that the server's log blames for a fault.
    Culprits(Vec<u32>),
}

/// What only the keeper can change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Reload,
    AddModel(ModelSettings),
    RemoveModel(String),
    /// `Auto` leaves the model to the placement policy again.
    Migrate {
        model: String,
        to: DeviceName,
    },
    Drain(DeviceName),
    Undrain(DeviceName),
    /// The dedicated tenants in the store have changed.
    DedicatedTenantsChanged,
}

/// Who has asked for a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Requester {
    pub actor: String,
    /// The same if a gateway's successor repeats the request, and otherwise unique.
    pub call: String,
}
