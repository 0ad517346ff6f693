//! What MPS's logs say of faults. The wording is NVIDIA's to change, so little of it is relied on.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// A daemon in the foreground logs to its standard output, which goes to the first of these, and so does its server's.
pub const NAMES: [&str; 2] = ["control.log", "server.log"];

fn read(folder: &Path) -> String {
    NAMES.map(|name| String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).to_lowercase()).concat()
}

pub fn show_a_fault(folder: &Path) -> bool {
    read(folder).contains("fatal")
}

/// Idle clients make no call that could fail, so only the log tells of a fault among them.
pub fn wait_for_a_fault(folder: &Path) -> io::Result<()> {
    let mut changes = File::from(inotify::init(CreateFlags::CLOEXEC)?);
    inotify::add_watch(&changes, folder, WatchFlags::MODIFY)?;
    while !show_a_fault(folder) {
        let _events = changes.read(&mut [0; 4096])?;
    }
    Ok(())
}

/// The numbers that follow a mention of what triggered a fault.
pub fn culprits(folder: &Path) -> Vec<u32> {
    let log = read(folder);
    let mentions = log.lines().filter_map(|line| Some(line.split_once("trigger")?.1));
    mentions
        .flat_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()))
        .collect()
}
