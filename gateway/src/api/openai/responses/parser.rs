//! Parses requests to `/v1/responses`.

use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::input::add_item;
use super::{ResponseFormat, tools};
use crate::api::chat::{MESSAGES_MAX, Messages};
use crate::api::fields::Fields;
use crate::api::grammar;
use crate::api::openai::messages::chat_options;
use crate::api::openai::{Endpoint, Format, params, response_format};
use crate::api::reply::ReplyFormat;
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;

pub const ID_PREFIX: &str = "resp_";
const METADATA_MAX: ByteSize = ByteSize::kib(64);

/// The request's fields that a response repeats. Schemas are kept as text, so that a deep one cannot exceed the JSON
/// depth limit when this is read back from the connection's log.
#[derive(Serialize, Deserialize)]
pub struct EchoedParams {
    background: bool,
    instructions: Option<String>,
    max_output_tokens: Option<i64>,
    metadata: Box<RawValue>,
    parallel_tool_calls: bool,
    previous_response_id: Option<String>,
    temperature: f64,
    text: Box<RawValue>,
    tool_choice: Box<RawValue>,
    pub tools: Box<RawValue>,
    top_p: f64,
}

/// For a request that neither uses stored responses nor becomes one.
pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> {
    fields.unsupported("previous_response_id", &[])?;
    fields.unsupported("background", &["false"])?;
    let (request, echoed) = parse_resolved(fields, model)?;
    Ok((request, Format::Responses(Arc::new(ResponseFormat { echoed, storage: None })).into()))
}

/// `input` must have the whole conversation.
pub fn parse_resolved(
    fields: &Fields<'_>,
    model: &ModelInstance,
) -> Result<(ParsedRequest, Arc<EchoedParams>), ApiError> {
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
        background: fields.flag("background")?,
        instructions,
        max_output_tokens: fields.get("max_output_tokens")?,
        metadata: raw(fields.get::<Map<_, _>>("metadata")?.unwrap_or_default().into()),
        parallel_tool_calls: fields.get("parallel_tool_calls")?.unwrap_or(true),
        previous_response_id: fields.get("previous_response_id")?,
        temperature: fields.get("temperature")?.or(model.tokenizer.sampling.temperature).unwrap_or(1.0),
        text: raw(fields.get("text")?.filter(|_| format.is_some()).unwrap_or(json!({"format": {"type": "text"}}))),
        tool_choice: raw(fields.get("tool_choice")?.unwrap_or("auto".into())),
        tools: raw(echoed_tools),
        top_p: fields.get("top_p")?.or(model.tokenizer.sampling.top_p).unwrap_or(1.0),
    };
    let mut request =
        ParsedRequest { id_prefix: ID_PREFIX, ..chat.into_request(chat_options(fields)?, model, answer)? };
    fields.unsupported("prompt_logprobs", &[])?;
    params::parse(fields, model, &mut request)?;
    // This endpoint's reply has no field for token ids.
    request.options.return_token_ids = false;
    Ok((request, Arc::new(echoed)))
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    if fields.raw("conversation").is_some() {
        return Err(fields.invalid("conversation", "is not supported; use `previous_response_id`"));
    }
    if fields.get::<Vec<String>>("include")?.iter().flatten().any(|name| name == "message.output_text.logprobs") {
        return Err(fields.invalid("include", "log-probabilities are not supported here; use /v1/chat/completions"));
    }
    let harmless: [(_, &[_]); 5] = [
        ("prompt", &[]),
        ("truncation", &[r#""disabled""#]),
        ("top_logprobs", &["0"]),
        ("context_management", &["[]"]),
        ("max_tool_calls", &[]),
    ];
    harmless.into_iter().try_for_each(|(name, values)| fields.unsupported(name, values))
}
