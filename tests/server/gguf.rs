//! GGUF files as a source.

use std::fs;
use std::path::Path;

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::gguf_file::Value as Setting;
use serde_json::{Value, json};
use standfast_loadtest::Client;

use crate::checkpoints::Folder;
use crate::families;
use crate::gguf_converter::convert;
use crate::gguf_support::{Gguf, alter, set_type, text};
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

#[test]
fn the_newer_families_match_their_references() {
    for (name, architecture) in [
        ("qwen3-moe", "qwen3moe"),
        ("granite", "granite"),
        ("granite-moe", "granitemoe"),
        ("qwen3.5", "qwen35"),
        ("qwen3.5-moe", "qwen35moe"),
        ("qwen3-next", "qwen3next"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("gemma4-moe", "gemma4"),
        ("gpt-oss", "gpt-oss"),
        ("phi3", "phi3"),
        ("phi4", "phi3"),
    ] {
        println!("{name}");
        check_tiny(&serve(convert(name, architecture).write(|_| BF16)).client, &fixture("families").join(name));
    }
}

#[test]
fn mxfp4_experts_keep_their_size() {
    let weight_bytes = |path: &Path| serve(path).status().unwrap().models[0].weight_bytes;
    let stored = weight_bytes(&convert("gpt-oss", "gpt-oss").write(|_| BF16));
    assert_eq!(stored, weight_bytes(families::folder("gpt-oss").as_ref()));
}

#[test]
fn a_block_that_only_predicts_further_tokens_is_passed_over() {
    let mut gguf = convert("qwen3.5", "qwen35");
    gguf.tensors.insert("blk.3.nextn.enorm.weight".into(), gguf.tensors["output_norm.weight"].clone());
    gguf.settings.extend([("qwen35.block_count", Setting::U32(4)), ("qwen35.nextn_predict_layers", Setting::U32(1))]);
    check_tiny(&serve(gguf.write(|_| BF16)).client, &fixture("families/qwen3.5"));
}

#[test]
fn quantized_value_heads_are_put_back_in_order() {
    // With 32 values a head is whole blocks, with 16 it is not, and with 128 it is half a block of Q4_K.
    for (value_dim, kind) in [(32, Q8_0), (16, Q8_0), (128, Q4K)] {
        let (mut gguf, values) = (convert("qwen3.5", "qwen35"), 6 * value_dim);
        gguf.resize(&[(72, 96), (144, 192), (24, 32), (44, 64), (10, value_dim), (60, values), (108, 48 + values)]);
        gguf.settings.extend(
            [
                ("qwen35.embedding_length", 96),
                ("qwen35.feed_forward_length", 64),
                ("qwen35.attention.key_length", 32),
                ("qwen35.attention.value_length", 32),
                ("qwen35.ssm.inner_size", values as u32),
            ]
            .map(|(key, size)| (key, Setting::U32(size))),
        );
        let quantized = logprobs(&gguf.write(|name| if name.contains("ssm_out") { kind } else { Q8_0 }));
        let unrounded = logprobs(&gguf.write(|_| F16));
        let output = gguf.tensors.get_mut("blk.0.ssm_out.weight").unwrap();
        *output = output.roll(value_dim as i32, 1).unwrap().contiguous().unwrap();
        let [error, disordered] = [quantized, logprobs(&gguf.write(|_| F16))].map(|its| distance(&its, &unrounded));
        assert!(error < disordered / 5.0, "heads of {value_dim} are off by {error}, and out of order by {disordered}");
    }
}

#[test]
fn experts_in_k_quants_give_the_answers_of_their_own_weights() {
    let mut gguf = convert("granite-moe", "granitemoe");
    gguf.resize(&[(72, 256), (24, 128), (22, 256)]);
    gguf.tensors.retain(|name, _| !name.starts_with("blk.1."));
    let sizes = [
        ("granitemoe.block_count", 1),
        ("granitemoe.embedding_length", 256),
        ("granitemoe.feed_forward_length", 256),
        ("granitemoe.attention.head_count", 4),
        ("granitemoe.rope.dimension_count", 64),
        // With every expert chosen, rounding cannot change a route.
        ("granitemoe.expert_used_count", 7),
    ];
    gguf.settings.extend(sizes.map(|(key, size)| (key, Setting::U32(size))));
    let path = gguf.write(|name| if ["down", "attn_v", "embd"].iter().any(|part| name.contains(part)) { Q6K } else { Q4K });
    let error = distance(&logprobs(&path), &logprobs(&gguf.write(|_| F16)));
    assert!(error < 0.03, "{error}");
}

#[test]
fn biases_stay_with_their_rows_where_the_parts_of_a_matrix_differ() {
    let mut gguf = Gguf::tiny_qwen("qwen2");
    let mixed = logprobs(&gguf.write(|name| if name.contains("attn_k") { F16 } else { BF16 }));
    assert!(distance(&mixed, &logprobs(&gguf.write(|_| F16))) < 0.02);
}

#[test]
fn a_split_file_is_served_from_any_of_its_parts_and_a_missing_part_is_named() {
    let folder = Folder::empty();
    let [first, second, third] = Gguf::tiny_llama().write_parts(&folder.path("parts/tiny"));
    let relative = |name: &str, from: &str| model(name).in_folder(&folder.path(from));
    check_tiny(&relative("parts/tiny-00001-of-00003.gguf", "").start().unwrap().client, &fixture("tiny-llama"));
    check_tiny(&relative("tiny-00003-of-00003.gguf", "parts").start().unwrap().client, &fixture("tiny-llama"));

    fs::rename(&second, folder.path("renamed.gguf")).unwrap();
    refuses_to_start(model(&first), &["has no tiny-00002-of-00003.gguf"]);
    refuses_to_start(model(&folder.path("renamed.gguf")), &["must end in -00002-of-00003.gguf"]);
    fs::copy(&third, &second).unwrap();
    refuses_to_start(model(&first), &["tiny-00002-of-00003.gguf", "must end in -00003-of-00003.gguf"]);
    fs::rename(folder.path("renamed.gguf"), &second).unwrap();
    alter(&third, |bytes| bytes.truncate(bytes.len() - 100));
    refuses_to_start(model(&first), &["tiny-00003-of-00003.gguf", "truncated"]);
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

/// These tokens, with their types, take the places of the first ones, which are signs.
fn with_tokens(mut gguf: Gguf, tokens: &[(&str, i32)], merges: &[&str]) -> Gguf {
    let mut replace = |key: &str, first: Vec<Setting>| {
        let Some(Setting::Array(all)) = gguf.settings.get_mut(key) else { unreachable!() };
        all.splice(..first.len(), first);
    };
    replace("tokenizer.ggml.tokens", tokens.iter().map(|(token, _)| text(token)).collect());
    replace("tokenizer.ggml.token_type", tokens.iter().map(|&(_, kind)| Setting::I32(kind)).collect());
    gguf.settings.extend([
        ("tokenizer.ggml.merges", Setting::Array(merges.iter().map(|merge| text(merge)).collect())),
        ("tokenizer.ggml.scores", Setting::Array((0..257).map(|id| Setting::F32(-id as f32)).collect())),
        ("tokenizer.ggml.bos_token_id", Setting::U32(256)),
    ]);
    gguf
}

/// With a bar between tokens.
fn cut(client: &Client, prompt: &str) -> String {
    let reply = client.post("/tokenize", &json!({"prompt": prompt, "return_token_strs": true})).unwrap().json;
    Vec::from_iter(reply["token_strs"].as_array().unwrap().iter().map(|token| token.as_str().unwrap())).join("|")
}

/// The text and the finish reason of a reply that can only repeat one token.
fn repeat(client: &Client, token: u32) -> Value {
    let body = json!({"prompt": "a", "max_tokens": 2, "logit_bias": {token.to_string(): 100}});
    let choice = &post(client, &body)["choices"][0];
    json!([choice["text"], choice["finish_reason"]])
}

#[test]
fn each_pre_tokenizer_cuts_words_in_its_own_way() {
    let tokens = ["aB", "12", "'s", "Ċ/", "a's", "xÌ"].map(|token| (token, 1));
    for (name, expected) in [
        ("deepseek-r1-qwen", "aB|1|2|a|'s|.|Ċ|/|x|Ì|ģ|Ã|©"),
        ("qwen35", "aB|1|2|a|'s|.|Ċ|/|xÌ|ģ|Ã|©"),
        ("tekken", "<eos>|a|B|1|2|a|'s|.|Ċ/|xÌ|ģ|e|Ì|ģ"),
        ("gpt-4o", "a|B|12|a's|.|Ċ/|xÌ|ģ|e|Ì|ģ"),
        ("dbrx", "aB|12|a|'s|.|Ċ|/|x|Ì|ģ|e|Ì|ģ"),
        ("refact", "aB|12|a|'s|.|Ċ|/|x|Ì|ģ|e|Ì|ģ"),
    ] {
        let mut gguf = with_tokens(Gguf::tiny_llama(), &tokens, &["a B", "1 2", "' s", "Ċ /", "a 's", "x Ì"]);
        gguf.settings.insert("tokenizer.ggml.pre", text(name));
        assert_eq!(cut(&serve(gguf.write(|_| F16)).client, "aB12a's.\n/x\u{301}e\u{301}"), expected, "{name}");
    }
}

#[test]
fn gemma_3_takes_runs_of_spaces_first() {
    let tokens = [("▁a", 1), ("▁", 1), ("  ", 4), ("   ", 4), ("<end_of_turn>", 3)];
    let mut gguf = with_tokens(convert("gemma3", "gemma3"), &tokens, &[]);
    gguf.settings
        .extend([("tokenizer.ggml.model", text("llama")), ("tokenizer.ggml.add_space_prefix", Setting::Bool(false))]);
    let server = serve(gguf.write(|_| BF16));
    assert_eq!(cut(&server.client, "a a  a     a▁▁"), "<eos>|a|▁a|▁▁|a|▁▁▁|▁▁|a|▁▁");
    assert_eq!([2, 4].map(|token| repeat(&server.client, token)), [json!(["    ", "length"]), json!(["", "stop"])]);
}

#[test]
fn gemma_4_joins_pieces_by_its_merges_and_ends_at_a_tools_turn() {
    let tokens = [("▁a", 1), ("▁", 1), ("ab", 1), ("<0xF0>", 6), ("<0x80>", 6), ("<|tool_response>", 4), ("<0x9F>", 6)];
    let mut gguf = with_tokens(convert("gemma4", "gemma4"), &tokens, &["a b", "▁ a"]);
    gguf.settings
        .extend([("tokenizer.ggml.model", text("gemma4")), ("tokenizer.ggml.add_bos_token", Setting::Bool(false))]);
    let server = serve(gguf.write(|_| BF16));
    assert_eq!(cut(&server.client, "a a ab🀀"), "<eos>|a|▁a|▁|ab|<0xF0>|<0x9F>|<0x80>|<0x80>");
    assert_eq!([0, 5].map(|token| repeat(&server.client, token)), [json!([" a a", "length"]), json!(["", "stop"])]);
}

#[test]
fn phis_markers_swallow_the_space_after_them_and_harmony_goes_on_after_a_message() {
    let mut gguf = with_tokens(convert("phi4", "phi3"), &[("<|end|>", 3), ("<|endoftext|>", 3)], &[]);
    let server = serve(gguf.write(|_| BF16));
    assert_eq!(cut(&server.client, "<|end|>\n a<|endoftext|>\n"), "<|end|>|a|<|endoftext|>|Ċ");
    assert_eq!(repeat(&server.client, 0)[1], "stop");

    let mut gguf =
        with_tokens(convert("gpt-oss", "gpt-oss"), &[("<|end|>", 3), ("<|return|>", 3), ("<|call|>", 3)], &[]);
    let server = serve(gguf.write(|_| BF16));
    assert_eq!([0, 1, 2].map(|token| repeat(&server.client, token)[1].take()), ["length", "stop", "stop"]);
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
        ("llama.rope.scaling.type", text("novel"), "rope scaling `novel`"),
        ("llama.attention.clamp_kqv", Setting::F32(8.0), "has the setting llama.attention.clamp_kqv"),
        ("llama.attention.head_count_kv", Setting::Array(vec![Setting::I32(2), Setting::I32(1)]), "differs between"),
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
    alter(&path, |bytes| set_type(bytes, "token_embd.weight", 21));
    refuses(&path, "the tensor type IQ3_S is not supported");
    alter(&path, |bytes| bytes.truncate(1000));
    refuses(&path, "header is damaged, truncated");
    alter(&path, |bytes| *bytes = b"version https://git-lfs.github.com/spec/v1\n".into());
    refuses(&path, "Git LFS pointer");
    alter(&path, Vec::clear);
    refuses(&path, "not a GGUF file");
    gguf.settings.insert("general.alignment", Setting::U32(0));
    refuses(&gguf.write(|_| BF16), "general.alignment is 0");
    drop(gguf);
    refuses(&path, "no such file");
}
