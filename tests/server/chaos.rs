//! `standfast chaos`, which brings its own server.

use std::io::Read;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::support::*;

fn chaos(arguments: &str) -> Output {
    Command::new(BINARY).arg("chaos").args(arguments.split(' ')).env("TMPDIR", quick_disk()).output().unwrap()
}

#[track_caller]
fn outcome(arguments: &str) -> Value {
    let output = chaos(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Whether it has passed, with what it prints, its errors, and its picture.
fn drawn(arguments: &str) -> (bool, [String; 3]) {
    let folder = tempfile::tempdir().unwrap();
    let picture = folder.path().join("chaos.svg");
    let output = chaos(&format!("{arguments} --svg {}", picture.display()));
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(matches!(output.status.code(), Some(0 | 1)) && picture.exists(), "{text}{errors}");
    (output.status.success(), [text, errors, std::fs::read_to_string(picture).unwrap()])
}

#[test]
fn every_kind_of_fault_is_survived_and_drawn() {
    let (has_passed, [text, errors, picture]) = drawn("--seed 1 --faults 10 --every 200ms --tokens 60");
    assert!(has_passed, "{text}{errors}");
    for row in ["none (control)", "E  kill executor", "k  stop keeper", "U  upgrade", "M  replace model", "stream 4"] {
        assert!(text.contains(row), "{row} in {text}");
    }
    assert!(text.lines().last().unwrap().starts_with("Passed: 10 faults.") && text.contains("└0 s"), "{text}");
    for label in ["Passed: 10 faults.", "keeper", "\n0 s\n", "the same with no fault"] {
        assert!(picture.contains(label), "{label}");
    }
}

#[test]
fn a_hail_of_kills_leaves_no_trace() {
    let outcome =
        outcome("--seed 2 --faults 120 --every 50ms --streams 8 --only kill-gateway,kill-executor,kill-standby");
    assert!(outcome["completed"].as_u64().unwrap() > 16 && outcome["recoveries"].as_array().unwrap().len() >= 80);
    assert_eq!(outcome["control_ms"].as_array().unwrap().len(), 20);
}

#[test]
fn two_faults_at_once_with_drains_change_no_byte_and_no_bill() {
    let outcome = outcome("--seed 4 --faults 12 --at-once 2 --drains 2 --every 100ms --tokens 60");
    let count = |name: &str| outcome[name].as_u64().unwrap();
    assert_eq!(outcome["faults"].as_array().unwrap().last().unwrap()["round"], 6);
    assert!(count("completed") > 0 && count("refused") + count("cut") > 0, "{outcome}");
    assert!(count("bills") >= count("completed") && count("wrong_bills") == 0);
}

#[test]
#[ignore = "soak"]
fn soak_a_thousand_faults_two_at_once() {
    let outcome = outcome("--seed 1 --faults 1000 --at-once 2 --drains 40 --every 250ms --streams 8");
    assert!(["completed", "hung_up", "cut"].iter().all(|name| outcome[name].as_u64().unwrap() > 0));
}

#[test]
fn a_broken_recovery_is_caught_and_looks_failed() {
    // Nothing is broken if each fault finds the executor between requests.
    let run = || Some(drawn("--seed 3 --faults 3 --every 200ms --only kill-executor --break-recovery"));
    let (_, [text, errors, picture]) = wait_for("a failure", || run().filter(|(has_passed, _)| !has_passed)).unwrap();
    assert!(errors.contains("wrong replies: ") && errors.contains("--seed 3"), "{errors}");
    let is_client = |line: &&str| ["stream ", "unstreamed "].iter().any(|title| line.trim_start().starts_with(title));
    assert!(text.lines().filter(is_client).any(|line| line.contains('X')), "{text}");
    assert!(text.lines().last().unwrap().starts_with("FAILED: "), "{text}");
    assert!(["FAILED: ", "wrong replies: ", "wrong reply"].iter().all(|label| picture.contains(label)));
}

/// Has the ledger of a server under the given folder overcharge one tenant's first complete request by a token.
const OVERCHARGE: &str = r#"
import glob, sqlite3, sys, time
print(flush=True)
while True:
    try:
        [path] = glob.glob(sys.argv[1] + "/.tmp*/state/standfast.db")
        sqlite3.connect(path).executescript("""
            CREATE TRIGGER overcharge AFTER INSERT ON requests BEGIN
                UPDATE requests SET completion_tokens = completion_tokens + 1 WHERE id = new.id
                AND number = (SELECT min(number) FROM requests WHERE tenant = 'plain' AND outcome = 'complete');
            END""")
        break
    except (ValueError, sqlite3.OperationalError):
        time.sleep(0.02)
"#;

fn chaos_with_an_overcharge() -> Output {
    let folder = tempfile::tempdir_in(quick_disk()).unwrap();
    let mut python = Command::new("python3");
    let mut editor = python.args(["-c", OVERCHARGE]).arg(folder.path()).stdout(Stdio::piped()).spawn().unwrap();
    editor.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let arguments = "chaos --seed 5 --faults 1 --only reload --every 200ms --tokens 20".split(' ');
    let output = Command::new(BINARY).args(arguments).env("TMPDIR", folder.path()).output().unwrap();
    editor.kill().unwrap();
    editor.wait().unwrap();
    output
}

#[test]
fn a_bill_that_is_wrong_by_one_token_is_caught() {
    // No bill is wrong if the editor comes after that request.
    let output =
        wait_for("a failure", || Some(chaos_with_an_overcharge()).filter(|run| !run.status.success())).unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1) && errors.contains("- wrong bills: 1, "), "{errors}");
}

#[test]
fn an_interrupt_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(BINARY);
    let mut run =
        command.args(["chaos", "--every", "1h"]).env("TMPDIR", folder.path()).stderr(Stdio::null()).spawn().unwrap();
    let children = || {
        let sockets = std::fs::read_dir(folder.path()).ok()?.next()?.ok()?.path().join("state/sockets");
        let pids = std::fs::read_dir(sockets)
            .ok()?
            .flatten()
            .filter_map(|adoption_socket| adoption_socket.file_name().to_str()?.parse().ok());
        Some(pids.collect::<Vec<u32>>()).filter(|pids| pids.len() == 4)
    };
    let mut pids = wait_for("its server", children).unwrap();
    pids.extend(process::parent(pids[0]));
    process::signal(run.id(), Signal::TERM).unwrap();
    assert!(!run.wait().unwrap().success() && std::fs::read_dir(folder.path()).unwrap().next().is_none());
    wait_for("its server's end", || (!pids.iter().any(|&pid| process::is_alive(pid))).then_some(())).unwrap();
}
