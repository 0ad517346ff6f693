//! Parses requests to `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::input::add_item;
use super::tools;
use crate::api::chat::{MESSAGES_MAX, Messages};
use crate::api::fields::Fields;
use crate::api::grammar;
use crate::api::openai::messages::chat_options;
use crate::api::openai::{Endpoint, Format, params, response_format};
use crate::api::reply::ReplyFormat;
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;

const METADATA_MAX: ByteSize = ByteSize::kib(64);

/// The request's fields that a response repeats. Schemas are kept as text, so that a deep one cannot exceed the JSON
/// depth limit when this is read back from the connection's log.
#[derive(Serialize, Deserialize)]
pub struct EchoedParams {
    instructions: Option<String>,
    max_output_tokens: Option<i64>,
    metadata: Box<RawValue>,
    parallel_tool_calls: bool,
    temperature: f64,
    text: Box<RawValue>,
    tool_choice: Box<RawValue>,
    pub tools: Box<RawValue>,
    top_p: f64,
}

pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> {
    refuse_unsupported(fields)?;
    let (tools, echoed_tools) = tools::parse(fields)?;
    let mut chat = Messages::new("input", tools);
    let instructions = fields.get::<String>("instructions")?;
    chat.messages.extend(instructions.iter().map(|text| json!({"role": "system", "content": text})));
    if fields.starts_with("input", '[') {
        fields.objects("input", MESSAGES_MAX)?.try_for_each(|item| add_item(&mut chat, &item?))?;
    } else {
        chat.messages.push(json!({"role": "user", "content": fields.require::<String>("input")?}));
    }
    fields.limit_size("text", grammar::SCHEMAS_MAX)?;
    let format = fields.object("text")?.map(|text| text.object("format")).transpose()?.flatten();
    let answer = response_format::parse_with(fields, format.as_ref(), Endpoint::Responses)?;

    fields.limit_size("metadata", METADATA_MAX)?;
    let raw = |value: Value| to_raw_value(&value).expect("a value is valid JSON");
    let echoed = EchoedParams {
        instructions,
        max_output_tokens: fields.get("max_output_tokens")?,
        metadata: raw(fields.get::<Map<_, _>>("metadata")?.unwrap_or_default().into()),
        parallel_tool_calls: fields.get("parallel_tool_calls")?.unwrap_or(true),
        temperature: fields.get("temperature")?.or(model.tokenizer.sampling.temperature).unwrap_or(1.0),
        text: raw(fields.get("text")?.filter(|_| format.is_some()).unwrap_or(json!({"format": {"type": "text"}}))),
        tool_choice: raw(fields.get("tool_choice")?.unwrap_or("auto".into())),
        tools: raw(echoed_tools),
        top_p: fields.get("top_p")?.or(model.tokenizer.sampling.top_p).unwrap_or(1.0),
    };
    let mut request = ParsedRequest { id_prefix: "resp_", ..chat.into_request(chat_options(fields)?, model, answer)? };
    params::parse(fields, model, &mut request)?;
    // This endpoint's reply has no field for token ids.
    request.options.return_token_ids = false;
    Ok((request, Format::Responses(Arc::new(echoed)).into()))
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    if let Some(name) =
        ["previous_response_id", "conversation", "prompt"].into_iter().find(|name| fields.raw(name).is_some())
    {
        return Err(
            fields.invalid(name, "is not supported, since nothing is stored; send the whole conversation as `input`")
        );
    }
    if fields.get::<Vec<String>>("include")?.iter().flatten().any(|name| name == "message.output_text.logprobs") {
        return Err(fields.invalid("include", "log-probabilities are not supported here; use /v1/chat/completions"));
    }
    let harmless: [(_, &[_]); 5] = [
        ("background", &["false"]),
        ("truncation", &[r#""disabled""#]),
        ("top_logprobs", &["0"]),
        ("context_management", &["[]"]),
        ("max_tool_calls", &[]),
    ];
    harmless.into_iter().try_for_each(|(name, values)| fields.unsupported(name, values))
}
