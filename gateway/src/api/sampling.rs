//! Parses the sampling parameters and the stop conditions, for every dialect.
//!
//! A new sampling parameter is a field of [`SamplingParams`], and a line in `params` below.

use std::collections::BTreeMap;

use serde::Deserialize;
use standfast_control::BIASES_MAX;
use standfast_journal::{REQUEST_BYTES_MAX, Request, SamplingParams};
use standfast_tokenizer::SamplingDefaults;

use super::fields::Fields;
use super::grammar::GRAMMAR_BYTES_MAX;
use super::prompts::outside_vocabulary;
use crate::engine::{BIAS_BYTES_MAX, MASK_WORD_BYTES_MAX, ModelInstance};
use crate::error::ApiError;

const STOPS_MAX: usize = 64;
const STOP_BYTES_MAX: usize = 1024;
/// The mask of the allowed tokens covers a vocabulary of this size.
const MASKED_TOKENS_MAX: usize = 1 << 19;

// A request must fit its slot. Escapes can double a grammar, and a sixteenth is left for the other fields.
const _: () = assert!(
    BIASES_MAX * BIAS_BYTES_MAX + 2 * GRAMMAR_BYTES_MAX + MASKED_TOKENS_MAX / 32 * MASK_WORD_BYTES_MAX
        < REQUEST_BYTES_MAX / 16 * 15
);

pub fn parse(fields: &Fields<'_>, model: &ModelInstance) -> Result<Request, ApiError> {
    Ok(Request {
        ignore_eos: fields.flag("ignore_eos")?,
        stop_tokens: stop_tokens(fields, model.vocabulary)?,
        min_tokens: fields.within("min_tokens", 0..=model.context() as i64)?.unwrap_or(0) as usize,
        allowed_mask: allowed_mask(fields, model.vocabulary.min(MASKED_TOKENS_MAX))?,
        // A random seed is chosen here, so that an executor that takes over samples the same tokens.
        seed: seed(fields)?.unwrap_or_else(|| fastrand::u64(..)),
        sampling: params(fields, model_defaults(model.tokenizer.sampling))?,
        logit_bias: logit_bias(fields, model.vocabulary)?,
        ..Request::default()
    })
}

fn params(fields: &Fields<'_>, default: SamplingParams) -> Result<SamplingParams, ApiError> {
    Ok(SamplingParams {
        temperature: fields.within("temperature", 0.0..=2.0)?.unwrap_or(default.temperature),
        top_k: fields.within("top_k", -1..=i64::MAX)?.map_or(default.top_k, top_k),
        top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(default.top_p),
        min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(default.min_p),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(default.presence_penalty),
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(default.frequency_penalty),
        repetition_penalty: fields.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(default.repetition_penalty),
    })
}

/// The values that a request gets for the parameters that it leaves out.
fn model_defaults(defaults: SamplingDefaults) -> SamplingParams {
    let or = |default: Option<f64>, neutral: f32| default.map_or(neutral, |value| value as f32);
    let neutral = SamplingParams::default();
    SamplingParams {
        temperature: or(defaults.temperature, neutral.temperature),
        top_k: defaults.top_k.map_or(neutral.top_k, top_k),
        top_p: or(defaults.top_p, neutral.top_p),
        min_p: or(defaults.min_p, neutral.min_p),
        repetition_penalty: or(defaults.repetition_penalty, neutral.repetition_penalty),
        ..neutral
    }
}

/// Clients send -1 for all tokens.
fn top_k(count: i64) -> u32 {
    count.clamp(0, u32::MAX.into()) as u32
}

fn stop_tokens(fields: &Fields<'_>, vocabulary: usize) -> Result<Vec<u32>, ApiError> {
    let tokens: Vec<u32> = fields.get("stop_token_ids")?.unwrap_or_default();
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        _ if tokens.len() > STOPS_MAX => {
            Err(fields.invalid("stop_token_ids", format!("may have at most {STOPS_MAX} entries")))
        }
        Some(token) => Err(fields.invalid("stop_token_ids", outside_vocabulary(token, vocabulary))),
        None => Ok(tokens),
    }
}

fn allowed_mask(fields: &Fields<'_>, vocabulary: usize) -> Result<Vec<u32>, ApiError> {
    const PARAM: &str = "allowed_token_ids";
    let Some(tokens) = fields.get::<Vec<u32>>(PARAM)? else { return Ok(Vec::new()) };
    let highest = *tokens.iter().max().ok_or_else(|| fields.invalid(PARAM, "must not be empty"))? as usize;
    if highest >= vocabulary {
        return Err(fields.invalid(PARAM, outside_vocabulary(highest, vocabulary)));
    }
    let mut mask = vec![0; highest / 32 + 1];
    tokens.into_iter().for_each(|token| mask[token as usize / 32] |= 1 << (token % 32));
    Ok(mask)
}

/// Clients send both signed and unsigned 64-bit seeds, and -1 for none.
pub fn seed(fields: &Fields<'_>) -> Result<Option<u64>, ApiError> {
    fields
        .get::<u64>("seed")
        .or_else(|_| Ok(fields.get::<i64>("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned)))
}

fn logit_bias(fields: &Fields<'_>, vocabulary: usize) -> Result<Vec<(u32, f32)>, ApiError> {
    let invalid = |problem: String| fields.invalid("logit_bias", problem);
    let biases: BTreeMap<String, f32> = fields.get("logit_bias")?.unwrap_or_default();
    if biases.len() > BIASES_MAX {
        return Err(invalid(format!("may have at most {BIASES_MAX} entries")));
    }
    let check = |(key, bias): (String, f32)| match key.parse::<u32>() {
        _ if !(-100.0..=100.0).contains(&bias) => Err(invalid(format!("a bias must be from -100 to 100, not {bias}"))),
        Ok(token) if (token as usize) < vocabulary => Ok((token, bias)),
        _ => Err(invalid(outside_vocabulary(key, vocabulary))),
    };
    biases.into_iter().map(check).collect()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a string or a list of strings")]
enum StopField {
    One(String),
    Several(Vec<String>),
}

pub fn stops(fields: &Fields<'_>, name: &str) -> Result<Vec<String>, ApiError> {
    let stops = match fields.get(name)? {
        None => Vec::new(),
        Some(StopField::One(stop)) => vec![stop],
        Some(StopField::Several(stops)) => stops,
    };
    if stops.len() > STOPS_MAX || stops.iter().any(|stop| stop.len() > STOP_BYTES_MAX) {
        return Err(fields.invalid(name, format!("may have up to {STOPS_MAX} strings of {STOP_BYTES_MAX} bytes each")));
    }
    Ok(stops)
}
