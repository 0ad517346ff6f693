//! From one row of logits to one token.

use std::cmp::Ordering;
use std::iter;

use super::math;
use super::simd::Simd;
use crate::{Output, Pick, SampledToken, SamplingInput, SamplingParams};

/// Colder than this, dividing by the temperature could overflow, and the result is the likeliest token anyway.
const TEMPERATURE_MIN: f32 = 1e-5;

/// `logits` is padded beyond `vocabulary`, and is used up.
#[inline(always)]
pub fn choose<S: Simd>(simd: S, logits: &mut [f32], vocabulary: usize, output: &Output) -> Option<SampledToken> {
    if !logits[..vocabulary].iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return None;
    }
    logits[vocabulary..].fill(f32::NEG_INFINITY);
    let unadjusted = output.logprobs.map(|count| (count, logits.to_vec()));
    let token = match &output.pick {
        Pick::Sample(input) => sample(simd, logits, input)?,
        Pick::Given(token) => *token,
    };
    let mut logprobs = Vec::new();
    if let Some((count, mut logits)) = unadjusted {
        logprobs.push((token, logits[token as usize]));
        logprobs.extend(largest(&logits[..vocabulary], count));
        let max = math::max(simd, logits.as_chunks().0);
        let log_total = math::exponentiate(simd, logits.as_chunks_mut().0, max, 1.0).ln();
        logprobs.iter_mut().for_each(|(_, logit)| *logit = *logit - max - log_total);
    }
    Some(SampledToken { token, logprobs })
}

#[inline(always)]
fn sample<S: Simd>(simd: S, logits: &mut [f32], input: &SamplingInput) -> Option<u32> {
    adjust(logits, input);
    let max = math::max(simd, logits.as_chunks().0);
    if max == f32::NEG_INFINITY {
        return None;
    }
    if input.params.temperature < TEMPERATURE_MIN {
        return logits.iter().position(|&logit| logit == max).map(|token| token as u32);
    }
    let total = math::exponentiate(simd, logits.as_chunks_mut().0, max, input.params.temperature.recip());
    let SamplingParams { top_k, top_p, min_p, .. } = input.params;
    if top_k == 0 && top_p >= 1.0 && min_p == 0.0 {
        return input.noise.draw((0..).zip(logits.iter().copied()));
    }
    input.noise.draw(candidates(logits, f64::from(total), input))
}

#[inline(always)]
fn adjust(logits: &mut [f32], input: &SamplingInput) {
    for adjustment in &input.adjustments {
        let logit = &mut logits[adjustment.token as usize];
        let penalized = if *logit > 0.0 { *logit / adjustment.penalty } else { *logit * adjustment.penalty };
        *logit = (penalized + adjustment.bias).clamp(f32::MIN, f32::MAX);
    }
    if let Some(allowed) = &input.allowed {
        for (logits, bits) in logits.as_chunks_mut::<32>().0.iter_mut().zip(allowed.iter().chain(iter::repeat(&0))) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
}

/// The tokens that pass `top_k`, `top_p` and `min_p`. The likeliest one weighs 1, and always passes.
fn candidates(weights: &[f32], mut total: f64, input: &SamplingInput) -> Vec<(u32, f32)> {
    let floor = input.params.min_p.max(f32::MIN_POSITIVE);
    let top_k = input.params.top_k as usize;
    let mut candidates;
    if (1..weights.len()).contains(&top_k) {
        candidates = largest(weights, top_k);
        total = weight_of(&candidates);
        candidates.retain(|&(_, weight)| weight >= floor);
    } else {
        // All tokens lighter than this cannot together fill what `top_p` cuts off, so they need no sorting.
        let floor = floor.max((1.0 - input.params.top_p) * total as f32 / weights.len() as f32).min(1.0);
        candidates = (0..).zip(weights.iter().copied()).filter(|&(_, weight)| weight >= floor).collect();
    }
    if input.params.top_p < 1.0 {
        candidates.sort_unstable_by(heavier_first);
        let mut missing = f64::from(input.params.top_p) * total;
        let last = candidates.iter().position(|&(_, weight)| {
            missing -= f64::from(weight);
            missing <= 0.0
        });
        candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
    }
    candidates
}

/// The `count` largest values with their tokens, largest first.
fn largest(values: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut kept = Vec::new();
    let mut bar = f32::NEG_INFINITY;
    for (token, &value) in (0..).zip(values) {
        if value > bar {
            kept.push((token, value));
            if kept.len() > 2 * count {
                bar = kept.select_nth_unstable_by(count, heavier_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(heavier_first);
    kept.truncate(count);
    kept
}

fn heavier_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn weight_of(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}
