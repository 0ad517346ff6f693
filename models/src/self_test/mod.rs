//! Compares a GPU's kernels with the CPU's, on a tiny model like the one that the GPU is about to serve.

mod model;
mod ops;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use standfast_device::cpu::{Kernels, Parts};
use standfast_device::cuda::{Allocator, Cuda, GpuMemory};
use standfast_device::{
    Batch, Capacity, Device, Output, PAGE_TOKENS, PageGroups, Pick, Program, SamplingInput, Span, StateSave,
    StateSlots, Target,
};
use standfast_ipc::{SealedBytes, SharedMemory};

use self::model::TinyModel;

/// Long enough for attention to split its positions, and no whole number of pages or tiles.
const PROMPT: usize = 270;
/// Tokens that follow it, one in a step.
const REPLY: usize = 2;
const POSITIONS: usize = PROMPT + REPLY;
/// A little more than the tallest tile.
const TILE_PROMPT: usize = 133;
/// Attention splits a chunk this far into a sequence in another way. The prompt's pages, repeated, are its history.
const FAR: Range<usize> = 33 * PAGE_TOKENS..33 * PAGE_TOKENS + 34;
/// Those whose next token is compared, wherever a step has them. The reply's last is drawn, and the others are scored.
const CHECKED: [usize; 8] = [0, 1, 70, TILE_PROMPT - 1, PROMPT - 1, PROMPT, POSITIONS - 1, FAR.end - 1];
/// Recurrent state is saved after this many tokens, each time to a slot of its own, since a later step begins there.
const SAVED: [usize; 6] = [1, PROMPT - 20, PROMPT - 1, PROMPT, PROMPT + 1, FAR.end - 1];
const SEQUENCE_PAGES: usize = POSITIONS.div_ceil(PAGE_TOKENS);
const COPIES: usize = 2;
const TOP_LOGPROBS: usize = 2;
/// The two devices round activations differently. Results have a standard deviation of about 1.
const TOLERANCE: f32 = 0.3;

/// Positions of the one test sequence, in one of its copies. Each copy has pages of its own.
#[derive(Clone, Copy)]
struct Piece {
    copy: usize,
    start: usize,
    end: usize,
}

impl Piece {
    /// Backwards, so that a kernel which ignores it shows.
    fn page_table(&self, groups: u32) -> Vec<u32> {
        let page = |copy: usize, index: usize| ((copy + 1) * SEQUENCE_PAGES - 1 - index) as u32;
        let repeated = if self.start >= FAR.start { FAR.start / PAGE_TOKENS } else { 0 };
        let history = (0..repeated).map(|index| page(0, index % (PROMPT / PAGE_TOKENS)));
        let runs = history.chain((0..SEQUENCE_PAGES).map(|index| page(self.copy, index)));
        runs.flat_map(|run| run * groups..(run + 1) * groups).collect()
    }

    /// A far chunk goes on from the prompt's state.
    fn state<'a>(&self, slots: &'a [u32]) -> StateSlots<'a> {
        let slots = || SAVED.into_iter().zip(slots.chunks((slots.len() / SAVED.len()).max(1)));
        let before = if self.start == FAR.start { PROMPT } else { self.start };
        let from = slots().find(|&(tokens, _)| tokens == before).map_or(&[][..], |(_, slot)| slot);
        let passed = slots().filter(|&(tokens, _)| self.start < tokens && tokens <= self.end);
        StateSlots { from, saves: passed.map(|(tokens, to)| StateSave { after: tokens - self.start, to }).collect() }
    }
}

/// The pages of all slots of recurrent state. They follow those of the keys and values.
fn slot_pages(program: &Program, target: Target) -> Range<usize> {
    let first = COPIES * SEQUENCE_PAGES * PageGroups::new(&program.kv_layers).windows.len();
    first..first + SAVED.len() * target.state_pages(program)
}

fn kv_bytes(program: &Program, target: Target) -> usize {
    slot_pages(program, target).end * target.page_bytes(program)
}

/// A row's position and how many tokens it sees, which is all that its result may depend on.
type RowKey = (usize, usize);

/// Runs on the first visible GPU. A few megabytes stay allocated there until the process exits.
pub fn self_test(real: &Program) -> Result<()> {
    let start = Instant::now();
    let largest_difference = compare(real).map_err(|error| {
        anyhow!("the GPU failed its self-test: {error:#}; update the driver, or use another GPU or --device cpu")
    })?;
    tracing::info!(largest_difference, "the GPU passed its self-test in {:.2?}", start.elapsed());
    Ok(())
}

/// Returns the largest difference from the CPU.
fn compare(real: &Program) -> Result<f32> {
    let [for_cpu, for_gpu] = [Target::Cpu, Target::Cuda].map(|target| TinyModel::like(real, target, POSITIONS));
    let mut rng = fastrand::Rng::with_seed(2);
    let tokens: Vec<_> = (0..=FAR.end).map(|_| rng.u32(..for_gpu.vocabulary as u32)).collect();
    let (steps, tile_step) = (steps(real.is_causal), [Piece { copy: 0, start: 0, end: TILE_PROMPT }]);
    let (mut cpu, mut expected) = (open_cpu(&for_cpu)?, HashMap::new());
    for step in steps.iter().map(|(_, step)| &step[..]).chain([&tile_step[..]]) {
        expected.extend(run(&mut *cpu, Target::Cpu, &for_cpu.program, &tokens, step)?);
    }

    let (mut gpu, mut earlier) = (open_gpu(&for_gpu)?, HashMap::new());
    let mut largest = 0f32;
    let mut check = |gpu: &mut Cuda, step: &[Piece]| {
        for (key @ (position, _), values) in run(gpu, Target::Cuda, &for_gpu.program, &tokens, step)? {
            for (value, cpu_value) in values.iter().zip(&expected[&key]) {
                let difference = (value - cpu_value).abs();
                ensure!(difference <= TOLERANCE, "position {position} gave {value:.3}, but {cpu_value:.3} on the CPU");
                largest = largest.max(difference);
            }
            let bits: Vec<_> = values.into_iter().map(f32::to_bits).collect();
            let is_same = *earlier.entry(key).or_insert_with(|| bits.clone()) == bits;
            ensure!(is_same, "position {position} gave other bits than in an earlier step");
        }
        Ok(())
    };
    for (name, step) in &steps {
        check(&mut gpu, step).with_context(|| format!("in {name}"))?;
    }
    // A tiny model would never choose the tiles that a large one does.
    for tile in 0..gpu.tiles().len() {
        if gpu.force_tile(Some(tile)) {
            check(&mut gpu, &tile_step).with_context(|| format!("with matmul tile {tile}"))?;
        }
    }
    Ok(largest)
}

/// Several positions are computed twice, in steps of different shapes.
fn steps(is_causal: bool) -> Vec<(&'static str, Vec<Piece>)> {
    let piece = |copy, start, end| Piece { copy, start, end };
    let prompt = ("a long prompt", vec![piece(0, 0, PROMPT)]);
    if !is_causal {
        let batch = vec![piece(0, 0, TILE_PROMPT), piece(1, 0, 2)];
        return vec![prompt, ("a short prompt", vec![piece(1, 0, 2)]), ("a batch", batch)];
    }
    vec![
        prompt,
        ("a single token", vec![piece(0, PROMPT - 1, PROMPT)]),
        ("a single token", vec![piece(0, PROMPT, PROMPT + 1)]),
        ("a batch of single tokens", vec![piece(0, PROMPT + 1, POSITIONS), piece(1, 0, 1)]),
        ("a batch of prompt chunks", vec![piece(0, PROMPT - 20, POSITIONS), piece(1, 1, 2)]),
        ("a chunk in a long context", vec![piece(1, FAR.start, FAR.end)]),
        ("a single token in a long context", vec![piece(1, FAR.end - 1, FAR.end)]),
    ]
}

/// Gives a decoder's log-probabilities at the checked positions, and all of an encoder's rows.
fn run(
    device: &mut dyn Device,
    target: Target,
    program: &Program,
    tokens: &[u32],
    step: &[Piece],
) -> Result<Vec<(RowKey, Vec<f32>)>> {
    let groups = PageGroups::new(&program.kv_layers).windows.len() as u32;
    let tables: Vec<_> = step.iter().map(|piece| piece.page_table(groups)).collect();
    let slots: Vec<_> = slot_pages(program, target).rev().map(|page| page as u32).collect();
    let spans = step.iter().zip(&tables);
    let spans = spans.map(|(piece @ &Piece { start, end, .. }, pages)| Span {
        tokens: &tokens[start..end],
        start,
        pages,
        state: piece.state(&slots),
    });
    let mut batch = Batch { spans: spans.collect(), outputs: Vec::new() };
    let rows = step.iter().flat_map(|piece| (piece.start..piece.end).map(|position| (position, piece.end)));
    if !program.is_causal {
        let results = device.encode(&batch)?;
        return Ok(rows.zip(results.chunks(program.result_width()).map(Vec::from)).collect());
    }
    let mut positions = Vec::new();
    for (row, (position, _)) in rows.enumerate().filter(|(_, (position, _))| CHECKED.contains(position)) {
        let pick = if position + 1 == POSITIONS {
            Pick::Sample(SamplingInput::GREEDY)
        } else {
            Pick::Given(tokens[position + 1])
        };
        batch.outputs.push(Output { row, pick, logprobs: Some(TOP_LOGPROBS) });
        positions.push(position);
    }
    let mut results = Vec::new();
    for (position, chosen) in positions.into_iter().zip(device.run(&batch)?) {
        let chosen = chosen.with_context(|| format!("position {position} gave no token"))?;
        results.push(((position, position + 1), chosen.logprobs.into_iter().map(|(_, logprob)| logprob).collect()));
    }
    Ok(results)
}

fn open_cpu(model: &TinyModel) -> Result<Box<dyn Device>> {
    let weights = Arc::new(SealedBytes::map(&model.weights.write(None)?.0.into())?);
    let kv = SharedMemory::create("kv", kv_bytes(&model.program, Target::Cpu))?;
    let (program, thread_limit, on_progress) = (model.program.clone(), Box::new(|| 1), Arc::new(|| ()));
    Ok("auto".parse::<Kernels>()?.open(Parts { program, weights, kv, threads: 1, thread_limit, on_progress })?)
}

/// As an executor does: the weights and the pages are exported, and then imported.
fn open_gpu(model: &TinyModel) -> Result<Cuda> {
    let kv = Allocator::open()?.create(kv_bytes(&model.program, Target::Cuda))?;
    let (handle, bytes) = model.weights.write(Some(Allocator::open()?))?;
    let capacity = Capacity { rows: POSITIONS, sequences: CHECKED.len(), context: FAR.end, adjustments: 0 };
    let (gpu, mut range) = Cuda::open(model.program.clone(), capacity, &GpuMemory { handle, bytes }, kv.bytes, None)?;
    range.map(&[(0, kv)])?;
    Ok(gpu)
}

#[cfg(test)]
mod tests {
    use standfast_control::Quantization;
    use standfast_device::{Format, KvFormat, Op};

    use super::*;
    use crate::format_choice::Recipe;
    use crate::packed_weights::PackedWeights;
    use crate::{families, synthetic};

    fn program(name: &str, quantization: Option<Quantization>) -> Program {
        let config = synthetic::describe(name).unwrap().0;
        let recipe = quantization.map(|quantization| Recipe::new(quantization, &config));
        let mut weights = PackedWeights::new(Target::Cuda, recipe, &synthetic::RandomTensors);
        families::plan(&config, &mut weights).unwrap()
    }

    fn check_room_to_spare(name: &str, program: &Program) {
        let (start, difference) = (Instant::now(), compare(program).unwrap());
        println!("{name}: {difference} in {:?}", start.elapsed());
        assert!(difference < TOLERANCE * 0.7, "{name}");
    }

    /// The tiny models are as large as they get, which takes the software driver long.
    #[test]
    #[ignore = "needs a GPU"]
    fn soak_real_shapes_pass_with_room_to_spare() {
        let [q4_0, q8_0] = [Quantization::Q4_0, Quantization::Q8_0].map(Some);
        for (name, quantization) in [("qwen3.5-0.8b", None), ("gemma-4-1b", q4_0), ("moe-8b", q8_0)] {
            check_room_to_spare(name, &program(name, quantization));
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn soak_other_formats_of_weights_and_of_kv_pass_with_room_to_spare() {
        for name in ["llama-3.2-1b", "moe-8b"] {
            let mut program = program(name, Some(Quantization::Q4KM));
            program.kv_layers.iter_mut().for_each(|layer| layer.format = KvFormat::Q8_0);
            check_room_to_spare(name, &program);
        }
        for format in [Format::Iq4Xs, Format::Nvfp4, Format::Fp8, Format::Int4 { block: 128 }] {
            let mut program = program("llama-3.2-1b", None);
            for op in &mut program.ops {
                if let Op::Project { matrix, .. } | Op::ProjectAdd { matrix, .. } = op {
                    matrix.format = format;
                }
            }
            check_room_to_spare(&format!("{format:?}"), &program);
        }
    }
}
