//! From the names and layouts that checkpoints are published in, to the one that plans use.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use standfast_device::BLOCK;

use super::tensor::{LastRead, Layout, Tensor};
use crate::config::{EXPERTS_MAX, Family};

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

/// Leaves out all but the text model, and gives each expert tensors of its own.
pub fn for_plans(stored: HashMap<String, Tensor>, family: Family) -> Result<HashMap<String, Tensor>> {
    let is_multimodal = stored.keys().any(|name| name.contains("language_model."));
    let (mut tensors, last_read) = (HashMap::new(), Arc::default());
    for (name, tensor) in &stored {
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
        let unfit =
            || format!("{} in {} has the unsupported shape {shape:?}", tensor.name, tensor.shard.path.display());
        ensure!(shape.first().is_some_and(|&experts| experts <= EXPERTS_MAX) && !shape.contains(&0), unfit());
        if kind == "_scales" {
            continue;
        }
        for (id, (turn, part)) in (0..shape[0]).flat_map(|id| parts.iter().enumerate().map(move |part| (id, part))) {
            let expert = match kind {
                "_blocks" => mxfp4(tensor, &stored, id, [turn, ways])?,
                "" | "_bias" if family == Family::GptOss => transposed(tensor, id, [turn, ways], &last_read),
                "" => stacked(tensor, id, [turn, ways]),
                _ => bail!("{} in {} is not supported", tensor.name, tensor.shard.path.display()),
            };
            let kind = if kind == "_bias" { "bias" } else { "weight" };
            tensors.insert(format!("{layer}.experts.{id}.{part}_proj.{kind}"), expert.with_context(unfit)?);
        }
    }
    Ok(tensors)
}

/// `[expert][gate, up][row][column]`
fn stacked(tensor: &Tensor, id: usize, [turn, ways]: [usize; 2]) -> Option<Tensor> {
    let [experts, rows, columns] = tensor.shape[..] else { return None };
    rows.is_multiple_of(ways).then(|| tensor.piece(id * ways + turn, experts * ways, vec![rows / ways, columns]))
}

/// gpt-oss has `[expert][column][row][gate, up]`, and biases likewise.
fn transposed(tensor: &Tensor, id: usize, [turn, ways]: [usize; 2], last_read: &Arc<LastRead>) -> Option<Tensor> {
    let shape = match tensor.shape[..] {
        [_, columns, rows] if rows.is_multiple_of(ways) => vec![rows / ways, columns],
        [_, len] if len.is_multiple_of(ways) => vec![len / ways],
        _ => return None,
    };
    let layout = Layout::Transposed { turn, ways, last_read: Arc::clone(last_read) };
    Some(Tensor { layout, ..tensor.piece(id, tensor.shape[0], shape) })
}

/// `[expert][row][gate, up][block]`
fn mxfp4(
    codes: &Tensor,
    stored: &HashMap<String, Tensor>,
    id: usize,
    [turn, ways]: [usize; 2],
) -> Result<Option<Tensor>> {
    let name = codes.name.replace("_blocks", "_scales");
    let scales = stored.get(&name).with_context(|| format!("the checkpoint lacks the tensor {name}"))?;
    ensure!(codes.dtype == Dtype::U8 && scales.dtype == Dtype::U8, "{} and {name} must be U8", codes.name);
    let [experts, rows, blocks] = scales.shape[..] else { return Ok(None) };
    let fits = codes.shape == [experts, rows, blocks, BLOCK / 2] && rows.is_multiple_of(ways);
    Ok(fits.then(|| {
        let layout = Layout::Mxfp4 { turn, ways, scales: scales.piece(id, experts, vec![rows, blocks]).into() };
        Tensor { layout, ..codes.piece(id, experts, vec![rows / ways, blocks * BLOCK]) }
    }))
}
