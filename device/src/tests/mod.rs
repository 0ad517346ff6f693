//! Every device against a plain reference.

pub mod builder;
pub mod cuda;
pub mod families;
mod late_outputs;
pub mod model;
pub mod reference;
mod sampling;

use self::model::{Model, VOCABULARY, encoders, models};
use crate::{
    Batch, Device, Format, NO_PAGE, Output, PAGE_TOKENS, PageGroups, Pick, Span, StateSave, StateSlots, Target, cpu,
};

pub const KV_PAGES: usize = 256;

pub fn random_tokens(rng: &mut fastrand::Rng) -> Vec<u32> {
    (0..rng.usize(40..=100)).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// Feeds the sequences together, on shuffled pages, in spans as long as `span_len` says. `collect` reads the result
/// after each of their tokens.
///
/// Pages behind a window are taken away. Recurrent state is now and then saved inside a span too, and the sequence
/// goes on from there, as it does after a draft token that was wrong.
pub fn feed<D: Device + ?Sized, T>(
    device: &mut D,
    model: &Model,
    sequences: &[Vec<u32>],
    rng: &mut fastrand::Rng,
    span_len: impl Fn(&mut fastrand::Rng) -> usize,
    collect: impl Fn(&mut D, &Batch<'_>) -> Vec<T>,
) -> Vec<Vec<T>> {
    const SLOTS: usize = 3;
    let (windows, slot_len) =
        (PageGroups::new(&model.program.kv_layers).windows, model.target.state_pages(&model.program));
    let table_len = sequences.iter().map(|tokens| tokens.len().div_ceil(PAGE_TOKENS)).max().unwrap() * windows.len();
    let pages_each = table_len + SLOTS * slot_len;
    let mut pages: Vec<u32> = (0..(sequences.len() * pages_each) as u32).collect();
    assert!(pages.len() <= KV_PAGES, "{} pages", pages.len());
    rng.shuffle(&mut pages);
    let mut results: Vec<Vec<T>> = sequences.iter().map(|_| Vec::new()).collect();
    let mut current_slots = vec![0; sequences.len()];
    while results.iter().zip(sequences).any(|(results, tokens)| results.len() < tokens.len()) {
        let (mut batch, mut owners) = (Batch::default(), Vec::new());
        for (index, (tokens, pages)) in sequences.iter().zip(pages.chunks_mut(pages_each)).enumerate() {
            let start = results[index].len();
            let tokens = &tokens[start..tokens.len().min(start + span_len(rng))];
            if tokens.is_empty() {
                continue;
            }
            let (pages, slots) = pages.split_at_mut(table_len);
            for (entry, page) in pages.iter_mut().enumerate() {
                let end = (entry / windows.len() + 1) * PAGE_TOKENS;
                if windows[entry % windows.len()].is_some_and(|window| end + window <= start + 1) {
                    *page = NO_PAGE;
                }
            }
            let (mut state, mut kept, slots) = (StateSlots::default(), tokens.len(), &*slots);
            if slot_len > 0 {
                let slot = |ahead: usize| &slots[(current_slots[index] + ahead) % SLOTS * slot_len..][..slot_len];
                kept = if rng.u8(..4) == 0 { rng.usize(1..=kept) } else { kept };
                state.from = if start == 0 { &[] } else { slot(0) };
                state.saves.push(StateSave { after: kept, to: slot(1) });
                state.saves.extend((kept < tokens.len()).then(|| StateSave { after: tokens.len(), to: slot(2) }));
                current_slots[index] += 1;
            }
            owners.extend((0..tokens.len()).map(|token| (token < kept).then_some(index)));
            batch.spans.push(Span { tokens, start, pages, state });
        }
        let output = |row| Output { row, pick: Pick::Given(0), logprobs: Some(VOCABULARY) };
        batch.outputs = (0..owners.len()).map(output).collect();
        for (owner, result) in owners.into_iter().zip(collect(device, &batch)) {
            if let Some(owner) = owner {
                results[owner].push(result);
            }
        }
    }
    results
}

fn logprobs(device: &mut (dyn Device + 'static), batch: &Batch<'_>) -> Vec<Vec<(u32, f32)>> {
    device.run(batch).unwrap().into_iter().map(|sampled| sampled.unwrap().logprobs).collect()
}

#[track_caller]
fn check_against_reference(
    name: &str,
    device: &mut (dyn Device + 'static),
    model: &Model,
    tokens: Vec<u32>,
    tolerance: f64,
) {
    let expected = reference::reference(model, &tokens);
    let results = feed(device, model, &[tokens], &mut fastrand::Rng::with_seed(1), |rng| rng.usize(..=90), logprobs);
    for (actual, expected) in results[0].iter().zip(&expected) {
        // The given token, and at least the twenty likeliest, in order.
        assert!(actual.len() > 20 && actual[1..].is_sorted_by(|a, b| a.1 >= b.1));
        assert!(expected.iter().all(|&logprob| logprob < f64::from(actual[1].1) + tolerance));
        for &(token, logprob) in actual {
            let error = (f64::from(logprob) - expected[token as usize]).abs();
            assert!(error < tolerance, "{name} is off by {error} with {:?}", model.program.kv_layers);
        }
    }
}

#[test]
fn every_cpu_path_agrees_with_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for model in models(Target::Cpu).chain(cpu::tests::newer_models()) {
        for (name, mut device) in cpu::tests::devices(&model) {
            // KV is kept in F16 everywhere. The BF16 dot product also rounds its inputs to eight bits.
            // Matmuls with integers round them four times as coarsely. `cpu::tests` checks those alone, and closely.
            let rounded = if name.ends_with("avx512") { 0.1 } else { 0.01 };
            let tolerance = if model.format.quantized_bits().is_some() { 0.4 } else { rounded };
            check_against_reference(&name, &mut *device, &model, random_tokens(&mut rng), tolerance);
        }
    }
}

#[test]
fn every_cpu_path_is_near_the_reference_with_kv_in_eight_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    for model in families::families(Target::Cpu, Format::F16).into_iter().chain([families::wide_heads(Target::Cpu)]) {
        let bytes_before = Target::Cpu.page_bytes(&model.program);
        let model = model.with_kv_format(crate::KvFormat::Q8_0);
        assert!(Target::Cpu.page_bytes(&model.program) * 100 < bytes_before * 52);
        for (name, mut device) in cpu::tests::devices(&model) {
            check_against_reference(&name, &mut *device, &model, random_tokens(&mut rng), 0.15);
        }
    }
}

#[test]
fn a_step_with_recurrent_state_can_be_repeated() {
    let (model, mut rng) = (families::hybrid(Target::Cpu, Format::Bf16), fastrand::Rng::with_seed(6));
    let (sequences, (_, mut device)) =
        ([(); 2].map(|()| random_tokens(&mut rng)), cpu::tests::devices(&model).remove(0));
    let twice = |device: &mut (dyn Device + 'static), batch: &Batch<'_>| {
        let first = logprobs(device, batch);
        assert_eq!(logprobs(device, batch), first);
        first
    };
    feed(&mut *device, &model, &sequences, &mut rng, |rng| rng.usize(..=9), twice);
}

/// Each sequence also has the same bits alone as beside the others.
#[track_caller]
fn check_encoder(name: &str, device: &mut dyn Device, model: &Model, tolerance: f64) {
    let (mut rng, pages) = (fastrand::Rng::with_seed(5), Vec::from_iter(0..KV_PAGES as u32));
    let sequences = [1, 150, 33].map(|len| Vec::from_iter((0..len).map(|_| rng.u32(..VOCABULARY as u32))));
    let mut encode = |sequences: &[Vec<u32>]| {
        let spans = sequences.iter().zip(pages.chunks(5)).map(|(tokens, pages)| Span {
            tokens,
            start: 0,
            pages,
            ..Span::default()
        });
        device.encode(&Batch { spans: spans.collect(), outputs: Vec::new() }).unwrap()
    };
    let together = encode(&sequences);
    assert!(together == sequences.chunks(1).flat_map(encode).collect::<Vec<_>>(), "{name}");
    let expected: Vec<_> = sequences.iter().flat_map(|tokens| reference::results(model, tokens)).flatten().collect();
    assert_eq!(together.len(), expected.len());
    for (actual, expected) in together.into_iter().zip(expected) {
        assert!((f64::from(actual) - expected).abs() < tolerance, "{name} has {actual} for {expected}");
    }
}

#[test]
fn every_cpu_path_encodes_like_the_reference() {
    for model in encoders(Target::Cpu) {
        for (name, mut device) in cpu::tests::devices(&model) {
            check_encoder(&name, &mut *device, &model, if name.ends_with("avx512") { 0.05 } else { 0.005 });
        }
    }
}
