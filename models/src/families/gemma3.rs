//! Gemma 3: norms on both sides of each layer, and a window with a rope of its own in five layers of six.

use anyhow::Result;
use standfast_device::{Activation, Program};

use super::decoder::{AttentionShape, Decoder, Style};
use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let (fields, inner) = (&config.fields, config.intermediate_size()?);
    fields.only("use_bidirectional_attention", [false])?;
    let [period, saved] =
        ["sliding_window_pattern", "_sliding_window_pattern"].map(|name| fields.find_size(name, 1 << 10));
    let period = period?.or(saved?).unwrap_or(6);
    let attentions = AttentionShape::of_layers(config, |layer| !(layer + 1).is_multiple_of(period))?;
    let scale = fields.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip();

    let mut model = Decoder::embed(config, packed, Style { norm_offset: 1.0, ..style(config)? });
    for (layer, attention) in attentions.into_iter().enumerate() {
        model.attention(layer, &AttentionShape { scale, has_head_norms: true, ..attention });
        model.feed_forward(layer, inner);
    }
    Ok(model.output_head())
}

/// What Gemma 4 has kept.
pub fn style(config: &Config) -> Result<Style> {
    Ok(Style {
        embedding_factor: (config.hidden_size as f32).sqrt(),
        logit_cap: config.fields.positive("final_logit_softcapping")?,
        has_post_norms: true,
        activation: Activation::GeGlu,
        ..Style::LLAMA
    })
}
