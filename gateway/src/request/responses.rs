//! The fields of `/v1/responses`. Nothing is stored, so each request brings its whole conversation.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::choices::Wish;
use super::conversation::{Conversation, MESSAGES_MAX, Role, content};
use super::tools::Tools;
use super::{Api, Fields, Form, grammar};
use crate::error::ApiError;
use crate::state::Model;

const METADATA_MAX: ByteSize = ByteSize::kib(64);

/// The request's fields that a response repeats. Schemas stay text, so that their depth does not add to this record's.
#[derive(Serialize, Deserialize)]
pub struct Recap {
    instructions: Option<String>,
    max_output_tokens: Option<i64>,
    metadata: Box<RawValue>,
    parallel_tool_calls: bool,
    temperature: f64,
    text: Box<RawValue>,
    tool_choice: Box<RawValue>,
    tools: Box<RawValue>,
    top_p: f64,
}

pub fn parse(fields: &Fields<'_>, model: &Model) -> Result<Wish, ApiError> {
    refuse_unsupported(fields)?;
    let mut conversation = Conversation::new("input", Tools::parse(fields, Api::Responses)?);
    let instructions = fields.get::<String>("instructions")?;
    conversation.messages.extend(instructions.iter().map(|text| json!({"role": "system", "content": text})));
    if fields.starts_with("input", '[') {
        fields.objects("input", MESSAGES_MAX)?.try_for_each(|item| add_item(&mut conversation, &item?))?;
    } else {
        conversation.messages.push(json!({"role": "user", "content": fields.require::<String>("input")?}));
    }
    fields.limit_size("text", grammar::SCHEMAS_MAX)?;
    let format = fields.object("text")?.map(|text| text.object("format")).transpose()?.flatten();
    let answer = format.as_ref().map(|format| grammar::answer(format, Api::Responses)).transpose()?.flatten();

    fields.limit_size("metadata", METADATA_MAX)?;
    let raw = |value: Value| to_raw_value(&value).expect("a value is valid JSON");
    let recap = Recap {
        instructions,
        max_output_tokens: fields.get("max_output_tokens")?,
        metadata: raw(fields.get::<Map<_, _>>("metadata")?.unwrap_or_default().into()),
        parallel_tool_calls: fields.get("parallel_tool_calls")?.unwrap_or(true),
        temperature: fields.get("temperature")?.or(model.text.sampling.temperature).unwrap_or(1.0),
        text: raw(fields.get("text")?.filter(|_| format.is_some()).unwrap_or(json!({"format": {"type": "text"}}))),
        tool_choice: raw(fields.get("tool_choice")?.unwrap_or("auto".into())),
        tools: raw(conversation.tools.for_response()),
        top_p: fields.get("top_p")?.or(model.text.sampling.top_p).unwrap_or(1.0),
    };
    let form = Form { api: Api::Responses, n: 1, recap: Some(Box::new(recap)), ..Form::default() };
    conversation.into_wish(fields, model, answer, form)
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

fn add_item(conversation: &mut Conversation, item: &Fields<'_>) -> Result<(), ApiError> {
    let messages = &mut conversation.messages;
    match item.get::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match (item.require("role")?, content(item, "content")?) {
            (Role::Assistant, text) => {
                turn(messages, |turn| turn["content"] == "" && turn.get("tool_calls").is_none())["content"] =
                    text.into()
            }
            (role, text) => messages.push(json!({"role": role, "content": text})),
        },
        "reasoning" if item.raw("content").is_none() => {}
        "reasoning" => turn(messages, |_| false)["reasoning_content"] = content(item, "content")?.into(),
        "function_call" => {
            turn(messages, |_| true);
            conversation.add_call(item.get("call_id")?, item)?;
        }
        "function_call_output" => {
            messages.push(json!({"role": "tool", "content": content(item, "output")?, "tool_call_id": item.require::<String>("call_id")?}));
        }
        _ => return Err(item.invalid("type", "must be message, reasoning, function_call or function_call_output")),
    }
    Ok(())
}

/// One turn of the assistant comes as several items. This is its message, if that `goes_on`, or else a new one.
fn turn(messages: &mut Vec<Value>, goes_on: fn(&Value) -> bool) -> &mut Value {
    if !messages.last().is_some_and(|last| last["role"] == "assistant" && goes_on(last)) {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    messages.last_mut().expect("there is one now")
}
