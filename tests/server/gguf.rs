//! GGUF files as a source.

use std::path::Path;

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::gguf_file::Value as Setting;
use serde_json::{Value, json};

use crate::gguf_support::{Gguf, alter, text};
use crate::reference::check_tiny;
use crate::routes::rendered;
use crate::support::*;

#[test]
fn a_file_in_any_float_format_matches_the_reference_and_chats_like_its_checkpoint() {
    let body = with(&chat("Héllo <eos> 12"), json!({"logit_bias": {"256": 100}, "return_token_ids": true}));
    let expected = post(&serve(fixture("tiny-llama")).client, &body);
    for kind in [BF16, F16, F32] {
        let mut gguf = Gguf::tiny_llama();
        let server = serve(gguf.write(|_| kind));
        check_tiny(&server.client, &fixture("tiny-llama"));
        let reply = post(&server.client, &body);
        assert_eq!(
            (&reply["prompt_token_ids"], &reply["choices"]),
            (&expected["prompt_token_ids"], &expected["choices"])
        );
    }
}

#[test]
fn qwen_files_match_their_references() {
    for architecture in ["qwen2", "qwen3"] {
        let mut gguf = Gguf::tiny_qwen(architecture);
        check_tiny(&serve(gguf.write(|_| BF16)).client, &fixture(&format!("tiny-{architecture}")));
    }
}

/// Some tokens' log-probabilities after one prompt.
fn logprobs(path: &Path) -> Vec<f64> {
    let server = serve(path);
    let logprob = |token: u32| {
        let body = json!({"prompt": "Once upon a time", "max_tokens": 1, "logprobs": 0, "logit_bias": {token.to_string(): 100}});
        post(&server.client, &body)["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap()
    };
    (0..256).step_by(16).map(logprob).collect()
}

fn distance(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| (left - right).abs()).sum::<f64>() / left.len() as f64
}

#[test]
fn a_quantized_file_gives_the_answers_of_its_own_weights() {
    let unrounded = logprobs(&Gguf::wide().write(|_| F16));
    // The second type is for the values, which share a matrix with the queries and keys.
    let mixes: [[GgmlDType; 2]; 8] =
        [[Q8_0; 2], [Q4_0; 2], [Q4_0, Q8_0], [Q4K, Q6K], [Q5K, Q6K], [Q2K, Q3K], [Q5_0, Q5_1], [Q4_1, F16]];
    for kinds in mixes {
        let mut gguf = Gguf::wide();
        let quantized = logprobs(&gguf.write(|name| kinds[usize::from(name.contains("attn_v"))]));
        let error = distance(&quantized, &logprobs(&gguf.write(|_| F16)));
        assert!(error < 0.03, "{kinds:?} is off by {error}");
        assert!(kinds[0] == Q8_0 || distance(&quantized, &unrounded) > 2.0 * error, "{kinds:?}");
    }
}

#[test]
fn sentence_pieces_are_joined_by_score_and_other_text_falls_back_to_bytes() {
    let pieces = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a", "▁abc"];
    let (kinds, scores) = ([2, 3, 3, 6, 6], [-9.0, -1.0, -5.0, -7.0]);
    let all = |setting: &dyn Fn(usize) -> Setting| Setting::Array((0..257).map(setting).collect());
    let mut gguf = Gguf::tiny_llama();
    gguf.settings.extend([
        ("tokenizer.ggml.model", text("llama")),
        ("tokenizer.ggml.tokens", all(&|id| pieces.get(id).map_or(text(&format!("w{id}")), |piece| text(piece)))),
        ("tokenizer.ggml.token_type", all(&|id| Setting::I32(*kinds.get(id).unwrap_or(&1)))),
        ("tokenizer.ggml.scores", all(&|id| Setting::F32(*scores.get(id.wrapping_sub(9)).unwrap_or(&0.0)))),
        ("tokenizer.ggml.bos_token_id", Setting::U32(1)),
        ("tokenizer.ggml.eos_token_id", Setting::U32(2)),
    ]);
    let body = json!({"prompt": "abc cabc é", "max_tokens": 2, "logit_bias": {"12": 100}, "return_token_ids": true});
    let server = serve(gguf.write(|_| F16));
    let choice = &post(&server.client, &body)["choices"][0];
    assert_eq!(
        (&choice["prompt_token_ids"], &choice["text"]),
        (&json!([1, 12, 5, 8, 6, 10, 5, 3, 4]), &json!(" abc abc"))
    );

    let echo = |prompt: Value| {
        let body = json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0});
        let choice = post(&server.client, &body)["choices"][0].take();
        json!([choice["text"], choice["logprobs"]["text_offset"]])
    };
    assert_eq!(echo(json!([12, 12, 5, 3, 4])), json!(["abc abc é", [0, 3, 7, 8, 9]]));
    assert_eq!(echo(json!("abc abc a")), json!(["abc abc a", [0, 0, 3, 7]]));
    assert_eq!(echo(json!("<s>abc a")), json!(["<s>abc a", [0, 3, 6]]));
    assert_eq!(rendered(&server.client, &json!({"prompt": "abc cabc é", "add_special_tokens": false})), "abc cabc é");
}

#[test]
fn each_pre_tokenizer_cuts_words_in_its_own_way() {
    // These take the places of the first four signs.
    let merged = ["aB", "12", "'s", "Ċ/"];
    for (name, expected) in [
        ("deepseek-r1-qwen", json!(["aB", "1", "2", "'s", "a", ".", "Ċ", "/"])),
        ("tekken", json!(["<eos>", "a", "B", "1", "2", "'s", "a", ".", "Ċ/"])),
    ] {
        let mut gguf = Gguf::tiny_llama();
        let Some(Setting::Array(tokens)) = gguf.settings.get_mut("tokenizer.ggml.tokens") else { unreachable!() };
        tokens.splice(..4, merged.map(text));
        gguf.settings.extend([
            ("tokenizer.ggml.pre", text(name)),
            ("tokenizer.ggml.merges", Setting::Array(["a B", "1 2", "' s", "Ċ /"].map(text).into())),
            ("tokenizer.ggml.bos_token_id", Setting::U32(256)),
        ]);
        let body = json!({"prompt": "aB12'sa.\n/", "return_token_strs": true});
        assert_eq!(serve(gguf.write(|_| F16)).client.post("/tokenize", &body).unwrap().json["token_strs"], expected);
    }
}

#[test]
fn a_files_sampling_settings_are_its_defaults() {
    let mut gguf = Gguf::tiny_llama();
    gguf.settings.extend([
        ("general.sampling.temp", Setting::F32(0.6)),
        ("general.sampling.top_k", Setting::I32(3)),
        ("general.sampling.penalty_repeat", Setting::F32(1.3)),
    ]);
    let server = serve(gguf.write(|_| F16));
    let body = json!({"prompt": "hi", "max_tokens": 50, "ignore_eos": true, "seed": 1});
    let stated = with(&body, json!({"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.3}));
    assert_eq!(ask(&server.client, &body), ask(&server.client, &stated));
}

#[test]
fn a_file_that_cannot_be_served_is_refused_with_the_cause() {
    let refuses = |path: &Path, cause| drop(refuses_to_start(model(path), &["model.gguf", cause]));
    for (key, value, cause) in [
        ("general.architecture", text("mamba"), "unsupported architecture mamba"),
        ("llama.attention.causal", Setting::Bool(false), "value of llama.attention.causal"),
        ("llama.rope.scaling.attn_factor", Setting::F32(2.0), "value of llama.rope.scaling.attn_factor"),
        ("split.count", Setting::U16(3), "one of 3 parts"),
        ("llama.expert_count", Setting::U32(8), "8 experts"),
        ("llama.rope.scaling.type", text("yarn"), "`yarn`"),
        ("llama.rope.dimension_count", Setting::U32(16), "part of each head"),
        ("llama.block_count", Setting::U32(3), "lacks the tensor blk.2."),
        ("llama.block_count", Setting::U32(1), "has the tensor blk.1."),
        ("llama.block_count", text("two"), "llama.block_count has an unexpected String"),
        ("llama.feed_forward_length", Setting::U32(64), "has shape [160, 128]"),
        ("tokenizer.ggml.pre", text("novel"), "pre-tokenizer `novel`"),
        ("tokenizer.ggml.token_type", Setting::Array(Vec::new()), "types for 0"),
    ] {
        let mut gguf = Gguf::tiny_llama();
        gguf.settings.insert(key, value);
        refuses(&gguf.write(|_| BF16), cause);
    }

    let mut gguf = Gguf::tiny_llama();
    let path = gguf.write(|_| BF16);
    alter(&path, |bytes| bytes.truncate(bytes.len() - 100));
    refuses(&path, "the file is truncated");
    alter(&path, |bytes| {
        // After a matrix's name come its rank and its two sizes.
        let name = b"token_embd.weight";
        let at = bytes.windows(name.len()).position(|window| window == name).unwrap();
        bytes[at + name.len() + 4 + 16] = 23;
    });
    refuses(&path, "the tensor type IQ4_XS is not supported");
    alter(&path, |bytes| bytes.truncate(1000));
    refuses(&path, "header is damaged, truncated");
    alter(&path, |bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into());
    refuses(&path, "Git LFS pointer");
    alter(&path, Vec::clear);
    refuses(&path, "not a GGUF file");
    gguf.settings.insert("general.alignment", Setting::U32(0));
    let log = model(&gguf.write(|_| BF16)).start().err().unwrap().to_string();
    assert!(log.contains("general.alignment may be 0"), "{log}");
    drop(gguf);
    refuses(&path, "no such file");
}
