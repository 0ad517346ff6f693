use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::{env, fs, io};

use standfast_control::{Fault, GpuInfo, WardenOrder};
use tempfile::TempDir;

use super::probe::{self, Environment, PIPES};
use super::warden::{LOGS, PIPES_PREFIX};
use crate::child::{Child, Event};

/// A set of executors that a GPU fault takes down together: the clients of one MPS server.
pub struct Domain {
    pub state: State,
    pub warden: Option<Warden>,
    /// The present server, once it has confirmed a client.
    pub server: Option<u32>,
    /// Daemons in a row that ended without having had a client.
    pub failed_starts: u32,
    /// Dead clients whose kernels may still be running, each with its model.
    pub lingering: Vec<(u32, usize)>,
    pub logs: PathBuf,
}

pub enum State {
    /// Outside MPS, for good. Its executors take turns on the GPU, and fault alone.
    Bare,
    Down,
    Starting,
    Up,
    Stopping {
        /// Unless the whole server is shutting down.
        fault: Option<Fault>,
        /// Whether its models' KV pages have been put in doubt.
        is_suspect: bool,
    },
}

pub struct Warden {
    pub child: Child,
    /// Not in the state directory, because a socket's path must be short.
    pipes: TempDir,
}

impl Domain {
    pub fn new(uses_mps: bool, logs: PathBuf) -> Self {
        Self {
            state: if uses_mps { State::Down } else { State::Bare },
            warden: None,
            server: None,
            failed_starts: 0,
            lingering: Vec::new(),
            logs,
        }
    }

    pub fn is_bare(&self) -> bool {
        matches!(self.state, State::Bare)
    }

    pub fn takes_clients(&self) -> bool {
        matches!(self.state, State::Bare | State::Up)
    }

    pub fn environment(&self, gpu: &GpuInfo) -> Environment {
        self.warden.as_ref().map_or_else(|| probe::bare_environment(gpu), |warden| warden.environment(gpu))
    }

    pub fn order(&mut self, order: &WardenOrder) {
        self.warden.iter_mut().for_each(|warden| warden.child.send(order, &[]));
    }
}

impl Warden {
    /// The last daemon's logs are kept beside the new ones.
    pub fn start(gpu: &GpuInfo, logs: &Path, events: &Sender<Event>) -> io::Result<Self> {
        fs::create_dir_all(logs)?;
        for name in super::logs::NAMES {
            let _ = fs::rename(logs.join(name), logs.join(format!("{name}.1")));
        }
        let pipes = tempfile::Builder::new().prefix(PIPES_PREFIX).tempdir_in("/tmp")?;
        let mut environment = probe::bare_environment(gpu);
        // The daemon looks for its server on the path, and Debian has that in a folder which users' paths lack.
        let mut path = env::var_os("PATH").unwrap_or("/usr/bin".into());
        path.push(":/usr/sbin");
        environment.extend([(PIPES, pipes.path().into()), (LOGS, logs.into()), ("PATH", path)]);
        Ok(Self { child: Child::spawn("warden", &environment, events)?, pipes })
    }

    /// For a client.
    pub fn environment(&self, gpu: &GpuInfo) -> Environment {
        [probe::bare_environment(gpu), vec![(PIPES, self.pipes.path().into())]].concat()
    }
}
