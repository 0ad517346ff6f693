//! Names of devices, and what the keeper tells the children that manage GPUs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum DeviceName {
    /// The first usable GPU, or else the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl DeviceName {
    /// Different for each real device.
    pub fn number(self) -> u32 {
        if let Self::Cuda(ordinal) = self { ordinal as u32 + 1 } else { 0 }
    }
}

/// It never holds a GPU past the 63rd.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct DeviceSet(u64);

impl DeviceSet {
    pub fn insert(&mut self, device: DeviceName) {
        self.0 |= 1u64.checked_shl(device.number()).unwrap_or(0);
    }

    pub fn contains(self, device: DeviceName) -> bool {
        self.0.checked_shr(device.number()).is_some_and(|bits| bits & 1 == 1)
    }
}

impl FromStr for DeviceName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ if let Some(Ok(ordinal)) = name.strip_prefix("cuda:").map(str::parse) => Ok(Self::Cuda(ordinal)),
            _ => Err(format!("`{name}` is no device; choose auto, cpu or cuda:N")),
        }
    }
}

impl TryFrom<String> for DeviceName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

impl From<DeviceName> for String {
    fn from(name: DeviceName) -> Self {
        name.to_string()
    }
}

/// The one command of a child that uses the driver on the keeper's behalf. All but the first two are for the first
/// visible GPU.
#[derive(Debug, Serialize, Deserialize)]
pub enum GpuCommand {
    List,
    /// Report the loads of the GPUs with these UUIDs every second.
    Watch(Vec<String>),
    Measure,
    SelfTest,
    CompareKernels,
    Isolate,
    Allocate(Vec<u64>),
}

/// A piece of a KV pool's memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KvChunk {
    /// Never used again.
    pub id: u64,
    pub bytes: u64,
}

/// All the chunks that an executor is to have mapped. Handles: theirs.
#[derive(Debug, Serialize, Deserialize)]
pub struct KvCommand {
    pub serial: u32,
    pub chunks: Vec<KvChunk>,
}

/// The one command of a *migrator*: the child that makes memory on a GPU for a model instance that is being served, and
/// fills it.
///
/// Handles: the model for a self-test; the weights if they are to be copied; then for a move the journal, the request
/// notifier and the old chunks.
#[derive(Debug, Serialize, Deserialize)]
pub struct MigrateCommand {
    /// The GPU has not run this model yet.
    pub self_test: bool,
    pub weight_bytes: Option<u64>,
    pub chunks: Vec<u64>,
    /// What must stay free besides.
    pub headroom: u64,
    /// How long to wait for memory that is being given back.
    pub timeout: Duration,
    /// For a move from the second visible GPU to the first: the new allocation, and the size of a KV page.
    /// Otherwise there is one GPU, and the weights come from the host.
    pub kv_transfer: Option<(u32, u64)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuInfo {
    pub name: String,
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub uuid: String,
    pub capability: (i32, i32),
    pub multiprocessors: usize,
    pub shares_memory: bool,
    pub is_exclusive: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuUsage {
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// The `/dev/nvidiaN` that the driver opened.
    pub device_files: Vec<PathBuf>,
}

/// To an MPS manager: the child that runs one MPS control daemon and talks to it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum MpsCommand {
    /// Find out whether this process is a client.
    Confirm { pid: u32 },
    /// Make sure that no GPU work of this client, living or dead, is running.
    End { pid: u32 },
    /// The same for every client that has died. The answer names pid 0.
    EndDeadClients,
    /// Stop the server and the daemon, and exit. The clients are ended first, unless a fault has done that.
    Stop { after_fault: bool },
}
