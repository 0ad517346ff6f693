//! Writes the streamed replies of `/v1/chat/completions` and `/v1/completions`.

use std::mem;
use std::sync::Arc;

use super::CompletionFormat;
use super::logprobs::Logprobs;
use super::types::{self, ChunkChoice, Content, Envelope, Function, Message, ToolCall};
use crate::api::ids::part_id;
use crate::api::openai::Endpoint;
use crate::api::openai::error::error_body;
use crate::api::sse::{EventWriter, Events};
use crate::engine::{
    Delta, FinishReason, ModelInstance, OutputOptions, RequestInfo, TokenLogprobs, TokenOutput, Usage,
};
use crate::error::ApiError;

pub struct ChunkWriter {
    format: CompletionFormat,
    info: Arc<RequestInfo>,
    model: Arc<ModelInstance>,
    /// The prompts' token ids, if the first events must return them.
    prompts: Vec<Vec<u32>>,
    /// For each choice, how many calls it has begun.
    calls: Vec<usize>,
}

/// What one choice carries: a whole reply, or one event's share of it.
#[derive(Default)]
pub struct Part {
    reasoning: String,
    text: String,
    calls: Vec<ToolCall>,
    /// The number of tool calls begun, including those of earlier events.
    calls_begun: usize,
    pub tokens: Vec<u32>,
    logprobs: Option<TokenLogprobs>,
    pub finish: Option<FinishReason>,
}

impl ChunkWriter {
    pub fn new(
        format: CompletionFormat,
        info: Arc<RequestInfo>,
        model: Arc<ModelInstance>,
        is_fresh: bool,
    ) -> Result<Self, ApiError> {
        let RequestInfo { slot_refs, prompt_lens, options, .. } = &*info;
        let wanted =
            slot_refs.iter().step_by(options.n).zip(prompt_lens).filter(|_| is_fresh && options.return_token_ids);
        let prompts =
            wanted.map(|(slot_ref, &len)| model.journal().tokens(slot_ref.slot, 0..len)).collect::<Result<_, _>>()?;
        let calls = vec![0; slot_refs.len()];
        Ok(Self { format, info, model, prompts, calls })
    }

    fn envelope(&self, part: Option<(usize, Part)>, is_first: bool) -> Envelope<'_> {
        let (CompletionFormat { endpoint, include_usage }, OutputOptions { stream, return_token_ids, n, .. }) =
            (self.format, &self.info.options);
        // Each endpoint has the prompt's token ids where vLLM puts them.
        let prompt =
            |index: usize, of| self.prompts.get(index / n).map(Vec::as_slice).filter(|_| is_first && endpoint == of);
        let choice = |(index, mut part): (usize, Part)| ChunkChoice {
            index,
            content: part.take_content(endpoint, *stream, is_first),
            logprobs: part.logprobs.map(|logprobs| Logprobs { endpoint, tokenizer: &self.model.tokenizer, logprobs }),
            finish_reason: part.finish,
            token_ids: return_token_ids.then_some(part.tokens),
            prompt_token_ids: prompt(index, Endpoint::Text),
        };
        Envelope {
            id: &self.info.id,
            object: if endpoint == Endpoint::Text { "text_completion" } else { "chat.completion.chunk" },
            created: self.info.created_unix_s,
            model: &self.model.id,
            choices: part.into_iter().map(choice).collect(),
            usage: include_usage.then_some(None),
            prompt_token_ids: prompt(0, Endpoint::Chat),
        }
    }
}

impl Part {
    pub fn add(&mut self, delta: Delta, info: &RequestInfo, choice: usize) {
        match (delta, self.calls.last_mut()) {
            (Delta::Reasoning(text), _) => self.reasoning += &text,
            (Delta::Content(text), _) => self.text += &text,
            (Delta::Call(name), _) => {
                let id = Some(part_id("call", &info.id, [choice, self.calls_begun]));
                let index = info.options.stream.then_some(self.calls_begun);
                let function = Function { name: Some(name), arguments: String::new() };
                self.calls.push(ToolCall { index, id, r#type: Some("function"), function });
                self.calls_begun += 1;
            }
            (Delta::Arguments(text), Some(call)) => call.function.arguments += &text,
            (Delta::Arguments(arguments), None) => {
                let function = Function { name: None, arguments };
                self.calls.push(ToolCall { index: Some(self.calls_begun - 1), id: None, r#type: None, function });
            }
        }
    }

    pub fn take_content(&mut self, endpoint: Endpoint, stream: bool, is_first: bool) -> Content {
        let (reasoning, text, calls) =
            (mem::take(&mut self.reasoning), mem::take(&mut self.text), mem::take(&mut self.calls));
        let is_content =
            !text.is_empty() || calls.is_empty() && (!stream || reasoning.is_empty() && self.finish.is_none());
        let reasoning = Some(reasoning).filter(|reasoning| !reasoning.is_empty());
        let message = |content| Message {
            role: is_first.then_some("assistant"),
            content,
            refusal: (!stream).then_some(()),
            reasoning_content: reasoning.clone(),
            reasoning,
            tool_calls: calls,
        };
        match (endpoint, stream) {
            (Endpoint::Text, _) => Content::Text(text),
            (_, false) => Content::Message(message(Some(is_content.then_some(text)))),
            (_, true) => Content::Delta(message(is_content.then_some(Some(text)))),
        }
    }
}

impl EventWriter for ChunkWriter {
    const CAN_SKIP: bool = true;

    fn open(&mut self, events: &mut Events) {
        if !events.is_muted && (self.format.endpoint == Endpoint::Chat || self.info.options.return_token_ids) {
            for index in 0..self.calls.len() {
                events.push(None, &self.envelope(Some((index, Part::default())), true));
            }
        }
        self.prompts = Vec::new();
    }

    fn take(&mut self, TokenOutput { choice, token, deltas, logprobs, finish, .. }: TokenOutput, events: &mut Events) {
        let says_something =
            !deltas.is_empty() || logprobs.is_some() || self.info.options.return_token_ids && token.is_some();
        let (calls_begun, tokens) = (self.calls[choice], Vec::from_iter(token));
        let mut part = Part { calls_begun, tokens, logprobs, ..Part::default() };
        deltas.into_iter().for_each(|delta| part.add(delta, &self.info, choice));
        self.calls[choice] = part.calls_begun;
        let parts = [says_something.then_some(part), finish.map(|_| Part { finish, ..Part::default() })];
        parts.into_iter().flatten().for_each(|part| events.push(None, &self.envelope(Some((choice, part)), false)));
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        if self.format.include_usage {
            events.push(None, &Envelope { usage: Some(Some(types::Usage::from(usage))), ..self.envelope(None, false) });
        }
        events.text += "data: [DONE]\n\n";
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.push(None, &error_body(error));
    }
}
