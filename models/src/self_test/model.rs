//! A tiny model with seeded weights that needs the same kernels as a real one.
//!
//! It keeps the real model's ops, formats, head size, heads to a KV head and rope, and shrinks all else.

use std::collections::HashSet;
use std::io;
use std::mem::discriminant;
use std::os::fd::OwnedFd;

use half::bf16;
use standfast_device::cuda::Allocator;
use standfast_device::{
    ALIGNMENT_BYTES, Activation, Attention, Buffer, KvLayer, Matrix, Op, Program, QuantBlock, Target, Vector,
    WeightsWriter,
};

/// A wider buffer keeps its odd end too.
const WIDTH_MAX: usize = 512;
/// More than the stages of any tile hold at once, so that they are filled again, as in a real model.
const MLP_WIDTH_MAX: usize = 1700;
const WIDTH_UNIT: usize = 128;
const KV_HEADS_MAX: usize = 2;
/// No whole number of pages.
const WINDOW_MAX: usize = 100;
/// Larger queries and keys make attention pick a few positions. An even mean of all would hide a wrong one.
const QKV_GAIN: f32 = 1.4;

pub struct TinyModel {
    pub program: Program,
    /// Tokens are below this.
    pub vocabulary: usize,
    target: Target,
    /// Each with the standard deviation of its weights.
    matrices: Vec<(Matrix, f32)>,
    /// Each with the mean of its values.
    vectors: Vec<(Vector, f32)>,
    bytes: usize,
}

impl TinyModel {
    /// For sequences of up to `positions` tokens. Each target gets the same weights.
    pub fn like(real: &Program, target: Target, positions: usize) -> Self {
        let KvLayer { kv_heads: real_kv_heads, head_dim, .. } = real.kv_layers[0];
        let (kv_heads, mut ops, mut kv_layers) =
            (real_kv_heads.min(KV_HEADS_MAX), distinct_layers(&real.ops), Vec::new());
        let (mut widths, mut layers): (Vec<_>, _) = (real.widths.iter().copied().map(shrink).collect(), 0);
        let mut qkv_buffers = Vec::new();
        for op in &mut ops {
            if let Op::Project { matrix, to, .. } = op
                && matrix.activation != Activation::None
            {
                widths[to.0] = real.widths[to.0].min(MLP_WIDTH_MAX);
            }
            if let Op::Attend { qkv, attention, to } = op {
                let window = real.kv_layers[attention.kv_layer].window.map(|window| window.min(WINDOW_MAX));
                kv_layers.push(KvLayer { kv_heads, head_dim, window });
                let heads = attention.heads / real_kv_heads * kv_heads;
                (attention.kv_layer, attention.heads) = (layers, heads);
                (widths[qkv.0], widths[to.0]) = ((heads + 2 * kv_heads) * head_dim, heads * head_dim);
                qkv_buffers.push(qkv.0);
                layers += 1;
            }
        }
        let vocabulary = if real.is_causal { widths[real.result.0] } else { WIDTH_UNIT };
        let program = Program { ops: Vec::new(), widths, kv_layers, ..real.clone() };
        let mut model = Self { program, vocabulary, target, matrices: Vec::new(), vectors: Vec::new(), bytes: 0 };
        ops.iter_mut().for_each(|op| model.place_weights(op, &qkv_buffers, positions));
        model.program.ops = ops;
        model
    }

    fn place_weights(&mut self, op: &mut Op, qkv_buffers: &[usize], positions: usize) {
        let (widths, head_dim) = (self.program.widths.clone(), self.program.kv_layers[0].head_dim);
        let width = |buffer: &Buffer| widths[buffer.0];
        match op {
            Op::Embed { table, to } => self.place_matrix(table, [self.vocabulary, width(to), 0], 1.0),
            Op::AddPosition { table, first, to } => {
                self.place_matrix(table, [*first + positions, width(to), width(to)], 1.0);
            }
            Op::Norm { from, scale, .. } => *scale = self.place_vector(width(from), 1.0),
            Op::Attend { attention: Attention { head_norm: Some(norm), .. }, .. } => {
                [norm.query_scale, norm.key_scale] = [(); 2].map(|()| self.place_vector(head_dim, QKV_GAIN));
            }
            Op::LayerNorm { buffer, scale, shift, .. } => {
                [*scale, *shift] = [1.0, 0.0].map(|mean| self.place_vector(width(buffer), mean));
            }
            Op::Project { from, matrix, to } | Op::ProjectAdd { from, matrix, to } => {
                let gain = if qkv_buffers.contains(&to.0) { QKV_GAIN } else { 1.0 };
                self.place_matrix(matrix, [width(to), width(from), width(to)], gain / (width(from) as f32).sqrt());
            }
            Op::Attend { .. } | Op::KeepOutputRows { .. } => {}
            _ => todo!(),
        }
    }

    fn place_matrix(&mut self, matrix: &mut Matrix, [out_features, in_features, bias_len]: [usize; 3], deviation: f32) {
        let bias = matrix.bias.map(|_| self.place_vector(bias_len, 0.0));
        *matrix = Matrix { offset: self.bytes, out_features, in_features, bias, ..*matrix };
        self.bytes += self.target.packed_bytes(matrix).next_multiple_of(ALIGNMENT_BYTES);
        self.matrices.push((*matrix, deviation));
    }

    fn place_vector(&mut self, len: usize, mean: f32) -> Vector {
        let vector = Vector { offset: self.bytes, len };
        self.bytes += (len * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
        self.vectors.push((vector, mean));
        vector
    }

    /// The handle of its packed weights, and the size to map.
    pub fn write_weights(&self, gpu: Option<Allocator>) -> io::Result<(OwnedFd, usize)> {
        let (mut packed, mut rng) = (WeightsWriter::create(self.target, gpu, self.bytes)?, fastrand::Rng::with_seed(1));
        for &(Vector { offset, len }, mean) in &self.vectors {
            packed.write_vector(offset, &(0..len).map(|_| mean + (rng.f32() - 0.5) / 2.0).collect::<Vec<_>>())?;
        }
        for (matrix, deviation) in &self.matrices {
            let seed = rng.u64(..);
            let row = |row: usize| {
                let mut rng = fastrand::Rng::with_seed(seed.wrapping_add(row as u64));
                (0..matrix.in_features).map(move |_| (rng.f32() - 0.5) * 12f32.sqrt() * deviation)
            };
            match matrix.format.quantized_bits() {
                None => packed.write_matrix(matrix, |index, out| {
                    out.iter_mut().zip(row(index)).for_each(|(out, value)| *out = bf16::from_f32(value).to_bits());
                    io::Result::Ok(())
                }),
                Some(bits) => packed.write_quantized(matrix, |index, out| {
                    QuantBlock::of_row(&row(index).collect::<Vec<_>>(), bits, out);
                    io::Result::Ok(())
                }),
            }?;
        }
        packed.finish()
    }
}

fn shrink(width: usize) -> usize {
    width.min(WIDTH_MAX + width % WIDTH_UNIT)
}

/// Cuts the ops before each attention, and keeps both ends, and the pieces with an op of a kind not kept before.
fn distinct_layers(ops: &[Op]) -> Vec<Op> {
    let pieces: Vec<_> = ops.chunk_by(|_, next| !matches!(next, Op::Attend { .. })).collect();
    let kind = |op: &Op| {
        let detail = match op {
            Op::Project { matrix, .. } | Op::ProjectAdd { matrix, .. } => {
                Some((matrix.format as usize, discriminant(&matrix.activation), matrix.bias.is_some()))
            }

            _ => None,
        };
        (discriminant(op), detail)
    };
    let (mut seen, mut kept) = (HashSet::new(), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        let known = seen.len();
        seen.extend(piece.iter().map(kind));
        if seen.len() > known || index + 1 == pieces.len() {
            kept.extend_from_slice(piece);
        }
    }
    kept
}
