//! Models with any levels and scales at all. Rounding never gives some of them, such as -128, but a file may hold them.

use std::collections::HashMap;
use std::io;

use half::bf16;

use super::Allocator;
use crate::tests::model::{Model, VOCABULARY, model};
use crate::{
    ALIGNMENT_BYTES, Activation, Buffer, Format, KvFormat, KvLayer, Matrix, Op, Program, QuantRow, Rope, Target,
    Vector, WeightsWriter,
};

/// Its matrices take the formats in turn.
pub fn mixed_model(formats: &[Format], shape: [usize; 4]) -> Model {
    let (mut model, mut rng) = (model(Target::Cuda, Format::Bf16, VOCABULARY, shape), fastrand::Rng::with_seed(4));
    let mut packed_weights =
        WeightsWriter::create(Target::Cuda, Some(Allocator::open().unwrap()), model.weights.1).unwrap();
    packed_weights.write_vector(0, &model.plain[&0].iter().map(|&scale| scale as f32).collect::<Vec<_>>()).unwrap();
    // By offset, because the table is also the output head. No format needs more room than the BF16 that it replaces.
    let mut sampled = HashMap::new();
    for op in &mut model.program.ops {
        let (Op::Embed { table: matrix, .. } | Op::Project { matrix, .. } | Op::ProjectAdd { matrix, .. }) = op else {
            continue;
        };
        let next = formats[sampled.len() % formats.len()];
        matrix.format = *sampled.entry(matrix.offset).or_insert(next);
        model.plain.insert(matrix.offset, write_random(&mut packed_weights, matrix, &mut rng));
    }
    Model { format: formats[0], weights: packed_weights.finish().unwrap(), ..model }
}

/// Only an embedding and an output head, so that it can be deep and still be quick.
pub fn table_model(format: Format, in_features: usize) -> Model {
    let scale = Vector { offset: 0, len: in_features };
    let offset = (in_features * size_of::<f32>()).next_multiple_of(ALIGNMENT_BYTES);
    let table = Matrix {
        offset,
        out_features: VOCABULARY,
        in_features,
        format,
        bias: None,
        activation: Activation::None,
        factor: 1.0,
    };
    let bytes = offset + Target::Cuda.packed_bytes(&table);
    let mut packed_weights = WeightsWriter::create(Target::Cuda, Some(Allocator::open().unwrap()), bytes).unwrap();
    packed_weights.write_vector(0, &vec![1.0; in_features]).unwrap();
    let weights = write_random(&mut packed_weights, &table, &mut fastrand::Rng::with_seed(8));
    let [stream, normed, logits] = std::array::from_fn(Buffer);
    let program = Program {
        ops: vec![
            Op::Embed { table, to: stream },
            Op::Norm { from: stream, scale, epsilon: 1e-5, to: normed },
            Op::Project { from: normed, matrix: table, to: logits },
        ],
        widths: vec![in_features, in_features, VOCABULARY],
        result: logits,
        is_causal: true,
        kv_layers: vec![KvLayer { kv_heads: 1, head_dim: 2, window: None, format: KvFormat::Bits16 }],
        ropes: vec![Rope { frequencies: vec![1.0], factor: 1.0 }],
        draft: None,
        hidden: None,
    };
    let plain = HashMap::from([(0, vec![1.0; in_features]), (offset, weights)]);
    Model { program, target: Target::Cuda, format, weights: packed_weights.finish().unwrap(), plain }
}

/// Returns the plain weights.
fn write_random(packed_weights: &mut WeightsWriter, matrix: &Matrix, rng: &mut fastrand::Rng) -> Vec<f64> {
    let (rows, in_features) = (matrix.out_features * (1 + usize::from(matrix.is_gated())), matrix.in_features);
    let random = |rng: &mut fastrand::Rng| (rng.f32() - 0.5) * 4.0 / (in_features as f32).sqrt();
    if matrix.format.encoding().is_none() {
        let weights: Vec<_> = (0..rows * in_features).map(|_| bf16::from_f32(random(rng))).collect();
        let read = |row: usize, out: &mut [u16]| {
            out.copy_from_slice(bytemuck::cast_slice(&weights[row * in_features..][..in_features]));
            io::Result::Ok(())
        };
        packed_weights.write_matrix(matrix, read).unwrap();
        return weights.into_iter().map(f64::from).collect();
    }
    let mut rows = vec![QuantRow::new(matrix.format, in_features); rows];
    rows.iter_mut().for_each(|row| row.fill_random(0.67 / (in_features as f32).sqrt(), || rng.u32(..)));
    let read = |row: usize, out: &mut QuantRow| {
        out.clone_from(&rows[row]);
        io::Result::Ok(())
    };
    packed_weights.write_quantized(matrix, read).unwrap();
    rows.iter().flat_map(QuantRow::weights).map(f64::from).collect()
}
