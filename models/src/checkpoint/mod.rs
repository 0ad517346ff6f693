//! Safetensors weights, in one file or in shards.
//!
//! Rows are read as they are needed and nothing is mapped, so the loader needs little memory beyond the packed weights, and
//! a file that changes under it gives an error instead of a signal.

mod names;
mod tensor;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use standfast_device::{Format, QuantRow};

use self::tensor::{FLOATS, Layout, Tensor};
use crate::config::Family;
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
    /// The file to name when a tensor is missing.
    entry: &'static str,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn open(files: &Files, family: Family) -> Result<Self> {
        let (entry, shards) = match files.open(SINGLE_FILE)? {
            Ok(file) => (SINGLE_FILE, vec![file]),
            Err(error) => (INDEX_FILE, shards(files, &error)?),
        };
        let mut tensors = HashMap::new();
        for shard in shards.into_iter().map(Arc::new) {
            tensors.extend(read_header(&shard).with_context(|| format!("cannot read {}", shard.path.display()))?);
        }
        Ok(Self { tensors: names::for_plans(tensors, family)?, entry })
    }

    /// For a model that says its embeddings are its output head. As in transformers, either tensor stands for both,
    /// and two that differ stay apart. Says whether they are one.
    pub fn tie_embeddings(&mut self) -> Result<bool> {
        let is_one = match [EMBEDDINGS, OUTPUT_HEAD].map(|name| self.tensors.get(name)) {
            [Some(embeddings), Some(head)] => embeddings.equals(head)?,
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
        (name.clone(), Tensor { name, shard, offset, dtype: info.dtype, shape, layout: Layout::Plain })
    });
    Ok(tensors.collect())
}

impl TensorSource for Checkpoint {
    /// F32 becomes BF16, which has its range.
    fn format(&self, tensor: &str) -> Format {
        match self.tensors.get(tensor) {
            Some(tensor) if tensor.is_mxfp4() => Format::Mxfp4,
            Some(Tensor { dtype: Dtype::F16, .. }) => Format::F16,
            _ => Format::Bf16,
        }
    }

    fn has(&self, tensor: &str) -> bool {
        self.tensors.contains_key(tensor)
    }

    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()> {
        for (name, expected) in wanted {
            let Some(tensor @ Tensor { name, shard, dtype, shape, .. }) = self.tensors.get(*name) else {
                bail!("{} lacks the tensor {name}, which config.json calls for", self.entry);
            };
            let path = shard.path.display();
            ensure!(shape == expected, "{name} in {path} has shape {shape:?}, but config.json calls for {expected:?}");
            ensure!(
                FLOATS.contains(dtype) || tensor.is_mxfp4(),
                "{name} in {path} is {dtype}; only BF16, F16 and F32 are supported"
            );
        }
        let wanted: HashSet<_> = wanted.iter().map(|&(name, _)| name).collect();
        let unused =
            self.tensors.keys().filter(|name| !wanted.contains(name.as_str()) && !families::is_redundant(name));
        match unused.min().map(|name| &self.tensors[name]) {
            Some(Tensor { name, shard, .. }) => {
                bail!("config.json has no place for {name} in {}", shard.path.display())
            }
            None => Ok(()),
        }
    }

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        self.tensors[tensor].read_f32(row * out.len(), out)
    }

    fn read_16_bit(&self, name: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        match (self.tensors[name].dtype, format) {
            (Dtype::BF16, Format::Bf16) | (Dtype::F16, Format::F16) => self.tensors[name].read(row * out.len(), out),
            _ => packed_weights::round_to_16_bit(self, name, row, format, out),
        }
    }

    fn read_quantized(&self, name: &str, row: usize, out: &mut QuantRow) -> Result<()> {
        match &self.tensors[name] {
            tensor if tensor.is_mxfp4() => tensor.read_blocks(row, out),
            _ => packed_weights::quantize_row(self, name, row, out),
        }
    }
}

/// Stands for a checkpoint's tensors before they are downloaded. It knows their formats, and so the room that they take.
pub struct ExpectedTensors {
    pub has_mxfp4_experts: bool,
}

impl TensorSource for ExpectedTensors {
    fn format(&self, tensor: &str) -> Format {
        if self.has_mxfp4_experts && tensor.contains(".experts.") { Format::Mxfp4 } else { Format::Bf16 }
    }

    fn check(&self, _: &[(&str, Vec<usize>)]) -> Result<()> {
        Ok(())
    }

    fn read(&self, tensor: &str, _: usize, _: &mut [f32]) -> Result<()> {
        bail!("{tensor} has not been downloaded")
    }
}
