//! The families with experts, recurrent state or layers of several kinds keep every promise that a Llama keeps.

use std::fs;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, Launch, Server, wait_for};

use crate::checkpoints::Folder;
use crate::gpu_support::{Machine, freeze, kill};
use crate::support::*;

const FAMILIES: [&str; 13] = [
    "gemma4",
    "qwen3.5-moe",
    "gemma3",
    "gemma4-moe",
    "gpt-oss",
    "gpt-oss-bf16",
    "granite",
    "granite-moe",
    "phi3",
    "phi4",
    "qwen3-moe",
    "qwen3-next",
    "qwen3.5",
];
/// The first two have nearly every op between them.
const VARIED: usize = 2;
const TOLERANCE: f64 = 0.05;

/// Among the fixtures. The quantized ones go through the same checks.
fn place(name: &str) -> String {
    format!("{}/{name}", if FAMILIES.contains(&name) { "families" } else { "quantized" })
}

/// A whole checkpoint: the fixtures share one tokenizer.
pub fn folder(name: &str) -> Folder {
    let folder = Folder::copy_of(&place(name));
    for file in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        fs::copy(fixture("tiny-llama").join(file), folder.path(file)).unwrap();
    }
    folder
}

/// One server for all, which calls each by its name. `settings` are each model's.
pub fn serve_all(launch: Launch, names: &[&str], settings: &str, limits: &str) -> Server {
    let folders: Vec<_> = names.iter().map(|name| folder(name)).collect();
    let entries = names.iter().zip(&folders).map(|(name, folder)| {
        let source = Some(folder.path("model.gguf")).filter(|file| file.exists()).unwrap_or(folder.as_ref().into());
        format!("[[models]]\nsource = '{}'\nname = '{name}'\n{settings}\n", source.display())
    });
    let config = entries.collect::<String>() + &format!("[limits]\n{limits}\n{PATIENT}");
    let server = launch.config(config).unwrap().start().unwrap();
    let errors: Vec<_> = server.status().unwrap().models.into_iter().filter_map(|model| model.error).collect();
    assert!(errors.is_empty(), "{errors:#?}");
    server
}

pub fn expected(name: &str) -> Value {
    read_json(fixture(&place(name)).join("expected.json"))
}

fn list(value: &Value) -> Vec<Value> {
    value.as_array().unwrap().clone()
}

/// How far the log-probabilities of the last of the tokens are from the reference's.
fn errors(client: &Client, name: &str, tokens: &[Value], reference: &[Value]) -> Vec<f64> {
    let body = json!({"model": name, "prompt": tokens, "echo": true, "max_tokens": 0, "logprobs": 0});
    let logprobs = list(&post(client, &body)["choices"][0]["logprobs"]["token_logprobs"]);
    assert_eq!(logprobs.len(), tokens.len());
    let pairs = logprobs[tokens.len() - reference.len()..].iter().zip(reference);
    pairs.map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs()).collect()
}

/// The prompt's tokens and then the reply's, and the log-probabilities that the case has for them.
fn whole_text(case: &Value) -> [Vec<Value>; 2] {
    [("prompt_ids", "id"), ("prompt_logprobs", "logprob")].map(|(prompt, step)| {
        let steps = list(&case["steps"]).into_iter().map(|mut each| each[step].take());
        case[prompt].as_array().into_iter().flatten().cloned().chain(steps).collect()
    })
}

pub fn errors_of_fixture(client: &Client, name: &str) -> Vec<f64> {
    let [tokens, reference] = whole_text(&expected(name));
    errors(client, name, &tokens, &reference)
}

fn greatest(errors: Vec<f64>) -> f64 {
    errors.into_iter().max_by(f64::total_cmp).unwrap()
}

pub fn mean(errors: Vec<f64>) -> f64 {
    errors.iter().sum::<f64>() / errors.len() as f64
}

#[track_caller]
fn check_reference(server: &Server, names: &[&str]) {
    let worst: Vec<_> = names.iter().map(|name| (name, greatest(errors_of_fixture(&server.client, name)))).collect();
    println!("{worst:.4?}");
    assert!(worst.iter().all(|&(_, error)| error < TOLERANCE), "{worst:.4?}");
}

/// The first reply is mostly one token and sometimes another, so that some drafts are right and some wrong.
fn requests(name: &str, tokens: usize) -> [Value; 2] {
    let prompt = list(&expected(name)["prompt_ids"]);
    let body = json!({"model": name, "max_tokens": tokens, "ignore_eos": true, "seed": 3, "logprobs": 1});
    [
        with(&body, json!({"prompt": prompt, "logit_bias": {"97": 100, "98": 96}, "temperature": 2})),
        with(&body, json!({"prompt": prompt[55..]})),
    ]
}

fn executor(server: &Server, name: &str) -> u32 {
    let find = || {
        let mut processes = server.status().ok()?.processes.into_iter();
        processes.find(|process| process.role == Role::Executor && process.model.as_deref() == Some(name))
    };
    wait_for("an executor", find).unwrap().pid
}

/// Says whether the kill came in mid-reply.
fn kill_during(server: &Server, name: &str, bodies: &[Value; 2], alone: &[Vec<String>; 2]) -> bool {
    let victim = executor(server, name);
    let mut streams = bodies.each_ref().map(|body| stream(&server.client, body));
    let first: Vec<_> = streams[1].by_ref().take(2).map(Result::unwrap).collect();
    freeze(victim);
    let was_running = server.metric("standfast_requests_running").unwrap() > 0.0;
    kill(victim);
    let [whole, rest] = streams.map(drain);
    assert!([whole, [first, rest].concat()].map(anonymous) == *alone, "{name} differs after a kill");
    wait_for("a new executor", || (executor(server, name) != victim).then_some(())).unwrap();
    was_running
}

pub fn check_promises(launch: impl Fn() -> Launch, names: &[&str], tokens: usize, check: fn(&Server, &[&str])) {
    let plain = serve_all(launch().args(["--no-speculation"]), names, "", "prefix_cache = 0\nprompt_chunk = 23");
    check(&plain, names);
    let replies = |name: &&str| requests(name, tokens).map(|body| anonymous(drain(stream(&plain.client, &body))));
    let alone: Vec<_> = names.iter().map(replies).collect();
    drop(plain);

    let server = serve_all(launch(), names, "", "");
    for (name, alone) in names.iter().zip(alone) {
        let (bodies, drafts) = (requests(name, tokens), || server.metric("standfast_guessed_tokens_total").unwrap());
        let before = drafts();
        assert!(anonymous(drain(stream(&server.client, &bodies[0]))) == alone[0], "{name} differs with speculation");
        assert!(drafts() > before, "{name} has not speculated");

        let events = [1, 0].map(|which| stream(&server.client, &bodies[which])).map(drain);
        let usage = &post(&server.client, &with(&bodies[0], json!({"max_tokens": 1})))["usage"];
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], 96, "{name}");
        assert!(events.map(anonymous).iter().rev().eq(&alone), "{name} differs in a batch, or from the cache");

        wait_for("a kill in mid-reply", || kill_during(&server, name, &bodies, &alone).then_some(())).unwrap();
    }
}

#[test]
fn each_matches_transformers_and_has_the_same_bytes_in_a_batch_from_the_cache_with_drafts_and_after_a_kill() {
    check_promises(launch, &FAMILIES, 200, check_reference);
}

pub fn check_on_a_gpu(names: &[&str]) {
    let machine = Machine::new();
    check_promises(|| machine.launch(launch()), names, 40, check_reference);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn so_do_the_most_varied_on_a_gpu() {
    check_on_a_gpu(&FAMILIES[..VARIED]);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn soak_so_do_the_others_on_a_gpu() {
    FAMILIES[VARIED..].chunks(6).for_each(check_on_a_gpu);
}

#[test]
fn each_stays_near_the_reference_when_it_is_quantized() {
    for (format, tolerance) in [("q8_0", 0.05), ("q4_k_m", 0.25), ("q4_0", 0.5)] {
        let server = serve_all(launch(), &FAMILIES, &format!("quantize = '{format}'"), "");
        let errors = FAMILIES.map(|name| (name, mean(errors_of_fixture(&server.client, name))));
        println!("{format}: {errors:.3?}");
        assert!(errors.iter().all(|&(_, error)| error < tolerance), "{format}: {errors:.3?}");
    }
}

#[test]
fn longrope_takes_its_short_factors_if_max_model_len_allows() {
    let case = expected("phi4");
    let error = |max_model_len: usize, reference: &str| {
        let server = serve_all(launch(), &["phi4"], &format!("max_model_len = {max_model_len}"), "");
        greatest(errors(&server.client, "phi4", &list(&case["prompt_ids"])[..60], &list(&case[reference])[..59]))
    };
    assert!(error(64, "short_logprobs") < TOLERANCE);
    assert!(error(65, "prompt_logprobs") < TOLERANCE);
}

#[test]
fn what_is_unsupported_is_named_before_any_weights_are_read() {
    let gemma2 = json!({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]});
    for (name, changes, causes) in [
        ("granite", gemma2, &["Gemma2ForCausalLM", "nearest that works is Gemma 3"][..]),
        ("granite", json!({"num_local_experts": 4, "use_qk_norm": true}), &["field num_local_experts, use_qk_norm"]),
        ("granite", json!({"partial_rotary_factor": 0.5}), &["config.json", "partial_rotary_factor"]),
        ("granite-moe", json!({"num_experts_per_tok": 8}), &["num_experts_per_tok is 8", "1 to 7"]),
        ("qwen3-moe", json!({"quantization_config": {"quant_method": "hqq"}}), &["hqq", "--quantize"]),
        ("qwen3-moe", json!({"rope_scaling": {"type": "dynamic"}}), &["dynamic", "yarn"]),
        ("qwen3-next", json!({"output_gate_type": "sigmoid"}), &["output_gate_type", "swish"]),
        ("qwen3.5", json!({"rope_scaling": {"type": "yarn"}}), &["rope_scaling"]),
        ("gemma4-moe", json!({"use_bidirectional_attention": "all"}), &["use_bidirectional_attention"]),
        ("gemma4-moe", json!({"num_kv_shared_layers": 1}), &["num_kv_shared_layers"]),
    ] {
        let folder = folder(name);
        folder.take("model.safetensors");
        folder.edit("config.json", changes);
        refuses_to_start(model(&folder), causes);
    }
}

#[test]
fn the_notes_of_a_fine_tune_are_harmless_and_yarn_lengthens_the_context() {
    let folder = folder("qwen3-moe");
    let notes = json!({"_name_or_path": "base", "unsloth_fixed": true, "unsloth_version": "1", "use_cache": false});
    folder.edit("config.json", with(&notes, json!({"max_position_embeddings": 160, "later_option": null})));
    assert_eq!(serve(&folder).status().unwrap().models[0].max_model_len, 512);
}

fn check_suppression(launch: Launch) {
    let (folder, case) = (folder("gemma4"), expected("gemma4"));
    let likeliest = &case["steps"][0]["id"];
    folder.write("generation_config.json", json!({"suppress_tokens": [likeliest, 5000]}).to_string());
    let server = launch.args(["--model"]).args([folder.as_ref()]).start().unwrap();
    let body = json!({"prompt": case["prompt_ids"], "max_tokens": 1, "temperature": 0, "return_token_ids": true});
    // So that its lead is no close call.
    let body = with(&body, json!({"logit_bias": {likeliest.to_string(): 2}}));
    assert_ne!(&post(&server.client, &body)["choices"][0]["token_ids"][0], likeliest);
}

#[test]
fn a_suppressed_token_is_not_generated() {
    check_suppression(launch());
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_suppressed_token_is_not_generated_on_a_gpu() {
    let machine = Machine::new();
    check_suppression(machine.launch(launch()));
}

#[test]
fn the_tiny_synthetic_shapes_answer() {
    let sources = ["tiny-qwen3.5", "tiny-gemma-4", "tiny-moe"].map(|name| format!("synthetic:{name}"));
    let server = launch().args(sources.iter().map(|source| format!("--model={source}"))).start().unwrap();
    for source in sources {
        assert_eq!(ask(&server.client, &with(&short(), json!({"model": source, "seed": 1}))).completion_tokens, 3);
    }
}

#[test]
#[ignore = "soak"]
fn soak_a_real_granite_with_experts_matches_transformers() {
    let reference = read_json(fixture("granite-3.1-1b-a400m-instruct.json"));
    let name = reference["model"].as_str().unwrap();
    let server = model(name).args(["--max-model-len", "1024"]).start().unwrap();
    let mut all = Vec::new();
    for case in list(&reference["cases"]) {
        let [tokens, logprobs] = whole_text(&case);
        all.extend(errors(&server.client, name, &tokens, &logprobs));

        let steps = list(&case["steps"]);
        let safe = steps.iter().take_while(|step| step["lead"].as_f64().unwrap() >= 0.3);
        let safe: Vec<_> = safe.map(|step| step["id"].clone()).collect();
        let body = json!({"prompt": case["prompt_ids"], "temperature": 0, "max_tokens": safe.len().max(1), "return_token_ids": true});
        assert_eq!(list(&post(&server.client, &body)["choices"][0]["token_ids"])[..safe.len()], safe);
    }
    // Rounding changes a close route now and then, and that token's log-probability with it.
    let (mean, greatest) = (mean(all.clone()), greatest(all));
    println!("off by {mean:.4} on average, and by {greatest:.4} at most");
    assert!(mean < 0.02 && greatest < 0.2);
}
