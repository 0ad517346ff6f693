//! Keys and values in eight bits.

use std::fs;

use serde_json::{Value, json};
use standfast_control::KvPrecision;
use standfast_loadtest::{Server, wait_for};

use crate::cluster_support::*;
use crate::families::{check_promises, errors_of_fixture, mean};
use crate::gpu_support::Machine;
use crate::operator::command;
use crate::recovery::{Victims, connection_log, run_under_fire};
use crate::support::*;

/// Long enough for the threads to share its positions.
fn request(seed: usize) -> Value {
    let prompt: Vec<_> = (0..500 + 40 * seed).map(|at| (at * at + seed) % 251).collect();
    json!({"prompt": prompt, "max_tokens": 150, "ignore_eos": true, "seed": seed, "logprobs": 1})
}

#[test]
fn eight_bits_give_the_same_bytes_in_a_batch_from_the_cache_and_through_kills() {
    let start = |threads, limits: &str| {
        let launch = model(TINY).args(["--kv-format", "q8_0", "--threads", threads]);
        launch.config(format!("[limits]\n{PATIENT}\n{limits}")).unwrap().start().unwrap()
    };
    let (alone, crowded) = (start("1", "prefix_cache = 0"), start("2", "prompt_chunk = 37"));
    let cases = [0, 1, 2].map(|seed| (request(seed), connection_log(&alone, &request(seed))));
    let mut rng = fastrand::Rng::with_seed(1);
    let round = || run_under_fire(&crowded, &cases, Victims::Executor, &mut rng).into_iter().flatten().next();
    wait_for("a kill during a reply", round).unwrap();

    let [fresh, cached] = [&alone, &crowded].map(|server| post(&server.client, &request(0)));
    assert_eq!(cached["usage"]["prompt_tokens_details"]["cached_tokens"], 480);
    assert!(cached["choices"] == fresh["choices"]);
}

#[test]
fn a_reload_to_eight_bits_nearly_doubles_the_pages_and_barely_changes_the_scores() {
    let config = |format: &str| format!("[[models]]\nsource = '{TINY}'\nkv_memory = '1MiB'\n{format}");
    let server = launch().config(config("")).unwrap().start().unwrap();
    let look = |server: &Server| {
        let body = with(&request(0), json!({"max_tokens": 1, "echo": true}));
        let logprobs = post(&server.client, &body)["choices"][0]["logprobs"]["token_logprobs"].take();
        let logprobs: Vec<_> =
            logprobs.as_array().unwrap()[1..500].iter().map(|value| value.as_f64().unwrap()).collect();
        (server.status().unwrap().models.remove(0), logprobs)
    };
    let (wide, exact) = look(&server);
    fs::write(server.config_path(), config("kv_format = 'q8_0'")).unwrap();
    command(&server, &["reload"]);
    let (narrow, rounded) = look(&server);

    assert_eq!([wide.kv_format, narrow.kv_format], [KvPrecision::Bits16, KvPrecision::Q8_0]);
    assert!(narrow.max_model_len * 10 > wide.max_model_len * 19, "{} tokens", narrow.max_model_len);
    let error = exact.iter().zip(rounded).map(|(exact, rounded)| (exact - rounded).abs()).fold(0.0, f64::max);
    assert!(error > 0.0 && error < 0.05, "{error}");
}

#[test]
fn the_format_is_part_of_a_workers_numerics() {
    let token = Token::new(SECRET);
    let [wide, narrow] =
        ["16bit", "q8_0"].map(|format| token.worker(TINY).args(["--kv-format", format]).start().unwrap());
    let front = token.front_with(TINY, &[&wide, &narrow], "").start().unwrap();
    let nodes = nodes(&front, 2, 0);
    assert_ne!(nodes[0].numerics, nodes[1].numerics);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn soak_eight_bits_stay_near_the_reference_and_keep_their_bytes_on_a_gpu() {
    let check = |server: &Server, names: &[&str]| {
        assert!(server.status().unwrap().models.iter().all(|model| model.kv_format == KvPrecision::Q8_0));
        let errors: Vec<_> = names.iter().map(|name| mean(errors_of_fixture(&server.client, name))).collect();
        println!("{errors:.4?}");
        assert!(errors.iter().all(|&error| error < 0.02), "{errors:.4?}");
    };
    let machine = Machine::new();
    check_promises(|| machine.launch(launch().args(["--kv-format", "q8_0"])), &["gemma4", "qwen3.5-moe"], 40, check);
}
