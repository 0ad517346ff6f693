//! How positions turn queries and keys.

use std::f64::consts::TAU;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use standfast_device::Rope;

use super::family::Family;
use super::fields::Fields;

/// A config's `rope_scaling` or `rope_parameters`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RopeConfig {
    rope_theta: Option<f64>,
    rope_type: Option<Scaling>,
    /// The older name of `rope_type`. Some files have both.
    r#type: Option<Scaling>,
    factor: Option<f64>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    attention_factor: Option<f64>,

    // Llama 3.
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,

    // YaRN.
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    /// In YaRN's own code and in vLLM, it multiplies the usual `attention_factor`.
    attn_factor: Option<f64>,

    // LongRoPE.
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,

    // An image's positions have three axes, which are equal for a text.
    #[serde(rename = "mrope_section")]
    _sections: Option<IgnoredAny>,
    #[serde(rename = "mrope_interleaved")]
    _interleaved: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scaling {
    #[default]
    Default,
    Linear,
    Llama3,
    Yarn,
    #[serde(alias = "su")]
    LongRope,
    /// The frequencies are those of a whole head, but only the first of them turn.
    Proportional,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ByLayerType {
    full_attention: Option<RopeConfig>,
    sliding_attention: Option<RopeConfig>,
}

impl RopeConfig {
    /// For layers with full attention, and for those with a window.
    pub fn read(fields: &Fields, family: Family, positions: usize) -> Result<[Self; 2]> {
        let (scaling, theta) = (fields.get::<Self>("rope_scaling")?, fields.get("rope_theta")?);
        let mut ropes = if family.is_gemma() {
            let ByLayerType { full_attention, sliding_attention } = fields.get("rope_parameters")?.unwrap_or_default();
            let quarter =
                Self { rope_type: Some(Scaling::Proportional), partial_rotary_factor: Some(0.25), ..Self::default() };
            let full = full_attention.or((family == Family::Gemma4).then_some(quarter));
            let local_theta = fields.get("rope_local_base_freq")?.unwrap_or(1e4);
            [Self::either(scaling, full, theta.unwrap_or(1e6)), Self::either(None, sliding_attention, local_theta)]
        } else {
            let rope = Self::either(scaling, fields.get("rope_parameters")?, theta.unwrap_or(1e4));
            [rope.clone(), rope]
        };
        let (part, original) = (fields.get("partial_rotary_factor")?, fields.get("original_max_position_embeddings")?);
        for rope in &mut ropes {
            rope.partial_rotary_factor = rope.partial_rotary_factor.or(part);
            rope.original_max_position_embeddings = original.or(rope.original_max_position_embeddings);
            // Phi-3's first configs used that name.
            if family == Family::Phi3 && rope.scaling() == Scaling::Yarn {
                rope.rope_type = Some(Scaling::LongRope);
            }
            if matches!(rope.scaling(), Scaling::Yarn | Scaling::LongRope) {
                let is_given = rope.factor.or(rope.original_max_position_embeddings).is_some();
                ensure!(is_given, "yarn and longrope need `factor` or `original_max_position_embeddings`");
                let original = *rope.original_max_position_embeddings.get_or_insert(positions as f64);
                ensure!(original >= 2.0, "original_max_position_embeddings must be at least 2");
                rope.factor.get_or_insert(positions as f64 / original);
            }
            let may_be_partial =
                family == Family::Phi3 || family.is_hybrid() || rope.scaling() == Scaling::Proportional;
            let part = rope.partial_rotary_factor.unwrap_or(1.0);
            ensure!(part == 1.0 || may_be_partial, "partial_rotary_factor is {part}, but only 1 is supported");
            ensure!(part > 0.0 && part <= 1.0, "partial_rotary_factor must be above 0, and at most 1");
        }
        Ok(ropes)
    }

    fn either(scaling: Option<Self>, parameters: Option<Self>, usual_theta: f64) -> Self {
        let parameters = parameters.unwrap_or_default();
        let (theta, part) = (parameters.rope_theta.unwrap_or(usual_theta), parameters.partial_rotary_factor);
        let rope = scaling.unwrap_or(parameters);
        Self {
            rope_theta: rope.rope_theta.or(Some(theta)),
            partial_rotary_factor: rope.partial_rotary_factor.or(part),
            ..rope
        }
    }

    fn scaling(&self) -> Scaling {
        self.rope_type.or(self.r#type).unwrap_or_default()
    }

    /// The longest context, given the config's `positions` and the most that the operator wants.
    pub fn context(&self, positions: usize, wanted: Option<usize>) -> usize {
        let original = self.original_max_position_embeddings.unwrap_or(0.0);
        match self.scaling() {
            // Those who turn YaRN on leave `max_position_embeddings` as it was.
            Scaling::Yarn => positions.max((original * self.factor.unwrap_or(1.0)) as usize),
            // The short factors are then chosen, and must never see a longer context.
            Scaling::LongRope if wanted.is_some_and(|wanted| wanted as f64 <= original) => {
                positions.min(original as usize)
            }
            _ => positions,
        }
    }

    /// LongRoPE's factors follow from the longest `context` and not from a sequence's length, so that a key is the
    /// same however its sequence was cut into spans. `divisors` has one for each frequency, or none.
    pub fn rope(&self, head_dim: usize, context: usize, divisors: &[f32]) -> Result<Rope> {
        let turning = (head_dim as f64 * self.partial_rotary_factor.unwrap_or(1.0)) as usize;
        let dims = if self.scaling() == Scaling::Proportional { head_dim } else { turning };
        ensure!(dims > 0 && dims.is_multiple_of(2), "rope turns {dims} of head_dim, but that number must be even");
        let frequency = |pair: usize| {
            let unscaled = self.theta().powf(-2.0 * pair as f64 / dims as f64);
            let scale = self.scale(pair, dims, unscaled, context)?;
            let frequency = (unscaled * scale) as f32 / divisors.get(pair).unwrap_or(&1.0);
            ensure!(frequency.is_finite() && frequency > 0.0, "rope_theta and the rope factors must be positive");
            Ok(if pair < turning / 2 { frequency } else { 0.0 })
        };
        let (frequencies, factor) = ((0..dims / 2).map(frequency).collect::<Result<_>>()?, self.amplitude() as f32);
        ensure!(factor.is_finite() && factor > 0.0, "the rope's attention_factor must be positive");
        Ok(Rope { frequencies, factor })
    }

    fn theta(&self) -> f64 {
        self.rope_theta.expect("it was set when it was read")
    }

    fn scale(&self, pair: usize, dims: usize, frequency: f64, context: usize) -> Result<f64> {
        let lacks = |name| format!("the rope scaling lacks `{name}`");
        let need = |value: Option<f64>, name| value.with_context(|| lacks(name));
        let original = || need(self.original_max_position_embeddings, "original_max_position_embeddings");
        // Pairs that turn often within the original context stay as they are, slow ones are stretched by the whole
        // factor, and those between are blended.
        let blend = |kept: f64| need(self.factor, "factor").map(|factor| kept + (1.0 - kept) / factor);
        match self.scaling() {
            Scaling::Default => Ok(1.0),
            Scaling::Linear => blend(0.0),
            Scaling::Proportional => Ok(self.factor.unwrap_or(1.0).recip()),
            Scaling::Llama3 => {
                let turns = original()? * frequency / TAU;
                let low = need(self.low_freq_factor, "low_freq_factor")?;
                let high = need(self.high_freq_factor, "high_freq_factor")?;
                blend(((turns - low) / (high - low)).clamp(0.0, 1.0))
            }
            Scaling::Yarn => {
                let (original, dims) = (original()?, dims as f64);
                let pair_with = |turns: f64| dims * (original / (turns * TAU)).ln() / (2.0 * self.theta().ln());
                let (low, high) = (pair_with(self.beta_fast.unwrap_or(32.0)), pair_with(self.beta_slow.unwrap_or(1.0)));
                let (low, high) = if self.truncate == Some(false) { (low, high) } else { (low.floor(), high.ceil()) };
                let (low, high) = (low.max(0.0), high.min(dims - 1.0));
                let width = if low == high { 0.001 } else { high - low };
                blend(1.0 - ((pair as f64 - low) / width).clamp(0.0, 1.0))
            }
            Scaling::LongRope => {
                let (name, factors) = match context as f64 > original()? {
                    true => ("long_factor", &self.long_factor),
                    false => ("short_factor", &self.short_factor),
                };
                let factors = factors.as_ref().with_context(|| lacks(name))?;
                ensure!(factors.len() == dims / 2, "{name} has {} entries, but needs {}", factors.len(), dims / 2);
                Ok(factors[pair].recip())
            }
        }
    }

    fn amplitude(&self) -> f64 {
        let stretch = self.factor.unwrap_or(1.0).max(1.0).ln();
        let yarn = |weight: f64| 1.0 + 0.1 * weight * stretch;
        let usual = match (self.scaling(), self.mscale.zip(self.mscale_all_dim), self.original_max_position_embeddings)
        {
            (Scaling::Yarn, Some((above, below)), _) if above * below != 0.0 => yarn(above) / yarn(below),
            (Scaling::Yarn, ..) => yarn(1.0) * self.attn_factor.unwrap_or(1.0),
            (Scaling::LongRope, _, Some(original)) => (1.0 + stretch / original.ln()).sqrt(),
            _ => return 1.0,
        };
        self.attention_factor.unwrap_or(usual)
    }
}
