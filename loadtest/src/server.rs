use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use standfast_control::{Role, Status};
use standfast_ipc::{SharedMemory, SocketDir, listener_pid};
use tempfile::TempDir;

use crate::process::{self, Signal};
use crate::{Client, wait_for};

const STATE: &str = "state";
const KEEPER_SOCKET: &str = "keeper";
const CONFIG: &str = "standfast.toml";

/// Held from a signal until this process ends.
static INTERRUPTED: Mutex<()> = Mutex::new(());

/// A `standfast serve` command. Unless told otherwise, it gets the CPU, free ports and folders of its own.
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
    /// The process that was started, whose child the keeper is.
    command: Child,
    launch: Launch,
}

impl Launch {
    pub fn new(binary: impl AsRef<OsStr>) -> Result<Self> {
        Self::with_folders_in(binary, &std::env::temp_dir())
    }

    pub fn with_folders_in(binary: impl AsRef<OsStr>, parent: &Path) -> Result<Self> {
        let mut command = Command::new(binary);
        command.arg("serve").process_group(0);
        Ok(Self { command, folder: tempfile::tempdir_in(parent)? })
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// From now on, a signal to this process ends the server first. It would otherwise live on.
    pub fn end_at_interrupt(self) -> Result<Self> {
        let (mut signals, folder) = (Signals::new([SIGHUP, SIGINT, SIGTERM])?, self.folder.path().to_owned());
        thread::spawn(move || {
            for signal in signals.forever() {
                let _interrupted = INTERRUPTED.lock();
                end_processes(&folder.join(STATE));
                let _ = fs::remove_dir_all(&folder);
                let _ = emulate_default_handler(signal);
            }
        });
        Ok(self)
    }

    pub fn in_folder(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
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
        let state_dir = self.state_dir();
        for (flag, value) in [
            ("--device", &cpu),
            ("--listen", &any_port),
            ("--admin-listen", &any_port),
            ("--state-dir", &state_dir),
            ("--weight-cache", &state_dir.join("weights")),
        ] {
            if !self.command.get_args().any(|argument| argument == flag) {
                self.command.arg(flag).arg(value);
            }
        }
        let (command, banner) = self.run()?;
        Ok(Server {
            client: client(&banner, "/v1")?,
            admin: client(&banner, "/admin/status")?,
            banner,
            command,
            launch: self,
        })
    }

    /// The command, and its banner.
    fn run(&mut self) -> Result<(Child, String)> {
        let log = File::options().append(true).create(true).open(self.log_path())?;
        let mut command = self.command.stdout(Stdio::piped()).stderr(log).spawn()?;
        let mut banner = String::new();
        let output = command.stdout.as_mut().context("its output is piped")?;
        let mut output = BufReader::new(output);
        while !banner.contains("\ncurl ") {
            if output.read_line(&mut banner)? == 0 {
                bail!("the server ended with {}:\n{}", command.wait()?, fs::read_to_string(self.log_path())?);
            }
        }
        Ok((command, banner))
    }

    fn state_dir(&self) -> PathBuf {
        let mut from_flag = self.command.get_args().skip_while(|&argument| argument != "--state-dir");
        from_flag.nth(1).map_or_else(|| self.folder.path().join(STATE), PathBuf::from)
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("log")
    }
}

impl Drop for Launch {
    /// The first deaths after a signal make the caller fail. It must not exit before the other processes are ended.
    fn drop(&mut self) {
        drop(INTERRUPTED.lock());
    }
}

fn client(banner: &str, path: &str) -> Result<Client> {
    let url = banner.split_whitespace().find_map(|word| word.strip_suffix(path));
    url.map(Client::new).context("the banner lacks an address")
}

/// Each has a socket in the state directory, but for the launcher, which is the keeper's parent.
fn end_processes(state_dir: &Path) {
    let Ok(sockets) = SocketDir::open(&state_dir.join("sockets")) else { return };
    // Until none is left, since any of them may have started another meanwhile.
    let _ = wait_for("the server's end", || {
        let launcher = pid_at(&sockets, KEEPER_SOCKET)
            .and_then(process::parent)
            .filter(|&pid| pid != std::process::id() && process::is_serve_command(pid));
        let names = sockets.names().unwrap_or_default();
        let pids: Vec<_> = launcher.into_iter().chain(names.iter().filter_map(|name| pid_at(&sockets, name))).collect();
        process::kill_trees(&pids);
        pids.is_empty().then_some(())
    });
}

fn pid_at(sockets: &SocketDir, name: &str) -> Option<u32> {
    listener_pid(sockets.connect(name).ok()??.as_fd()).ok()?
}

impl Server {
    /// The process that a shell or a service manager would know.
    pub fn command_pid(&self) -> u32 {
        self.command.id()
    }

    /// Waits until there is one. It needs no gateway.
    pub fn keeper_pid(&self) -> u32 {
        let child = || process::children(self.command_pid()).into_iter().find(|&pid| process::is_serve_command(pid));
        let listener = || pid_at(&SocketDir::open(&self.state_dir().join("sockets")).ok()?, KEEPER_SOCKET);
        let keeper = || child().or_else(listener).filter(|&pid| process::is_alive(pid));
        wait_for("a keeper", keeper).expect("the server is running")
    }

    /// Kills the keeper, and waits until the next one has taken over.
    pub fn replace_keeper(&self) -> Result<()> {
        self.kill(&[self.keeper_pid()])?;
        self.pid(Role::Keeper).map(drop)
    }

    /// Kills the command, and with it the keeper. The other processes are left for [`Self::run_again`].
    pub fn kill_command(&mut self) -> Result<()> {
        let keeper = self.keeper_pid();
        self.command.kill().and_then(|()| self.command.wait())?;
        wait_for("the keeper's end", || (!process::is_alive(keeper)).then_some(()))
    }

    /// Kills every process at the same moment, and waits until they have gone.
    pub fn kill_all(&mut self) {
        if let Ok(None) = self.command.try_wait() {
            process::kill_trees(&[self.command_pid()]);
        }
        end_processes(&self.state_dir());
        let _ = self.command.wait();
    }

    pub fn state_dir(&self) -> PathBuf {
        self.launch.state_dir()
    }

    pub fn config_path(&self) -> PathBuf {
        self.launch.folder.path().join(CONFIG)
    }

    pub fn log_path(&self) -> PathBuf {
        self.launch.log_path()
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.log_path())?)
    }

    /// Runs the command again, as a service manager would after its end, and returns once the new keeper serves.
    pub fn run_again(&mut self) -> Result<()> {
        let (command, banner) = self.launch.run()?;
        (self.client, self.admin) = (client(&banner, "/v1")?, client(&banner, "/admin/status")?);
        self.banner = banner;
        let mut last = std::mem::replace(&mut self.command, command);
        last.kill().and_then(|()| last.wait())?;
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

    pub fn log_tail(&self) -> String {
        let log = self.log().unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        format!("The server's last words:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"))
    }

    /// The keeper's first memory of a kind, such as `kv`, to damage it.
    pub fn shared_memory(&self, kind: &str) -> Result<SharedMemory> {
        let mut handles = process::handles(self.keeper_pid())?.into_iter();
        let (_, path) =
            handles.find(|(name, _)| name.contains(&format!("standfast-{kind}"))).context("there is none")?;
        Ok(OwnedFd::from(File::options().read(true).write(true).open(path)?).into())
    }

    /// With the admin token, without which tenants' names and figures are not shown.
    fn operator(&self) -> Client {
        self.admin.with_key(fs::read_to_string(self.state_dir().join("admin.token")).unwrap_or_default().trim())
    }

    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_value(self.operator().get("/admin/status")?.json)?)
    }

    /// Returns its key. The name must be fit for a path.
    pub fn add_tenant(&self, name: &str, terms: &serde_json::Value) -> Result<String> {
        let operator = self.operator();
        let added = operator.call("PUT", &format!("/admin/tenants/{name}"), &terms.to_string())?;
        ensure!(added.status == 200, added.text);
        let issued = operator.call("POST", &format!("/admin/tenants/{name}/keys"), "")?;
        issued.json["key"].as_str().map(String::from).context(issued.text)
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
        let text = self.operator().get("/metrics")?.text;
        let samples = text.lines().filter_map(|line| line.strip_prefix(series).filter(|rest| !rest.starts_with('_')));
        samples.map(|sample| Ok(sample.rsplit(' ').next().unwrap_or_default().parse::<f64>()?)).sum()
    }

    pub fn wait_for_exit(&mut self) -> Result<ExitStatus> {
        wait_for("the command to exit", || self.command.try_wait().ok()?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill_all();
        if thread::panicking() {
            eprintln!("{}", self.log_tail());
        }
    }
}
