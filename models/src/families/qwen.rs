//! Qwen2 and Qwen2.5, whose queries, keys and values have biases, and Qwen3, dense or with experts, whose queries and
//! keys are normalized.

use anyhow::Result;
use standfast_device::Program;

use super::decoder::{AttentionShape, Decoder, ExpertsShape, Style};
use crate::config::{Config, Family, INNER_MAX};
use crate::packed_weights::PackedWeights;

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let (fields, is_qwen2, has_experts) =
        (&config.fields, config.family == Family::Qwen2, config.family == Family::Qwen3Moe);
    fields.only("use_mrope", [false])?;
    fields.only("qkv_bias", [is_qwen2])?;
    fields.only("use_qk_norm", [!is_qwen2])?;
    let (slides, first_sliding) = (fields.flag("use_sliding_window")?, fields.get("max_window_layers")?.unwrap_or(28));
    let attentions = AttentionShape::of_layers(config, |layer| has_experts || layer >= first_sliding)?;
    let experts = if has_experts { experts_of_layers(config, false)? } else { vec![None; attentions.len()] };

    let mut model = Decoder::embed(config, packed, Style::LLAMA);
    for (layer, mut attention) in attentions.into_iter().enumerate() {
        attention.kv.window.take_if(|_| !slides);
        model.attention(layer, &AttentionShape { has_biases: is_qwen2, has_head_norms: !is_qwen2, ..attention });
        match &experts[layer] {
            Some(experts) => model.mixture_of_experts(layer, experts),
            None => model.feed_forward(layer, config.intermediate_size()?),
        }
    }
    Ok(model.output_head())
}

/// `None` for a dense layer. `normalizes` is the family's default.
pub fn experts_of_layers(config: &Config, normalizes: bool) -> Result<Vec<Option<ExpertsShape>>> {
    let fields = &config.fields;
    fields.ignore(&["intermediate_size"]);
    let shared_inner = match config.family {
        Family::Qwen3Moe => fields.only("shared_expert_intermediate_size", [0]).map(|()| None)?,
        _ => Some(fields.size("shared_expert_intermediate_size", INNER_MAX)?),
    };
    let shape = ExpertsShape {
        normalizes: fields.get("norm_topk_prob")?.unwrap_or(normalizes),
        shared_inner,
        ..ExpertsShape::read(fields, "num_experts_per_tok", fields.size("moe_intermediate_size", INNER_MAX)?)?
    };
    let dense: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
    let step = fields.find_size("decoder_sparse_step", 1 << 10)?.unwrap_or(1);
    let of_layer = |layer: usize| (!dense.contains(&layer) && (layer + 1).is_multiple_of(step)).then_some(shape);
    Ok((0..config.num_hidden_layers).map(of_layer).collect())
}
