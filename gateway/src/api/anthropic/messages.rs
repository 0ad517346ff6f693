//! Turns `system` and `messages`, with their content blocks, into messages for a chat template.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use standfast_tokenizer::Ending;

use super::tools::ToolSet;
use crate::api::chat::{MESSAGES_MAX, Messages, NOT_TEXT};
use crate::api::fields::Fields;
use crate::api::tools::Tools;
use crate::error::ApiError;

/// Claude Code begins `system` with such a line. It differs in every request, so nothing after it would be a cache hit.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

/// Also returns how the prompt ends: the reply continues a last message of the assistant's.
pub fn parse(fields: &Fields<'_>) -> Result<(Messages, Ending), ApiError> {
    let (mut chat, mut tools) = (Messages::new("messages", Tools::default()), ToolSet::parse(fields)?);
    if fields.raw("system").is_some() {
        let system = fields.text("system", |block| text(block, &block.require::<String>("type")?))?;
        let system = match system.strip_prefix(BILLING_HEADER) {
            Some(header) => header.split_once('\n').map_or("", |(_, rest)| rest),
            None => &system,
        };
        chat.messages.extend((!system.is_empty()).then(|| json!({"role": "system", "content": system})));
    }
    let start = chat.messages.len();
    for message in fields.objects("messages", MESSAGES_MAX)? {
        let message = message?;
        let role = message.require("role")?;
        if message.starts_with("content", '[') {
            message
                .objects("content", MESSAGES_MAX)?
                .try_for_each(|block| add_block(&mut chat, &mut tools, role, &block?))?;
        } else if role != Role::System || message.raw("content").is_some() {
            add_text(&mut chat, role, "content", &message.require::<String>("content")?);
        }
        // Each tool's result is a message here.
        if chat.messages.len() > MESSAGES_MAX {
            return Err(fields.invalid("messages", format!("may have at most {MESSAGES_MAX} messages and results")));
        }
    }
    chat.messages.pop_if(|last| *last == json!({"role": "assistant", "content": ""}));
    let last =
        chat.messages[start..].last().ok_or_else(|| fields.invalid("messages", "must have at least one message"))?;
    let ending = if last["role"] == "assistant" { Ending::Open } else { Ending::NewTurn };
    chat.tools = tools.choose(fields)?;
    Ok((chat, ending))
}

fn add_block(chat: &mut Messages, tools: &mut ToolSet, role: Role, block: &Fields<'_>) -> Result<(), ApiError> {
    match (role, block.require::<String>("type")?.as_str()) {
        (Role::Assistant, "thinking") => {
            add_text(chat, role, "reasoning_content", &block.require::<String>("thinking")?)
        }
        (Role::Assistant, "tool_use") => {
            if !block.starts_with("input", '{') {
                return Err(block.invalid("input", "must be an object"));
            }
            let (name, input): (String, &RawValue) = (block.require("name")?, block.require("input")?);
            chat.turn("assistant", |_| true);
            chat.add_call(Some(block.require("id")?), &name, input.get(), block.param("input"))?;
        }
        // What Anthropic's own servers have left in a conversation.
        (Role::Assistant, kind)
            if ["redacted_thinking", "server_tool_use"].contains(&kind) || kind.ends_with("_tool_result") => {}
        (Role::User, "tool_result") => {
            chat.add_result(&block.require::<String>("tool_use_id")?, &result(block, tools)?)
        }
        (Role::System, "tool_addition") => add_text(chat, role, "content", &tools.add(&block.require_object("tool")?)?),
        // It stays among the tools, or the whole prompt would change.
        (Role::System, "tool_removal") => {
            let name: String = block.require_object("tool")?.require("name")?;
            add_text(chat, role, "content", &format!("Do not call the function {name} any more."));
        }
        (_, kind) => add_text(chat, role, "content", &text(block, kind)?),
    }
    Ok(())
}

/// Messages in a row with one role are one turn.
fn add_text(chat: &mut Messages, role: Role, field: &str, text: &str) {
    let role = match role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
    };
    match &mut chat.turn(role, |_| true)[field] {
        Value::String(earlier) if !earlier.is_empty() => earlier.extend(["\n", text]),
        absent => *absent = text.into(),
    }
}

fn text(block: &Fields<'_>, kind: &str) -> Result<String, ApiError> {
    match kind {
        "text" => block.require("text"),
        _ => plain_document(block, kind)?.ok_or_else(|| block.invalid("type", "only text is supported here")),
    }
}

fn plain_document(block: &Fields<'_>, kind: &str) -> Result<Option<String>, ApiError> {
    match if kind == "document" { block.object("source")? } else { None } {
        Some(source) if source.require::<String>("type")? == "text" => source.require("data").map(Some),
        _ => Ok(None),
    }
}

fn result(block: &Fields<'_>, tools: &mut ToolSet) -> Result<String, ApiError> {
    let part = |part: &Fields<'_>| match part.require::<String>("type")?.as_str() {
        "text" => part.require("text"),
        "tool_reference" => Ok(tools.load(&part.require::<String>("tool_name")?)),
        kind => Ok(plain_document(part, kind)?.unwrap_or_else(|| NOT_TEXT.into())),
    };
    let content = if block.raw("content").is_some() { block.text("content", part)? } else { String::new() };
    Ok(if block.flag("is_error")? { format!("Error: {content}") } else { content })
}
