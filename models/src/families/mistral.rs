//! Mistral: layers attend within a sliding window, if the model has one. Ministral names the layers that do.

use anyhow::Result;
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, Style};
use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let inner = config.intermediate_size()?;
    let mut model = Decoder::embed(config, packed, Style::LLAMA);
    for (layer, attention) in AttentionShape::of_layers(config, |_| true)?.iter().enumerate() {
        model.attention(layer, attention);
        model.feed_forward(layer, inner);
    }
    Ok(model.output_head())
}
