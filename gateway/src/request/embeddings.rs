//! The fields of `/v1/embeddings`.

use std::sync::Arc;

use serde::Deserialize;
use standfast_journal::{INPUT_TOKENS_MAX, INPUTS_MAX, Request};

use super::prompts::{self, Prompt};
use super::{Api, Fields, Form, Job};
use crate::books::Demand;
use crate::error::ApiError;
use crate::state::Model;

/// Before a text is cut to some tokens, it is cut to this many bytes for each, which bounds the work.
const TOKEN_BYTES_MAX: usize = 256;

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

/// All inputs share one slot.
pub fn parse(fields: &Fields<'_>, model: Arc<Model>, base: Request) -> Result<Job, ApiError> {
    fields.unsupported("dimensions", &[&model.dimensions().unwrap_or_default().to_string()])?;
    let base64 = fields.get("encoding_format")? == Some(Encoding::Base64);
    let kept = match fields.within("truncate_prompt_tokens", -1..=model.context() as i64)? {
        Some(-1) => Some(model.context()),
        Some(0..=2) => return Err(fields.invalid("truncate_prompt_tokens", "must be -1, or at least 3")),
        kept => kept.map(|kept| kept as usize),
    };
    let (mut tokens, mut inputs) = (Vec::new(), Vec::new());
    for mut input in prompts::parse(fields, "input", &model, INPUTS_MAX)? {
        if let Prompt::Text(text) = &mut input {
            text.insert_str(0, &model.text.default_prompt);
        }
        let input = match kept {
            None => input.encode_within(fields, "input", &model, 0)?,
            Some(kept) => truncated(input, kept, fields, &model)?,
        };
        inputs.push(input.len());
        tokens.extend(input);
        if tokens.len() > INPUT_TOKENS_MAX {
            return Err(fields.invalid("input", format!("may have at most {INPUT_TOKENS_MAX} tokens in all")));
        }
    }
    let demand = Demand { tokens: tokens.len() as u64, certain_tokens: tokens.len() as u64 };
    let choices = vec![(Request { inputs, max_tokens: 0, ..base }, tokens.into())];
    let form = Form { api: Api::Embeddings, n: 1, base64, ..Form::default() };
    Ok(Job { model, choices, demand, form })
}

/// A text keeps the token that the tokenizer puts at its end, as in sentence-transformers.
fn truncated(mut input: Prompt, kept: usize, fields: &Fields<'_>, model: &Model) -> Result<Vec<u32>, ApiError> {
    let mut at_end = 0;
    if let Prompt::Text(text) = &mut input {
        text.truncate(text.floor_char_boundary(kept * TOKEN_BYTES_MAX));
        at_end = usize::from(fields.get("add_special_tokens")?.unwrap_or(true));
    }
    let mut tokens = input.encode(fields, "input", model)?;
    if tokens.len() > kept {
        tokens.drain(kept - at_end..tokens.len() - at_end);
    }
    Ok(tokens)
}
