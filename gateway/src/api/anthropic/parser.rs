//! Parses requests to `/v1/messages` and `/v1/messages/count_tokens`.

use serde_json::{Value, json};
use standfast_grammar::rewrite_sets;

use super::messages;
use crate::api::chat::{ChatOptions, Messages};
use crate::api::fields::Fields;
use crate::api::grammar::{Answer, AnswerForm, SCHEMAS_MAX};
use crate::api::reply::ReplyFormat;
use crate::api::{prompts, sampling};
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;

pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> {
    fields.unsupported("mcp_servers", &["[]"])?;
    fields.unsupported("container", &[])?;
    let max_tokens = fields.within("max_tokens", 1..=i64::MAX)?.ok_or_else(|| ApiError::missing("max_tokens"))?;
    let (chat, options) = chat(fields)?;
    let mut request = chat.into_request(options, model, answer(fields)?)?;
    (request.id_prefix, request.max_tokens_cap) = ("msg_", Some(max_tokens as usize));
    request.options.stream = fields.flag("stream")?;
    request.options.stops = sampling::stops(fields, "stop_sequences")?.into();
    request.base = sampling::parse(fields, model)?;
    Ok((request, ReplyFormat::Anthropic))
}

pub fn count_tokens(fields: &Fields<'_>, model: &ModelInstance) -> Result<Value, ApiError> {
    let (mut chat, options) = chat(fields)?;
    let chat = chat.render(options, model)?;
    prompts::check_countable(&chat.text, "messages", model)?;
    let tokens = model.tokenizer.encode_chat(&chat).map_err(|error| fields.invalid("messages", error))?;
    Ok(json!({"input_tokens": tokens.len()}))
}

fn chat(fields: &Fields<'_>) -> Result<(Messages, ChatOptions), ApiError> {
    let (chat, ending) = messages::parse(fields)?;
    let thinking = fields.object("thinking")?.map(|thinking| thinking.require::<String>("type")).transpose()?;
    let effort = fields.object("output_config")?.map(|config| config.get("effort")).transpose()?.flatten();
    let thinks = thinking.is_some_and(|kind| kind != "disabled");
    Ok((chat, ChatOptions::parse(fields, Some(thinks), effort, ending)?))
}

fn answer(fields: &Fields<'_>) -> Result<Option<Answer>, ApiError> {
    ["output_config", "output_format"].into_iter().try_for_each(|name| fields.limit_size(name, SCHEMAS_MAX))?;
    let nested = fields.object("output_config")?.map(|config| config.object("format")).transpose()?.flatten();
    let (param, format) = match (nested, fields.object("output_format")?) {
        (Some(format), _) => ("output_config.format", format),
        (_, Some(format)) => ("output_format", format),
        (None, None) => return Ok(None),
    };
    if format.require::<String>("type")? != "json_schema" {
        return Err(format.invalid("type", "must be json_schema"));
    }
    Ok(Some(Answer { param, form: AnswerForm::Json(rewrite_sets(format.require("schema")?, true)) }))
}
