//! The CUDA device and MPS, under `scripts/soft-gpu`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use standfast_control::{DeviceName, Process, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Launch, Server, wait_for};
use tempfile::TempDir;

use crate::reference::check_tiny;
use crate::support::*;

const ROWS: &str = "standfast_step_tokens_total";
const PROMPT_TOKENS: usize = 70;
const REPLY_TOKENS: usize = 300;

/// A machine of its own, so that tests do not share GPU memory.
pub struct Machine(TempDir);

impl Machine {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(std::env::var("SOFT_GPU_DIR").expect("run this under scripts/soft-gpu")).unwrap())
    }

    pub fn launch(&self, launch: Launch) -> Launch {
        launch.env("SOFT_GPU_DIR", self.0.path()).args(["--device", "cuda:0"])
    }

    /// Two models, `a` and `b`. `settings` are added to the first.
    pub fn two_models(&self, settings: &str) -> Launch {
        let entry = |name| format!("[[models]]\nsource = '{TINY}'\nname = '{name}'\nmax_model_len = 512\n");
        self.launch(launch()).config(entry("a") + settings + "\n" + &entry("b")).unwrap()
    }

    /// Takes all the GPU memory that there is or will be, until it is dropped.
    fn hog(&self) -> File {
        let file = File::create(self.0.path().join("gpu0/hog")).unwrap();
        file.lock().unwrap();
        file.set_len(1 << 40).unwrap();
        file
    }
}

/// Waits until each model has its executor in one MPS server and its standby in another. They come in that order.
fn settled(server: &Server) -> [Process; 4] {
    let probe = || {
        let mut processes = server.status().ok()?.processes.split_off(2);
        processes.sort_by_key(|process| (process.model.clone(), process.role == Role::Standby));
        let processes: [Process; 4] = processes.try_into().ok()?;
        let [a, a_standby, b, b_standby] = processes.each_ref().map(|process| process.mps_server);
        let is_placed = a == b && a_standby == b_standby && a != a_standby;
        let is_alive =
            |process: &Process| process::is_alive(process.pid) && process.mps_server.is_some_and(process::is_alive);
        (is_placed && processes.iter().all(is_alive)).then_some(processes)
    };
    wait_for("two full domains", probe).unwrap()
}

fn story(model: &str) -> Value {
    json!({"model": model, "prompt": "x".repeat(PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "ignore_eos": true, "seed": 5, "logprobs": 1})
}

/// Streams from both models, and calls `strike` while both executors are frozen in mid-reply. Checks that no byte
/// changes, and returns how many rows were computed twice.
#[track_caller]
fn survives(server: &Server, expected: &[String], strike: impl FnOnce()) -> f64 {
    let before = server.metric(ROWS).unwrap();
    let executors = || server.status().unwrap().processes.into_iter().filter(|process| process.role == Role::Executor);
    let frozen: Vec<_> = executors().collect();
    let streams = frozen.iter().map(|executor| {
        let model = executor.model.as_deref().unwrap();
        let mut events = stream(&server.client, &story(model));
        let first: Vec<_> = events.by_ref().take(5).map(Result::unwrap).collect();
        process::signal(executor.pid, Signal::STOP).unwrap();
        (first, events)
    });
    let streams: Vec<_> = streams.collect();
    assert_eq!(server.metric("standfast_requests_running").unwrap(), 2.0, "a reply was over before the strike");
    strike();
    frozen.iter().for_each(|executor| _ = process::signal(executor.pid, Signal::CONT));
    for (first, rest) in streams {
        assert!(anonymous([first, drain(rest)].concat()) == expected);
    }
    assert!(server.status().unwrap().models.iter().all(|model| model.loads == 1));
    server.metric(ROWS).unwrap() - before - 2.0 * (PROMPT_TOKENS + REPLY_TOKENS - 1) as f64
}

fn undisturbed(server: &Server) -> Vec<String> {
    anonymous(drain(stream(&server.client, &story("a"))))
}

fn kill(pid: u32) {
    process::signal(pid, Signal::KILL).unwrap();
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn tiny_llamas_match_from_machine_code_and_from_ptx() {
    for (name, capability) in [("tiny-llama", "90"), ("tiny-llama-odd", "80")] {
        let machine = Machine::new();
        let server = machine.launch(model(&fixture(name))).env("SOFT_GPU_CAPABILITY", capability).start().unwrap();
        check_tiny(&server.client, &fixture(name));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn executors_are_confirmed_clients_with_their_shares_and_are_ended_through_mps() {
    let machine = Machine::new();
    let mut server = machine.two_models("gpu_share = 30\ngpu_memory_limit = '2GiB'").start().unwrap();
    let processes = settled(&server);
    assert!(server.banner.contains("shared through MPS") && server.status().unwrap().recoveries.is_empty());
    let environment = |pid: u32| fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
    for Process { pid, model, device, .. } in &processes {
        let has = |setting| environment(*pid).contains(setting);
        assert_eq!(*device, Some(DeviceName::Cuda(0)));
        assert_eq!(
            [has("ACTIVE_THREAD_PERCENTAGE=30"), has("PINNED_DEVICE_MEM_LIMIT=0=2048M")],
            [model.as_deref() == Some("a"); 2]
        );
    }
    let maps = |pid: u32| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    assert!(
        !maps(server.keeper_pid()).contains("libcuda") && !maps(server.pid(Role::Gateway).unwrap()).contains("libcuda")
    );
    let is_weights = |line: &&str| line.contains("/gpu0/") && line.contains(" r--s ");
    let weights = |index: usize| {
        maps(processes[index].pid).lines().find(is_weights).unwrap().rsplit(' ').next().map(String::from)
    };
    assert!(weights(0) == weights(1) && weights(0) != weights(2));

    process::signal(server.keeper_pid(), Signal::TERM).unwrap();
    assert!(server.wait_for_exit().unwrap().success());
    let log = |domain| fs::read_to_string(server.state_dir().join(format!("mps/cuda:0-{domain}/control.log"))).unwrap();
    for Process { pid, mps_server, .. } in processes {
        assert!((log(0) + &log(1)).contains(&format!("terminate_client {} {pid}", mps_server.unwrap())));
        assert!(!process::is_alive(pid) && !process::is_alive(mps_server.unwrap()));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_executor_changes_no_stream_keeps_its_kv_and_rejoins_the_others() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let expected = undisturbed(&server);
    for victims in [&[0][..], &[2], &[1, 0]] {
        let processes = settled(&server);
        let repeated = survives(&server, &expected, || victims.iter().for_each(|&index| kill(processes[index].pid)));
        assert!(repeated <= 1.0, "{repeated} rows were computed again");
    }
    settled(&server);
    let status = server.status().unwrap();
    assert!(
        status.recoveries.iter().any(|recovery| recovery.cause.contains("handed over"))
            && status.gpus[0].faults.is_empty()
    );
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_mps_server_daemon_or_warden_changes_no_stream_and_keeps_the_kv() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let expected = undisturbed(&server);
    for generations_up in 0..3 {
        let [executor, standby, ..] = settled(&server);
        let victim = (0..generations_up).fold(executor.mps_server.unwrap(), |pid, _| process::parent(pid).unwrap());
        let strike = || {
            kill(victim);
            wait_for("the flip", || (!process::is_alive(executor.pid)).then_some(())).unwrap();
        };
        assert!(survives(&server, &expected, strike) <= 2.0);
        assert_eq!(settled(&server)[0].pid, standby.pid);
        assert!(!process::is_alive(executor.mps_server.unwrap()));
    }
    assert_eq!(server.status().unwrap().gpus[0].faults.len(), 3);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_neighbours_wild_write_changes_no_stream_and_is_traced_to_it() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let (expected, [executor, standby, ..]) = (undisturbed(&server), settled(&server));
    let mut neighbour = Command::new("python3");
    neighbour.arg(fixture("../../scripts/gpu_check/neighbour.py")).args([&executor.pid.to_string(), "unmapped"]);
    let mut neighbour = neighbour.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(neighbour.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(said.next().unwrap(), "ready");

    // The software driver also scrambles the KV pages of each client that learns of the fault.
    let repeated = survives(&server, &expected, || {
        writeln!(neighbour.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(said.next().unwrap(), "700");
    });
    neighbour.wait().unwrap();
    assert!(repeated > 2.0 * PROMPT_TOKENS as f64, "the pages of both models must be computed again");
    assert_eq!(settled(&server)[0].pid, standby.pid);
    let [fault] = &server.status().unwrap().gpus[0].faults[..] else { panic!("not one fault") };
    assert!(
        fault.error.contains("ILLEGAL_ADDRESS")
            && fault.culprit_pid == Some(neighbour.id())
            && fault.culprit_model.is_none()
    );
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn with_less_or_no_mps_it_says_so_and_still_recovers() {
    for (settings, says) in [
        (&[("PATH", "/nonexistent")][..], "time-sliced, without MPS: cannot run nvidia-cuda-mps-control"),
        (&[("SOFT_MPS_SERVERS_MAX", "0")], "time-sliced, without MPS: cuInit failed"),
        (&[("SOFT_MPS_SERVERS_MAX", "1")], "some executors run outside MPS"),
        (&[("SOFT_MPS_SERVERS_MAX", "1"), ("SOFT_GPU_COMPUTE_MODE", "3")], "shared through MPS"),
    ] {
        let machine = Machine::new();
        let launch = settings.iter().fold(machine.two_models(""), |launch, (name, value)| launch.env(name, value));
        let server = launch.start().unwrap();
        assert!((server.log().unwrap() + &server.banner).contains(says), "{}", server.banner);
        assert_eq!(server.pids().unwrap().len(), 6);
        let executor = server.pid(Role::Executor).unwrap();
        assert!(survives(&server, &undisturbed(&server), || kill(executor)) <= 1.0);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_gpu_that_fills_up_harms_no_stream_and_refuses_new_work_while_it_must() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let (expected, [executor, standby, ..]) = (undisturbed(&server), settled(&server));
    let hog = machine.hog();
    // The standby needs no new memory to take over.
    survives(&server, &expected, || kill(executor.pid));
    survives(&server, &expected, || {
        kill(standby.pid);
        let error = wait_for("the failure", || server.status().unwrap().models.remove(0).error).unwrap();
        assert!(error.contains("OUT_OF_MEMORY"), "{error}");
        assert_error(&server.client.post(TEXT, &story("a")).unwrap(), 503, "model_unavailable");
        drop(hog);
    });
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_keeper_leaves_no_mps_behind() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let servers = settled(&server).map(|process| process.mps_server.unwrap());
    let daemons = servers.map(|server| process::parent(server).unwrap());
    kill(server.keeper_pid());
    wait_for("MPS to end", || servers.iter().chain(&daemons).all(|&pid| !process::is_alive(pid)).then_some(()))
        .unwrap();
}
