//! Gemma 4: wider heads in the layers without a window and, each in some sizes, an embedding for every layer, last
//! layers that read earlier keys and values, and experts beside the dense network.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use standfast_device::{Activation, Buffer, Experts, Matrix, Op, Program};

use super::decoder::{AttentionShape, Decoder, ExpertsShape, Projections, Role, STREAM};
use super::gemma3;
use crate::config::{Config, INNER_MAX, LayerType, check_size};
use crate::packed_weights::{PackedWeights, Part, Transform};

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Heads {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

pub fn plan(config: &Config, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let (fields, inner) = (&config.fields, config.intermediate_size()?);
    // Only an image's tokens then see later ones.
    fields.only("use_bidirectional_attention", ["vision"])?;
    let doubles = fields.flag("use_double_wide_mlp")?;
    fields.ignore(&["num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"]);
    let experts = match fields.flag("enable_moe_block")? {
        true => Some(ExpertsShape::read(fields, "top_k_experts", fields.size("moe_intermediate_size", INNER_MAX)?)?),
        false => None,
    };

    let mut model = Decoder::embed(config, packed, gemma3::style(config)?);
    let inputs = embed_layer_inputs(&mut model)?;
    for (layer, attention) in attentions(config)?.iter().enumerate() {
        model.attention(layer, attention);
        let inner = if doubles && matches!(attention.projections, Projections::Shared(_)) { 2 * inner } else { inner };
        match &experts {
            Some(experts) => feed_forward_beside_experts(&mut model, layer, inner, experts),
            None => model.feed_forward(layer, inner),
        }
        inputs.into_iter().for_each(|inputs| add_layer_input(&mut model, layer, inputs));
        let by = model.packed.vector(format!("model.layers.{layer}.layer_scalar"), 1);
        model.ops.push(Op::Scale { buffer: STREAM, by });
    }
    Ok(model.output_head())
}

fn attentions(config: &Config) -> Result<Vec<AttentionShape>> {
    let (fields, layers) = (&config.fields, config.num_hidden_layers);
    config.sliding_window()?;
    let mut types = config.layer_types(LayerType::Sliding, |layer| !(layer + 1).is_multiple_of(6))?;
    types[layers - 1] = LayerType::Full;
    let keys_are_values = fields.flag("attention_k_eq_v")?;
    let global = Heads {
        head_dim: fields.get("global_head_dim")?.or(Some(512)),
        num_key_value_heads: fields.get("num_global_key_value_heads")?.filter(|_| keys_are_values),
    };
    let listed: Option<HashMap<String, Heads>> = fields.get("per_layer_config")?;
    let storing = layers.saturating_sub(fields.get("num_kv_shared_layers")?.unwrap_or(0));

    let mut shapes: Vec<AttentionShape> = Vec::new();
    for (layer, &kind) in types.iter().enumerate() {
        let heads = match &listed {
            Some(listed) => listed.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, &heads)| heads),
            None => (kind == LayerType::Full).then_some(global),
        };
        let Heads { head_dim, num_key_value_heads: kv_heads } = heads.unwrap_or_default();
        let (kv_heads, head_dim) = (kv_heads.unwrap_or(config.kv_heads()), head_dim.unwrap_or(config.head_dim()));
        let shape = AttentionShape::new(config, kind, kv_heads, head_dim)?;
        let projections = if layer >= storing {
            let source = types[..storing].iter().rposition(|&earlier| earlier == kind);
            let source = source.filter(|&source| shapes[source].kv == shape.kv);
            Projections::Shared(source.context("num_kv_shared_layers leaves a layer none of its kind to share with")?)
        } else if keys_are_values && kind == LayerType::Full {
            Projections::KeysAsValues
        } else {
            Projections::Separate
        };
        shapes.push(AttentionShape { projections, scale: 1.0, has_head_norms: true, normalizes_values: true, ..shape });
    }
    Ok(shapes)
}

/// The inputs of all layers side by side, and the width of one.
fn embed_layer_inputs(model: &mut Decoder<'_, '_>) -> Result<Option<(Buffer, usize)>> {
    let Config { ref fields, hidden_size: hidden, num_hidden_layers: layers, vocab_size, epsilon, .. } = *model.config;
    let tokens = fields.get("vocab_size_per_layer_input")?.unwrap_or(262_144);
    let is_unified = fields.get::<String>("model_type")?.is_some_and(|name| name.contains("unified"));
    let width = match fields.get("hidden_size_per_layer_input")?.unwrap_or(if is_unified { 0 } else { 256 }) {
        0 => return Ok(None),
        width => check_size("hidden_size_per_layer_input", width, 1 << 12)?,
    };
    check_size("vocab_size_per_layer_input", tokens, 1 << 22)?;
    ensure!(tokens >= vocab_size, "vocab_size_per_layer_input must be at least vocab_size");

    // The token's own entry and a projection of its embedding are added, and divided by the root of two.
    let table = model.packed.vocabulary_matrix("model.embed_tokens_per_layer.weight", tokens, layers * width);
    let to = model.buffer(Role::LayerInputs, layers * width);
    model.ops.push(Op::Embed { table: Matrix { factor: (width as f32).sqrt() * FRAC_1_SQRT_2, ..table }, to });
    let matrix =
        model.packed.matrix([Part::new("model.per_layer_model_projection.weight".into(), layers * width)], hidden);
    let from =
        model.project(STREAM, Matrix { factor: (hidden as f32).sqrt().recip(), ..matrix }, Role::ProjectedInputs);
    let norm = "model.per_layer_projection_norm.weight".into();
    let scale = model.packed.transformed_vector(norm, &[width], Transform::Multiply(FRAC_1_SQRT_2));
    model.ops.push(Op::NormAdd { from, scale, epsilon, to });
    Ok(Some((to, width)))
}

fn add_layer_input(model: &mut Decoder<'_, '_>, layer: usize, (inputs, width): (Buffer, usize)) {
    let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
    let matrix = model.packed.matrix([Part::new(name("per_layer_input_gate"), width)], model.config.hidden_size);
    let gate = model.project(STREAM, Matrix { activation: Activation::GeluTanh, ..matrix }, Role::InputGate);
    model.ops.push(Op::Multiply { buffer: gate, by: inputs, first_column: layer * width });
    let matrix = model.output_matrix(name("per_layer_projection"), gate);
    model.add_to_stream(gate, matrix, name("post_per_layer_input_norm"));
}

fn feed_forward_beside_experts(model: &mut Decoder<'_, '_>, layer: usize, inner: usize, shape: &ExpertsShape) {
    let (name, hidden) = (|part: &str| format!("model.layers.{layer}.{part}"), model.config.hidden_size);
    let normed = model.feed_forward_norm(layer);
    let (gated, down) = model.widen(normed, &name("mlp"), inner);
    let branch = model.project(gated, down, Role::Branch);
    let scale = model.norm_scale(name("post_feedforward_layernorm_1.weight"), hidden);
    let sum = model.norm_with(branch, scale, Role::BranchSum);

    let shrink = Transform::Multiply((hidden as f32).sqrt().recip());
    let scale = model.packed.transformed_vector(name("router.scale"), &[hidden], shrink);
    let normed = model.norm_with(STREAM, scale, Role::Normed);
    let router = model.route(normed, layer, shape);
    let from = model.norm(name("pre_feedforward_layernorm_2.weight"));
    let scales = Some(model.packed.vector(name("router.per_expert_scale"), shape.count));
    let experts = Experts { scales, ..model.experts(layer, shape) };
    // Experts only ever add.
    model.ops.push(Op::Scale { buffer: branch, by: model.packed.constant(vec![0.0]) });
    model.ops.push(Op::Experts { from, router, experts, to: branch });
    model.norm_add(branch, name("post_feedforward_layernorm_2.weight"), sum);
    model.norm_add(sum, name("post_feedforward_layernorm.weight"), STREAM);
}
