use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use standfast_control::{DeviceName, Limits, ModelSettings, Tenant, TlsSettings};

use crate::upgrade::CHECK_PASSED;

/// Flags and configuration file, merged and checked.
pub struct Settings {
    pub listen: String,
    pub admin_listen: String,
    pub tls: Option<TlsSettings>,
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

impl Settings {
    /// The first key in which they differ, of those that a running server cannot change.
    pub(crate) fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let (limits, others) = (&self.limits, &other.limits);
        let keys = [
            ("listen", self.listen == other.listen),
            ("admin_listen", self.admin_listen == other.admin_listen),
            ("state_dir", self.state_dir == other.state_dir),
            ("tls_cert", self.tls.is_some() == other.tls.is_some()),
            ("devices", self.devices == other.devices),
            ("no_mps", self.no_mps == other.no_mps),
            ("no_sandbox", self.no_sandbox == other.no_sandbox),
            ("threads", self.threads == other.threads),
            ("cpu_kernels", self.kernels == other.kernels),
            ("limits.max_running", limits.max_running == others.max_running),
            ("limits.max_queued", limits.max_queued == others.max_queued),
            ("limits.prompt_chunk", limits.prompt_chunk == others.prompt_chunk),
            ("limits.max_connections", limits.max_connections == others.max_connections),
            ("limits.max_body_size", limits.max_body_size == others.max_body_size),
            ("limits.keeper_grace", limits.keeper_grace == others.keeper_grace),
        ];
        keys.into_iter().find(|(_, is_same)| !is_same).map(|(key, _)| key)
    }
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
