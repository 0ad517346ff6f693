//! Safetensors weights, in one file or in shards.
//!
//! Rows are read as they are needed and nothing is mapped, so the loader needs little memory beyond the packed weights, and
//! a file that changes under it gives an error instead of a signal.

mod modules;
mod names;
mod quantized;
mod tensor;
mod transposed;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use standfast_device::{Format, QuantRow};

use self::quantized::Quantized;
use self::tensor::{FLOATS, Layout, Tensor};
use crate::config::Config;
use crate::config::quantized::{Method, Scheme};
use crate::families::{self, EMBEDDINGS, OUTPUT_HEAD};
use crate::files::{Files, OpenFile};
use crate::packed_weights::{self, TensorSource};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The format's own limit.
const HEADER_BYTES_MAX: u64 = 100_000_000;

pub struct Checkpoint {
    /// By the names that plans use.
    tensors: HashMap<String, Tensor>,
    quantized: HashMap<String, Quantized>,
    /// The file to name when a tensor is missing.
    entry: &'static str,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn open(files: &Files, config: &Config) -> Result<Self> {
        let (entry, shards) = match files.open(SINGLE_FILE)? {
            Ok(file) => (SINGLE_FILE, vec![file]),
            Err(error) => (INDEX_FILE, shards(files, &error)?),
        };
        let mut tensors = HashMap::new();
        for shard in shards.into_iter().map(Arc::new) {
            tensors.extend(read_header(&shard).with_context(|| format!("cannot read {}", shard.path.display()))?);
        }
        let mut tensors = names::for_plans(tensors, config)?;
        let quantized = config.quantized.as_ref().map(|scheme| modules::take_quantized(&mut tensors, scheme));
        Ok(Self { quantized: quantized.transpose()?.unwrap_or_default(), tensors, entry })
    }

    /// For a model that says its embeddings are its output head. As in transformers, either tensor stands for both,
    /// and two that differ stay apart. Says whether they are one.
    pub fn tie_embeddings(&mut self) -> Result<bool> {
        let is_one = match [EMBEDDINGS, OUTPUT_HEAD].map(|name| self.tensors.get(name)) {
            _ if self.quantized.contains_key(OUTPUT_HEAD) => false,
            [Some(embeddings), Some(head)] => embeddings.equals(head)?,
            [None, Some(_)] if self.has(EMBEDDINGS) => false,
            [None, Some(_)] => {
                let head = self.tensors.remove(OUTPUT_HEAD);
                self.tensors.extend(head.map(|head| (EMBEDDINGS.into(), head)));
                true
            }
            [_, None] => true,
        };
        if !is_one {
            tracing::warn!("config.json has tie_word_embeddings, but {OUTPUT_HEAD} differs from them, and is used");
        }
        Ok(is_one)
    }

    /// AutoGPTQ writes a bias for every module, of zeros if the module has none.
    fn is_idle_bias(&self, name: &str) -> bool {
        let module = name.strip_suffix(".bias").and_then(|stem| self.quantized.get(&format!("{stem}.weight")));
        let (Some(module), Some(bias)) = (module, self.tensors.get(name)) else { return false };
        let mut values = vec![0.0; module.shape[0]];
        let is_read = bias.shape == [values.len()] && FLOATS.contains(&bias.dtype) && bias.read_f32(0, &mut values).is_ok();
        is_read && values.iter().all(|&value| value == 0.0)
    }
}

fn shards(files: &Files, single_file_error: &str) -> Result<Vec<OpenFile>> {
    let index = files.find_json::<Index>(INDEX_FILE)?;
    let index = index.with_context(|| format!("{single_file_error}; only safetensors weights are supported"))?;
    let find = |name: &String| {
        ensure!(Path::new(name).file_name() == Some(name.as_ref()), "{INDEX_FILE} names {name}, outside its folder");
        files.require(name)
    };
    index.weight_map.values().collect::<BTreeSet<_>>().into_iter().map(find).collect()
}

fn read_header(shard: &Arc<OpenFile>) -> Result<Vec<(String, Tensor)>> {
    let file = &shard.file;
    let file_bytes = file.metadata()?.len();
    let require = |bytes: u64| {
        ensure!(file_bytes >= bytes, "the file is truncated: it has {file_bytes} bytes, but needs at least {bytes}");
        Ok(())
    };
    let mut length = [0; 8];
    require(8)?;
    file.read_exact_at(&mut length, 0)?;
    ensure!(&length != b"version ", "it is a Git LFS pointer; run `git lfs pull` to get the weights");
    let header_bytes = u64::from_le_bytes(length);
    ensure!(header_bytes <= HEADER_BYTES_MAX, "it is not a safetensors file");
    let data_start = 8 + header_bytes;
    require(data_start)?;
    let mut header = vec![0; header_bytes as usize];
    file.read_exact_at(&mut header, 8)?;
    let metadata: Metadata = serde_json::from_slice(&header).context("its header is damaged")?;
    require(data_start.saturating_add(metadata.data_len() as u64))?;

    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let offset = data_start + info.data_offsets.0 as u64;
        let (shard, shape) = (Arc::clone(shard), info.shape.clone());
        (name.clone(), Tensor { name, shard, offset, dtype: info.dtype, shape, layout: Layout::PLAIN })
    });
    Ok(tensors.collect())
}

impl TensorSource for Checkpoint {
    /// F32 becomes BF16, which has its range.
    fn format(&self, tensor: &str) -> Format {
        match (self.quantized.get(tensor), self.tensors.get(tensor)) {
            (Some(module), _) => module.format,
            (_, Some(Tensor { dtype: Dtype::F16, .. })) => Format::F16,
            _ => Format::Bf16,
        }
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor) || self.quantized.contains_key(tensor)
    }

    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()> {
        for (name, expected) in wanted {
            let (tensor, shape) = match (self.quantized.get(*name), self.tensors.get(*name)) {
                (Some(module), _) => (&module.codes.tensor, &module.shape[..]),
                (_, Some(tensor)) if FLOATS.contains(&tensor.dtype) => (tensor, &tensor.shape[..]),
                (_, Some(tensor)) => bail!(
                    "{} is {}; without a quantization_config for it, only BF16, F16 and F32 are supported",
                    tensor.place(),
                    tensor.dtype
                ),
                _ => bail!("{} lacks the tensor {name}, which config.json calls for", self.entry),
            };
            ensure!(shape == expected, "{} has shape {shape:?}, but config.json calls for {expected:?}", tensor.place());
        }
        let wanted: HashSet<_> = wanted.iter().map(|&(name, _)| name).collect();
        let all = self.tensors.iter().chain(self.quantized.iter().map(|(name, module)| (name, &module.codes.tensor)));
        let is_unused = |name: &str| !wanted.contains(name) && !families::is_redundant(name) && !self.is_idle_bias(name);
        match all.filter(|(name, _)| is_unused(name)).min_by_key(|&(name, _)| name) {
            Some((_, tensor)) => bail!("config.json has no place for {}", tensor.place()),
            None => Ok(()),
        }
    }

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let Some(module) = self.quantized.get(tensor) else { return self.tensors[tensor].read_f32(row * out.len(), out) };
        let mut stored = QuantRow::new(module.format, out.len());
        module.read_row(row, &mut stored).map(|()| stored.dequantize(out))
    }

    /// One row of a transposed tensor would take reading all of it.
    fn sample(&self, tensor: &str, _: [usize; 2]) -> Result<Vec<u8>> {
        match self.quantized.get(tensor) {
            Some(module) => Ok([module.codes.tensor.sample()?, module.scales.sample()?].concat()),
            None => self.tensors[tensor].sample(),
        }
    }

    fn read_16_bit(&self, name: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        match (self.tensors.get(name).filter(|_| !self.quantized.contains_key(name)), format) {
            (Some(tensor @ Tensor { dtype: Dtype::BF16, .. }), Format::Bf16)
            | (Some(tensor @ Tensor { dtype: Dtype::F16, .. }), Format::F16) => tensor.read(row * out.len(), out),
            _ => packed_weights::round_to_16_bit(self, name, row, format, out),
        }
    }

    fn read_quantized(&self, name: &str, row: usize, out: &mut QuantRow) -> Result<()> {
        match self.quantized.get(name).filter(|module| module.format == out.format) {
            Some(module) => module.read_row(row, out),
            None => packed_weights::quantize_row(self, name, row, out),
        }
    }
}

/// Stands for a checkpoint's tensors before they are downloaded. It knows the least room that they can take.
pub struct ExpectedTensors(pub Option<Scheme>);

impl TensorSource for ExpectedTensors {
    fn format(&self, tensor: &str) -> Format {
        let is_quantized = |scheme: &&Scheme| match scheme.method {
            Method::Mxfp4 => tensor.contains(".experts."),
            _ => ![EMBEDDINGS, OUTPUT_HEAD].contains(&tensor),
        };
        self.0.as_ref().filter(is_quantized).map_or(Format::Bf16, |scheme| scheme.smallest)
    }

    fn check(&self, _: &[(&str, Vec<usize>)]) -> Result<()> {
        Ok(())
    }

    fn read(&self, tensor: &str, _: usize, _: &mut [f32]) -> Result<()> {
        bail!("{tensor} has not been downloaded")
    }
}
