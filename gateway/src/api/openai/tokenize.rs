//! `/tokenize` and `/detokenize`, as vLLM has them. No executor takes part.

use serde_json::{Value, json};

use super::completions::chat;
use super::messages::chat_options;
use crate::api::fields::Fields;
use crate::api::prompts;
use crate::engine::ModelInstance;
use crate::error::ApiError;

pub fn tokenize(fields: &Fields<'_>, model: &ModelInstance) -> Result<Value, ApiError> {
    let tokens = if fields.raw("messages").is_some() {
        let chat = chat::messages(fields)?.render(chat_options(fields)?, model)?;
        prompts::check_countable(&chat.text, "messages", model)?;
        model.tokenizer.encode_chat(&chat).map_err(|error| fields.invalid("messages", error))?
    } else {
        let (text, adds) = (fields.require::<String>("prompt")?, fields.get("add_special_tokens")?.unwrap_or(true));
        prompts::check_countable(&text, "prompt", model)?;
        model.tokenizer.encode_prompt(&text, adds).map_err(|error| fields.invalid("prompt", error))?
    };
    let symbols = || tokens.iter().map(|&token| model.tokenizer.id_to_token(token)).collect::<Vec<_>>();
    let token_strs = fields.flag("return_token_strs")?.then(symbols);
    Ok(json!({"count": tokens.len(), "max_model_len": model.context(), "tokens": tokens, "token_strs": token_strs}))
}

pub fn detokenize(fields: &Fields<'_>, model: &ModelInstance) -> Result<Value, ApiError> {
    let (tokens, limit) = (fields.require::<Vec<i64>>("tokens")?, prompts::COUNTED_TOKENS_MAX.max(model.context()));
    let tokens = match tokens.len() {
        0 => Vec::new(),
        len if len > limit => return Err(fields.invalid("tokens", format!("may have at most {limit} entries"))),
        _ => prompts::check_tokens(tokens, "tokens", model)?,
    };
    Ok(json!({"prompt": model.tokenizer.decode(&tokens).map_err(|error| fields.invalid("tokens", error))?}))
}
