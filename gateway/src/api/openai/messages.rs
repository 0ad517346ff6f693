//! Collects the messages of a chat or a response, and renders them with the model's chat template.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use standfast_tokenizer::{Chat, RenderedChat};

use crate::api::fields::Fields;
use crate::api::grammar::AnswerSchema;
use crate::api::tools::Tools;
use crate::engine::{ModelInstance, ParsedRequest};
use crate::error::ApiError;

pub const MESSAGES_MAX: usize = 16_384;
/// The limit for the arguments of all tool calls together. Parsed, they can take seventy times this.
const ARGUMENTS_MAX: ByteSize = ByteSize::kib(512);
const CALLS_MAX: usize = 16_384;
const VARIABLES_MAX: ByteSize = ByteSize::kib(64);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

pub struct Messages {
    /// The field that the messages come from.
    param: &'static str,
    /// In the form that chat templates expect.
    pub messages: Vec<Value>,
    pub tools: Tools,
    calls: usize,
    argument_bytes: usize,
}

impl Messages {
    pub fn new(param: &'static str, tools: Tools) -> Self {
        Self { param, messages: Vec::new(), tools, calls: 0, argument_bytes: 0 }
    }

    /// Adds a call to the last message. `function` has its name and arguments.
    pub fn add_call(&mut self, id: Option<String>, function: &Fields<'_>) -> Result<(), ApiError> {
        let (name, arguments): (String, String) = (function.require("name")?, function.require("arguments")?);
        (self.calls, self.argument_bytes) = (self.calls + 1, self.argument_bytes + arguments.len());
        if self.calls > CALLS_MAX || self.argument_bytes as u64 > ARGUMENTS_MAX.0 {
            let problem = format!("a chat may have {CALLS_MAX} calls, with {ARGUMENTS_MAX} of arguments in all");
            return Err(function.invalid("arguments", problem));
        }
        // The API carries arguments as text, and templates want the object.
        let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.messages.last_mut().expect("the caller has added one")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = json!([call]),
        }
        Ok(())
    }

    pub fn render(&mut self, fields: &Fields<'_>, model: &ModelInstance) -> Result<RenderedChat, ApiError> {
        if self.messages.is_empty() {
            return Err(fields.invalid(self.param, "must have at least one message"));
        }
        fields.unsupported("chat_template", &[])?;
        fields.unsupported("continue_final_message", &["false"])?;
        fields.unsupported("add_special_tokens", &["false"])?;
        fields.unsupported("documents", &["[]"])?;
        fields.limit_size("chat_template_kwargs", VARIABLES_MAX)?;
        let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
        if let Some(name) =
            ["messages", "tools", "add_generation_prompt"].iter().find(|&&name| variables.contains_key(name))
        {
            return Err(fields
                .invalid("chat_template_kwargs", format!("may not set `{name}`, which is a field of the request")));
        }
        let effort = effort(fields)?;
        if let Some(thinks) = fields.get::<bool>("enable_thinking")?.or(effort.as_ref().map(|effort| effort != "none"))
        {
            variables.entry("enable_thinking").or_insert(thinks.into());
        }
        let (messages, tools) = (std::mem::take(&mut self.messages), self.tools.for_template());
        let add_generation_prompt = fields.get("add_generation_prompt")?.unwrap_or(true);
        let chat = Chat { messages, tools, variables, add_generation_prompt, effort };
        model.tokenizer.render_chat(chat).map_err(|error| fields.invalid(self.param, error))
    }

    pub fn into_request(
        mut self,
        fields: &Fields<'_>,
        model: &ModelInstance,
        answer: Option<AnswerSchema>,
    ) -> Result<ParsedRequest, ApiError> {
        let rendered = self.render(fields, model)?;
        crate::api::chat::to_request(&rendered, self.param, self.tools, answer, model)
    }
}

/// How much the model should reason, if the request says so either way.
fn effort(fields: &Fields<'_>) -> Result<Option<String>, ApiError> {
    let reasoning = if fields.starts_with("reasoning", '{') { fields.object("reasoning")? } else { None };
    let nested = reasoning.map(|reasoning| reasoning.get::<String>("effort")).transpose()?.flatten();
    Ok(fields.get::<String>("reasoning_effort")?.or(nested))
}

/// Parses a string, or a list of text parts, which are joined with newlines.
pub fn content(fields: &Fields<'_>, name: &str) -> Result<String, ApiError> {
    if !fields.starts_with(name, '[') {
        return fields.require(name);
    }
    let text = |part: Fields<'_>| match part.require::<String>("type")?.as_str() {
        "text" | "input_text" | "output_text" | "reasoning_text" => part.require::<String>("text"),
        "refusal" => part.require("refusal"),
        _ => Err(part.invalid("type", "only text parts are supported")),
    };
    Ok(fields.objects(name, usize::MAX)?.map(|part| text(part?)).collect::<Result<Vec<_>, _>>()?.join("\n"))
}
