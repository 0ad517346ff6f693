//! When MPS is used, how its clients are ended, and who pays for a fault, under `scripts/soft-gpu`.

use std::fs;

use serde_json::{Value, json};
use standfast_control::Process;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Launch, Server, wait_for};

use crate::gpu_support::*;
use crate::operator::{add_tenant, command, fails, operator};
use crate::support::*;

const EXCLUSIVE: (&str, &str) = ("SOFT_GPU_COMPUTE_MODE", "3");
/// A request with this temperature faults.
const POISON: f32 = 0.4321;

/// Shorter than a story.
fn tale(model: &str) -> Value {
    with(&story(model), json!({"prompt": "Once upon a time", "max_tokens": 40}))
}

fn whole_tale(client: &Client, model: &str) -> Vec<String> {
    anonymous(drain(stream(client, &tale(model))))
}

fn one_model(machine: &Machine, settings: &str) -> Launch {
    machine.several_gpus(1, &[("a", settings)], "prefix_cache = 0\nkeeper_grace = '0s'")
}

/// Waits until the executor and the standby of `a` are both inside MPS, or both outside.
#[track_caller]
fn pair(server: &Server, are_clients: bool) -> [Process; 2] {
    let look = || {
        let mut processes = server.status().ok()?.processes;
        processes.retain(|process| process.model.as_deref() == Some("a") && process.tenant.is_none());
        let is_placed = |process: &Process| {
            let environment = fs::read_to_string(format!("/proc/{}/environ", process.pid)).unwrap_or_default();
            let is_outside = environment.contains("CUDA_MPS_PIPE_DIRECTORY=/nonexistent");
            if are_clients { process.mps_server.is_some() } else { is_outside }
        };
        <[Process; 2]>::try_from(processes).ok().filter(|pair| pair.iter().all(is_placed))
    };
    wait_for("an executor and its standby", look).unwrap()
}

fn mps_logs(server: &Server) -> String {
    let domains = fs::read_dir(server.state_dir().join("mps")).into_iter().flatten().flatten();
    let files = domains.flat_map(|domain| fs::read_dir(domain.path()).unwrap().flatten());
    files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect()
}

/// Keeps streams of a model going, one after another, until `change` has returned. None may differ.
fn under_streams<T: Send>(server: &Server, model: &str, expected: &[String], change: impl FnOnce() -> T + Send) -> T {
    let mut events = stream(&server.client, &tale(model));
    let mut first: Vec<_> = events.by_ref().take(2).map(Result::unwrap).collect();
    std::thread::scope(|scope| {
        let change = scope.spawn(change);
        loop {
            assert!(anonymous([std::mem::take(&mut first), drain(events)].concat()) == expected);
            if change.is_finished() {
                return change.join().unwrap();
            }
            events = stream(&server.client, &tale(model));
        }
    })
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn mps_comes_and_goes_with_a_second_model_under_a_stream() {
    let machine = Machine::new();
    let server = one_model(&machine, "").start().unwrap();
    let (expected, _) = (whole_tale(&server.client, "a"), pair(&server, false));
    assert!(!server.status().unwrap().gpus[0].mps && server.banner.contains("without MPS"), "{}", server.banner);
    assert_eq!(mps_logs(&server), "");

    let processes = under_streams(&server, "a", &expected, || {
        command(&server, &["model", "add", TINY, "--name", "b", "--max-model-len", "512"]);
        settled(&server)
    });
    assert!(server.status().unwrap().gpus[0].mps);
    let daemons = processes.map(|process| process::parent(process.mps_server.unwrap()).unwrap());
    under_streams(&server, "a", &expected, || {
        command(&server, &["model", "remove", "b"]);
        pair(&server, false);
        wait_for("the daemons' end", || (!daemons.into_iter().any(process::is_alive)).then_some(())).unwrap();
    });
    let status = server.status().unwrap();
    assert!(!status.gpus[0].mps && status.gpus[0].faults.is_empty());
    assert!(status.recoveries.iter().all(|recovery| recovery.cause.contains("handed over")), "{:?}", status.recoveries);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_share_or_a_dedicated_tenant_brings_mps() {
    for settings in ["gpu_share = 50", "gpu_memory_limit = '2GiB'"] {
        let machine = Machine::new();
        pair(&one_model(&machine, settings).start().unwrap(), true);
    }
    let machine = Machine::new();
    let server = one_model(&machine, "").start().unwrap();
    add_tenant(&server, "own", json!({"dedicated": true}));
    pair(&server, true);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_model_outside_mps_survives_kills_also_under_a_new_keeper() {
    let machine = Machine::new();
    let server = machine.several_gpus(1, &[("a", "")], "keeper_grace = '1h'").start().unwrap();
    let (expected, before) = (whole_tale(&server.client, "a"), pair(&server, false));
    server.replace_keeper().unwrap();
    assert_eq!(pair(&server, false), before);
    let mut events = stream(&server.client, &tale("a"));
    let first: Vec<_> = events.by_ref().take(5).map(Result::unwrap).collect();
    server.kill(&[before[0].pid]).unwrap();
    assert!(anonymous([first, drain(events)].concat()) == expected);
    // That it has never had MPS is no sign that it cannot.
    command(&server, &["model", "add", TINY, "--name", "b"]);
    settled(&server);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn models_are_added_in_an_exclusive_compute_mode() {
    let machine = Machine::new();
    let server = one_model(&machine, "").env(EXCLUSIVE.0, EXCLUSIVE.1).start().unwrap();
    let (expected, before) = (whole_tale(&server.client, "a"), pair(&server, true));
    under_streams(&server, "a", &expected, || command(&server, &["model", "add", TINY, "--name", "b"]));
    assert!(whole_tale(&server.client, "b") == expected);
    let own = add_tenant(&server, "own", json!({"dedicated": true, "models": ["a"]}));
    assert!(whole_tale(&own, "a") == expected);
    assert_eq!(pair(&server, true), before);
    assert!(server.status().unwrap().gpus[0].faults.is_empty());

    let machine = Machine::new();
    let server = one_model(&machine, "").env(EXCLUSIVE.0, EXCLUSIVE.1).args(["--no-mps"]).start().unwrap();
    assert!(fails(&server, &["model", "add", TINY, "--name", "b"]).contains("room for one executor"));
}

/// Returns the server, once the request has failed beside a neighbour whose streams have not changed.
#[track_caller]
fn poison(machine: &Machine, settings: &[(&str, &str)], tries_max: usize) -> Server {
    let launch = machine.two_models("").env("SOFT_GPU_POISON", POISON.to_bits().to_string());
    let server = settings.iter().fold(launch, |launch, (name, value)| launch.env(name, value)).start().unwrap();
    let expected = whole_tale(&server.client, "a");
    let body = with(&short(), json!({"model": "a", "temperature": POISON}));
    let reply = under_streams(&server, "b", &expected, || server.client.post(TEXT, &body).unwrap());
    assert_error(&reply, 500, "generation_failed");
    let tries = machine.faults();
    assert!((2..=tries_max).contains(&tries), "{tries} tries with {settings:?}");
    assert!(whole_tale(&server.client, "a") == expected);
    server
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_request_that_always_faults_fails_by_its_third_try_and_is_named_from_either_log() {
    for (driver, wording) in [("535", "Client process"), ("580", "error trigging process")] {
        let machine = Machine::new();
        let server = poison(&machine, &[("SOFT_MPS_DRIVER", driver)], 3);
        settled(&server);
        assert!(mps_logs(&server).contains(wording));
        let faults = server.status().unwrap().gpus.remove(0).faults;
        assert_eq!(faults.len(), machine.faults());
        assert!(faults.iter().all(|fault| fault.culprit_model.as_deref() == Some("a")), "{faults:?}");
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_request_that_always_faults_fails_alone_if_the_log_names_nobody_or_a_bystander() {
    for names in ["nobody", "bystander"] {
        poison(&Machine::new(), &[("SOFT_MPS_NAMES", names)], 3);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_request_that_always_faults_fails_alone_in_an_exclusive_compute_mode() {
    poison(&Machine::new(), &[EXCLUSIVE], 3);
    // The neighbour is tried first.
    poison(&Machine::new(), &[EXCLUSIVE, ("SOFT_MPS_NAMES", "bystander")], 4);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_busy_client_that_stalls_is_terminated_before_the_kill_and_harms_no_other() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let (expected, [executor, _, neighbour, _]) = (undisturbed(&server), settled(&server));
    let story = FrozenStory::start(&server, "a", executor.pid);
    // No sooner, or the keeper could act on a freeze that has missed the kernels.
    let config = fs::read_to_string(server.config_path()).unwrap();
    fs::write(server.config_path(), config.replace(PATIENT, "")).unwrap();
    command(&server, &["reload"]);
    wait_for("its end", || (!process::is_alive(executor.pid)).then_some(())).unwrap();
    assert!(story.finish() == expected);
    assert_eq!(recoveries(&server, 1)[0], "executor stopped from outside");
    assert_eq!(settled(&server)[2], neighbour);
    let logs = mps_logs(&server);
    assert!(logs.contains("Client termination succeeded") && !logs.contains("fatal"), "{logs}");
    assert!(server.status().unwrap().gpus[0].faults.is_empty());
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_busy_client_whose_link_is_full_is_terminated_before_the_kill_and_harms_no_other() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let (expected, [executor, _, neighbour, _]) = (undisturbed(&server), settled(&server));
    let story = FrozenStory::start(&server, "a", executor.pid);
    // Each of these sends the executor its model's handles again. The keeper resumes it for its termination.
    let (operator, unpin) = (operator(&server), json!({"model": "a", "to": "auto"}));
    let fill_link = || {
        assert_eq!(operator.post("/admin/migrations", &unpin).unwrap().status, 200);
        (!process::is_stopped(executor.pid)).then_some(())
    };
    wait_for("its link to fail", fill_link).unwrap();
    assert!(story.finish() == expected);
    assert_eq!(recoveries(&server, 1)[0], "executor could not be reached");
    assert_eq!(settled(&server)[2], neighbour);
    let logs = mps_logs(&server);
    assert!(logs.contains("Client termination succeeded") && !logs.contains("fatal"), "{logs}");
    assert!(server.status().unwrap().gpus[0].faults.is_empty());
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn the_fault_that_a_busy_kill_causes_is_held_against_nobody() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let expected = undisturbed(&server);
    for round in 1..=2 {
        let [executor, _, neighbour, _] = settled(&server);
        // The neighbour meets the fault before the keeper can act on the kill.
        let strike = || {
            freeze(server.keeper_pid());
            kill(executor.pid);
            wait_for("the fault", || (mps_logs(&server).matches("Server has begun").count() >= round).then_some(()))
                .unwrap();
            process::signal(neighbour.pid, Signal::CONT).unwrap();
            wait_for("the neighbour's end", || (!process::is_alive(neighbour.pid)).then_some(())).unwrap();
            process::signal(server.keeper_pid(), Signal::CONT).unwrap();
        };
        let repeated = survives(&server, &expected, strike);
        assert!(repeated <= 2.0, "{repeated} rows were computed again");
    }
    settled(&server);
    let status = server.status().unwrap();
    assert_eq!(status.gpus[0].faults.iter().map(|fault| fault.culprit_pid).collect::<Vec<_>>(), [None; 2]);
}
