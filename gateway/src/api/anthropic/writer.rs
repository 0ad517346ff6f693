//! Writes a message: a list of content blocks, or the events that build it.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::error::error_body;
use crate::api::body;
use crate::api::ids::part_id;
use crate::api::sse::{EventWriter, Events};
use crate::engine::{Delta, FinishReason, ModelInstance, RequestInfo, TokenOutput, Usage};
use crate::error::ApiError;
use crate::transport::Response;

pub struct MessageWriter {
    info: Arc<RequestInfo>,
    model: Arc<ModelInstance>,
    /// What is known before the first token.
    first_usage: Usage,
    /// Each with its text, unless that is streamed. The last one is open until the reply ends.
    blocks: Vec<(Kind, String)>,
    finish: Option<FinishReason>,
    stop_string: Option<String>,
}

#[derive(PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse(String),
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block<'a> {
    Thinking { thinking: &'a str, signature: String },
    Text { text: &'a str },
    ToolUse { id: String, name: &'a str, input: &'a RawValue },
}

#[derive(Serialize)]
struct Message<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    content: Vec<Block<'a>>,
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
    usage: Value,
}

impl MessageWriter {
    pub fn new(info: Arc<RequestInfo>, model: Arc<ModelInstance>, first_usage: Usage) -> Self {
        Self { info, model, first_usage, blocks: Vec::new(), finish: None, stop_string: None }
    }

    /// The reply to a request that is not streamed.
    pub fn whole(&self, usage: Usage) -> Response {
        body::json(&self.message(usage))
    }

    fn add(&mut self, delta: Delta, events: &mut Events) {
        let (kind, text, [delta_type, field]) = match delta {
            Delta::Call(name) => return self.begin(Kind::ToolUse(name), events),
            Delta::Reasoning(text) => (Some(Kind::Thinking), text, ["thinking_delta", "thinking"]),
            Delta::Content(text) => (Some(Kind::Text), text, ["text_delta", "text"]),
            Delta::Arguments(text) => (None, text, ["input_json_delta", "partial_json"]),
        };
        if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|(current, _)| current != kind)) {
            self.begin(kind, events);
        }
        if !self.info.options.stream {
            self.blocks.last_mut().expect("arguments follow their call").1 += &text;
        } else if !events.is_muted {
            self.emit_delta(json!({"type": delta_type, field: text}), events);
        }
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) {
        self.end_block(events);
        let index = self.blocks.len();
        self.blocks.push((kind, String::new()));
        emit(json!({"type": "content_block_start", "index": index, "content_block": self.block(index)}), events);
    }

    fn end_block(&self, events: &mut Events) {
        let Some((kind, _)) = self.blocks.last() else { return };
        let index = self.blocks.len() - 1;
        if *kind == Kind::Thinking {
            self.emit_delta(json!({"type": "signature_delta", "signature": self.signature(index)}), events);
        }
        emit(json!({"type": "content_block_stop", "index": index}), events);
    }

    fn emit_delta(&self, delta: Value, events: &mut Events) {
        emit(json!({"type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta}), events);
    }

    /// In a stream, this is the block as it begins.
    fn block(&self, index: usize) -> Block<'_> {
        match &self.blocks[index] {
            (Kind::Thinking, thinking) => {
                let signature = if self.info.options.stream { String::new() } else { self.signature(index) };
                Block::Thinking { thinking, signature }
            }
            (Kind::Text, text) => Block::Text { text },
            (Kind::ToolUse(name), arguments) => {
                let input =
                    serde_json::from_str(arguments).or_else(|_| serde_json::from_str("{}")).expect("that is JSON");
                Block::ToolUse { id: part_id("toolu", &self.info.id, [0, index]), name, input }
            }
        }
    }

    /// It is never checked, but clients send back only the thinking that has one.
    fn signature(&self, index: usize) -> String {
        part_id("sig", &self.info.id, [0, index])
    }

    fn message(&self, usage: Usage) -> Message<'_> {
        Message {
            id: &self.info.id,
            r#type: "message",
            role: "assistant",
            model: &self.model.id,
            content: (0..self.blocks.len()).map(|index| self.block(index)).collect(),
            stop_reason: self.stop_reason(usage),
            stop_sequence: self.stop_string.as_deref(),
            usage: describe(usage),
        }
    }

    fn stop_reason(&self, usage: Usage) -> Option<&'static str> {
        let fills_context = usage.prompt_tokens + usage.completion_tokens >= self.model.context();
        Some(match self.finish? {
            _ if self.stop_string.is_some() => "stop_sequence",
            FinishReason::Stop => "end_turn",
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length if fills_context => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
        })
    }
}

impl EventWriter for MessageWriter {
    /// It must count the blocks.
    const CAN_SKIP: bool = false;

    fn open(&mut self, events: &mut Events) {
        emit(json!({"type": "message_start", "message": self.message(self.first_usage)}), events);
    }

    fn take(&mut self, output: TokenOutput, events: &mut Events) {
        output.deltas.into_iter().for_each(|delta| self.add(delta, events));
        (self.finish, self.stop_string) = (output.finish, output.stop_string);
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.end_block(events);
        let delta = json!({"stop_reason": self.stop_reason(usage), "stop_sequence": self.stop_string});
        emit(json!({"type": "message_delta", "delta": delta, "usage": describe(usage)}), events);
        emit(json!({"type": "message_stop"}), events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        emit(error_body(error), events);
    }
}

fn emit(event: Value, events: &mut Events) {
    events.push(event["type"].as_str(), &event);
}

/// Here the input tokens leave out the cached ones.
fn describe(Usage { prompt_tokens, cached_tokens, completion_tokens }: Usage) -> Value {
    json!({
        "input_tokens": prompt_tokens.saturating_sub(cached_tokens),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": completion_tokens,
    })
}
