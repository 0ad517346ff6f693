use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use serde::Deserialize;
use standfast_control::{DeviceName, Limits, Tenant};

/// Flags and configuration file, merged and checked.
pub struct Settings {
    pub listen: String,
    pub admin_listen: String,
    pub state_dir: Option<PathBuf>,
    pub devices: Vec<DeviceName>,
    pub no_mps: bool,
    pub threads: usize,
    pub kernels: String,
    pub no_auth: bool,
    pub limits: Limits,
    pub models: Vec<ModelSettings>,
    pub tenants: Vec<Tenant>,
}

/// A `[[models]]` entry of the configuration file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub source: String,
    pub name: Option<String>,
    pub max_model_len: Option<NonZeroUsize>,
    pub kv_memory: Option<ByteSize>,
    pub device: Option<DeviceName>,
    /// The percentage of a GPU's multiprocessors that it may use, under MPS.
    pub gpu_share: Option<u8>,
    /// What each of its executors may allocate, under MPS.
    pub gpu_memory_limit: Option<ByteSize>,
}

impl ModelSettings {
    /// What clients call it.
    pub fn id(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.source)
    }
}
