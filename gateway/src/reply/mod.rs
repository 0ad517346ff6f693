//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod logprobs;
mod wire;

use std::sync::Arc;

use futures_util::{StreamExt, future, stream};
use hyper::header::HeaderValue;
use serde::Serialize;

use self::logprobs::Logprobs;
use self::wire::{Choice, Content, Envelope, Usage};
use crate::admission::{Admission, Admitted};
use crate::body::{self, Response};
use crate::conversation::Exchange;
use crate::error::ApiError;
use crate::generation::{Finish, Generation};
use crate::observe::Continued;
use crate::request::{Api, Form};
use crate::state::{Gateway, Model};

const ROLE: &str = "assistant";

struct Reply {
    admission: Arc<Admission>,
    model: Arc<Model>,
    generation: Generation,
    /// If the reply is still to give it back.
    prompt: Option<Vec<u32>>,
    /// Characters so far, for the `text_offset` of log-probabilities.
    text_offset: usize,
}

/// What one choice carries: a whole reply, or one event's share of it.
#[derive(Default)]
struct Part {
    is_first: bool,
    text: String,
    tokens: Vec<u32>,
    logprobs: Option<Logprobs>,
    finish: Option<Finish>,
}

pub async fn respond(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let generation = Generation::new(gateway, &admitted);
    let Admitted { admission, model, tokens_sent, .. } = admitted;
    let id = HeaderValue::from_str(&admission.id).expect("an id is ASCII");
    let mut reply = Reply { admission, model, generation, prompt: None, text_offset: 0 };
    if let Some(tokens_sent) = tokens_sent {
        let mut response = reply.streamed(String::new(), tokens_sent, exchange);
        response.extensions_mut().insert(Continued);
        return Ok(response);
    }
    reply.generation.start().await?;
    let Admission { place, prompt_tokens, form: Form { api, stream, return_token_ids, .. }, .. } = *reply.admission;
    if return_token_ids {
        reply.prompt = Some(reply.model.desk.journal().tokens(place.slot, 0..prompt_tokens)?);
    }
    let mut response = if stream {
        let opening = Part { is_first: true, ..Part::default() };
        let opening = (api == Api::Chat || return_token_ids).then(|| event(&reply.envelope(Some(opening))));
        reply.streamed(opening.unwrap_or_default(), 0, exchange)
    } else {
        reply.whole().await?
    };
    response.headers_mut().insert("x-request-id", id);
    Ok(response)
}

impl Reply {
    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut part = Part { is_first: true, ..Part::default() };
        while part.finish.is_none() {
            part.finish = self.take_token(&mut part).await?;
        }
        Ok(body::json(&Envelope { usage: self.usage(), ..self.envelope(Some(part)) }))
    }

    fn streamed(self, opening: String, tokens_sent: usize, exchange: Exchange) -> Response {
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            let (events, is_over) = reply.next_events(tokens_sent).await;
            let reply = (!is_over).then_some(reply);
            Some(((events, reply.as_ref().map(|reply| reply.generation.usage().1)), reply))
        });
        let parts = stream::once(future::ready((opening, Some(tokens_sent)))).chain(rest);
        body::events(parts.map(move |(events, tokens)| {
            exchange.note_streamed(tokens);
            events
        }))
    }

    /// The first `tokens_sent` are read only for what they leave behind: half a character, or half a stop string.
    async fn next_events(&mut self, tokens_sent: usize) -> (String, bool) {
        let Form { return_token_ids, include_usage, .. } = self.admission.form;
        let mut events = String::new();
        while events.is_empty() {
            let mut part = Part::default();
            let finish = match self.take_token(&mut part).await {
                Ok(finish) => finish,
                Err(error) => return (event(&error.to_json()), true),
            };
            let is_news = self.generation.usage().1 > tokens_sent;
            if is_news && (!part.text.is_empty() || part.logprobs.is_some() || return_token_ids) {
                events += &event(&self.envelope(Some(part)));
            }
            if finish.is_some() {
                events += &event(&self.envelope(Some(Part { finish, ..Part::default() })));
                if include_usage {
                    events += &event(&Envelope { usage: self.usage(), ..self.envelope(None) });
                }
                return (events + "data: [DONE]\n\n", true);
            }
        }
        (events, false)
    }

    async fn take_token(&mut self, part: &mut Part) -> Result<Option<Finish>, ApiError> {
        let piece = self.generation.next().await?;
        part.text += &piece.text;
        part.tokens.push(piece.token);
        if let Some((&chosen, likeliest)) = piece.logprobs.split_first() {
            let logprobs = part.logprobs.get_or_insert_with(|| Logprobs::new(self.admission.form.api));
            logprobs.push(&self.model.text, chosen, likeliest, &mut self.text_offset);
        }
        Ok(piece.finish)
    }

    fn envelope(&self, part: Option<Part>) -> Envelope<'_> {
        let Form { api, stream, include_usage, return_token_ids, .. } = self.admission.form;
        // Each API has them where vLLM puts them.
        let prompt = self.prompt.as_deref().filter(|_| part.as_ref().is_some_and(|part| part.is_first));
        let choice = part.map(|Part { is_first, text, tokens, logprobs, finish }| Choice {
            index: 0,
            content: match (api, stream) {
                (Api::Text, _) => Content::Text(text),
                (Api::Chat, false) => Content::Message { role: ROLE, content: text, refusal: () },
                (Api::Chat, true) => {
                    Content::Delta { role: is_first.then_some(ROLE), content: finish.is_none().then_some(text) }
                }
            },
            logprobs,
            finish_reason: finish,
            token_ids: return_token_ids.then_some(tokens),
            prompt_token_ids: prompt.filter(|_| api == Api::Text),
        });
        Envelope {
            id: &self.admission.id,
            object: match (api, stream) {
                (Api::Text, _) => "text_completion",
                (Api::Chat, false) => "chat.completion",
                (Api::Chat, true) => "chat.completion.chunk",
            },
            created: self.admission.created_unix_s,
            model: &self.model.id,
            choices: choice.into_iter().collect(),
            usage: include_usage.then_some(None),
            prompt_token_ids: prompt.filter(|_| api == Api::Chat),
        }
    }

    fn usage(&self) -> Option<Option<Usage>> {
        let (prompt_tokens, completion_tokens) = self.generation.usage();
        Some(Some(Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }))
    }
}

fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).expect("replies are plain data"))
}
