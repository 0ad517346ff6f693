//! The CPU as a device.

#[allow(unsafe_code)]
mod attention;
#[allow(unsafe_code)]
mod delta_net;
#[allow(unsafe_code)]
mod disjoint;
mod experts;
mod fp8_matmul;
mod kernels;
#[allow(unsafe_code)]
mod kv;
pub(crate) mod layout;
mod math;
#[allow(unsafe_code)]
mod matmul;
mod page_layout;
mod quant_codes;
#[allow(unsafe_code)]
mod quant_inputs;
mod quant_layout;
mod quant_matmul;
#[cfg(test)]
mod quant_tests;
mod row_ops;
mod rows;
mod sample;
mod simd;
#[cfg(test)]
pub(crate) mod tests;
#[allow(unsafe_code)]
mod thread_pool;
#[allow(unsafe_code)]
mod tile;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::{io, mem};

pub use kernels::Kernels;
pub(crate) use page_layout::{page_bytes, state_pages};
use standfast_ipc::{SealedBytes, SharedMemory};
pub use thread_pool::{ProgressCallback, ThreadLimit};

use self::kv::KvPages;
use self::matmul::Matmul;
use self::page_layout::PageLayout;
use self::row_ops::RowOps;
use self::rows::{Rows, Run};
use self::simd::{Line, Simd};
use self::thread_pool::ThreadPool;
use crate::{Batch, Device, DeviceError, NO_PAGE, Op, PAGE_TOKENS, Program, SampledToken, Span};

/// What a CPU device is made of.
pub struct Parts {
    pub program: Program,
    pub weights: Arc<SealedBytes>,
    pub kv: SharedMemory,
    pub threads: usize,
    pub thread_limit: ThreadLimit,
    pub on_progress: ProgressCallback,
}

struct Cpu<S> {
    simd: S,
    program: Program,
    weights: Arc<SealedBytes>,
    kv: KvPages,
    page_layout: PageLayout,
    pool: ThreadPool,
    buffers: Vec<Rows>,
    /// Of each of the batch's spans.
    first_rows: Vec<usize>,
    /// For each rope.
    turns: Vec<Rows>,
    attention_scratch: attention::Scratch,
    matmul_scratch: matmul::Scratch,
    experts_scratch: experts::Scratch,
}

impl<S: Simd> Device for Cpu<S> {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.claim_pages(batch)?;
        self.forward(batch);
        Ok(self.sample(batch))
    }

    fn encode(&mut self, batch: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        self.claim_pages(batch)?;
        self.forward(batch);
        let (result, width) = (&self.buffers[self.program.result.0], self.program.result_width());
        Ok((0..batch.rows()).map(|row| &result.row(row)[..width]).collect::<Vec<_>>().concat())
    }

    fn register_writers(&mut self, register: &(dyn Fn(usize) + Sync)) {
        self.pool.each_worker(register);
    }
}

impl<S: Simd> Cpu<S> {
    fn new(simd: S, parts: Parts) -> io::Result<Self> {
        Ok(Self {
            simd,
            buffers: parts.program.widths.iter().map(|_| Rows::default()).collect(),
            turns: parts.program.ropes.iter().map(|_| Rows::default()).collect(),
            page_layout: PageLayout::new(&parts.program),
            program: parts.program,
            weights: parts.weights,
            kv: KvPages::map(parts.kv)?,
            pool: ThreadPool::new(parts.threads, parts.thread_limit, parts.on_progress)?,
            first_rows: Vec::new(),
            attention_scratch: attention::Scratch::default(),
            matmul_scratch: matmul::Scratch::default(),
            experts_scratch: experts::Scratch::default(),
        })
    }

    /// Checks that each page to be written has one writer and memory behind it, and that no state is read from it.
    fn claim_pages(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let PageLayout { groups, page_lines, state_pages, .. } = self.page_layout;
        let mut written = HashSet::new();
        for Span { tokens, start, pages, state } in &batch.spans {
            let pages = &pages[start / PAGE_TOKENS * groups..(start + tokens.len()).div_ceil(PAGE_TOKENS) * groups];
            let mut pages = pages.iter().chain(state.saves.iter().flat_map(|save| save.to));
            assert!(pages.all(|&page| page != NO_PAGE && written.insert(page)), "a page is missing or has two writers");
            assert_eq!(state.from.len(), if *start == 0 { 0 } else { state_pages }, "the state at position {start}");
        }
        let mut read = batch.spans.iter().flat_map(|span| span.state.from);
        assert!(read.all(|page| !written.contains(page)), "a batch overwrites state that it reads");
        let pages = written.into_iter().max().map_or(0, |highest| highest as usize + 1);
        let end_bytes = pages * page_lines * size_of::<Line>();
        self.kv.back_up_to(end_bytes, &*self.pool.on_progress).map_err(DeviceError::KvMemory)
    }

    fn forward(&mut self, batch: &Batch<'_>) {
        let mut rows = 0;
        self.first_rows.clear();
        for span in &batch.spans {
            self.first_rows.push(rows);
            rows += span.tokens.len();
        }
        for (turns, rope) in self.turns.iter_mut().zip(&self.program.ropes) {
            attention::fill_turns(turns, &batch.spans, rope);
        }
        for index in 0..self.program.ops.len() {
            let op = self.program.ops[index];
            let to = match op {
                Op::KeepOutputRows { buffer } => {
                    self.buffers[buffer.0].keep(batch.outputs.iter().map(|output| output.row));
                    rows = batch.outputs.len();
                    continue;
                }
                _ if rows == 0 => return,
                Op::Embed { to, .. }
                | Op::AddPosition { to, .. }
                | Op::Norm { to, .. }
                | Op::NormAdd { to, .. }
                | Op::LayerNorm { buffer: to, .. }
                | Op::Project { to, .. }
                | Op::ProjectPart { to, .. }
                | Op::ProjectAdd { to, .. }
                | Op::Scale { buffer: to, .. }
                | Op::Multiply { buffer: to, .. }
                | Op::SoftCap { buffer: to, .. }
                | Op::Attend { to, .. }
                | Op::Experts { to, .. }
                | Op::DeltaNet { to, .. } => to,
            };
            let mut out = mem::take(&mut self.buffers[to.0]);
            out.shape(rows, self.program.widths[to.0]);
            self.apply(&op, &batch.spans, &mut out);
            self.buffers[to.0] = out;
        }
    }

    fn apply(&mut self, op: &Op, spans: &[Span<'_>], out: &mut Rows) {
        let (simd, packed_weights, pool) = (self.simd, self.weights.bytes(), &mut self.pool);
        let (program, buffers, page_layout, first_rows) =
            (&self.program, &self.buffers, &self.page_layout, &self.first_rows);
        match op {
            Op::Project { from, matrix, .. }
            | Op::ProjectPart { from, matrix, .. }
            | Op::ProjectAdd { from, matrix, .. } => {
                let first_column = if let Op::ProjectPart { first_column, .. } = op { *first_column } else { 0 };
                let (runs, accumulate) =
                    (&[Run { expert: 0, rows: 0..out.count() }], matches!(op, Op::ProjectAdd { .. }));
                let matmul = Matmul {
                    from: &buffers[from.0],
                    sources: None,
                    runs,
                    matrix,
                    packed_weights,
                    first_column,
                    accumulate,
                };
                matmul.compute(simd, pool, &mut self.matmul_scratch, out);
            }
            Op::Attend { qkv, attention, .. } => {
                let layer = attention::Layer {
                    attention,
                    shape: program.kv_layers[attention.kv_layer],
                    is_causal: program.is_causal,
                    packed_weights,
                    page_layout,
                    spans,
                    first_rows,
                    turns: (&self.turns[attention.rope], program.ropes[attention.rope].frequencies.len()),
                    qkv: &buffers[qkv.0],
                };
                layer.compute(simd, pool, &mut self.attention_scratch, self.kv.lines(), out);
            }
            Op::Experts { from, router, experts, .. } => {
                let layer =
                    experts::Layer { experts, packed_weights, from: &buffers[from.0], router: &buffers[router.0] };
                layer.compute(simd, pool, (&mut self.experts_scratch, &mut self.matmul_scratch), out);
            }
            Op::DeltaNet { qkvz, ba, net, .. } => {
                let (qkvz, ba) = (&buffers[qkvz.0], &buffers[ba.0]);
                let layer = delta_net::Layer { net, packed_weights, page_layout, spans, first_rows, qkvz, ba };
                layer.compute(simd, pool, self.kv.lines(), out);
            }
            _ => RowOps { packed_weights, spans, first_rows, buffers, widths: &program.widths }
                .compute(simd, pool, op, out),
        }
    }

    fn sample(&mut self, batch: &Batch<'_>) -> Vec<Option<SampledToken>> {
        let (simd, vocabulary) = (self.simd, self.program.result_width());
        let sampled: Vec<_> = batch.outputs.iter().map(|_| OnceLock::new()).collect();
        let logits = &mut self.buffers[self.program.result.0];
        logits.shape(batch.outputs.len(), vocabulary);
        self.pool.each_row(logits, |row, logits| {
            let choice = simd.enter(
                #[inline(always)]
                || sample::choose(simd, logits, vocabulary, &batch.outputs[row]),
            );
            sampled[row].get_or_init(|| choice);
        });
        sampled.into_iter().map(|choice| choice.into_inner().flatten()).collect()
    }
}
