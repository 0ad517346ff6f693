//! The journal itself: what the gateway writes to it, and what any process reads.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

use standfast_ipc::{Lease, SharedBytes, SharedMemory};

use crate::layout::{self, Layout};
use crate::records::{self, Commit, Header, PageRecord, SlotRecord, checksum_of};
use crate::{
    Counters, Extent, JournalDims, Progress, REQUEST_BYTES_MAX, Request, RequestNumber, SlotRef, WRITER_THREADS_MAX,
};

/// "stndfst" and the format's version.
const FORMAT: u64 = u64::from_le_bytes(*b"stndfst9");
/// A value that damage is unlikely to write.
const SHUT: u64 = u64::from_le_bytes(*b"shutshut");

/// A slot that has used more memory than this gives it back when it is freed.
const SLOT_KEPT_BYTES: usize = 16 << 10;

pub struct Journal {
    bytes: SharedBytes,
    layout: Layout,
    after_write: Option<Box<dyn Fn() + Send + Sync>>,
}

#[derive(Debug, thiserror::Error)]
#[error("the request's journal slot is damaged")]
pub struct Damaged;

impl Journal {
    pub fn create(dims: JournalDims) -> io::Result<Self> {
        let layout = Layout::new(dims);
        let mut bytes = SharedBytes::map(SharedMemory::create("journal", layout.total_bytes())?)?;
        Lease::initialize(&mut bytes, layout::LEASES_OFFSET, WRITER_THREADS_MAX)?;
        let journal = Self { bytes, layout, after_write: None };
        journal.header().set_dims(dims);
        journal.set_extent(Extent { serial: 0, pages: dims.pages as u32 });
        journal.header().format.store(FORMAT, Release);
        Ok(journal)
    }

    pub fn open(memory: SharedMemory) -> io::Result<Self> {
        let size = memory.size()?;
        let bytes = SharedBytes::map(memory)?;
        let header = &bytes.records::<Header>(0, 1)[0];
        let layout = Layout::new(header.dims());
        if header.format.load(Acquire) != FORMAT || layout.total_bytes() != size {
            return Err(io::Error::other("the journal is damaged, or was made by another version"));
        }
        Ok(Self { bytes, layout, after_write: None })
    }

    /// Calls `observer` after each write through this handle, so that a simulation can crash the writer there.
    pub fn observe_writes(&mut self, observer: impl Fn() + Send + Sync + 'static) {
        self.after_write = Some(Box::new(observer));
    }

    /// The bytes that are one slot's alone, for tests that damage it: its record, request, tokens, page table and
    /// outputs.
    pub fn slot_extents(&self, slot: usize) -> [Range<usize>; 5] {
        self.layout.slot_extents(slot)
    }

    pub fn memory(&self) -> &SharedMemory {
        self.bytes.memory()
    }

    pub fn dims(&self) -> JournalDims {
        self.layout.dims
    }

    pub fn counters(&self) -> &Counters {
        &self.header().counters
    }

    /// One for each thread that writes the journal or KV pages. The first is the step loop's.
    pub fn leases(&self) -> &[Lease] {
        self.bytes.records(layout::LEASES_OFFSET, WRITER_THREADS_MAX)
    }

    /// Writes a request into a free slot. It appears to the executor whole, or not at all.
    pub fn submit(&self, slot: usize, request: &Request, prompt: &[u32]) -> SlotRef {
        let request_number = RequestNumber(self.header().last_request_number.load(Relaxed) + 1);
        self.set(&self.header().last_request_number, request_number.0);
        let encoded = serde_json::to_vec(request).expect("a request is plain data");
        for (cell, &byte) in self.request_bytes(slot)[..encoded.len()].iter().zip(&encoded) {
            cell.store(byte, Relaxed);
        }
        for (position, &token) in prompt.iter().enumerate() {
            self.set(&self.token_cells(slot)[position], records::pack_token(request_number, position, token));
        }
        let record = self.slot(slot);
        self.set(&record.request_len, encoded.len() as u64);
        self.set(&record.prompt_len, prompt.len() as u64);
        self.set(&record.request_checksum, request_checksum(request_number, &encoded, prompt.len()));
        self.set(&record.submitted, request_number.0);
        if !request.is_low_priority {
            self.set(&self.header().last_normal_request, request_number.0);
        }
        SlotRef { slot, request_number }
    }

    /// The newest request of normal priority. It is raised after that request has appeared in its slot.
    pub fn last_normal_request(&self) -> RequestNumber {
        RequestNumber(self.header().last_normal_request.load(Acquire))
    }

    /// That of the newest request. It is raised before that request appears in its slot, if it ever does.
    pub fn last_request_number(&self) -> RequestNumber {
        RequestNumber(self.header().last_request_number.load(Acquire))
    }

    /// Records that nobody wants more of this slot's request: it has been answered, or given up.
    pub fn close(&self, slot: usize) {
        self.set(&self.slot(slot).closed, self.request_number(slot).0);
    }

    /// Stops generation for this slot's request. Its tokens stay readable until it is closed.
    pub fn halt(&self, slot: usize) {
        self.set(&self.slot(slot).halted, self.request_number(slot).0);
    }

    pub fn is_halted(&self, slot: usize) -> bool {
        self.slot(slot).halted.load(Acquire) == self.request_number(slot).0
    }

    /// Says that no request will be submitted any more.
    pub fn shut(&self) {
        self.set(&self.header().shut, SHUT);
    }

    pub fn is_shut(&self) -> bool {
        self.header().shut.load(Acquire) == SHUT
    }

    /// Whether it is shut, and all of its replies are over.
    pub fn is_finished(&self) -> bool {
        self.is_shut() && (0..self.dims().slots).all(|slot| self.is_closed(slot))
    }

    pub fn is_closed(&self, slot: usize) -> bool {
        self.slot(slot).closed.load(Acquire) == self.request_number(slot).0
    }

    /// Whether the executor has work to do here, if only to acknowledge that the slot was closed.
    pub fn is_live(&self, slot: usize) -> bool {
        self.request_number(slot) != RequestNumber::NONE
            && self.progress(slot).is_none_or(|progress| progress.end.is_none())
    }

    /// Whether both sides are done with the slot.
    pub fn is_free(&self, slot: usize) -> bool {
        self.is_closed(slot) && !self.is_live(slot)
    }

    /// Gives back the memory of a free slot that held a large request.
    pub fn trim(&self, slot: usize) -> io::Result<()> {
        let generated = self.progress(slot).map_or(0, |progress| progress.generated);
        // Whether or not it asked for log-probabilities: beside so many tokens, one needless call costs nothing.
        let rows = generated + if self.dims().vector_len > 0 { 0 } else { self.prompt_len(slot) };
        let words = self.prompt_len(slot) + rows * self.dims().output_rows().1;
        let used_bytes = self.request_len(slot) + words * size_of::<u64>();
        if used_bytes > SLOT_KEPT_BYTES {
            self.memory().release(self.layout.slot_data(slot))?;
        }
        Ok(())
    }

    pub(crate) fn request_number(&self, slot: usize) -> RequestNumber {
        RequestNumber(self.slot(slot).submitted.load(Acquire))
    }

    pub fn slot_ref(&self, slot: usize) -> SlotRef {
        SlotRef { slot, request_number: self.request_number(slot) }
    }

    pub fn prompt_len(&self, slot: usize) -> usize {
        self.slot(slot).prompt_len.load(Relaxed) as u32 as usize
    }

    pub fn request(&self, slot: usize) -> Result<Request, Damaged> {
        let cells = self.request_bytes(slot).get(..self.request_len(slot));
        let encoded: Vec<u8> = cells.ok_or(Damaged)?.iter().map(|cell| cell.load(Relaxed)).collect();
        if self.slot(slot).request_checksum.load(Relaxed)
            != request_checksum(self.request_number(slot), &encoded, self.prompt_len(slot))
        {
            return Err(Damaged);
        }
        serde_json::from_slice(&encoded).map_err(|_| Damaged)
    }

    /// The slot's request as of the last commit. `None` until the executor has started it, and also if the
    /// record is damaged: then the executor starts again, and comes to the same tokens.
    pub fn progress(&self, slot: usize) -> Option<Progress> {
        let (record, request_number) = (self.slot(slot), self.request_number(slot));
        loop {
            let commit = self.commit();
            let progress = record.progress[record.current(commit.step)].load(request_number, commit.step);
            // The executor overwrites that copy only after a later commit.
            fence(Acquire);
            if self.commit() == commit {
                return progress;
            }
        }
    }

    /// Positions count from the start of the prompt.
    pub fn tokens(&self, slot: usize, positions: Range<usize>) -> Result<Vec<u32>, Damaged> {
        let (request_number, cells) =
            (self.request_number(slot), self.token_cells(slot).get(positions.clone()).ok_or(Damaged)?);
        let unpack =
            |(position, cell): (usize, &AtomicU64)| records::unpack_token(request_number, position, cell.load(Relaxed));
        positions.zip(cells).map(unpack).collect::<Option<_>>().ok_or(Damaged)
    }

    /// For the token at `position`: that token, then the `top` likeliest, each with its log-probability.
    pub fn logprobs(&self, slot: usize, position: usize, top: usize) -> Result<Vec<(u32, f32)>, Damaged> {
        Ok(self.output(slot, position, 1 + top)?.into_iter().map(records::unpack_logprob).collect())
    }

    pub fn vector(&self, slot: usize, input: usize) -> Result<Vec<f32>, Damaged> {
        let len = self.dims().vector_len;
        Ok(bytemuck::cast_slice(&self.output(slot, input, len.div_ceil(2))?)[..len].to_vec())
    }

    pub(crate) fn output(&self, slot: usize, row: usize, words: usize) -> Result<Vec<u64>, Damaged> {
        let (row_checksum, cells) = self.output_cells(slot, row).split_first().ok_or(Damaged)?;
        let words: Vec<_> = cells.get(..words).ok_or(Damaged)?.iter().map(|cell| cell.load(Relaxed)).collect();
        if row_checksum.load(Relaxed) == checksum_of(words.iter().copied()) { Ok(words) } else { Err(Damaged) }
    }

    fn request_len(&self, slot: usize) -> usize {
        self.slot(slot).request_len.load(Relaxed) as u32 as usize
    }

    /// Every write that a successor may come to see passes through here, or is followed by [`Self::written`].
    pub(crate) fn set(&self, cell: &AtomicU64, value: u64) {
        cell.store(value, Release);
        self.written();
    }

    pub(crate) fn written(&self) {
        self.after_write.iter().for_each(|observer| observer());
    }

    pub(crate) fn commit(&self) -> Commit {
        Commit::from_word(self.header().commit.load(Acquire))
    }

    pub(crate) fn header(&self) -> &Header {
        &self.bytes.records(0, 1)[0]
    }

    pub(crate) fn slot(&self, slot: usize) -> &SlotRecord {
        &self.bytes.records(layout::SLOTS_OFFSET, self.dims().slots)[slot]
    }
}

fn request_checksum(request_number: RequestNumber, encoded: &[u8], prompt_len: usize) -> u64 {
    checksum_of([request_number.0, crc32fast::hash(encoded).into(), prompt_len as u64])
}

/// The parts of the shared memory, at the offsets that [`Layout`] gives.
impl Journal {
    pub(crate) fn page_records(&self) -> &[PageRecord] {
        self.bytes.records(self.layout.page_records, self.dims().pages)
    }

    /// For each position of a page, the checksum of the page up to and with it. Only a GPU's executor uses them.
    pub(crate) fn checksum_cells(&self, page: u32) -> &[AtomicU64] {
        let JournalDims { pages, page_tokens, .. } = self.dims();
        &self.bytes.records(self.layout.checksums, pages * page_tokens)[page as usize * page_tokens..][..page_tokens]
    }

    pub(crate) fn request_bytes(&self, slot: usize) -> &[AtomicU8] {
        self.bytes.records(self.layout.slot_data(slot).start, REQUEST_BYTES_MAX)
    }

    pub(crate) fn token_cells(&self, slot: usize) -> &[AtomicU64] {
        self.bytes.records(self.layout.slot_data(slot).start + self.layout.tokens, self.dims().slot_tokens())
    }

    /// With the state slots after it.
    pub(crate) fn page_table(&self, slot: usize) -> &[AtomicU64] {
        self.bytes.records(self.layout.slot_data(slot).start + self.layout.page_table, self.dims().slot_entries())
    }

    /// Empty if there is no such row.
    pub(crate) fn output_cells(&self, slot: usize, row: usize) -> &[AtomicU64] {
        let (rows, words) = self.dims().output_rows();
        if row >= rows {
            return &[];
        }
        let offset = self.layout.slot_data(slot).start + self.layout.outputs + row * words * size_of::<AtomicU64>();
        self.bytes.records(offset, words)
    }
}
