//! Each launch by itself, against plain arithmetic on the very inputs that it was given.

use bytemuck::Pod;
use half::bf16;

use super::launch::{Finish, Launch, NormOutput, ProductArgs};
use super::layout::{GROUP, padded};
use super::test_models::{mixed_model, table_model};
use super::*;
use crate::tests::model::{Model, VOCABULARY, model};
use crate::tests::reference::{dot, reference_attention};
use crate::tests::{cuda, random_tokens};
use crate::{Format, Output, Pick, Span, Target};

/// Relative errors: of `f32` sums, of one rounding to BF16, and of that after several roundings to F16.
const SUMMED: f64 = 1e-4;
const ROUNDED: f64 = 0.004;
const ATTENDED: f64 = 0.008;

type Table = Vec<Vec<f64>>;

struct Bench<'a> {
    gpu: &'a Cuda,
    model: &'a Model,
    weights: Address,
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64) {
    for (column, &actual) in actual.iter().enumerate() {
        // Padding must be zero.
        let expected = expected.get(column).copied().unwrap_or(0.0);
        assert!(
            (actual - expected).abs() <= tolerance * expected.abs().max(1.0),
            "{actual} for {expected} in column {column}"
        );
    }
}

impl Bench<'_> {
    fn read<T: Pod + Into<f64>>(&self, address: Address, rows: usize, stride: usize) -> Table {
        let mut values = vec![T::zeroed(); rows * stride];
        self.gpu.context.download(address, &mut values).unwrap();
        values.chunks(stride).map(|row| row.iter().map(|&value| value.into()).collect()).collect()
    }

    fn plain(&self, address: Address) -> &[f64] {
        &self.model.plain[&((address - self.weights) as usize)]
    }

    fn check_stream(&self, address: Address, norm: NormOutput, expected: &Table) {
        let (rows, stride) = (expected.len(), padded(expected[0].len()));
        let scaled = self.read::<bf16>(norm.scaled, rows, stride);
        let squares = self.read::<f32>(norm.squares, rows, stride / GROUP);
        for (row, (actual, expected)) in self.read::<f32>(address, rows, stride).iter().zip(expected).enumerate() {
            assert_close(actual, expected, SUMMED);
            assert_close(
                &scaled[row],
                &actual.iter().zip(self.plain(norm.scale)).map(|(x, scale)| x * scale).collect::<Vec<_>>(),
                ROUNDED,
            );
            assert_close(&squares[row], &actual.chunks(GROUP).map(|part| dot(part, part)).collect::<Vec<_>>(), SUMMED);
        }
    }

    fn check_product(&self, args: &ProductArgs, rows: usize, run: impl FnOnce()) {
        let (outputs, depth, stride) = (args.outputs as usize, args.depth as usize, args.to_stride as usize);
        let is = |finish: Finish| args.finish == finish as u32;
        let inputs = self.read::<bf16>(args.from, rows, padded(depth));
        let squares =
            (args.from_squares != 0).then(|| self.read::<f32>(args.from_squares, rows, padded(depth) / GROUP));
        let before = is(Finish::Add).then(|| self.read::<f32>(args.to, rows, stride));
        let bias = |output: usize| if args.bias == 0 { 0.0 } else { self.plain(args.bias)[output] };
        let expect = |row: usize, output: usize| {
            let mean = |squares: &Table| squares[row].iter().sum::<f64>() / depth as f64 + f64::from(args.epsilon);
            let sum = |output: usize| {
                dot(&inputs[row][..depth], &self.plain(args.weights.values)[output * depth..])
                    / squares.as_ref().map_or(1.0, mean).sqrt()
            };
            match sum(output) {
                gate if is(Finish::Gate) => gate / (1.0 + (-gate).exp()) * sum(outputs + output),
                sum => sum + bias(output) + before.as_ref().map_or(0.0, |before| before[row][output]),
            }
        };
        let expected: Table = (0..rows).map(|row| (0..outputs).map(|output| expect(row, output)).collect()).collect();
        run();
        let (actual, tolerance) = match () {
            () if is(Finish::Add) => return self.check_stream(args.to, args.norm, &expected),
            () if is(Finish::Gate) => (self.read::<bf16>(args.to, rows, stride), ROUNDED),
            () => (self.read::<f32>(args.to, rows, stride), SUMMED),
        };
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, tolerance));
    }

    fn check(&self, launch: &Launch, batch: &Batch<'_>, run: impl FnOnce()) {
        let rows = [batch.rows(), batch.outputs.len()];
        if let Launch::Product { args, .. } = launch {
            return self.check_product(args, rows[args.phase as usize], run);
        }
        run();
        match launch {
            Launch::Embed(args) => {
                let row = |&token: &u32| {
                    self.plain(args.table.values)[(token * args.depth) as usize..][..args.depth as usize].to_vec()
                };
                self.check_stream(args.to, args.norm, &batch.spans[0].tokens.iter().map(row).collect());
            }
            Launch::Attention(args) => {
                let qkv = self.read::<f32>(args.qkv, rows[0], args.qkv_stride as usize);
                for (row, actual) in self.read::<bf16>(args.to, rows[0], args.to_stride as usize).iter().enumerate() {
                    assert_close(
                        actual,
                        &reference_attention(&self.model.program, &qkv, row, Some(args.window as usize)),
                        ATTENDED,
                    );
                }
            }
            Launch::Keep(args) => {
                let read = |address, rows| self.read::<u32>(address, rows, 4 * args.row_vectors as usize);
                let from = read(args.from, rows[0]);
                assert!(read(args.to, rows[1]).iter().eq(batch.outputs.iter().map(|output| &from[output.row])));
            }
            // The sampler has tests of its own, which it shares with the CPU's.
            Launch::Product { .. } | Launch::Sample(_) => {}
            // The tests of whole programs cover these.
            Launch::AddPosition(_) | Launch::NormHeads { .. } | Launch::LayerNorm(_) => {}
        }
    }
}

/// Uploads a step of one sequence, in which every third row has an output.
fn begin<'a>(gpu: &mut Cuda, tokens: &'a [u32]) -> (Batch<'a>, Extent) {
    let output = |row| Output { row, pick: Pick::Given(0), logprobs: None };
    let outputs = (0..tokens.len()).step_by(3).map(output).collect();
    let batch = Batch { spans: vec![Span { tokens, start: 0, pages: &[9, 2, 5, 0] }], outputs };
    let extent = step::encode(&batch, &gpu.program.attention, gpu.program.result_width(), &mut gpu.words);
    gpu.context.upload(gpu.lowered.step, &gpu.words).unwrap();
    (batch, extent)
}

fn check_each_launch(model: &Model, length: usize, rng: &mut fastrand::Rng) {
    let mut gpu = cuda::open_concrete(model, 64);
    let tokens: Vec<_> = random_tokens(rng).into_iter().cycle().take(length).collect();
    let (batch, extent) = begin(&mut gpu, &tokens);
    // The norms' scale is the first thing in the image.
    let Launch::Embed(embed) = gpu.lowered.launches[0] else { panic!("a program begins with its embedding") };
    let bench = Bench { gpu: &gpu, model, weights: embed.norm.scale };
    for launch in &gpu.lowered.launches {
        bench.check(launch, &batch, || gpu.kernels.enqueue(&gpu.context, launch, extent).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_agrees_with_its_plain_reference() {
    let mut rng = fastrand::Rng::with_seed(3);
    // These lengths, and a third of them after the rows are dropped, use a product of every height.
    for (model, length) in cuda::all_models().zip([100, 40, 7, 70, 33, 20]) {
        check_each_launch(&model, length, &mut rng);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_quantized_kernel_agrees_with_its_plain_reference() {
    let mut rng = fastrand::Rng::with_seed(5);
    for format in [Format::Q8_0, Format::Q4_0] {
        // Every height again, with weights as the loader rounds them and with any at all.
        check_each_launch(&model(Target::Cuda, format, VOCABULARY, [70, 3, 1, 18]), 40, &mut rng);
        check_each_launch(&mixed_model(&[format], [45, 3, 3, 18]), 20, &mut rng);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_deep_product_is_right_and_has_the_same_bits_at_every_height() {
    let tokens = random_tokens(&mut fastrand::Rng::with_seed(6));
    for format in [Format::Bf16, Format::Q8_0, Format::Q4_0] {
        // With eight steps in flight, some warps have a second round and others have none.
        let model = table_model(format, 2150);
        let mut gpu = cuda::open_concrete(&model, 1);
        let mut tallest = None;
        for rows in [40, 19, 11, 8, 1] {
            let (batch, extent) = begin(&mut gpu, &tokens[..rows]);
            let [Launch::Embed(embed), Launch::Product { args, .. }, ..] = gpu.lowered.launches[..] else {
                panic!("a program begins with its embedding and a product")
            };
            let bench = Bench { gpu: &gpu, model: &model, weights: embed.norm.scale };
            // So that no result is left over from the height before.
            gpu.context.upload(args.to, &vec![f32::NAN; rows * args.to_stride as usize]).unwrap();
            for launch in &gpu.lowered.launches[..2] {
                bench.check(launch, &batch, || gpu.kernels.enqueue(&gpu.context, launch, extent).unwrap());
            }
            let bits = bench.read::<u32>(args.to, rows, args.to_stride as usize);
            assert!(bits == tallest.get_or_insert_with(|| bits.clone())[..rows], "{format:?} with {rows} rows");
        }
    }
}
