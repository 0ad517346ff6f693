//! Conversations in the shapes that coding agents send. `tests/agents` runs the real ones.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, Server};

use crate::anthropic::accumulate;
use crate::checkpoints::Folder;
use crate::operator::{add_tenant, replace};
use crate::support::*;
use crate::tools::{GEMMA, HARMONY, MARKS, XML, with_template};

const EDITS: &str = "start: \"begin\" LF line~2 \"end\" LF\nline: \"+\" /[\"\\\\é]{3}/ LF -> line\n%import common.LF";

/// Like Qwen3.5's, its template takes a system message only at the start.
fn strict_server() -> Server {
    let folder = Folder::tiny_llama();
    let template = "{# <tool_call> #}{% for m in messages %}\
        {{ raise_exception('system must be first') if m.role == 'system' and not loop.first }}\
        {{ m.role }}:{{ m.content }}{{ tools | tojson if loop.first }}\
        {% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %};{% endfor %}assistant:";
    folder.write("chat_template.jinja", template);
    folder.edit("config.json", json!({"max_position_embeddings": 8192}));
    serve(&folder)
}

fn command_schema() -> Value {
    json!({"type": "object", "properties": {"command": {"enum": ["ls", "pwd"]}}, "required": ["command"]})
}

fn codex_tools() -> Value {
    let function = |name| json!({"type": "function", "name": name, "strict": false, "parameters": command_schema()});
    let custom = |name, syntax, definition| json!({"type": "custom", "name": name, "format": {"type": "grammar", "syntax": syntax, "definition": definition}});
    let members = [function("run"), custom("note", "regex", r"\d\t/")];
    json!([
        function("run"),
        custom("edit", "lark", EDITS),
        {"type": "namespace", "name": "helpers", "description": "For other agents.", "tools": members},
        {"type": "web_search", "external_web_access": false},
    ])
}

/// The response at the end of its stream, whose deltas must join to its last item.
#[track_caller]
fn streamed(client: &Client, body: &Value, meanwhile: impl FnOnce()) -> Value {
    let mut events = stream(client, body);
    let first = events.next().unwrap().unwrap();
    meanwhile();
    let events = [vec![first], drain(events)].concat();
    let mut events: Vec<Value> = events.iter().map(|event| serde_json::from_str(event).unwrap()).collect();
    assert!((0..).zip(&events).all(|(number, event)| event["sequence_number"] == number));
    let response = events.pop().unwrap()["response"].take();
    let call = &response["output"][0];
    let (subject, field) = match call["type"].as_str() {
        Some("custom_tool_call") => ("custom_tool_call_input", "input"),
        _ => ("function_call_arguments", "arguments"),
    };
    let of = |stage| events.iter().filter(move |event| event["type"] == format!("response.{subject}.{stage}"));
    assert_eq!(
        of("delta").map(|event| event["delta"].as_str().unwrap()).collect::<String>(),
        call[field],
        "{response}"
    );
    assert_eq!(of("done").next().unwrap()[field], call[field]);
    response
}

#[test]
fn claude_codes_prompt_is_a_cache_hit_from_turn_to_turn_and_only_for_its_tenant() {
    let server = strict_server();
    let [ours, other] = ["a", "b"].map(|name| add_tenant(&server, name, json!({})));
    let text = |text: &str| json!({"type": "text", "text": text});
    let mut messages = vec![json!({"role": "user", "content": [text(&"Some context. ".repeat(20)), text("List it.")]})];
    let mut earlier_tokens = 0;
    for turn in 0..3 {
        messages.push(json!({"role": "system", "content": format!("There are {} turns left.", 9 - turn)}));
        let body = json!({
            "system": [text(&format!("x-anthropic-billing-header: cc_version=2; cch={turn};")), text(&"Work well. ".repeat(20))],
            "messages": messages, "tools": [{"name": "Run", "input_schema": command_schema()}],
            "tool_choice": {"type": "tool", "name": "Run"}, "max_tokens": 32_000, "thinking": {"type": "adaptive"},
            "metadata": {"user_id": "someone"}, "output_config": {"effort": "high"}, "context_management": {"edits": []},
        });
        let send = |client: &Client| accumulate(drain(client.stream("/v1/messages?beta=true", &body).unwrap()));
        let reply = send(&ours);
        let [fresh, cached] =
            ["input_tokens", "cache_read_input_tokens"].map(|name| reply["usage"][name].as_u64().unwrap());
        assert!(reply["stop_reason"] == "tool_use" && cached * 10 >= earlier_tokens * 9, "{earlier_tokens}: {reply}");
        assert!(turn > 0 || send(&other)["usage"]["cache_read_input_tokens"] == 0);
        earlier_tokens = fresh + cached;
        let result = json!({"type": "tool_result", "tool_use_id": reply["content"][0]["id"], "content": "a file"});
        messages.extend([
            json!({"role": "assistant", "content": reply["content"]}),
            json!({"role": "user", "content": [result]}),
        ]);
    }
}

#[test]
fn tools_that_are_loaded_later_are_described_there_and_leave_the_earlier_prompt_alone() {
    let server = strict_server();
    let tool = |name| json!({"name": name, "description": "Long. ".repeat(50), "input_schema": command_schema()});
    let deferred = |name| with(&tool(name), json!({"defer_loading": true}));
    let (mut tools, mut messages) = (vec![tool("Search")], vec![json!({"role": "user", "content": "Find one."})]);
    let send = |tools: &[Value], messages: &[Value]| {
        let body = json!({"tools": tools, "messages": messages, "max_tokens": 1});
        let reply = server.client.post(MESSAGES, &body).unwrap();
        assert_eq!(reply.status, 200, "{}", reply.text);
        ["input_tokens", "cache_read_input_tokens"].map(|name| reply.json["usage"][name].as_u64().unwrap())
    };
    let mut earlier_tokens = send(&tools, &messages)[0];
    tools.extend([deferred("Found"), deferred("Added")]);
    messages.push(
        json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "Search", "input": {}}]}),
    );
    let found = json!({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Found"}]});
    let change = |kind, tool| json!({"role": "system", "content": [{"type": kind, "tool": tool}]});
    let reference = json!({"type": "tool_reference", "name": "Added"});
    for (message, is_described) in [
        (json!({"role": "user", "content": [found]}), true),
        (change("tool_addition", reference.clone()), true),
        (change("tool_removal", reference.clone()), false),
        (change("tool_addition", reference), false),
        (change("tool_addition", json!({"type": "tool_definition", "definition": tool("Inline")})), true),
    ] {
        messages.push(message);
        let [fresh, cached] = send(&tools, &messages);
        assert!(
            cached * 10 >= earlier_tokens * 9 && (fresh > 300) == is_described,
            "{earlier_tokens} {fresh} {cached}"
        );
        earlier_tokens = fresh + cached;
    }
    let forced = json!({"tools": tools, "messages": messages, "max_tokens": 300, "tool_choice": {"type": "tool", "name": "Inline"}});
    assert_eq!(server.client.post(MESSAGES, &forced).unwrap().json["content"][0]["name"], "Inline");
}

#[test]
fn codexs_calls_come_back_as_it_named_them_and_its_prompt_is_a_cache_hit_from_turn_to_turn() {
    let server = strict_server();
    let said =
        |role, text: &str| json!({"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]});
    let mut input =
        vec![said("developer", "You may read."), said("user", &"Context. ".repeat(30)), said("user", "Go.")];
    let mut earlier_tokens = 0;
    for (choice, kind) in [
        (json!({"type": "function", "name": "run", "namespace": "helpers"}), "function_call"),
        (json!({"type": "custom", "name": "edit"}), "custom_tool_call"),
        (json!({"type": "function", "name": "run"}), "function_call"),
    ] {
        // A forced call would change the tools that are shown, so each choice has two turns and a cache of its own.
        for turn in 0..2 {
            let body = json!({
                "instructions": "Work well. ".repeat(20), "input": input, "tools": codex_tools(), "tool_choice": choice,
                "store": false, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "a", "reasoning": {"summary": "auto"},
            });
            let response = streamed(&server.client, &body, || {
                if turn == 1 && kind == "custom_tool_call" {
                    replace(&server, Role::Gateway);
                }
            });
            let (call, usage) = (&response["output"][0], &response["usage"]);
            assert_eq!(
                [&call["type"], &call["name"], &call["namespace"]],
                [&json!(kind), &choice["name"], &choice["namespace"]]
            );
            let echoed: Vec<_> = response["tools"].as_array().unwrap().iter().map(|tool| &tool["type"]).collect();
            assert_eq!(echoed, ["function", "custom", "namespace"]);
            let cached = usage["input_tokens_details"]["cached_tokens"].as_u64().unwrap();
            assert!(turn == 0 || cached * 10 >= earlier_tokens * 9, "{earlier_tokens}: {usage}");
            earlier_tokens = usage["input_tokens"].as_u64().unwrap();
            let output = [json!({"type": "input_text", "text": "done"}), json!({"type": "input_image"})];
            let output = json!({"type": format!("{kind}_output"), "call_id": call["call_id"], "output": output});
            input.extend([
                call.clone(),
                output,
                json!({"type": "web_search_call"}),
                said("developer", "You may write."),
            ]);
        }
        input.truncate(3);
    }
}

#[test]
fn a_custom_tools_grammar_binds_its_input_in_every_notation() {
    for mark in [MARKS[0], XML, GEMMA, HARMONY] {
        let server = with_template(Folder::tiny_llama(), mark, "");
        let input = |choice| {
            let body = json!({"instructions": "a", "input": "b", "tools": codex_tools(), "tool_choice": choice, "seed": 1, "enable_thinking": false});
            streamed(&server.client, &body, || ())["output"][0]["input"].as_str().unwrap().to_owned()
        };
        let edits = input(json!({"type": "custom", "name": "edit"}));
        assert_eq!(edits.replace(['"', '\\', 'é'], "x"), "begin\n+xxx\n+xxx\nend\n", "{mark}");
        let note = input(json!({"type": "custom", "name": "note", "namespace": "helpers"}));
        assert_eq!(note.strip_prefix(|sign: char| sign.is_ascii_digit()), Some("\t/"), "{mark}");
    }
}

#[test]
fn a_model_chooses_among_namespaces_and_custom_tools_by_itself() {
    let script = [
        "<tool_call>",
        "\n{\"name\": \"helpers.run\", \"arguments\": {\"any\": 1}}\n</tool_call>",
        "\n<tool_call>\n{\"name\": \"free\", \"arguments\": {\"input\": \"a\\",
        "\"b\"}}\n</tool_call>",
    ];
    let server = with_template(Folder::reciting(&script), MARKS[0], "");
    let mut tools = codex_tools();
    tools[1] = json!({"type": "custom", "name": "free"});
    let body = json!({"instructions": "a", "input": "b", "tools": tools});
    let output = post(&server.client, &body)["output"].take();
    assert_eq!(
        [&output[0]["namespace"], &output[0]["name"], &output[0]["arguments"]],
        ["helpers", "run", r#"{"any": 1}"#]
    );
    assert_eq!([&output[1]["type"], &output[1]["name"], &output[1]["input"]], ["custom_tool_call", "free", "a\"b"]);

    for (tool, param) in [
        (json!({"type": "function", "name": "helpers.run"}), "tools[2].tools[0].name"),
        (
            json!({"type": "custom", "name": "a", "format": {"type": "grammar", "syntax": "lark", "definition": "a"}}),
            "tools[1].format.definition",
        ),
        (
            json!({"type": "custom", "name": "a", "format": {"type": "grammar", "syntax": "regex", "definition": "("}}),
            "tools",
        ),
    ] {
        tools[1] = tool;
        assert_refused(&server.client, &with(&body, json!({"tools": tools})), param);
    }
}
