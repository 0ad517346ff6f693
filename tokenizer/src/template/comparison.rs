//! Renders a folder of real templates here and in transformers:
//!
//! `TEMPLATES=FOLDER PYTHON=PATH cargo test --workspace --lib -- --ignored real_templates`

use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};

use super::*;

const SCRIPT: &str = "
import json, sys
from transformers.utils.chat_template_utils import render_jinja_template
def render(source, messages, tools, variables):
    try:
        return render_jinja_template([messages], tools=tools or None, chat_template=source, add_generation_prompt=True, **variables)[0][0]
    except Exception:
        return None
json.dump([render(*case) for case in json.load(sys.stdin)], sys.stdout)
";

fn chats() -> Vec<Chat> {
    let properties = json!({
        "city": {"type": "string", "description": "A \"name\" <é>", "default": "Oslo"},
        "Unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
        "days": {"type": ["integer", "null"], "minimum": 0.5, "default": null},
        "items": {"type": "array", "items": {"type": "object", "properties": {"get": {"type": "boolean"}}, "required": ["get"]}},
        "list": {"type": "array"},
        "pairs": {"type": "array", "items": {"type": ["string", "null"], "enum": ["a", null]}, "nullable": true},
        "either": {"oneOf": [{"type": "string", "description": "d"}, {"type": "number", "default": 1e-7}]},
        "any": {"anyOf": [{"$ref": "#/$defs/x"}, {"type": "null"}]},
        "free": {"type": "object"},
        "nested": {"type": "object", "properties": {"type": {"type": "string"}, "keys": {}}},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["city"], "$defs": {"x": {"const": true}}});
    let tool = |name, parameters| json!({"type": "function", "function": {"name": name, "description": " Looks up. ", "parameters": parameters}});
    let tools = vec![tool("get", parameters), tool("now", json!({"type": "object", "properties": {}}))];
    let arguments =
        json!({"city": "a\n\"é\"", "Unit": null, "days": 2.0, "items": [{"get": true}], "free": {}, "is": false});
    let call =
        |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let said = |role, content| json!({"role": role, "content": content});
    let messages = [
        said("system", " Be brief. "),
        said("user", "Weather?\n"),
        json!({"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call("a", "get", arguments), call("b", "now", json!({}))]}),
        json!({"role": "tool", "tool_call_id": "a", "content": "{\"sky\": \"é\"}"}),
        json!({"role": "tool", "tool_call_id": "b", "content": "noon"}),
        json!({"role": "assistant", "content": "Again.", "reasoning_content": "Hm.", "tool_calls": [call("c", "now", json!({}))]}),
        json!({"role": "tool", "tool_call_id": "c", "content": "one"}),
        json!({"role": "assistant", "content": "Sun.", "reasoning_content": "So."}),
        said("user", "Thanks"),
    ];
    let mut chats = Vec::new();
    for range in [1..2, 0..2, 1..5, 0..7, 0..9] {
        for (tools, thinks) in [(&[][..], None), (&[], Some(false)), (&tools, None), (&tools, Some(true))] {
            let variables =
                thinks.map(|thinks: bool| ("enable_thinking".to_owned(), Value::from(thinks))).into_iter().collect();
            let messages = messages[range.clone()].to_vec();
            chats.push(Chat { messages, tools: tools.to_vec(), variables, ending: Ending::NewTurn, effort: None });
        }
    }
    chats
}

#[test]
#[ignore = "needs transformers and a folder of templates"]
fn real_templates_render_as_in_transformers() {
    let named_tokens =
        [("bos_token", "<s>"), ("eos_token", "</s>")].map(|(name, text)| (name.to_owned(), text.to_owned()));
    let (mut cases, mut ours) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(env::var("TEMPLATES").expect("TEMPLATES names the folder")).unwrap() {
        let path = entry.unwrap().path();
        let source = fs::read_to_string(&path).unwrap();
        let template = ChatTemplate::new(&source, &named_tokens.clone().into()).unwrap();
        for (index, chat) in chats().into_iter().enumerate() {
            let mut chat = template.adapt(chat);
            ours.push((format!("{} ({:?}), chat {index}", path.display(), template.calls), template.run(&chat)));
            chat.variables.extend(named_tokens.clone().map(|(name, text)| (name, Value::from(text))));
            cases.push(json!([source, chat.messages, chat.tools, chat.variables]));
        }
    }
    let mut python = Command::new(env::var("PYTHON").unwrap_or("python3".into()));
    let mut python = python.args(["-c", SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    std::io::Write::write_all(&mut python.stdin.take().unwrap(), Value::from(cases).to_string().as_bytes()).unwrap();
    let theirs: Vec<Option<String>> = serde_json::from_slice(&python.wait_with_output().unwrap().stdout).unwrap();
    assert!(!ours.is_empty() && ours.len() == theirs.len());
    let mut differences = 0;
    for ((name, ours), theirs) in ours.into_iter().zip(theirs) {
        println!("{name}: {ours:?}");
        if ours.ok() != theirs {
            println!("{name} differs from: {theirs:?}");
            differences += 1;
        }
    }
    assert_eq!(differences, 0);
}
