//! Every device's sampler, on a distribution that biases have shaped.

use super::cuda;
use super::model::model;
use crate::{
    Batch, Device, Format, LogitAdjustment, Noise, Output, Pick, SampledToken, SamplingInput, SamplingParams, Span,
    Target, cpu,
};

const VOCABULARY: usize = 2100;
/// Far apart, and two of them on the same thread of a GPU.
const TOKENS: [u32; 4] = [5, 1029, 1500, 2099];
const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];
const DRAWS: usize = 64;
const SHAPE: [usize; 4] = [8, 1, 1, 2];
/// Leaves all other tokens far behind.
const LIFT: f32 = 40.0;

/// Each pick follows the same one-token prompt.
fn choose(device: &mut dyn Device, picks: Vec<Pick>) -> Vec<Option<SampledToken>> {
    let pages: Vec<u32> = (0..picks.len() as u32).collect();
    let spans = pages.chunks(1).map(|pages| Span { tokens: &[0], start: 0, pages, ..Span::default() }).collect();
    let outputs = picks.into_iter().enumerate().map(|(row, pick)| Output { row, pick, logprobs: Some(2) }).collect();
    device.run(&Batch { spans, outputs }).unwrap()
}

fn mask(tokens: &[u32]) -> Option<Vec<u32>> {
    let mut bits = vec![0; tokens.iter().max().map_or(0, |last| last / 32 + 1) as usize];
    tokens.iter().for_each(|token| bits[*token as usize / 32] |= 1 << (token % 32));
    Some(bits)
}

fn check_sampler(device: &mut dyn Device) {
    const NEUTRAL: SamplingParams = SamplingParams::NEUTRAL;
    let own: Vec<_> =
        choose(device, TOKENS.map(Pick::Given).into()).into_iter().map(|own| own.unwrap().logprobs).collect();
    let bias =
        |i: usize| LogitAdjustment { token: TOKENS[i], penalty: 1.0, bias: LIFT + PROBABILITIES[i].ln() - own[i][0].1 };
    let plain =
        || SamplingInput { adjustments: (0..4).rev().map(bias).collect(), params: NEUTRAL, ..SamplingInput::GREEDY };
    let with = |params| SamplingInput { params, ..plain() };
    let and_then = |token: usize, penalty, bias| SamplingInput {
        adjustments: [plain().adjustments, vec![LogitAdjustment { token: TOKENS[token], penalty, bias }]].concat(),
        ..plain()
    };
    for (input, shares) in [
        (plain(), [1.0, 4.0, 2.0, 3.0]),
        (with(SamplingParams { temperature: 0.5, ..NEUTRAL }), [1.0, 16.0, 4.0, 9.0]),
        (with(SamplingParams { temperature: 1e-30, ..NEUTRAL }), [0.0, 1.0, 0.0, 0.0]),
        (with(SamplingParams { top_k: 2, ..NEUTRAL }), [0.0, 4.0, 0.0, 3.0]),
        (with(SamplingParams { top_k: 20, ..NEUTRAL }), [1.0, 4.0, 2.0, 3.0]),
        (with(SamplingParams { top_p: 0.75, ..NEUTRAL }), [0.0, 4.0, 2.0, 3.0]),
        (with(SamplingParams { top_p: 0.0, ..NEUTRAL }), [0.0, 1.0, 0.0, 0.0]),
        (with(SamplingParams { top_k: 3, top_p: 0.75, ..NEUTRAL }), [0.0, 4.0, 0.0, 3.0]),
        (with(SamplingParams { min_p: 0.6, ..NEUTRAL }), [0.0, 4.0, 0.0, 3.0]),
        (with(SamplingParams { min_p: 1.0, ..NEUTRAL }), [0.0, 1.0, 0.0, 0.0]),
        (and_then(0, 1.0, 5f32.ln()), [5.0, 4.0, 2.0, 3.0]),
        (and_then(1, 2.0, 0.0), [1.0, 0.0, 2.0, 3.0]),
        (SamplingInput { allowed: mask(&[TOKENS[0], TOKENS[2]]), ..plain() }, [1.0, 0.0, 2.0, 0.0]),
        (
            SamplingInput { allowed: mask(&[TOKENS[0], TOKENS[2]]), ..with(SamplingParams { top_k: 1, ..NEUTRAL }) },
            [0.0, 0.0, 1.0, 0.0],
        ),
    ] {
        let noises = (0..DRAWS).map(|position| Noise::new(7, position));
        let picks = noises.clone().map(|noise| Pick::Sample(SamplingInput { noise, ..input.clone() }));
        for (noise, sampled) in noises.zip(choose(device, picks.collect()).into_iter().map(Option::unwrap)) {
            let gumbel = |i: usize| f64::ln(shares[i]) - noise.exponential(TOKENS[i]).ln();
            let index = (0..4).max_by(|&a, &b| gumbel(a).total_cmp(&gumbel(b))).unwrap();
            assert_eq!(sampled.token, TOKENS[index], "{noise:?} for {input:?}");
            assert_eq!(sampled.logprobs, own[index], "log-probabilities are the model's own");
        }
    }

    let [greedy, forbidden] =
        [None, mask(&[])].map(|allowed| Pick::Sample(SamplingInput { allowed, ..SamplingInput::GREEDY }));
    let [greedy, forbidden] = choose(device, vec![greedy, forbidden]).try_into().unwrap();
    assert_eq!((greedy.unwrap().token, forbidden), (own[0][1].0, None));
}

#[test]
fn cpu_samplers_give_each_token_its_share() {
    for (_, mut device) in cpu::tests::devices(&model(Target::Cpu, Format::Bf16, VOCABULARY, SHAPE)) {
        check_sampler(&mut *device);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_cuda_sampler_gives_each_token_its_share() {
    check_sampler(&mut *cuda::open(&model(Target::Cuda, Format::Bf16, VOCABULARY, SHAPE), DRAWS));
}
