//! Each launch by itself, against plain arithmetic on the very inputs that it was given.

use bytemuck::Pod;
use half::{bf16, f16};

use super::args::{Finish, MatmulArgs, NormOutput};
use super::layout::{GROUP, SLAB, padded};
use super::test_models::{mixed_model, table_model};
use super::tiles::Tile;
use super::*;
use crate::tests::cuda::many_experts;
use crate::tests::model::{Model, VOCABULARY, model};
use crate::tests::reference::{attend, dot};
use crate::tests::{KV_PAGES, cuda, random_tokens};
use crate::{Format, KvFormat, Op, Output, Pick, Span, Target};

/// Relative errors: of `f32` sums, of one rounding to BF16, and of that after several roundings to F16.
const SUMMED: f64 = 1e-4;
const ROUNDED: f64 = 0.004;
const ATTENDED: f64 = 0.008;
/// A level is off by up to 0.4% of its block's greatest value, which is about 3 here. Keys and values both have that.
const ATTENDED_IN_Q8_0: f64 = 0.03;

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

    /// BF16 activations, out of the order that `activations.cuh` gives them.
    fn read_narrow(&self, address: Address, rows: usize, stride: usize) -> Table {
        let height = rows.next_multiple_of(8);
        let slabs = self.read::<bf16>(address, stride / SLAB * height, SLAB);
        let at = |row: usize, column: usize| slabs[column / SLAB * height + row][(column % SLAB) ^ (row % 8 * 8)];
        (0..rows).map(|row| (0..stride).map(|column| at(row, column)).collect()).collect()
    }

    fn read_squares(&self, address: Address, rows: usize, stride: usize) -> Table {
        self.read::<f32>(address, rows, (stride / GROUP).next_multiple_of(4))
    }

    fn plain(&self, address: Address) -> &[f64] {
        &self.model.plain[&((address - self.weights) as usize)]
    }

    fn check_stream(&self, address: Address, norm: NormOutput, expected: &Table) {
        let (rows, stride) = (expected.len(), padded(expected[0].len()));
        let scaled = self.read_narrow(norm.scaled, rows, stride);
        let squares = self.read_squares(norm.squares, rows, stride);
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

    fn check_matmul(&self, args: &MatmulArgs, rows: usize, run: impl FnOnce()) {
        let (outputs, in_features, stride) =
            (args.outputs as usize, args.in_features as usize, padded(args.outputs as usize));
        let is = |finish: Finish| args.finish == finish as u32;
        let inputs = self.read_narrow(args.from, rows, padded(in_features));
        let squares = (args.from_squares != 0).then(|| self.read_squares(args.from_squares, rows, padded(in_features)));
        let before = is(Finish::Add).then(|| self.read::<f32>(args.to, rows, stride));
        let bias = |output: usize| if args.bias == 0 { 0.0 } else { self.plain(args.bias)[output] };
        let expect = |row: usize, output: usize| {
            let mean =
                |squares: &Table| squares[row].iter().sum::<f64>() / in_features as f64 + f64::from(args.epsilon);
            let sum = |output: usize| {
                dot(&inputs[row][..in_features], &self.plain(args.weights)[output * in_features..])
                    / squares.as_ref().map_or(1.0, mean).sqrt()
            };
            match sum(output) {
                gate if is(Finish::PlainGate) => gate / (1.0 + (-gate).exp()) * sum(outputs + output),
                sum => sum + bias(output) + before.as_ref().map_or(0.0, |before| before[row][output]),
            }
        };
        let expected: Table = (0..rows).map(|row| (0..outputs).map(|output| expect(row, output)).collect()).collect();
        run();
        let (actual, tolerance) = match () {
            () if is(Finish::Add) => return self.check_stream(args.to, args.norm, &expected),
            () if args.is_narrow != 0 => (self.read_narrow(args.to, rows, stride), ROUNDED),
            () => (self.read::<f32>(args.to, rows, stride), SUMMED),
        };
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected, tolerance));
    }

    fn check(&self, launch: &Launch, batch: &Batch<'_>, run: impl FnOnce()) {
        let rows = [batch.rows(), batch.outputs.len()];
        if let Launch::Matmul { args, .. } = launch {
            return self.check_matmul(args, rows[args.phase as usize], run);
        }
        run();
        match launch {
            Launch::Embed(args) => {
                let row = |&token: &u32| {
                    self.plain(args.table)[(token * args.in_features) as usize..][..args.in_features as usize].to_vec()
                };
                self.check_stream(args.to, args.norm, &batch.spans[0].tokens.iter().map(row).collect());
            }
            Launch::Attention(args) if args.query_scale == 0 => {
                let op = |op: &Op| if let Op::Attend { attention, .. } = *op { Some(attention) } else { None };
                // The layers of these models are all alike.
                let attention = self.model.program.ops.iter().find_map(op).unwrap();
                let qkv = self.read::<f32>(args.qkv, rows[0], args.qkv_stride as usize);
                let actual = self.read_narrow(args.to, rows[0], padded((args.heads * args.head_dim) as usize));
                for (actual, expected) in actual.iter().zip(attend(self.model, &attention, &qkv, (&qkv, &attention))) {
                    assert_close(actual, &expected, if args.is_quantized == 0 { ATTENDED } else { ATTENDED_IN_Q8_0 });
                }
            }
            Launch::Copy(args) => {
                let read = |address, rows| match args.is_from_narrow {
                    0 => self.read::<f32>(address, rows, args.stride as usize),
                    _ => self.read_narrow(address, rows, args.stride as usize),
                };
                let from = read(args.from, rows[0]);
                assert!(read(args.to, rows[1]).iter().eq(batch.outputs.iter().map(|output| &from[output.row])));
            }
            // The sampler has tests of its own, which it shares with the CPU's.
            Launch::Matmul { .. } | Launch::Sample(_) => {}
            // The tests of whole programs cover these.
            Launch::AddPosition(_) | Launch::LayerNorm(_) | Launch::Map(_) => {}
            Launch::Attention(_) | Launch::Experts { .. } | Launch::DeltaNet(_) => {}
        }
    }
}

/// Uploads a step of one sequence, in which every third row has an output.
fn begin<'a>(gpu: &mut Cuda, tokens: &'a [u32]) -> (Batch<'a>, Extent) {
    let output = |row| Output { row, pick: Pick::Given(0), logprobs: None };
    let outputs = (0..tokens.len()).step_by(3).map(output).collect();
    let batch = Batch { spans: vec![Span { tokens, start: 0, pages: &[9, 2, 5, 0, 7], ..Span::default() }], outputs };
    let extent = gpu.upload_step(&batch).unwrap();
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
        bench.check(launch, &batch, || gpu.kernels.enqueue(&gpu.context, launch, &extent).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_kernel_agrees_with_its_plain_reference() {
    let mut rng = fastrand::Rng::with_seed(3);
    for (model, length) in cuda::all_models().zip([100, 40, 7, 70, 33, 20, 12, 40]) {
        check_each_launch(&model, length, &mut rng);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_quantized_kernel_agrees_with_its_plain_reference() {
    let mut rng = fastrand::Rng::with_seed(5);
    for format in [Format::Q8_0, Format::Q4_0, Format::Mxfp4] {
        // With weights as the loader rounds them and with any at all.
        check_each_launch(&model(Target::Cuda, format, VOCABULARY, [70, 3, 1, 18]), 40, &mut rng);
        check_each_launch(&mixed_model(&[format], [45, 3, 3, 18]), 20, &mut rng);
    }
    for formats in Format::QUANTIZED[2..].chunks(6) {
        check_each_launch(&mixed_model(formats, [70, 3, 3, 18]), 20, &mut rng);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_over_q8_0_agrees_with_its_plain_reference_with_heads_of_each_size() {
    let mut rng = fastrand::Rng::with_seed(11);
    for head_dim in [18, 64, 80, 128, 200, 512] {
        let model = model(Target::Cuda, Format::Bf16, VOCABULARY, [16, 2, 2, head_dim]);
        check_each_launch(&model.with_kv_format(KvFormat::Q8_0), 40, &mut rng);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_deep_matmul_is_right_and_has_the_same_bits_in_every_tile() {
    let tokens: Vec<_> = random_tokens(&mut fastrand::Rng::with_seed(6)).into_iter().cycle().take(133).collect();
    for format in [Format::Bf16].into_iter().chain(Format::QUANTIZED) {
        // A forced tile has three stages. This depth takes them round more than once, and ends within one.
        let model = table_model(format, 1750);
        let mut gpu = cuda::open_concrete(&model, 64);
        let [Launch::Embed(embed), Launch::Matmul { args, kind }, ..] = gpu.lowered.launches[..] else {
            panic!("a program begins with its embedding and a matmul")
        };
        let mut first = None;
        let tiles = gpu.tiles().into_iter().enumerate().filter(|(_, tile)| tile.kind == kind);
        // A tile's last rows are loaded in another way if it is the step's only one.
        let cases = tiles.flat_map(|(index, tile)| [3, tile.rows as usize + 5].map(|rows| (Some(index), rows)));
        for (tile, rows) in [(None, tokens.len())].into_iter().chain(cases) {
            gpu.force_tile(tile);
            let (batch, extent) = begin(&mut gpu, &tokens[..rows]);
            let bench = Bench { gpu: &gpu, model: &model, weights: embed.norm.scale };
            // So that no result is left over from the tile before.
            gpu.context.upload(args.to, &vec![f32::NAN; rows * padded(VOCABULARY)]).unwrap();
            for launch in &gpu.lowered.launches[..2] {
                let run = || gpu.kernels.enqueue(&gpu.context, launch, &extent).unwrap();
                if tile.is_none() { bench.check(launch, &batch, run) } else { run() }
            }
            let results = bench.read::<u32>(args.to, rows, padded(VOCABULARY));
            let name = tile.map(|index| gpu.tiles()[index].to_string());
            assert!(
                results == first.get_or_insert_with(|| results.clone())[..rows],
                "{format:?} in {name:?} with {rows} rows"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_prompt_has_the_same_bits_through_the_tall_kernels_as_a_token_at_a_time() {
    let mut rng = fastrand::Rng::with_seed(7);
    let tokens: Vec<_> = (0..280).map(|_| rng.u32(..VOCABULARY as u32)).collect();
    for format in [Format::Bf16, Format::Q8_0, Format::Q4_0] {
        for head_dim in [64, 128, 256] {
            let mut gpu = cuda::open_concrete(&model(Target::Cuda, format, VOCABULARY, [45, 2, 1, head_dim]), 8);
            let alone = predict_last(&mut gpu, &tokens, 1, |extent| extent.tiles[0][1] == 0);
            let tallest = |tile: &Tile| (Some(tile.kind) == Kind::of(format)).then_some((tile.rows, tile.outputs));
            let (index, tile) = gpu.tiles().into_iter().enumerate().max_by_key(|(_, tile)| tallest(tile)).unwrap();
            assert!(tile.rows >= 128 && tile.outputs >= 128 && gpu.force_tile(Some(index)));
            let together =
                predict_last(&mut gpu, &tokens, 140, |extent| extent.tiles[0][0] == 0 && extent.tiles[0][1] > 0);
            assert!(together == alone, "{format:?} with heads of {head_dim}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_has_the_same_bits_whether_a_long_context_is_split_or_not() {
    let mut gpu = cuda::open_concrete(&model(Target::Cuda, Format::Bf16, VOCABULARY, [16, 2, 1, 8]), 8);
    let (mut rng, pages) = (fastrand::Rng::with_seed(8), Vec::from_iter(0..KV_PAGES as u32));
    let values =
        (0..KV_PAGES * page_layout::page_bytes(&gpu.program) / 2).map(|_| f16::from_f32(rng.f32() * 4.0 - 2.0));
    gpu.context.upload(gpu.kv, &values.collect::<Vec<_>>()).unwrap();
    // Segments are longer here. The earlier pages are only read, so they may repeat.
    let start = 8670;
    let pages: Vec<_> = pages[3..].iter().cycle().take(start / 32).chain(&pages[..3]).copied().collect();
    let tokens = &random_tokens(&mut rng)[..40];
    let (mut results, partials_max) = (Vec::new(), gpu.lowered.layout.shapes[0].partials_max);
    for (span_len, has_room) in [(40, true), (40, false), (10, true), (10, false)] {
        gpu.lowered.layout.shapes[0].partials_max = if has_room { partials_max } else { 0 };
        let mut sampled = Vec::new();
        for (first, tokens) in (start..).step_by(span_len).zip(tokens.chunks(span_len)) {
            let output = |row| Output { row, pick: Pick::Given(0), logprobs: Some(20) };
            let outputs = (4..span_len).step_by(5).map(output).collect();
            let batch = Batch { spans: vec![Span { tokens, start: first, pages: &pages, ..Span::default() }], outputs };
            let tiles = gpu.upload_step(&batch).unwrap().tiles[0][usize::from(span_len == 40)];
            assert_eq!(tiles > 2, has_room);
            sampled.extend(gpu.run(&batch).unwrap().into_iter().map(Option::unwrap));
        }
        results.push(sampled);
    }
    assert!(results.iter().all(|sampled| *sampled == results[0]));
}

#[test]
#[ignore = "needs a GPU"]
fn keys_and_values_in_q8_0_have_the_same_bits_through_tall_tiles_as_through_short_ones() {
    let tokens = &random_tokens(&mut fastrand::Rng::with_seed(9))[..40];
    for head_dim in [18, 64, 96, 128, 256, 512] {
        let model = model(Target::Cuda, Format::Bf16, VOCABULARY, [16, 2, 1, head_dim]);
        let mut gpu = cuda::open_concrete(&model.with_kv_format(KvFormat::Q8_0), 8);
        // What the pages held before must not matter, and these are scales that are no numbers.
        gpu.context.upload(gpu.kv, &vec![0xffu8; 18 * page_layout::page_bytes(&gpu.program)]).unwrap();
        let alone = predict_last(&mut gpu, tokens, 1, |extent| extent.tiles[0][1] == 0);
        let together = predict_last(&mut gpu, tokens, 20, |extent| extent.tiles[0][0] == 0);
        assert!(together == alone, "heads of {head_dim}");
    }
}

/// The largest values would be infinite in F16 if their scale were rounded up, and a block of zeros has no scale.
#[test]
#[ignore = "needs a GPU"]
fn attention_over_q8_0_is_close_with_values_of_any_size_and_with_an_outlier_in_the_keys() {
    const ROWS: usize = 40;
    let mut model = model(Target::Cuda, Format::Bf16, VOCABULARY, [16, 1, 1, 96]).with_kv_format(KvFormat::Q8_0);
    model.program.ropes[0].frequencies.clear();
    let (mut gpu, mut rng) = (cuda::open_concrete(&model, 64), fastrand::Rng::with_seed(10));
    let (_, extent) = begin(&mut gpu, &[0; ROWS]);
    let (launch @ &Launch::Attention(args), Op::Attend { attention, .. }) =
        (&gpu.lowered.launches[2], model.program.ops[3])
    else {
        panic!("attention follows the first matmul")
    };
    let value = |column: usize| match (column % args.qkv_stride as usize, 2.0 * rng.f32() - 1.0) {
        // A dimension that no query has. Without the transform it would leave the others three levels.
        (0, _) | (256.., _) => 0.0,
        (96, _) => 200.0,
        (224..256, unit) => 65504f32.copysign(unit),
        (_, unit) => 2.0 * unit,
    };
    let qkv: Vec<f32> = (0..ROWS * args.qkv_stride as usize).map(value).collect();
    gpu.context.upload(args.qkv, &qkv).unwrap();
    gpu.kernels.enqueue(&gpu.context, launch, &extent).unwrap();
    let bench = Bench { gpu: &gpu, model: &model, weights: 0 };
    let qkv = bench.read::<f32>(args.qkv, ROWS, args.qkv_stride as usize);
    let expected = attend(&model, &attention, &qkv, (&qkv, &attention));
    for (actual, expected) in bench.read_narrow(args.to, ROWS, 128).iter().zip(expected) {
        let sizes = [2.0, 65504.0, 0.0].into_iter().flat_map(|size| [size; 32]);
        for ((actual, expected), size) in actual.iter().zip(expected).zip(sizes) {
            assert!((actual - expected).abs() <= 0.08 * size, "{actual} for {expected}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_llama_needs_no_launch_for_its_norms_or_to_convert_a_buffer() {
    let gpu = cuda::open_concrete(&model(Target::Cuda, Format::Bf16, VOCABULARY, [45, 3, 1, 18]), 1);
    // The embedding, four matmuls and attention in each layer, two kept buffers, the head and the sampler.
    assert_eq!(gpu.lowered.launches.len(), 1 + 2 * 5 + 2 + 2);
}

#[test]
#[ignore = "needs a GPU"]
fn only_the_chosen_experts_get_blocks_and_any_tile_gives_the_same_bits() {
    let tokens: Vec<_> = (0..40).map(|index| index % 4).collect();
    let mut gpu = cuda::open_concrete(&many_experts(), 64);
    let expected = predict_last(&mut gpu, &tokens, 40, |_| true);
    let tiles = gpu.tiles().into_iter().enumerate().filter(|(_, tile)| tile.kind == Kind::Bf16);
    for (index, tile) in tiles {
        gpu.force_tile(Some(index));
        assert_eq!(predict_last(&mut gpu, &tokens, 40, |_| true), expected, "{tile}");
        let routed = |launch: &Launch| if let Launch::Experts { args, .. } = *launch { Some(args) } else { None };
        let args = gpu.lowered.launches.iter().find_map(routed).unwrap();
        let (mut routes, mut shares) = (vec![[0u32; 3]; 40 * args.chosen as usize], [[0u32; 4]; 40]);
        gpu.context.download(args.routes, &mut routes).unwrap();
        gpu.context.download(args.shares[0], &mut shares).unwrap();
        let mut chosen: Vec<_> = routes.iter().map(|&[expert, ..]| expert).collect();
        chosen.sort_unstable();
        let needed = chosen.chunk_by(u32::eq).flat_map(|rows| rows.chunks(tile.rows as usize));
        let given = shares.iter().take_while(|share| share[2] > 0).map(|&[expert, _, rows, _]| (expert, rows as usize));
        assert!(given.eq(needed.map(|rows| (rows[0], rows.len()))), "{tile}");
    }
}

/// What follows the last token, which depends on all that came before. Every step must be `as_meant`.
fn predict_last(gpu: &mut Cuda, tokens: &[u32], span_len: usize, as_meant: impl Fn(Extent) -> bool) -> SampledToken {
    // Pages of its own for each length of span, so that it finds nothing that an earlier call left.
    let (pages, mut sampled) = (Vec::from_iter((0..9).map(|page| page + 9 * u32::from(span_len > 1))), Vec::new());
    for (start, span) in (0..).step_by(span_len).zip(tokens.chunks(span_len)) {
        let output = Output { row: span.len() - 1, pick: Pick::Given(0), logprobs: Some(20) };
        let outputs = (start + span.len() == tokens.len()).then_some(output).into_iter().collect();
        let batch = Batch { spans: vec![Span { tokens: span, start, pages: &pages, ..Span::default() }], outputs };
        assert!(as_meant(gpu.upload_step(&batch).unwrap()));
        sampled = gpu.run(&batch).unwrap();
    }
    sampled.remove(0).unwrap()
}
