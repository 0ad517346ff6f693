//! Random weights, both packed and plain, and the program that grows around them.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;

use half::{bf16, f16};

use crate::cuda::Allocator;
use crate::{
    ALIGNMENT_BYTES, Activation, BLOCK, Buffer, Format, KvFormat, KvLayer, Matrix, Op, Program, QuantBlock, QuantRow,
    Rope, Target, Vector, WeightsWriter,
};

pub struct Model {
    pub program: Program,
    pub target: Target,
    pub format: Format,
    pub weights: (OwnedFd, usize),
    /// By offset in the image.
    pub plain: HashMap<usize, Vec<f64>>,
}

impl Model {
    pub fn with_kv_format(mut self, format: KvFormat) -> Self {
        self.program.kv_layers.iter_mut().for_each(|layer| layer.format = format);
        self
    }
}

pub struct Builder {
    pub program: Program,
    target: Target,
    pub format: Format,
    rng: fastrand::Rng,
    writer: WeightsWriter,
    plain: HashMap<usize, Vec<f64>>,
    offset: usize,
}

impl Builder {
    pub fn new(target: Target, format: Format) -> Self {
        let gpu = (target == Target::Cuda).then(|| Allocator::open().unwrap());
        let (ops, widths, kv_layers, ropes) = Default::default();
        Self {
            program: Program { ops, widths, result: Buffer(0), is_causal: true, kv_layers, ropes },
            target,
            format,
            rng: fastrand::Rng::with_seed(7),
            writer: WeightsWriter::create(target, gpu, 24 << 20).unwrap(),
            plain: HashMap::new(),
            offset: 0,
        }
    }

    pub fn finish(self, result: Buffer) -> Model {
        let Self { program, target, format, writer, plain, .. } = self;
        Model { program: Program { result, ..program }, target, format, weights: writer.finish().unwrap(), plain }
    }

    pub fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    pub fn buffer(&mut self, width: usize) -> Buffer {
        self.program.widths.push(width);
        Buffer(self.program.widths.len() - 1)
    }

    pub fn width(&self, buffer: Buffer) -> usize {
        self.program.widths[buffer.0]
    }

    pub fn kv_layer(&mut self, kv_heads: usize, head_dim: usize, window: Option<usize>) -> usize {
        self.program.kv_layers.push(KvLayer { kv_heads, head_dim, window, format: KvFormat::Bits16 });
        self.program.kv_layers.len() - 1
    }

    pub fn rope(&mut self, pairs: usize, factor: f32) -> usize {
        self.program.ropes.push(Rope { frequencies: (0..pairs).map(|i| 0.7f32.powi(i as i32)).collect(), factor });
        self.program.ropes.len() - 1
    }

    pub fn vector(&mut self, len: usize, lowest: f32, highest: f32) -> Vector {
        let (vector, rng) = (Vector { offset: self.offset, len }, &mut self.rng);
        let values: Vec<f32> = (0..len).map(|_| lowest + (highest - lowest) * rng.f32()).collect();
        self.writer.write_vector(vector.offset, &values).unwrap();
        self.plain.insert(vector.offset, values.into_iter().map(f64::from).collect());
        self.offset += (4 * len).next_multiple_of(ALIGNMENT_BYTES);
        vector
    }

    pub fn scale(&mut self, len: usize) -> Vector {
        self.vector(len, 0.5, 1.5)
    }

    pub fn matrix(&mut self, out_features: usize, in_features: usize, activation: Activation) -> Matrix {
        self.matrices(1, [out_features, in_features], activation, false)
    }

    /// The first of `count` that follow each other, as experts do.
    pub fn matrices(&mut self, count: usize, shape: [usize; 2], activation: Activation, has_bias: bool) -> Matrix {
        let [out_features, in_features] = shape;
        let mut first =
            Matrix { offset: 0, out_features, in_features, format: self.format, bias: None, activation, factor: 1.0 };
        let rows = out_features * (1 + usize::from(first.is_gated()));
        for _ in (0..count).filter(|_| has_bias) {
            let bias = self.vector(rows, -1.0, 1.0);
            first.bias.get_or_insert(bias);
        }
        first.offset = self.offset;
        for id in 0..count {
            let weights = self.random(rows, in_features);
            self.write(&self.target.expert(&first, id), weights);
        }
        first
    }

    /// In BF16, which every device multiplies with BF16 inputs without loss. Its last two rows are the same.
    pub fn exact_matrix(&mut self, out_features: usize, in_features: usize) -> Matrix {
        let (offset, format, activation) = (self.offset, Format::Bf16, Activation::None);
        let matrix = Matrix { offset, out_features, in_features, format, bias: None, activation, factor: 1.0 };
        let mut weights = self.random(out_features - 1, in_features);
        weights.extend_from_within((out_features - 2) * in_features..);
        self.write(&matrix, weights);
        matrix
    }

    fn random(&mut self, rows: usize, in_features: usize) -> Vec<f32> {
        (0..rows * in_features).map(|_| (self.rng.f32() - 0.5) * 4.0 / (in_features as f32).sqrt()).collect()
    }

    fn write(&mut self, matrix: &Matrix, weights: Vec<f32>) {
        let (format, in_features) = (matrix.format, matrix.in_features);
        let rounded: Vec<f32> = if format.encoding().is_some() {
            let mut rows = vec![QuantRow::new(format, in_features); weights.len() / in_features];
            for (row, weights) in rows.iter_mut().zip(weights.chunks(in_features)) {
                match format {
                    Format::Q8_0 | Format::Q4_0 => row.round(weights),
                    Format::Mxfp4 => weights
                        .chunks(BLOCK)
                        .enumerate()
                        .for_each(|(index, block)| row.set_block(index, &to_mxfp4(block))),
                    _ => row.fill_random((in_features as f32).sqrt().recip(), || self.rng.u32(..)),
                }
            }
            let read = |output: usize, row: &mut QuantRow| {
                row.clone_from(&rows[output]);
                io::Result::Ok(())
            };
            self.writer.write_quantized(matrix, read).unwrap();
            rows.iter().flat_map(QuantRow::weights).collect()
        } else {
            let round = |weight| match format {
                Format::F16 => f16::from_f32(weight).to_bits(),
                _ => bf16::from_f32(weight).to_bits(),
            };
            let bits: Vec<_> = weights.into_iter().map(round).collect();
            let read = |output: usize, row: &mut [u16]| {
                row.copy_from_slice(&bits[output * in_features..][..in_features]);
                io::Result::Ok(())
            };
            self.writer.write_matrix(matrix, read).unwrap();
            bits.into_iter().map(|bits| format.widen(bits)).collect()
        };
        self.plain.insert(matrix.offset, rounded.into_iter().map(f64::from).collect());
        self.offset = (matrix.offset + self.target.packed_bytes(matrix)).next_multiple_of(ALIGNMENT_BYTES);
    }
}

fn to_mxfp4(weights: &[f32]) -> QuantBlock {
    let greatest = weights.iter().fold(0.0, |greatest, weight| weight.abs().max(greatest));
    let exponent = (greatest.to_bits() >> 23) as u8 - 2;
    let values = QuantBlock::from_mxfp4(exponent, std::array::from_fn(|code| code as u8)).weights();
    let nearest = |weight: &f32| (0..16).min_by_key(|&code| (values[code] - weight).abs().to_bits()).unwrap() as u8;
    QuantBlock::from_mxfp4(exponent, std::array::from_fn(|step| weights.get(step).map_or(0, nearest)))
}
