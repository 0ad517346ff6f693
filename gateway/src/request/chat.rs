//! The fields of `/v1/chat/completions`.

use serde_json::json;
use standfast_journal::TOP_LOGPROBS_MAX;

use super::choices::{self, Wish};
use super::conversation::{Conversation, MESSAGES_MAX, Role, content};
use super::tools::Tools;
use super::{Api, Fields, Form, grammar};
use crate::error::ApiError;
use crate::state::Model;

pub fn parse(fields: &Fields<'_>, model: &Model) -> Result<Wish, ApiError> {
    let harmless: [(_, &[_]); 6] = [
        ("functions", &["[]"]),
        ("function_call", &[r#""none""#, r#""auto""#]),
        ("modalities", &[r#"["text"]"#]),
        ("echo", &["false"]),
        ("audio", &[]),
        ("web_search_options", &[]),
    ];
    harmless.into_iter().try_for_each(|(name, values)| fields.unsupported(name, values))?;
    let form = Form { api: Api::Chat, n: choices::n(fields)?, top_logprobs: logprobs(fields)?, ..Form::default() };
    conversation(fields)?.into_wish(fields, model, grammar::response_format(fields)?, form)
}

pub fn conversation(fields: &Fields<'_>) -> Result<Conversation, ApiError> {
    let mut conversation = Conversation::new("messages", Tools::parse(fields, Api::Chat)?);
    fields.objects("messages", MESSAGES_MAX)?.try_for_each(|message| add_message(&mut conversation, &message?))?;
    Ok(conversation)
}

fn logprobs(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.unwrap_or(0)) {
        (true, top) => Ok(Some(top as usize)),
        (false, 0) => Ok(None),
        (false, _) => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    }
}

fn add_message(conversation: &mut Conversation, fields: &Fields<'_>) -> Result<(), ApiError> {
    let role: Role = fields.require("role")?;
    fields.unsupported("audio", &[])?;
    let is_absent = role == Role::Assistant && fields.raw("content").is_none();
    let mut message =
        json!({"role": role, "content": if is_absent { String::new() } else { content(fields, "content")? }});
    for name in ["name", "tool_call_id"] {
        if let Some(text) = fields.get::<String>(name)? {
            message[name] = text.into();
        }
    }
    if let Some(thoughts) = fields.get::<String>("reasoning_content")?.or(fields.get("reasoning")?) {
        message["reasoning_content"] = thoughts.into();
    }
    conversation.messages.push(message);
    for call in fields.objects("tool_calls", usize::MAX)? {
        let call = call?;
        conversation.add_call(call.get("id")?, &call.require_object("function")?)?;
    }
    Ok(())
}
