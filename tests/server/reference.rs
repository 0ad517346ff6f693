//! Answers against those of Hugging Face transformers in float32.

use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};
use standfast_control::Role;
use standfast_device::cpu::Kernels;
use standfast_loadtest::Client;

use crate::checkpoints::Folder;
use crate::operator::replace;
use crate::support::*;

/// With a smaller lead over the runner-up, rounding may rightly choose the other token.
const SAFE_LEAD: f64 = 0.15;

fn steps(case: &Value) -> &[Value] {
    case["steps"].as_array().unwrap()
}

#[test]
fn smollm2_has_the_references_prompt_ids_and_greedy_tokens() {
    let server = serve(SMOLLM);
    for case in read_json(fixture("smollm2-135m-instruct.json"))["cases"].as_array().unwrap() {
        let safe = steps(case).iter().take_while(|step| step["lead"].as_f64().unwrap() >= SAFE_LEAD).count();
        let body = json!({"messages": case["messages"], "temperature": 0, "max_tokens": safe.max(1), "return_token_ids": true});
        let reply = post(&server.client, &body);
        assert_eq!(reply["prompt_token_ids"], case["prompt_ids"]);
        let Some(last) = steps(case)[..safe].last() else { continue };
        let choice = &reply["choices"][0];
        assert_eq!(choice["token_ids"], steps(case)[..safe].iter().map(|step| step["id"].clone()).collect::<Value>());
        let text: String =
            case["text"].as_str().unwrap().chars().take(last["text_end"].as_u64().unwrap() as usize).collect();
        assert_eq!(choice["message"]["content"].as_str().unwrap().trim_end_matches('\u{FFFD}'), text);
    }
}

/// Makes the model take the reference's token at every step, so that a close call ends no comparison.
#[track_caller]
pub fn check_tiny(client: &Client, folder: &Path) {
    let case = read_json(folder.join("expected.json"));
    let mut prompt = case["prompt_ids"].as_array().unwrap().clone();
    for step in steps(&case) {
        let body =
            json!({"prompt": prompt, "max_tokens": 1, "logprobs": 1, "logit_bias": {step["id"].to_string(): 100}});
        let logprobs = &post(client, &body)["choices"][0]["logprobs"];
        let logprob = logprobs["token_logprobs"][0].as_f64().unwrap();
        assert!((logprob - step["logprob"].as_f64().unwrap()).abs() < 0.05, "{logprob} for {step}");
        let is_likeliest = logprobs["top_logprobs"][0].as_object().unwrap().len() == 1;
        assert!(is_likeliest || step["lead"].as_f64().unwrap() < SAFE_LEAD, "{logprobs} for {step}");
        prompt.push(step["id"].clone());
    }
}

#[test]
fn every_family_matches_on_every_instruction_path() {
    for folder in ["tiny-llama", "tiny-llama-odd", "tiny-mistral", "tiny-qwen2", "tiny-qwen3"].map(fixture) {
        for kernels in Kernels::available().iter().map(Kernels::to_string) {
            let server = model(&folder).args(["--cpu-kernels", &kernels]).start().unwrap();
            assert_eq!(server.status().unwrap().models[0].kernels, kernels);
            check_tiny(&server.client, &folder);
        }
    }
}

#[test]
fn qwen_slides_only_in_the_layers_that_its_config_names() {
    let logprobs = |changes: Value| {
        let (folder, body) = (
            Folder::copy_of("tiny-qwen2"),
            json!({"prompt": "abcdefgh", "echo": true, "max_tokens": 0, "logprobs": 0}),
        );
        folder.edit(
            "config.json",
            with(&json!({"sliding_window": 3, "use_sliding_window": true, "layer_types": null}), changes),
        );
        post(&serve(&folder).client, &body)["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().clone()
    };
    let (full, sliding) = (
        logprobs(json!({"use_sliding_window": false, "max_window_layers": 0})),
        logprobs(json!({"max_window_layers": 1})),
    );
    assert!(full[..4] == sliding[..4] && full[4] != sliding[4]);
    assert_eq!(logprobs(json!({"max_window_layers": 2})), full);
    assert_eq!(logprobs(json!({"layer_types": ["full_attention", "sliding_attention"]})), sliding);
}

#[test]
fn mistral_slides_only_in_the_layers_that_its_config_names() {
    let edited = |changes: Value| {
        let folder = Folder::copy_of("tiny-mistral");
        folder.edit("config.json", with(&json!({"sliding_window": 3}), changes));
        folder
    };
    let logprobs = |changes: Value| {
        let body = json!({"prompt": "abcdefgh", "echo": true, "max_tokens": 0, "logprobs": 0});
        post(&serve(edited(changes)).client, &body)["choices"][0]["logprobs"]["token_logprobs"].take()
    };
    let (full, sliding) = (logprobs(json!({"sliding_window": null})), logprobs(json!({})));
    assert_eq!(logprobs(json!({"layer_types": ["full_attention", "full_attention"]})), full);
    let ministral = json!({"model_type": "ministral", "architectures": ["MinistralForCausalLM"]});
    assert_eq!(logprobs(with(&ministral, json!({"layer_types": ["sliding_attention", "sliding_attention"]}))), sliding);
    let mixed = logprobs(json!({"layer_types": ["full_attention", "sliding_attention"]}));
    assert!(mixed[3] == full[3] && mixed[4] != full[4] && mixed[4] != sliding[4]);
    refuses_to_start(model(&edited(json!({"layer_types": ["full_attention"]}))), &["layer_types has 1"]);
}

#[test]
fn embeddings_are_tied_only_to_a_head_that_is_absent_or_the_same() {
    let differing = Folder::tiny_llama();
    differing.edit("config.json", json!({"tie_word_embeddings": true}));
    check_tiny(&serve(&differing).client, differing.as_ref());

    let [embeddings, head] = ["model.embed_tokens.weight", "lm_head.weight"];
    let tied = |kept: &[&str]| {
        let folder = Folder::reciting_with(&["a", "b"], |tensors| {
            let (table, _) = (tensors.remove(embeddings).unwrap(), tensors.remove(head));
            tensors.extend(kept.iter().map(|&name| (name.into(), table.clone())));
        });
        folder.edit("config.json", json!({"tie_word_embeddings": true}));
        let server = serve(&folder);
        let reply = post(&server.client, &json!({"prompt": [2], "max_tokens": 3, "temperature": 0, "logprobs": 0}));
        (reply["choices"].clone(), server.status().unwrap().models[0].weight_bytes)
    };
    let expected = tied(&[embeddings]);
    assert_eq!(expected.0[0]["text"], "aaa");
    assert_eq!([tied(&[embeddings, head]), tied(&[head])], [expected.clone(), expected]);
}

#[test]
fn one_file_in_any_float_format_matches() {
    for dtype in [Dtype::BF16, Dtype::F16, Dtype::F32] {
        let folder = Folder::tiny_llama();
        folder.merge_shards(dtype);
        check_tiny(&serve(&folder).client, folder.as_ref());
    }
}

#[test]
fn files_of_transformers_4_and_files_from_windows_read_the_same() {
    let body = with(&chat("Hello"), json!({"temperature": 0, "max_tokens": 8, "logprobs": true}));
    let answer = |folder: &Folder| {
        let reply = post(&serve(folder).client, &body);
        (reply["choices"].clone(), reply["usage"].clone())
    };
    let expected = answer(&Folder::tiny_llama());

    let old = Folder::tiny_llama();
    let mut scaling = read_json(old.path("config.json"))["rope_parameters"].take();
    let theta = scaling.as_object_mut().unwrap().remove("rope_theta");
    old.edit(
        "config.json",
        json!({"rope_parameters": null, "rope_scaling": scaling, "rope_theta": theta, "head_dim": null}),
    );
    let template = String::from_utf8(old.take("chat_template.jinja")).unwrap();
    for setting in
        [json!(template), json!([{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}])]
    {
        old.edit("tokenizer_config.json", json!({"chat_template": setting, "eos_token": {"content": "<eos>"}}));
        assert_eq!(answer(&old), expected);
    }

    let windows = Folder::tiny_llama();
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "model.safetensors.index.json",
    ] {
        let text = String::from_utf8(windows.take(name)).unwrap();
        windows.write(name, format!("\u{FEFF}{}", text.replace('\n', "\r\n")));
    }
    assert_eq!(answer(&windows), expected);
}

#[test]
fn any_of_several_end_tokens_ends_a_reply() {
    let folder = Folder::tiny_llama();
    folder.edit("config.json", json!({"eos_token_id": [10, 11]}));
    folder.edit("generation_config.json", json!({"eos_token_id": 12}));
    let server = serve(&folder);
    for (token, finish, tokens) in
        [("10", "stop", 1), ("11", "stop", 1), ("12", "stop", 1), ("256", "stop", 1), ("13", "length", 3)]
    {
        let answer = ask(&server.client, &json!({"prompt": "a", "max_tokens": 3, "logit_bias": {token: 100}}));
        assert_eq!((answer.finish.as_str(), answer.completion_tokens), (finish, tokens));
    }
}

/// The mean error of the log-probabilities of the reference's first tokens, which the model is made to take.
fn mean_error(client: &Client) -> f64 {
    let mut errors = Vec::new();
    for case in read_json(fixture("smollm2-135m-instruct.json"))["cases"].as_array().unwrap().iter().take(5) {
        let mut prompt = case["prompt_ids"].as_array().unwrap().clone();
        for step in steps(case).iter().take(6) {
            let body =
                json!({"prompt": prompt, "max_tokens": 1, "logprobs": 0, "logit_bias": {step["id"].to_string(): 100}});
            let logprob = post(client, &body)["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
            errors.push((logprob - step["logprob"].as_f64().unwrap()).abs());
            prompt.push(step["id"].clone());
        }
    }
    errors.iter().sum::<f64>() / errors.len() as f64
}

#[test]
fn quantized_weights_are_smaller_stay_near_the_reference_and_give_the_same_bytes_after_a_kill() {
    for (format, megabytes, tolerance) in [("q8_0", 140..150, 0.06), ("q4_0", 85..95, 0.5)] {
        let server = model(SMOLLM).args(["--quantize", format]).start().unwrap();
        assert!(megabytes.contains(&(server.status().unwrap().models[0].weight_bytes / 1_000_000)));
        let error = mean_error(&server.client);
        println!("{format} is off by {error}");
        assert!(error < tolerance);

        let story =
            with(&chat("Tell a story."), json!({"max_tokens": 100, "ignore_eos": true, "seed": 1, "logprobs": true}));
        let expected = anonymous(drain(stream(&server.client, &story)));
        let streams = [0, 1, 2, 3, 4].map(|_| stream(&server.client, &story));
        replace(&server, Role::Executor);
        assert!(streams.into_iter().all(|events| anonymous(drain(events)) == expected));
    }
}
