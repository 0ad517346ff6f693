//! The fields of `/v1/completions`.

use serde_json::value::RawValue;
use standfast_journal::TOP_LOGPROBS_MAX;

use super::{Fields, check_text_size, outside_vocabulary};
use crate::error::ApiError;
use crate::state::Model;

pub fn logprobs(fields: &Fields<'_>) -> Result<Option<usize>, ApiError> {
    Ok(fields.within("logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.map(|top| top as usize))
}

pub fn prompt(fields: &Fields<'_>, model: &Model) -> Result<Vec<u32>, ApiError> {
    fields.unsupported("suffix", &[r#""""#])?;
    let invalid = |problem: &str| fields.invalid("prompt", problem);
    let mut prompt = fields.require::<&RawValue>("prompt")?.get();
    // Many clients send a list of prompts even for one.
    if let Ok([only]) = serde_json::from_str::<[&RawValue; 1]>(prompt)
        && only.get().starts_with(['"', '['])
    {
        prompt = only.get();
    }
    if let Ok(tokens) = serde_json::from_str::<Vec<i64>>(prompt) {
        let narrow = |token: i64| token.try_into().map_err(|_| invalid(&outside_vocabulary(token, model.vocabulary)));
        return tokens.into_iter().map(narrow).collect();
    }
    let text: String = serde_json::from_str(prompt)
        .map_err(|_| invalid("must be one valid string or one list of token ids; several prompts are not supported"))?;
    // Here, because a tokenizer may add a token of its own to nothing.
    if text.is_empty() {
        return Err(invalid("must not be empty"));
    }
    check_text_size(&text, "prompt", model)?;
    model.text.encode_prompt(&text).map_err(|error| fields.invalid("prompt", error))
}
