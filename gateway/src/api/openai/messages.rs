//! What the messages of a chat and of a response have in common.

use serde::{Deserialize, Serialize};
use standfast_tokenizer::Ending;

use crate::api::chat::{ChatOptions, NOT_TEXT};
use crate::api::fields::Fields;
use crate::error::ApiError;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

pub fn chat_options(fields: &Fields<'_>) -> Result<ChatOptions, ApiError> {
    fields.unsupported("chat_template", &[])?;
    fields.unsupported("add_special_tokens", &["false"])?;
    fields.unsupported("documents", &["[]"])?;
    let ending = match (fields.flag("continue_final_message")?, fields.get("add_generation_prompt")?) {
        (true, Some(true)) => return Err(fields.invalid("continue_final_message", "excludes `add_generation_prompt`")),
        (true, _) => Ending::Open,
        (false, Some(false)) => Ending::Closed,
        (false, _) => Ending::NewTurn,
    };
    let effort = effort(fields)?;
    let thinks = fields.get::<bool>("enable_thinking")?.or(effort.as_ref().map(|effort| effort != "none"));
    ChatOptions::parse(fields, thinks, effort, ending)
}

/// How much the model should reason, if the request says so either way.
fn effort(fields: &Fields<'_>) -> Result<Option<String>, ApiError> {
    let reasoning = if fields.starts_with("reasoning", '{') { fields.object("reasoning")? } else { None };
    let nested = reasoning.map(|reasoning| reasoning.get::<String>("effort")).transpose()?.flatten();
    Ok(fields.get::<String>("reasoning_effort")?.or(nested))
}

/// Parses a string, or a list of text parts, which are joined with newlines. A tool's `output` may have other parts.
pub fn content(fields: &Fields<'_>, name: &str) -> Result<String, ApiError> {
    fields.text(name, |part| match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" | "reasoning_text" => part.require("text"),
        "refusal" => part.require("refusal"),
        _ if name == "output" => Ok(NOT_TEXT.into()),
        _ => Err(part.invalid("type", "only text parts are supported")),
    })
}
