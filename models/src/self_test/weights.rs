//! Seeded weights, which are the same for each target.

use std::io;
use std::os::fd::OwnedFd;

use half::bf16;
use standfast_device::cuda::Allocator;
use standfast_device::{ALIGNMENT_BYTES, Format, Matrix, Target, Vector, WeightsWriter};

pub struct Weights {
    target: Target,
    /// Each with the standard deviation of its weights.
    matrices: Vec<(Matrix, f32)>,
    /// Each with the mean of its values.
    vectors: Vec<(Vector, f32)>,
    bytes: usize,
}

impl Weights {
    pub fn new(target: Target) -> Self {
        Self { target, matrices: Vec::new(), vectors: Vec::new(), bytes: 0 }
    }

    /// The first of `count` that follow each other, as experts do. They get a bias of `bias_len` if `like` has one.
    pub fn matrices(&mut self, like: Matrix, count: usize, bias_len: usize, deviation: f32) -> Matrix {
        let bias = like.bias.map(|_| (0..count).map(|_| self.vector(bias_len, 0.0)).collect::<Vec<_>>()[0]);
        let first = Matrix { offset: self.bytes, bias, ..like };
        self.bytes += (count * self.target.packed_bytes(&first)).next_multiple_of(ALIGNMENT_BYTES);
        // The factor is not to change the size of the results.
        self.matrices.extend((0..count).map(|id| (self.target.expert(&first, id), deviation / like.factor)));
        first
    }

    /// Its values lie within a quarter of the mean.
    pub fn vector(&mut self, len: usize, mean: f32) -> Vector {
        let vector = Vector { offset: self.bytes, len };
        self.bytes += (len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
        self.vectors.push((vector, mean));
        vector
    }

    /// The handle of the packed weights, and the size to map.
    pub fn write(&self, gpu: Option<Allocator>) -> io::Result<(OwnedFd, usize)> {
        let (mut packed, mut rng) = (WeightsWriter::create(self.target, gpu, self.bytes)?, fastrand::Rng::with_seed(1));
        for &(Vector { offset, len }, mean) in &self.vectors {
            packed.write_vector(offset, &(0..len).map(|_| mean + (rng.f32() - 0.5) / 2.0).collect::<Vec<_>>())?;
        }
        for (matrix, deviation) in &self.matrices {
            let seed = rng.u64(..);
            let rng_of = |row: usize| fastrand::Rng::with_seed(seed.wrapping_add(row as u64));
            let row = |row: usize| {
                let mut rng = rng_of(row);
                (0..matrix.in_features).map(move |_| (rng.f32() - 0.5) * 12f32.sqrt() * deviation)
            };
            match matrix.format.quantized_bits() {
                None => packed.write_matrix(matrix, |index, out| {
                    out.iter_mut().zip(row(index)).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits());
                    io::Result::Ok(())
                }),
                Some(_) => packed.write_quantized(matrix, |index, out| {
                    let mut rng = rng_of(index);
                    match matrix.format {
                        Format::Q8_0 | Format::Q4_0 => out.round(&row(index).collect::<Vec<_>>()),
                        _ => out.fill_random(*deviation, || rng.u32(..)),
                    }
                    io::Result::Ok(())
                }),
            }?;
        }
        packed.finish()
    }
}
