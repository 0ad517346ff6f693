//! A checkpoint's own head for multi-token prediction, as Qwen3-Next and Qwen3.5 have it.
//!
//! It takes a token and the model's last hidden state from which that was drawn, and predicts the token after it. Both
//! are normalized and projected to one row, which passes a layer like the model's last, and the model's output head.

use anyhow::Result;
use standfast_device::{Buffer, Format, Op, Program};

use super::decoder::{Decoder, Role, STREAM};
use super::qwen_hybrid::{self, STYLE};
use crate::config::{Config, Family};
use crate::packed_weights::{PackedWeights, Part, TensorSource};

const FINAL_NORM: &str = "mtp.norm.weight";
/// Its first columns take the token's embedding, and the others the hidden state.
const INPUT_MATRIX: &str = "mtp.fc.weight";
const INPUT_HALVES: [&str; 2] = ["mtp.fc.embedding.weight", "mtp.fc.hidden.weight"];

/// The head's tensors, under the names of the model's last layer and final norm.
pub struct HeadTensors<'a> {
    tensors: &'a dyn TensorSource,
    model: &'a PackedWeights<'a>,
    last_layer: String,
}

impl<'a> HeadTensors<'a> {
    /// `None` if the `model`, which is made of these `tensors`, has no head.
    pub fn find(config: &Config, tensors: &'a dyn TensorSource, model: &'a PackedWeights<'a>) -> Option<Self> {
        let is_known = matches!(config.family, Family::Qwen3Next | Family::Qwen35 | Family::Qwen35Moe);
        let last_layer = format!("model.layers.{}.", config.num_hidden_layers - 1);
        (is_known && tensors.has(FINAL_NORM)).then_some(Self { tensors, model, last_layer })
    }

    fn stored(&self, tensor: &str) -> String {
        match tensor.strip_prefix(&self.last_layer) {
            Some(rest) => format!("mtp.layers.0.{rest}"),
            None if INPUT_HALVES.contains(&tensor) => INPUT_MATRIX.into(),
            None => tensor.into(),
        }
    }
}

impl TensorSource for HeadTensors<'_> {
    fn format(&self, tensor: &str) -> Format {
        match self.tensors.format(&self.stored(tensor)) {
            format @ (Format::Bf16 | Format::F16) => format,
            _ => Format::Q8_0,
        }
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.has(&self.stored(tensor))
    }

    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()> {
        let names: Vec<_> = wanted.iter().map(|(tensor, _)| self.stored(tensor)).collect();
        let stored = names.iter().zip(wanted).map(|(name, (_, shape))| match name.as_str() {
            INPUT_MATRIX => (INPUT_MATRIX, vec![shape[0], 2 * shape[1]]),
            name => (name, shape.clone()),
        });
        self.model.check_with(stored.collect())
    }

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let Some(half) = INPUT_HALVES.iter().position(|&name| name == tensor) else {
            return self.tensors.read(&self.stored(tensor), row, out);
        };
        let mut whole = vec![0.0; 2 * out.len()];
        self.tensors.read(INPUT_MATRIX, row, &mut whole)?;
        out.copy_from_slice(&whole[half * out.len()..][..out.len()]);
        Ok(())
    }
}

/// Returns the `model` with its head as its draft program. `packed` is made of [`HeadTensors`].
pub fn plan(config: &Config, model: &Program, packed: &mut PackedWeights<'_>) -> Result<Program> {
    let [Op::Embed { table, .. }, .., final_norm, Op::Project { matrix: output, .. }] = model.ops[..] else {
        unreachable!("these families begin with their embeddings, and end with a norm and their output head")
    };
    let width = config.hidden_size;
    let mut head = Decoder::with_embeddings(config, packed, STYLE, table);
    let hidden = head.buffer(Role::Hidden, width);
    let [for_embedding, for_hidden] =
        INPUT_HALVES.map(|name| head.packed.matrix([Part::new(name.into(), width)], width));
    let normed = head.norm("mtp.pre_fc_norm_embedding.weight".into());
    head.project(normed, for_embedding, Role::Stream);
    let scale = head.norm_scale("mtp.pre_fc_norm_hidden.weight".into(), width);
    let from = head.norm_with(hidden, scale, Role::Normed);
    head.ops.push(Op::ProjectAdd { from, matrix: for_hidden, to: STREAM });
    qwen_hybrid::last_layer_with_attention(&mut head)?;
    let normed = head.norm(FINAL_NORM.into());
    let head_norm = *head.ops.last().expect("it has just been added");
    let head = exposing(head.finish(normed, output), head_norm, hidden);

    let mut model = Program { draft: Some(head.into()), ..model.clone() };
    let hidden = Buffer(model.widths.len());
    model.widths.push(width);
    Ok(exposing(model, final_norm, hidden))
}

/// The final norm is repeated after the logits, since a device may fuse the first one and must keep its bits.
fn exposing(mut program: Program, final_norm: Op, to: Buffer) -> Program {
    let Op::Norm { from, scale, epsilon, .. } = final_norm else { unreachable!("a norm comes before an output head") };
    program.ops.push(Op::Norm { from, scale, epsilon, to });
    Program { hidden: Some(to), ..program }
}
