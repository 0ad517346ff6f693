//! Qwen3-Next and Qwen3.5, dense or with experts: most layers are gated delta nets, and the others' attention is gated.

use anyhow::{Result, ensure};
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, DeltaNetShape, ExpertsShape, Projections, Style};
use super::qwen::experts_of_layers;
use crate::config::{Config, Family, LayerType};
use crate::packed_weights::PackedWeights;

pub const STYLE: Style = Style { norm_offset: 1.0, ..Style::LLAMA };

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let fields = &config.fields;
    fields.only("attn_output_gate", [true])?;
    fields.only("output_gate_type", ["swish", "silu"])?;
    fields.only("use_sliding_window", [false])?;
    // The state is always kept in float32.
    fields.ignore(&["mamba_ssm_dtype", "mlp_only_layers"]);
    let interval = fields.find_size("full_attention_interval", 1 << 10)?.unwrap_or(4);
    let types = config.layer_types(LayerType::Linear, |layer| !(layer + 1).is_multiple_of(interval))?;
    ensure!(types.contains(&LayerType::Full), "layer_types must have a layer with full_attention");
    let (attention, delta_net, experts) = (attention(config)?, DeltaNetShape::read(fields)?, experts(config)?);

    let mut model = Decoder::embed(config, packed, STYLE);
    for (layer, kind) in types.into_iter().enumerate() {
        match kind {
            LayerType::Linear => model.delta_net(layer, &delta_net),
            _ => model.attention(layer, &attention),
        }
        feed_forward(&mut model, layer, experts[layer])?;
    }
    Ok(model.output_head())
}

/// The layer of a prediction head.
pub fn last_layer_with_attention(model: &mut Decoder<'_, '_>) -> Result<()> {
    let (config, layer) = (model.config, model.config.num_hidden_layers - 1);
    model.attention(layer, &attention(config)?);
    feed_forward(model, layer, experts(config)?[layer])
}

fn attention(config: &Config) -> Result<AttentionShape> {
    Ok(AttentionShape { projections: Projections::Gated, has_head_norms: true, ..AttentionShape::llama(config)? })
}

fn experts(config: &Config) -> Result<Vec<Option<ExpertsShape>>> {
    match config.family {
        Family::Qwen35 => Ok(vec![None; config.num_hidden_layers]),
        _ => experts_of_layers(config, true),
    }
}

fn feed_forward(model: &mut Decoder<'_, '_>, layer: usize, experts: Option<ExpertsShape>) -> Result<()> {
    match experts {
        Some(experts) => model.mixture_of_experts(layer, &experts),
        None => model.feed_forward(layer, model.config.intermediate_size()?),
    }
    Ok(())
}
