//! A draft program on a GPU: a second device over the same weights and kernels, with a stream of its own.

use super::driver::Address;
use super::layout::padded;
use super::page_layout::{page_bytes, state_pages};
use super::{Cuda, CudaError, workspace_bytes};
use crate::{Batch, Capacity, Device, DeviceError, DraftShape, Drafted, Drafting, Program};

/// Its pages and its workspace.
pub fn bytes(draft: &Program, model: &Capacity) -> usize {
    let shape = DraftShape::new(draft, state_pages(draft));
    shape.pages() * page_bytes(draft) + workspace_bytes(draft, &shape.capacity(model))
}

impl Cuda {
    pub(super) fn open_draft(&self, program: Program, weights: Address) -> Result<Box<Self>, CudaError> {
        let (context, shape) = (self.context.gpu.open()?, DraftShape::new(&program, state_pages(&program)));
        let kv = context.allocate_zeroed(shape.pages() * page_bytes(&program))?;
        let capacity = shape.capacity(&self.capacity);
        Self::prepare(context, self.kernels.clone(), program, capacity, [weights, kv], &mut |_| ()).map(Box::new)
    }

    /// Where they are, and their width.
    fn hidden(&self) -> Option<(Address, usize)> {
        self.lowered.hidden.zip(self.program.hidden.map(|hidden| self.program.widths[hidden.0]))
    }
}

impl Drafting for Cuda {
    fn run_draft(&mut self, batch: &Batch<'_>, hidden_states: &[f32]) -> Result<Drafted, DeviceError> {
        let draft = self.draft.as_mut().expect("only a device with a draft program offers drafting");
        if let Some((place, width)) = draft.hidden() {
            assert!(hidden_states.len() == batch.rows() * width && batch.rows() <= draft.capacity.rows);
            let mut rows = vec![0.0; batch.rows() * padded(width)];
            for (row, values) in rows.chunks_mut(padded(width)).zip(hidden_states.chunks(width)) {
                row[..width].copy_from_slice(values);
            }
            draft.context.upload(place, &rows)?;
        }
        Ok(Drafted { sampled: draft.run(batch)?, hidden_states: draft.hidden_states(batch.outputs.len())? })
    }

    fn hidden_states(&mut self, outputs: usize) -> Result<Vec<f32>, DeviceError> {
        let Some((place, width)) = self.hidden() else { return Ok(Vec::new()) };
        let mut rows = vec![0.0; outputs * padded(width)];
        self.context.download(place, &mut rows)?;
        Ok(rows.chunks(padded(width)).map(|row| &row[..width]).collect::<Vec<_>>().concat())
    }
}
