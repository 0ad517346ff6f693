//! From a generation's pieces to OpenAI's replies, whole or as a stream of events.

mod logprobs;
mod wire;

use std::sync::Arc;

use futures_util::{StreamExt, future, stream};
use serde::{Deserialize, Serialize};
use standfast_store::Outcome;

use self::logprobs::Logprobs;
use self::wire::{Choice, Content, Envelope, PromptDetails, Usage};
use crate::admission::{Admission, Admitted};
use crate::body::{self, Response};
use crate::conversation::Exchange;
use crate::encoders;
use crate::error::ApiError;
use crate::generation::{Finish, Generation};
use crate::observe::{Continued, REQUEST_ID};
use crate::request::{Api, Form};
use crate::state::{Gateway, Model};

const ROLE: &str = "assistant";
/// A whole reply with more tokens' log-probabilities than this takes long enough to encode that it would delay streams.
const LARGE_REPLY_TOKENS: usize = 500;

/// Where a stream stands, so that another gateway can go on without making its events again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The tokens whose events have been made.
    sent: usize,
    /// The tokens up to the last place with no half character and no half stop string, and the text offset there.
    clear: usize,
    clear_text_offset: usize,
}

struct Reply {
    admission: Arc<Admission>,
    model: Arc<Model>,
    generation: Generation,
    /// If the reply is still to give it back.
    prompt: Option<Vec<u32>>,
    /// Characters so far, for the `text_offset` of log-probabilities.
    text_offset: usize,
    cursor: Cursor,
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
    let admission = Arc::clone(&admitted.admission);
    let mut response = generate(gateway, admitted, exchange).await.unwrap_or_else(ApiError::into_response);
    body::add_headers(&mut response, &admission.headers);
    body::add_headers(&mut response, &[(REQUEST_ID, &admission.id)]);
    Ok(response)
}

async fn generate(gateway: Arc<Gateway>, admitted: Admitted, exchange: Exchange) -> Result<Response, ApiError> {
    let generation = Generation::new(Arc::clone(&gateway), &admitted);
    let Admitted { admission, model, cursor, .. } = admitted;
    let mut reply = Reply { admission, model, generation, prompt: None, text_offset: 0, cursor: Cursor::default() };
    if let Some(cursor) = cursor {
        reply.generation.skip(cursor.clear);
        (reply.cursor, reply.text_offset) = (cursor, cursor.clear_text_offset);
        let mut response = reply.streamed(String::new(), exchange);
        response.extensions_mut().insert(Continued);
        return Ok(response);
    }
    reply.generation.start().await?;
    let Admission { place, prompt_tokens, form: Form { api, stream, return_token_ids, .. }, .. } = *reply.admission;
    if return_token_ids {
        let prompt = reply.model.desk.journal().tokens(place.slot, 0..prompt_tokens);
        reply.prompt = Some(prompt.inspect_err(|_| reply.generation.settle(Outcome::Failed))?);
    }
    if stream {
        let opening = Part { is_first: true, ..Part::default() };
        let opening = (api == Api::Chat || return_token_ids).then(|| event(&reply.envelope(Some(opening))));
        Ok(reply.streamed(opening.unwrap_or_default(), exchange))
    } else {
        reply.whole(gateway, &exchange).await
    }
}

impl Reply {
    async fn whole(mut self, gateway: Arc<Gateway>, exchange: &Exchange) -> Result<Response, ApiError> {
        let mut part = Part { is_first: true, ..Part::default() };
        while part.finish.is_none() {
            part.finish = self.take_token(&mut part).await?;
        }
        let is_large = part.logprobs.is_some() && part.tokens.len() > LARGE_REPLY_TOKENS;
        let tenant = self.admission.tenant.clone();
        let encode = move || Ok(body::json(&Envelope { usage: self.usage(), ..self.envelope(Some(part)) }));
        if is_large { encoders::run(gateway, &tenant, exchange.task(), encode).await } else { encode() }
    }

    fn streamed(self, opening: String, exchange: Exchange) -> Response {
        let opening = stream::once(future::ready((opening, Some(self.cursor))));
        let rest = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            let (events, is_over) = reply.next_events().await;
            let reply = (!is_over).then_some(reply);
            Some(((events, reply.as_ref().map(|reply| reply.cursor)), reply))
        });
        body::events(opening.chain(rest).map(move |(events, cursor)| {
            exchange.note_streamed(cursor);
            events
        }))
    }

    async fn next_events(&mut self) -> (String, bool) {
        let Form { return_token_ids, include_usage, .. } = self.admission.form;
        let mut events = String::new();
        while events.is_empty() {
            let mut part = Part::default();
            let finish = match self.take_token(&mut part).await {
                Ok(finish) => finish,
                Err(error) => return (event(&error.to_json()), true),
            };
            let tokens = self.generation.usage().1;
            // Otherwise an earlier gateway has sent it, and it is read only for what it leaves held back.
            let is_news = tokens > self.cursor.sent;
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
            self.cursor.sent = self.cursor.sent.max(tokens);
            if self.generation.is_clear() {
                (self.cursor.clear, self.cursor.clear_text_offset) = (tokens, self.text_offset);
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
        let total_tokens = prompt_tokens + completion_tokens;
        let prompt_tokens_details = PromptDetails { cached_tokens: self.generation.cached_tokens() };
        Some(Some(Usage { prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details }))
    }
}

fn event(data: &impl Serialize) -> String {
    format!("data: {}\n\n", serde_json::to_string(data).expect("replies are plain data"))
}
