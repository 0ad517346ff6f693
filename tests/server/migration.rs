//! Models move between GPUs while they stream, under `scripts/soft-gpu`.

use std::fs;
use std::thread::{self, JoinHandle};

use serde_json::json;
use standfast_control::{DeviceName, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Reply, Server, wait_for};

use crate::gpu_support::*;
use crate::operator::*;
use crate::support::*;

const STAGES: [&str; 6] =
    ["copying weights", "starting an executor", "copying pages", "ending a step", "copying the tail", "taking over"];
const NO_CACHE: &str = "prefix_cache = 0\nkeeper_grace = '1h'";

fn migrate(server: &Server, model: &str, to: &str) -> Reply {
    operator(server).post("/admin/migrations", &json!({"model": model, "to": to})).unwrap()
}

/// Waits until the model has an executor and a standby on the GPU, and no others. Gives the executor.
#[track_caller]
fn settled_on(server: &Server, model: &str, gpu: usize) -> u32 {
    let look = || {
        let status = server.status().ok().filter(|status| status.migration.is_none())?;
        let own: Vec<_> = status.processes.iter().filter(|process| process.model.as_deref() == Some(model)).collect();
        let are_there = own.iter().all(|own| own.device == Some(DeviceName::Cuda(gpu)) && process::is_alive(own.pid));
        let executor = own.iter().find(|process| process.role == Role::Executor)?;
        (are_there && own.len() == 2).then_some(executor.pid)
    };
    wait_for("the model to settle", look).unwrap()
}

/// A move of the model `a` that stands still at a stage, since whoever would end that is frozen or held by the driver.
struct HeldMove<'a> {
    machine: &'a Machine,
    to: usize,
    answer: JoinHandle<Option<u16>>,
    migrator: u32,
    old_executor: u32,
    new_executor: Option<u32>,
}

impl<'a> HeldMove<'a> {
    /// The old executor must be frozen.
    fn bring_to(stage: &str, server: &Server, machine: &'a Machine, old_executor: u32, to: usize) -> Self {
        let gate = |what: &str| machine.0.path().join(format!("hold-{what}"));
        let (copies, modules) = (gate("copies"), gate(&format!("modules-{to}")));
        let reached = machine.0.path().join("held-copies");
        let _ = fs::remove_file(&reached);
        fs::write(&copies, "").unwrap();
        let (operator, body) = (operator(server), json!({"model": "a", "to": format!("cuda:{to}")}));
        let answer = thread::spawn(move || Some(operator.post("/admin/migrations", &body).ok()?.status));
        // No sooner, since the self-test before the first copy loads the kernels too.
        wait_for("the first copy", || reached.exists().then_some(())).unwrap();
        fs::write(&modules, "").unwrap();
        let mut held = Self { machine, to, answer, migrator: 0, old_executor, new_executor: None };
        for (index, name) in STAGES.into_iter().enumerate() {
            let resume = |pid| process::signal(pid, Signal::CONT).unwrap();
            match name {
                "starting an executor" => fs::remove_file(&copies).unwrap(),
                "copying pages" => {
                    freeze(held.migrator);
                    fs::remove_file(&modules).unwrap();
                }
                "ending a step" => resume(held.migrator),
                "copying the tail" => {
                    freeze(held.migrator);
                    resume(old_executor);
                }
                "taking over" => {
                    freeze(held.new_executor.unwrap());
                    fs::write(&modules, "").unwrap();
                    resume(held.migrator);
                }
                _ => {}
            }
            let look = || server.status().ok()?.migration.filter(|now| now.stage == name);
            let now = wait_for(name, || look().filter(|now| index == 0 || now.executor_pid.is_some())).unwrap();
            (held.migrator, held.new_executor) = (now.mover_pid.unwrap_or(held.migrator), now.executor_pid);
            if name == stage {
                break;
            }
        }
        held
    }

    /// Gives the answer's status, unless it was lost.
    fn release(self) -> Option<u16> {
        for what in ["copies".into(), format!("modules-{}", self.to)] {
            let _ = fs::remove_file(self.machine.0.path().join(format!("hold-{what}")));
        }
        for pid in [self.migrator, self.old_executor].into_iter().chain(self.new_executor) {
            let _ = process::signal(pid, Signal::CONT);
        }
        self.answer.join().unwrap()
    }
}

/// Kills the victim at each stage of a move in which it exists, on 2 GPUs and on 4.
fn kill_at_each_stage(victim: &str) {
    let machines = [2, 4].map(|count| (count, Machine::new()));
    let mut servers = machines
        .each_ref()
        .map(|(count, machine)| machine.several_gpus(*count, &[("a", "")], NO_CACHE).start().unwrap());
    let expected = undisturbed(&servers[0]);
    for ((count, machine), server) in machines.iter().zip(&mut servers) {
        let mut from = 0;
        for stage in STAGES {
            if let ("new executor", "copying weights") | ("migrator" | "old executor", "taking over") = (victim, stage)
            {
                continue;
            }
            let (to, executor) = ((from + 1) % count, settled_on(server, "a", from));
            let (before, story) = (server.metric(ROWS).unwrap(), FrozenStory::start(server, "a", executor));
            let rows = before + story.rows;
            let held = HeldMove::bring_to(stage, server, machine, executor, to);
            match victim {
                "migrator" => kill(held.migrator),
                "old executor" => kill(executor),
                "new executor" => kill(held.new_executor.unwrap()),
                "gateway" => replace(server, Role::Gateway),
                _ => server.kill_command().unwrap(),
            }
            let (answer, context) = thread::scope(|scope| {
                let answer = scope.spawn(|| held.release());
                if victim == "keeper" {
                    server.run_again().unwrap();
                }
                (answer.join().unwrap(), format!("the {victim} died at `{stage}` on {count} GPUs"))
            });
            assert!(story.finish() == expected, "the stream changed when {context}");
            let repeated = server.metric(ROWS).unwrap() - rows;
            assert!(repeated <= 1.0, "{repeated} rows were computed again when {context}");
            if victim == "keeper" {
                assert_eq!(migrate(server, "a", &format!("cuda:{to}")).status, 200, "{context}");
            } else {
                assert_eq!(answer, Some(200), "{context}");
            }
            settled_on(server, "a", to);
            wait_for("the old GPU to be empty", || (machine.used_bytes(from) == 0).then_some(())).unwrap();
            from = to;
        }
        assert_eq!(model_status(server, "a").loads, 1);
    }
}

macro_rules! victims {
    ($($test:ident: $victim:literal,)*) => {$(
        #[test]
        #[ignore = "needs scripts/soft-gpu"]
        fn $test() {
            kill_at_each_stage($victim);
        }
    )*};
}

victims! {
    the_migrator_may_die_at_any_stage: "migrator",
    the_old_executor_may_die_at_any_stage: "old executor",
    the_new_executor_may_die_at_any_stage: "new executor",
    the_gateway_may_die_at_any_stage: "gateway",
    the_keeper_may_die_at_any_stage: "keeper",
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn windows_recurrent_state_and_snapshots_go_along_with_a_model() {
    for source in crate::windows_and_state::SOURCES {
        let machine = Machine::new();
        let server = machine.several_gpus_with(source, 2, &[("a", "")], "").start().unwrap();
        let (expected, executor) = (undisturbed(&server), settled_on(&server, "a", 0));
        let (rows, story) = (server.metric(ROWS).unwrap(), FrozenStory::start(&server, "a", executor));
        let stories = story.rows / STORY_ROWS + 1.0;
        assert_eq!(HeldMove::bring_to("ending a step", &server, &machine, executor, 1).release(), Some(200));
        assert!(story.finish() == expected && undisturbed(&server) == expected, "{source}");
        // Each has found two pages of its prompt in the cache, and nothing was computed again.
        assert_eq!(server.metric(ROWS).unwrap() - rows, stories * (STORY_ROWS - 64.0), "{source}");
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn streams_and_the_prefix_cache_go_along_with_a_model_round_any_number_of_gpus() {
    for (count, links) in [(2, ""), (4, "0-1,1-2,2-3")] {
        let machine = Machine::new();
        let server = machine.several_gpus(count, &[("a", "")], "").env("SOFT_GPU_LINKS", links).start().unwrap();
        let seeded = |seed: usize| with(&story("a"), json!({"seed": seed, "max_tokens": 100}));
        let listen = |seed| anonymous(drain(stream(&server.client, &seeded(seed))));
        let expected = [0, 1, 2].map(listen);
        let mut heard = 0;
        thread::scope(|scope| {
            let tour = scope.spawn(|| {
                for gpu in (1..count).chain([0]) {
                    command(&server, &["model", "move", "a", &format!("cuda:{gpu}")]);
                    assert_eq!(model_status(&server, "a").device, DeviceName::Cuda(gpu));
                }
            });
            while !tour.is_finished() {
                let streams = [0, 1, 2].map(|seed| scope.spawn(move || listen(seed)));
                assert!(streams.map(|stream| stream.join().unwrap()) == expected);
                heard += 3;
            }
        });
        // No prompt's first two pages, and no token, was computed twice.
        let rows = 64 + (3 + heard) * (PROMPT_TOKENS - 64 + 99);
        assert_eq!(server.metric(ROWS).unwrap(), rows as f64);
        assert!(server.status().unwrap().recoveries.iter().all(|recovery| recovery.cause.contains("now on")));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_move_that_cannot_be_made_is_refused_and_changes_nothing() {
    let machine = Machine::new();
    let launch = machine.several_gpus(4, &[("a", "")], "").env("SOFT_GPU_OTHER_KIND", "2");
    let server = launch.start().unwrap();
    let (expected, executor, _hog) = (undisturbed(&server), settled_on(&server, "a", 0), machine.occupy(1, 15 << 30));
    command(&server, &["device", "drain", "cuda:3"]);
    for (model, to, cause) in [
        ("a", "cuda:1", "cuda:1 is too full"),
        ("a", "cuda:2", "may compute other bits"),
        ("a", "cuda:3", "cuda:3 is drained"),
        ("a", "cuda:4", "cuda:4: there is no such GPU"),
        ("a", "cpu", "between the CPU and a GPU"),
        ("a", "tpu", "cuda:N"),
        ("z", "cuda:1", "there is no model"),
    ] {
        let reply = migrate(&server, model, to);
        assert!((400..500).contains(&reply.status) && reply.text.contains(cause), "{to}: {}", reply.text);
    }
    assert!(fails(&server, &["device", "drain", "cuda:0"]).contains("cannot leave cuda:0"));
    assert!(!server.status().unwrap().gpus[0].drained && !model_status(&server, "a").pinned);
    assert!(settled_on(&server, "a", 0) == executor && undisturbed(&server) == expected);
    assert_eq!(machine.used_bytes(1), 15 << 30);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_drained_gpu_loses_its_models_with_their_dedicated_model_instances_and_stays_empty() {
    let machine = Machine::new();
    let mut server = machine.several_gpus(2, &[("a", ""), ("b", "")], NO_CACHE).start().unwrap();
    let expected = undisturbed(&server);
    let own = add_tenant(&server, "own", json!({"dedicated": true, "models": ["a"]}));
    let events = stream(&own, &story("a"));
    command(&server, &["device", "drain", "cuda:0"]);
    assert!(anonymous(drain(events)) == expected);

    restart_keeper(&mut server);
    command(&server, &["model", "add", TINY, "--name", "c", "--max-model-len", "512"]);
    let status = server.status().unwrap();
    let devices: Vec<_> = status.models.iter().chain(&status.dedicated).map(|instance| instance.device).collect();
    assert_eq!(devices, [DeviceName::Cuda(1); 4]);
    assert!(command(&server, &["status"]).contains("cuda:0 (drained)") && machine.used_bytes(0) == 0);

    command(&server, &["device", "undrain", "cuda:0"]);
    assert_eq!(migrate(&server, "a", "cuda:0").status, 200);
    assert!(anonymous(drain(stream(&own, &story("a")))) == expected);
    let maps = |pid| fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let is_weights = |line: &&str| line.contains("/gpu0/") && line.contains(" r--s ");
    let processes = server.status().unwrap().processes.into_iter().filter(|own| own.model.as_deref() == Some("a"));
    let weights: Vec<_> = processes
        .map(|process| maps(process.pid).lines().find(is_weights).unwrap().rsplit(' ').next().map(String::from))
        .collect();
    assert!(weights.len() == 4 && weights.iter().all(|file| *file == weights[0]), "{weights:?}");
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_busy_model_leaves_a_gpu_that_another_program_overloads_unless_it_is_pinned() {
    let machine = Machine::new();
    fs::write(machine.0.path().join("load-0"), "100").unwrap();
    let server = machine.several_gpus(2, &[("a", ""), ("pinned", "device = 'cuda:0'")], "").start().unwrap();
    let expected = undisturbed(&server);
    wait_for_metric(&server, r#"standfast_gpu_power_watts{device="cuda:0"}"#, 700.0);
    let mut was_measured = false;
    wait_for("a move", || {
        assert!(undisturbed(&server) == expected);
        was_measured |= server.metric(r#"standfast_bandwidth_demand{model="a"}"#).unwrap() > 0.0;
        (model_status(&server, "a").device == DeviceName::Cuda(1)).then_some(())
    })
    .unwrap();
    assert!(was_measured && model_status(&server, "pinned").device == DeviceName::Cuda(0));
}
