//! The weight image: planned from the config alone, then filled from the tensors and sealed.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use standfast_device::cuda::Allocator;
use standfast_device::{ALIGNMENT_BYTES, Format, ImageDraft, Levels, Matrix, Target, Vector};

/// A source of named tensors.
pub trait Tensors: Sync {
    /// The 16-bit format in which [`Self::read_row`] gives matrices.
    fn format(&self) -> Format;

    /// Checks that these tensors are there, with these shapes, and that no other one matters.
    fn check(&self, wanted: &[(&str, Vec<usize>)]) -> Result<()>;

    fn read_row(&self, tensor: &str, row: usize, out: &mut [u16]) -> Result<()>;

    fn read_vector(&self, tensor: &str, out: &mut [f32]) -> Result<()>;
}

pub struct Image {
    target: Target,
    format: Format,
    bytes: usize,
    /// Each matrix, with the tensors that are stacked in it and their numbers of rows.
    matrices: Vec<(Matrix, Vec<(String, usize)>)>,
    vectors: Vec<(Vector, String)>,
}

impl Image {
    pub fn new(target: Target, format: Format) -> Self {
        Self { target, format, bytes: 0, matrices: Vec::new(), vectors: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn vector(&mut self, tensor: String, len: usize) -> Vector {
        let vector = Vector { offset: self.bytes, len };
        self.bytes += (len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
        self.vectors.push((vector, tensor));
        vector
    }

    /// Tensors that multiply the same input, stacked into one product.
    pub fn matrix<const N: usize>(&mut self, parts: [(String, usize); N], depth: usize) -> Matrix {
        let outputs = parts.iter().map(|(_, rows)| rows).sum();
        self.place(Matrix { offset: self.bytes, outputs, depth, format: self.format, gated: false }, parts.into())
    }

    /// An embedding table or an output head. Fewer than eight bits do most harm here.
    pub fn vocabulary_matrix(&mut self, tensor: &str, outputs: usize, depth: usize) -> Matrix {
        let format = if self.format == Format::Q4_0 { Format::Q8_0 } else { self.format };
        self.place(Matrix { offset: self.bytes, outputs, depth, format, gated: false }, vec![(tensor.into(), outputs)])
    }

    pub fn gated_matrix(&mut self, gate: String, up: String, outputs: usize, depth: usize) -> Matrix {
        let matrix = Matrix { offset: self.bytes, outputs, depth, format: self.format, gated: true };
        self.place(matrix, vec![(gate, outputs), (up, outputs)])
    }

    fn place(&mut self, matrix: Matrix, parts: Vec<(String, usize)>) -> Matrix {
        self.bytes += self.target.packed_bytes(&matrix);
        self.matrices.push((matrix, parts));
        matrix
    }

    /// Returns the image's handle and size.
    pub fn fill(&self, tensors: &dyn Tensors, gpu: Option<Allocator>) -> Result<(OwnedFd, usize)> {
        let mut wanted: Vec<_> = self.vectors.iter().map(|(vector, name)| (name.as_str(), vec![vector.len])).collect();
        for (matrix, parts) in &self.matrices {
            wanted.extend(parts.iter().map(|(name, rows)| (name.as_str(), vec![*rows, matrix.depth])));
        }
        tensors.check(&wanted)?;

        let mut draft = ImageDraft::create(gpu, self.bytes).context("cannot get memory for the weights")?;
        for (vector, name) in &self.vectors {
            let mut values = vec![0.0; vector.len];
            tensors.read_vector(name, &mut values)?;
            draft.write_vector(vector.offset, &values)?;
        }
        for (matrix, parts) in &self.matrices {
            let read = |mut row, out: &mut [u16]| {
                let mut parts = parts.iter();
                loop {
                    match parts.next().expect("the parts add up to the matrix") {
                        (name, rows) if row < *rows => return tensors.read_row(name, row, out),
                        (_, rows) => row -= rows,
                    }
                }
            };
            match matrix.format.quantized_bits() {
                None => draft.write_matrix(matrix, read)?,
                Some(bits) => draft.write_levels(matrix, |row, blocks| {
                    let (mut narrow, format) = (vec![0; matrix.depth], tensors.format());
                    let widen =
                        |narrow: Vec<u16>| narrow.into_iter().map(|bits| format.widen(bits)).collect::<Vec<_>>();
                    read(row, &mut narrow).map(|()| Levels::of_row(&widen(narrow), bits, blocks))
                })?,
            }
        }
        Ok(draft.finish()?)
    }
}
