//! A real PostgreSQL in a temporary folder.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Launch, wait_for};
use tempfile::TempDir;

use crate::support::*;

pub const PASSWORD: &str = "open-sesame";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

/// It has the database `books`, whose owner `standfast` is no superuser. Dropping it ends it.
pub struct Postgres {
    folder: TempDir,
    programs: PathBuf,
    address: (String, u16),
    wrapper: Vec<String>,
    process: Option<Child>,
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_at("127.0.0.1", free_port(), &[])
    }

    /// `wrapper` is a command that executes the rest of its arguments, such as `nsenter --net=FILE`.
    pub fn start_at(host: &str, port: u16, wrapper: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (programs, wrapper) = (find_programs(folder.path()), wrapper.iter().map(|&word| word.into()).collect());
        let mut this = Self { folder, programs, address: (host.into(), port), wrapper, process: None };
        give_away(this.folder.path());
        succeed(this.program("initdb").args("-D data -U admin -A trust -E UTF8 --no-locale --no-sync".split(' ')));
        this.write("data/pg_hba.conf", "local all all trust\nhost all all all scram-sha-256\n");
        this.start_again();
        this.sql_in("postgres", &format!("CREATE USER standfast PASSWORD '{PASSWORD}'"));
        this.sql_in("postgres", "CREATE DATABASE books OWNER standfast");
        this
    }

    pub fn url(&self) -> String {
        format!("postgres://standfast:{PASSWORD}@{}:{}/books", self.address.0, self.address.1)
    }

    /// The tiny model on the slowest kernels, with this store.
    pub fn launch(&self) -> Launch {
        model(TINY).args(["--cpu-kernels", "portable", "--threads", "1"]).env("STANDFAST_STORE", self.url())
    }

    /// As in a crash, with no checkpoint.
    pub fn stop(&mut self) {
        self.signal_all(Signal::CONT);
        if let Some(mut process) = self.process.take() {
            let _ = process::signal(process.id(), Signal::QUIT);
            process.wait().unwrap();
        }
    }

    /// Returns once it takes connections.
    pub fn start_again(&mut self) {
        let ((host, port), log) = (&self.address, self.folder.path().join("log"));
        let mut command = self.program("postgres");
        // Only the machine's own crash could tell that it does not sync.
        command.args(["-D", "data", "-F", "-h", host, "-p", &port.to_string(), "-k"]).arg(self.folder.path());
        let mut process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let said = || fs::read_to_string(&log).unwrap();
        let is_ready = || said().contains("ready to accept connections");
        wait_for("PostgreSQL", || (is_ready() || process.try_wait().unwrap().is_some()).then_some(())).unwrap();
        self.process = Some(process);
        assert!(is_ready(), "{}", said());
    }

    /// After `STOP` it keeps its connections and answers nothing, as behind a partition. `CONT` ends that.
    pub fn signal_all(&self, signal: Signal) {
        let Some(parent) = self.process.as_ref().map(Child::id) else { return };
        let _ = process::signal(parent, signal);
        let pids =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| process::parent(pid) == Some(parent)).for_each(|pid| _ = process::signal(pid, signal));
    }

    /// A file in its folder, whose `data` has the configuration.
    pub fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        give_away(&path);
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.sql_in("books", sql)
    }

    #[track_caller]
    pub fn sql_in(&self, database: &str, sql: &str) -> String {
        let mut command = self.program("psql");
        command.args(["-XAtq", "-U", "admin", "-d", database, "-c", sql, "-p", &self.address.1.to_string(), "-h"]);
        succeed(command.arg(self.folder.path()))
    }

    fn program(&self, name: &str) -> Command {
        let mut words = self.wrapper.clone();
        if rustix::process::geteuid().is_root() {
            words
                .extend(format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups").split(' ').map(Into::into));
        }
        let mut command = Command::new("env");
        command.args(words).arg(self.programs.join(name)).current_dir(&self.folder).env("LC_ALL", "C");
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The system's, or else a copy of those that `scripts/set-up` has unpacked where another user may not reach them.
fn find_programs(folder: &Path) -> PathBuf {
    let below = |root: &Path| {
        let versions = fs::read_dir(root.join("usr/lib/postgresql")).ok()?.flatten();
        versions.map(|version| version.path().join("bin")).find(|programs| programs.join("initdb").exists())
    };
    let on_path =
        || std::env::split_paths(&std::env::var_os("PATH")?).find(|programs| programs.join("initdb").exists());
    below(Path::new("/")).or_else(on_path).unwrap_or_else(|| {
        let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("postgres/usr");
        assert!(unpacked.exists(), "there is no PostgreSQL; run scripts/set-up");
        succeed(Command::new("cp").arg("-r").arg(unpacked).arg(folder));
        below(folder).unwrap()
    })
}

fn give_away(path: &Path) {
    if rustix::process::geteuid().is_root() {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}
