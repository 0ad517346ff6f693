//! From a chat's messages and tools to a request, whichever dialect they came in.

use bytesize::ByteSize;
use serde_json::{Map, Value, json};
use standfast_tokenizer::{CallFormat, Chat, Ending, ReasoningFormat, RenderedChat};

use super::fields::Fields;
use super::grammar::{Answer, Constraints};
use super::prompts;
use super::tools::Tools;
use crate::engine::{ModelInstance, OutputOptions, OutputSyntax, ParsedRequest};
use crate::error::ApiError;

pub const MESSAGES_MAX: usize = 16_384;
/// Stands for an image or a file that a tool has returned. An agent cannot take that out of its history, so a refusal
/// would end its session.
pub const NOT_TEXT: &str = "[This part of the result is not text, and cannot be shown.]";
/// The limit for the arguments of all tool calls together. Parsed, they can take seventy times this.
const ARGUMENTS_MAX: ByteSize = ByteSize::kib(512);
const CALLS_MAX: usize = 16_384;
const VARIABLES_MAX: ByteSize = ByteSize::kib(64);

pub struct Messages {
    /// The field that the messages come from.
    param: &'static str,
    /// In the form that chat templates expect.
    pub messages: Vec<Value>,
    pub tools: Tools,
    calls: usize,
    argument_bytes: usize,
}

/// What a request says about its chat, besides the messages and the tools.
pub struct ChatOptions {
    variables: Map<String, Value>,
    effort: Option<String>,
    ending: Ending,
}

impl Messages {
    pub fn new(param: &'static str, tools: Tools) -> Self {
        Self { param, messages: Vec::new(), tools, calls: 0, argument_bytes: 0 }
    }

    /// Returns the last message if it has this role and `goes_on` accepts it, and otherwise a new one.
    pub fn turn(&mut self, role: &str, goes_on: fn(&Value) -> bool) -> &mut Value {
        if !self.messages.last().is_some_and(|last| last["role"] == role && goes_on(last)) {
            self.messages.push(json!({"role": role, "content": ""}));
        }
        self.messages.last_mut().expect("there is one now")
    }

    /// Adds a call to the last message. `param` is the field that the `arguments` come from.
    pub fn add_call(&mut self, id: Option<String>, name: &str, arguments: &str, param: String) -> Result<(), ApiError> {
        (self.calls, self.argument_bytes) = (self.calls + 1, self.argument_bytes + arguments.len());
        if self.calls > CALLS_MAX || self.argument_bytes as u64 > ARGUMENTS_MAX.0 {
            let problem = format!("a chat may have {CALLS_MAX} calls, with {ARGUMENTS_MAX} of arguments in all");
            return Err(ApiError::invalid(param, problem));
        }
        // Templates want the object.
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| Value::from(arguments));
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.messages.last_mut().expect("the caller has added one")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            absent => *absent = json!([call]),
        }
        Ok(())
    }

    pub fn add_result(&mut self, call_id: &str, text: &str) {
        self.messages.push(json!({"role": "tool", "content": text, "tool_call_id": call_id}));
    }

    pub fn render(&mut self, options: ChatOptions, model: &ModelInstance) -> Result<RenderedChat, ApiError> {
        let ChatOptions { variables, effort, ending } = options;
        let last =
            self.messages.last().ok_or_else(|| ApiError::invalid(self.param, "must have at least one message"))?;
        if ending == Ending::Open && last.get("tool_calls").is_some() {
            return Err(ApiError::invalid(self.param, "ends with a tool call, which needs its result"));
        }
        let (messages, tools) = (std::mem::take(&mut self.messages), self.tools.for_template());
        let chat = Chat { messages, tools, variables, ending, effort };
        model.tokenizer.render_chat(chat).map_err(|error| ApiError::invalid(self.param, error))
    }

    pub fn into_request(
        mut self,
        options: ChatOptions,
        model: &ModelInstance,
        answer: Option<Answer>,
    ) -> Result<ParsedRequest, ApiError> {
        let (chat, param) = (self.render(options, model)?, self.param);
        prompts::check_text_size(&chat.text, param, model)?;
        let tokens = model.tokenizer.encode_chat(&chat).map_err(|error| ApiError::invalid(param, error))?;
        let prompt = prompts::check_fit(prompts::check_tokens(tokens, param, model)?, param, model, 1)?;
        let (syntax, tools) = match chat.calls {
            // The prompt ends inside the final message, which has no further header and which no call can follow.
            CallFormat::Harmony if chat.ending == Ending::Open && self.tools.is_required => {
                return Err(ApiError::invalid("tool_choice", "this model cannot continue a message with a call"));
            }
            CallFormat::Harmony if chat.ending == Ending::Open => Default::default(),
            format => {
                let syntax = OutputSyntax {
                    reasoning: chat.reasoning,
                    reasoning_format: ReasoningFormat::of(format),
                    calls: self.tools.calls(format, answer.is_some()),
                    // A new turn is a text of its own, rather than the prompt's continuation.
                    drops_first_space: chat.ending != Ending::Open && model.tokenizer.adds_prefix_space(),
                    ..OutputSyntax::default()
                };
                (syntax, self.tools)
            }
        };
        let grammar = Constraints { answer, tools }.grammar(&syntax)?;
        let options = OutputOptions { syntax, ..OutputOptions::default() };
        Ok(ParsedRequest { prompt_param: param, prompts: vec![prompt], grammar, options, ..ParsedRequest::default() })
    }
}

impl ChatOptions {
    /// Reads `chat_template_kwargs`, which wins over what `thinks` says.
    pub fn parse(
        fields: &Fields<'_>,
        thinks: Option<bool>,
        effort: Option<String>,
        ending: Ending,
    ) -> Result<Self, ApiError> {
        fields.limit_size("chat_template_kwargs", VARIABLES_MAX)?;
        let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
        if let Some(name) =
            ["messages", "tools", "add_generation_prompt"].iter().find(|&&name| variables.contains_key(name))
        {
            return Err(fields
                .invalid("chat_template_kwargs", format!("may not set `{name}`, which is a field of the request")));
        }
        if let Some(thinks) = thinks {
            variables.entry("enable_thinking").or_insert(thinks.into());
        }
        Ok(Self { variables, effort, ending })
    }
}
