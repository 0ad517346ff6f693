//! The fields of `/v1/chat/completions`.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use standfast_journal::TOP_LOGPROBS_MAX;

use super::{Fields, check_text_size};
use crate::error::ApiError;
use crate::state::Model;

const MESSAGES_MAX: usize = 16_384;
/// Of all tool calls together. Parsed, they can take seventy times this.
const ARGUMENTS_MAX: ByteSize = ByteSize::kib(512);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct ToolCall {
    id: Option<String>,
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    arguments: String,
}

pub fn logprobs(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.unwrap_or(0)) {
        (true, top) => Ok(Some(top as usize)),
        (false, 0) => Ok(None),
        (false, _) => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    }
}

pub fn prompt(fields: &Fields<'_>, model: &Model) -> Result<Vec<u32>, ApiError> {
    let harmless: [(_, &[_]); 8] = [
        ("tools", &["[]"]),
        ("functions", &["[]"]),
        ("tool_choice", &[r#""none""#, r#""auto""#]),
        ("function_call", &[r#""none""#, r#""auto""#]),
        ("modalities", &[r#"["text"]"#]),
        ("chat_template_kwargs", &["{}"]),
        ("audio", &[]),
        ("web_search_options", &[]),
    ];
    harmless.into_iter().try_for_each(|(name, values)| fields.unsupported(name, values))?;

    let messages: Vec<&RawValue> = fields.require("messages")?;
    if !(1..=MESSAGES_MAX).contains(&messages.len()) {
        return Err(fields.invalid("messages", format!("must have from 1 to {MESSAGES_MAX} messages")));
    }
    let mut argument_bytes = 0;
    let parse = |(index, raw)| message(&Fields::nested(&format!("messages[{index}]"), raw)?, &mut argument_bytes);
    let messages = messages.into_iter().enumerate().map(parse).collect::<Result<_, _>>()?;
    let chat = model.text.render_chat(messages).map_err(|error| fields.invalid("messages", error))?;
    check_text_size(chat.as_str(), "messages", model)?;
    model.text.encode_chat(&chat).map_err(|error| fields.invalid("messages", error))
}

/// A message in the form that chat templates expect.
fn message(fields: &Fields<'_>, argument_bytes: &mut usize) -> Result<Value, ApiError> {
    let role: Role = fields.require("role")?;
    let content = match fields.raw("content").map(|content| content.get().starts_with('[')) {
        Some(true) => joined_parts(fields)?,
        None if role == Role::Assistant => String::new(),
        _ => fields.require("content")?,
    };
    let mut message = json!({"role": role, "content": content});
    for name in ["name", "tool_call_id"] {
        if let Some(text) = fields.get::<String>(name)? {
            message[name] = text.into();
        }
    }
    if let Some(calls) = fields.get::<Vec<ToolCall>>("tool_calls")?.filter(|calls| !calls.is_empty()) {
        *argument_bytes += calls.iter().map(|call| call.function.arguments.len()).sum::<usize>();
        if *argument_bytes as u64 > ARGUMENTS_MAX.0 {
            return Err(fields.invalid("tool_calls", format!("a chat's arguments may take {ARGUMENTS_MAX} in all")));
        }
        let call = |ToolCall { id, function: Function { name, arguments } }| {
            // The API carries arguments as text, and templates want the object.
            let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    Ok(message)
}

fn joined_parts(message: &Fields<'_>) -> Result<String, ApiError> {
    let text = |(index, raw)| {
        let part = Fields::nested(&message.param(&format!("content[{index}]")), raw)?;
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => part.require::<String>(kind),
            _ => Err(part.invalid("type", "only text parts are supported")),
        }
    };
    message.require::<Vec<&RawValue>>("content")?.into_iter().enumerate().map(text).collect()
}
