//! Granite, dense or with experts: a Llama with four constant factors.

use anyhow::Result;
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, ExpertsShape, Style};
use crate::config::{Config, Family};
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let (fields, inner) = (&config.fields, config.intermediate_size()?);
    let factor = |name| fields.positive(name).map(|factor| factor.unwrap_or(1.0));
    let style = Style {
        embedding_factor: factor("embedding_multiplier")?,
        residual_factor: factor("residual_multiplier")?,
        logit_factor: factor("logits_scaling")?.recip(),
        ..Style::LLAMA
    };
    let attention = AttentionShape { scale: factor("attention_multiplier")?, ..AttentionShape::llama(config)? };
    let has_experts = config.family == Family::GraniteMoe;
    let experts = has_experts.then(|| ExpertsShape::read(fields, "num_experts_per_tok", inner)).transpose()?;

    let mut model = Decoder::embed(config, packed, style);
    for layer in 0..config.num_hidden_layers {
        model.attention(layer, &attention);
        match &experts {
            Some(experts) => model.mixture_of_experts(layer, experts),
            None => model.feed_forward(layer, inner),
        }
    }
    Ok(model.output_head())
}
