//! The keeper's handle on an MPS manager process.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::process::{Pid, Signal, kill_process_group};
use standfast_control::{DeviceName, GpuInfo};

use super::logs;
use super::manager::{LOGS, PIPES_PREFIX};
use crate::hardware::{nvidia, probe};
use crate::process::child::Environment;
use crate::process::mps_control::PIPES;
use crate::process::role::ChildRole;
use crate::process::supervised::{Spawner, SupervisedProcess};

pub struct MpsManager {
    pub process: SupervisedProcess,
    /// Not in the state directory, because a socket's path must be short.
    pub pipes: PathBuf,
}

impl MpsManager {
    /// The last daemon's logs are kept beside the new ones.
    pub fn start(
        (name, gpu): (DeviceName, &GpuInfo),
        domain: usize,
        logs: &Path,
        spawner: &Spawner,
    ) -> io::Result<Self> {
        fs::create_dir_all(logs)?;
        logs::rotate(logs);
        let pipes = tempfile::Builder::new().prefix(PIPES_PREFIX).tempdir_in("/tmp")?;
        let mut environment = probe::environment_without_mps(gpu);
        // The daemon looks for its server on the path, and Debian has that in a folder which users' paths lack.
        let mut path = env::var_os("PATH").unwrap_or("/usr/bin".into());
        path.push(format!(":/usr/sbin:{}", nvidia::MOUNTED_PROGRAMS));
        environment.extend([(PIPES, pipes.path().into()), (LOGS, logs.into()), ("PATH", path)]);
        let process =
            spawner.start(ChildRole::MpsManager { gpu: name, domain, pipes: pipes.path().into() }, &environment)?;
        Ok(Self { process, pipes: pipes.keep() })
    }

    /// For a client.
    pub fn environment(&self, gpu: &GpuInfo) -> Environment {
        [probe::environment_without_mps(gpu), vec![(PIPES, self.pipes.clone().into())]].concat()
    }
}

/// Ends whatever is left of its daemon and its server, which are in its process group.
impl Drop for MpsManager {
    fn drop(&mut self) {
        let _ = Pid::from_raw(self.process.pid() as i32).map(|group| kill_process_group(group, Signal::KILL));
        let _ = fs::remove_dir_all(&self.pipes);
    }
}
