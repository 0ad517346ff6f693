use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use standfast_control::{Role, Status};
use tempfile::TempDir;

use crate::process::{self, Signal};
use crate::{Client, wait_for};

/// A `standfast serve` command. Unless told otherwise, it gets the CPU, free ports and a state directory of its own.
pub struct Launch {
    command: Command,
    folder: TempDir,
}

/// A running server. Dropping it ends all of its processes.
pub struct Server {
    pub client: Client,
    pub admin: Client,
    /// What it printed once it served.
    pub banner: String,
    keeper: Child,
    folder: TempDir,
}

impl Launch {
    pub fn new(binary: &str) -> Result<Self> {
        let mut command = Command::new(binary);
        command.arg("serve").process_group(0);
        Ok(Self { command, folder: tempfile::tempdir()? })
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn unset(mut self, name: &str) -> Self {
        self.command.env_remove(name);
        self
    }

    pub fn config(mut self, toml: impl AsRef<[u8]>) -> Result<Self> {
        let path = self.folder.path().join("standfast.toml");
        fs::write(&path, toml)?;
        self.command.arg("--config").arg(path);
        Ok(self)
    }

    /// Returns once it serves. If it exits instead, the error holds its log.
    pub fn start(self) -> Result<Server> {
        let Self { mut command, folder } = self;
        let [cpu, any_port] = ["cpu", "127.0.0.1:0"].map(PathBuf::from);
        for (flag, value) in [
            ("--device", &cpu),
            ("--listen", &any_port),
            ("--admin-listen", &any_port),
            ("--state-dir", &folder.path().join("state")),
        ] {
            if !command.get_args().any(|argument| argument == flag) {
                command.arg(flag).arg(value);
            }
        }
        let log = folder.path().join("log");
        let mut keeper = command.stdout(Stdio::piped()).stderr(File::create(&log)?).spawn()?;
        let mut banner = String::new();
        let mut output = BufReader::new(keeper.stdout.take().context("its output is piped")?);
        while !banner.contains("\ncurl ") {
            if output.read_line(&mut banner)? == 0 {
                bail!("the server ended with {}:\n{}", keeper.wait()?, fs::read_to_string(log)?);
            }
        }
        let client = |path: &str| {
            let url = banner.split_whitespace().find_map(|word| word.strip_suffix(path));
            url.map(Client::new).context("the banner lacks an address")
        };
        Ok(Server { client: client("/v1")?, admin: client("/admin/status")?, banner, keeper, folder })
    }
}

impl Server {
    pub fn keeper_pid(&self) -> u32 {
        self.keeper.id()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.folder.path().join("log"))?)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_value(self.admin.get("/admin/status")?.json)?)
    }

    pub fn pids(&self) -> Result<Vec<u32>> {
        Ok(self.status()?.processes.iter().map(|process| process.pid).collect())
    }

    /// Waits until a living process has this role. With several models, it is the first model's.
    pub fn pid(&self, role: Role) -> Result<u32> {
        wait_for(&format!("a {role}"), || {
            let pid = self.status().ok()?.processes.iter().find(|process| process.role == role)?.pid;
            process::is_alive(pid).then_some(pid)
        })
    }

    /// Waits until the first model has both, and takes them from one status.
    pub fn executor_and_standby(&self) -> Result<(u32, u32)> {
        wait_for("an executor and its standby", || {
            let processes = self.status().ok()?.processes;
            let living = |role| processes.iter().find(|p| p.role == role && process::is_alive(p.pid)).map(|p| p.pid);
            living(Role::Executor).zip(living(Role::Standby))
        })
    }

    /// Kills the processes, and waits until the status lists none of them.
    pub fn kill(&self, pids: &[u32]) -> Result<()> {
        pids.iter().try_for_each(|&pid| process::signal(pid, Signal::KILL))?;
        wait_for("a death to be noticed", || self.pids().ok()?.iter().all(|pid| !pids.contains(pid)).then_some(()))
    }

    /// The sum of the samples whose name and labels begin with `series`, up to a whole name.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let text = self.admin.get("/metrics")?.text;
        let samples = text.lines().filter_map(|line| line.strip_prefix(series).filter(|rest| !rest.starts_with('_')));
        samples.map(|sample| Ok(sample.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }

    pub fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        wait_for("the keeper to exit", || self.keeper.try_wait().ok()?)
    }
}

impl Drop for Server {
    /// The children exit when they lose their keeper.
    fn drop(&mut self) {
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
        if std::thread::panicking() {
            let log = self.log().unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("The server's last words:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
        }
    }
}
