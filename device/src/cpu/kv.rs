//! KV pages in shared memory.

use std::io;

use standfast_ipc::{HUGE_PAGE_BYTES, SharedBytes, SharedMemory};

use super::simd::Line;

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
