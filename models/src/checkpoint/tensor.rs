//! One tensor of a safetensors file, or one expert's share of it.

use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use half::{bf16, f16};
use safetensors::Dtype;
use standfast_device::{BLOCK, Format, QuantBlock, QuantRow};

use crate::files::OpenFile;

pub const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

#[derive(Clone)]
pub struct Tensor {
    /// As the file has it, for messages.
    pub name: String,
    pub shard: Arc<OpenFile>,
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub layout: Layout,
}

#[derive(Clone)]
pub enum Layout {
    Plain,
    /// Its rows are columns in the file, where `ways` tensors take turns. It has this `turn`.
    Transposed {
        turn: usize,
        ways: usize,
        last_read: Arc<LastRead>,
    },
    /// Two codes in a byte, and an exponent in `scales` for each block. In both, the rows of `ways` tensors take turns.
    Mxfp4 {
        turn: usize,
        ways: usize,
        scales: Box<Tensor>,
    },
}

/// A column is spread over all of its matrix, so the last such matrix is kept in memory, with its name and offset.
#[derive(Default)]
pub struct LastRead(Mutex<(String, u64, Arc<Vec<u8>>)>);

impl Tensor {
    pub fn is_mxfp4(&self) -> bool {
        matches!(self.layout, Layout::Mxfp4 { .. })
    }

    /// One of the equal pieces that its values are cut into.
    pub fn piece(&self, index: usize, pieces: usize, shape: Vec<usize>) -> Self {
        let bytes = self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8 / pieces;
        Self { offset: self.offset + (index * bytes) as u64, shape, ..self.clone() }
    }

    /// By value, whatever their types.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        const PIECE_VALUES: usize = 1 << 16;
        let is_float = |tensor: &Self| FLOATS.contains(&tensor.dtype);
        if self.shape != other.shape || !is_float(self) || !is_float(other) {
            return Ok(false);
        }
        let values: usize = self.shape.iter().product();
        for first in (0..values).step_by(PIECE_VALUES) {
            let mut pieces = [0, 1].map(|_| vec![0.0; PIECE_VALUES.min(values - first)]);
            self.read_f32(first, &mut pieces[0])?;
            other.read_f32(first, &mut pieces[1])?;
            if pieces[0] != pieces[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Unless the layout is plain, `out` is one row.
    pub fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        if self.is_mxfp4() {
            let mut blocks = QuantRow::new(Format::Mxfp4, out.len());
            self.read_blocks(first / out.len(), &mut blocks)?;
            blocks.dequantize(out);
            return Ok(());
        }
        let widen = match self.dtype {
            Dtype::BF16 => |bits| bf16::from_bits(bits).to_f32(),
            Dtype::F16 => |bits| f16::from_bits(bits).to_f32(),
            _ => return self.read(first, out),
        };
        let mut narrow = vec![0u16; out.len()];
        self.read(first, &mut narrow)?;
        out.iter_mut().zip(narrow).for_each(|(out, bits)| *out = widen(bits));
        Ok(())
    }

    /// `T` has the size of its values.
    pub fn read<T: bytemuck::Pod>(&self, first: usize, out: &mut [T]) -> Result<()> {
        let Layout::Transposed { turn, ways, last_read } = &self.layout else { return self.read_stored(first, out) };
        let values = self.shape.iter().product::<usize>() * ways;
        let stored = {
            let mut last = last_read.0.lock().unwrap_or_else(PoisonError::into_inner);
            if (&last.0, last.1) != (&self.name, self.offset) {
                let mut bytes = vec![0u8; values * size_of::<T>()];
                self.read_stored(0, &mut bytes)?;
                *last = (self.name.clone(), self.offset, Arc::new(bytes));
            }
            Arc::clone(&last.2)
        };
        let (start, step) = (first / out.len() * ways + turn, values / out.len());
        let column = stored.chunks_exact(size_of::<T>()).skip(start).step_by(step);
        out.iter_mut().zip(column).for_each(|(out, bytes)| *out = bytemuck::pod_read_unaligned(bytes));
        Ok(())
    }

    pub fn read_blocks(&self, row: usize, out: &mut QuantRow) -> Result<()> {
        let Layout::Mxfp4 { turn, ways, scales } = &self.layout else { unreachable!("only MXFP4 is stored in blocks") };
        let blocks = out.scales.len();
        let (first, mut codes, mut exponents) =
            ((row * ways + turn) * blocks, vec![[0u8; BLOCK / 2]; blocks], vec![0u8; blocks]);
        self.read_stored(first, &mut codes)?;
        scales.read_stored(first, &mut exponents)?;
        for (index, (codes, exponent)) in codes.into_iter().zip(exponents).enumerate() {
            let codes = std::array::from_fn(|at| codes[at / 2] >> (at % 2 * 4) & 0xf);
            out.set_block(index, &QuantBlock::from_mxfp4(exponent, codes));
        }
        Ok(())
    }

    fn read_stored<T: bytemuck::Pod>(&self, first: usize, out: &mut [T]) -> Result<()> {
        let offset = self.offset + (first * size_of::<T>()) as u64;
        let read = self.shard.file.read_exact_at(bytemuck::cast_slice_mut(out), offset);
        read.with_context(|| format!("cannot read {}", self.shard.path.display()))
    }
}
