//! Writes the replies of `/v1/responses`: a list of items, and the events that build it.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};

use super::conversation::item_id;
use super::custom_input::InputReader;
use super::parser::EchoedParams;
use super::tools::{self, Callee};
use crate::api::ids::part_id;
use crate::api::sse::{EventWriter, Events};
use crate::engine::{Delta, FinishReason, ModelInstance, RequestInfo, TokenOutput, Usage};
use crate::error::ApiError;

pub struct ResponseWriter {
    echoed: Arc<EchoedParams>,
    pub info: Arc<RequestInfo>,
    pub model: Arc<ModelInstance>,
    pub is_stored: bool,
    /// The finished items, and the current one with its text so far.
    output: Vec<Value>,
    current: Option<(Kind, String)>,
    /// Read from the echoed tools at the first call.
    callees: Option<HashMap<String, Callee>>,
    /// While the current item is a custom tool's call.
    input: Option<InputReader>,
    events: usize,
    reasoning_tokens: usize,
    finish: Option<FinishReason>,
}

#[derive(PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call(Callee),
}

#[derive(Serialize)]
struct Snapshot<'a> {
    id: &'a str,
    object: &'static str,
    created_at: u64,
    status: &'static str,
    error: Value,
    incomplete_details: Value,
    model: &'a str,
    output: &'a [Value],
    #[serde(flatten)]
    echoed: &'a EchoedParams,
    store: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Event<'a, T> {
    r#type: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct Whole<'a> {
    response: Snapshot<'a>,
}

impl ResponseWriter {
    pub fn new(echoed: Arc<EchoedParams>, info: Arc<RequestInfo>, model: Arc<ModelInstance>) -> Self {
        Self {
            echoed,
            info,
            model,
            is_stored: false,
            output: Vec::new(),
            current: None,
            callees: None,
            input: None,
            events: 0,
            reasoning_tokens: 0,
            finish: None,
        }
    }

    /// The response as it stands. It has a `usage` at its end.
    pub fn json(&self, usage: Option<Usage>) -> String {
        serde_json::to_string(&self.snapshot(usage)).expect("replies are plain data")
    }

    pub fn queued_json(&self) -> String {
        serde_json::to_string(&Snapshot { status: "queued", ..self.snapshot(None) }).expect("replies are plain data")
    }

    fn add(&mut self, delta: Delta, events: &mut Events) {
        let (kind, text) = match delta {
            Delta::Call(name) => {
                let callee = self.callees.get_or_insert_with(|| tools::callees(&self.echoed.tools))[&name].clone();
                self.input = callee.is_custom.then(InputReader::default);
                return self.begin(Kind::Call(callee), events);
            }
            Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
            Delta::Content(text) => (Some(Kind::Message), text),
            Delta::Arguments(text) => (None, self.input.as_mut().map(|input| input.read(&text)).unwrap_or(text)),
        };
        if text.is_empty() {
            return;
        }
        if let Some(kind) = kind.filter(|kind| self.current.as_ref().is_none_or(|(current, _)| current != kind)) {
            self.begin(kind, events);
        }
        let (kind, mut whole) = self.current.take().expect("arguments follow their call");
        whole += &text;
        self.emit_text(&kind, "delta", || json!({"delta": text}), events);
        self.current = Some((kind, whole));
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) {
        self.end_item("completed", events);
        let item = self.item(&kind, None, "in_progress");
        self.emit("output_item.added", json!({"output_index": self.output.len(), "item": item}), events);
        self.emit_part(&kind, "added", "", events);
        self.current = Some((kind, String::new()));
    }

    fn end_item(&mut self, status: &str, events: &mut Events) {
        let Some((kind, text)) = self.current.take() else { return };
        let fields = || match &kind {
            Kind::Call(Callee { is_custom: true, .. }) => json!({"input": text}),
            Kind::Call(Callee { name, .. }) => json!({"name": name, "arguments": text}),
            Kind::Reasoning | Kind::Message => json!({"text": text}),
        };
        self.emit_text(&kind, "done", fields, events);
        self.emit_part(&kind, "done", &text, events);
        let item = self.item(&kind, Some(&text), status);
        self.emit("output_item.done", json!({"output_index": self.output.len(), "item": item}), events);
        self.output.push(item);
    }

    fn item(&self, kind: &Kind, text: Option<&str>, status: &str) -> Value {
        let (id, content) = (self.id(kind.id_prefix()), Vec::from_iter(text.and_then(|text| kind.part(text))));
        match kind {
            Kind::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": content})
            }
            Kind::Message => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": content})
            }
            Kind::Call(Callee { namespace, name, is_custom }) => {
                let (kind, field) =
                    if *is_custom { ("custom_tool_call", "input") } else { ("function_call", "arguments") };
                let (call_id, text) =
                    (part_id("call", &self.info.id, [0, self.output.len()]), text.unwrap_or_default());
                let mut item =
                    json!({"type": kind, "id": id, "status": status, "call_id": call_id, "name": name, field: text});
                if let Some(namespace) = namespace {
                    item["namespace"] = namespace.as_str().into();
                }
                item
            }
        }
    }

    fn id(&self, prefix: &str) -> String {
        item_id(prefix, &self.info.id, self.output.len())
    }

    fn emit_part(&mut self, kind: &Kind, stage: &str, text: &str, events: &mut Events) {
        if let Some(part) = kind.part(text) {
            let fields = json!({"item_id": self.id(kind.id_prefix()), "output_index": self.output.len(), "content_index": 0, "part": part});
            self.emit(&format!("content_part.{stage}"), fields, events);
        }
    }

    fn emit_text(&mut self, kind: &Kind, stage: &str, fields: impl FnOnce() -> Value, events: &mut Events) {
        if events.is_muted {
            self.events += 1;
            return;
        }
        let mut fields = fields();
        (fields["item_id"], fields["output_index"]) = (self.id(kind.id_prefix()).into(), self.output.len().into());
        let subject = match kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Message => "output_text",
            Kind::Call(Callee { is_custom: true, .. }) => "custom_tool_call_input",
            Kind::Call(_) => "function_call_arguments",
        };
        if !matches!(kind, Kind::Call(_)) {
            fields["content_index"] = 0.into();
        }
        if *kind == Kind::Message {
            fields["logprobs"] = json!([]);
        }
        self.emit(&format!("{subject}.{stage}"), fields, events);
    }

    fn emit(&mut self, name: &str, fields: Value, events: &mut Events) {
        self.write(name, fields, events);
        self.events += 1;
    }

    fn write(&self, name: &str, fields: impl Serialize, events: &mut Events) {
        let name = format!("response.{name}");
        events.push(Some(&name), &Event { r#type: &name, sequence_number: self.events, fields });
    }

    fn snapshot(&self, usage: Option<Usage>) -> Snapshot<'_> {
        let usage = usage.map(|Usage { prompt_tokens, cached_tokens, completion_tokens }| {
            json!({
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
                "output_tokens": completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": prompt_tokens + completion_tokens,
            })
        });
        Snapshot {
            id: &self.info.id,
            object: "response",
            created_at: self.info.created_unix_s,
            status: self.status(),
            error: Value::Null,
            incomplete_details: (self.finish == Some(FinishReason::Length))
                .then(|| json!({"reason": "max_output_tokens"}))
                .into(),
            model: &self.model.id,
            output: &self.output,
            echoed: &self.echoed,
            store: self.is_stored,
            usage,
        }
    }

    fn status(&self) -> &'static str {
        match self.finish {
            None => "in_progress",
            Some(FinishReason::Length) => "incomplete",
            Some(FinishReason::Stop | FinishReason::ToolCalls) => "completed",
        }
    }
}

impl EventWriter for ResponseWriter {
    /// Its last events repeat the whole text.
    const CAN_SKIP: bool = false;

    fn open(&mut self, events: &mut Events) {
        for name in ["created", "in_progress"] {
            self.write(name, Whole { response: self.snapshot(None) }, events);
            self.events += 1;
        }
    }

    fn take(&mut self, output: TokenOutput, events: &mut Events) {
        self.reasoning_tokens += usize::from(output.is_reasoning);
        output.deltas.into_iter().for_each(|delta| self.add(delta, events));
        self.finish = output.finish;
        if self.finish.is_some() {
            if self.current.is_none() {
                self.begin(Kind::Message, events);
            }
            self.end_item(self.status(), events);
        }
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        self.write(self.status(), Whole { response: self.snapshot(Some(usage)) }, events);
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        let error = describe_error(error);
        self.write("failed", Whole { response: Snapshot { status: "failed", error, ..self.snapshot(None) } }, events);
    }
}

pub fn describe_error(error: &ApiError) -> Value {
    json!({"code": "server_error", "message": error.to_string()})
}

impl Kind {
    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Reasoning => "rs",
            Self::Message => "msg",
            Self::Call(Callee { is_custom: true, .. }) => "ctc",
            Self::Call(_) => "fc",
        }
    }

    fn part(&self, text: &str) -> Option<Value> {
        match self {
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            Self::Call(_) => None,
        }
    }
}
