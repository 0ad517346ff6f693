//! Invariant 4 on the raw logits of every path.

use super::simd::Portable;
use super::*;
use crate::Target;
use crate::tests::model::{Model, VOCABULARY, models};
use crate::tests::{KV_PAGES, feed, random_tokens};

fn parts(model: &Model, threads: usize) -> Parts {
    Parts {
        program: model.program.clone(),
        weights: Arc::new(SealedBytes::map(&model.weights.0.try_clone().unwrap().into()).unwrap()),
        kv: SharedMemory::create("test", KV_PAGES * page_bytes(&model.program.attention)).unwrap(),
        threads,
        allowance: Box::new(|| usize::MAX),
        heartbeat: Arc::new(|| ()),
    }
}

/// Each path of this processor, and a stand-in with the tiles and rounding of AVX-512.
pub fn devices(model: &Model) -> Vec<(String, Box<dyn Device>)> {
    let stand_in: Box<dyn Device> = Box::new(Cpu::new(Portable::<true>, parts(model, 2)).unwrap());
    let real =
        Kernels::available().into_iter().map(|kernels| (kernels.to_string(), kernels.open(parts(model, 2)).unwrap()));
    real.chain([("like avx512".into(), stand_in)]).collect()
}

fn check_same_bits<S: Simd>(simd: S) {
    let logit_bits = |cpu: &mut Cpu<S>, batch: &Batch<'_>| -> Vec<Vec<u32>> {
        cpu.claim_pages(batch).unwrap();
        cpu.forward(batch);
        let logits = &cpu.buffers[cpu.program.logits.0];
        assert!(batch.outputs.is_empty() || logits.values().iter().all(|logit| logit.is_finite()));
        (0..batch.outputs.len()).map(|row| bytemuck::cast_slice(&logits.row(row)[..VOCABULARY]).to_vec()).collect()
    };
    let mut rng = fastrand::Rng::with_seed(2);
    for model in models(Target::Cpu) {
        let open = |threads| Cpu::new(simd, parts(&model, threads)).unwrap();
        let sequences: Vec<_> = (0..5).map(|_| random_tokens(&mut rng)).collect();
        let alone = sequences.chunks(1).flat_map(|sequence| feed(&mut open(1), sequence, &mut rng, |_| 1, logit_bits));
        let alone: Vec<_> = alone.collect();
        for threads in [1, 2, 3, 5] {
            // One device for all rounds, so that its pages and buffers hold what earlier rounds left.
            let mut cpu = open(threads);
            for longest in [1, 3, 14, 50, 400] {
                let together = feed(&mut cpu, &sequences, &mut rng, |rng| rng.usize(..=longest), logit_bits);
                assert!(together == alone, "{threads} threads, spans of up to {longest}");
            }
        }
    }
}

#[test]
fn logits_have_the_same_bits_in_any_batch_with_any_chunks_and_threads() {
    check_same_bits(Portable::<false>);
    check_same_bits(Portable::<true>);
    #[cfg(target_arch = "x86_64")]
    {
        simd::Avx2::detect().into_iter().for_each(check_same_bits);
        simd::Avx512::detect().into_iter().for_each(check_same_bits);
    }
}
