//! What the keeper tells a fetcher, a loader, an executor and a relay to do.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{BatchLimits, DeviceName, KvCommand, KvPrecision, Limits, ModelFacts, NodeRole, NodeToken, Quantization};

/// A fetcher's one command.
#[derive(Debug, Serialize, Deserialize)]
pub struct FetchCommand {
    pub source: String,
    /// The weight cache's folder, and the most bytes in it.
    pub cache: Option<(PathBuf, u64)>,
}

/// A loader's one command.
#[derive(Debug, Serialize, Deserialize)]
pub struct LoadCommand {
    pub source: String,
    pub quantize: Option<Quantization>,
    /// It chooses between LongRoPE's factors.
    pub max_model_len: Option<usize>,
    pub kv_format: KvPrecision,
    /// Whether to load onto the first visible GPU.
    pub on_gpu: bool,
    /// The weights are laid out for a GPU, but stay in host memory.
    pub is_parked: bool,
    /// The memory that is available on the host.
    pub memory_available_bytes: u64,
    pub role: NodeRole,
    pub limits: Limits,
    /// With this it loads nothing, and only says whether the source's files are now other than this version.
    pub compare_with: Option<String>,
}

/// An executor's command. Handles: journal, model, weights, request notifier, token notifier, share table, KV chunks.
///
/// Each later message is a [`KvCommand`], or else empty, which asks it to exit after its step.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExecuteCommand {
    pub hardware: Hardware,
    pub device: DeviceName,
    /// The executor works only while the journal names this allocation.
    pub allocation_number: u32,
    /// This executor's place in the share table.
    pub share_slot: usize,
    pub limits: Limits,
    pub batch: BatchLimits,
    pub speculates: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Hardware {
    Cpu {
        kernels: String,
        threads: usize,
    },
    /// The first visible GPU.
    Gpu {
        weight_bytes: u64,
        kv_bytes_max: u64,
        kv: KvCommand,
    },
}

/// A relay's command. Handles: journal, request notifier, token notifier.
///
/// Any later message asks it to exit.
#[derive(Debug, Serialize, Deserialize)]
pub struct RelayCommand {
    pub model: String,
    pub facts: ModelFacts,
    /// URLs, each with a scheme, a host and a port.
    pub nodes: Vec<String>,
    pub token: NodeToken,
    pub limits: Limits,
}
