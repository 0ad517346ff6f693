//! The fixed-size records. Zero is the initial value of every field.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use standfast_ipc::Record;

use crate::{End, Geometry, Progress, Ticket};

#[repr(C)]
pub struct Header {
    // Written once, by the keeper.
    pub format: AtomicU64,
    geometry: [AtomicU32; 4],
    /// Written by the keeper: a takeover whose predecessors have no work left on the device.
    pub ended_before: AtomicU64,
    /// Raised by the keeper or an executor.
    pub kv_doubts: AtomicU64,
    // Written by the gateway.
    pub last_ticket: AtomicU64,
    // Written by the executor.
    pub commit: AtomicU64,
    pub takeovers: AtomicU64,
    pub kv_doubts_settled: AtomicU64,
    pub counters: Counters,
}

/// For monitoring only. They are no part of a commit, so a step that is repeated after a crash may count twice.
#[repr(C)]
pub struct Counters {
    pub steps: AtomicU64,
    pub rows: AtomicU64,
    pub preemptions: AtomicU64,
    pub running: AtomicU64,
    pub waiting: AtomicU64,
    pub pages_held: AtomicU64,
}

#[repr(C)]
pub struct SlotRecord {
    // Written by the gateway.
    pub submitted: AtomicU64,
    pub closed: AtomicU64,
    pub request_len: AtomicU32,
    pub prompt_len: AtomicU32,
    /// Written by the executor: the committed copy, and a spare for the step under way.
    pub progress: [ProgressRecord; 2],
}

#[repr(C)]
pub struct ProgressRecord {
    /// The step whose commit makes this copy visible. Zero means never.
    pub step: AtomicU64,
    ticket: AtomicU64,
    generated: AtomicU32,
    cached: AtomicU32,
    pages: AtomicU32,
    end: AtomicU32,
}

/// Whose keys and values a KV page holds. Written by the executor.
#[repr(C)]
pub struct PageRecord {
    pub tenant_hash: AtomicU64,
    /// Of all the tokens before the page.
    pub prefix_hash: AtomicU64,
    /// The takeover whose predecessors may still write it.
    pub quarantined_by: AtomicU64,
}

// SAFETY: made of atomic integers alone, without padding.
unsafe impl Record for Header {}
// SAFETY: as above.
unsafe impl Record for SlotRecord {}
// SAFETY: as above.
unsafe impl Record for PageRecord {}

impl Header {
    pub fn geometry(&self) -> Geometry {
        let [slots, context, pages, page_tokens] = self.geometry.each_ref().map(|field| field.load(Relaxed) as usize);
        Geometry { slots, context, pages, page_tokens: page_tokens.max(1) }
    }

    pub fn set_geometry(&self, Geometry { slots, context, pages, page_tokens }: Geometry) {
        for (field, value) in self.geometry.iter().zip([slots, context, pages, page_tokens]) {
            field.store(value.try_into().expect("a journal's dimensions fit in 32 bits"), Relaxed);
        }
    }
}

/// The one word whose change makes a step visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit {
    /// Counts takeovers, and may wrap.
    pub epoch: u16,
    /// Has 48 bits: nine centuries at 10,000 steps a second.
    pub step: u64,
}

impl Commit {
    pub fn from_word(word: u64) -> Self {
        Self { epoch: word as u16, step: word >> u16::BITS }
    }

    pub fn to_word(self) -> u64 {
        self.step << u16::BITS | u64::from(self.epoch)
    }
}

impl SlotRecord {
    /// Which copy is the newest that a commit has made visible.
    pub fn current(&self, committed_step: u64) -> usize {
        let steps = self.progress.each_ref().map(|copy| Some(copy.step.load(Relaxed)));
        let [first, second] = steps.map(|step| step.filter(|&step| step <= committed_step));
        usize::from(second > first)
    }
}

impl ProgressRecord {
    pub fn load(&self, ticket: Ticket, committed_step: u64) -> Option<Progress> {
        let visible = (1..=committed_step).contains(&self.step.load(Relaxed));
        (visible && self.ticket.load(Relaxed) == ticket.0).then(|| Progress {
            generated: self.generated.load(Relaxed) as usize,
            cached: self.cached.load(Relaxed) as usize,
            pages: self.pages.load(Relaxed) as usize,
            end: match self.end.load(Relaxed) {
                0 => None,
                code => [End::Stop, End::Length, End::Closed]
                    .into_iter()
                    .find(|&end| end as u32 == code)
                    .or(Some(End::Failed)),
            },
        })
    }

    pub fn store(&self, step: u64, ticket: Ticket, progress: Progress) {
        // A reader that sees any of these stores must also see the commit before them, and try again.
        fence(Release);
        self.step.store(step, Relaxed);
        self.ticket.store(ticket.0, Relaxed);
        self.generated.store(progress.generated as u32, Relaxed);
        self.cached.store(progress.cached as u32, Relaxed);
        self.pages.store(progress.pages as u32, Relaxed);
        self.end.store(progress.end.map_or(0, |end| end as u32), Relaxed);
    }
}

pub fn pack_logprob((token, logprob): (u32, f32)) -> u64 {
    u64::from(token) << 32 | u64::from(logprob.to_bits())
}

pub fn unpack_logprob(word: u64) -> (u32, f32) {
    ((word >> 32) as u32, f32::from_bits(word as u32))
}
