//! A matrix that is stored as several tensors: its codes, its scales, and perhaps zero points and a factor.

use anyhow::{Result, ensure};
use half::f16;
use safetensors::Dtype;
use standfast_device::{Format, QuantRow};

use super::tensor::{Tensor, is_e4m3_nan};

/// Each tensor is two-dimensional, with the matrix's rows first.
pub struct Quantized {
    pub format: Format,
    pub shape: [usize; 2],
    pub codes: Integers,
    pub scales: Tensor,
    /// The rows, and the columns, that share a scale.
    pub spans: [usize; 2],
    /// As many as there are scales. Without them the middle code is zero.
    pub zero_points: Option<Integers>,
    /// For all scales.
    pub factor: f32,
}

/// Codes or zero points, of the format's bits.
pub struct Integers {
    pub tensor: Tensor,
    pub packing: Packing,
    /// What makes them count from zero, as codes do. The sum wraps around.
    pub addend: u8,
}

#[derive(Clone, Copy)]
pub enum Packing {
    /// A row's integers follow each other, from the lowest bits on. An I8 holds only one.
    Columns,
    /// A word of 32 bits has those of neighbouring rows.
    Rows,
    /// The same, but with the even rows first.
    AwqRows,
}

impl Quantized {
    pub fn read_row(&self, row: usize, out: &mut QuantRow) -> Result<()> {
        let (encoding, columns, groups) = (out.encoding(), self.shape[1], self.scales.shape[1]);
        self.codes.read(row, encoding.bits, &mut out.codes[..columns])?;
        let has_nan = self.format == Format::Fp8 && out.codes.iter().fold(false, |has, &code| has | is_e4m3_nan(code));
        ensure!(!has_nan, "{} has a weight that is no number", self.codes.tensor.place());

        let (mut scales, mut zero_points) = (vec![0.0; groups], vec![1 << (encoding.bits - 1); groups]);
        self.scales.read_f32(row / self.spans[0] * groups, &mut scales)?;
        ensure!(scales.iter().all(|scale| scale.is_finite()), "{} has a scale that is no number", self.scales.place());
        if let Some(stored) = &self.zero_points {
            stored.read(row / self.spans[0], encoding.bits, &mut zero_points)?;
        }
        let group = |block: usize| (block * encoding.block / self.spans[1]).min(groups - 1);
        out.scales.iter_mut().enumerate().for_each(|(block, out)| *out = scales[group(block)]);
        out.zero_points.iter_mut().enumerate().for_each(|(block, out)| *out = zero_points[group(block)]);
        // The levels of four-bit floats are doubled.
        match self.format {
            Format::Nvfp4 => out.factor = self.factor / 2.0,
            Format::Mxfp4 => out.scales.iter_mut().for_each(|scale| *scale = f16::from_f32(*scale / 2.0).into()),
            Format::Fp8 => {}
            _ => out.normalize_scales(),
        }
        Ok(())
    }
}

impl Integers {
    /// Whether it has just the room for this many rows and columns.
    pub fn fits(&self, [rows, columns]: [usize; 2], bits: usize) -> bool {
        let Tensor { dtype, shape, .. } = &self.tensor;
        let packed = |count: usize| count.div_ceil(dtype.bitsize() / bits);
        match (self.packing, dtype) {
            (Packing::Columns, Dtype::I8 | Dtype::F8_E4M3) => *shape == [rows, columns],
            (Packing::Columns, Dtype::U8 | Dtype::I32) => *shape == [rows, packed(columns)],
            (Packing::Rows | Packing::AwqRows, Dtype::I32) => *shape == [packed(rows), columns],
            _ => false,
        }
    }

    fn read(&self, row: usize, bits: usize, out: &mut [u8]) -> Result<()> {
        let (in_word, mask) = (32 / bits, u8::MAX >> (8 - bits));
        let place = match self.packing {
            Packing::Columns => None,
            Packing::Rows => Some(row % in_word),
            Packing::AwqRows => Some(row % 2 * in_word / 2 + row % in_word / 2),
        };
        if let Some(place) = place {
            let mut words = vec![0u32; out.len()];
            self.tensor.read(row / in_word * words.len(), &mut words)?;
            // GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
            let addends = u32::MAX / u32::from(mask) * u32::from(self.addend);
            let integer = |word: u32| (word.wrapping_add(addends) >> (place * bits)) as u8 & mask;
            out.iter_mut().zip(words).for_each(|(out, word)| *out = integer(word));
        } else {
            let mut bytes = vec![0u8; self.tensor.shape[1] * self.tensor.dtype.bitsize() / 8];
            self.tensor.read(row * bytes.len(), &mut bytes)?;
            if bits == 8 || self.tensor.dtype == Dtype::I8 {
                out.copy_from_slice(&bytes[..out.len()]);
            } else {
                out.iter_mut().enumerate().for_each(|(at, out)| *out = bytes[at / 2] >> (at % 2 * 4));
            }
            out.iter_mut().for_each(|integer| *integer = integer.wrapping_add(self.addend) & mask);
        }
        Ok(())
    }
}
