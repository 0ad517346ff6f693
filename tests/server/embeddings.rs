//! Encoders, against the vectors of sentence-transformers.

use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use standfast_control::Role;
use standfast_device::cpu::Kernels;
use standfast_loadtest::{Client, wait_for};

use crate::checkpoints::Folder;
use crate::operator::{add_tenant, operator, replace};
use crate::support::*;

fn decode(text: &Value) -> Vec<f32> {
    BASE64_STANDARD
        .decode(text.as_str().unwrap())
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes)
        .collect()
}

#[track_caller]
fn embed(client: &Client, body: Value) -> Vec<Vec<f32>> {
    let reply = post(client, &with(&body, json!({"encoding_format": "base64"})));
    reply["data"].as_array().unwrap().iter().map(|entry| decode(&entry["embedding"])).collect()
}

#[track_caller]
pub fn check_vectors(client: &Client, name: &str) -> Vec<Vec<f32>> {
    let case = &read_json(fixture("embeddings.json"))[name];
    let (vectors, expected) = (embed(client, json!({"input": case["input"]})), case["vectors"].as_array().unwrap());
    assert_eq!(vectors.len(), expected.len());
    let dot = |left: &[f32], right: &[f32]| left.iter().zip(right).map(|(left, right)| left * right).sum::<f32>();
    for (ours, theirs) in vectors.iter().zip(expected.iter().map(decode)) {
        let lengths = [dot(ours, ours).sqrt(), dot(&theirs, &theirs).sqrt()];
        let cosine = dot(ours, &theirs) / lengths[0] / lengths[1];
        println!("{name}: cosine {cosine}");
        assert!(cosine >= 0.999 && (lengths[0] / lengths[1] - 1.0).abs() < 0.01, "{name}: {cosine}, {lengths:?}");
    }
    vectors
}

#[test]
fn real_encoders_match_and_a_text_has_the_same_bits_alone_and_as_floats() {
    for name in ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"] {
        let server = serve(name);
        let vectors = check_vectors(&server.client, name);
        let alone = post(&server.client, &json!({"input": "a", "dimensions": 384}));
        assert_eq!(serde_json::from_value::<Vec<f32>>(alone["data"][0]["embedding"].clone()).unwrap(), vectors[0]);
        assert_eq!(alone["usage"], json!({"prompt_tokens": 3, "total_tokens": 3}));
        assert_eq!(embed(&server.client, json!({"input": [101, 1037, 102]})), vectors[..1]);
        assert!(server.banner.contains("/v1/embeddings"));
        assert_eq!(server.client.get("/v1/models").unwrap().json["data"][0]["dimensions"], 384);
    }
}

#[test]
fn tiny_encoders_match_on_every_instruction_path_and_quantized() {
    for name in ["tiny-bert", "tiny-roberta"] {
        let paths = Kernels::available().into_iter().map(|kernels| ["--cpu-kernels".into(), kernels.to_string()]);
        for flags in paths.chain([["--quantize", "q8_0"].map(String::from)]) {
            check_vectors(&model(&fixture(name)).args(flags).start().unwrap().client, name);
        }
    }
}

#[test]
fn a_large_batch_survives_kills_is_billed_once_and_lets_another_tenant_by() {
    let server = model(&fixture("tiny-bert")).args(["--cpu-kernels", "portable", "--threads", "1"]).start().unwrap();
    let [busy, quiet] = ["a", "b"].map(|name| add_tenant(&server, name, json!({})));
    let text = |index: u32| Vec::from_iter((0..40).map(|at| (index * at + index / 56) % 56));
    let batch = json!({"input": Vec::from_iter((0..2048).map(text)), "add_special_tokens": false});
    let expected = embed(&busy, batch.clone());
    let (mut batches, mut hits) = (1, 0);
    while hits < 3 {
        thread::scope(|scope| {
            let steps = server.metric("standfast_steps_total").unwrap();
            let client = scope.spawn(|| embed(&busy, batch.clone()));
            wait_for("a step", || (server.metric("standfast_steps_total").unwrap() > steps).then_some(())).unwrap();
            assert_eq!(embed(&quiet, json!({"input": [text(7)], "add_special_tokens": false})), expected[7..8]);
            for role in [Role::Executor, Role::Gateway] {
                replace(&server, role);
            }
            hits += usize::from(server.metric("standfast_requests_running").unwrap() == 1.0);
            assert!(client.join().unwrap() == expected);
        });
        batches += 1;
        assert!(batches < 30, "the batch is always over too soon");
    }
    let usage = &operator(&server).get("/admin/usage").unwrap().json["tenants"]["a"];
    assert_eq!(
        [&usage["requests"], &usage["prompt_tokens"], &usage["completion_tokens"]],
        [batches, batches * 2048 * 40, 0]
    );
}

#[test]
fn a_long_input_is_refused_unless_it_may_be_cut_and_bad_ones_are_named() {
    let server = model(&fixture("tiny-roberta")).args(["--model", TINY]).start().unwrap();
    let body = |changes| with(&json!({"model": fixture("tiny-roberta"), "input": "a"}), changes);
    let reply = server.client.post(EMBEDDINGS, &body(json!({"input": "a ".repeat(127)}))).unwrap();
    assert_error(&reply, 400, "context_length_exceeded");
    assert!(reply.text.contains("is 128 tokens") && reply.text.contains("has 129"), "{}", reply.text);
    assert_eq!(
        embed(&server.client, body(json!({"input": "a ".repeat(3_000_000), "truncate_prompt_tokens": -1}))),
        embed(&server.client, body(json!({"input": "a ".repeat(126)})))
    );
    let bad = json!({
        "input": ["", [], [[]], ["a", ""], [56], [-1], {}, vec!["a"; 2049]], "dimensions": [47], "encoding_format": ["hex"],
        "truncate_prompt_tokens": [0, 129], "model": [TINY],
    });
    for (name, values) in bad.as_object().unwrap() {
        values
            .as_array()
            .unwrap()
            .iter()
            .for_each(|value| _ = assert_refused(&server.client, &body(json!({name: value})), name));
    }
    assert!(assert_refused(&server.client, &body(chat("hi")), "model").contains("/v1/embeddings"));
}

#[test]
fn do_lower_case_counts_in_either_file() {
    let upper_is_lower = |stored: bool, name: &str, settings: Value| {
        let folder = Folder::copy_of("tiny-bert");
        folder.edit(
            "tokenizer.json",
            json!({"normalizer": {
                "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": stored,
            }}),
        );
        folder.write(name, settings.to_string());
        let vectors = embed(&serve(&folder).client, json!({"input": ["Boats LEAVE", "boats leave"]}));
        vectors[0] == vectors[1]
    };
    for name in ["sentence_bert_config.json", "tokenizer_config.json"] {
        assert!(upper_is_lower(false, name, json!({"do_lower_case": true})), "{name}");
    }
    assert!(upper_is_lower(true, "sentence_bert_config.json", json!({"do_lower_case": false})));
    assert!(!upper_is_lower(true, "tokenizer_config.json", json!({"do_lower_case": false})));
    let other_class = json!({"do_lower_case": true, "tokenizer_class": "PreTrainedTokenizerFast"});
    assert!(!upper_is_lower(false, "tokenizer_config.json", other_class));

    // As in BGE v1.5, whose tokenizer lowers the case too.
    let folder = Folder::copy_of("tiny-bert");
    folder.write("sentence_bert_config.json", json!({"do_lower_case": true}).to_string());
    check_vectors(&serve(&folder).client, "tiny-bert");
}

#[test]
fn the_tokenizers_limit_counts_unless_sentence_transformers_has_its_own() {
    let folder = Folder::copy_of("tiny-bert");
    let limit = || serve(&folder).status().unwrap().models[0].max_model_len;
    folder.write("tokenizer_config.json", r#"{"model_max_length": 1000000000000000019884624838656}"#);
    assert_eq!(limit(), 130);
    folder.write("tokenizer_config.json", r#"{"model_max_length": 10}"#);
    let server = serve(&folder);
    assert_eq!(
        embed(&server.client, json!({"input": "a ".repeat(50), "truncate_prompt_tokens": -1})),
        embed(&server.client, json!({"input": "a ".repeat(8)}))
    );
    folder.write("sentence_bert_config.json", r#"{"max_seq_length": 20}"#);
    assert_eq!(limit(), 20);
    folder.take("modules.json");
    assert_eq!(limit(), 10);
}

#[test]
fn the_default_prompt_goes_before_every_text() {
    const SETTINGS: &str = "config_sentence_transformers.json";
    let (folder, body) = (Folder::copy_of("tiny-bert"), json!({"input": ["How do I keep a stream alive?", "a"]}));
    folder.write(SETTINGS, json!({"prompts": {"query": "query: "}, "default_prompt_name": null}).to_string());
    let plain = serve(&folder);
    let references = check_vectors(&plain.client, "tiny-bert");
    folder.edit(SETTINGS, json!({"default_prompt_name": "query"}));
    let expected = [references[1].clone(), embed(&plain.client, json!({"input": "query: a"})).remove(0)];
    assert_eq!(embed(&serve(&folder).client, body), expected);

    folder.edit("1_Pooling/config.json", json!({"include_prompt": false}));
    refuses_to_start(model(&folder), &["include_prompt"]);
    folder.edit(SETTINGS, json!({"default_prompt_name": "passage"}));
    refuses_to_start(model(&folder), &[SETTINGS, "passage"]);
}

#[test]
fn truncate_dim_cuts_each_vector_and_does_not_scale_it_again() {
    let (folder, body) = (Folder::copy_of("tiny-bert"), json!({"input": ["How do I keep a stream alive?", "a"]}));
    let mut expected = embed(&serve(&folder).client, body.clone());
    expected.iter_mut().for_each(|vector| vector.truncate(15));
    folder.write("config_sentence_transformers.json", json!({"truncate_dim": 15}).to_string());
    let server = serve(&folder);
    assert_eq!(embed(&server.client, body), expected);
    assert_eq!(server.client.get("/v1/models").unwrap().json["data"][0]["dimensions"], 15);
}

#[test]
fn a_pooling_that_is_not_supported_is_named() {
    let folder = Folder::copy_of("tiny-bert");
    folder.edit("1_Pooling/config.json", json!({"pooling_mode": "max"}));
    refuses_to_start(model(&folder), &["1_Pooling/config.json", "max"]);
    folder
        .write("modules.json", json!([{"type": "Transformer"}, {"type": "Pooling"}, {"type": "a.Dense"}]).to_string());
    refuses_to_start(model(&folder), &["modules.json", "Dense"]);
}
