//! What the tests on the software driver share.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use standfast_control::{ModelStatus, Process, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Events, Launch, Server, wait_for};
use tempfile::TempDir;

use crate::support::*;

pub const ROWS: &str = "standfast_step_tokens_total";
pub const PROMPT_TOKENS: usize = 70;
pub const REPLY_TOKENS: usize = 300;
pub const STORY_ROWS: f64 = (PROMPT_TOKENS + REPLY_TOKENS - 1) as f64;

/// A machine of its own, so that tests do not share GPU memory.
pub struct Machine(pub TempDir);

impl Machine {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in(std::env::var("SOFT_GPU_DIR").expect("run this under scripts/soft-gpu")).unwrap())
    }

    pub fn launch(&self, launch: Launch) -> Launch {
        launch.env("SOFT_GPU_DIR", self.0.path()).args(["--device", "cuda:0"])
    }

    /// Two models, `a` and `b`. `settings` are added to the first.
    pub fn two_models(&self, settings: &str) -> Launch {
        self.two_models_with(settings, "0s")
    }

    pub fn two_models_with(&self, settings: &str, keeper_grace: &str) -> Launch {
        // Without shortcuts, so that the rows that are computed twice can be counted.
        self.two_models_within(settings, &format!("keeper_grace = '{keeper_grace}'\nprefix_cache = 0"))
            .args(["--no-speculation"])
    }

    pub fn two_models_within(&self, settings: &str, limits: &str) -> Launch {
        let entry = |name| format!("[[models]]\nsource = '{TINY}'\nname = '{name}'\nmax_model_len = 512\n");
        let limits = format!("[limits]\n{limits}\n{PATIENT}");
        self.launch(launch()).config(entry("a") + settings + "\n" + &entry("b") + &limits).unwrap()
    }

    /// A server on `count` GPUs, with a model for each entry: its name, and further settings.
    pub fn several_gpus(&self, count: usize, models: &[(&str, &str)], limits: &str) -> Launch {
        self.several_gpus_with(TINY, count, models, limits)
    }

    pub fn several_gpus_with(&self, source: &str, count: usize, models: &[(&str, &str)], limits: &str) -> Launch {
        let entry = |(name, settings): &(&str, &str)| {
            format!("[[models]]\nsource = '{source}'\nname = '{name}'\nmax_model_len = 512\n{settings}\n")
        };
        let config = models.iter().map(entry).collect::<String>() + &format!("[limits]\n{limits}\n{PATIENT}");
        let launch = self.launch(launch()).env("SOFT_GPU_COUNT", count.to_string()).args(["--no-speculation"]);
        launch.args((1..count).map(|gpu| format!("--device=cuda:{gpu}"))).config(config).unwrap()
    }

    /// Takes all the first GPU's memory that there is or will be, until it is dropped.
    pub fn hog(&self) -> File {
        self.occupy(0, 1 << 40)
    }

    pub fn occupy(&self, gpu: usize, bytes: u64) -> File {
        let folder = self.0.path().join(format!("gpu{gpu}"));
        fs::create_dir_all(&folder).unwrap();
        let file = File::create(folder.join("hog")).unwrap();
        file.lock().unwrap();
        file.set_len(bytes).unwrap();
        file
    }

    /// How often work on the first GPU has faulted.
    pub fn faults(&self) -> usize {
        fs::read_to_string(self.0.path().join("xids-0")).unwrap_or_default().lines().count()
    }

    /// By all processes together. The driver locks each allocation's file for as long as it lives.
    pub fn used_bytes(&self, gpu: usize) -> u64 {
        let entries = fs::read_dir(self.0.path().join(format!("gpu{gpu}"))).into_iter().flatten().flatten();
        let files = entries.filter_map(|entry| File::open(entry.path()).ok());
        let sizes = files.map(|file| (file.metadata().unwrap().len(), file));
        sizes.filter(|(bytes, file)| *bytes > 0 && file.try_lock().is_err()).map(|(bytes, _)| bytes).sum()
    }
}

/// Waits until each model has its executor in one MPS server and its standby in another. They come in that order.
pub fn settled(server: &Server) -> [Process; 4] {
    let probe = || {
        let mut processes = server.status().ok()?.processes;
        processes.retain(|process| process.model.is_some());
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

pub fn story(model: &str) -> Value {
    json!({"model": model, "prompt": "x".repeat(PROMPT_TOKENS), "max_tokens": REPLY_TOKENS, "ignore_eos": true, "seed": 5, "logprobs": 1})
}

/// Streams from both models, and calls `strike` while both executors are frozen in mid-reply. Checks that no byte
/// changes, and returns how many rows were computed twice.
#[track_caller]
pub fn survives(server: &Server, expected: &[String], strike: impl FnOnce()) -> f64 {
    let before = server.metric(ROWS).unwrap();
    let executors = || server.status().unwrap().processes.into_iter().filter(|process| process.role == Role::Executor);
    let frozen: Vec<_> = executors().collect();
    let start = |executor: &Process| FrozenStory::start(server, executor.model.as_deref().unwrap(), executor.pid);
    let stories: Vec<_> = frozen.iter().map(start).collect();
    let rows: f64 = stories.iter().map(|story| story.rows).sum();
    assert_eq!(server.metric("standfast_requests_running").unwrap(), 2.0, "a reply was over before the strike");
    strike();
    frozen.iter().for_each(|executor| _ = process::signal(executor.pid, Signal::CONT));
    for story in stories {
        assert!(story.finish() == expected);
    }
    assert!(server.status().unwrap().models.iter().all(|model| model.loads == 1));
    server.metric(ROWS).unwrap() - before - rows
}

/// A story whose executor is frozen in mid-reply.
pub struct FrozenStory {
    first: Vec<String>,
    rest: Events,
    /// What it takes without a prefix cache, together with any stories that were over too soon.
    pub rows: f64,
}

impl FrozenStory {
    /// A client of MPS is frozen while its kernels run. If this thread is held up until the reply is over, it asks again.
    pub fn start(server: &Server, model: &str, executor: u32) -> Self {
        let is_running = || server.metric(&format!(r#"standfast_requests_running{{model="{model}"}}"#)).unwrap() == 1.0;
        let mut rows = 0.0;
        let try_once = || {
            let mut rest = stream(&server.client, &story(model));
            let first = rest.by_ref().take(5).map(Result::unwrap).collect();
            rows += STORY_ROWS;
            let is_frozen_or_over = || (try_freeze_at_work(executor) || !is_running()).then_some(());
            wait_for("an executor to be at work", is_frozen_or_over).unwrap();
            if is_running() {
                return Some(Self { first, rest, rows });
            }
            process::signal(executor, Signal::CONT).unwrap();
            drain(rest);
            None
        };
        wait_for("a reply in progress", try_once).unwrap()
    }

    pub fn finish(self) -> Vec<String> {
        anonymous([self.first, drain(self.rest)].concat())
    }
}

pub fn undisturbed(server: &Server) -> Vec<String> {
    anonymous(drain(stream(&server.client, &story("a"))))
}

pub fn model_status(server: &Server, id: &str) -> ModelStatus {
    server.status().unwrap().models.into_iter().find(|model| model.id == id && model.tenant.is_none()).unwrap()
}

pub fn freeze(pid: u32) {
    process::signal(pid, Signal::STOP).unwrap();
    wait_for("a process to stop", || process::is_stopped(pid).then_some(())).unwrap();
}

/// Says whether it is frozen. A client of MPS goes on, unless its kernels were running.
fn try_freeze_at_work(pid: u32) -> bool {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let flag = maps.lines().filter_map(|line| line.rsplit(' ').next()).find(|path| path.contains("/busy-"));
    freeze(pid);
    let is_busy = flag.is_none_or(|flag| fs::read(flag).unwrap() == [1]);
    if !is_busy {
        process::signal(pid, Signal::CONT).unwrap();
    }
    is_busy
}

pub fn kill(pid: u32) {
    process::signal(pid, Signal::KILL).unwrap();
}

/// Another program on an executor's MPS server, ready to write where it may not.
pub struct Neighbour(pub Child);

impl Neighbour {
    pub fn beside(executor: &Process) -> Self {
        let mut command = Command::new("python3");
        command.arg(fixture("../../scripts/gpu_check/neighbour.py")).args([&executor.pid.to_string(), "unmapped"]);
        let mut neighbour = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        assert_eq!(neighbour.hear(), "ready");
        neighbour
    }

    pub fn fault(mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
        assert_eq!(self.hear(), "700");
        self.0.wait().unwrap();
    }

    fn hear(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

/// Overwrites the start of the GPU memory that an executor shares with others and may write: its KV pages.
pub fn scramble_memory(executor: &Process) {
    let maps = fs::read_to_string(format!("/proc/{}/maps", executor.pid)).unwrap();
    let held = process::handles(process::parent(executor.pid).unwrap()).unwrap();
    let mut writable = maps
        .lines()
        .filter(|line| line.contains("/gpu0/") && line.contains(" rw-s "))
        .flat_map(|line| line.rsplit(' ').next());
    let kv = writable.find(|path| held.iter().any(|(held, _)| held == path)).unwrap();
    File::options().write(true).open(kv).unwrap().write_all(&vec![0x3c; 1 << 20]).unwrap();
}
