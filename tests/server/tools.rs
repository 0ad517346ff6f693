//! Tool calls and thoughts in each format, through the chat and the responses API.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, Server};

use crate::checkpoints::Folder;
use crate::operator::replace;
use crate::routes::rendered;
use crate::support::*;

/// For each format, what its templates write around a call. The last one knows no tools.
pub const MARKS: [&str; 5] = ["<tool_call>", "<|start_header_id|>parameters", "[TOOL_CALLS]", "[TOOL_CALLS][ARGS]", ""];
pub const XML: &str = "<tool_call><function=";
pub const GEMMA: &str = "<|tool_call>";
pub const HARMONY: &str = "<|start|><|channel|>";
const GRANITE: &str = "<|start_of_role|><|tool_call|>";
const PHI: &str = "<|tool|><|/tool|>";

pub fn with_template(folder: Folder, mark: &str, ending: &str) -> Server {
    let calls =
        format!("{{% for c in m.tool_calls %}}{mark}({{{{ c.id }}}} {{{{ c.function | tojson }}}}){{% endfor %}}");
    let (tools, calls) = if mark.is_empty() { ("", "") } else { ("{{ tools | tojson if tools }}", &*calls) };
    let message = "{{ m.role }} {{ m.tool_call_id }}:{{ m.reasoning_content }}{{ m.content }}";
    folder.write(
        "chat_template.jinja",
        format!("{tools}{{% for m in messages %}}{message}{calls};{{% endfor %}}{ending}"),
    );
    folder.edit("config.json", json!({"max_position_embeddings": 8192}));
    model(&folder).args(["--cpu-kernels", "portable"]).start().unwrap()
}

fn functions() -> [Value; 2] {
    let parameters = json!({"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"]});
    [json!({"name": "get", "parameters": parameters}), json!({"name": "get_time"})]
}

fn asking(changes: Value) -> Value {
    let tools = functions().map(|function| json!({"type": "function", "function": function}));
    with(&with(&chat("a"), json!({"tools": tools, "seed": 1})), changes)
}

/// The content, each call's name and arguments, and the finish. The stream must join to the same.
#[track_caller]
fn calls(client: &Client, body: &Value) -> (Value, Vec<(String, Value)>, String) {
    let choice = post(client, body)["choices"][0].take();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let whole = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let whole: Vec<_> =
        whole.map(|call| [text(&call["function"]["name"]), text(&call["function"]["arguments"])]).collect();
    let (events, mut streamed, mut thoughts) = (drain(stream(client, body)), Vec::new(), String::new());
    for delta in events
        .iter()
        .filter_map(|event| Some(serde_json::from_str::<Value>(event).ok()?["choices"][0]["delta"].clone()))
    {
        thoughts += &text(&delta["reasoning_content"]);
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            streamed.extend(call["id"].is_string().then(|| [text(&call["function"]["name"]), String::new()]));
            streamed[call["index"].as_u64().unwrap() as usize][1] += &text(&call["function"]["arguments"]);
        }
    }
    let Answer { text: content, finish, .. } = Answer::of(&events);
    assert_eq!([&content, &thoughts], [&text(&choice["message"]["content"]), &text(&choice["message"]["reasoning"])]);
    // A stream has already sent the start of a call that is then cut short.
    streamed.pop_if(|[_, arguments]| finish == "length" && serde_json::from_str::<Value>(arguments).is_err());
    assert!(streamed == whole && choice["finish_reason"] == finish);
    let parsed = whole.into_iter().map(|[name, arguments]| (name, serde_json::from_str(&arguments).unwrap()));
    (choice["message"]["content"].clone(), parsed.collect(), finish)
}

#[test]
fn random_weights_make_valid_calls_in_every_format_when_they_must() {
    let named = |name| json!({"type": "function", "function": {"name": name}});
    let valid =
        [("get".into(), json!({"days": 1})), ("get".into(), json!({"days": 2})), ("get_time".into(), json!({}))];
    for mark in MARKS {
        let server = with_template(Folder::tiny_llama(), mark, "");
        for seed in 0..8 {
            let (content, made, finish) =
                calls(&server.client, &asking(json!({"tool_choice": "required", "seed": seed})));
            assert!(
                content.is_null() && finish == "tool_calls" && made.iter().all(|call| valid.contains(call)),
                "{mark}: {content} {made:?}"
            );
            let single = asking(json!({"tool_choice": "required", "seed": seed, "parallel_tool_calls": false}));
            assert_eq!(calls(&server.client, &single).1.len(), 1);
        }
        // Against the end token, and the end of a list.
        let endless = json!({"tool_choice": "required", "logit_bias": {"256": -100, "60": -100}, "max_tokens": 400});
        let (_, made, finish) = calls(&server.client, &asking(endless));
        assert!(finish == "length" && made[..2].iter().all(|call| valid.contains(call)), "{mark}: {made:?}");
        assert_eq!(calls(&server.client, &asking(json!({"tool_choice": named("get_time")}))).1, valid[2..]);
        let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("get")]}});
        assert!(
            calls(&server.client, &asking(json!({"tool_choice": allowed})))
                .1
                .iter()
                .all(|call| valid[..2].contains(call))
        );
        let either = asking(
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}, "logit_bias": {"22": 50}}),
        );
        assert_eq!(calls(&server.client, &either), (json!("7"), Vec::new(), "stop".into()));
    }
}

#[test]
fn an_answer_that_begins_like_a_bare_call_can_be_either() {
    let server = with_template(Folder::tiny_llama(), MARKS[1], "");
    let schema = json!({"properties": {"t": {"$ref": "#/$defs/x"}}, "required": ["t"], "type": "object", "additionalProperties": false, "$defs": {"x": {"const": "x"}}});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
    // Against blanks and `<`, and for or against `t`.
    let body = |bias| {
        let biases = json!({"220": -100, "198": -100, "197": -100, "27": -100, "83": bias, "62": 50});
        asking(json!({"response_format": format, "logit_bias": biases}))
    };
    assert_eq!(calls(&server.client, &body(100)), (json!(r#"{"t":"x"}"#), Vec::new(), "stop".into()));
    assert_eq!(calls(&server.client, &body(-100)).1, [("get_time".into(), json!({}))]);
}

#[test]
fn a_model_that_chooses_to_call_is_read_even_where_its_markers_are_control_tokens() {
    let scripts: [&[&str]; 4] = [
        &["Well.", "<tool_call>", r#"{"name":"#, r#"▁"get", "arguments": {"da"#, r#"ys": 3}}"#, "</tool_call>"],
        &["<|python_tag|>", r#"{"name": "get", "parameters": {"#, r#""days": 3}}"#],
        &["[TOOL_CALLS]", r#"▁[{"name": "get", "arguments": {"days":"#, "▁3}}]"],
        &["[TOOL_CALLS]", "get", "[ARGS]", r#"{"days": 3}"#],
    ];
    for (mark, script) in MARKS.into_iter().zip(scripts) {
        let folder = Folder::reciting(script);
        let control = (2..).zip(script).filter(|(_, text)| text.starts_with(['<', '['])).map(|(id, text)| {
            json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        folder.edit("tokenizer.json", json!({"added_tokens": control.collect::<Vec<_>>()}));
        let server = with_template(folder, mark, "");
        let content = if script[0] == "Well." { json!("Well.") } else { Value::Null };
        assert_eq!(
            calls(&server.client, &asking(json!({}))),
            (content, vec![("get".into(), json!({"days": 3}))], "tool_calls".into())
        );
        assert_eq!(calls(&server.client, &asking(json!({"tool_choice": "none"}))).1, []);
    }
}

#[test]
fn thoughts_and_calls_of_the_newer_formats_are_read_in_both_apis() {
    let list = r#"[{"name": "get", "arguments": {"days": 2}}]"#;
    let scripts: [(_, _, &[&str]); 5] = [
        (
            XML,
            "<think>",
            &[
                "Hm.",
                "</think>",
                "<tool_call>",
                "\n<function=get>\n<parameter=days>\n2",
                "\n</parameter>\n</function>\n",
                "</tool_call>",
            ],
        ),
        (GEMMA, "", &["<|channel>", "thought\nHm.", "<channel|>", "<|tool_call>", "call:get{days:2}", "<tool_call|>"]),
        (
            HARMONY,
            "",
            &[
                "<|channel|>",
                "analysis<|message|>Hm.",
                "<|end|>",
                "<|start|>",
                "assistant to=functions.get<|channel|>commentary ",
                "<|constrain|>",
                "json",
                "<|message|>",
                r#"{"days":2}"#,
            ],
        ),
        (GRANITE, "", &["<|tool_call|>", list]),
        (PHI, "", &["<|tool_call|>", list, "<|/tool_call|>"]),
    ];
    for (mark, ending, script) in scripts {
        let folder = Folder::reciting(script);
        let control = (2..).zip(script).filter(|(_, text)| text.starts_with('<')).map(|(id, text)| {
            json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        folder.edit("tokenizer.json", json!({"added_tokens": control.collect::<Vec<_>>()}));
        let server = with_template(folder, mark, ending);
        for choice in ["auto", "required"] {
            let expected = (Value::Null, vec![("get".into(), json!({"days": 2}))], "tool_calls".into());
            assert_eq!(
                calls(&server.client, &asking(json!({"tool_choice": choice, "temperature": 0}))),
                expected,
                "{mark}"
            );
        }
        let body = json!({"instructions": "a", "input": "b", "tools": functions(), "temperature": 0});
        let output = post(&server.client, &body)["output"].take();
        let (call, thoughts) = output.as_array().unwrap().split_last().unwrap();
        assert_eq!(call["arguments"].as_str().unwrap().replace(' ', ""), r#"{"days":2}"#);
        let thoughts: Vec<_> = thoughts.iter().map(|item| item["content"][0]["text"].as_str().unwrap()).collect();
        assert_eq!(thoughts.concat(), if script.contains(&list) { "" } else { "Hm." });
    }
}

#[test]
fn in_harmony_a_schema_binds_the_final_channel_and_the_effort_reaches_the_template() {
    let script =
        ["<|channel|>analysis<|message|>", "Hm.", "<|end|><|start|>assistant", "<|channel|>final<|message|>", "6", "7"];
    let server = with_template(Folder::reciting(&script), HARMONY, "");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": 7}}});
    for (changes, content) in [(json!({}), "67"), (json!({"response_format": format}), "7")] {
        let reply = post(&server.client, &with(&with(&chat("a"), json!({"temperature": 0})), changes));
        let message = &reply["choices"][0]["message"];
        assert_eq!([&message["reasoning"], &message["content"]], ["Hm.", content]);
    }
    let server = with_template(Folder::tiny_llama(), HARMONY, "{{ reasoning_effort }}");
    assert!(rendered(&server.client, &with(&chat("a"), json!({"reasoning_effort": "high"}))).ends_with(";high"));
}

#[test]
fn a_call_that_the_model_has_begun_is_held_to_json_whatever_its_schema() {
    let heads = [
        r#"<tool_call>{"name": "get", "arguments": {"zone":"#,
        r#"{"name": "get", "parameters": {"zone":"#,
        r#"[TOOL_CALLS][{"name": "get", "arguments": {"zone":"#,
        r#"[TOOL_CALLS]get[ARGS]{"zone":"#,
    ];
    // The grammar engine would refuse it.
    let tools = json!([{"function": {"name": "get", "parameters": {"not": {}}}}]);
    for (mark, head) in MARKS.into_iter().zip(heads) {
        let rest = if mark == MARKS[3] { r#"▁"UTC"}"# } else { r#"▁"UTC"}}"# };
        let server = with_template(Folder::reciting(&[head, &rest.replace('"', "'"), "</s>x", rest]), mark, "");
        // Its second choice is the last token.
        let body =
            asking(json!({"tools": tools, "temperature": 0, "logit_bias": {"5": 1}, "parallel_tool_calls": false}));
        let expected = (Value::Null, vec![("get".into(), json!({"zone": "UTC"}))], "tool_calls".into());
        assert_eq!(calls(&server.client, &body), expected, "{mark}");
        assert_eq!(calls(&server.client, &with(&body, json!({"stop": ["zone", "UTC"]}))), expected);
        for cut in [json!({"max_tokens": 1}), json!({"stop_token_ids": [5]})] {
            assert_eq!(calls(&server.client, &with(&body, cut)), (json!(""), Vec::new(), "length".into()));
        }
    }
}

#[test]
fn a_chosen_call_has_the_same_bytes_through_kills_and_prose_is_left_alone() {
    let folder = Folder::tiny_llama();
    let mut tokenizer = read_json(folder.path("tokenizer.json"));
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let id = vocabulary.shift_remove("~").unwrap();
    vocabulary.insert(r#"<tool_call>{"name":"get","arguments":{"a":""#.into(), id.clone());
    folder.write("tokenizer.json", tokenizer.to_string());
    folder.write("chat_template.jinja", "{# tools <tool_call> #}a");
    folder.edit("config.json", json!({"max_position_embeddings": 8192}));
    let server = model(&folder).args(["--cpu-kernels", "portable"]).start().unwrap();
    // Against a quote, so that the string goes on.
    let body =
        |bias| asking(json!({"logit_bias": {id.to_string(): bias, "1": -100}, "max_tokens": 500, "ignore_eos": true}));
    assert_eq!(ask(&server.client, &body(-100)), ask(&server.client, &with(&body(-100), json!({"tools": null}))));

    let arguments = |kills: &[Role]| {
        let mut events = stream(&server.client, &body(100));
        let first: Vec<_> = events.by_ref().take(10).map(Result::unwrap).collect();
        kills.iter().for_each(|&role| replace(&server, role));
        let events = [first, drain(events)].concat();
        let events = events.iter().filter_map(|event| serde_json::from_str::<Value>(event).ok());
        let part = |event: Value| {
            event["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"].as_str().map(String::from)
        };
        events.filter_map(part).collect::<String>()
    };
    let expected = arguments(&[]);
    assert!(expected.len() > 400 && serde_json::from_str::<Value>(&expected).unwrap_err().is_eof());
    assert_eq!(arguments(&[Role::Executor, Role::Gateway, Role::Executor]), expected);
}

#[test]
fn stop_strings_apply_to_the_answer_and_not_to_thoughts() {
    let script = ["<think>", "\nHm.", "▁Observation:", "▁easy.\n", "</think>", "\n\n", "Four.", "\n\nObservation: x"];
    let server = with_template(Folder::reciting(&script), "", "{# <think> #}");
    for (stop, content) in [("Observation:", "Four.\n\n"), ("\n\n", "Four."), ("easy.Four", "Four.\n\nObservation: x")]
    {
        let body = with(&chat("a"), json!({"stop": stop}));
        assert_eq!(calls(&server.client, &body), (json!(content), Vec::new(), "stop".into()));
        assert_eq!(post(&server.client, &body)["choices"][0]["message"]["reasoning"], "Hm. Observation: easy.");
    }
}

#[test]
fn a_strict_tool_binds_a_call_that_the_model_has_chosen_to_make() {
    let strict = json!([{"type": "function", "function": with(&functions()[0], json!({"strict": true}))}]);
    for (mark, opener) in [
        (MARKS[0], "<tool_call>"),
        (MARKS[1], "<|python_tag|>"),
        (MARKS[2], "[TOOL_CALLS]"),
        (MARKS[3], "[TOOL_CALLS]"),
    ] {
        let folder = Folder::tiny_llama();
        let mut tokenizer = read_json(folder.path("tokenizer.json"));
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.shift_remove("~").unwrap();
        vocabulary.insert(opener.into(), id.clone());
        folder.write("tokenizer.json", tokenizer.to_string());
        let server = with_template(folder, mark, "");
        let body = |bias| {
            asking(
                json!({"tools": strict, "logit_bias": {id.to_string(): bias}, "parallel_tool_calls": false, "max_tokens": 300}),
            )
        };
        let (_, made, finish) = calls(&server.client, &body(100));
        assert!(
            finish == "tool_calls" && made.len() == 1 && [1, 2].iter().any(|days| made[0].1 == json!({"days": days})),
            "{mark}"
        );
        let (content, made, _) = calls(&server.client, &body(-100));
        assert!(made.is_empty() && content != "", "{mark}");
    }
}

#[test]
fn calls_and_results_reach_each_template_in_the_form_that_it_takes() {
    let call = |id| json!({"id": id, "type": "function", "function": {"name": "get", "arguments": r#"{"days":1}"#}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": "sun"});
    let messages = json!([{"role": "assistant", "content": null, "tool_calls": [call("call_1"), call("abcdefghi")]}, result("call_1"), result("abcdefghi")]);
    let get = r#"{"name": "get", "arguments": {"days": 1}}"#;
    let expected = [
        format!("assistant :@(call_1 {get})@(abcdefghi {get});tool call_1:sun;tool abcdefghi:sun;"),
        format!("assistant :@(call_1 {get});assistant :@(abcdefghi {get});tool call_1:sun;tool abcdefghi:sun;"),
        format!("assistant :@(74196fe72 {get})@(abcdefghi {get});tool 74196fe72:sun;tool abcdefghi:sun;"),
        format!(
            "assistant :<tool_call>\n{get}\n</tool_call>\n<tool_call>\n{get}\n</tool_call>;user :{0}\n{0};",
            "<tool_response>\nsun\n</tool_response>"
        ),
    ];
    for (mark, expected) in [MARKS[0], MARKS[1], MARKS[2], ""].into_iter().zip(expected) {
        let server = with_template(Folder::tiny_llama(), mark, "");
        assert_eq!(rendered(&server.client, &json!({"messages": messages})), expected.replace('@', mark));
        assert!(rendered(&server.client, &asking(json!({}))).contains(r#""name": "get_time""#));

        let systems = json!({"messages": vec![json!({"role": "system", "content": "a"}); 2]});
        assert_eq!(
            rendered(&server.client, &systems),
            if mark == MARKS[2] { "system :a\na;" } else { "system :a;system :a;" }
        );

        let item = |id| json!({"type": "function_call", "call_id": id, "name": "get", "arguments": r#"{"days":1}"#});
        let output = |id| json!({"type": "function_call_output", "call_id": id, "output": [{"type": "input_text", "text": "sun"}]});
        let input = [item("call_1"), item("abcdefghi"), output("call_1"), output("abcdefghi")];
        let reply = post(&server.client, &json!({"instructions": null, "input": input, "max_output_tokens": 1}));
        assert_eq!(reply["usage"]["input_tokens"], expected.replace('@', mark).len());
    }
}

#[test]
fn thoughts_have_their_own_field_and_item_and_come_before_a_schema() {
    let folder = Folder::reciting(&["<think>", "▁Hm", "m.", "</think>", "▁7"]);
    let server = with_template(folder, "", "{{ '<think></think>' if enable_thinking is false }}");
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": "?"}}});
    assert_eq!(calls(&server.client, &chat("a")).0, "7");
    assert_eq!(post(&server.client, &chat("a"))["choices"][0]["message"]["reasoning_content"], "Hmm.");
    let unthinking = with(&chat("a"), json!({"chat_template_kwargs": {"enable_thinking": false}}));
    assert_eq!(calls(&server.client, &unthinking).0, "<think> Hmm.</think> 7");
    let reply = post(&server.client, &json!({"instructions": "a", "input": "b"}));
    assert_eq!([0, 1].map(|index| &reply["output"][index]["content"][0]["text"]), ["Hmm.", "7"]);
    assert_eq!(reply["usage"]["output_tokens_details"]["reasoning_tokens"], 4);

    let folder = Folder::reciting(&["<think>", "▁Hm", "</think>", "\n\n", r#""!""#, r#""?""#]);
    let reply =
        post(&with_template(folder, "", "{# <think> #}").client, &with(&chat("a"), json!({"response_format": format})));
    let message = &reply["choices"][0]["message"];
    assert_eq!([&message["reasoning"], &message["content"]], ["Hm", r#""?""#]);
}

#[test]
fn a_call_streams_on_through_kills_in_both_apis() {
    let schema =
        json!({"properties": {"a": {"type": "string", "minLength": 600, "maxLength": 600}}, "required": ["a"]});
    let function = json!({"type": "function", "name": "f", "parameters": schema});
    let required =
        json!({"tool_choice": "required", "parallel_tool_calls": false, "seed": 1, "enable_thinking": false});
    let bodies = [
        with(&chat("a"), json!({"tools": [{"function": function}]})),
        json!({"instructions": "a", "input": "b", "tools": [function]}),
    ];
    for (mark, api) in [(MARKS[0], 0), (MARKS[0], 1), (XML, 0), (GEMMA, 1), (HARMONY, 0)] {
        let (server, body) = (with_template(Folder::tiny_llama(), mark, ""), with(&bodies[api], required.clone()));
        // Each id becomes the number of its first appearance.
        let converse = |kills: &[Role]| {
            let mut events = stream(&server.client, &body);
            let first: Vec<_> = events.by_ref().take(10).map(Result::unwrap).collect();
            kills.iter().for_each(|&role| replace(&server, role));
            let (text, mut ids) = ([first, drain(events)].concat().join("\n"), Vec::new());
            let number = |part: &str| match part.split(['_', '-']).skip(1).map(str::len).max() {
                Some(24 | 32) if part.is_ascii() => {
                    ids.extend((!ids.contains(&part.to_owned())).then(|| part.to_owned()));
                    format!("{:?}", ids.iter().position(|id| id == part))
                }
                _ if part.len() == 12 && part.starts_with(":1") => "time".into(),
                _ => part.into(),
            };
            text.split('"').map(number).collect::<String>()
        };
        converse(&[]);
        let expected = converse(&[]);
        assert!(expected.contains("finish_reason:tool_calls") || expected.contains("response.completed"));
        assert_eq!(converse(&[Role::Gateway, Role::Executor, Role::Gateway]), expected);
    }
}

#[test]
fn a_response_that_cannot_be_finished_fails_and_keeps_counting() {
    let server = serve(Folder::failing_after_green());
    let events = drain(stream(&server.client, &json!({"instructions": "a", "input": "b"})));
    let events: Vec<Value> = events.iter().map(|event| serde_json::from_str(event).unwrap()).collect();
    assert!((0..).zip(&events).all(|(number, event)| event["sequence_number"] == number));
    assert_eq!([&events[events.len() - 2]["delta"], &events[events.len() - 1]["type"]], [" green", "response.failed"]);
}

#[test]
fn bad_tools_and_what_needs_storage_are_named() {
    let server = serve(TINY);
    let tool = |function| json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"});
    for (changes, param) in [
        (json!({"tools": [{"type": "custom"}]}), "tools[0].type"),
        (json!({"tools": vec![json!({"function": {"name": "f"}}); 2]}), "tools[1].function.name"),
        (json!({"tools": vec![json!({}); 513]}), "tools"),
        (tool(json!({"name": "a \"b\""})), "tools[0].function.name"),
        (tool(json!({"name": "f", "parameters": {"type": "string"}})), "tools[0].function.parameters"),
        (tool(json!({"name": "f", "parameters": {"not": {}}})), "tools"),
        (json!({"tool_choice": "always"}), "tool_choice"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "other"}}}), "tool_choice.function.name"),
    ] {
        assert_refused(&server.client, &asking(changes), param);
    }
    for (changes, param) in [
        (json!({"previous_response_id": 1}), "previous_response_id"),
        (json!({"background": true, "store": false}), "background"),
        (json!({"conversation": "conv_1"}), "conversation"),
        (json!({"input": null}), "input"),
        (json!({"input": [{"type": "item_reference"}]}), "input[0].type"),
        (json!({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}), "input[0].content[0].type"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}), "tool_choice.type"),
        (json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}), "tool_choice"),
        (json!({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}), "text.format"),
    ] {
        assert_refused(&server.client, &with(&json!({"instructions": "a", "input": "b"}), changes), param);
    }
    assert_eq!(server.metric("standfast_steps_total").unwrap(), 0.0);
}
