//! Processes die, and streams go on with the same bytes.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Server, wait_for};

use crate::checkpoints::Folder;
use crate::support::*;

const PROMPT_CHUNK: f64 = 64.0;
const ROWS: &str = "standfast_step_tokens_total";

pub fn connection_log(server: &Server, body: &Value) -> Vec<String> {
    anonymous(drain(stream(&server.client, body)))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Victims {
    Executor,
    /// The executor, and then its successor as soon as that has taken over.
    TwoInARow,
    /// The standby first, so that a fresh process has to take over.
    StandbyAndExecutor,
}

/// Freezes the executor to see exactly where it is, then kills. Returns the rows computed by then, if it was at work.
fn strike(server: &Server, victims: Victims) -> Option<f64> {
    let (executor, standby) = server.with_standby(Role::Executor).unwrap();
    process::signal(executor, Signal::STOP).unwrap();
    wait_for("the executor to stop", || process::is_stopped(executor).then_some(())).unwrap();
    let rows = (server.metric("standfast_requests_running").unwrap() > 0.0).then(|| server.metric(ROWS).unwrap());
    match victims {
        Victims::Executor => server.kill(&[executor]).unwrap(),
        Victims::TwoInARow => [executor, standby].iter().for_each(|&pid| server.kill(&[pid]).unwrap()),
        Victims::StandbyAndExecutor => server.kill(&[standby, executor]).unwrap(),
    }
    rows
}

/// Runs the requests together, and kills at random moments until they have ended. Returns where each strike fell.
pub fn run_under_fire(
    server: &Server,
    cases: &[(Value, Vec<String>)],
    victims: Victims,
    rng: &mut fastrand::Rng,
) -> Vec<Option<f64>> {
    thread::scope(|scope| {
        let check =
            |(body, expected): &(Value, Vec<String>)| assert!(connection_log(server, body) == *expected, "{body}");
        let streams: Vec<_> = cases.iter().map(|case| scope.spawn(move || check(case))).collect();
        let mut strikes = Vec::new();
        while !streams.iter().all(|stream| stream.is_finished()) {
            // Longer and longer, so that the work gets done however slow this machine is.
            thread::sleep(Duration::from_micros(rng.u64(..2000 + 200 * strikes.len() as u64)));
            strikes.push(strike(server, victims));
        }
        strikes
    })
}

/// A server whose checkpoint has been deleted.
fn orphaned_server(kv_memory: &str, settings: &str) -> Server {
    let folder = Folder::tiny_llama();
    folder.edit("config.json", json!({"max_position_embeddings": 4096}));
    let launch = model(&folder).args(["--kv-memory", kv_memory]);
    launch
        .config(format!("{settings}\nlimits.prompt_chunk = {PROMPT_CHUNK}\nlimits.{PATIENT}"))
        .unwrap()
        .start()
        .unwrap()
}

#[test]
fn kills_in_a_prompt_and_in_a_decode_change_nothing_and_lose_no_kv() {
    // So that every row is computed once, and can be counted.
    let server = orphaned_server("16MiB", "no_speculation = true\nlimits.prefix_cache = 0");
    let (prompt_tokens, reply_tokens) = (2500.0, 600.0);
    let body = json!({"prompt": "story".repeat(500), "max_tokens": 600, "ignore_eos": true, "seed": 3, "logprobs": 1});
    let cases = [(body.clone(), connection_log(&server, &body))];
    let mut rng = fastrand::Rng::with_seed(1);

    for victims in [Victims::Executor, Victims::TwoInARow, Victims::StandbyAndExecutor] {
        let (mut in_prompt, mut in_decode) = (0, 0);
        let round = || {
            let before = server.metric(ROWS).unwrap();
            let strikes = run_under_fire(&server, &cases, victims, &mut rng);
            // Each death repeats one step at most. Had it cost the KV pages, the whole prompt would be repeated.
            let repeated = server.metric(ROWS).unwrap() - before - (prompt_tokens + reply_tokens - 1.0);
            let deaths = strikes.len() * if victims == Victims::Executor { 1 } else { 2 };
            assert!((0.0..=deaths as f64 * PROMPT_CHUNK).contains(&repeated), "{repeated} rows for {deaths} deaths");
            in_prompt += strikes.iter().flatten().filter(|&rows| rows - before < prompt_tokens).count();
            in_decode += strikes.iter().flatten().filter(|&rows| rows - before > prompt_tokens + repeated).count();
            (in_prompt >= 10 && in_decode >= 10).then_some(())
        };
        wait_for("enough kills in both phases", round).unwrap();
    }

    let status = server.status().unwrap();
    assert_eq!(status.models[0].loads, 1);
    assert!(status.recoveries.len() >= 60);
    assert!(
        status.recoveries.iter().all(|recovery| recovery.role == Role::Executor && recovery.cause.contains("SIGKILL"))
    );
}

#[test]
fn kills_change_nothing_in_a_crowd_with_stop_strings_split_characters_and_preemption() {
    let server = orphaned_server("512KiB", "");
    let case = |index: usize| {
        let fields =
            json!({"max_tokens": 500, "ignore_eos": true, "seed": index, "frequency_penalty": 0.01, "top_p": 0.95});
        let mut body = with(&chat(&"tell ".repeat(1 + 12 * index)), fields);
        if index % 2 == 1 {
            // Long enough that the reply is held back inside it for many tokens.
            let text: Vec<char> = ask(&server.client, &body).text.chars().collect();
            body["stop"] = text[250..400].iter().collect::<String>().into();
        }
        let expected = connection_log(&server, &body);
        assert_eq!(Answer::of(&expected).finish, ["length", "stop"][index % 2]);
        (body, expected)
    };
    let cases: Vec<_> = (0..6).map(case).collect();
    let (mut rng, mut hits) = (fastrand::Rng::with_seed(2), 0);
    let round = || {
        hits += run_under_fire(&server, &cases, Victims::Executor, &mut rng).iter().flatten().count();
        (hits >= 100 && server.metric("standfast_preemptions_total").unwrap() > 0.0).then_some(())
    };
    wait_for("enough kills and a preemption", round).unwrap();
    wait_for_metric(&server, "standfast_kv_pages_used", 0.0);
    assert_eq!(server.status().unwrap().models[0].loads, 1);
}

#[test]
fn deaths_leak_no_handle_in_the_keeper() {
    let server = serve_slowly(PATIENT);
    let handles = || process::descriptor_count(server.keeper_pid()).unwrap();
    let before = handles();
    (0..20).for_each(|_| _ = strike(&server, Victims::Executor));
    wait_for("the handles to be closed", || (handles() <= before).then_some(())).unwrap();
}
