//! What the keeper and its children say to each other. Only data: nothing here does any I/O.
//!
//! Each message lists the handles that travel with it. Their names are in [`handle`].

mod batch;
mod blame;
mod commands;
mod gateway;
mod gpu;
pub mod handle;
mod model;
mod node;
mod paging;
mod report;
mod settings;
mod status;
mod tenant;
mod tls;

use std::time::Duration;

pub use batch::{BatchChoice, BatchLimits, DEFAULT_BATCHES};
pub use blame::{Blame, Task, Verdict};
pub use commands::{ExecuteCommand, FetchCommand, Hardware, LoadCommand, RelayCommand};
pub use gateway::{Access, ConnectionHandoff, ConnectionLimits, GatewayCommand, GatewaySettings, InstanceInfo, Port};
pub use gpu::{DeviceName, DeviceSet, GpuCommand, GpuInfo, GpuUsage, KvChunk, KvCommand, MigrateCommand, MpsCommand};
pub use model::{ExecutorModel, Fingerprint, ModelFacts, Pooling};
pub use node::{ASSIGNMENTS_PATH, NODES_MAX, NodeRole, NodeStatus, NodeToken, OFFERS_PATH, Offer};
pub use paging::Paging;
pub use report::{Change, Report, Requester};
pub use settings::{BIASES_MAX, INSTANCES_MAX, Limits, ModelSettings, NO_FREE_INSTANCE, Quantization, StoreUrl};
pub use status::{
    Backoff, Fault, GpuDemand, GpuLoad, GpuStatus, Migration, ModelStatus, Process, Protection, Recovery, Role, Status,
};
pub use tenant::{CONSOLE_TENANT, DEFAULT_TENANT, OTHER_TENANTS, TENANTS_MAX, Tenant, WEIGHTS};
pub use tls::TlsSettings;

/// Names the layout of all that outlives a process: these messages, the stored fds, the journal, heartbeats, connection
/// logs, packed weights and KV pages. Raise it with any change that an older process would misread.
pub static FORMAT: &str = "standfast's shared formats, version 9";

/// An idle executor or gateway shows this often that it is awake.
pub const BEAT_INTERVAL: Duration = Duration::from_millis(200);

/// The threads on which a gateway encodes large requests. Encoding takes about a hundred times a text's size in
/// memory, and cores that the executors need.
pub const BLOCKING_THREADS: usize = 3;
