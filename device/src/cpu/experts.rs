//! Routed experts.
//!
//! Each of a row's choices gets a *slot*, and the slots are sorted by expert. So all experts in use make one matmul up
//! and one down, in which an expert's weights are read once.

use bytemuck::{Pod, Zeroable};

use super::layout;
use super::matmul::{self, Matmul};
use super::rows::{Rows, Run};
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use crate::Experts;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    expert: u32,
    /// The logit, until all are chosen.
    weight: f32,
    slot: u32,
}

const CHOICE_VALUES: usize = size_of::<Choice>() / size_of::<f32>();

#[derive(Default)]
pub struct Scratch {
    /// Each row's [`Choice`]s, in the order of their experts.
    choices: Rows,
    /// For each expert.
    next_slots: Vec<usize>,
    runs: Vec<Run>,
    /// Each slot's row.
    sources: Vec<usize>,
    inner: Rows,
    results: Rows,
}

pub struct Layer<'a> {
    pub experts: &'a Experts,
    pub packed_weights: &'a [u8],
    pub from: &'a Rows,
    pub router: &'a Rows,
}

impl Layer<'_> {
    pub fn compute<S: Simd>(
        &self,
        simd: S,
        pool: &mut ThreadPool,
        (scratch, matmul_scratch): (&mut Scratch, &mut matmul::Scratch),
        to: &mut Rows,
    ) {
        let (Experts { chosen, up, down, .. }, packed_weights) = (self.experts, self.packed_weights);
        scratch.choices.shape(to.count(), CHOICE_VALUES * chosen);
        pool.each_row(&mut scratch.choices, |row, choices| self.route(self.router.row(row), self.choices_mut(choices)));
        self.sort(scratch);

        let Scratch { choices, runs, sources, inner, results, .. } = scratch;
        inner.shape(sources.len(), up.out_features);
        results.shape_staggered(sources.len(), down.out_features);
        let matmul = Matmul {
            from: self.from,
            sources: Some(sources),
            runs,
            matrix: up,
            packed_weights,
            first_column: 0,
            accumulate: false,
        };
        matmul.compute(simd, pool, matmul_scratch, inner);
        Matmul { from: inner, sources: None, matrix: down, ..matmul }.compute(simd, pool, matmul_scratch, results);

        pool.each_row(to, |row, out| {
            simd.enter(
                #[inline(always)]
                || {
                    let choices: &[Choice] = bytemuck::cast_slice(&choices.row(row)[..CHOICE_VALUES * chosen]);
                    for choice in choices {
                        for (out, result) in out.iter_mut().zip(&results.row(choice.slot as usize)[..down.out_features])
                        {
                            *out += choice.weight * result;
                        }
                    }
                },
            );
        });
    }

    fn choices_mut<'a>(&self, row: &'a mut [f32]) -> &'a mut [Choice] {
        bytemuck::cast_slice_mut(&mut row[..CHOICE_VALUES * self.experts.chosen])
    }

    /// The experts differ from each other even where logits are no numbers.
    fn route(&self, logits: &[f32], choices: &mut [Choice]) {
        let logits = &logits[..self.experts.count];
        for (expert, &weight) in logits.iter().enumerate() {
            let mut place = expert.min(choices.len());
            while place > 0 && choices[place - 1].weight < weight {
                if place < choices.len() {
                    choices[place] = choices[place - 1];
                }
                place -= 1;
            }
            if let Some(choice) = choices.get_mut(place) {
                *choice = Choice { expert: expert as u32, weight, slot: 0 };
            }
        }
        let max = choices[0].weight;
        choices.iter_mut().for_each(|choice| choice.weight = (choice.weight - max).exp());
        let total: f32 = match self.experts.normalizes {
            true => choices.iter().map(|choice| choice.weight).sum(),
            false => logits.iter().map(|logit| (logit - max).exp()).sum(),
        };
        let scales = self.experts.scales.map(|scales| layout::values(&scales, self.packed_weights));
        for choice in choices.iter_mut() {
            choice.weight *= scales.map_or(1.0, |scales| scales[choice.expert as usize]) / total;
        }
        choices.sort_unstable_by_key(|choice| choice.expert);
    }

    fn sort(&self, Scratch { choices, next_slots, runs, sources, .. }: &mut Scratch) {
        next_slots.clear();
        next_slots.resize(self.experts.count, 0);
        for row in 0..choices.count() {
            self.choices_mut(choices.row_mut(row)).iter().for_each(|choice| next_slots[choice.expert as usize] += 1);
        }
        runs.clear();
        let mut slots = 0;
        for (expert, next) in next_slots.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            runs.push(Run { expert, rows: slots..slots + *next });
            (*next, slots) = (slots, slots + *next);
        }
        sources.resize(slots, 0);
        for row in 0..choices.count() {
            for choice in self.choices_mut(choices.row_mut(row)) {
                let next = &mut next_slots[choice.expert as usize];
                (choice.slot, sources[*next]) = (*next as u32, row);
                *next += 1;
            }
        }
    }
}
