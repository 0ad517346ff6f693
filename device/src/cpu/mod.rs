//! The CPU as a device.

#[allow(unsafe_code)]
mod attention;
#[allow(unsafe_code)]
mod disjoint;
mod kernels;
#[allow(unsafe_code)]
mod kv;
pub(crate) mod layout;
mod math;
#[allow(unsafe_code)]
mod matmul;
mod quant_layout;
#[allow(unsafe_code)]
mod quant_matmul;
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
pub(crate) use kv::{page_bytes, state_pages};
use standfast_ipc::{SealedBytes, SharedMemory};
pub use thread_pool::{ProgressCallback, ThreadLimit};

use self::kv::KvPages;
use self::matmul::{Matmul, Scratch};
use self::rows::Rows;
use self::simd::Simd;
use self::thread_pool::ThreadPool;
use crate::{Batch, Device, DeviceError, Op, PAGE_TOKENS, Program, SampledToken};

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
    pool: ThreadPool,
    buffers: Vec<Rows>,
    scratch: Scratch,
    plan: attention::Plan,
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
            program: parts.program,
            weights: parts.weights,
            kv: KvPages::map(parts.kv)?,
            pool: ThreadPool::new(parts.threads, parts.thread_limit, parts.on_progress)?,
            scratch: Scratch::default(),
            plan: attention::Plan::default(),
        })
    }

    /// Checks that each page to be written has one writer, and memory behind it.
    fn claim_pages(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        let mut written = HashSet::new();
        for span in &batch.spans {
            let pages = &span.pages[span.start / PAGE_TOKENS..(span.start + span.tokens.len()).div_ceil(PAGE_TOKENS)];
            assert!(pages.iter().all(|&page| written.insert(page as usize)), "two spans write to one page");
        }
        let pages = written.into_iter().max().map_or(0, |highest| highest + 1);
        let end_bytes = pages * page_bytes(&self.program);
        self.kv.back_up_to(end_bytes, &*self.pool.on_progress).map_err(DeviceError::KvMemory)
    }

    fn forward(&mut self, batch: &Batch<'_>) {
        self.plan.prepare::<S>(&batch.spans, &kv::shape(&self.program), &self.program.ropes[0].frequencies);
        let mut rows = batch.rows();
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
                | Op::LayerNorm { buffer: to, .. }
                | Op::Project { to, .. }
                | Op::ProjectAdd { to, .. }
                | Op::Attend { to, .. } => to,
                _ => todo!(),
            };
            let mut out = mem::take(&mut self.buffers[to.0]);
            out.shape(rows, self.program.widths[to.0]);
            self.apply(&op, batch, &mut out);
            self.buffers[to.0] = out;
        }
    }

    fn apply(&mut self, op: &Op, batch: &Batch<'_>, out: &mut Rows) {
        let (simd, packed_weights) = (self.simd, self.weights.bytes());
        match op {
            Op::Embed { table, .. } => {
                let tokens: Vec<_> = batch.spans.iter().flat_map(|span| span.tokens).collect();
                self.pool.each_row(out, |row, out| {
                    layout::unpack_row(table, packed_weights, *tokens[row] as usize, out);
                    out[table.in_features..].fill(0.0);
                });
            }
            Op::AddPosition { table, first, .. } => {
                let positions: Vec<_> =
                    batch.spans.iter().flat_map(|span| span.start..span.start + span.tokens.len()).collect();
                self.pool.each_row(out, |row, out| {
                    let mut values = vec![0.0; table.in_features];
                    layout::unpack_row(table, packed_weights, first + positions[row], &mut values);
                    for more in
                        [&values[..]].into_iter().chain(table.bias.map(|bias| layout::values(&bias, packed_weights)))
                    {
                        out.iter_mut().zip(more).for_each(|(out, more)| *out += more);
                    }
                });
            }
            Op::LayerNorm { scale, shift, epsilon, .. } => {
                let [scale, shift] = [scale, shift].map(|vector| layout::values(vector, packed_weights));
                self.pool.each_row(out, |_, out| {
                    simd.enter(
                        #[inline(always)]
                        || math::layer_norm(&mut out[..scale.len()], scale, shift, *epsilon),
                    );
                });
            }
            Op::Norm { from, scale, epsilon, .. } => {
                let (from, scale) = (&self.buffers[from.0], layout::values(scale, packed_weights));
                self.pool.each_row(out, |row, out| {
                    simd.enter(
                        #[inline(always)]
                        || math::rms_norm(simd, from.row(row), scale, *epsilon, out),
                    );
                });
            }
            Op::Project { from, matrix, .. } | Op::ProjectAdd { from, matrix, .. } => {
                let accumulate = matches!(op, Op::ProjectAdd { .. });
                let matmul = Matmul { from: &self.buffers[from.0], matrix, packed_weights, accumulate };
                matmul.compute(simd, &mut self.pool, &mut self.scratch, out);
            }
            &Op::Attend { qkv, attention, .. } => {
                let (shape, index) = (&kv::shape(&self.program), attention.kv_layer);
                if let Some(norm) = attention.head_norm {
                    self.pool.each_row(&mut self.buffers[qkv.0], |_, out| {
                        for (index, head) in
                            out.chunks_mut(shape.head_dim).take(shape.heads + shape.kv_heads).enumerate()
                        {
                            let scale = if index < shape.heads { &norm.query_scale } else { &norm.key_scale };
                            math::rms_norm_in_place(head, layout::values(scale, packed_weights), norm.epsilon);
                        }
                    });
                }
                let (qkv, window) = (&self.buffers[qkv.0], self.program.kv_layers[index].window);
                let layer = attention::Layer { index, shape, spans: &batch.spans, plan: &self.plan, qkv, window };
                layer.compute(simd, &mut self.pool, self.kv.lines(), out);
            }
            Op::KeepOutputRows { .. } => unreachable!("it has no destination"),
            _ => todo!(),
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
