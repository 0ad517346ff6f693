//! All of a model's weights in one block of memory, in a device's layout. It is planned first, then filled from the tensors.

use anyhow::Result;
use half::{bf16, f16};
use sha2::{Digest, Sha256};
use standfast_device::{ALIGNMENT_BYTES, Activation, Format, Matrix, QuantBlock, Target, Vector, WeightsWriter};

/// A source of named tensors. A vector is one row.
pub trait TensorSource: Sync {
    /// The format that loses least of a matrix.
    fn format(&self, tensor: &str) -> Format;

    /// Checks that these tensors are there, with these shapes, and that no other one matters.
    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()>;

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()>;

    /// In a 16-bit format.
    fn read_16_bit(&self, tensor: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        round_to_16_bit(self, tensor, row, format, out)
    }

    fn read_quantized(
        &self,
        tensor: &str,
        row: usize,
        in_features: usize,
        bits: usize,
        out: &mut [QuantBlock],
    ) -> Result<()> {
        quantize_row(self, tensor, row, in_features, bits, out)
    }
}

pub fn round_to_16_bit(
    source: &(impl TensorSource + ?Sized),
    tensor: &str,
    row: usize,
    format: Format,
    out: &mut [u16],
) -> Result<()> {
    let mut values = vec![0.0; out.len()];
    source.read(tensor, row, &mut values)?;
    for (out, value) in out.iter_mut().zip(values) {
        *out = if format == Format::F16 { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() };
    }
    Ok(())
}

pub fn quantize_row(
    source: &(impl TensorSource + ?Sized),
    tensor: &str,
    row: usize,
    in_features: usize,
    bits: usize,
    out: &mut [QuantBlock],
) -> Result<()> {
    let mut values = vec![0.0; in_features];
    source.read(tensor, row, &mut values).map(|()| QuantBlock::of_row(&values, bits, out))
}

/// Tensors that are stacked in one matrix, with their numbers of rows.
type Parts = Vec<(String, usize)>;

pub struct PackedWeights<'a> {
    target: Target,
    /// The finest format that a matrix may have.
    quantize: Option<Format>,
    tensors: &'a dyn TensorSource,
    bytes: usize,
    matrices: Vec<(Matrix, Parts)>,
    /// Each is the first row of a tensor with that shape.
    vectors: Vec<(Vector, String, Vec<usize>)>,
}

impl<'a> PackedWeights<'a> {
    pub fn new(target: Target, quantize: Option<Format>, tensors: &'a dyn TensorSource) -> Self {
        Self { target, quantize, tensors, bytes: 0, matrices: Vec::new(), vectors: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn vector(&mut self, tensor: String, len: usize) -> Vector {
        self.stacked_vector([(tensor, len)])
    }

    pub fn stacked_vector<const N: usize>(&mut self, parts: [(String, usize); N]) -> Vector {
        let whole = self.place_vector(parts.iter().map(|(_, len)| len).sum());
        let mut offset = whole.offset;
        for (tensor, len) in parts {
            self.vectors.push((Vector { offset, len }, tensor, vec![len]));
            offset += len * size_of::<f32>();
        }
        whole
    }

    pub fn first_row(&mut self, tensor: &str, rows: usize, len: usize) -> Vector {
        let vector = self.place_vector(len);
        self.vectors.push((vector, tensor.into(), vec![rows, len]));
        vector
    }

    fn place_vector(&mut self, len: usize) -> Vector {
        let vector = Vector { offset: self.bytes, len };
        self.bytes += (len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
        vector
    }

    /// Tensors that multiply the same input, stacked into one matmul.
    pub fn matrix<const N: usize>(&mut self, parts: [(String, usize); N], in_features: usize) -> Matrix {
        let out_features = parts.iter().map(|(_, rows)| rows).sum();
        self.place(parts.into(), [out_features, in_features], Activation::None, self.quantize)
    }

    /// An embedding table or an output head. Fewer than eight bits do most harm here.
    pub fn vocabulary_matrix(&mut self, tensor: &str, out_features: usize, in_features: usize) -> Matrix {
        self.place(
            vec![(tensor.into(), out_features)],
            [out_features, in_features],
            Activation::None,
            self.quantize.and(Some(Format::Q8_0)),
        )
    }

    pub fn gated_matrix(&mut self, gate: String, up: String, out_features: usize, in_features: usize) -> Matrix {
        self.place(
            vec![(gate, out_features), (up, out_features)],
            [out_features, in_features],
            Activation::SwiGlu,
            self.quantize,
        )
    }

    fn place(
        &mut self,
        parts: Parts,
        [out_features, in_features]: [usize; 2],
        activation: Activation,
        quantize: Option<Format>,
    ) -> Matrix {
        let stored = parts.iter().map(|(name, _)| self.tensors.format(name)).reduce(common_format);
        let format = match (stored.expect("a matrix has parts"), quantize) {
            (Format::Q4_0, _) => Format::Q4_0,
            (_, Some(format)) => format,
            (Format::F16, None) if !self.target.supports(Format::F16) => Format::Bf16,
            (stored, None) => stored,
        };
        let matrix =
            Matrix { offset: self.bytes, out_features, in_features, format, bias: None, activation, factor: 1.0 };
        self.bytes += self.target.packed_bytes(&matrix);
        self.matrices.push((matrix, parts));
        matrix
    }

    /// A hash of the plan and of a row of each tensor: a read-only volume may give different files the same times.
    pub fn cache_key(&self) -> Result<String> {
        let mut hasher =
            Sha256::new_with_prefix(format!("{} {:?} {:?}", self.target.layout(), self.matrices, self.vectors));
        for (matrix, parts) in &self.matrices {
            let mut row = vec![0.0; matrix.in_features];
            for (name, rows) in parts {
                self.tensors.read(name, rows / 2, &mut row)?;
                hasher.update(bytemuck::cast_slice(&row));
            }
        }
        Ok(hex::encode(hasher.finalize()))
    }

    pub fn check(&self) -> Result<()> {
        let mut wanted: Vec<_> = self.vectors.iter().map(|(_, name, shape)| (name.as_str(), shape.clone())).collect();
        for (matrix, parts) in &self.matrices {
            wanted.extend(parts.iter().map(|(name, rows)| (name.as_str(), vec![*rows, matrix.in_features])));
        }
        self.tensors.check(&wanted)
    }

    /// After [`Self::check`].
    pub fn fill(&self, writer: &mut WeightsWriter) -> Result<()> {
        for (vector, name, _) in &self.vectors {
            let mut values = vec![0.0; vector.len];
            self.tensors.read(name, 0, &mut values)?;
            writer.write_vector(vector.offset, &values)?;
        }
        for (matrix, parts) in &self.matrices {
            match matrix.format.quantized_bits() {
                None => writer.write_matrix(matrix, |row, out| {
                    let (name, row) = locate(parts, row);
                    self.tensors.read_16_bit(name, row, matrix.format, out)
                })?,
                Some(bits) => writer.write_quantized(matrix, |row, out| {
                    let (name, row) = locate(parts, row);
                    self.tensors.read_quantized(name, row, matrix.in_features, bits, out)
                })?,
            }
        }
        Ok(())
    }
}

/// Eight bits hold four exactly, and BF16 has the range of all the others.
fn common_format(first: Format, second: Format) -> Format {
    match (first.quantized_bits(), second.quantized_bits()) {
        _ if first == second => first,
        (Some(_), Some(_)) => Format::Q8_0,
        _ => Format::Bf16,
    }
}

fn locate(parts: &Parts, mut row: usize) -> (&str, usize) {
    for (name, rows) in parts {
        if row < *rows {
            return (name, row);
        }
        row -= rows;
    }
    unreachable!("the parts add up to the matrix")
}
