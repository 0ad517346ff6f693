//! A draft model or a prediction head gets its drafts accepted, and changes no byte of an answer.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use half::bf16;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use standfast_control::ExecutorModel;
use standfast_device::cpu::{Kernels, Parts};
use standfast_device::{Batch, Output, Pick, Program, SampledToken, Span, Target};
use standfast_ipc::{SealedBytes, SharedMemory};
use standfast_loadtest::{Launch, Server, wait_for};

use crate::checkpoints::{Folder, Tensors};
use crate::families::{self, kill_during};
use crate::gpu_support::{Machine, model_status};
use crate::operator::{add_tenant, command, fails, operator};
use crate::support::*;

/// Enough for a draft program to be much quicker than its model.
const LAYERS: usize = 10;
/// The tokens of a reply that a head has learnt.
const LEARNT: usize = 14;
const HEADS: [&str; 2] = ["qwen3.5", "qwen3.5-moe"];

fn read_tensors(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let tensors = tensors.filter(|(_, view)| view.dtype() == Dtype::BF16).map(|(name, view)| {
        let values = view.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
        (name, (view.shape().into(), values.collect()))
    });
    tensors.collect()
}

/// Adds `more` tensors, and layers that add nothing to the stream: the first two in turn, with zeros for their results.
fn deepened(folder: Folder, more: Tensors) -> Folder {
    let (mut tensors, mut config) =
        (read_tensors(&folder.path("model.safetensors")), read_json(folder.path("config.json")));
    let fields = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    for layer in fields["num_hidden_layers"].as_u64().unwrap() as usize..LAYERS {
        let original = format!(".layers.{}.", layer % 2);
        for (name, (shape, mut values)) in tensors.clone().into_iter().filter(|(name, _)| name.contains(&original)) {
            if ["o_proj", "out_proj", "down_proj"].iter().any(|part| name.contains(part)) {
                values.fill(0.0);
            }
            tensors.insert(name.replace(&original, &format!(".layers.{layer}.")), (shape, values));
        }
        if let Some(Value::Array(types)) = fields.get_mut("layer_types") {
            types.push(types[layer % 2].clone());
        }
    }
    fields["num_hidden_layers"] = LAYERS.into();
    tensors.extend(more);
    folder.save_tensors(&tensors, Dtype::BF16);
    folder.write("config.json", config.to_string());
    folder
}

/// It gives the same answers as `tiny-llama`.
fn deep_llama() -> Folder {
    let folder = Folder::tiny_llama();
    folder.merge_shards(Dtype::BF16);
    deepened(folder, Tensors::new())
}

fn with_head(name: &str) -> Folder {
    deepened(families::folder(name), read_tensors(&fixture(&format!("heads/{name}.safetensors"))))
}

/// A model's name, its checkpoint, and that of its draft model.
type Entry = (&'static str, Folder, Option<Folder>);

fn serve_all(launch: Launch, entries: &[Entry]) -> Server {
    let entry = |(name, folder, draft): &Entry| {
        let draft = draft.as_ref().map(|draft| format!("draft_model = '{}'", draft.as_ref().display()));
        format!(
            "[[models]]\nsource = '{}'\nname = '{name}'\n{}\n",
            folder.as_ref().display(),
            draft.unwrap_or_default()
        )
    };
    let config = entries.iter().map(entry).collect::<String>() + &format!("[limits]\n{PATIENT}");
    launch.config(config).unwrap().start().unwrap()
}

/// The first one's drafts are all a draft program's: a head has learnt its reply, and a sampled one does not repeat.
fn requests(name: &str, tokens: usize) -> [Value; 2] {
    let body = json!({"model": name, "max_tokens": tokens, "ignore_eos": true, "seed": 3, "logprobs": 1});
    let first = match HEADS.contains(&name) {
        true => json!({"prompt": read_json(fixture(&format!("heads/{name}.json")))["prompt_ids"], "temperature": 0}),
        false => json!({"prompt": "Once upon a time"}),
    };
    let penalized =
        json!({"prompt": Vec::from_iter(0..70), "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.4});
    [with(&with(&body, first), json!({"max_tokens": LEARNT})), with(&body, penalized)]
}

/// That of its first model.
fn program(server: &Server) -> Program {
    server.shared_memory("model").unwrap().read_json::<ExecutorModel<Program>>().unwrap().program
}

fn reply(server: &Server, body: &Value) -> Vec<String> {
    anonymous(drain(stream(&server.client, body)))
}

/// Whether drafting pays is decided by measured times, so it asks until `counter` has risen by more than `least`.
#[track_caller]
fn await_drafts(server: &Server, body: &Value, expected: &[String], counter: &str, least: usize) {
    let count = || server.metric(&format!("standfast_{counter}_tokens_total{{model={}}}", body["model"])).unwrap();
    let before = count();
    let has_drafted = || {
        assert!(reply(server, body) == expected, "{body} differs with drafts");
        (count() - before > least as f64).then_some(())
    };
    wait_for(&format!("{counter} drafts for {body}"), has_drafted).unwrap();
}

fn check_promises(launch: impl Fn() -> Launch, entries: &[Entry], tokens: usize) -> Server {
    let plain = serve_all(launch().args(["--no-speculation"]), entries);
    let replies = |(name, ..): &Entry| requests(name, tokens).map(|body| reply(&plain, &body));
    let alone: Vec<_> = entries.iter().map(replies).collect();
    assert!(program(&plain).draft.is_none());
    drop(plain);

    let server = serve_all(launch(), entries);
    for ((name, ..), alone) in entries.iter().zip(alone) {
        let bodies = requests(name, tokens);
        // Rounding may change a route, and so lead away from the reply that a head has learnt.
        let may_miss = name.starts_with("unlike") || name.ends_with("moe");
        let (counter, least) = if may_miss { ("guessed", 0) } else { ("accepted", LEARNT / 3) };
        await_drafts(&server, &bodies[0], &alone[0], counter, least);
        wait_for("a kill in mid-reply", || kill_during(&server, name, &bodies, &alone).then_some(())).unwrap();
        await_drafts(&server, &bodies[0], &alone[0], counter, least);
    }
    server
}

#[test]
fn replies_are_the_same_with_a_draft_model_or_a_head_in_a_batch_from_the_cache_and_after_a_kill() {
    let entries = [
        ("llama", deep_llama(), Some(Folder::tiny_llama())),
        ("unlike, with state", deep_llama(), Some(families::folder("qwen3.5"))),
        ("unlike, with windows", deep_llama(), Some(families::folder("gemma4"))),
        (HEADS[0], with_head(HEADS[0]), None),
        (HEADS[1], with_head(HEADS[1]), None),
    ];
    check_promises(launch, &entries, 120);
}

fn for_a_gpu() -> [Entry; 2] {
    [("llama", deep_llama(), Some(Folder::tiny_llama())), (HEADS[0], with_head(HEADS[0]), None)]
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn so_are_they_on_a_gpu() {
    let machine = Machine::new();
    check_promises(|| machine.launch(launch()), &for_a_gpu()[1..], 24);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn soak_drafting_goes_on_after_a_move() {
    let (machine, entries) = (Machine::new(), for_a_gpu());
    let launch = || machine.launch(launch()).env("SOFT_GPU_COUNT", "2").args(["--device=cuda:1"]);
    let server = check_promises(launch, &entries, 24);
    for ((name, ..), to) in entries.iter().zip(["cuda:1", "cuda:0"]) {
        let [body, _] = requests(name, 24);
        let (expected, events) = (reply(&server, &body), stream(&server.client, &body));
        assert_eq!(operator(&server).post("/admin/migrations", &json!({"model": name, "to": to})).unwrap().status, 200);
        assert!(anonymous(drain(events)) == expected);
        await_drafts(&server, &body, &expected, "accepted", 3);
    }
}

#[test]
fn a_draft_model_is_added_with_its_model_and_keeps_to_grammars_and_tenants() {
    let (folder, draft) = (deep_llama(), Folder::tiny_llama());
    let [source, draft_source] = [&folder, &draft].map(|folder| folder.as_ref().to_str().unwrap());
    let server = model(source).start().unwrap();
    let draft_error = fails(&server, &["model", "add", source, "--name", "b", "--draft-model", "/no/such/folder"]);
    assert!(draft_error.contains("draft model /no/such/folder"), "{draft_error}");
    command(&server, &["model", "add", source, "--name", "b", "--draft-model", draft_source]);

    let schema = json!({"type": "array", "items": {"type": "string"}, "minItems": 9});
    let format = json!({"type": "json_schema", "json_schema": {"name": "list", "schema": schema}});
    let body = json!({"model": source, "max_tokens": 80, "seed": 1, "response_format": format});
    let body = with(&chat(&"A list, please. ".repeat(5)), body);
    let (expected, body) = (reply(&server, &body), with(&body, json!({"model": "b"})));
    await_drafts(&server, &body, &expected, "guessed", 4);
    let own = post(&server.client, &body);
    let other = post(&add_tenant(&server, "other", json!({})), &body);
    let cached = [&own, &other].map(|reply| reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64());
    assert_eq!((cached, &own["choices"]), ([Some(96), Some(0)], &other["choices"]));

    let instance = || model_status(&server, "b").instance_id;
    let before = instance();
    command(&server, &["reload"]);
    assert_eq!(instance(), before);
    draft.edit("config.json", json!({"rms_norm_eps": 1e-5}));
    command(&server, &["reload"]);
    wait_for("the changed draft model", || (instance() != before).then_some(())).unwrap();
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    let swapped = Folder::tiny_llama();
    let mut tokenizer = read_json(swapped.path("tokenizer.json"));
    let vocab = &mut tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].clone(), vocab["a"].clone());
    swapped.write("tokenizer.json", tokenizer.to_string());
    let (llama, bert) = (fixture("tiny-llama"), fixture("tiny-bert"));
    for (source, draft, cause) in [
        (&*llama, swapped.as_ref(), r#"has another vocabulary: token 64 is "b", not "a""#),
        (&llama, Path::new("synthetic:llama-3.2-1b"), "has another vocabulary: 128256 tokens, not 257"),
        (&llama, &bert, "it is an embedding model"),
        (&bert, &llama, "an embedding model has no use"),
    ] {
        refuses_to_start(model(source).args(["--draft-model"]).args([draft]), &[draft.to_str().unwrap(), cause]);
    }
}

#[test]
fn a_model_is_served_without_a_head_that_is_incomplete() {
    let mut head = read_tensors(&fixture("heads/qwen3.5.safetensors"));
    head.remove("mtp.pre_fc_norm_hidden.weight").unwrap();
    let server = serve(deepened(families::folder("qwen3.5"), head));
    wait_for_log(&server, "lacks the tensor mtp.pre_fc_norm_hidden.weight");
    post(&server.client, &short());
}

/// Runs the server's own program and weights.
#[test]
fn a_head_matches_its_reference() {
    for name in HEADS {
        let (server, case) = (serve(with_head(name)), read_json(fixture(&format!("heads/{name}.json"))));
        let [prompt, reply]: [Vec<u32>; 2] =
            ["prompt_ids", "reply_ids"].map(|key| serde_json::from_value(case[key].clone()).unwrap());
        let program = program(&server);
        let mut device = "portable".parse::<Kernels>().unwrap().open(Parts {
            kv: SharedMemory::create("test", Target::Cpu.page_bytes(&program)).unwrap(),
            weights: Arc::new(SealedBytes::map(&server.shared_memory("weights").unwrap()).unwrap()),
            program,
            threads: 1,
            thread_limit: Box::new(|| 1),
            on_progress: Arc::new(|| ()),
        });
        let batch = |tokens, start, first_output, next: &[u32]| {
            let output = |(row, &token)| Output { row, pick: Pick::Given(token), logprobs: Some(0) };
            let spans = vec![Span { tokens, start, pages: &[0], ..Span::default() }];
            Batch { spans, outputs: (first_output..).zip(next).map(output).collect() }
        };
        let (device, rows) = (device.as_mut().unwrap(), reply.len() - 1);
        let text = [&prompt, &reply[..rows - 1]].concat();
        device.run(&batch(&text, 0, prompt.len() - 1, &reply[..rows])).unwrap();
        let device = device.drafting().unwrap();
        let hidden_states = device.hidden_states(rows).unwrap();
        let first = device.run_draft(&batch(&reply[..rows], 0, 0, &reply[..rows]), &hidden_states).unwrap();
        let own = first.hidden_states.rchunks(hidden_states.len() / rows).next().unwrap();
        let second = device.run_draft(&batch(&reply[rows..], rows, 0, &reply[rows..]), own).unwrap();

        let logprob = |sampled: &Option<SampledToken>| f64::from(sampled.as_ref().unwrap().logprobs[0].1);
        let ours: Vec<_> = first.sampled.iter().chain(&second.sampled).map(logprob).collect();
        let theirs: Vec<f64> = serde_json::from_value(case["logprobs"].clone()).unwrap();
        let are_close = ours.iter().zip(&theirs).all(|(ours, theirs)| (ours - theirs).abs() < 0.1);
        assert!(are_close && ours.len() == theirs.len(), "{name}: {ours:.3?} for {theirs:?}");
    }
}
