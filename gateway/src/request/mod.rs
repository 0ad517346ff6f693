//! From a request's JSON to a job that an executor can run. Whatever is wrong with a request is found here.

mod chat;
mod fields;
mod sampling;
mod text;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_journal::Request;

use self::fields::Fields;
use crate::body::RequestBody;
use crate::books::Demand;
use crate::directory::Caller;
use crate::error::ApiError;
use crate::state::{Gateway, Model};

/// What the limits count in advance for a reply without `max_tokens`.
const GUESSED_REPLY_TOKENS: usize = 256;
const CACHE_SALT_BYTES_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Api {
    Chat,
    Text,
}

pub struct Job {
    pub model: Arc<Model>,
    pub request: Request,
    pub prompt: Vec<u32>,
    pub demand: Demand,
    pub form: Form,
}

/// How tokens become the reply.
#[derive(Serialize, Deserialize)]
pub struct Form {
    pub api: Api,
    pub stops: Vec<String>,
    pub stream: bool,
    pub include_usage: bool,
    pub return_token_ids: bool,
}

impl Job {
    pub fn prepare(gateway: &Gateway, caller: &Caller, api: Api, body: &RequestBody) -> Result<Self, ApiError> {
        let fields = Fields::of_body(&body.bytes)?;
        let model = gateway.model_for(&caller.tenant, fields.get::<String>("model")?.as_deref())?;
        refuse_unsupported(&fields)?;
        let stream = fields.flag("stream")?;
        let stream_options = fields.raw("stream_options").map(|options| Fields::nested("stream_options", options));
        let include_usage = stream_options.map_or(Ok(false), |options| options?.flag("include_usage"))?;
        let return_token_ids = fields.flag("return_token_ids")?;
        let (sampling, stops) = (sampling::parse(&fields, model.vocabulary)?, sampling::stops(&fields)?);

        let (id_prefix, prompt_param, logprobs, prompt) = match api {
            Api::Chat => ("chatcmpl", "messages", chat::logprobs(&fields)?, chat::prompt(&fields, &model)?),
            Api::Text => ("cmpl", "prompt", text::logprobs(&fields)?, text::prompt(&fields, &model)?),
        };
        check_prompt(&prompt, prompt_param, &model)?;
        let (asked, room) = (max_tokens(&fields, prompt.len(), model.context())?, model.context() - prompt.len());
        let reserved_tokens = asked.unwrap_or(room.min(GUESSED_REPLY_TOKENS)) as u64;
        let demand = Demand {
            tokens: prompt.len() as u64 + reserved_tokens,
            certain_tokens: (prompt.len() + asked.unwrap_or(1)) as u64,
        };
        let request = Request {
            id: format!("{id_prefix}-{:032x}", fresh_id()),
            tenant: caller.tenant.name.clone(),
            weight: caller.tenant.weight,
            cache_salt: format!("{} {}", gateway.directory.edition(&caller.tenant.name), cache_salt(&fields)?),
            key_id: caller.key_id.clone(),
            reserved_tokens,
            max_tokens: asked.unwrap_or(room),
            logprobs,
            ..sampling
        };
        Ok(Self { model, request, prompt, demand, form: Form { api, stops, stream, include_usage, return_token_ids } })
    }
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    for (name, harmless) in
        [("n", "1"), ("best_of", "1"), ("echo", "false"), ("min_tokens", "0"), ("stop_token_ids", "[]")]
    {
        fields.unsupported(name, &[harmless])?;
    }
    for name in
        ["prompt_logprobs", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"]
    {
        fields.unsupported(name, &[])?;
    }
    match fields.raw("response_format").map(|format| Fields::nested("response_format", format)).transpose()? {
        Some(format) if format.get::<&str>("type").ok().flatten() != Some("text") => {
            Err(fields.invalid("response_format", "only the type `text` is supported"))
        }
        _ => Ok(()),
    }
}

/// The time comes first, so that the ledger's index grows at its end, and a commit writes few pages.
fn fresh_id() -> u128 {
    (jiff::Timestamp::now().as_millisecond() as u128) << 80 | fastrand::u128(..1 << 80)
}

fn cache_salt(fields: &Fields<'_>) -> Result<String, ApiError> {
    match fields.get::<String>("cache_salt")?.unwrap_or_default() {
        salt if salt.len() <= CACHE_SALT_BYTES_MAX => Ok(salt),
        _ => Err(fields.invalid("cache_salt", format!("may have at most {CACHE_SALT_BYTES_MAX} bytes"))),
    }
}

/// Refuses a large text that cannot possibly fit, without the time and memory of encoding it.
fn check_text_size(text: &str, param: &'static str, model: &Model) -> Result<(), ApiError> {
    let context = model.context();
    let refusal =
        |tokens| ApiError::ContextExceeded { param, context, demand: format!("the prompt has at least {tokens}") };
    model.text.exceeds(text, context).map(refusal).map_or(Ok(()), Err)
}

fn check_prompt(prompt: &[u32], param: &'static str, model: &Model) -> Result<(), ApiError> {
    if prompt.is_empty() {
        return Err(ApiError::invalid(param, "must not be empty"));
    }
    if prompt.len() >= model.context() {
        let demand = format!("the prompt has {}, and the reply needs at least one more", prompt.len());
        return Err(ApiError::ContextExceeded { param, context: model.context(), demand });
    }
    match prompt.iter().find(|&&token| token as usize >= model.vocabulary) {
        Some(token) => Err(ApiError::invalid(param, outside_vocabulary(token, model.vocabulary))),
        None => Ok(()),
    }
}

fn outside_vocabulary(token: impl std::fmt::Display, vocabulary: usize) -> String {
    format!("{token} is not a token id of this model, whose ids are from 0 to {}", vocabulary - 1)
}

fn max_tokens(fields: &Fields<'_>, prompt_len: usize, context: usize) -> Result<Option<usize>, ApiError> {
    let limit = |param| Ok::<_, ApiError>(fields.within(param, 1..=i64::MAX)?.map(|tokens| (param, tokens as usize)));
    match limit("max_completion_tokens")?.or(limit("max_tokens")?) {
        None => Ok(None),
        Some((_, tokens)) if tokens <= context - prompt_len => Ok(Some(tokens)),
        Some((param, tokens)) => {
            let demand = format!("the prompt has {prompt_len} and `{param}` asks for {tokens} more");
            Err(ApiError::ContextExceeded { param, context, demand })
        }
    }
}
