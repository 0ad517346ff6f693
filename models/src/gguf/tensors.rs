//! A GGUF file's weights, under the names and in the order of rows that a safetensors checkpoint has.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::TensorInfo;
use half::f16;
use standfast_device::{BLOCK, Format, QuantBlock};

use super::dequantize::dequantize;
use super::header::{Header, SUPPORTED_TYPES};
use crate::config::{Config, Family};
use crate::files::OpenFile;
use crate::packed_weights::{self, TensorSource};

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Parts of a checkpoint's names, and what stands for them here.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct GgufTensors {
    file: OpenFile,
    /// By a checkpoint's names.
    tensors: HashMap<String, Tensor>,
    head_dim: usize,
    /// Whether the two dimensions that rope turns together are neighbours. For us they are half a head apart.
    interleaves_heads: bool,
}

struct Tensor {
    name: String,
    kind: GgmlDType,
    shape: Vec<usize>,
    offset: u64,
    row_bytes: usize,
}

impl GgufTensors {
    pub(super) fn new(file: OpenFile, Header(content): Header, config: &Config) -> Result<Self> {
        let (mut tensors, file_bytes) = (HashMap::new(), file.file.metadata()?.len());
        for (name, TensorInfo { ggml_dtype: kind, shape, offset }) in content.tensor_infos {
            let is_for_activations = matches!(kind, GgmlDType::Q8_1 | GgmlDType::Q8K);
            ensure!(!is_for_activations, "the tensor type {kind:?} is not supported; {SUPPORTED_TYPES}");
            let (&in_features, outer) = shape.dims().split_last().with_context(|| format!("{name} has no shape"))?;
            ensure!(
                in_features.is_multiple_of(kind.block_size()),
                "the rows of {name} are not whole blocks of {kind:?}"
            );
            let row_bytes = (in_features / kind.block_size()).saturating_mul(kind.type_size());
            let bytes = outer.iter().fold(row_bytes, |bytes, &rows| bytes.saturating_mul(rows));
            let offset = offset.saturating_add(content.tensor_data_offset);
            let is_there = offset.saturating_add(bytes as u64) <= file_bytes;
            ensure!(is_there, "the file is truncated: it has {file_bytes} bytes, and {name} lies beyond them");
            tensors.insert(checkpoint_name(&name), Tensor { name, kind, shape: shape.into_dims(), offset, row_bytes });
        }
        Ok(Self { file, tensors, head_dim: config.head_dim(), interleaves_heads: config.family == Family::Llama })
    }

    /// Llama 3's rope scaling comes as a tensor.
    pub(super) fn rope_divisors(&self) -> Result<Vec<f32>> {
        let Some(Tensor { shape, .. }) = self.tensors.get(ROPE_DIVISORS) else { return Ok(Vec::new()) };
        let mut divisors = vec![0.0; self.head_dim / 2];
        ensure!(*shape == [divisors.len()], "{ROPE_DIVISORS} has shape {shape:?}, which does not fit the heads");
        self.read(ROPE_DIVISORS, 0, &mut divisors).map(|()| divisors)
    }

    fn read_bytes(&self, tensor: &Tensor, mut row: usize, out: &mut [u8]) -> Result<()> {
        if self.interleaves_heads && [".attn_q.weight", ".attn_k.weight"].iter().any(|end| tensor.name.ends_with(end)) {
            let (dimension, half) = (row % self.head_dim, self.head_dim / 2);
            row = row - dimension + 2 * (dimension % half) + dimension / half;
        }
        let read = self.file.file.read_exact_at(out, tensor.offset + (row * tensor.row_bytes) as u64);
        read.with_context(|| format!("cannot read {}", self.file.path.display()))
    }
}

fn checkpoint_name(name: &str) -> String {
    let part = |part| NAMES.iter().find(|&&(_, ours)| ours == part).map_or(part, |&(theirs, _)| theirs);
    name.split('.').map(part).collect::<Vec<_>>().join(".")
}

impl TensorSource for GgufTensors {
    fn format(&self, tensor: &str) -> Format {
        match self.tensors.get(tensor).map(|tensor| tensor.kind) {
            None | Some(GgmlDType::F32 | GgmlDType::BF16) => Format::Bf16,
            Some(GgmlDType::F16) => Format::F16,
            Some(GgmlDType::Q4_0) => Format::Q4_0,
            // Eight bits add little to the error of any coarser type.
            Some(_) => Format::Q8_0,
        }
    }

    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()> {
        let path = self.file.path.display();
        for (name, expected) in wanted {
            let Some(Tensor { name, shape, .. }) = self.tensors.get(*name) else {
                let name = NAMES.iter().fold(name.to_string(), |name, (theirs, ours)| name.replace(theirs, ours));
                bail!("{path} lacks the tensor {name}, which its settings call for");
            };
            ensure!(shape == expected, "{name} in {path} has shape {shape:?}, but its settings call for {expected:?}");
        }
        let known: HashSet<_> = wanted.iter().map(|&(name, _)| name).chain([ROPE_DIVISORS]).collect();
        let extras = self.tensors.iter().filter(|(name, _)| !known.contains(name.as_str()));
        match extras.map(|(_, tensor)| &tensor.name).min() {
            Some(name) => bail!("{path} has the tensor {name}, which is not supported"),
            None => Ok(()),
        }
    }

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let tensor = &self.tensors[tensor];
        let mut bytes = vec![0; tensor.row_bytes];
        self.read_bytes(tensor, row, &mut bytes)?;
        dequantize(tensor.kind, &bytes, out)
    }

    fn read_16_bit(&self, name: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        match (self.tensors[name].kind, format) {
            (GgmlDType::BF16, Format::Bf16) | (GgmlDType::F16, Format::F16) => {
                self.read_bytes(&self.tensors[name], row, bytemuck::cast_slice_mut(out))
            }
            _ => packed_weights::round_to_16_bit(self, name, row, format, out),
        }
    }

    fn read_quantized(
        &self,
        name: &str,
        row: usize,
        in_features: usize,
        format: Format,
        out: &mut [QuantBlock],
    ) -> Result<()> {
        let tensor = &self.tensors[name];
        if !matches!((tensor.kind, format), (GgmlDType::Q4_0, _) | (GgmlDType::Q8_0, Format::Q8_0)) {
            return packed_weights::quantize_row(self, name, row, in_features, format, out);
        }
        let mut bytes = vec![0; tensor.row_bytes];
        self.read_bytes(tensor, row, &mut bytes)?;
        for (out, block) in out.iter_mut().zip(bytes.chunks_exact(tensor.kind.type_size())) {
            let (&scale, levels) = block.split_first_chunk().expect("a block begins with its scale");
            out.scale = f16::from_le_bytes(scale);
            out.levels = match tensor.kind {
                GgmlDType::Q8_0 => bytemuck::pod_read_unaligned(levels),
                // The low halves of the bytes come first.
                _ => std::array::from_fn(|step| (levels[step % 16] >> (step / (BLOCK / 2) * 4) & 0xf) as i8 - 8),
            };
        }
        Ok(())
    }
}
