//! The CUDA kernels, on a GPU or under `scripts/soft-gpu`.

use super::families::{HIDDEN, Network, families, hybrid, like_gemma, like_gpt_oss, mixed_parts, wide_heads};
use super::model::{Model, VOCABULARY, encoders, model, models, ornate};
use super::{KV_PAGES, check_against_reference, check_encoder, feed, logprobs, random_tokens};
use crate::cuda::test_models::mixed_model;
use crate::cuda::{Allocator, Cuda, GpuMemory};
use crate::{
    Activation, Attention, Batch, Capacity, Device, Experts, Format, KvFormat, Op, Output, Pick, Span, Target,
};

/// Steps of up to `sequences` rows replay a graph.
pub fn open(model: &Model, sequences: usize) -> Box<dyn Device> {
    Box::new(open_concrete(model, sequences))
}

pub fn open_concrete(model: &Model, sequences: usize) -> Cuda {
    let weights = GpuMemory { handle: model.weights.0.try_clone().unwrap(), bytes: model.weights.1 };
    let kv = Allocator::open().unwrap().create(KV_PAGES * Target::Cuda.page_bytes(&model.program)).unwrap();
    let capacity = Capacity { rows: 200, sequences, context: 9000, adjustments: 16 };
    let (gpu, mut range) = Cuda::open(model.program.clone(), capacity, &weights, kv.bytes, None).unwrap();
    range.map(&[(0, kv)]).unwrap();
    gpu
}

fn gpu_model(shape: [usize; 4]) -> Model {
    model(Target::Cuda, Format::Bf16, VOCABULARY, shape)
}

/// Also the largest heads, more heads to a KV head than fit a short tile, and a depth of several stages.
pub fn all_models() -> impl Iterator<Item = Model> {
    models(Target::Cuda).chain([[40, 2, 1, 128], [64, 18, 1, 2], [1100, 1, 1, 64], [40, 2, 1, 200]].map(gpu_model))
}

/// More experts than a warp has lanes, all before the rows without an output are dropped.
pub fn many_experts() -> Model {
    let (mut net, count) = (Network::new(Target::Cuda, Format::Bf16, 3.0), 70);
    let (normed, b) = (net.norm(), &mut net.builder);
    let up = b.matrices(count, [70, HIDDEN], Activation::GeGlu, true);
    let down = b.matrices(count, [HIDDEN, 70], Activation::None, false);
    net.experts(normed, Experts { count, chosen: 4, normalizes: true, scales: None, up, down });
    let (kv_layer, rope) = (net.builder.kv_layer(1, 8, None), net.builder.rope(4, 1.0));
    let attended = net.attend(net.attention(kv_layer, 1, rope));
    net.keep(&[attended]);
    net.add(attended, 1.0);
    net.finish(None)
}

/// What only larger sizes reach: each kernel of the delta net, and norms across blocks. Also the ops that must be
/// lowered in a roundabout way.
fn large_sizes() -> Model {
    let mut net = Network::new(Target::Cuda, Format::Bf16, 3.0);
    for (layer, dims) in [[128, 64], [130, 5]].into_iter().enumerate() {
        let mixed = net.delta_net(layer, [1, 1], dims);
        net.add(mixed, 1.0);
    }
    let (kv_layer, rope) = (net.builder.kv_layer(1, 200, Some(40)), net.builder.rope(32, 1.0));
    let sinks = Some(net.builder.vector(2, -1.0, 4.0));
    let attended = net.attend(Attention { is_gated: true, sinks, ..net.attention(kv_layer, 2, rope) });
    net.keep(&[attended]);
    let by = net.builder.vector(1, 0.7, 0.9);
    net.builder.push(Op::Scale { buffer: attended, by });
    let (wide, to, b) = (net.project(attended, 1100, Activation::Gelu), net.stream, &mut net.builder);
    for scale in [1100, 100].map(|len| b.scale(len)) {
        b.push(Op::Norm { from: wide, scale, epsilon: 1e-2, to: wide });
    }
    let matrix = b.matrix(HIDDEN, 1100, Activation::GeluTanh);
    b.push(Op::ProjectAdd { from: wide, matrix, to });
    net.finish(None)
}

/// Matmuls round their inputs to BF16.
const TOLERANCE: f64 = 0.1;

#[test]
#[ignore = "needs a GPU"]
fn whole_programs_agree_with_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mixed = mixed_model(&[Format::Q4_0, Format::Bf16, Format::Q8_0], [45, 3, 1, 18]);
    for model in all_models().chain([mixed]) {
        check_against_reference("cuda", &mut *open(&model, 90), &model, random_tokens(&mut rng), TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_newer_families_agree_with_the_reference() {
    let (mut rng, gpu) = (fastrand::Rng::with_seed(1), Target::Cuda);
    let quantized = [like_gemma(gpu, Format::Q4_0), like_gpt_oss(gpu, Format::Mxfp4), hybrid(gpu, Format::Q8_0)];
    let sized = [wide_heads(gpu), many_experts(), large_sizes()];
    for model in [families(gpu, Format::Bf16), quantized, sized].into_iter().flatten() {
        check_against_reference("cuda", &mut *open(&model, 90), &model, random_tokens(&mut rng), TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn experts_and_stacked_matrices_in_the_other_formats_agree_with_the_reference() {
    let (mut rng, gpu) = (fastrand::Rng::with_seed(1), Target::Cuda);
    for model in [like_gpt_oss(gpu, Format::Q4K), like_gpt_oss(gpu, Format::Int4 { block: 128 }), mixed_parts(gpu)] {
        check_against_reference("cuda", &mut *open(&model, 90), &model, random_tokens(&mut rng), TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn keys_and_values_in_q8_0_agree_with_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for model in [gpu_model([45, 3, 3, 18]), wide_heads(Target::Cuda), like_gemma(Target::Cuda, Format::Bf16)] {
        let model = model.with_kv_format(KvFormat::Q8_0);
        let tokens = random_tokens(&mut rng)[..40].to_vec();
        // The reference does not round, and eight bits are twice as coarse as BF16.
        check_against_reference("cuda", &mut *open(&model, 90), &model, tokens, 2.0 * TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn other_formats_of_weights_and_of_kv_have_the_same_bits_in_any_batch_with_any_chunks() {
    let formats = [Format::Q6K, Format::Q4K, Format::Iq4Xs, Format::Fp8, Format::Q5_1, Format::Int8 { block: 64 }];
    let mut model = mixed_model(&formats, [45, 3, 1, 18]);
    model.program.kv_layers[1].format = KvFormat::Q8_0;
    check_same_bits_of_longer([model], 0);
}

#[test]
#[ignore = "needs a GPU"]
fn the_newer_families_have_the_same_bits_in_any_batch_with_any_chunks() {
    check_same_bits_of_longer(families(Target::Cuda, Format::Bf16), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn soak_every_op_and_size_has_the_same_bits_over_several_segments() {
    let gpu = Target::Cuda;
    check_same_bits([like_gemma(gpu, Format::Q8_0), like_gpt_oss(gpu, Format::Mxfp4), hybrid(gpu, Format::Q4_0)]);
    check_same_bits([wide_heads(gpu), many_experts(), large_sizes()]);
}

#[test]
#[ignore = "needs a GPU"]
fn attention_agrees_with_the_reference_over_several_segments() {
    let model = gpu_model([16, 1, 1, 8]);
    let tokens = (0..1200).map(|index| index * index % VOCABULARY as u32).collect();
    check_against_reference("cuda", &mut *open(&model, 90), &model, tokens, TOLERANCE);
}

#[test]
#[ignore = "needs a GPU"]
fn results_have_the_same_bits_in_any_batch_with_any_chunks() {
    check_same_bits([[300, 4, 2, 32], [45, 3, 1, 18]].map(gpu_model));
}

#[test]
#[ignore = "needs a GPU"]
fn quantized_results_have_the_same_bits_in_any_batch_with_any_chunks() {
    check_same_bits([Format::Q8_0, Format::Q4_0].map(|format| mixed_model(&[format], [45, 3, 1, 18])));
}

#[test]
#[ignore = "needs a GPU"]
fn results_within_a_window_have_the_same_bits_in_any_batch_with_any_chunks() {
    check_same_bits([ornate(Target::Cuda)]);
    // Here whole segments lie before the window.
    let (model, tokens) = (ornate(Target::Cuda), (0..600).map(|index| index * index % VOCABULARY as u32).collect());
    check_against_reference("cuda", &mut *open(&model, 90), &model, tokens, TOLERANCE);
}

#[test]
#[ignore = "needs a GPU"]
fn encoders_agree_with_the_reference() {
    for model in encoders(Target::Cuda) {
        check_encoder("cuda", &mut *open(&model, 8), &model, 0.05);
    }
}

/// One sequence is long enough for a second segment.
fn check_same_bits(models: impl IntoIterator<Item = Model>) {
    check_same_bits_of_longer(models, 220);
}

fn check_same_bits_of_longer(models: impl IntoIterator<Item = Model>, more_tokens: usize) {
    let mut rng = fastrand::Rng::with_seed(2);
    for model in models {
        let sequences = [[random_tokens(&mut rng), vec![3; more_tokens]].concat(), random_tokens(&mut rng)];
        let mut single = open(&model, 1);
        let alone =
            sequences.chunks(1).flat_map(|sequence| feed(&mut *single, &model, sequence, &mut rng, |_| 1, logprobs));
        let alone: Vec<_> = alone.collect();
        let mut device = open(&model, 200);
        for longest in [7, 25, 100] {
            let together = feed(&mut *device, &model, &sequences, &mut rng, |rng| rng.usize(..=longest), logprobs);
            assert!(together == alone, "spans of up to {longest}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_direct_launches_and_a_copied_page_give_the_same_bits() {
    let (model, tokens) = (gpu_model([45, 3, 1, 18]), [5; 40]);
    let run = |device: &mut Box<dyn Device>, start: usize, end: usize, pages: &[u32]| {
        let output = Output { row: end - start - 1, pick: Pick::Given(1), logprobs: Some(20) };
        let outputs = (end == tokens.len()).then_some(output).into_iter().collect();
        logprobs(
            &mut **device,
            &Batch { spans: vec![Span { tokens: &tokens[start..end], start, pages, ..Span::default() }], outputs },
        )
    };
    let (replayed, mut direct) = (run(&mut open(&model, 64), 0, 40, &[0, 1]), open(&model, 1));
    assert_eq!(run(&mut direct, 0, 40, &[0, 1]), replayed);
    run(&mut direct, 0, 20, &[2, 3]);
    direct.in_flight_work().unwrap().copy_pages(&[(2, 7)]).unwrap();
    assert_eq!(run(&mut direct, 20, 40, &[7, 4]), replayed);
}
