//! Llama, which the other decoders add to.

use anyhow::Result;
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, Style};
use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    // SmolLM states this default of its trainer.
    config.fields.only("rope_interleaved", [false])?;
    let (attention, inner) = (AttentionShape::llama(config)?, config.intermediate_size()?);
    let mut model = Decoder::embed(config, packed, Style::LLAMA);
    for layer in 0..config.num_hidden_layers {
        model.attention(layer, &attention);
        model.feed_forward(layer, inner);
    }
    Ok(model.output_head())
}
