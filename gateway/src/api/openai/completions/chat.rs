//! Parses requests to `/v1/chat/completions`.

use serde_json::json;
use standfast_journal::TOP_LOGPROBS_MAX;

use super::CompletionFormat;
use crate::api::chat::{MESSAGES_MAX, Messages};
use crate::api::fields::Fields;
use crate::api::openai::messages::{Role, chat_options, content};
use crate::api::openai::{Endpoint, Format, params, response_format, tools};
use crate::api::reply::ReplyFormat;
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;

pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> {
    let harmless: [(_, &[_]); 6] = [
        ("functions", &["[]"]),
        ("function_call", &[r#""none""#, r#""auto""#]),
        ("modalities", &[r#"["text"]"#]),
        ("echo", &["false"]),
        ("audio", &[]),
        ("web_search_options", &[]),
    ];
    harmless.into_iter().try_for_each(|(name, values)| fields.unsupported(name, values))?;
    let (n, top_logprobs) = (params::n(fields)?, logprobs(fields)?);
    let mut request = messages(fields)?.into_request(chat_options(fields)?, model, response_format::parse(fields)?)?;
    (request.id_prefix, request.options.n, request.options.top_logprobs) = ("chatcmpl-", n, top_logprobs);
    let include_usage = params::parse(fields, model, &mut request)?.include_usage;
    Ok((request, Format::Completion(CompletionFormat { endpoint: Endpoint::Chat, include_usage }).into()))
}

pub fn messages(fields: &Fields<'_>) -> Result<Messages, ApiError> {
    let mut chat = Messages::new("messages", tools::parse(fields)?);
    fields.objects("messages", MESSAGES_MAX)?.try_for_each(|message| add_message(&mut chat, &message?))?;
    Ok(chat)
}

fn logprobs(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.unwrap_or(0)) {
        (true, top) => Ok(Some(top as usize)),
        (false, 0) => Ok(None),
        (false, _) => Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    }
}

fn add_message(chat: &mut Messages, fields: &Fields<'_>) -> Result<(), ApiError> {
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
    if let Some(reasoning) = fields.get::<String>("reasoning_content")?.or(fields.get("reasoning")?) {
        message["reasoning_content"] = reasoning.into();
    }
    chat.messages.push(message);
    for call in fields.objects("tool_calls", usize::MAX)? {
        let call = call?;
        let function = call.require_object("function")?;
        let (name, arguments): (String, String) = (function.require("name")?, function.require("arguments")?);
        chat.add_call(call.get("id")?, &name, &arguments, function.param("arguments"))?;
    }
    Ok(())
}
