//! The fields that OpenAI's generating endpoints have in common. The sampling parameters are in `api/sampling.rs`.

use standfast_journal::TOP_LOGPROBS_MAX;

use crate::api::fields::Fields;
use crate::api::sampling;
use crate::engine::{CHOICES_MAX, ModelInstance, ParsedRequest};
use crate::error::ApiError;

pub struct StreamOptions {
    pub include_usage: bool,
}

/// Completes a request that has its endpoint's own fields.
pub fn parse(
    fields: &Fields<'_>,
    model: &ModelInstance,
    request: &mut ParsedRequest,
) -> Result<StreamOptions, ApiError> {
    refuse_unsupported(fields)?;
    let options = &mut request.options;
    options.stream = fields.flag("stream")?;
    let include_usage = fields.object("stream_options")?.map_or(Ok(false), |stream| stream.flag("include_usage"))?;
    options.return_token_ids = fields.flag("return_token_ids")?;
    options.stops = sampling::stops(fields, "stop")?.into();
    options.includes_stop = fields.flag("include_stop_str_in_output")?;
    options.shows_special_tokens = fields.get("skip_special_tokens")? == Some(false);
    options.prompt_logprobs = match fields.within("prompt_logprobs", 0..=TOP_LOGPROBS_MAX as i64)? {
        Some(1..) if options.stream => return Err(fields.invalid("prompt_logprobs", "cannot be streamed")),
        top => top.filter(|_| !options.stream).map(|top| top as usize),
    };
    fields.unsupported("best_of", &[&options.n.to_string()])?;
    request.max_tokens = max_tokens(fields, !options.echoes.is_empty())?;
    request.base = sampling::parse(fields, model)?;
    if let Some((param, most)) = request.max_tokens.filter(|&(_, most)| request.base.min_tokens > most) {
        return Err(fields.invalid("min_tokens", format!("must be at most `{param}`, which is {most}")));
    }
    Ok(StreamOptions { include_usage })
}

pub fn n(fields: &Fields<'_>) -> Result<usize, ApiError> {
    Ok(fields.within("n", 1..=CHOICES_MAX as i64)?.unwrap_or(1) as usize)
}

fn refuse_unsupported(fields: &Fields<'_>) -> Result<(), ApiError> {
    let harmless = [("include_reasoning", "true"), ("bad_words", "[]"), ("use_beam_search", "false")];
    harmless.into_iter().try_for_each(|(name, value)| fields.unsupported(name, &[value]))?;
    fields.unsupported("truncate_prompt_tokens", &[])
}

fn max_tokens(fields: &Fields<'_>, echoes: bool) -> Result<Option<(&'static str, usize)>, ApiError> {
    let mut first = None;
    for param in ["max_output_tokens", "max_completion_tokens", "max_tokens"] {
        first = first.or(fields.within(param, i64::from(!echoes)..=i64::MAX)?.map(|tokens| (param, tokens as usize)));
    }
    Ok(first)
}
