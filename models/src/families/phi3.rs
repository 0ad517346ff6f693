//! Phi-3 and Phi-4: a Mistral whose projections come fused.

use anyhow::Result;
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, Projections, Style};
use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let (fields, inner) = (&config.fields, config.intermediate_size()?);
    fields.only("lm_head_bias", [false])?;
    fields.only("full_attn_mod", [1])?;
    fields.only("interpolate_factor", [1])?;

    let mut model = Decoder::embed(config, packed, Style::LLAMA);
    for (layer, attention) in AttentionShape::of_layers(config, |_| true)?.into_iter().enumerate() {
        model.attention(layer, &AttentionShape { projections: Projections::Fused, ..attention });
        model.feed_forward(layer, inner);
    }
    Ok(model.output_head())
}
