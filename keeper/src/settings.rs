use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use standfast_control::{DeviceName, Limits, Tenant};

use crate::upgrade::CHECK_PASSED;

/// Flags and configuration file, merged and checked.
pub struct Settings {
    pub listen: String,
    pub admin_listen: String,
    pub state_dir: Option<PathBuf>,
    pub devices: Vec<DeviceName>,
    pub no_mps: bool,
    pub no_sandbox: bool,
    /// What the sandbox must hide, besides the state directory.
    pub secret_files: Vec<PathBuf>,
    pub threads: usize,
    pub kernels: String,
    pub no_auth: bool,
    pub limits: Limits,
    pub models: Vec<ModelSettings>,
    pub tenants: Vec<Tenant>,
    pub lineage: Lineage,
}

/// What a keeper must have in common with an earlier one, to adopt its processes and their memory.
#[derive(Serialize, Deserialize)]
pub struct Lineage {
    /// Of all that processes share.
    pub format: String,
    /// Replies that are under way would go on with other tokens if this changed.
    pub numerics: String,
    /// A digest of the arguments and the configuration file.
    pub command: String,
}

impl Lineage {
    /// What `serve --check` prints. It is the same in every version.
    pub fn check_passed(&self) -> String {
        format!("{CHECK_PASSED} Its digest is {}.\n", self.command)
    }

    /// A server that is draining has none.
    pub(crate) fn obstacle(&self, earlier: Option<Self>) -> Option<&'static str> {
        match earlier {
            None => Some("they were shutting down"),
            Some(earlier) if earlier.format != self.format => Some("their shared formats have another version"),
            Some(earlier) if earlier.numerics != self.numerics => Some("their kernels give other bits"),
            Some(earlier) => {
                (earlier.command != self.command).then_some("the command or the configuration has changed")
            }
        }
    }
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
