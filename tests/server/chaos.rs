//! `standfast chaos`, which brings its own server.

use std::process::{Command, Output, Stdio};

use serde_json::Value;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::support::*;

fn chaos(arguments: &str) -> Output {
    Command::new(BINARY).arg("chaos").args(arguments.split(' ')).output().unwrap()
}

#[test]
fn every_kind_of_fault_is_survived_and_drawn() {
    let folder = tempfile::tempdir().unwrap();
    let picture = folder.path().join("chaos.svg");
    let output = chaos(&format!("--seed 1 --faults 8 --every 200ms --svg {}", picture.display()));
    let (text, picture) = (String::from_utf8(output.stdout).unwrap(), std::fs::read_to_string(picture).unwrap());
    assert!(output.status.success(), "{text}{}", String::from_utf8_lossy(&output.stderr));
    assert!("EGSKegkU".chars().all(|letter| text.lines().next().unwrap().contains(letter)), "{text}");
    assert!(text.contains("stream 4  ") && text.contains(" 0 failed, 0 wrong") && picture.contains("stop keeper"));
}

#[test]
fn a_hail_of_kills_leaves_no_trace() {
    let output =
        chaos("--seed 2 --faults 120 --every 50ms --streams 8 --only kill-gateway,kill-executor,kill-standby --json");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let outcome: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(outcome["completed"].as_u64().unwrap() > 16 && outcome["recoveries"].as_array().unwrap().len() >= 80);
}

#[test]
fn a_broken_recovery_is_caught() {
    let output = chaos("--seed 3 --faults 3 --every 200ms --only kill-executor --break-recovery");
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(1) && error.contains("replies are wrong") && error.contains("--seed 3"),
        "{error}"
    );
}

#[test]
fn an_interrupt_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    let mut run =
        command.args(["chaos", "--every", "1h"]).env("TMPDIR", folder.path()).stderr(Stdio::null()).spawn().unwrap();
    let children = || {
        let sockets = std::fs::read_dir(folder.path()).ok()?.next()?.ok()?.path().join("state/sockets");
        let pids =
            std::fs::read_dir(sockets).ok()?.flatten().filter_map(|door| door.file_name().to_str()?.parse().ok());
        Some(pids.collect::<Vec<u32>>()).filter(|pids| pids.len() == 4)
    };
    let mut pids = wait_for("its server", children).unwrap();
    pids.extend(process::parent(pids[0]));
    process::signal(run.id(), Signal::TERM).unwrap();
    assert!(!run.wait().unwrap().success() && std::fs::read_dir(folder.path()).unwrap().next().is_none());
    wait_for("its server's end", || (!pids.iter().any(|&pid| process::is_alive(pid))).then_some(())).unwrap();
}
