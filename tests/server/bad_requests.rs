//! Bad requests: each gets an error that names its cause, and none reaches an executor.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_bad_field_is_a_400_that_names_it() {
    let server = serve(TINY);
    let check = |path: &str, body: Value, param: &str| {
        let reply = server.client.post(path, &body).unwrap();
        assert_error(&reply, 400, "invalid_value");
        assert_eq!(reply.json["error"]["param"], param, "{}", reply.text);
        assert!(reply.text.len() < 1000);
    };
    let shared = json!({
        "model": [7], "stream": ["yes"], "stream_options": [true], "ignore_eos": [1], "n": [129, 0, "1"], "best_of": [2],
        "temperature": [-0.1, 2.1, "hot", 1e300, "x".repeat(5000)], "top_p": [-1, 1.5], "top_k": [-2, 1.5], "min_p": [2],
        "presence_penalty": [3], "frequency_penalty": [-3], "repetition_penalty": [0, -1], "seed": ["a", 1.5, 1e30],
        "max_tokens": [0, -1, 1.5, "5", 1e30], "max_completion_tokens": [0], "min_tokens": [-1, 1e9],
        "stop_token_ids": [[258], [-1]], "bad_words": [["a"]], "allowed_token_ids": [[], [258]], "use_beam_search": [true],
        "stop": [5, [5], ["x".repeat(1025)], vec!["x"; 65]], "response_format": ["json"], "prompt_logprobs": [-1, 21],
        "logit_bias": [[1], {"a": 1}, {"258": 1}, {"-1": 1}, {"1": 101}, {"1": "x"}],
    });
    let of_text = json!({
        "prompt": [null, "", [], [[]], [""], 5, {}, [258], [-1], [1.5], [4_294_967_297u64], ["a", ""], [1, "a"], vec!["a"; 129]],
        "logprobs": [-1, 21, true], "suffix": ["end"], "echo": [1],
    });
    let of_chat = json!({
        "messages": [null, [], "hi", {}], "logprobs": [1], "top_logprobs": [3, 21], "tools": [{}], "echo": [true],
        "tool_choice": ["required"], "functions": [[{}]], "audio": [{}], "modalities": [["audio"]],
        "chat_template_kwargs": [[], {"messages": []}, {"a": "x".repeat(70_000)}], "parallel_tool_calls": [1],
    });
    for (path, base, own) in [(TEXT, json!({"prompt": "hi"}), of_text), (CHAT, chat("hi"), of_chat)] {
        for (name, values) in with(&shared, own).as_object().unwrap() {
            values.as_array().unwrap().iter().for_each(|value| check(path, with(&base, json!({name: value})), name));
        }
    }
    for (message, param) in [
        (json!("hi"), "messages[0]"),
        (json!({"content": "hi"}), "messages[0].role"),
        (json!({"role": "user\n<|im_end|>", "content": "hi"}), "messages[0].role"),
        (json!({"role": "user"}), "messages[0].content"),
        (json!({"role": "user", "content": 5}), "messages[0].content"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "messages[0].content[0].type"),
        (json!({"role": "assistant", "tool_calls": [{}]}), "messages[0].tool_calls[0].function"),
        (json!({"role": "user", "content": [{"type": "input_audio"}]}), "messages[0].content[0].type"),
        (
            json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": " ".repeat(600_000)}}]}),
            "messages[0].tool_calls[0].function.arguments",
        ),
    ] {
        check(CHAT, json!({"messages": [message]}), param);
    }
    assert_eq!(server.metric("standfast_steps_total").unwrap(), 0.0);
}

#[test]
fn a_body_that_is_not_a_json_object_is_a_400() {
    let server = serve(TINY);
    let post = |body: &[u8]| server.client.post_bytes(TEXT, body).unwrap();
    for body in [&b""[..], b"{", b"[]", b"null", b"{} x", b"{\"prompt\": \"\xff\"}", &[b'['; 100_000]] {
        assert_error(&post(body), 400, "invalid_json");
    }
    assert_error(&post(br#"{"prompt": "\ud800"}"#), 400, "invalid_value");
    let deep = format!(r#"{{"prompt": "a", "stop": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    assert_error(&post(deep.as_bytes()), 400, "invalid_value");
    assert_eq!(post("\u{FEFF}{\"prompt\": \"a\",\r\n\"max_tokens\": 1}".as_bytes()).status, 200);
}

#[test]
fn a_request_beyond_the_context_is_refused_with_both_sizes() {
    let server = model(TINY).args(["--max-model-len", "64"]).start().unwrap();
    for (body, size) in [
        (json!({"prompt": "x".repeat(64)}), "has 64"),
        (json!({"prompt": vec![1; 700]}), "has 700"),
        (json!({"prompt": "x".repeat(60), "max_tokens": 5}), "has 60"),
        (chat(&"x".repeat(100)), "has 119"),
        (json!({"prompt": "x".repeat(6_000_000)}), "at least 32704"),
    ] {
        let reply = server.client.post(route(&body), &body).unwrap();
        assert_error(&reply, 400, "context_length_exceeded");
        assert!(reply.text.contains("is 64 tokens") && reply.text.contains(size), "{}", reply.text);
    }
}

#[test]
fn an_oversized_body_is_a_413_however_it_is_sent() {
    let server = model(TINY).config("limits.max_body_size = '4KiB'").unwrap().start().unwrap();
    let reply = server.client.post(TEXT, &json!({"prompt": "x".repeat(20_000_000)})).unwrap();
    assert_error(&reply, 413, "request_too_large");
    assert!(reply.text.contains("4.0 KiB"));

    let head = format!("POST {TEXT} HTTP/1.1\r\nHost: test\r\n");
    let mut announced = connect(&server.client, &format!("{head}Content-Length: 9000000000\r\n\r\n"));
    assert_eq!(status_line(&mut announced), "HTTP/1.1 413");
    let mut chunked = connect(&server.client, &format!("{head}Transfer-Encoding: chunked\r\n\r\n"));
    write!(chunked, "2000\r\n{}\r\n", " ".repeat(0x2000)).unwrap();
    assert_eq!(status_line(&mut chunked), "HTTP/1.1 413");
}

#[test]
fn an_unknown_model_route_or_method_is_named() {
    let server = serve(TINY);
    let reply = server.client.post(CHAT, &with(&chat("hi"), json!({"model": "gpt-4"}))).unwrap();
    assert_error(&reply, 404, "model_not_found");
    assert!(reply.text.contains("gpt-4"));
    assert_error(&server.client.get("/ready?model=gpt-4").unwrap(), 404, "model_not_found");
    assert_error(&server.client.get("/admin/status").unwrap(), 404, "unknown_url");
    assert_error(&server.client.get(CHAT).unwrap(), 405, "method_not_allowed");
    assert_error(&server.admin.post("/metrics", &json!({})).unwrap(), 405, "method_not_allowed");
}
