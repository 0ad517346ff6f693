//! One tensor of a safetensors file, or one expert's share of it.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use half::{bf16, f16};
use safetensors::Dtype;
use standfast_device::e4m3;

use super::transposed::Transposed;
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

/// In the file, the rows of `ways` tensors take turns, and it has this `turn`.
#[derive(Clone)]
pub struct Layout {
    pub turn: usize,
    pub ways: usize,
    /// If those rows are the file's columns.
    pub transposed: Option<Arc<Transposed>>,
}

impl Layout {
    pub const PLAIN: Self = Self { turn: 0, ways: 1, transposed: None };
}

impl Tensor {
    /// Its name and its file's, for messages.
    pub fn place(&self) -> String {
        format!("{} in {}", self.name, self.shard.path.display())
    }

    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// Of all the tensors that take turns.
    fn stored_bytes(&self) -> usize {
        self.values() * self.layout.ways * self.dtype.bitsize() / 8
    }

    /// One of the equal pieces that its values are cut into.
    pub fn piece(&self, index: usize, pieces: usize, shape: Vec<usize>) -> Self {
        Self { offset: self.offset + (index * (self.stored_bytes() / pieces)) as u64, shape, ..self.clone() }
    }

    /// By value, whatever their types.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        const PIECE_VALUES: usize = 1 << 16;
        let is_float = |tensor: &Self| FLOATS.contains(&tensor.dtype);
        if self.shape != other.shape || !is_float(self) || !is_float(other) {
            return Ok(false);
        }
        for first in (0..self.values()).step_by(PIECE_VALUES) {
            let mut pieces = [0, 1].map(|_| vec![0.0; PIECE_VALUES.min(self.values() - first)]);
            self.read_f32(first, &mut pieces[0])?;
            other.read_f32(first, &mut pieces[1])?;
            if pieces[0] != pieces[1] {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Unless the layout is plain, `out` is one row. So it is for the next. A U8 is a scale's exponent.
    pub fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        match self.dtype {
            Dtype::BF16 => self.widen(first, out, |bits| bf16::from_bits(bits).to_f32()),
            Dtype::F16 => self.widen(first, out, |bits| f16::from_bits(bits).to_f32()),
            Dtype::F8_E4M3 => self.widen(first, out, |code| if is_e4m3_nan(code) { f32::NAN } else { e4m3(code) }),
            Dtype::U8 | Dtype::F8_E8M0 => self.widen(first, out, |power: u8| f32::from_bits(u32::from(power) << 23)),
            _ => self.read(first, out),
        }
    }

    fn widen<T: bytemuck::Pod>(&self, first: usize, out: &mut [f32], widen: impl Fn(T) -> f32) -> Result<()> {
        let mut narrow = vec![T::zeroed(); out.len()];
        self.read(first, &mut narrow)?;
        out.iter_mut().zip(narrow).for_each(|(out, narrow)| *out = widen(narrow));
        Ok(())
    }

    /// `first` counts in `T`s.
    pub fn read<T: bytemuck::Pod>(&self, first: usize, out: &mut [T]) -> Result<()> {
        let (Layout { turn, ways, transposed }, out) = (&self.layout, bytemuck::cast_slice_mut::<T, u8>(out));
        let start = first * size_of::<T>() * ways + turn * out.len();
        let Some(transposed) = transposed else { return self.read_stored(start, out) };
        let value_bytes = self.dtype.bitsize() / 8;
        let columns = transposed.get((&self.name, self.offset), [out.len() / value_bytes, value_bytes], || {
            let mut bytes = vec![0; self.stored_bytes()];
            self.read_stored(0, &mut bytes).map(|()| bytes)
        })?;
        out.copy_from_slice(&columns[start..][..out.len()]);
        Ok(())
    }

    /// Some bytes from its middle, whatever its layout.
    pub fn sample(&self) -> Result<Vec<u8>> {
        const SAMPLE_BYTES_MAX: usize = 4096;
        let mut sample = vec![0; SAMPLE_BYTES_MAX.min(self.stored_bytes())];
        self.read_stored((self.stored_bytes() - sample.len()) / 2, &mut sample).map(|()| sample)
    }

    fn read_stored(&self, start: usize, out: &mut [u8]) -> Result<()> {
        let read = self.shard.file.read_exact_at(out, self.offset + start as u64);
        read.with_context(|| format!("cannot read {}", self.shard.path.display()))
    }
}

pub fn is_e4m3_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}
