//! From the names and layouts that checkpoints are published in, to the one that plans use.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::tensor::{FLOATS, Layout, Tensor};
use super::transposed::Transposed;
use crate::config::{Config, EXPERTS_MAX, Family};

/// Where a multimodal checkpoint has its text model, and what a text model has there. The first that fits counts.
const TEXT_MODEL: [(&str, &str); 4] = [
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("lm_head.", "lm_head."),
];

const RENAMED: [(&str, &str); 8] = [
    (".block_sparse_moe.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".block_sparse_moe.output_linear.weight", ".mlp.experts.down_proj"),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.router.layer.", ".mlp.gate."),
    (".mlp.router.", ".mlp.gate."),
    // Gemma 4 has these beside its `mlp`.
    (".router.proj.", ".mlp.gate."),
    (".experts.", ".mlp.experts."),
    (".mlp.mlp.", ".mlp."),
];

/// How the checkpoint's makers would round activations, keys and values.
const CALIBRATION: [&str; 12] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
];

/// Leaves out all but the text model, and gives each expert tensors of its own.
pub fn for_plans(stored: HashMap<String, Tensor>, config: &Config) -> Result<HashMap<String, Tensor>> {
    let is_multimodal = stored.keys().any(|name| name.contains("language_model."));
    let (mut tensors, transposed) = (HashMap::new(), Arc::default());
    for (name, tensor) in stored.iter().filter(|(name, _)| !CALIBRATION.iter().any(|end| name.ends_with(end))) {
        let in_text_model = TEXT_MODEL.iter().find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)));
        let Some(name) = in_text_model.or((!is_multimodal).then(|| name.clone())) else { continue };
        let name = RENAMED.iter().fold(name, |name, (from, to)| name.replace(from, to));
        let fused = name.split_once(".experts.").and_then(|(layer, rest)| match rest.split_once("_proj")? {
            ("gate_up", kind) => Some((layer, &["gate", "up"][..], kind)),
            ("down", kind) => Some((layer, &["down"][..], kind)),
            _ => None,
        });
        let Some((layer, parts, kind)) = fused else {
            tensors.insert(name, tensor.clone());
            continue;
        };
        let (shape, ways) = (&tensor.shape, parts.len());
        let unfit = || format!("{} has the unsupported shape {shape:?}", tensor.place());
        ensure!(shape.first().is_some_and(|&experts| experts <= EXPERTS_MAX) && !shape.contains(&0), unfit());
        for (id, (turn, part)) in (0..shape[0]).flat_map(|id| parts.iter().enumerate().map(move |part| (id, part))) {
            let (ending, expert) = match (kind, config.family == Family::GptOss) {
                ("_blocks", _) => ("weight_packed", interleaved(tensor, id, [turn, ways])),
                ("_scales", _) => ("weight_scale", interleaved(tensor, id, [turn, ways])),
                ("_bias", true) => ("bias", by_column(tensor, id, [turn, ways], &transposed)),
                ("", true) => ("weight", by_column(tensor, id, [turn, ways], &transposed)),
                ("", false) => ("weight", stacked(tensor, id, [turn, ways])),
                ("_scale" | "_scale_inv", false) => {
                    let weights = tensor.name.strip_suffix(kind).and_then(|name| stored.get(name));
                    ("weight_scale", weights.and_then(|weights| stacked_scales(tensor, weights, config, id, [turn, ways])))
                }
                _ => bail!("{} is not supported", tensor.place()),
            };
            tensors.insert(format!("{layer}.experts.{id}.{part}_proj.{ending}"), expert.with_context(unfit)?);
        }
    }
    Ok(tensors)
}

/// `[expert][gate, up][row][column]`
fn stacked(tensor: &Tensor, id: usize, [turn, ways]: [usize; 2]) -> Option<Tensor> {
    let [experts, rows, columns] = tensor.shape[..] else { return None };
    rows.is_multiple_of(ways).then(|| tensor.piece(id * ways + turn, experts * ways, vec![rows / ways, columns]))
}

/// The gate and the up rows may share all of their scales, but not only some.
fn stacked_scales(scales: &Tensor, weights: &Tensor, config: &Config, id: usize, part: [usize; 2]) -> Option<Tensor> {
    let (&[experts, groups, _], &[_, rows, _]) = (&scales.shape[..], &weights.shape[..]) else { return None };
    if groups == 1 || part[1] == 1 {
        return Some(scales.piece(id, experts, scales.shape[1..].into()));
    }
    let span = config.quantized.as_ref()?.span(0, rows, groups)?;
    stacked(scales, id, part).filter(|_| (rows / part[1]).is_multiple_of(span))
}

/// gpt-oss has `[expert][column][row][gate, up]`, and biases likewise.
fn by_column(tensor: &Tensor, id: usize, [turn, ways]: [usize; 2], transposed: &Arc<Transposed>) -> Option<Tensor> {
    let shape = match tensor.shape[..] {
        [_, columns, rows] if rows.is_multiple_of(ways) => vec![rows / ways, columns],
        [_, len] if len.is_multiple_of(ways) => vec![len / ways],
        _ => return None,
    };
    let layout = Layout { turn, ways, transposed: Some(Arc::clone(transposed)) };
    FLOATS.contains(&tensor.dtype).then(|| Tensor { layout, ..tensor.piece(id, tensor.shape[0], shape) })
}

/// In MXFP4 it has `[expert][row][gate, up][block]`, and in a block either codes or a scale.
fn interleaved(tensor: &Tensor, id: usize, [turn, ways]: [usize; 2]) -> Option<Tensor> {
    let [experts, rows, ref row @ ..] = tensor.shape[..] else { return None };
    let (shape, layout) = (vec![rows / ways, row.iter().product()], Layout { turn, ways, transposed: None });
    rows.is_multiple_of(ways).then(|| Tensor { layout, ..tensor.piece(id, experts, shape) })
}
