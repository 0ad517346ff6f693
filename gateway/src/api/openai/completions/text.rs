//! Parses requests to `/v1/completions`.

use standfast_journal::TOP_LOGPROBS_MAX;
use standfast_tokenizer::InfillTokens;

use super::CompletionFormat;
use crate::api::fields::Fields;
use crate::api::grammar::Constraints;
use crate::api::openai::{Endpoint, Format, params, response_format};
use crate::api::prompts::{self, Prompt};
use crate::api::reply::ReplyFormat;
use crate::engine::{CHOICES_MAX, ModelInstance, OutputOptions, ParsedRequest};
use crate::error::ApiError;

pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<(ParsedRequest, ReplyFormat), ApiError> {
    let infill = infill(fields, model)?;
    let top_logprobs = fields.within("logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.map(|top| top as usize);
    let mut options = OutputOptions { n: params::n(fields)?, top_logprobs, ..OutputOptions::default() };
    let grammar =
        Constraints { answer: response_format::parse(fields)?, ..Constraints::default() }.grammar(&options.syntax)?;
    let (mut prompts, echoes) = (Vec::new(), fields.flag("echo")?);
    for prompt in prompts::parse(fields, "prompt", model, CHOICES_MAX)? {
        let tokens = prompt.encode_within(fields, "prompt", model, 1)?;
        prompts.push(match &infill {
            Some((infill, suffix)) => prompts::check_fit(infill.prompt(&tokens, suffix), "suffix", model, 1)?,
            None => tokens,
        });
        match prompt {
            _ if !echoes => {}
            Prompt::Text(text) => options.echoes.push(text),
            Prompt::Tokens(tokens) => {
                options.echoes.push(model.tokenizer.decode(&tokens).map_err(|error| fields.invalid("prompt", error))?)
            }
        }
    }
    let mut request = ParsedRequest {
        id_prefix: "cmpl-",
        prompt_param: "prompt",
        prompts,
        grammar,
        options,
        ..ParsedRequest::default()
    };
    let include_usage = params::parse(fields, model, &mut request)?.include_usage;
    request.base.stop_tokens.extend(infill.into_iter().flat_map(|(infill, _)| infill.ends));
    Ok((request, Format::Completion(CompletionFormat { endpoint: Endpoint::Text, include_usage }).into()))
}

/// The model's markers and the tokens of the `suffix`, if the reply is to go between the prompt and that.
fn infill(fields: &Fields<'_>, model: &ModelInstance) -> Result<Option<(InfillTokens, Vec<u32>)>, ApiError> {
    let Some(suffix) = fields.get::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) else { return Ok(None) };
    let infill = model.tokenizer.infill_tokens();
    let infill =
        infill.ok_or_else(|| fields.invalid("suffix", "is not supported, since this model has no infill tokens"))?;
    if fields.flag("echo")? {
        return Err(fields.invalid("suffix", "excludes `echo`"));
    }
    prompts::check_text_size(&suffix, "suffix", model)?;
    let tokens = model.tokenizer.encode_prompt(&suffix, false).map_err(|error| fields.invalid("suffix", error))?;
    // Some tokenizers list more tokens than their model has.
    prompts::check_tokens(infill.prompt(&[], &tokens), "suffix", model)?;
    Ok(Some((infill, tokens)))
}
