//! Anthropic's `/v1/messages`.

use std::io::{BufRead, BufReader, Read};

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Reply};

use crate::checkpoints::Folder;
use crate::operator::{add_tenant, operator, replace};
use crate::routes::rendered;
use crate::support::*;
use crate::tools::{MARKS, with_template};

fn asking(changes: Value) -> Value {
    with(&with(&chat("a"), json!({"max_tokens": 100, "temperature": 0})), changes)
}

fn weather_tool() -> Value {
    let schema = json!({"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]});
    json!({"name": "get", "description": "Looks up.", "input_schema": schema})
}

/// The events but for pings, which depend on the time.
fn without_pings(events: Vec<String>) -> Vec<Value> {
    events
        .iter()
        .map(|event| serde_json::from_str::<Value>(event).unwrap())
        .filter(|event| event["type"] != "ping")
        .collect()
}

/// Builds the message from its events, as a client does.
pub fn accumulate(events: Vec<String>) -> Value {
    let events = without_pings(events);
    let [start, blocks @ .., delta, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&start["type"], &delta["type"], &stop["type"]], ["message_start", "message_delta", "message_stop"]);
    let (mut content, mut open, mut arguments) = (Vec::new(), None::<Value>, String::new());
    for event in blocks {
        assert_eq!(event["index"], content.len());
        match event["type"].as_str().unwrap() {
            "content_block_start" => assert!(open.replace(event["content_block"].clone()).is_none()),
            "content_block_stop" => {
                let input =
                    serde_json::from_str::<Value>(&std::mem::take(&mut arguments)).map(|input| json!({"input": input}));
                content.push(with(&open.take().unwrap(), input.unwrap_or(json!({}))));
            }
            _ => match event["delta"]["type"].as_str().unwrap().strip_suffix("_delta").unwrap() {
                "input_json" => arguments += event["delta"]["partial_json"].as_str().unwrap(),
                field => {
                    let text = &mut open.as_mut().unwrap()[field];
                    *text = [text.as_str().unwrap(), event["delta"][field].as_str().unwrap()].concat().into();
                }
            },
        }
    }
    assert!(open.is_none());
    with(&with(&start["message"], delta["delta"].clone()), json!({"content": content, "usage": delta["usage"]}))
}

/// The content without its ids, and why it stopped. The stream must join to the same.
#[track_caller]
fn message(client: &Client, body: &Value) -> Value {
    let whole = client.post(MESSAGES, body).unwrap();
    assert_eq!(whole.status, 200, "{}", whole.text);
    let [whole, streamed] =
        [whole.json, accumulate(drain(client.stream(MESSAGES, body).unwrap()))].map(|mut message| {
            for block in message["content"].as_array_mut().unwrap() {
                let block = block.as_object_mut().unwrap();
                assert!(["id", "signature"].into_iter().filter_map(|name| block.shift_remove(name)).all(|id| id != ""));
            }
            json!([message["content"], message["stop_reason"], message["stop_sequence"]])
        });
    assert_eq!(whole, streamed);
    whole
}

#[track_caller]
fn assert_anthropic_error(reply: &Reply, status: u16, kind: &str, words: &str) {
    let (error, shape) = (&reply.json["error"], reply.json["type"].as_str());
    assert_eq!((reply.status, shape, error["type"].as_str()), (status, Some("error"), Some(kind)), "{}", reply.text);
    assert!(error["message"].as_str().unwrap().contains(words), "{}", reply.text);
}

#[test]
fn thinking_text_and_calls_are_blocks_and_each_ending_has_its_reason() {
    let call = r#"<tool_call>{"name": "get", "arguments": {"days":"#;
    let script = ["<think>", "Hm.", "</think>", "Let", "▁me", "▁see.", call, "▁2}}"];
    let server = with_template(Folder::reciting(&script), MARKS[0], "{# <think> #}");
    let body = asking(json!({"tools": [weather_tool()], "thinking": {"type": "enabled", "budget_tokens": 1024}}));
    let (thinking, text) =
        (json!({"type": "thinking", "thinking": "Hm."}), |text| json!({"type": "text", "text": text}));
    let call = json!({"type": "tool_use", "name": "get", "input": {"days": 2}});
    for (changes, expected) in [
        (json!({}), json!([[thinking, text("Let me see."), call], "tool_use", null])),
        (json!({"stop_sequences": ["x", "e se"]}), json!([[thinking, text("Let m")], "stop_sequence", "e se"])),
        (json!({"max_tokens": 4}), json!([[thinking, text("Let")], "max_tokens", null])),
        (json!({"stop_token_ids": [6]}), json!([[thinking, text("Let")], "end_turn", null])),
    ] {
        assert_eq!(message(&server.client, &with(&body, changes)), expected);
    }
}

#[test]
fn the_model_is_shown_what_the_same_chat_would_show_it() {
    let server = with_template(Folder::tiny_llama(), MARKS[0], "{{ '<think></think>' if not enable_thinking }}");
    let text = |text| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let (call, image) =
        (json!({"type": "tool_use", "id": "t1", "name": "get", "input": {"days": 1}}), json!({"type": "image"}));
    let result = json!({"type": "tool_result", "tool_use_id": "t1", "content": [text("sun"), image], "is_error": true});
    let mut turns = vec![
        json!({"role": "user", "content": [text("a"), {"type": "document", "source": {"type": "text", "data": "b"}}]}),
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "redacted_thinking"}, text("So.")]}),
        json!({"role": "assistant", "content": [call]}),
        json!({"role": "user", "content": [result, text("And?")]}),
    ];
    let tools = json!([weather_tool(), {"type": "web_search_20250305", "name": "web_search"}]);
    let function = json!({"name": "get", "description": "Looks up.", "parameters": weather_tool()["input_schema"]});
    let mut chat = vec![
        json!({"role": "system", "content": "Be brief."}),
        json!({"role": "user", "content": "a\nb"}),
        json!({"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [{"id": "t1", "function": {"name": "get", "arguments": r#"{"days":1}"#}}]}),
        json!({"role": "tool", "tool_call_id": "t1", "content": "Error: sun\n[This part of the result is not text, and cannot be shown.]"}),
        json!({"role": "user", "content": "And?"}),
    ];
    for (thinks, is_prefilled) in [(false, false), (true, false), (false, true)] {
        let prefill = is_prefilled.then(|| json!({"role": "assistant", "content": "It is"}));
        [&mut turns, &mut chat].into_iter().for_each(|messages| messages.extend(prefill.clone()));
        let system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")];
        let thinking = thinks.then(|| json!({"type": "adaptive"}));
        let body =
            asking(json!({"system": system, "messages": turns, "tools": tools, "thinking": thinking, "max_tokens": 1}));
        let same = json!({"messages": chat, "tools": [{"function": function}], "enable_thinking": thinks, "continue_final_message": is_prefilled});
        let count =
            server.client.post("/v1/messages/count_tokens?beta=true", &body).unwrap().json["input_tokens"].take();
        let usage = server.client.post(MESSAGES, &body).unwrap().json["usage"].take();
        assert_eq!(count, usage["input_tokens"].as_u64().unwrap() + usage["cache_read_input_tokens"].as_u64().unwrap());
        assert_eq!(rendered(&server.client, &same).ends_with("It is"), is_prefilled);
        // A hit on every whole page shows that the tokens are the same.
        let usage = post(&server.client, &with(&same, json!({"max_tokens": 1})))["usage"].take();
        assert_eq!(usage["prompt_tokens"], count);
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], (count.as_u64().unwrap() - 1) / 32 * 32);
    }
}

#[test]
fn a_tool_or_a_schema_can_be_forced() {
    let server = serve(TINY);
    let tools = json!([weather_tool(), {"name": "now", "input_schema": {"type": "object", "properties": {}}}]);
    let choosing =
        |choice| message(&server.client, &asking(json!({"tools": tools, "tool_choice": choice, "max_tokens": 300})));
    assert_eq!(
        choosing(json!({"type": "tool", "name": "now"})),
        json!([[{"type": "tool_use", "name": "now", "input": {}}], "tool_use", null])
    );
    let any = choosing(json!({"type": "any", "disable_parallel_tool_use": true}));
    assert!(any[0].as_array().unwrap().len() == 1 && any[1] == "tool_use", "{any}");
    assert_eq!(choosing(json!({"type": "none"})), message(&server.client, &asking(json!({"max_tokens": 300}))));
    let format = json!({"type": "json_schema", "schema": {"const": 7}});
    for changes in [json!({"output_config": {"format": format}}), json!({"output_format": format})] {
        assert_eq!(message(&server.client, &asking(changes))[0][0]["text"].as_str().unwrap().trim(), "7");
    }
}

#[test]
fn max_tokens_is_a_cap_and_keys_and_errors_have_anthropics_form() {
    let server = model(TINY).args(["--max-model-len", "64"]).start().unwrap();
    let client = add_tenant(&server, "a", json!({"tokens_per_minute": 10_000}));
    let body = asking(json!({"max_tokens": 32_000, "ignore_eos": true}));
    assert_eq!(message(&client, &body)[1], "model_context_window_exceeded");

    let text = body.to_string();
    let head = format!("POST {MESSAGES}?beta=true HTTP/1.1\r\nHost: test\r\nContent-Length: {}", text.len());
    for (key, status) in [(&*client.key, "HTTP/1.1 200"), ("wrong", "HTTP/1.1 401")] {
        assert_eq!(status_line(&mut connect(&client, &format!("{head}\r\nx-api-key: {key}\r\n\r\n{text}"))), status);
    }
    assert_anthropic_error(&server.client.post(MESSAGES, &body).unwrap(), 401, "authentication_error", "x-api-key");
    let send = |changes| client.post(MESSAGES, &with(&body, changes)).unwrap();
    assert_anthropic_error(&send(json!({"model": "other"})), 404, "not_found_error", "other");
    let said = |role, content| json!({"messages": [{"role": role, "content": content}]});
    let hosted = json!([{"type": "web_search_20250305", "name": "web_search"}]);
    for (changes, words) in [
        (chat(&"a".repeat(64)), "prompt is too long"),
        (json!({"max_tokens": null}), "`max_tokens`: is required"),
        (json!({"messages": [], "system": "a"}), "at least one message"),
        (said("tool", json!("a")), "`messages[0].role`"),
        (said("user", json!([{"type": "image"}])), "`messages[0].content[0].type`"),
        (said("assistant", json!([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])), "needs its result"),
        (json!({"tools": hosted, "tool_choice": {"type": "tool", "name": "web_search"}}), "`tool_choice.name`"),
        (json!({"stop_sequences": 5}), "`stop_sequences`"),
    ] {
        assert_anthropic_error(&send(changes), 400, "invalid_request_error", words);
    }
}

#[test]
fn a_stream_has_the_same_events_through_kills_and_is_billed_once() {
    let server = serve_slowly("");
    let schema =
        json!({"properties": {"a": {"type": "string", "minLength": 900, "maxLength": 900}}, "required": ["a"]});
    let body = asking(
        json!({"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}, "max_tokens": 9000}),
    );
    let converse = |salt: &str, kills: &[Role]| {
        let mut events = server.client.stream(MESSAGES, &with(&body, json!({"cache_salt": salt}))).unwrap();
        let first: Vec<_> = events.by_ref().take(10).map(Result::unwrap).collect();
        kills.iter().for_each(|&role| replace(&server, role));
        let mut events = without_pings([first, drain(events)].concat());
        assert!(events[0]["message"]["id"].take().is_string() && events[1]["content_block"]["id"].take().is_string());
        events
    };
    let expected = converse("a", &[]);
    assert_eq!(converse("b", &[Role::Gateway, Role::Executor, Role::Gateway]), expected);
    let told = expected[expected.len() - 2]["usage"]["output_tokens"].as_u64().unwrap();
    let billed = operator(&server).get("/admin/usage").unwrap().json["tenants"]["default"].take();
    assert_eq!([&billed["requests"], &billed["completion_tokens"]], [2, 2 * told]);
}

#[test]
fn a_silent_stream_gets_pings_and_goes_on_after_one_at_the_next_gateway() {
    let server = serve_slowly(PATIENT);
    let body = asking(json!({"stream": true, "max_tokens": 32_000, "ignore_eos": true})).to_string();
    let head = format!("POST {MESSAGES} HTTP/1.1\r\nHost: test\r\nContent-Length: {}", body.len());
    let mut socket = connect(&server.client, &format!("{head}\r\n\r\n{body}"));
    assert_eq!(status_line(&mut socket), "HTTP/1.1 200");
    let executor = server.pid(Role::Executor).unwrap();
    process::signal(executor, Signal::STOP).unwrap();
    let mut names = BufReader::new(socket.by_ref())
        .lines()
        .filter_map(|line| line.unwrap().strip_prefix("event: ").map(String::from));
    assert!(names.any(|name| name == "ping"));
    replace(&server, Role::Gateway);
    process::signal(executor, Signal::CONT).unwrap();
    let after: Vec<_> = names.filter(|name| name != "ping").take(20).collect();
    assert!(after.len() == 20 && after.iter().all(|name| name.starts_with("content_block")), "{after:?}");
}

#[test]
fn a_message_that_cannot_be_finished_ends_in_an_error_event() {
    let server = serve(Folder::failing_after_green());
    let events = without_pings(drain(server.client.stream(MESSAGES, &asking(json!({}))).unwrap()));
    let [.., text, error] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&text["delta"]["text"], &error["type"], &error["error"]["type"]], [" green", "error", "api_error"]);
    assert_anthropic_error(&server.client.post(MESSAGES, &asking(json!({}))).unwrap(), 500, "api_error", "finish");
}
