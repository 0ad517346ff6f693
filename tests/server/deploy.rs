//! The server as a container's first process, and under systemd's protocol.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use rustix::io::{read, retry_on_intr};
use serde_json::json;
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{TIMEOUT, wait_for};

use crate::support::*;

#[test]
fn the_containers_first_process_replaces_the_keeper_and_passes_signals_on() {
    let mut server = model(TINY).args(["--cpu-kernels", "portable"]).start().unwrap();
    let (first_process, story) = (server.command_pid(), with(&endless(), json!({"max_tokens": 5000, "seed": 1})));
    let expected = anonymous(drain(stream(&server.client, &story)));
    let events = stream(&server.client, &story);
    for (round, signal) in [Signal::KILL, Signal::STOP].into_iter().enumerate() {
        process::signal(server.pid(Role::Keeper).unwrap(), signal).unwrap();
        recoveries(&server, round + 1);
    }
    process::signal(first_process, Signal::USR2).unwrap();
    assert_eq!(recoveries(&server, 5)[..3], ["keeper died", "keeper stalled", "keeper upgraded"]);
    assert!(anonymous(drain(events)) == expected);

    // The dead keepers' children have been reaped.
    wait_for("no zombie", || process::children(first_process).into_iter().all(process::is_alive).then_some(()))
        .unwrap();

    let pids = server.pids().unwrap();
    process::signal(pids[0], Signal::KILL).unwrap();
    wait_for("its end", || (!process::is_alive(pids[0])).then_some(())).unwrap();
    process::signal(first_process, Signal::TERM).unwrap();
    assert!(server.wait_for_exit().unwrap().success() && !pids.into_iter().any(process::is_alive));
}

#[test]
fn systemd_is_told_of_readiness_and_of_life() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut message) = (folder.path().join("notify"), [0; 64]);
    let socket = UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let launch = in_shell(folder.path(), "WATCHDOG_PID=$$").env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "1000000");
    let starting = std::thread::spawn(|| launch.args(["--model", TINY]).start().unwrap());
    let mut hear = || retry_on_intr(|| read(&socket, &mut message)).map(|length| message[..length].to_vec()).unwrap();
    while hear() != b"READY=1\n" {}
    (0..3).for_each(|_| assert_eq!(hear(), b"WATCHDOG=1\n"));
    // The main process goes on answering, and systemd hears nothing of a keeper's death.
    let server = starting.join().unwrap();
    server.replace_keeper().unwrap();
    (0..3).for_each(|_| assert_eq!(hear(), b"WATCHDOG=1\n"));
}

#[test]
fn the_unit_has_root_make_a_gpus_missing_device_files() {
    let unit = fs::read_to_string(fixture("../../deploy/standfast.service")).unwrap();
    let command = unit.lines().find_map(|line| line.strip_prefix("ExecStartPre=-+")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &command.replace("/dev/nvidia", "dev-nvidia")]).env("PATH", folder.path());
        let output = shell.current_dir(&folder).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    symlink("/bin/ls", folder.path().join("ls")).unwrap();
    assert_eq!(run(), "", "without a driver");
    ["nvidia-smi", "nvidia-modprobe"].iter().for_each(|name| symlink("/bin/echo", folder.path().join(name)).unwrap());
    for file in ["dev-nvidia3", "dev-nvidia-uvm"] {
        assert_eq!(run(), "-L\n-u -c 0\n");
        fs::write(folder.path().join(file), "").unwrap();
    }
    assert_eq!(run(), "", "a restart does not wait for the driver");
}
