//! The CUDA kernels, on a GPU or under `scripts/soft-gpu`.

use super::model::{Model, VOCABULARY, encoders, model, models, ornate};
use super::{KV_PAGES, check_against_reference, check_encoder, feed, logprobs, random_tokens};
use crate::cuda::test_models::mixed_model;
use crate::cuda::{Allocator, Cuda, GpuMemory};
use crate::{Batch, Capacity, Device, Format, Output, Pick, Span, Target};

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
    models(Target::Cuda).chain([[40, 2, 1, 128], [40, 18, 1, 2], [1100, 1, 1, 64], [40, 2, 1, 200]].map(gpu_model))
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

fn check_same_bits(models: impl IntoIterator<Item = Model>) {
    let mut rng = fastrand::Rng::with_seed(2);
    for model in models {
        // The first is long enough for a second segment.
        let sequences = [[random_tokens(&mut rng), vec![3; 220]].concat(), random_tokens(&mut rng)];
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
