//! What MPS's logs say of faults.
//!
//! The server's lines come from `libcuda`. Drivers 535 to 575 word them in one way, and later ones in another.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

/// A daemon in the foreground logs to its standard output, which goes to the first of these, and so does its server's.
pub const NAMES: [&str; 2] = ["control.log", "server.log"];

/// Not just "fatal", which the daemon also says of a server that could not start.
const FAULT: &str = "fatal GPU error";
const CLIENTS_FAULT: &str = " encountered a fatal GPU error";

fn read(folder: &Path) -> String {
    NAMES.map(|name| String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap_or_default()).into_owned()).concat()
}

pub fn show_a_fault(folder: &Path) -> bool {
    read(folder).contains(FAULT)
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

/// The first client that met the fault, which need not be the one that caused it.
///
/// The lines about an "error trigging process" are no help: the server writes one for every client on the GPU.
pub fn culprit(folder: &Path) -> Option<u32> {
    read(folder).lines().find_map(|line| {
        let client = line.split_once(CLIENTS_FAULT)?.0.rsplit_once("Client ")?.1;
        client.split(|c: char| !c.is_ascii_digit()).find_map(|number| number.parse().ok())
    })
}

/// Keeps them, under names that are not read.
pub fn rotate(folder: &Path) {
    for name in NAMES {
        let _ = fs::rename(folder.join(name), folder.join(format!("{name}.1")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(messages: &[&str]) -> (bool, Option<u32>) {
        let folder = tempfile::tempdir().unwrap();
        let lines = messages.iter().map(|message| format!("[2026-02-06 09:34:36.386 Server   337] {message}\n"));
        fs::write(folder.path().join(NAMES[0]), lines.collect::<String>()).unwrap();
        (show_a_fault(folder.path()), culprit(folder.path()))
    }

    #[test]
    fn the_first_client_that_met_the_fault_is_named_in_either_wording() {
        let older = [
            "Status of client {11, 1} is ACTIVE",
            "Client process 22 encountered a fatal GPU error.",
            "Server is handling a fatal GPU error.",
            "Status of client {11, 1} is INACTIVE",
            "Client process 11 encountered a fatal GPU error.",
        ];
        let newer = [
            "Client {PID: 22, Context: 1} encountered a fatal GPU error.",
            "Server has begun teardown sequence to handle a fatal GPU error.",
            "All clients belonging to error trigging process 11 will be torn down",
            "All clients belonging to error trigging process 22 will be torn down",
        ];
        assert_eq!([findings(&older), findings(&newer)], [(true, Some(22)); 2]);
        assert_eq!([findings(&older[2..4]), findings(&newer[1..])], [(true, None); 2]);
    }

    #[test]
    fn real_logs_of_killed_and_terminated_clients_show_no_fault() {
        let killed = include_str!("../../../../tests/fixtures/mps/busy-client-killed.txt");
        let terminated = include_str!("../../../../tests/fixtures/mps/client-terminated.txt");
        assert_eq!([findings(&[killed]), findings(&[terminated])], [(false, None); 2]);
    }

    #[test]
    fn a_server_that_could_not_start_is_no_fault() {
        assert_eq!(findings(&["Server encountered a fatal exception. Shutting down"]), (false, None));
    }
}
