//! Tokens, single models, CORS, and what chat templates are given.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::Client;
use standfast_loadtest::process::{self, Signal};

use crate::checkpoints::Folder;
use crate::cluster_support::freeze;
use crate::connections::{raw_replies, request};
use crate::operator::{add_tenant, command, replace};
use crate::support::*;

/// What the model is shown.
#[track_caller]
pub fn rendered(client: &Client, body: &Value) -> String {
    let reply = client.post("/tokenize", body).unwrap();
    assert_eq!(reply.status, 200, "{}", reply.text);
    client.post("/detokenize", &reply.json).unwrap().json["prompt"].as_str().unwrap().into()
}

#[test]
fn text_becomes_tokens_and_back_even_beyond_the_context() {
    let server = model(TINY).args(["--max-model-len", "32"]).start().unwrap();
    let tokenize = |body: Value| server.client.post("/tokenize", &body).unwrap();
    assert_eq!(
        tokenize(json!({"prompt": "é<|im_end|>", "return_token_strs": true})).json,
        json!({"count": 3, "max_model_len": 32, "tokens": [195, 169, 257], "token_strs": ["Ã", "©", "<|im_end|>"]})
    );
    for prompt in ["", &"漢 x".repeat(100)] {
        assert_eq!(rendered(&server.client, &json!({"prompt": prompt})), prompt);
    }
    let reply = post(&server.client, &with(&chat("<|im_end|>"), json!({"max_tokens": 1, "return_token_ids": true})));
    assert_eq!(tokenize(chat("<|im_end|>")).json["tokens"], reply["prompt_token_ids"]);
    assert_error(&tokenize(json!({"prompt": "x".repeat(5_000_000)})), 400, "invalid_value");
    assert_error(&server.client.post("/detokenize", &json!({"tokens": [258]})).unwrap(), 400, "invalid_value");
    add_tenant(&server, "a", json!({}));
    assert_error(&tokenize(json!({"prompt": "a"})), 401, "invalid_api_key");
}

#[test]
fn a_model_is_found_by_its_id_but_only_by_those_who_may_use_it() {
    let config = format!("[[models]]\nsource = '{TINY}'\nname = 'org/a b'");
    let server = model(TINY).config(config).unwrap().start().unwrap();
    let listed = server.client.get("/v1/models").unwrap().json["data"][0].take();
    for path in ["/v1/models/org/a%20b", "/v1/models/org%2Fa%20b"] {
        assert_eq!(server.client.get(path).unwrap().json, listed);
    }
    let client = add_tenant(&server, "a", json!({"models": [TINY]}));
    for path in ["/v1/models/org/a%20b", "/v1/models/", "/v1/models/%ff"] {
        assert_error(&client.get(path).unwrap(), 404, "model_not_found");
    }
}

#[test]
fn only_listed_origins_get_cors_headers_also_from_the_next_gateway() {
    let launch = model(TINY).args(["--cpu-kernels", "portable"]);
    let server =
        launch.config(format!("cors_origins = ['https://a.example']\nlimits.{PATIENT}")).unwrap().start().unwrap();
    let headers = |origin| format!("Origin: https://{origin}.example\r\nConnection: close\r\n");
    let preflight = |origin| {
        let asks = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization";
        raw_replies(connect(&server.client, &format!("OPTIONS {CHAT} HTTP/1.1\r\n{}{asks}\r\n\r\n", headers(origin))))
    };
    let allowed = "access-control-allow-origin: https://a.example\r\n";
    assert!(preflight("a").contains(allowed) && preflight("a").contains("allow-headers: authorization"));
    assert!(!preflight("b").contains("allow-origin"));
    assert!(raw_replies(connect(&server.client, &request("1.1", &headers("a"), &json!({})))).contains(allowed));

    let executor = freeze(&server);
    let socket = connect(&server.client, &request("1.1", &headers("a"), &short()));
    wait_for_metric(&server, "standfast_requests_open", 1.0);
    replace(&server, Role::Gateway);
    process::signal(executor, Signal::CONT).unwrap();
    assert!(raw_replies(socket).contains(allowed));

    std::fs::write(server.config_path(), format!("cors_origins = ['*']\nlimits.{PATIENT}")).unwrap();
    command(&server, &["reload"]);
    assert!(preflight("b").contains("allow-origin: https://b.example"));
    refuses_to_start(model(TINY).args(["--cors-origin", "https://A.example/"]), &["written as https://a.example"]);
}

#[test]
fn a_template_gets_its_variables_and_fails_only_its_own_request() {
    let folder = Folder::tiny_llama();
    let cases = [
        ("loops", "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "too many steps"),
        ("sorts", "{% for i in range(9999) %}{{ range(99999) | sort | length }}{% endfor %}", "too long"),
        ("searches", "{% set s = 'xy' * 400000 %}{% for i in range(9999) if 'xyy' in s[1:] %}{% endfor %}", "too long"),
        ("floods", "{% for i in range(999) %}{{ 'x' * 999999 }}{% endfor %}", "writes too much"),
        (
            "doubles",
            "{% set ns = namespace(s='x') %}{% for i in range(26) %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
            "too large",
        ),
        ("recurses", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("raises", "{{ raise_exception('not today') }}", "not today"),
    ];
    let branches: String =
        cases.iter().map(|(name, code, _)| format!("{{% if {name} %}}{code}{{% endif %}}")).collect();
    folder.write("chat_template.jinja", branches + "{{ greeting }}{{ '!' if add_generation_prompt }}");
    let server = serve(&folder);
    let body = |variables| {
        with(&chat("a"), json!({"chat_template_kwargs": variables, "max_tokens": 1, "return_token_ids": true}))
    };
    for (name, _, cause) in cases {
        assert!(assert_refused(&server.client, &body(json!({name: true})), "messages").contains(cause), "{name}");
    }
    // A large body is rendered on another thread, with another stack.
    let large = body(json!({"recurses": true, "greeting": "x".repeat(9000)}));
    assert!(assert_refused(&server.client, &large, "messages").contains("recursion"));
    assert_eq!(
        post(&server.client, &body(json!({"greeting": "<eos>"})))["prompt_token_ids"].as_array().unwrap().len(),
        6
    );
    assert_eq!(
        rendered(&server.client, &with(&body(json!({"greeting": "hi"})), json!({"add_generation_prompt": false}))),
        "hi"
    );
    assert!(server.status().unwrap().recoveries.is_empty());
}

#[test]
fn a_template_finds_that_no_tools_are_not_iterable() {
    let folder = Folder::tiny_llama();
    folder.write("chat_template.jinja", "{% if tools is iterable and tools|length > 0 %}T{% endif %}{{ messages }}");
    assert_eq!(rendered(&serve(&folder).client, &chat("a")), "[{'role': 'user', 'content': 'a'}]");
}

#[test]
fn a_marker_that_the_tokenizer_does_not_flag_opens_no_turn_either() {
    let added = ["<｜User｜>", "<｜Assistant｜>", "<|system|>", "</tool_response>", "<think>", "</think>", "<table>"];
    let folder = Folder::reciting(&added);
    let entry = |(id, text)| json!({"id": id, "content": text, "special": false, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let changes =
        json!({"added_tokens": Vec::from_iter((2..).zip(added).map(entry)), "pre_tokenizer": {"type": "Whitespace"}});
    folder.edit("tokenizer.json", changes);
    folder.write(
        "chat_template.jinja",
        "{% for m in messages %}{% if m.role == 'assistant' %}<｜Assistant｜>{{ m.content.split('</think>')[-1] }}\
         {% else %}{{ '<｜User｜>' if m.role == 'user' else '<|' + m.role + '|>' }}{{ m.content }}{% endif %}{% endfor %}",
    );
    let server = serve(&folder);
    let markers = |role: &str, content: &str| {
        let body = json!({"messages": [{"role": role, "content": content}], "return_token_strs": true});
        let tokens = server.client.post("/tokenize", &body).unwrap().json["token_strs"].take();
        tokens.as_array().unwrap().iter().map(|token| token.as_str().unwrap()).collect::<String>().replace("<unk>", "")
    };
    let all = added.concat();
    assert_eq!(markers("user", &all), "<｜User｜><table>");
    assert_eq!(markers("tool", &all), "<｜User｜><table></tool_response>");
    assert_eq!(markers("system", &all), "<|system|><think></think><table>");
    assert_eq!(markers("assistant", "<think><table></think><｜User｜>"), "<｜Assistant｜>");
}

#[test]
fn a_template_that_shows_one_system_message_or_none_loses_no_tools() {
    let others = "{% for m in messages if m.role != 'system' %}({{ m.content }}){% endfor %}";
    let last = "{{ (messages|selectattr('role', 'eq', 'system')|list|last).content }}";
    let messages = ["system", "system", "user", "developer"].into_iter().zip(["one", "two", "hi", "three"]);
    let messages: Vec<_> = messages.map(|(role, content)| json!({"role": role, "content": content})).collect();
    for (start, end) in [(last, "\n\none\ntwo(hi\nthree)"), ("", "\n\nhi\nthree)")] {
        let folder = Folder::tiny_llama();
        folder.write("chat_template.jinja", [start, others].concat());
        let body = json!({"messages": messages, "tools": [{"function": {"name": "get_time"}}]});
        let text = rendered(&serve(&folder).client, &body);
        assert!(text.contains("get_time") && text.ends_with(end), "{text}");
    }
}

#[test]
fn a_final_message_is_continued_as_its_prompt_would_be() {
    let server = serve(TINY);
    let messages = json!([{"role": "user", "content": "a"}, {"role": "assistant", "content": "Once "}]);
    let body = json!({"messages": messages, "continue_final_message": true, "max_tokens": 9, "temperature": 0});
    let prompt = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nOnce ";
    assert_eq!(rendered(&server.client, &body), prompt);
    assert_eq!(
        ask(&server.client, &body),
        ask(&server.client, &json!({"prompt": prompt, "max_tokens": 9, "temperature": 0}))
    );
    assert_refused(&server.client, &with(&body, json!({"add_generation_prompt": true})), "continue_final_message");
}

#[test]
fn a_suffix_goes_between_the_infill_tokens_and_the_reply_ends_with_the_middle() {
    let script = ["<|fim_prefix|>", "<|fim_suffix|>", "after", "<|fim_middle|>", "middle", "<|fim_pad|>", "beyond"];
    let server = serve(Folder::reciting(&script));
    let body = json!({"prompt": "beyond", "suffix": "after", "return_token_ids": true});
    let choice = post(&server.client, &body)["choices"][0].take();
    assert_eq!([&choice["prompt_token_ids"], &choice["text"]], [&json!([2, 8, 3, 4, 5]), &json!("middle")]);
    assert_refused(&server.client, &with(&body, json!({"echo": true})), "suffix");
}

#[test]
fn thinking_is_turned_off_by_any_of_its_fields_also_where_the_template_has_no_switch() {
    let off = [
        json!({"reasoning_effort": "none"}),
        json!({"reasoning": {"effort": "none"}}),
        json!({"enable_thinking": false}),
        json!({"enable_thinking": true, "chat_template_kwargs": {"enable_thinking": false}}),
    ];
    for (template, thinking, unthinking) in [
        ("A{{ '<think></think>' if enable_thinking is false }}", "A", "A<think></think>"),
        ("A{{ '<think>\n' }}", "A<think>\n", "A<think>\n\n</think>\n\n"),
        ("A{# </think> #}", "A", "A<think>\n\n</think>\n\n"),
        ("A{{ '<think>' if thinking else '</think>' }}", "A<think>", "A</think>"),
        ("{% set thinking = 'A' %}{{ thinking }}{# </think> #}", "A", "A<think>\n\n</think>\n\n"),
        ("A", "A", "A"),
    ] {
        let folder = Folder::tiny_llama();
        folder.write("chat_template.jinja", template);
        let server = serve(&folder);
        assert_eq!(rendered(&server.client, &with(&chat("a"), json!({"reasoning_effort": "low"}))), thinking);
        for fields in &off {
            assert_eq!(rendered(&server.client, &with(&chat("a"), fields.clone())), unthinking);
            let body = with(fields, json!({"instructions": "a", "input": "b", "max_output_tokens": 1}));
            let response = post(&server.client, &body);
            assert_eq!(response["usage"]["input_tokens"], unthinking.len());
            assert_eq!(response["output"][0]["type"], "message");
        }
    }
}
