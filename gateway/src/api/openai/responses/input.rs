//! Turns the items of a response's `input` into messages. One turn of the assistant comes as several items.

use serde_json::json;

use crate::api::chat::Messages;
use crate::api::fields::Fields;
use crate::api::openai::messages::{Role, content};
use crate::api::openai::tools::full_name;
use crate::error::ApiError;

/// What hosted tools have left in a conversation that began at another server. They are left out, like those tools.
const HOSTED_ITEMS: [&str; 8] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "tool_search_call",
    "tool_search_output",
    "mcp_call",
    "mcp_list_tools",
];

pub fn add_item(chat: &mut Messages, item: &Fields<'_>) -> Result<(), ApiError> {
    match item.get::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match (item.require("role")?, content(item, "content")?) {
            (Role::Assistant, text) => {
                let turn = chat.turn("assistant", |turn| turn["content"] == "" && turn.get("tool_calls").is_none());
                turn["content"] = text.into();
            }
            (role, text) => chat.messages.push(json!({"role": role, "content": text})),
        },
        "reasoning" if item.raw("content").is_none() => {}
        "reasoning" => chat.turn("assistant", |_| false)["reasoning_content"] = content(item, "content")?.into(),
        "function_call" => add_call(chat, item, "arguments", |arguments| arguments)?,
        "custom_tool_call" => add_call(chat, item, "input", |input| json!({"input": input}).to_string())?,
        "function_call_output" | "custom_tool_call_output" => {
            let text = content(item, "output")?;
            chat.add_result(&item.require::<String>("call_id")?, &text);
        }
        kind if HOSTED_ITEMS.contains(&kind) => {}
        _ => return Err(item.invalid("type", "must be a message, reasoning, or a tool's call or its output")),
    }
    Ok(())
}

fn add_call(
    chat: &mut Messages,
    item: &Fields<'_>,
    field: &str,
    arguments: fn(String) -> String,
) -> Result<(), ApiError> {
    chat.turn("assistant", |_| true);
    chat.add_call(item.get("call_id")?, &full_name(item)?, &arguments(item.require(field)?), item.param(field))
}
