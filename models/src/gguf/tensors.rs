//! A GGUF file's weights, with the names, the order and the values that a safetensors checkpoint has.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use standfast_device::{BLOCK, Format, QuantRow};

use super::blocks::{can_copy_blocks, copy_blocks, dequantize, unpack, with_small_blocks};
use super::conversion::{Changes, Conversion};
use super::header::{Header, StoredTensor};
use super::names::stored_name;
use super::tensor_type::TensorType;
use crate::packed_weights::{self, TensorSource};

/// Far more than a head has pairs.
const ROPE_FACTORS_MAX: usize = 1 << 16;

pub struct GgufTensors {
    /// Of the first part, for messages.
    path: PathBuf,
    /// Those that the model must have a place for.
    tensors: BTreeMap<String, StoredTensor>,
    conversion: Conversion,
}

/// A checkpoint's tensor: all of a stored one, or one expert's rows.
struct View<'a> {
    name: &'a str,
    tensor: &'a StoredTensor,
    expert: Option<usize>,
    /// If the gate and up matrices are stored as one, which of them.
    half: Option<usize>,
    changes: Changes,
}

pub fn read_vector(header: &Header, name: &str) -> Result<Option<Vec<f32>>> {
    let Some(tensor) = header.tensors.get(name) else { return Ok(None) };
    let shape = &tensor.shape;
    ensure!(
        shape.len() == 1 && shape[0] <= ROPE_FACTORS_MAX,
        "{name} has shape {shape:?}, which does not fit the heads"
    );
    let (mut bytes, mut values) = (vec![0; tensor.row_bytes], vec![0.0; shape[0]]);
    tensor.file.file.read_exact_at(&mut bytes, tensor.offset)?;
    dequantize(tensor.kind, &bytes, &mut values);
    Ok(Some(values))
}

impl GgufTensors {
    pub(super) fn new(path: PathBuf, tensors: BTreeMap<String, StoredTensor>, conversion: Conversion) -> Self {
        Self { path, tensors, conversion }
    }

    fn find(&self, name: &str) -> Option<View<'_>> {
        let (name, expert) = stored_name(self.conversion.family, name)?;
        let fused = |(half, part): (usize, &str)| {
            let found = self.tensors.get_key_value(&format!("{}ffn_gate_up_exps.weight", name.strip_suffix(part)?));
            Some((found?, Some(half)))
        };
        let ((name, tensor), half) = match self.tensors.get_key_value(&name) {
            Some(found) => (found, None),
            None => ["ffn_gate_exps.weight", "ffn_up_exps.weight"].into_iter().enumerate().find_map(fused)?,
        };
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let changes = self.conversion.changes(in_layer.map_or(name, |(_, rest)| rest));
        Some(View { name, tensor, expert, half, changes })
    }

    fn checked(&self, name: &str) -> View<'_> {
        self.find(name).expect("the tensors have been checked")
    }

    /// The row's columns are in the file's order.
    fn read_bytes(&self, view: &View, row: usize, out: &mut [u8]) -> Result<()> {
        let row = view.first_row() + view.changes.rows.map_or(row, |rows| rows.stored_index(row));
        let read = view.tensor.file.file.read_exact_at(out, view.tensor.offset + (row * view.tensor.row_bytes) as u64);
        read.with_context(|| format!("cannot read {}", view.tensor.file.path.display()))
    }
}

impl View<'_> {
    fn width(&self) -> usize {
        self.tensor.shape[self.tensor.shape.len() - 1]
    }

    /// That of its codes, unless its columns are moved in runs that cut blocks of 32.
    fn exact_format(&self) -> Option<Format> {
        let is_cut = self.changes.columns.is_some_and(|columns| !columns.run.is_multiple_of(BLOCK));
        self.tensor.kind.exact_format().filter(|_| !is_cut)
    }

    /// Eight bits add little to the error of any coarser type.
    fn format(&self) -> Format {
        match (self.tensor.kind, self.exact_format()) {
            (TensorType::F32 | TensorType::Bf16, _) => Format::Bf16,
            (TensorType::F16, _) => Format::F16,
            // Columns that move leave the block whose scale they shared.
            (_, Some(format)) if self.changes.columns.is_some() => with_small_blocks(format).unwrap_or(Format::Q8_0),
            (_, format) => format.unwrap_or(Format::Q8_0),
        }
    }

    fn first_row(&self) -> usize {
        let rows: usize = self.tensor.shape.iter().skip(1).rev().skip(1).product();
        self.expert.unwrap_or(0) * rows + self.half.unwrap_or(0) * rows / 2
    }

    /// Says which shape the stored tensor must have. The converter drops some dimensions of one.
    fn stored_shape(&self, wanted: &[usize], experts: usize) -> Vec<usize> {
        let mut shape = wanted.to_vec();
        if self.half.is_some() {
            shape[0] *= 2;
        }
        if self.expert.is_some() {
            shape.insert(0, experts);
        } else if shape.len() == self.tensor.shape.len() + 1 && shape[shape.len() - 2] == 1 {
            shape.remove(shape.len() - 2);
        }
        shape
    }
}

impl TensorSource for GgufTensors {
    fn has(&self, tensor: &str) -> bool {
        self.find(tensor).is_some()
    }

    fn format(&self, tensor: &str) -> Format {
        self.find(tensor).map_or(Format::Bf16, |view| view.format())
    }

    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()> {
        let (path, family) = (self.path.display(), self.conversion.family);
        let experts =
            wanted.iter().filter_map(|(name, _)| stored_name(family, name)?.1).max().map_or(0, |last| last + 1);
        let mut used = HashSet::new();
        for (name, shape) in wanted {
            let Some(view) = self.find(name) else {
                let name = stored_name(family, name).map_or(name.to_string(), |(name, _)| name);
                bail!("{path} lacks the tensor {name}, which its settings call for");
            };
            let (name, expected, shape) = (view.name, view.stored_shape(shape, experts), &view.tensor.shape);
            ensure!(*shape == expected, "{name} in {path} has shape {shape:?}, but its settings call for {expected:?}");
            used.insert(name);
        }
        match self.tensors.keys().find(|name| !used.contains(name.as_str())) {
            Some(name) => bail!("{path} has the tensor {name}, which is not supported"),
            None => Ok(()),
        }
    }

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()> {
        let view = self.checked(tensor);
        let (width, mut bytes) = (view.width(), vec![0; view.tensor.row_bytes]);
        let first = row * out.len() / width;
        for (row, out) in (first..).zip(out.chunks_mut(width)) {
            self.read_bytes(&view, row, &mut bytes)?;
            dequantize(view.tensor.kind, &bytes, out);
            if let Some(columns) = view.changes.columns {
                let stored = out.to_vec();
                out.iter_mut().enumerate().for_each(|(column, out)| *out = stored[columns.stored_index(column)]);
            }
        }
        if let Some(restore) = view.changes.restore {
            out.iter_mut().for_each(|value| *value = restore(*value));
        }
        Ok(())
    }

    fn read_16_bit(&self, name: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        let view = self.checked(name);
        match (view.tensor.kind, format, view.changes.columns) {
            (TensorType::Bf16, Format::Bf16, None) | (TensorType::F16, Format::F16, None) => {
                self.read_bytes(&view, row, bytemuck::cast_slice_mut(out))
            }
            _ => packed_weights::round_to_16_bit(self, name, row, format, out),
        }
    }

    fn read_quantized(&self, name: &str, row: usize, out: &mut QuantRow) -> Result<()> {
        let view = self.checked(name);
        let (kind, columns) = (view.tensor.kind, view.changes.columns);
        let is_as_stored = |format| format == out.format && columns.is_none();
        let exact = view.exact_format().filter(|&format| is_as_stored(format) || can_copy_blocks(format, out.format));
        let Some(format) = exact else { return packed_weights::quantize_row(self, name, row, out) };
        let mut bytes = vec![0; view.tensor.row_bytes];
        self.read_bytes(&view, row, &mut bytes)?;
        if is_as_stored(format) {
            unpack(kind, &bytes, out);
        } else {
            let mut stored = QuantRow::new(format, out.in_features);
            unpack(kind, &bytes, &mut stored);
            copy_blocks(&stored, out, |block| columns.map_or(block, |columns| columns.stored_index(block * BLOCK) / BLOCK));
        }
        Ok(())
    }
}
