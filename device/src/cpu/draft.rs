//! A draft program on the CPU: a second device over the same weights, which borrows the first one's threads.

use std::sync::Arc;
use std::{io, mem};

use standfast_ipc::{SealedBytes, SharedMemory};

use super::simd::Simd;
use super::{Cpu, Parts, page_bytes, state_pages};
use crate::{Batch, Device, DeviceError, DraftShape, Drafted, Drafting, Program};

impl<S: Simd> Cpu<S> {
    pub(super) fn open_draft(simd: S, program: Program, weights: &Arc<SealedBytes>) -> io::Result<Box<Self>> {
        let pages = DraftShape::new(&program, state_pages(&program)).pages();
        let kv = SharedMemory::create("draft", pages * page_bytes(&program))?;
        let (weights, thread_limit, on_progress) = (Arc::clone(weights), Box::new(|| 1), Arc::new(|| ()));
        Self::new(simd, Parts { program, weights, kv, threads: 1, thread_limit, on_progress }).map(Box::new)
    }
}

impl<S: Simd> Drafting for Cpu<S> {
    fn run_draft(&mut self, batch: &Batch<'_>, hidden_states: &[f32]) -> Result<Drafted, DeviceError> {
        let draft = self.draft.as_mut().expect("only a device with a draft program offers drafting");
        if let Some(hidden) = draft.program.hidden {
            let (rows, width) = (&mut draft.buffers[hidden.0], draft.program.widths[hidden.0]);
            assert_eq!(hidden_states.len(), batch.rows() * width);
            rows.shape(batch.rows(), width);
            for (row, values) in hidden_states.chunks(width).enumerate() {
                rows.row_mut(row)[..width].copy_from_slice(values);
            }
        }
        mem::swap(&mut self.pool, &mut draft.pool);
        let sampled = draft.run(batch);
        mem::swap(&mut self.pool, &mut draft.pool);
        Ok(Drafted { sampled: sampled?, hidden_states: draft.hidden_states(batch.outputs.len())? })
    }

    fn hidden_states(&mut self, outputs: usize) -> Result<Vec<f32>, DeviceError> {
        let Some(hidden) = self.program.hidden else { return Ok(Vec::new()) };
        let (rows, width) = (&self.buffers[hidden.0], self.program.widths[hidden.0]);
        Ok((0..outputs).map(|row| &rows.row(row)[..width]).collect::<Vec<_>>().concat())
    }
}
