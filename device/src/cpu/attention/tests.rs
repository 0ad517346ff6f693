//! Attention alone, over more positions than the tests of whole models reach.

use std::sync::Arc;

use standfast_ipc::SealedBytes;

use super::plan::SEGMENT_TOKENS;
use super::*;
use crate::cpu::kernels::{Visitor, visit_paths};
use crate::tests::builder::{Builder, Model};
use crate::tests::reference;
use crate::{Buffer, Format, NO_PAGE, Target};

const HEADS: usize = 3;
const HEAD_DIM: usize = 40;
const POSITIONS: usize = 2 * SEGMENT_TOKENS + 45;

struct Case {
    model: Model,
    attention: Attention,
    qkv: Vec<Vec<f64>>,
}

impl Case {
    /// `value` is given a head's number among queries, key and value, a dimension, and a random number from -1 to 1.
    fn new(window: Option<usize>, positions: usize, value: impl Fn(usize, usize, f32) -> f32) -> Self {
        let (mut b, mut rng) = (Builder::new(Target::Cpu, Format::Bf16), fastrand::Rng::with_seed(8));
        let sinks = b.vector(HEADS, -1.0, 4.0);
        let attention = Attention {
            kv_layer: b.kv_layer(1, HEAD_DIM, window),
            stores_kv: true,
            heads: HEADS,
            rope: b.rope(0, 1.0),
            head_norm: None,
            scale: (HEAD_DIM as f32).sqrt().recip(),
            soft_cap: window.map(|_| 6.0),
            sinks: window.map(|_| sinks),
            is_gated: false,
        };
        let mut random = |column| value(column / HEAD_DIM, column % HEAD_DIM, 2.0 * rng.f32() - 1.0).into();
        let qkv = (0..positions).map(|_| (0..(HEADS + 2) * HEAD_DIM).map(&mut random).collect()).collect();
        Self { model: b.finish(Buffer(0)), attention, qkv }
    }

    /// Scores have a standard deviation of three, so that a few positions get most of the weight.
    fn peaked(window: Option<usize>) -> Self {
        Self::new(window, POSITIONS, |head, _, random| if head <= HEADS { 3.0 * random } else { random })
    }

    /// On pages that hold random bits. Those behind the window are taken away.
    fn run<S: Simd>(&self, simd: S, threads: usize, mut span_len: impl FnMut() -> usize) -> Vec<f32> {
        let (program, mut rng) = (&self.model.program, fastrand::Rng::with_seed(threads as u64));
        let (page_layout, shape) = (PageLayout::new(program), program.kv_layers[0]);
        let mut table = Vec::from_iter(0..self.qkv.len().div_ceil(PAGE_TOKENS) as u32);
        rng.shuffle(&mut table);
        let random_line = |_| Line(std::array::from_fn(|_| rng.u16(..)));
        let mut pages = Vec::from_iter((0..table.len() * page_layout.page_lines).map(random_line));
        let weights = SealedBytes::map(&self.model.weights.0.try_clone().unwrap().into()).unwrap();
        let mut pool = ThreadPool::new(threads, Box::new(|| usize::MAX), Arc::new(|| ())).unwrap();
        let (mut scratch, [mut qkv, mut turns, mut to]) = (Scratch::default(), <[Rows; 3]>::default());
        let (mut start, mut results) = (0, Vec::new());
        while start < self.qkv.len() {
            let tokens = vec![0; span_len().min(self.qkv.len() - start)];
            table[..shape.window.map_or(0, |window| (start + 1).saturating_sub(window)) / PAGE_TOKENS].fill(NO_PAGE);
            let spans = [Span { tokens: &tokens, start, pages: &table, ..Span::default() }];
            qkv.shape(tokens.len(), (HEADS + 2) * HEAD_DIM);
            for (row, values) in self.qkv[start..][..tokens.len()].iter().enumerate() {
                qkv.row_mut(row).iter_mut().zip(values).for_each(|(out, &value)| *out = value as f32);
            }
            fill_turns(&mut turns, &spans, &program.ropes[0]);
            to.shape(tokens.len(), HEADS * HEAD_DIM);
            let layer = Layer {
                attention: &self.attention,
                shape,
                is_causal: program.is_causal,
                packed_weights: weights.bytes(),
                page_layout: &page_layout,
                spans: &spans,
                first_rows: &[0],
                turns: (&turns, 0),
                qkv: &qkv,
            };
            layer.compute(simd, &mut pool, &mut scratch, &mut pages, &mut to);
            results.extend((0..tokens.len()).flat_map(|row| &to.row(row)[..HEADS * HEAD_DIM]));
            start += tokens.len();
        }
        results
    }

    /// The greatest error that is allowed in 16 bits, and in 8. No value is greater than one.
    #[track_caller]
    fn check_errors(mut self, tolerances: [f64; 2]) {
        struct Errors<'a>(&'a Case, &'a [f64], Vec<(&'static str, f64)>);
        impl Visitor for Errors<'_> {
            fn visit<S: Simd>(&mut self, simd: S) {
                let results = self.0.run(simd, 1, || usize::MAX).into_iter().zip(self.1);
                let errors = results.map(|(actual, expected)| (f64::from(actual) - expected).abs());
                self.2.push((S::NAME, errors.max_by(f64::total_cmp).unwrap()));
            }
        }
        let expected =
            reference::attend(&self.model, &self.attention, &self.qkv, (&self.qkv, &self.attention)).concat();
        for (format, tolerance) in [KvFormat::Bits16, KvFormat::Q8_0].into_iter().zip(tolerances) {
            self.model = self.model.with_kv_format(format);
            let mut errors = Errors(&self, &expected, Vec::new());
            visit_paths(&mut errors);
            assert!(errors.2.iter().all(|&(_, error)| error < tolerance), "{format:?}: {:?}", errors.2);
        }
    }
}

#[test]
fn long_contexts_agree_with_the_reference() {
    Case::peaked(None).check_errors([0.002, 0.05]);
    Case::peaked(Some(SEGMENT_TOKENS + 77)).check_errors([0.002, 0.05]);
}

#[test]
fn a_long_input_of_an_encoder_agrees_with_the_reference() {
    let mut case =
        Case::new(None, SEGMENT_TOKENS + 5, |head, _, random| if head <= HEADS { 3.0 * random } else { random });
    case.model.program.is_causal = false;
    case.check_errors([0.002, 0.05]);
}

/// As Qwen2's biases give them. Without the Hadamard transform, eight bits would leave little of the other dimensions.
#[test]
fn outliers_in_keys_and_queries_cost_little() {
    let value = |head, dimension, random: f32| match (head, dimension) {
        (HEADS, 5) => 100.0 + random,
        (..HEADS, 5 | 9) => 5.0 + random,
        _ => random,
    };
    Case::new(None, 200, value).check_errors([0.003, 0.15]);
}

#[test]
fn the_greatest_sums_do_not_overflow() {
    // Keys in line with the queries, equal scores, and every level of every value at its greatest.
    for sign in [1.0, -1.0] {
        for size in (0..8).map(|eighth| (eighth as f32 / 8.0).exp2() / 2.0) {
            let value = |head, _, _| if head < HEADS { 0.01 } else { sign * size };
            Case::new(None, 130, value).check_errors([0.001, 0.005]);
        }
    }
    // Here a product that overflowed would change the scores.
    let value = |head, dimension, random: f32| match head <= HEADS {
        true => {
            if dimension < 2 {
                3.0 + random / 10.0
            } else {
                0.0
            }
        }
        false => random,
    };
    Case::new(None, 130, value).check_errors([0.001, 0.02]);
}

#[test]
fn a_position_has_the_same_bits_with_any_chunks_and_threads() {
    struct Check(Case);
    impl Visitor for Check {
        fn visit<S: Simd>(&mut self, simd: S) {
            let bits = |results: Vec<f32>| bytemuck::cast_slice::<_, u32>(&results).to_vec();
            let (expected, mut rng) = (bits(self.0.run(simd, 1, || usize::MAX)), fastrand::Rng::with_seed(9));
            for (threads, longest) in [(2, 2), (3, 40)] {
                let results = bits(self.0.run(simd, threads, || rng.usize(1..=longest)));
                assert!(results == expected, "{} with spans of up to {longest}", S::NAME);
            }
        }
    }
    for (window, format) in [(None, KvFormat::Bits16), (Some(SEGMENT_TOKENS + 77), KvFormat::Q8_0)] {
        let case = Case::peaked(window);
        visit_paths(&mut Check(Case { model: case.model.with_kv_format(format), ..case }));
    }
}
