//! The CUDA device and MPS, under `scripts/soft-gpu`.

use std::fs;

use safetensors::Dtype;
use serde_json::json;
use standfast_control::{DeviceName, Process, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::api::check_failure;
use crate::checkpoints::Folder;
use crate::embeddings::check_vectors;
use crate::gpu_support::*;
use crate::operator::{add_tenant, replace};
use crate::reference::check_tiny;
use crate::support::*;

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn every_family_matches_from_machine_code_and_from_ptx() {
    for (name, capability) in [
        ("tiny-llama", "90"),
        ("tiny-llama-odd", "80"),
        ("tiny-mistral", "90"),
        ("tiny-qwen2", "90"),
        ("tiny-qwen3", "90"),
    ] {
        let machine = Machine::new();
        let server = machine.launch(model(&fixture(name))).env("SOFT_GPU_CAPABILITY", capability).start().unwrap();
        check_tiny(&server.client, &fixture(name));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn encoders_match_and_give_the_same_bits_after_a_kill() {
    for name in ["tiny-bert", "tiny-roberta"] {
        let machine = Machine::new();
        let server = machine.launch(model(&fixture(name))).start().unwrap();
        let vectors = check_vectors(&server.client, name);
        replace(&server, Role::Executor);
        assert_eq!(check_vectors(&server.client, name), vectors);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn schemas_and_scored_prompts_stay_within_a_step_of_few_outputs() {
    let machine = Machine::new();
    let server = machine.launch(model(TINY)).config("limits.max_running = 4").unwrap().start().unwrap();
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": [1, 1, 1, 1, 1, 1]}}});
    let body =
        json!({"prompt": "abcdefghijklmnopqrstuvwxyz", "n": 3, "echo": true, "logprobs": 1, "response_format": format});
    for choice in post(&server.client, &body)["choices"].as_array().unwrap() {
        assert_eq!(choice["text"].as_str().unwrap()[26..].split_whitespace().collect::<String>(), "[1,1,1,1,1,1]");
        assert!(
            choice["logprobs"]["token_logprobs"].as_array().unwrap()[1..]
                .iter()
                .all(|logprob| logprob.as_f64().unwrap() < 0.0)
        );
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn an_f16_checkpoint_matches_and_logits_that_are_no_numbers_fail_alone() {
    let (machine, folder) = (Machine::new(), Folder::tiny_llama());
    folder.merge_shards(Dtype::F16);
    check_tiny(&machine.launch(model(&folder)).start().unwrap().client, folder.as_ref());

    let folder = Folder::failing_after_green();
    check_failure(&machine.launch(model(&folder)).start().unwrap().client);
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
fn a_killed_executor_changes_no_stream_and_keeps_the_kv_and_if_it_was_busy_its_server_is_replaced() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let expected = undisturbed(&server);
    for victims in [&[0][..], &[2], &[1, 0]] {
        let processes = settled(&server);
        let strike = || {
            victims.iter().for_each(|&index| kill(processes[index].pid));
            let mps_server = processes[0].mps_server.unwrap();
            wait_for("the server's end", || (!process::is_alive(mps_server)).then_some(())).unwrap();
        };
        let repeated = survives(&server, &expected, strike);
        assert!(repeated <= 2.0, "{repeated} rows were computed again");
    }
    let [idle, _, neighbour, _] = settled(&server);
    server.kill(&[idle.pid]).unwrap();
    assert_eq!(settled(&server)[2], neighbour);
    let status = server.status().unwrap();
    assert!(status.recoveries.iter().any(|recovery| recovery.cause.contains("handed over")));
    let faults = &status.gpus[0].faults;
    assert!(faults.len() == 3 && faults.iter().all(|fault| fault.error.contains("died in the middle")), "{faults:?}");
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_executor_changes_no_stream_of_a_quantized_model() {
    let machine = Machine::new();
    // Its table and head are in Q8_0, so both formats run.
    let server = machine.two_models("").args(["--quantize", "q4_0"]).start().unwrap();
    let (expected, [executor, ..]) = (undisturbed(&server), settled(&server));
    assert!(survives(&server, &expected, || kill(executor.pid)) <= 2.0);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn cached_weights_reach_a_gpu() {
    let machine = Machine::new();
    crate::weight_cache::check_second_start(|| machine.launch(model(&fixture("tiny-llama"))));
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn quantized_weights_need_less_gpu_memory() {
    // The tiny model takes one unit of GPU memory in any format, so the sizes come from a refusal.
    for (format, size) in [("q8_0", "7.9 GiB of GPU memory"), ("q4_0", "4.7 GiB of GPU memory")] {
        let machine = Machine::new();
        let launch = machine.launch(model("synthetic:llama-3.1-8b")).args(["--quantize", format]);
        refuses_to_start(launch.env("SOFT_GPU_MEMORY_MIB", "4000"), &[size]);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_mps_server_daemon_or_mps_manager_changes_no_stream_and_keeps_the_kv() {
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
    let expected = undisturbed(&server);
    for (round, is_told_by_executors) in [false, true].into_iter().enumerate() {
        let [executor, standby, other, _] = settled(&server);
        let mps_manager = process::parent(process::parent(executor.mps_server.unwrap()).unwrap()).unwrap();
        let neighbour = Neighbour::beside(&executor);
        let culprit = neighbour.0.id();
        let repeated = survives(&server, &expected, || {
            [&executor, &other].into_iter().for_each(scramble_memory);
            // Whoever is not frozen is the first to know.
            if is_told_by_executors {
                freeze(mps_manager);
            }
            neighbour.fault();
            if is_told_by_executors {
                process::signal(executor.pid, Signal::CONT).unwrap();
            }
            wait_for("the flip", || (!process::is_alive(other.pid)).then_some(())).unwrap();
            let _ = process::signal(mps_manager, Signal::CONT);
        });
        assert!(repeated > 2.0 * PROMPT_TOKENS as f64, "the pages of both models must be computed again");
        assert_eq!(settled(&server)[0].pid, standby.pid);
        let fault = server.status().unwrap().gpus.remove(0).faults.remove(round);
        assert_eq!((fault.culprit_pid, fault.culprit_model), (Some(culprit), None));
        assert_eq!(fault.error.contains("ILLEGAL_ADDRESS"), is_told_by_executors);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_wild_write_empties_the_prefix_cache_and_a_kill_does_not() {
    let machine = Machine::new();
    let server = machine.two_models_within("", "keeper_grace = '0s'").start().unwrap();
    let answer = || {
        let mut reply = post(&server.client, &with(&story("a"), json!({"max_tokens": 20})));
        (reply["choices"].take(), reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap())
    };
    let (expected, _) = answer();
    server.kill(&[settled(&server)[0].pid]).unwrap();
    assert_eq!(answer(), (expected.clone(), 64));

    let [executor, ..] = settled(&server);
    let neighbour = Neighbour::beside(&executor);
    scramble_memory(&executor);
    neighbour.fault();
    wait_for("the flip", || (!process::is_alive(executor.pid)).then_some(())).unwrap();
    assert_eq!([answer(), answer()], [(expected.clone(), 0), (expected, 64)]);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_fault_among_the_standbys_is_noticed_and_costs_the_streams_nothing() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let (expected, [executor, standby, ..]) = (undisturbed(&server), settled(&server));
    let neighbour = Neighbour::beside(&standby);
    let strike = || {
        neighbour.fault();
        wait_for("the record", || server.status().unwrap().gpus[0].faults.pop()).unwrap();
    };
    assert_eq!(survives(&server, &expected, strike), 0.0);
    assert_eq!(settled(&server)[0].pid, executor.pid);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn when_mps_stops_working_the_streams_go_on_without_it() {
    let machine = Machine::new();
    let server = machine.two_models("").env("SOFT_MPS_SERVERS_MAX", "2").start().unwrap();
    let (expected, processes) = (undisturbed(&server), settled(&server));
    survives(&server, &expected, || {
        // No new server can have either place.
        for place in ["server-0", "server-1"].map(|name| machine.0.path().join(name)) {
            fs::remove_file(&place).and_then(|()| fs::create_dir(place)).unwrap();
        }
        processes[..2].iter().for_each(|process| kill(process.mps_server.unwrap()));
        wait_for("the fallback", || (!server.status().unwrap().gpus[0].mps).then_some(())).unwrap();
    });
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn daemons_that_were_left_behind_are_ended_by_the_next_server() {
    let (machine, state) = (Machine::new(), tempfile::tempdir().unwrap());
    let start = || machine.two_models("").args(["--state-dir"]).args([state.path()]).start().unwrap();
    let first = start();
    let daemon = process::parent(settled(&first)[0].mps_server.unwrap()).unwrap();
    let mps_manager = process::parent(daemon).unwrap();
    freeze(first.command_pid());
    freeze(first.keeper_pid());
    kill(mps_manager);
    kill(first.keeper_pid());
    assert!(process::is_alive(daemon));
    let _second = start();
    wait_for("the old daemon to end", || (!process::is_alive(daemon)).then_some(())).unwrap();
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn with_less_or_no_mps_it_says_so_and_still_recovers() {
    // Each process that the kill ends may lose a step: under MPS the neighbour, and in one server the standbys too.
    for (settings, says, ended) in [
        (&[("PATH", "/nonexistent")][..], "time-sliced, without MPS: cannot run nvidia-cuda-mps-control", 1.0),
        (&[("SOFT_MPS_SERVERS_MAX", "0")], "time-sliced, without MPS: cuInit failed", 1.0),
        (&[("SOFT_MPS_SERVERS_MAX", "1")], "some executors run outside MPS", 2.0),
        (&[("SOFT_MPS_SERVERS_MAX", "1"), ("SOFT_GPU_COMPUTE_MODE", "3")], "shared through MPS", 4.0),
    ] {
        let machine = Machine::new();
        let launch = settings.iter().fold(machine.two_models(""), |launch, (name, value)| launch.env(name, value));
        let server = launch.start().unwrap();
        assert!((server.log().unwrap() + &server.banner).contains(says), "{}", server.banner);
        assert_eq!(server.pids().unwrap().len(), 7);
        let executor = server.pid(Role::Executor).unwrap();
        let repeated = survives(&server, &undisturbed(&server), || kill(executor));
        assert!(repeated <= ended, "{repeated} rows were computed again with {settings:?}");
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
fn a_new_keeper_adopts_the_domains_and_makes_good_what_died_meanwhile() {
    let machine = Machine::new();
    let mut server = machine.two_models_with("", "1h").start().unwrap();
    let (expected, before) = (undisturbed(&server), settled(&server));
    server.replace_keeper().unwrap();
    assert_eq!(settled(&server), before);
    assert!(survives(&server, &expected, || kill(before[0].pid)) <= 2.0);

    let before = settled(&server);
    let mps_manager = process::parent(process::parent(before[0].mps_server.unwrap()).unwrap()).unwrap();
    server.kill_command().unwrap();
    kill(mps_manager);
    server.run_again().unwrap();
    assert_eq!(settled(&server)[0].pid, before[1].pid);
    assert!(!process::is_alive(before[0].mps_server.unwrap()));

    server.upgrade(None).unwrap();
    let after = settled(&server);
    assert!(after.iter().all(|new| before.iter().all(|old| old.pid != new.pid)));
    assert!(survives(&server, &expected, || kill(after[0].mps_server.unwrap())) <= 2.0);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_killed_keeper_leaves_no_mps_behind() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let servers = settled(&server).map(|process| process.mps_server.unwrap());
    let daemons = servers.map(|server| process::parent(server).unwrap());
    kill(server.command_pid());
    wait_for("MPS to end", || servers.iter().chain(&daemons).all(|&pid| !process::is_alive(pid)).then_some(()))
        .unwrap();
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_dedicated_tenant_is_a_client_of_its_own_with_its_share_over_the_same_weights() {
    let machine = Machine::new();
    let server = machine.two_models("").start().unwrap();
    let shared = add_tenant(&server, "shared", json!({}));
    let own = add_tenant(&server, "own", json!({"dedicated": true, "models": ["a"], "gpu_share": 25}));
    let body = with(&short(), json!({"model": "a", "seed": 1}));
    assert_eq!(ask(&own, &body), ask(&shared, &body));

    let mut executors = server.status().unwrap().processes;
    executors.retain(|process| process.role == Role::Executor && process.model.as_deref() == Some("a"));
    let read = |process: &Process, file| fs::read_to_string(format!("/proc/{}/{file}", process.pid)).unwrap();
    let weights = |process| {
        let maps = read(process, "maps");
        maps.lines()
            .find(|line| line.contains("/gpu0/") && line.contains(" r--s "))
            .unwrap()
            .rsplit(' ')
            .next()
            .map(String::from)
    };
    let [common, dedicated] = &executors[..] else { panic!("{executors:?}") };
    assert_eq!([common, dedicated].map(|process| read(process, "environ").contains("PERCENTAGE=25")), [false, true]);
    assert!(dedicated.mps_server.is_some() && dedicated.mps_server == common.mps_server);
    assert_eq!(weights(common), weights(dedicated));
}
