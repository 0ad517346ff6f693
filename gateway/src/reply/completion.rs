//! The events of `/v1/chat/completions` and `/v1/completions`.

use std::mem;
use std::sync::Arc;

use super::logprobs::Logprobs;
use super::wire::{self, Choice, Content, Envelope, Function, Message, ToolCall};
use super::{Events, Writer, part_id};
use crate::admission::Admission;
use crate::choice::{Finish, Piece, Score};
use crate::error::ApiError;
use crate::generation::Usage;
use crate::parser::Delta;
use crate::request::{Api, Form};
use crate::state::Model;

pub struct Completion {
    admission: Arc<Admission>,
    model: Arc<Model>,
    /// If the first events are to give them back.
    prompts: Vec<Vec<u32>>,
    /// For each choice, how many calls it has begun.
    calls: Vec<usize>,
}

/// What one choice carries: a whole reply, or one event's share of it.
#[derive(Default)]
pub struct Part {
    thoughts: String,
    text: String,
    calls: Vec<ToolCall>,
    /// With those of earlier events.
    calls_begun: usize,
    pub tokens: Vec<u32>,
    score: Option<Score>,
    pub finish: Option<Finish>,
}

impl Completion {
    pub fn new(admission: Arc<Admission>, model: Arc<Model>, is_fresh: bool) -> Result<Self, ApiError> {
        let Admission { places, prompt_lens, form, .. } = &*admission;
        let wanted = places.iter().step_by(form.n).zip(prompt_lens).filter(|_| is_fresh && form.return_token_ids);
        let prompts =
            wanted.map(|(place, &len)| model.desk.journal().tokens(place.slot, 0..len)).collect::<Result<_, _>>()?;
        let calls = vec![0; places.len()];
        Ok(Self { admission, model, prompts, calls })
    }

    fn envelope(&self, part: Option<(usize, Part)>, is_first: bool) -> Envelope<'_> {
        let form @ &Form { api, include_usage, return_token_ids, n, .. } = &self.admission.form;
        // Each API has them where vLLM puts them.
        let prompt =
            |index: usize, of| self.prompts.get(index / n).map(Vec::as_slice).filter(|_| is_first && api == of);
        let choice = |(index, mut part): (usize, Part)| Choice {
            index,
            content: part.take_content(form, is_first),
            logprobs: part.score.map(|score| Logprobs { api, text: &self.model.text, score }),
            finish_reason: part.finish,
            token_ids: return_token_ids.then_some(part.tokens),
            prompt_token_ids: prompt(index, Api::Text),
        };
        Envelope {
            id: &self.admission.id,
            object: if api == Api::Text { "text_completion" } else { "chat.completion.chunk" },
            created: self.admission.created_unix_s,
            model: &self.model.id,
            choices: part.into_iter().map(choice).collect(),
            usage: include_usage.then_some(None),
            prompt_token_ids: prompt(0, Api::Chat),
        }
    }
}

impl Part {
    pub fn add(&mut self, delta: Delta, admission: &Admission, choice: usize) {
        match (delta, self.calls.last_mut()) {
            (Delta::Thoughts(text), _) => self.thoughts += &text,
            (Delta::Content(text), _) => self.text += &text,
            (Delta::Call(name), _) => {
                let id = Some(part_id("call", &admission.id, [choice, self.calls_begun]));
                let index = admission.form.stream.then_some(self.calls_begun);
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

    pub fn take_content(&mut self, &Form { api, stream, .. }: &Form, is_first: bool) -> Content {
        let (thoughts, text, calls) =
            (mem::take(&mut self.thoughts), mem::take(&mut self.text), mem::take(&mut self.calls));
        let is_content =
            !text.is_empty() || calls.is_empty() && (!stream || thoughts.is_empty() && self.finish.is_none());
        let thoughts = Some(thoughts).filter(|thoughts| !thoughts.is_empty());
        let message = |content| Message {
            role: is_first.then_some("assistant"),
            content,
            refusal: (!stream).then_some(()),
            reasoning_content: thoughts.clone(),
            reasoning: thoughts,
            tool_calls: calls,
        };
        match (api, stream) {
            (Api::Text, _) => Content::Text(text),
            (_, false) => Content::Message(message(Some(is_content.then_some(text)))),
            (_, true) => Content::Delta(message(is_content.then_some(Some(text)))),
        }
    }
}

impl Writer for Completion {
    fn open(&mut self, events: &mut Events) {
        if !events.is_muted && (self.admission.form.api == Api::Chat || self.admission.form.return_token_ids) {
            for index in 0..self.calls.len() {
                events.push(None, &self.envelope(Some((index, Part::default())), true));
            }
        }
        self.prompts = Vec::new();
    }

    fn take(&mut self, Piece { choice, token, deltas, score, finish, .. }: Piece, events: &mut Events) {
        let says_something =
            !deltas.is_empty() || score.is_some() || self.admission.form.return_token_ids && token.is_some();
        let (calls_begun, tokens) = (self.calls[choice], Vec::from_iter(token));
        let mut part = Part { calls_begun, tokens, score, ..Part::default() };
        deltas.into_iter().for_each(|delta| part.add(delta, &self.admission, choice));
        self.calls[choice] = part.calls_begun;
        let parts = [says_something.then_some(part), finish.map(|_| Part { finish, ..Part::default() })];
        parts.into_iter().flatten().for_each(|part| events.push(None, &self.envelope(Some((choice, part)), false)));
    }

    fn close(&mut self, usage: Usage, events: &mut Events) {
        if self.admission.form.include_usage {
            events.push(None, &Envelope { usage: Some(Some(wire::Usage::from(usage))), ..self.envelope(None, false) });
        }
        events.text += "data: [DONE]\n\n";
    }

    fn fail(&mut self, error: &ApiError, events: &mut Events) {
        events.push(None, &error.to_json());
    }
}
