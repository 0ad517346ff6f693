//! Signals to, and figures about, the processes of a server that we started.

use std::ffi::OsString;
use std::fs;

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

pub fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(pid.try_into()?).context("pid 0 is no process")?, signal)?)
}

pub fn kill_group(leader: u32) {
    let _ = Pid::from_raw(leader as i32).map(|leader| kill_process_group(leader, Signal::KILL));
}

/// The fields of `/proc/PID/stat` from the state on.
fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(String::from).collect())
}

/// A zombie holds no memory and no handle, so it counts as gone.
pub fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields[0] != "Z")
}

pub fn parent(pid: u32) -> Option<u32> {
    stat(pid)?[1].parse().ok()
}

pub fn is_stopped(pid: u32) -> bool {
    stat(pid).is_some_and(|fields| fields[0] == "T")
}

/// Of each living thread, by its id.
pub fn cpu_seconds(pid: u32) -> Result<Vec<(OsString, f64)>> {
    let seconds = |thread: fs::DirEntry| {
        let times = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.file_name(), times.split(' ').next()?.parse::<f64>().ok()? / 1e9))
    };
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?.flatten().filter_map(seconds).collect())
}

pub fn pss_bytes(pid: u32) -> Result<u64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kibibytes = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next());
    Ok(kibibytes.context("the kernel reports no PSS")?.parse::<u64>()? << 10)
}

/// What each descriptor refers to, and the memory or disk behind it.
pub fn handles(pid: u32) -> Result<Vec<(String, u64)>> {
    use std::os::unix::fs::MetadataExt;
    let describe = |entry: fs::DirEntry| {
        Some((fs::read_link(entry.path()).ok()?.display().to_string(), fs::metadata(entry.path()).ok()?.blocks() * 512))
    };
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().filter_map(describe).collect())
}
