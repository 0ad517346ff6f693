//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod logprobs;

use std::slice;
use std::time::SystemTime;

use futures_util::{StreamExt, stream};
use hyper::header::HeaderValue;
use serde_json::{Value, json};

use crate::body::{self, Response};
use crate::error::ApiError;
use crate::generation::{Finish, Generation, Piece};
use crate::request::{Api, Job};

struct Reply {
    api: Api,
    job: Job,
    generation: Generation,
    created_unix_s: u64,
    /// Characters so far, for the `text_offset` of log-probabilities.
    text_offset: usize,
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
        let mut pieces = vec![self.generation.next().await?];
        while pieces[pieces.len() - 1].finish.is_none() {
            pieces.push(self.generation.next().await?);
        }
        let choice = self.choice(&pieces, pieces[pieces.len() - 1].finish);
        let mut reply = self.envelope(json!([choice]), true);
        reply["usage"] = self.usage();
        Ok(body::json(&reply))
    }

    fn streamed(mut self) -> Response {
        let opening = (self.api == Api::Chat || self.job.return_token_ids).then(|| {
            let mut choice = self.choice(&[], None);
            if self.api == Api::Chat {
                choice["delta"] = json!({"role": "assistant", "content": ""});
            }
            event(&self.envelope(json!([choice]), true))
        });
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
            let piece = match self.generation.next().await {
                Ok(piece) => piece,
                Err(error) => return (event(&error.to_json()), true),
            };
            if !piece.text.is_empty() || !piece.logprobs.is_empty() || self.job.return_token_ids {
                events += &self.chunk(slice::from_ref(&piece), None);
            }
            if piece.finish.is_some() {
                events += &self.chunk(&[], piece.finish);
                if self.job.include_usage {
                    let mut last = self.envelope(json!([]), false);
                    last["usage"] = self.usage();
                    events += &event(&last);
                }
                return (events + "data: [DONE]\n\n", true);
            }
        }
        (events, false)
    }

    fn chunk(&mut self, pieces: &[Piece], finish: Option<Finish>) -> String {
        let choice = self.choice(pieces, finish);
        event(&self.envelope(json!([choice]), false))
    }

    fn choice(&mut self, pieces: &[Piece], finish: Option<Finish>) -> Value {
        let text: String = pieces.iter().map(|piece| piece.text.as_str()).collect();
        let (name, content) = match (self.api, self.job.stream) {
            (Api::Text, _) => ("text", text.into()),
            (Api::Chat, false) => ("message", json!({"role": "assistant", "content": text, "refusal": null})),
            (Api::Chat, true) if pieces.is_empty() => ("delta", json!({})),
            (Api::Chat, true) => ("delta", json!({"content": text})),
        };
        let logprobs = match self.api {
            _ if self.job.request.logprobs.is_none() || pieces.is_empty() => Value::Null,
            Api::Chat => logprobs::for_chat(&self.job.model.text, pieces),
            Api::Text => logprobs::for_text(&self.job.model.text, pieces, &mut self.text_offset),
        };
        let mut choice = json!({"index": 0, name: content, "logprobs": logprobs, "finish_reason": finish});
        if self.job.return_token_ids {
            choice["token_ids"] = pieces.iter().map(|piece| piece.token).collect();
        }
        choice
    }

    fn envelope(&self, choices: Value, is_first: bool) -> Value {
        let Job { request, model, stream, include_usage, return_token_ids, prompt, .. } = &self.job;
        let object = match (self.api, stream) {
            (Api::Text, _) => "text_completion",
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
        };
        let mut envelope =
            json!({"id": request.id, "object": object, "created": self.created_unix_s, "model": model.id});
        envelope["choices"] = choices;
        if *include_usage {
            envelope["usage"] = Value::Null;
        }
        if *return_token_ids && is_first {
            // Where vLLM puts them.
            let holder = if self.api == Api::Chat { &mut envelope } else { &mut envelope["choices"][0] };
            holder["prompt_token_ids"] = json!(prompt);
        }
        envelope
    }

    fn usage(&self) -> Value {
        let (prompt, completion) = self.generation.usage();
        json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion})
    }
}

fn event(data: &Value) -> String {
    format!("data: {data}\n\n")
}
