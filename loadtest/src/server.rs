use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use standfast_control::{Role, Status};
use standfast_ipc::Hall;
use tempfile::TempDir;

use crate::process::{self, Signal};
use crate::{Client, wait_for};

const CONFIG: &str = "standfast.toml";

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
    launch: Launch,
}

impl Launch {
    pub fn new(binary: impl AsRef<OsStr>) -> Result<Self> {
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
        let path = self.folder.path().join(CONFIG);
        fs::write(&path, toml)?;
        self.command.arg("--config").arg(path);
        Ok(self)
    }

    /// Returns once it serves. If it exits instead, the error holds its log.
    pub fn start(mut self) -> Result<Server> {
        let [cpu, any_port] = ["cpu", "127.0.0.1:0"].map(PathBuf::from);
        for (flag, value) in [
            ("--device", &cpu),
            ("--listen", &any_port),
            ("--admin-listen", &any_port),
            ("--state-dir", &self.folder.path().join("state")),
        ] {
            if !self.command.get_args().any(|argument| argument == flag) {
                self.command.arg(flag).arg(value);
            }
        }
        let (keeper, banner) = self.run()?;
        Ok(Server {
            client: client(&banner, "/v1")?,
            admin: client(&banner, "/admin/status")?,
            banner,
            keeper,
            launch: self,
        })
    }

    /// The keeper, and its banner.
    fn run(&mut self) -> Result<(Child, String)> {
        let log = File::options().append(true).create(true).open(self.log_path())?;
        let mut keeper = self.command.stdout(Stdio::piped()).stderr(log).spawn()?;
        let mut banner = String::new();
        let output = keeper.stdout.as_mut().context("its output is piped")?;
        let mut output = BufReader::new(output);
        while !banner.contains("\ncurl ") {
            if output.read_line(&mut banner)? == 0 {
                bail!("the server ended with {}:\n{}", keeper.wait()?, fs::read_to_string(self.log_path())?);
            }
        }
        Ok((keeper, banner))
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("log")
    }
}

fn client(banner: &str, path: &str) -> Result<Client> {
    let url = banner.split_whitespace().find_map(|word| word.strip_suffix(path));
    url.map(Client::new).context("the banner lacks an address")
}

impl Server {
    pub fn keeper_pid(&self) -> u32 {
        self.keeper.id()
    }

    pub fn state_dir(&self) -> PathBuf {
        let mut from_flag = self.launch.command.get_args().skip_while(|&argument| argument != "--state-dir");
        from_flag.nth(1).expect("every launch names one").into()
    }

    pub fn config_path(&self) -> PathBuf {
        self.launch.folder.path().join(CONFIG)
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.launch.log_path())?)
    }

    /// Runs the same command again, as a service manager would, and returns once the new keeper serves.
    pub fn run_again(&mut self) -> Result<()> {
        let (keeper, banner) = self.launch.run()?;
        (self.client, self.admin) = (client(&banner, "/v1")?, client(&banner, "/admin/status")?);
        self.banner = banner;
        std::mem::replace(&mut self.keeper, keeper).wait()?;
        Ok(())
    }

    /// Has the server take over its own binary afresh, or another.
    pub fn upgrade(&self, binary: Option<&Path>) -> Result<()> {
        let mut command = Command::new(self.launch.command.get_program());
        command.args(["upgrade", "--state-dir"]).arg(self.state_dir());
        let output = command.args(binary.iter().flat_map(|binary| ["--binary".as_ref(), *binary])).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// All that would outlive the keeper, whether or not the status lists them yet.
    fn children(&self) -> Vec<u32> {
        let Ok(hall) = Hall::open(&self.state_dir().join("sockets")) else { return Vec::new() };
        let listens = |name: &String| hall.connect(name).is_ok_and(|link| link.is_some());
        hall.names().unwrap_or_default().into_iter().filter(listens).filter_map(|name| name.parse().ok()).collect()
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

    /// Waits until the gateway, or the first model's executor, has a standby, and takes both from one status.
    pub fn with_standby(&self, role: Role) -> Result<(u32, u32)> {
        wait_for(&format!("a {role} and its standby"), || {
            let mut processes = self.status().ok()?.processes;
            let model = processes.iter().find(|process| process.role == role)?.model.clone();
            processes.retain(|process| process.model == model && process::is_alive(process.pid));
            let find = |role| processes.iter().find(|process| process.role == role).map(|process| process.pid);
            find(role).zip(find(Role::Standby))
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
    fn drop(&mut self) {
        let _ = self.keeper.kill();
        let _ = self.keeper.wait();
        // Each leads a process group, which for a warden has MPS in it.
        self.children().into_iter().for_each(process::kill_group);
        if std::thread::panicking() {
            let log = self.log().unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("The server's last words:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
        }
    }
}
