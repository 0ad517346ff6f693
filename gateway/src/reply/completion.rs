//! The replies of `/v1/chat/completions` and `/v1/completions`.

use std::sync::Arc;

use super::logprobs::Logprobs;
use super::wire::{self, Choice, Content, Envelope, Function, Message, ToolCall};
use super::{Events, Writer, part_id};
use crate::admission::Admission;
use crate::body::{self, Response};
use crate::choice::{Finish, Piece};
use crate::error::ApiError;
use crate::generation::Usage;
use crate::parser::Delta;
use crate::request::{Api, Form};
use crate::state::Model;

pub struct Completion {
    admission: Arc<Admission>,
    model: Arc<Model>,
    /// If the reply is to give them back.
    prompts: Vec<Vec<u32>>,
    /// For each choice: what is still to be sent, and how many calls it has begun.
    parts: Vec<Part>,
    calls: Vec<usize>,
}

/// What one choice carries: a whole reply, or one event's share of it.
#[derive(Default)]
struct Part {
    thoughts: String,
    text: String,
    calls: Vec<ToolCall>,
    tokens: Vec<u32>,
    logprobs: Option<Logprobs>,
    finish: Option<Finish>,
}

impl Completion {
    pub fn new(admission: Arc<Admission>, model: Arc<Model>, is_fresh: bool) -> Result<Self, ApiError> {
        let Admission { places, prompt_lens, form, .. } = &*admission;
        let wanted = places.iter().step_by(form.n).zip(prompt_lens).filter(|_| is_fresh && form.return_token_ids);
        let prompts =
            wanted.map(|(place, &len)| model.desk.journal().tokens(place.slot, 0..len)).collect::<Result<_, _>>()?;
        let (parts, calls) = places.iter().map(|_| (Part::default(), 0)).unzip();
        Ok(Self { admission, model, prompts, parts, calls })
    }

    fn add(&mut self, choice: usize, delta: Delta) {
        let (part, calls, stream) = (&mut self.parts[choice], &mut self.calls[choice], self.admission.form.stream);
        match (delta, part.calls.last_mut()) {
            (Delta::Thoughts(text), _) => part.thoughts += &text,
            (Delta::Content(text), _) => part.text += &text,
            (Delta::Call(name), _) => {
                let id = Some(part_id("call", &self.admission.id, [choice, *calls]));
                let function = Function { name: Some(name), arguments: String::new() };
                part.calls.push(ToolCall { index: stream.then_some(*calls), id, r#type: Some("function"), function });
                *calls += 1;
            }
            (Delta::Arguments(text), Some(call)) => call.function.arguments += &text,
            (Delta::Arguments(arguments), None) => {
                let function = Function { name: None, arguments };
                part.calls.push(ToolCall { index: Some(*calls - 1), id: None, r#type: None, function });
            }
        }
    }

    fn envelope(&self, parts: impl IntoIterator<Item = (usize, Part)>, is_first: bool) -> Envelope<'_> {
        let Form { api, stream, include_usage, return_token_ids, n, .. } = self.admission.form;
        // Each API has them where vLLM puts them.
        let prompt =
            |index: usize, of| self.prompts.get(index / n).map(Vec::as_slice).filter(|_| is_first && api == of);
        let choice = |(index, Part { thoughts, text, calls, tokens, logprobs, finish })| {
            let is_content =
                !text.is_empty() || calls.is_empty() && (!stream || thoughts.is_empty() && finish.is_none());
            let thoughts = Some(thoughts).filter(|thoughts| !thoughts.is_empty());
            let message = |content| Message {
                role: is_first.then_some("assistant"),
                content,
                refusal: (!stream).then_some(()),
                reasoning_content: thoughts.clone(),
                reasoning: thoughts,
                tool_calls: calls,
            };
            Choice {
                index,
                content: match (api, stream) {
                    (Api::Text, _) => Content::Text(text),
                    (_, false) => Content::Message(message(Some(is_content.then_some(text)))),
                    (_, true) => Content::Delta(message(is_content.then_some(Some(text)))),
                },
                logprobs,
                finish_reason: finish,
                token_ids: return_token_ids.then_some(tokens),
                prompt_token_ids: prompt(index, Api::Text),
            }
        };
        Envelope {
            id: &self.admission.id,
            object: match (api, stream) {
                (Api::Text, _) => "text_completion",
                (_, false) => "chat.completion",
                (_, true) => "chat.completion.chunk",
            },
            created: self.admission.created_unix_s,
            model: &self.model.id,
            choices: parts.into_iter().map(choice).collect(),
            usage: include_usage.then_some(None),
            prompt_token_ids: prompt(0, Api::Chat),
        }
    }
}

impl Writer for Completion {
    fn open(&mut self, events: &mut Events) {
        if !events.is_muted && (self.admission.form.api == Api::Chat || self.admission.form.return_token_ids) {
            (0..self.parts.len()).for_each(|index| events.push(None, &self.envelope([(index, Part::default())], true)));
        }
    }

    fn take(&mut self, Piece { choice, token, deltas, score, finish, .. }: Piece, events: &mut Events) {
        let Form { api, stream, return_token_ids, .. } = self.admission.form;
        let says_something = !deltas.is_empty() || score.is_some() || return_token_ids && token.is_some();
        deltas.into_iter().for_each(|delta| self.add(choice, delta));
        let part = &mut self.parts[choice];
        part.tokens.extend(token);
        if let Some(score) = score.filter(|_| !(stream && events.is_muted)) {
            part.logprobs.get_or_insert_with(|| Logprobs::new(api)).push(&self.model.text, &score);
        }
        if !stream {
            part.finish = finish;
            return;
        }
        let parts =
            [says_something.then_some(std::mem::take(part)), finish.map(|_| Part { finish, ..Part::default() })];
        parts.into_iter().flatten().for_each(|part| events.push(None, &self.envelope([(choice, part)], false)));
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        if self.admission.form.include_usage {
            events.push(None, &Envelope { usage: Some(Some(wire::Usage::from(usage))), ..self.envelope([], false) });
        }
        events.text += "data: [DONE]\n\n";
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.push(None, &error.to_json());
    }

    fn whole(mut self: Box<Self>, usage: Usage) -> Response {
        let parts = std::mem::take(&mut self.parts).into_iter().enumerate();
        body::json(&Envelope { usage: Some(Some(usage.into())), ..self.envelope(parts, true) })
    }
}
