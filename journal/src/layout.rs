//! Where things lie: header, leases, slot records, page records, checksums, then each slot's data.
//!
//! A slot's data is sized for the largest request, but only the bytes in use take memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use standfast_ipc::Lease;

use crate::JournalDims;
use crate::records::{Header, PageRecord, SlotRecord};

/// The most that an encoded [`crate::Request`] may take.
pub const REQUEST_BYTES_MAX: usize = 2 << 20;
pub const WRITER_THREADS_MAX: usize = 512;

pub const LEASES_OFFSET: usize = size_of::<Header>();
pub const SLOTS_OFFSET: usize = LEASES_OFFSET + WRITER_THREADS_MAX * size_of::<Lease>();

/// The largest base page of any Linux, so that a slot's memory can be released whole.
const SLOT_ALIGNMENT_BYTES: usize = 64 << 10;

pub struct Layout {
    pub dims: JournalDims,
    pub page_records: usize,
    pub checksums: usize,
    slot_data: usize,
    slot_bytes: usize,
    // Inside a slot's data, after its request.
    pub tokens: usize,
    pub page_table: usize,
    pub outputs: usize,
}

impl Layout {
    pub fn new(dims: JournalDims) -> Self {
        let page_records = SLOTS_OFFSET + dims.slots * size_of::<SlotRecord>();
        let checksums = page_records + dims.pages * size_of::<PageRecord>();
        let checksums_bytes = dims.pages * dims.page_tokens * size_of::<AtomicU64>();
        let slot_data = (checksums + checksums_bytes).next_multiple_of(SLOT_ALIGNMENT_BYTES);
        let tokens = REQUEST_BYTES_MAX;
        let page_table = tokens + dims.slot_tokens() * size_of::<AtomicU64>();
        let page_table_bytes = dims.slot_entries() * size_of::<AtomicU64>();
        let (outputs, (rows, row_words)) = (page_table + page_table_bytes, dims.output_rows());
        let slot_bytes = (outputs + rows * row_words * size_of::<AtomicU64>()).next_multiple_of(SLOT_ALIGNMENT_BYTES);
        Self { dims, page_records, checksums, slot_data, slot_bytes, tokens, page_table, outputs }
    }

    pub fn total_bytes(&self) -> usize {
        self.slot_data.saturating_add(self.dims.slots.saturating_mul(self.slot_bytes))
    }

    pub fn slot_data(&self, slot: usize) -> Range<usize> {
        let start = self.slot_data + slot * self.slot_bytes;
        start..start + self.slot_bytes
    }

    pub fn slot_extents(&self, slot: usize) -> [Range<usize>; 5] {
        let (record, Range { start, end }) = (SLOTS_OFFSET + slot * size_of::<SlotRecord>(), self.slot_data(slot));
        let [tokens, page_table, outputs] = [self.tokens, self.page_table, self.outputs].map(|offset| start + offset);
        [record..record + size_of::<SlotRecord>(), start..tokens, tokens..page_table, page_table..outputs, outputs..end]
    }
}
