//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod logprobs;
mod wire;

use std::time::SystemTime;

use futures_util::{StreamExt, stream};
use hyper::header::HeaderValue;
use serde::Serialize;

use self::logprobs::Logprobs;
use self::wire::{Choice, Content, Envelope, Usage};
use crate::body::{self, Response};
use crate::error::ApiError;
use crate::generation::{Finish, Generation};
use crate::request::{Api, Job};

const ROLE: &str = "assistant";

struct Reply {
    api: Api,
    job: Job,
    generation: Generation,
    created_unix_s: u64,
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

pub async fn respond(api: Api, job: Job, generation: Generation) -> Result<Response, ApiError> {
    let id = HeaderValue::from_str(&job.request.id).expect("an id is ASCII");
    let created_unix_s = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let reply = Reply { api, job, generation, created_unix_s, text_offset: 0 };
    let mut response = if reply.job.stream { reply.streamed() } else { reply.whole().await? };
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

    fn streamed(self) -> Response {
        let opening = Part { is_first: true, ..Part::default() };
        let opening =
            (self.api == Api::Chat || self.job.return_token_ids).then(|| event(&self.envelope(Some(opening))));
        // Dropping this stream, as a hang-up does, drops the generation and so stops the work.
        let rest = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            let (events, is_over) = reply.next_events().await;
            Some((events, (!is_over).then_some(reply)))
        });
        body::events(stream::iter(opening).chain(rest))
    }

    async fn next_events(&mut self) -> (String, bool) {
        let mut events = String::new();
        while events.is_empty() {
            let mut part = Part::default();
            let finish = match self.take_token(&mut part).await {
                Ok(finish) => finish,
                Err(error) => return (event(&error.to_json()), true),
            };
            if !part.text.is_empty() || part.logprobs.is_some() || self.job.return_token_ids {
                events += &event(&self.envelope(Some(part)));
            }
            if finish.is_some() {
                events += &event(&self.envelope(Some(Part { finish, ..Part::default() })));
                if self.job.include_usage {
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
            let logprobs = part.logprobs.get_or_insert_with(|| Logprobs::new(self.api));
            logprobs.push(&self.job.model.text, chosen, likeliest, &mut self.text_offset);
        }
        Ok(piece.finish)
    }

    fn envelope(&self, part: Option<Part>) -> Envelope<'_> {
        let Job { request, model, stream, include_usage, return_token_ids, prompt, .. } = &self.job;
        // Each API has them where vLLM puts them.
        let prompt = (*return_token_ids && part.as_ref().is_some_and(|part| part.is_first)).then_some(&prompt[..]);
        let choice = part.map(|Part { is_first, text, tokens, logprobs, finish }| Choice {
            index: 0,
            content: match (self.api, stream) {
                (Api::Text, _) => Content::Text(text),
                (Api::Chat, false) => Content::Message { role: ROLE, content: text, refusal: () },
                (Api::Chat, true) => {
                    Content::Delta { role: is_first.then_some(ROLE), content: finish.is_none().then_some(text) }
                }
            },
            logprobs,
            finish_reason: finish,
            token_ids: return_token_ids.then_some(tokens),
            prompt_token_ids: prompt.filter(|_| self.api == Api::Text),
        });
        Envelope {
            id: &request.id,
            object: match (self.api, stream) {
                (Api::Text, _) => "text_completion",
                (Api::Chat, false) => "chat.completion",
                (Api::Chat, true) => "chat.completion.chunk",
            },
            created: self.created_unix_s,
            model: &model.id,
            choices: choice.into_iter().collect(),
            usage: include_usage.then_some(None),
            prompt_token_ids: prompt.filter(|_| self.api == Api::Chat),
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
