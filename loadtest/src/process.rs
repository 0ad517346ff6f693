//! Signals to, and figures about, the processes of a server that we started.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

pub fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill_process(Pid::from_raw(pid.try_into()?).context("pid 0 is no process")?, signal)?)
}

/// Stops these processes and their descendants, so that none outlives another, then kills them and waits.
pub fn kill_trees(roots: &[u32]) {
    let (mut stopped, mut found) = (Vec::new(), roots.to_vec());
    while !found.is_empty() {
        found.iter().for_each(|&pid| _ = signal(pid, Signal::STOP));
        stopped.append(&mut found);
        let is_new = |pid: &u32| !stopped.contains(pid) && parent(*pid).is_some_and(|parent| stopped.contains(&parent));
        found = all().filter(is_new).collect();
    }
    for &pid in &stopped {
        // An MPS manager's group has MPS in it.
        let _ = Pid::from_raw(pid as i32).map(|leader| kill_process_group(leader, Signal::KILL));
        let _ = signal(pid, Signal::KILL);
    }
    let _ = crate::wait_for("their end", || (!stopped.iter().any(|&pid| is_alive(pid))).then_some(()));
}

pub fn children(pid: u32) -> Vec<u32> {
    all().filter(|&child| parent(child) == Some(pid)).collect()
}

/// A launcher or a keeper.
pub fn is_serve_command(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.split(|&byte| byte == 0).nth(1) == Some(b"serve"))
}

fn all() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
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

/// A field of `smaps_rollup`, such as `Pss`.
pub fn memory_bytes(pid: u32, field: &str) -> Result<u64> {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))?;
    let kibibytes =
        rollup.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next());
    Ok(kibibytes.with_context(|| format!("the kernel reports no {field}"))?.parse::<u64>()? << 10)
}

/// What each descriptor refers to, and the path through which that can be opened.
pub fn handles(pid: u32) -> Result<Vec<(String, PathBuf)>> {
    let describe = |entry: fs::DirEntry| Some((fs::read_link(entry.path()).ok()?.display().to_string(), entry.path()));
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().filter_map(describe).collect())
}

/// How many descriptors it has, for finding leaks. Those for one SQLite file count once, as do those for one process,
/// because SQLite keeps spare ones while a file is locked, and a pidfd may have been passed more than once.
pub fn descriptor_count(pid: u32) -> Result<usize> {
    let identity = |(target, path): (String, PathBuf)| {
        if target.contains("pidfd") {
            let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{}", path.file_name()?.display())).ok()?;
            // Each one for a process that has gone counts, since they all show -1.
            let process = info.lines().find(|line| line.starts_with("Pid:") && !line.ends_with("-1"));
            Some(process.map_or_else(|| path.display().to_string(), String::from))
        } else {
            Some(if target.contains("/standfast.db") { target } else { path.display().to_string() })
        }
    };
    Ok(handles(pid)?.into_iter().filter_map(identity).collect::<HashSet<_>>().len())
}

/// The name of each memfd that it holds, and the memory behind that.
pub fn shared_memory(pid: u32) -> Result<Vec<(String, u64)>> {
    let memfds = handles(pid)?.into_iter().filter(|(name, _)| name.starts_with("/memfd:"));
    let files =
        memfds.filter_map(|(name, path)| fs::metadata(path).ok().map(|file| (file.ino(), (name, file.blocks() * 512))));
    Ok(files.collect::<HashMap<_, _>>().into_values().collect())
}
