//! gpt-oss: experts with a clamped gate, biases throughout, attention sinks, and a window in every other layer.

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use standfast_device::{Activation, Program};

use super::decoder::{AttentionShape, Decoder, ExpertsShape, Style};
use crate::config::Config;
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let fields = &config.fields;
    let has_rope = fields.get::<IgnoredAny>("rope_scaling")?.or(fields.get("rope_parameters")?).is_some();
    ensure!(has_rope, "rope_parameters is missing");
    let experts = ExpertsShape::read(fields, "num_experts_per_tok", config.intermediate_size()?)?;
    // OpenAI's own names for what other fields say.
    fields.only("experts_per_token", [experts.chosen])?;
    fields.ignore(&["initial_context_length"]);
    let has_biases = fields.get("attention_bias")?.unwrap_or(true);
    let activation = Activation::ClampedSwiGlu {
        alpha: fields.positive("swiglu_alpha")?.unwrap_or(1.702),
        limit: fields.positive("swiglu_limit")?.unwrap_or(7.0),
    };

    let mut model = Decoder::embed(config, packed, Style { activation, ..Style::LLAMA });
    for (layer, attention) in AttentionShape::of_layers(config, |layer| layer % 2 == 0)?.into_iter().enumerate() {
        model.attention(
            layer,
            &AttentionShape { has_biases, has_output_bias: has_biases, has_sinks: true, ..attention },
        );
        model.mixture_of_experts(layer, &ExpertsShape { has_biases: true, ..experts });
    }
    Ok(model.output_head())
}
