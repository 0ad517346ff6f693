//! All of a model's weights in one block of memory, in a device's layout. It is planned first, then filled from the tensors.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};
use sha2::{Digest, Sha256};
use standfast_device::{ALIGNMENT_BYTES, Activation, Format, Matrix, PART_ALIGNMENT, QuantRow, Target, Vector, WeightsWriter};

use crate::format_choice::{self, Recipe};

/// A source of tensors, with the names and values that a text model's checkpoint has. A vector is one row.
///
/// Experts have the same names in every family: `mlp.gate` for the router, and `mlp.experts.ID.gate_proj` and so on.
pub trait TensorSource: Sync {
    /// The format that loses least of a matrix.
    fn format(&self, tensor: &str) -> Format;

    /// Asked where checkpoints of one family differ.
    fn has(&self, _tensor: &str) -> bool {
        false
    }

    /// Checks that these tensors are there, with these shapes, and that no other one matters.
    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()>;

    fn read(&self, tensor: &str, row: usize, out: &mut [f32]) -> Result<()>;

    /// A few bytes that depend on a matrix's weights.
    fn sample(&self, tensor: &str, [rows, columns]: [usize; 2]) -> Result<Vec<u8>> {
        let mut row = vec![0.0; columns];
        self.read(tensor, rows / 2, &mut row).map(|()| bytemuck::cast_slice(&row).into())
    }

    /// In a 16-bit format.
    fn read_16_bit(&self, tensor: &str, row: usize, format: Format, out: &mut [u16]) -> Result<()> {
        round_to_16_bit(self, tensor, row, format, out)
    }

    /// The format is MXFP4 only if the tensor has it, and such a tensor is never asked for in Q4_0.
    fn read_quantized(&self, tensor: &str, row: usize, out: &mut QuantRow) -> Result<()> {
        quantize_row(self, tensor, row, out)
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

pub fn quantize_row(source: &(impl TensorSource + ?Sized), tensor: &str, row: usize, out: &mut QuantRow) -> Result<()> {
    let mut values = vec![0.0; out.in_features];
    source.read(tensor, row, &mut values).map(|()| out.round(&values))
}

/// Rows of a tensor, to be stacked with others in one matrix.
#[derive(Clone, Debug)]
pub struct Part {
    tensor: String,
    tensor_rows: usize,
    /// It takes these of every `period` rows.
    taken: Range<usize>,
    period: usize,
}

impl Part {
    pub fn new(tensor: String, rows: usize) -> Self {
        Self { tensor, tensor_rows: rows, taken: 0..rows, period: rows }
    }

    /// For a tensor in which runs of these lengths take turns.
    pub fn deal<const N: usize>(self, lengths: [usize; N]) -> [Self; N] {
        let (period, mut end) = (lengths.iter().sum(), 0);
        lengths.map(|len| {
            end += len;
            Self { taken: end - len..end, period, ..self.clone() }
        })
    }

    fn rows(&self) -> usize {
        self.tensor_rows / self.period * self.taken.len()
    }
}

/// From a tensor's values to a vector's.
#[derive(Clone, Copy, Debug)]
pub enum Transform {
    None,
    Add(f32),
    Multiply(f32),
    NegativeExp,
}

pub struct PackedWeights<'a> {
    target: Target,
    quantize: Option<Recipe>,
    tensors: &'a dyn TensorSource,
    bytes: usize,
    matrices: Vec<(Matrix, Vec<Part>)>,
    /// Each is the start of a tensor with that shape.
    vectors: Vec<(Vector, String, Vec<usize>, Transform)>,
    constants: Vec<(Vector, Vec<f32>)>,
    /// Tensors that are there and have no use, with their shapes.
    skipped: Vec<(String, Vec<usize>)>,
}

impl<'a> PackedWeights<'a> {
    pub fn new(target: Target, quantize: Option<Recipe>, tensors: &'a dyn TensorSource) -> Self {
        Self {
            target,
            quantize,
            tensors,
            bytes: 0,
            matrices: Vec::new(),
            vectors: Vec::new(),
            constants: Vec::new(),
            skipped: Vec::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.tensors.has(tensor)
    }

    /// Lets a checkpoint hold this tensor.
    pub fn skip(&mut self, tensor: String, shape: &[usize]) {
        if self.has(&tensor) {
            self.skipped.push((tensor, shape.into()));
        }
    }

    pub fn vector(&mut self, tensor: String, len: usize) -> Vector {
        self.stacked_vector([(tensor, len)])
    }

    pub fn transformed_vector(&mut self, tensor: String, shape: &[usize], transform: Transform) -> Vector {
        let vector = self.place_vector(shape.iter().product());
        self.vectors.push((vector, tensor, shape.into(), transform));
        vector
    }

    pub fn stacked_vector(&mut self, parts: impl IntoIterator<Item = (String, usize)>) -> Vector {
        let mut stacked = 0;
        for (tensor, len) in parts {
            let offset = self.bytes + stacked * size_of::<f32>();
            self.vectors.push((Vector { offset, len }, tensor, vec![len], Transform::None));
            stacked += len;
        }
        self.place_vector(stacked)
    }

    pub fn first_row(&mut self, tensor: &str, rows: usize, len: usize) -> Vector {
        let vector = self.place_vector(len);
        self.vectors.push((vector, tensor.into(), vec![rows, len], Transform::None));
        vector
    }

    pub fn constant(&mut self, values: Vec<f32>) -> Vector {
        let vector = self.place_vector(values.len());
        self.constants.push((vector, values));
        vector
    }

    fn place_vector(&mut self, len: usize) -> Vector {
        let vector = Vector { offset: self.bytes, len };
        self.bytes += (len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
        vector
    }

    /// Tensors that multiply the same input, stacked into one matmul.
    pub fn matrix(&mut self, parts: impl Into<Vec<Part>>, in_features: usize) -> Matrix {
        self.gated_matrix(parts.into(), in_features, Activation::None)
    }

    /// The same, but neighbours that differ in format get matrices of their own, if those can begin where they must.
    pub fn matrices_by_format(&mut self, parts: Vec<Part>, in_features: usize) -> Vec<Matrix> {
        let (mut runs, mut rows): (Vec<Vec<Part>>, usize) = (Vec::new(), 0);
        for part in parts {
            let is_aligned = rows.is_multiple_of(PART_ALIGNMENT);
            rows += part.rows();
            match runs.last_mut() {
                Some(run) if !is_aligned || self.have_one_format(run.iter().chain([&part]), in_features) => run.push(part),
                _ => runs.push(vec![part]),
            }
        }
        runs.into_iter().map(|run| self.matrix(run, in_features)).collect()
    }

    pub fn have_one_format<'p>(&self, parts: impl IntoIterator<Item = &'p Part>, in_features: usize) -> bool {
        let mut formats = parts.into_iter().map(|part| self.layer_format(part, in_features));
        formats.next().is_none_or(|first| formats.all(|format| format == first))
    }

    /// The gate's rows come first.
    pub fn gated_matrix(&mut self, parts: Vec<Part>, in_features: usize, activation: Activation) -> Matrix {
        self.expert_matrices(vec![parts], in_features, activation)
    }

    /// They follow each other, all in one format. Returns the first.
    pub fn expert_matrices(&mut self, experts: Vec<Vec<Part>>, in_features: usize, activation: Activation) -> Matrix {
        let formats = experts.iter().flatten().map(|part| self.layer_format(part, in_features));
        let format = formats.reduce(format_choice::common).expect("a matrix has parts");
        let placed: Vec<_> =
            experts.into_iter().map(|parts| self.place(parts, in_features, format, activation)).collect();
        placed[0]
    }

    /// An embedding table or an output head.
    pub fn vocabulary_matrix(&mut self, tensor: &str, out_features: usize, in_features: usize) -> Matrix {
        let parts = vec![Part::new(tensor.into(), out_features)];
        let format = self.format(tensor, self.quantize.map(|recipe| recipe.vocabulary_format(tensor, in_features)));
        self.place(parts, in_features, format, Activation::None)
    }

    /// A router, or a few gates. They keep 16 bits, since they are small and much depends on each of their results.
    pub fn precise_matrix(&mut self, parts: impl Into<Vec<Part>>, in_features: usize) -> Matrix {
        let parts = parts.into();
        let is_f16 = parts.iter().all(|part| self.format(&part.tensor, None) == Format::F16);
        self.place(parts, in_features, if is_f16 { Format::F16 } else { Format::Bf16 }, Activation::None)
    }

    fn layer_format(&self, part: &Part, in_features: usize) -> Format {
        self.format(&part.tensor, self.quantize.map(|recipe| recipe.format(&part.tensor, in_features)))
    }

    fn format(&self, tensor: &str, asked: Option<Format>) -> Format {
        match format_choice::smaller(self.tensors.format(tensor), asked) {
            format if self.target.supports(format) => format,
            Format::F16 => Format::Bf16,
            _ => Format::Q8_0,
        }
    }

    fn place(&mut self, parts: Vec<Part>, in_features: usize, format: Format, activation: Activation) -> Matrix {
        let out_features = parts.iter().map(Part::rows).sum();
        let mut matrix =
            Matrix { offset: self.bytes, out_features, in_features, format, bias: None, activation, factor: 1.0 };
        if matrix.is_gated() {
            matrix.out_features /= 2;
        }
        self.bytes += self.target.packed_bytes(&matrix);
        self.matrices.push((matrix, parts));
        matrix
    }

    /// A hash of the plan and of a sample of each tensor: a read-only volume may give different files the same times.
    pub fn cache_key(&self) -> Result<String> {
        let mut hasher =
            Sha256::new_with_prefix(format!("{} {:?} {:?}", self.target.layout(), self.matrices, self.vectors));
        self.constants.iter().for_each(|(_, values)| hasher.update(bytemuck::cast_slice::<f32, u8>(values)));
        for (matrix, parts) in &self.matrices {
            for part in parts {
                hasher.update(self.tensors.sample(&part.tensor, [part.tensor_rows, matrix.in_features])?);
            }
        }
        Ok(hex::encode(hasher.finalize()))
    }

    pub fn check(&self) -> Result<()> {
        let mut wanted: Vec<_> =
            self.vectors.iter().map(|(_, name, shape, _)| (name.as_str(), shape.clone())).collect();
        wanted.extend(self.skipped.iter().map(|(name, shape)| (name.as_str(), shape.clone())));
        for (matrix, parts) in &self.matrices {
            wanted.extend(parts.iter().map(|part| (part.tensor.as_str(), vec![part.tensor_rows, matrix.in_features])));
        }
        self.tensors.check(&wanted)
    }

    /// After [`Self::check`].
    pub fn fill(&self, writer: &mut WeightsWriter) -> Result<()> {
        self.constants.iter().try_for_each(|(vector, values)| writer.write_vector(vector.offset, values))?;
        for (vector, name, _, transform) in &self.vectors {
            let mut values = vec![0.0; vector.len];
            self.tensors.read(name, 0, &mut values)?;
            for value in &mut values {
                *value = match *transform {
                    Transform::None => *value,
                    Transform::Add(term) => *value + term,
                    Transform::Multiply(factor) => *value * factor,
                    Transform::NegativeExp => -f64::from(*value).exp() as f32,
                };
            }
            writer.write_vector(vector.offset, &values)?;
        }
        for (matrix, parts) in &self.matrices {
            match matrix.format.quantized_bits() {
                None => writer.write_matrix(matrix, |row, out| {
                    let (name, row) = locate(parts, row);
                    self.tensors.read_16_bit(name, row, matrix.format, out)
                })?,
                Some(_) => writer.write_quantized(matrix, |row, out| {
                    let (name, row) = locate(parts, row);
                    self.tensors.read_quantized(name, row, out)
                })?,
            }
        }
        Ok(())
    }
}

fn locate(parts: &[Part], mut row: usize) -> (&str, usize) {
    for part @ Part { tensor, taken, period, .. } in parts {
        if row < part.rows() {
            return (tensor, row / taken.len() * period + taken.start + row % taken.len());
        }
        row -= part.rows();
    }
    unreachable!("the parts add up to the matrix")
}
