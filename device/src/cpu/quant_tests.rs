//! Every quantized format on every path, against its plain weights.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::kernels::{Visitor, visit_paths};
use super::layout;
use super::matmul::{Matmul, Scratch};
use super::rows::{Rows, Run, STRIP_ROWS};
use super::simd::{Line, Simd};
use super::thread_pool::ThreadPool;
use crate::{Activation, BLOCK, Format, Matrix, QuantRow};

const OUTPUTS: usize = 37;
/// Less than a block, and whole slabs with a last one that ends inside a block.
const WIDTHS: [usize; 2] = [21, 2 * 256 + 150];

fn matrix(format: Format, out_features: usize, in_features: usize) -> Matrix {
    Matrix { offset: 0, out_features, in_features, format, bias: None, activation: Activation::None, factor: 1.0 }
}

/// Two experts.
struct Weights {
    matrix: Matrix,
    packed: Vec<Line>,
    plain: Vec<Vec<f32>>,
}

impl Weights {
    /// The first two outputs have only the lowest and only the highest code, where narrow sums would overflow.
    fn random(format: Format, in_features: usize, rng: &mut fastrand::Rng) -> Self {
        let mut rows = vec![QuantRow::new(format, in_features); 2 * OUTPUTS];
        rows.iter_mut().for_each(|row| row.fill_random(0.05, || rng.u32(..)));
        rows[0].codes.fill(0);
        rows[1].codes.fill(u8::MAX >> (8 - format.quantized_bits().unwrap()));
        let matrix = matrix(format, OUTPUTS, in_features);
        let lines = layout::packed_bytes(&matrix) / size_of::<Line>();
        let mut packed = vec![Line::zeroed(); 2 * lines];
        for (packed, rows) in packed.chunks_mut(lines).zip(rows.chunks(OUTPUTS)) {
            let read = |output: usize, row: &mut QuantRow| {
                row.clone_from(&rows[output]);
                Ok::<_, ()>(())
            };
            layout::pack_quantized(&matrix, bytemuck::cast_slice_mut(packed), read).unwrap();
        }
        Self { matrix, packed, plain: rows.iter().map(QuantRow::weights).collect() }
    }

    fn multiply<S: Simd>(&self, simd: S, from: &Rows, sources: Option<&[usize]>, runs: &[Run]) -> Vec<Vec<f32>> {
        let (mut pool, mut to) = (ThreadPool::new(1, Box::new(|| 1), Arc::new(|| ())).unwrap(), Rows::default());
        to.shape(runs.last().unwrap().rows.end, OUTPUTS);
        let packed_weights = bytemuck::cast_slice(&self.packed);
        Matmul { from, sources, runs, matrix: &self.matrix, packed_weights, first_column: 0, accumulate: false }
            .compute(simd, &mut pool, &mut Scratch::default(), &mut to);
        (0..to.count()).map(|row| to.row(row)[..OUTPUTS].to_vec()).collect()
    }
}

/// They lose nothing in rounding. The first two rows have only the greatest value of each sign.
fn exact_inputs(rows: usize, in_features: usize, rng: &mut fastrand::Rng) -> Rows {
    let mut inputs = Rows::default();
    inputs.shape(rows, in_features);
    for row in 0..rows {
        for block in inputs.row_mut(row).chunks_mut(BLOCK) {
            let scale = (0.1 + rng.f32()) / 100.0;
            block.fill_with(|| f32::from([127, -127].get(row).copied().unwrap_or(rng.i8(-127..=127))) * scale);
            block[0] = (127.0 * scale).copysign(block[0]);
        }
        inputs.row_mut(row)[in_features..].fill(f32::NAN);
    }
    inputs
}

#[test]
fn packed_rows_come_back_exactly() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (format, width) in Format::QUANTIZED.into_iter().flat_map(|format| WIDTHS.map(|width| (format, width))) {
        let (weights, mut row) = (Weights::random(format, width, &mut rng), vec![0.0; width]);
        for (output, expected) in weights.plain[..OUTPUTS].iter().enumerate() {
            layout::unpack_row(&weights.matrix, bytemuck::cast_slice(&weights.packed), output, &mut row);
            assert_eq!(&row, expected, "{format:?}");
        }
    }
}

#[test]
fn matmuls_agree_with_the_plain_weights_and_have_the_same_bits_in_any_batch() {
    struct Check<'a>(&'a Weights, &'a Rows);
    impl Visitor for Check<'_> {
        fn visit<S: Simd>(&mut self, simd: S) {
            let (&mut Self(weights, from), name) = (self, S::NAME);
            let (format, rows) = (weights.matrix.format, from.count());
            let together = [0, 1].map(|expert| weights.multiply(simd, from, None, &[Run { expert, rows: 0..rows }]));
            for (row, output) in (0..rows).flat_map(|row| (0..2 * OUTPUTS).map(move |output| (row, output))) {
                let products = weights.plain[output].iter().zip(from.row(row)).map(|(&a, &b)| f64::from(a * b));
                let (expected, size) = products.fold((0.0, 1.0), |(sum, size), term| (sum + term, size + term.abs()));
                let actual = f64::from(together[output / OUTPUTS][row][output % OUTPUTS]);
                assert!((actual - expected).abs() < 1e-5 * size, "{format:?} on {name}: {actual} for {expected}");
            }
            for [first, second] in [[1, 1], [2, 3], [4, 13], [STRIP_ROWS + 1, 6]] {
                let sources: Vec<_> = (0..first + second).map(|slot| (rows - 1 + 5 * slot) % rows).collect();
                let runs = [Run { expert: 0, rows: 0..first }, Run { expert: 1, rows: first..first + second }];
                for (slot, results) in weights.multiply(simd, from, Some(&sources), &runs).iter().enumerate() {
                    assert_eq!(results, &together[usize::from(slot >= first)][sources[slot]], "{format:?} on {name}");
                }
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(2);
    for (format, width) in Format::QUANTIZED.into_iter().flat_map(|format| WIDTHS.map(|width| (format, width))) {
        let weights = Weights::random(format, width, &mut rng);
        visit_paths(&mut Check(&weights, &exact_inputs(STRIP_ROWS + 7, width, &mut rng)));
    }
}

#[test]
fn an_input_that_is_no_number_spoils_only_its_own_row() {
    struct Check<'a>(&'a Weights, &'a Rows);
    impl Visitor for Check<'_> {
        fn visit<S: Simd>(&mut self, simd: S) {
            let results = self.0.multiply(simd, self.1, None, &[Run { expert: 0, rows: 0..4 }]);
            for (row, results) in results.iter().enumerate() {
                assert!(results.iter().all(|result| result.is_finite() == (row >= 2)), "{:?}", self.0.matrix.format);
            }
        }
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for format in Format::QUANTIZED {
        let mut from = exact_inputs(4, 70, &mut rng);
        (from.row_mut(0)[40], from.row_mut(1)[40]) = (f32::NAN, f32::NEG_INFINITY);
        from.row_mut(2).fill(0.0);
        visit_paths(&mut Check(&Weights::random(format, 70, &mut rng), &from));
    }
}

#[test]
fn weights_take_at_most_a_tenth_more_than_in_their_files() {
    use Format::*;
    for format in Format::QUANTIZED {
        let file_bits = match format {
            Q8_0 => 8.5,
            Q4_0 | Q4K | Iq4Nl | Nvfp4 => 4.5,
            Q4_1 => 5.0,
            Q5_0 | Q5K => 5.5,
            Q5_1 => 6.0,
            Q6K => 6.5625,
            Iq4Xs | Mxfp4 => 4.25,
            // With one scale for a whole row.
            Fp8 | Int8 { block: 128 } => 8.0,
            Int4 { block: 128 } => 4.0,
            Int4 { block } => 4.0 + 16.0 / block as f64,
            Int8 { block } => 8.0 + 16.0 / block as f64,
            Bf16 | F16 => unreachable!(),
        };
        let bits = layout::packed_bytes(&matrix(format, 64, 1024)) as f64 * 8.0 / (64.0 * 1024.0);
        assert!(bits <= 1.1 * file_bits, "{format:?} takes {bits} bits");
    }
}
