//! Outputs that come after their batch's launch.

use super::cuda::open;
use super::model::{VOCABULARY, model};
use crate::{Batch, Format, LogitAdjustment, Noise, Output, Pick, SamplingInput, SamplingParams, Span, Target};

#[test]
#[ignore = "needs a GPU"]
fn outputs_that_are_replaced_give_the_bits_of_those_that_were_there_from_the_start() {
    let mut device = open(&model(Target::Cuda, Format::Bf16, VOCABULARY, [45, 3, 1, 18]), 8);
    let adjustments = vec![LogitAdjustment { token: 40, penalty: 2.0, bias: 1.0 }];
    let noise = Noise::new(0, 0);
    let input = SamplingInput { adjustments, allowed: Some(vec![0, 0xff00]), params: SamplingParams::NEUTRAL, noise };
    // A graph, and direct launches.
    for tokens in [&[5, 6][..], &[7; 30]] {
        let batch = |pick: Pick, logprobs| Batch {
            spans: vec![
                Span { tokens: &[1], start: 0, pages: &[0], ..Span::default() },
                Span { tokens, start: 0, pages: &[1], ..Span::default() },
            ],
            outputs: [0, tokens.len()].map(|row| Output { row, pick: pick.clone(), logprobs }).into(),
        };
        let wanted = batch(Pick::Sample(input.clone()), Some(3));
        device.launch(&batch(Pick::Given(0), None)).unwrap();
        device.replace_outputs(&wanted).unwrap();
        let late = device.wait(&wanted).unwrap();
        assert!(late.iter().all(|sampled| (40..48).contains(&sampled.as_ref().unwrap().token)));
        assert_eq!(late, device.run(&wanted).unwrap());
    }
}
