//! The keeper becomes a new binary in place, and adopts its own children. The supervisor then replaces them in turn.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use standfast_ipc::{Hall, hold_signals, is_readable_within};

use crate::reception::{Call, DOOR, Standing};
use crate::signals::HEEDED;
use crate::state_dir;

pub const CHECK_PASSED: &str = "The configuration is valid.";
/// Set for the keeper that an upgrade starts.
const UPGRADED: &str = "STANDFAST_UPGRADED";
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(20);

/// Asks a running server to upgrade, and waits until it has.
pub fn request_upgrade(state_dir: Option<&Path>, admin_port: u16, binary: Option<&Path>) -> Result<()> {
    let path = crate::locate(state_dir, admin_port)?;
    let absent = || format!("no server is running with the state directory {} (--state-dir)", path.display());
    let hall = Hall::open(&path.join(state_dir::HALL)).with_context(absent)?;
    let binary = binary.map(std::path::absolute).transpose()?;
    let mut standing = call(&hall, &Call::Upgrade { binary })?.with_context(absent)?;
    let mut last_heard = Instant::now();
    while standing == Standing::Changing {
        thread::sleep(POLL_PAUSE);
        match call(&hall, &Call::Ask)? {
            Some(news) => (standing, last_heard) = (news, Instant::now()),
            None => ensure!(last_heard.elapsed() < PATIENCE, "the new keeper has exited; the server's log says why"),
        }
    }
    match standing {
        Standing::Failing(cause) => bail!(cause),
        _ => Ok(()),
    }
}

/// `None` if no keeper is there, or it has left.
fn call(hall: &Hall, call: &Call) -> Result<Option<Standing>> {
    let Some(keeper) = hall.connect(DOOR)? else { return Ok(None) };
    ensure!(keeper.wait(PATIENCE)?, "the keeper does not answer; run its serve command again to replace it");
    if keeper.receive::<()>()?.is_none() || keeper.send(call, &[]).is_err() {
        return Ok(None);
    }
    Ok(keeper.receive()?.map(|(standing, _)| standing))
}

/// Has the binary try this server's command line. By default it is whatever that command's first word now names.
pub fn check(binary: Option<PathBuf>, expected_output: &str) -> Result<OsString> {
    let binary = binary.map(OsString::from).or_else(|| env::args_os().next()).unwrap_or_default();
    let output = run_check(&binary).with_context(|| format!("cannot run {}", binary.display()))?;
    ensure!(
        output.status.success() && output.stdout.starts_with(CHECK_PASSED.as_bytes()),
        "{} does not accept this server's command ({}): {}",
        binary.display(),
        output.status,
        String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ")
    );
    // Nothing shows that a changed one would load, and by then the old processes would be gone.
    ensure!(
        output.stdout == expected_output.as_bytes(),
        "the configuration file has changed; reload it first, or restart the server instead"
    );
    Ok(binary)
}

fn run_check(binary: &OsStr) -> io::Result<Output> {
    let mut command = same_command(binary);
    let mut check =
        command.arg("--check").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    if !is_readable_within(pidfd_open(Pid::from_child(&check), PidfdFlags::empty())?.as_fd(), PATIENCE)? {
        check.kill()?;
        return check.wait().and(Err(io::ErrorKind::TimedOut.into()));
    }
    check.wait_with_output()
}

/// Returns only if it fails. The pid stays, so a shell or a service manager notices nothing.
pub fn become_binary(binary: &OsStr) -> io::Error {
    // The new program has no handlers at first.
    hold_signals(&HEEDED, true);
    let error = same_command(binary).env(UPGRADED, "1").exec();
    hold_signals(&HEEDED, false);
    error
}

pub fn has_just_upgraded() -> bool {
    env::var_os(UPGRADED).is_some()
}

/// A keeper that is restarted after its binary was replaced carries out an upgrade too.
pub fn is_outdated(pid: u32) -> bool {
    let file = |process: &str| fs::metadata(format!("/proc/{process}/exe")).map(|file| (file.dev(), file.ino())).ok();
    has_just_upgraded() || file(&pid.to_string()) != file("self")
}

fn same_command(binary: &OsStr) -> Command {
    let mut command = Command::new(binary);
    command.args(env::args_os().skip(1));
    command
}
