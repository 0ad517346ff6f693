//! Invariant 4 on the raw logits of every path, and the integer matmuls.

use super::kernels::{Visitor, visit_paths};
use super::simd::Portable;
use super::*;
use crate::tests::families::{families, like_gpt_oss, wide_heads};
use crate::tests::model::{Model, VOCABULARY, model, models};
use crate::tests::{KV_PAGES, feed, random_tokens, reference};
use crate::{BLOCK, Format, Target};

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
    ])
}

/// Each path of this processor, and a stand-in with the tiles and rounding of AVX-512.
pub fn devices(model: &Model) -> Vec<(String, Box<dyn Device>)> {
    let stand_in: Box<dyn Device> = Box::new(Cpu::new(Portable::<true>, parts(model, 2)).unwrap());
    let real =
        Kernels::available().into_iter().map(|kernels| (kernels.to_string(), kernels.open(parts(model, 2)).unwrap()));
    real.chain([("like avx512".into(), stand_in)]).collect()
}

/// Any bytes, and then the greatest of each sign, where sums in 16 bits would overflow.
fn check_dots<S: Simd, const BITS: usize>(simd: S) {
    let mut rng = fastrand::Rng::with_seed(3);
    for extreme in [None, None, Some((0, 1.0)), Some((0, -1.0)), Some((u16::MAX, 1.0)), Some((u16::MAX, -1.0))] {
        let mut line = |_| simd::Line(std::array::from_fn(|_| extreme.map_or(rng.u16(..), |(bits, _)| bits)));
        let panels: [[_; BITS]; 2] = [std::array::from_fn(&mut line), std::array::from_fn(&mut line)];
        let mut values = || std::array::from_fn(|_| extreme.map_or(rng.f32() - 0.5, |(_, value)| value));
        let rows = [0, 1, 2, 3].map(|_| quant_layout::ActivationBlock::of(&values(), BITS));
        let dots = simd.dot_blocks::<BITS, 4>(&panels.each_ref().map(|lines| simd.unpack(lines)), &rows);
        let scales = simd::Line([half::f16::ONE.to_bits(); 32]);
        let group = [&[scales][..], panels.as_flattened()].concat();
        for (row, output) in (0..4).flat_map(|row| (0..32).map(move |output| (row, output))) {
            let (mut weights, inputs) = ([0.0; 32], bytemuck::cast::<_, [i8; 32]>(rows[row].quads));
            quant_layout::unpack_row(&group, if BITS == 8 { Format::Q8_0 } else { Format::Q4_0 }, output, &mut weights);
            let expected: f32 = weights.iter().zip(inputs).map(|(weight, input)| weight * f32::from(input)).sum();
            assert_eq!(simd.store(dots[row][output / 16])[output % 16], expected);
        }
    }
}

/// With inputs that lose nothing in rounding, and more rows than a strip.
fn check_matmul<S: Simd>(simd: S, format: Format) {
    let (model, mut rng) = (model(Target::Cpu, format, VOCABULARY, [70, 7, 1, 80]), fastrand::Rng::with_seed(4));
    let mut cpu = Cpu::new(simd, parts(&model, 2)).unwrap();
    for op in &model.program.ops {
        let Op::Project { matrix, .. } = op else { continue };
        let (mut from, mut to) = (Rows::default(), Rows::default());
        from.shape(quant_matmul::STRIP_ROWS + 7, matrix.in_features);
        to.shape(from.count(), matrix.out_features);
        for block in from.values_mut().chunks_mut(BLOCK) {
            let scale = rng.f32() / 100.0;
            block.fill_with(|| f32::from(rng.i8(-127..=127)) * scale);
            block[0] = -127.0 * scale;
        }
        let runs = &[Run { expert: 0, rows: 0..from.count() }];
        let matmul = Matmul {
            from: &from,
            sources: None,
            runs,
            matrix,
            packed_weights: cpu.weights.bytes(),
            first_column: 0,
            accumulate: false,
        };
        matmul.compute(simd, &mut cpu.pool, &mut cpu.matmul_scratch, &mut to);
        for row in 0..from.count() {
            let inputs: Vec<_> = from.row(row).iter().map(|&input| input.into()).collect();
            let expected = reference::project(&model, matrix, &inputs);
            assert!(
                expected.iter().zip(to.row(row)).all(|(expected, &actual)| (expected - f64::from(actual)).abs() < 1e-4)
            );
        }
    }
}

#[test]
fn integer_matmuls_are_exact() {
    struct Check;
    impl Visitor for Check {
        fn visit<S: Simd>(&mut self, simd: S) {
            check_dots::<S, 8>(simd);
            check_dots::<S, 4>(simd);
            check_matmul(simd, Format::Q8_0);
            check_matmul(simd, Format::Q4_0);
            check_matmul(simd, Format::Mxfp4);
        }
    }
    visit_paths(&mut Check);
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
