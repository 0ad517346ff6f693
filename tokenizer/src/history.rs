//! Earlier calls and their results, for the templates that do not take them as OpenAI's API gives them.

use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::jinja::json::spaced;
use crate::tools::{CallFormat, append};

/// Mistral's templates take no other length.
const MISTRAL_ID_LEN: usize = 9;

/// `source` is the template's.
pub fn adapt(format: CallFormat, source: &str, mut messages: Vec<Value>, tools: &[Value]) -> Vec<Value> {
    match format {
        CallFormat::Bare => return messages.into_iter().flat_map(one_for_each_call).collect(),
        CallFormat::Harmony => return to_harmony(messages),
        CallFormat::Gemma if !source.contains("tool_call_id") => return attach_results(messages),
        CallFormat::Listed | CallFormat::Named => {
            // Their templates take only one.
            let systems = messages.iter().take_while(|message| message["role"] == "system").count();
            for further in messages.drain(systems.min(1)..systems).collect::<Vec<_>>() {
                append(&mut messages[0], further["content"].as_str().unwrap_or_default());
            }
            for message in &mut messages {
                message.get_mut("tool_call_id").map(shorten_id);
                calls_mut(message).for_each(|call| shorten_id(&mut call["id"]));
            }
        }
        // Clients send an empty text for no arguments, and these templates take only an object.
        CallFormat::Xml => {
            let arguments = messages.iter_mut().flat_map(calls_mut).map(|call| &mut call["function"]["arguments"]);
            arguments.filter(|arguments| arguments.as_str() == Some("")).for_each(|arguments| *arguments = json!({}));
        }
        CallFormat::Granite if !source.contains("tool_calls") => {
            for message in &mut messages {
                list_calls_in_text(message, "<|tool_call|>", "");
                if message["role"] == "tool" {
                    message["role"] = "tool_response".into();
                }
            }
        }
        CallFormat::Phi if !source.contains("tool_calls") => {
            messages.iter_mut().for_each(|message| list_calls_in_text(message, "<|tool_call|>", "<|/tool_call|>"));
            if !tools.is_empty() {
                put_tools_in_system_message(&mut messages, tools);
            }
        }
        CallFormat::Tagged | CallFormat::Gemma | CallFormat::Granite | CallFormat::Phi => {}
    }
    messages
}

fn calls_mut(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn one_for_each_call(mut message: Value) -> Vec<Value> {
    match message.get_mut("tool_calls").map(Value::take) {
        Some(Value::Array(calls)) => {
            calls.into_iter().map(|call| json!({"role": "assistant", "content": "", "tool_calls": [call]})).collect()
        }
        _ => vec![message],
    }
}

fn shorten_id(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != MISTRAL_ID_LEN || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        *id = hex::encode(Sha256::digest(text))[..MISTRAL_ID_LEN].into();
    }
}

/// For a template that shows only a message's text: its calls go there, as a list between two markers.
fn list_calls_in_text(message: &mut Value, opener: &str, closer: &str) {
    let calls = take_calls(message);
    if let Some(Value::String(content)) = message.get_mut("content").filter(|_| !calls.is_empty()) {
        let list: Value = calls.iter().map(|call| call["function"].clone()).collect();
        content.extend([opener, &spaced(&list), closer]);
    }
}

/// Phi's template takes the tools as a text in the system message.
fn put_tools_in_system_message(messages: &mut Vec<Value>, tools: &[Value]) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": "You are a helpful assistant with some tools."}));
    }
    messages[0]["tools"] = spaced(&tools.iter().map(|tool| tool["function"].clone()).collect()).into();
}

/// Gemma 4's first templates take results only as a part of the message that asked for them.
fn attach_results(messages: Vec<Value>) -> Vec<Value> {
    let attach = |(mut message, results): (Value, Vec<Value>)| {
        let calls = message["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        let answered = pair(calls, results).into_iter().filter_map(|(call, result)| {
            Some(json!({"name": call?["function"]["name"], "response": result?["content"]}))
        });
        let answered: Vec<_> = answered.collect();
        if !answered.is_empty() {
            message["tool_responses"] = answered.into();
        }
        message
    };
    with_results(messages).into_iter().map(attach).collect()
}

/// Harmony's template shows one call of a message, and takes a result to be that of the last call.
fn to_harmony(messages: Vec<Value>) -> Vec<Value> {
    let mut adapted = Vec::new();
    for (mut message, results) in with_results(messages) {
        let calls = take_calls(&mut message);
        if calls.is_empty() {
            adapted.push(message);
            continue;
        }
        // It shows either text as analysis, and refuses to have both.
        let mut analysis = json!({"content": message["reasoning_content"].as_str().unwrap_or_default()});
        message["content"]
            .as_str()
            .filter(|text| !text.is_empty())
            .into_iter()
            .for_each(|text| append(&mut analysis, text));
        let mut thinking = analysis["content"].take();
        for (call, result) in pair(&calls, results) {
            if let Some(call) = call {
                let thinking = std::mem::replace(&mut thinking, "".into());
                adapted.push(json!({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]}));
            }
            adapted.extend(result);
        }
    }
    adapted
}

fn take_calls(message: &mut Value) -> Vec<Value> {
    match message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")) {
        Some(Value::Array(calls)) => calls,
        _ => Vec::new(),
    }
}

/// Each message, with the results that follow it if it has calls.
fn with_results(messages: Vec<Value>) -> Vec<(Value, Vec<Value>)> {
    let mut turns = Vec::<(Value, Vec<Value>)>::new();
    for message in messages {
        match turns.last_mut() {
            Some((last, results)) if message["role"] == "tool" && last["tool_calls"].is_array() => {
                results.push(message)
            }
            _ => turns.push((message, Vec::new())),
        }
    }
    turns
}

/// Results go to the calls with their ids, and otherwise to the remaining calls in order. None is lost.
fn pair(calls: &[Value], results: Vec<Value>) -> Vec<(Option<&Value>, Option<Value>)> {
    let places: HashMap<_, _> =
        calls.iter().enumerate().rev().map(|(place, call)| (call["id"].as_str(), place)).collect();
    let (mut pairs, mut strays): (Vec<_>, _) = (calls.iter().map(|call| (Some(call), None)).collect(), Vec::new());
    for result in results {
        match places.get(&result["tool_call_id"].as_str()).copied().filter(|&place| pairs[place].1.is_none()) {
            Some(place) => pairs[place].1 = Some(result),
            None => strays.push(result),
        }
    }
    let mut strays = strays.into_iter();
    pairs.iter_mut().filter(|(_, result)| result.is_none()).for_each(|(_, result)| *result = strays.next());
    pairs.extend(strays.map(|result| (None, Some(result))));
    pairs
}
