//! KV pages in shared memory.
//!
//! A page has one *block* for each layer and KV head, in F16 panels (see `tile`). First come the keys, as two panels
//! with a position in each lane; then the values, as panels with a dimension in each lane and positions as input
//! features.

use std::io;

use standfast_ipc::{HUGE_PAGE_BYTES, SharedBytes, SharedMemory};

use super::simd::{LANES, Line};
use crate::{PAGE_TOKENS, Program};

#[derive(Clone, Copy)]
pub struct Attention {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub is_causal: bool,
}

pub fn shape(program: &Program) -> Attention {
    let heads = program
        .ops
        .iter()
        .find_map(|op| if let crate::Op::Attend { attention, .. } = op { Some(attention.heads) } else { None });
    let crate::KvLayer { kv_heads, head_dim, .. } = program.kv_layers[0];
    Attention {
        layers: program.kv_layers.len(),
        heads: heads.unwrap_or(kv_heads),
        kv_heads,
        head_dim,
        is_causal: program.is_causal,
    }
}

pub fn state_pages(_: &Program) -> usize {
    0
}

const _: () = assert!(PAGE_TOKENS == 2 * LANES, "a page's keys are one group of panels");

/// Of two panels, which hold 32 dimensions.
pub const VALUE_GROUP_LINES: usize = PAGE_TOKENS;

pub fn page_bytes(program: &Program) -> usize {
    let shape = &shape(program);
    shape.layers * shape.kv_heads * block_lines(shape) * size_of::<Line>()
}

pub fn key_lines(shape: &Attention) -> usize {
    shape.head_dim
}

pub fn block_lines(shape: &Attention) -> usize {
    key_lines(shape) + shape.head_dim.div_ceil(2 * LANES) * VALUE_GROUP_LINES
}

/// The number of a block's first line.
pub fn block_start(shape: &Attention, page: u32, layer: usize, kv_head: usize) -> usize {
    ((page as usize * shape.layers + layer) * shape.kv_heads + kv_head) * block_lines(shape)
}

/// One reserved range, which gets its memory chunk by chunk as higher pages come into use.
pub struct KvPages {
    bytes: SharedBytes,
    backed_bytes: usize,
}

impl KvPages {
    pub fn map(memory: SharedMemory) -> io::Result<Self> {
        Ok(Self { bytes: SharedBytes::map(memory)?, backed_bytes: 0 })
    }

    pub fn back_up_to(&mut self, end_bytes: usize, on_progress: &dyn Fn()) -> io::Result<()> {
        if end_bytes > self.backed_bytes {
            // Chunks are backed in order, so the memory's own size says how far earlier executors came.
            let start = self.bytes.memory().allocated()? / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
            let end = end_bytes.next_multiple_of(HUGE_PAGE_BYTES).min(self.bytes.as_raw().len());
            for chunk in (start..end).step_by(HUGE_PAGE_BYTES) {
                self.bytes.allocate(chunk..end.min(chunk + HUGE_PAGE_BYTES))?;
                on_progress();
            }
            self.backed_bytes = start.max(end);
        }
        Ok(())
    }

    pub fn lines(&mut self) -> &mut [Line] {
        // SAFETY: the mapping lives as long as this borrow, and any bits are valid. Of the processes that map it, only
        // the one that holds the journal's leases runs batches, and it got them by outliving every earlier writer.
        bytemuck::cast_slice_mut(unsafe { &mut *self.bytes.as_raw() })
    }
}
