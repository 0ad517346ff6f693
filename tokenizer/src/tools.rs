//! The forms in which models call tools, and what a chat needs so that its template takes it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::jinja::json::spaced;

/// Some tokenizers have these as special tokens. Where a reply is parsed or has a grammar, they are text.
pub const MARKERS: [&str; 8] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"];
/// [`calls_to_text`] writes these too.
pub const RESULT_MARKERS: [&str; 2] = ["<tool_response>", "</tool_response>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallFormat {
    /// Qwen and Hermes: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`
    Tagged,
    /// Llama 3, as the whole reply: `{"name": "f", "parameters": {}}`
    Bare,
    /// Mistral: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    Listed,
    /// Newer Mistral: `[TOOL_CALLS]f[ARGS]{}`
    Named,
    /// Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Xml,
    /// Gemma 4: `<|tool_call>call:f{a:<|"|>text<|"|>}<tool_call|>`
    Gemma,
    /// gpt-oss: `<|channel|>commentary to=functions.f<|message|>{}`
    Harmony,
    /// Granite 3: `<|tool_call|>[{"name": "f", "arguments": {}}]`
    Granite,
    /// Phi-4-mini: `<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>`
    Phi,
}

impl CallFormat {
    /// `None` if the template writes no calls in any of these.
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        match () {
            () if has("<|start|>") && has("<|channel|>") => Some(Self::Harmony),
            () if has("<|tool_call>") || has("<|channel>") => Some(Self::Gemma),
            () if !has("tools") => None,
            () if has("[TOOL_CALLS]") => Some(if has("[ARGS]") { Self::Named } else { Self::Listed }),
            () if has("<tool_call>") => Some(if has("<function=") { Self::Xml } else { Self::Tagged }),
            () if has("<|tool|>") && has("<|/tool|>") => Some(Self::Phi),
            () if has("<|start_of_role|>") && has("<|tool_call|>") => Some(Self::Granite),
            () if has("<|start_header_id|>") && has("parameters") => Some(Self::Bare),
            () => None,
        }
    }

    /// What may come before the first call, with the usual one first. A bare call may do without.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Xml => &["<tool_call>"],
            Self::Bare => &["<|python_tag|>"],
            Self::Listed | Self::Named => &["[TOOL_CALLS]"],
            Self::Gemma => &["<|tool_call>"],
            Self::Harmony => &["<|channel|>commentary to=functions."],
            // Granite 3.1 is told to write the first, and often writes the second.
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            Self::Phi => &["<|tool_call|>"],
        }
    }

    /// Its own, beyond [`MARKERS`]. Another model may have a token of the same text, such as `<|end|>`.
    pub(crate) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Bare | Self::Listed | Self::Named | Self::Xml => &[],
            Self::Gemma => &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<|\"|>"],
            Self::Harmony => &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
            Self::Granite | Self::Phi => &["<|tool_call|>", "<|/tool_call|>"],
        }
    }
}

/// For a template that knows no tools: calls and their results become text, in the tagged format.
pub fn calls_to_text(messages: Vec<Value>) -> Vec<Value> {
    let (mut plain, mut follows_result) = (Vec::<Value>::new(), false);
    for mut message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let result =
                format!("<tool_response>\n{}\n</tool_response>", message["content"].as_str().unwrap_or_default());
            match plain.last_mut().filter(|_| follows_result) {
                Some(results) => append(results, &result),
                None => plain.push(json!({"role": "user", "content": result})),
            }
        } else {
            let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
            for call in calls.iter().filter_map(Value::as_array).flatten() {
                append(&mut message, &format!("<tool_call>\n{}\n</tool_call>", spaced(&call["function"])));
            }
            plain.push(message);
        }
        follows_result = is_result;
    }
    plain
}

/// For a template that knows no tools: the tools go before a message's own text.
pub fn describe_in(message: &mut Value, tools: &[Value]) {
    if let Value::String(content) = &mut message["content"] {
        let tools: String = tools.iter().map(|tool| spaced(&tool["function"]) + "\n").collect();
        *content = format!(
            "You can call these functions:\n{tools}To call one, write:\n\
             <tool_call>\n{{\"name\": NAME, \"arguments\": OBJECT}}\n</tool_call>\n\n{content}"
        );
    }
}

pub fn append(message: &mut Value, line: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() { "" } else { "\n" }, line]);
    }
}
