//! Invariant 4 on the raw logits of every path.

use super::kernels::{Visitor, visit_paths};
use super::simd::Portable;
use super::*;
use crate::tests::families::{families, like_gpt_oss, mixed_parts, wide_heads};
use crate::tests::model::{Model, VOCABULARY, models};
use crate::tests::{KV_PAGES, feed, random_tokens};
use crate::{Format, Target};

fn parts(model: &Model, threads: usize) -> Parts {
    Parts {
        program: model.program.clone(),
        weights: Arc::new(SealedBytes::map(&model.weights.0.try_clone().unwrap().into()).unwrap()),
        kv: SharedMemory::create("test", KV_PAGES * page_bytes(&model.program)).unwrap(),
        threads,
        thread_limit: Box::new(|| usize::MAX),
        on_progress: Arc::new(|| ()),
    }
}

pub fn newer_models() -> impl Iterator<Item = Model> {
    let models = [Format::Bf16, Format::Q8_0].into_iter().flat_map(|format| families(Target::Cpu, format));
    models.chain([
        like_gpt_oss(Target::Cpu, Format::Mxfp4),
        like_gpt_oss(Target::Cpu, Format::F16),
        wide_heads(Target::Cpu),
        mixed_parts(Target::Cpu),
    ])
}

/// Each path of this processor, and a stand-in with the tiles and rounding of AVX-512.
pub fn devices(model: &Model) -> Vec<(String, Box<dyn Device>)> {
    let stand_in: Box<dyn Device> = Box::new(Cpu::new(Portable::<true>, parts(model, 2)).unwrap());
    let real =
        Kernels::available().into_iter().map(|kernels| (kernels.to_string(), kernels.open(parts(model, 2)).unwrap()));
    real.chain([("like avx512".into(), stand_in)]).collect()
}

/// What an emulator has time for, on the fastest path. The spans still reach every tile, and more than a strip.
#[test]
#[cfg(target_arch = "aarch64")]
fn neon_logits_have_the_same_bits_in_short_and_long_spans() {
    match simd::Neon::<true>::detect() {
        Some(simd) => check_same_bits(simd, models(Target::Cpu), &[2], &[3, 50]),
        None => check_same_bits(simd::Neon::<false>::detect().unwrap(), models(Target::Cpu), &[2], &[3, 50]),
    }
}

fn check_same_bits<S: Simd>(
    simd: S,
    models: impl Iterator<Item = Model>,
    thread_counts: &[usize],
    longest_spans: &[usize],
) {
    let logit_bits = |cpu: &mut Cpu<S>, batch: &Batch<'_>| -> Vec<Vec<u32>> {
        cpu.claim_pages(batch).unwrap();
        cpu.forward(batch);
        let logits = &cpu.buffers[cpu.program.result.0];
        assert!(batch.outputs.is_empty() || logits.values().iter().all(|logit| logit.is_finite()));
        (0..batch.outputs.len()).map(|row| bytemuck::cast_slice(&logits.row(row)[..VOCABULARY]).to_vec()).collect()
    };
    let mut rng = fastrand::Rng::with_seed(2);
    for model in models {
        let open = |threads| Cpu::new(simd, parts(&model, threads)).unwrap();
        let sequences: Vec<_> = (0..5).map(|_| random_tokens(&mut rng)).collect();
        let alone =
            sequences.chunks(1).flat_map(|sequence| feed(&mut open(1), &model, sequence, &mut rng, |_| 1, logit_bits));
        let alone: Vec<_> = alone.collect();
        for &threads in thread_counts {
            // One device for all rounds, so that its pages and buffers hold what earlier rounds left.
            let mut cpu = open(threads);
            for &longest in longest_spans {
                let together = feed(&mut cpu, &model, &sequences, &mut rng, |rng| rng.usize(..=longest), logit_bits);
                assert!(together == alone, "{threads} threads, spans of up to {longest}");
            }
        }
    }
}

#[test]
fn logits_have_the_same_bits_in_any_batch_with_any_chunks_and_threads() {
    struct Check;
    impl Visitor for Check {
        fn visit<S: Simd>(&mut self, simd: S) {
            check_same_bits(simd, models(Target::Cpu), &[1, 2, 3, 5], &[1, 3, 14, 50, 400]);
            check_same_bits(simd, newer_models(), &[5], &[2, 14, 400]);
        }
    }
    visit_paths(&mut Check);
    Check.visit(Portable::<true>);
}
