//! Raw prompts: a text, a list of token ids, or a list of either.

use std::fmt::Display;

use serde_json::value::RawValue;

use super::fields::Fields;
use crate::engine::ModelInstance;
use crate::error::ApiError;

const FOREIGN_TOKENS: &str = "these token ids are not from this model's tokenizer, whose start and end tokens they \
    lack. Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. To embed the ids as they \
    are, set `add_special_tokens` to false";

/// A text may have this many bytes for each token of the context, which is over twice what prose has. Texts up to the
/// floor are always allowed.
const TEXT_BYTES_PER_TOKEN: usize = 12;
const TEXT_BYTES_FLOOR: usize = 3 << 19;
/// Callers also count the tokens of texts that do not fit, so a count may reach this or the context, whichever is larger.
pub const COUNTED_TOKENS_MAX: usize = 1 << 18;

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// Parses a field of prompts, and refuses an empty one.
pub fn parse(
    fields: &Fields<'_>,
    param: &'static str,
    model: &ModelInstance,
    count_max: usize,
) -> Result<Vec<Prompt>, ApiError> {
    let whole = fields.require::<&RawValue>(param)?;
    let is_list = whole.get().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '[']));
    let entries = if is_list { fields.require(param)? } else { vec![whole] };
    if entries.len() > count_max {
        return Err(fields.invalid(param, format!("may have at most {count_max} entries")));
    }
    // Ids from another tokenizer would give embeddings that look fine and mean nothing.
    let needs_special_tokens = model.dimensions().is_some() && fields.get("add_special_tokens")?.unwrap_or(true);
    let parse = |entry: &RawValue| match (
        serde_json::from_str::<String>(entry.get()),
        serde_json::from_str::<Vec<i64>>(entry.get()),
    ) {
        // An empty text is refused before it is encoded, since a tokenizer may add a token of its own.
        (Ok(text), _) if !text.is_empty() => Ok(Prompt::Text(text)),
        (_, Ok(tokens))
            if needs_special_tokens && !tokens.is_empty() && !model.tokenizer.has_start_and_end_tokens(&tokens) =>
        {
            Err(fields.invalid(param, FOREIGN_TOKENS))
        }
        (_, Ok(tokens)) => check_tokens(tokens, param, model).map(Prompt::Tokens),
        (Ok(_), _) => Err(fields.invalid(param, "must not be empty")),
        _ => Err(fields.invalid(param, "must be a valid string, a list of token ids, or a list of either")),
    };
    entries.into_iter().map(parse).collect()
}

impl Prompt {
    pub fn encode(
        &self,
        fields: &Fields<'_>,
        param: &'static str,
        model: &ModelInstance,
    ) -> Result<Vec<u32>, ApiError> {
        match self {
            Self::Tokens(tokens) => Ok(tokens.clone()),
            Self::Text(text) => {
                let tokens = model.tokenizer.encode_prompt(text, fields.get("add_special_tokens")?.unwrap_or(true));
                check_tokens(tokens.map_err(|error| fields.invalid(param, error))?, param, model)
            }
        }
    }

    /// Encodes a prompt that must leave `spare` tokens of the context free.
    pub fn encode_within(
        &self,
        fields: &Fields<'_>,
        param: &'static str,
        model: &ModelInstance,
        spare: usize,
    ) -> Result<Vec<u32>, ApiError> {
        if let Self::Text(text) = self {
            check_text_size(text, param, model)?;
        }
        self.encode(fields, param, model).and_then(|tokens| check_fit(tokens, param, model, spare))
    }
}

pub fn check_fit(
    tokens: Vec<u32>,
    param: &'static str,
    model: &ModelInstance,
    spare: usize,
) -> Result<Vec<u32>, ApiError> {
    let detail = match tokens.len() {
        len if len + spare <= model.context() => return Ok(tokens),
        len if spare == 0 => format!("an input has {len}; split it, or set `truncate_prompt_tokens`"),
        len => format!("the prompt has {len}, and the reply needs at least one more"),
    };
    Err(ApiError::ContextExceeded { param, context: model.context(), detail })
}

/// Refuses a large text that cannot possibly fit, without the time and memory of encoding it.
pub fn check_text_size(text: &str, param: &'static str, model: &ModelInstance) -> Result<(), ApiError> {
    let context = model.context();
    let error =
        |tokens| ApiError::ContextExceeded { param, context, detail: format!("the prompt has at least {tokens}") };
    model
        .tokenizer
        .count_if_over_limit(text, context)
        .map(error)
        .map_or_else(|| check_text_bytes(text, param, context), Err)
}

/// Refuses a text that is too large even to have its tokens counted.
pub fn check_countable(text: &str, param: &'static str, model: &ModelInstance) -> Result<(), ApiError> {
    let limit = COUNTED_TOKENS_MAX.max(model.context());
    match model.tokenizer.count_if_over_limit(text, limit) {
        Some(_) => Err(ApiError::invalid(param, format!("has more than {limit} tokens"))),
        None => check_text_bytes(text, param, model.context()),
    }
}

/// Encoding takes about a hundred times a text's size in memory, even if it is all spaces and gives few tokens.
pub fn check_text_bytes(text: &str, param: &'static str, context: usize) -> Result<(), ApiError> {
    let limit = TEXT_BYTES_FLOOR.max(context * TEXT_BYTES_PER_TOKEN);
    if text.len() <= limit { Ok(()) } else { Err(ApiError::invalid(param, format!("has more than {limit} bytes"))) }
}

pub fn check_tokens<T: Copy + Display + TryInto<u32>>(
    tokens: Vec<T>,
    param: &str,
    model: &ModelInstance,
) -> Result<Vec<u32>, ApiError> {
    if tokens.is_empty() {
        return Err(ApiError::invalid(param, "must not be empty"));
    }
    let check = |token: T| {
        let known = token.try_into().ok().filter(|&token| (token as usize) < model.vocabulary);
        known.ok_or_else(|| ApiError::invalid(param, outside_vocabulary(token, model.vocabulary)))
    };
    tokens.into_iter().map(check).collect()
}

pub fn outside_vocabulary(token: impl Display, vocabulary: usize) -> String {
    format!("{token} is not a token id of this model, whose ids are from 0 to {}", vocabulary - 1)
}
