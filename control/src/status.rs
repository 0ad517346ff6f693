//! The server's status, as the keeper builds it and the admin API shows it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DeviceName, KvPrecision, NodeStatus};

/// The body of `GET /admin/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Whether start-up is over.
    pub started: bool,
    /// Whether all models have been ready together at some time since.
    #[serde(default)]
    pub has_served_all: bool,
    /// Whether some process still runs the program from before an upgrade.
    pub upgrading: bool,
    /// The keeper is there but makes no progress. The gateway sets this.
    #[serde(default)]
    pub keeper_stalled: bool,
    pub processes: Vec<Process>,
    pub models: Vec<ModelStatus>,
    /// Each dedicated tenant's own use of a model.
    pub dedicated: Vec<ModelStatus>,
    /// Those that are being added, and those that are removed but still have replies to finish.
    pub arriving: Vec<ModelStatus>,
    pub leaving: Vec<ModelStatus>,
    pub gpus: Vec<GpuStatus>,
    pub migration: Option<Migration>,
    /// The latest ones, oldest first.
    pub recoveries: Vec<Recovery>,
    pub recoveries_total: u64,
    pub backoffs: Vec<Backoff>,
    /// What a new keeper has found wrong with the configuration. It goes on with the last good one.
    pub config_error: Option<String>,
    /// Why `auto` has chosen the CPU although the machine has a GPU.
    pub gpu_error: Option<String>,
    /// Why the state directory cannot be used. New requests are refused meanwhile.
    pub state_dir_error: Option<String>,
    /// Why new requests are refused for every model: that, or trouble with the store. The gateway sets this.
    pub refusal: Option<String>,
}

impl Status {
    pub fn own_instance(&self, model: &str, tenant: &str) -> Option<&ModelStatus> {
        self.dedicated.iter().find(|instance| instance.id == model && instance.tenant.as_deref() == Some(tenant))
    }

    pub fn instances(&self) -> impl Iterator<Item = &ModelStatus> {
        [&self.models, &self.dedicated, &self.arriving, &self.leaving].into_iter().flatten()
    }
}

/// Processes that keep dying by themselves, and are replaced ever more slowly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backoff {
    pub role: Role,
    pub model: Option<String>,
    pub tenant: Option<String>,
    /// Crashes in a row, with no progress between them.
    pub crashes: u32,
    /// The cause of the last crash.
    pub cause: String,
    /// The time from the last crash until a replacement is started.
    pub delay_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub role: Role,
    pub pid: u32,
    pub model: Option<String>,
    /// The tenant that it is dedicated to.
    pub tenant: Option<String>,
    pub device: Option<DeviceName>,
    /// The pid of the MPS server that has confirmed it as a client.
    pub mps_server: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Keeper,
    Gateway,
    Executor,
    Standby,
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelStatus {
    pub id: String,
    pub tenant: Option<String>,
    /// See [`crate::InstanceInfo`].
    #[serde(rename = "lane")]
    pub instance_id: u64,
    pub device: DeviceName,
    /// How often its checkpoint has been turned into weights.
    pub loads: u32,
    /// Whether requests for it make progress, or will within moments.
    pub ready: bool,
    /// Why it does not serve.
    pub error: Option<String>,
    pub kernels: String,
    /// On a front.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeStatus>,
    pub max_model_len: usize,
    /// As configured, or as chosen for its device.
    #[serde(default)]
    pub max_running: usize,
    #[serde(default)]
    pub prompt_chunk: usize,
    pub weight_bytes: u64,
    /// The most that its KV pages may take.
    pub kv_bytes: u64,
    #[serde(default)]
    pub kv_format: KvPrecision,
    /// Its weights wait in host memory, and it has no executors.
    pub parked: bool,
    /// The placement policy leaves it where it is.
    pub pinned: bool,
    /// On a GPU.
    pub demand: Option<GpuDemand>,
}

/// What a model instance has asked of its GPU lately. The shares are of one whole GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuDemand {
    pub compute: f64,
    pub bandwidth: f64,
    /// What its KV pool has now.
    pub kv_bytes: u64,
}

impl GpuDemand {
    /// What a GPU step of this many rows uses while it runs. A small batch streams the weights at full speed and
    /// leaves the multiprocessors mostly idle, and a large one does the opposite.
    pub fn of_step(rows: f64) -> Self {
        /// A step of this many rows needs both resources alike.
        const BALANCED_ROWS: f64 = 32.0;
        let size = rows / BALANCED_ROWS;
        Self { compute: size.min(1.0), bandwidth: 1.0 / size.max(1.0), kv_bytes: 0 }
    }
}

/// A move that is under way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub model: String,
    pub tenant: Option<String>,
    pub to: DeviceName,
    pub stage: String,
    pub mover_pid: Option<u32>,
    /// Of the executor that is to take over there.
    pub executor_pid: Option<u32>,
}

/// As NVML has it, for all programs on the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuLoad {
    /// The share of the time in which some kernel ran.
    pub utilization: Option<f64>,
    pub memory_used_bytes: Option<u64>,
    pub power_watts: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    pub role: Role,
    pub model: Option<String>,
    pub tenant: Option<String>,
    pub cause: String,
    /// From the first notice of the death, or the last progress before a hang, until the successor could serve.
    pub pause_ms: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuStatus {
    pub id: DeviceName,
    pub name: String,
    /// Without it, executors take turns on the GPU.
    pub mps: bool,
    pub protection: Protection,
    /// No model is put there.
    pub drained: bool,
    pub memory_bytes: u64,
    pub load: GpuLoad,
    /// The latest ones, oldest first.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub error: String,
    pub culprit_pid: Option<u32>,
    /// Absent if the culprit is unknown, or is not one of ours.
    pub culprit_model: Option<String>,
    /// Whether the driver kept it to the culprit.
    pub contained: bool,
}

/// What deals with an executor's wild access on a GPU. Other faults always take recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    /// The patched driver contains it, and the offender alone is replaced.
    Isolation,
    /// Every executor of the offender's MPS server is replaced.
    Recovery,
}

impl fmt::Display for Protection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
