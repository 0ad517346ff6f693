//! The fixed-size records. Zero is the initial value of every field.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use standfast_ipc::Record;

use crate::{EndReason, JournalDims, Paging, Progress, RequestNumber, UsageCounter};

#[repr(C)]
pub struct Header {
    // Written once, by the keeper.
    pub format: AtomicU64,
    dims: [AtomicU64; 9],
    /// Written by the keeper: a takeover whose predecessors have no work left on the device.
    pub ended_before: AtomicU64,
    /// Written by the keeper: see [`crate::Extent`].
    pub extent: AtomicU64,
    /// Only ever changed by compare-and-swap: see [`crate::MigrationState`].
    pub migration_state: AtomicU64,
    /// Raised by the keeper or an executor.
    pub kv_invalidations: AtomicU64,
    /// Raised by the keeper.
    pub kv_checks_requested: AtomicU64,
    /// Raised by the GPU's driver or by an executor that finds damage, and lowered by the one that then invalidates the
    /// KV cache.
    pub wild_access: AtomicU32,
    _padding: AtomicU32,
    // Written by the gateway.
    pub last_request_number: AtomicU64,
    pub last_normal_request: AtomicU64,
    pub shut: AtomicU64,
    // Written by the executor.
    pub commit: AtomicU64,
    pub takeovers: AtomicU64,
    pub kv_invalidations_acked: AtomicU64,
    pub extent_applied: AtomicU64,
    /// No page from this one on has ever had a prefix, so a takeover need not read their records.
    pub published_end: AtomicU64,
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
    /// In the prefix cache, and held by nobody.
    pub pages_idle: AtomicU64,
    pub draft_tokens: AtomicU64,
    pub accepted_draft_tokens: AtomicU64,
    /// Times that a relay has lost a node that had a request.
    pub failovers: AtomicU64,
    /// Also tells a standby to prepare for them.
    pub grammars: AtomicU64,
    /// The step loop's processor time outside the device.
    pub bookkeeping_ns: AtomicU64,
    /// The time for which it has had all of a GPU's multiprocessors, and all of its memory bandwidth.
    pub compute_ns: AtomicU64,
    pub bandwidth_ns: AtomicU64,
}

#[repr(C)]
pub struct SlotRecord {
    // Written by the gateway.
    pub submitted: AtomicU64,
    pub halted: AtomicU64,
    pub closed: AtomicU64,
    pub request_len: AtomicU64,
    pub prompt_len: AtomicU64,
    pub request_checksum: AtomicU64,
    pub usage_counters: [AtomicU64; UsageCounter::COUNT],
    // Written by the keeper.
    pub blamed_request_number: AtomicU64,
    pub blame: AtomicU64,
    /// Written by the executor: the committed copy, and a spare for the step under way.
    pub progress: [ProgressRecord; 2],
    /// Written by the executor: its tenant's counter, and a checksum.
    pub served: [AtomicU64; 2],
    /// Written by a relay: a digest of the reply's numerics, and a checksum.
    pub numerics: [AtomicU64; 2],
}

#[repr(C)]
pub struct ProgressRecord {
    /// The step whose commit makes this copy visible. Zero means never.
    pub step: AtomicU64,
    /// Generated tokens, cached positions, reused ones, pages, states, and the end.
    fields: [AtomicU64; 6],
    /// Covers the fields above and the request number.
    checksum: AtomicU64,
}

/// Whose keys and values a KV page holds. Written by the executor.
#[repr(C)]
pub struct PageRecord {
    /// The request that last took it, and its place in that one's table.
    pub request_number: AtomicU64,
    pub index: AtomicU64,
    /// While it is full: a hash of the tenant, and of all the tokens up to its end. See [`crate::PrefixHash`].
    pub prefix: [AtomicU64; 2],
    /// Raised before each time that it gets a prefix.
    pub version: AtomicU64,
    /// Executors from before the takeover with this number may still write it.
    pub quarantined_by: AtomicU64,
}

// SAFETY: made of atomic integers alone, without padding.
unsafe impl Record for Header {}
// SAFETY: as above.
unsafe impl Record for SlotRecord {}
// SAFETY: as above.
unsafe impl Record for PageRecord {}

impl Header {
    pub fn dims(&self) -> JournalDims {
        let [slots, context, pages, page_tokens, vector_len, full_groups, window_groups, window_runs, state_pages] =
            self.dims.each_ref().map(|field| field.load(Relaxed) as u32 as usize);
        let [full_groups, window_groups] = [full_groups, window_groups].map(|groups| groups.min(u8::MAX.into()));
        let paging = Paging { full_groups, window_groups, window_runs, state_pages };
        JournalDims { slots, context, pages, page_tokens: page_tokens.clamp(1, u16::MAX.into()), paging, vector_len }
    }

    pub fn set_dims(&self, JournalDims { slots, context, pages, page_tokens, paging, vector_len }: JournalDims) {
        let Paging { full_groups, window_groups, window_runs, state_pages } = paging;
        let values =
            [slots, context, pages, page_tokens, vector_len, full_groups, window_groups, window_runs, state_pages];
        for (field, value) in self.dims.iter().zip(values) {
            field.store(u32::try_from(value).expect("a journal's dimensions fit in 32 bits").into(), Relaxed);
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
    pub fn load(&self, request_number: RequestNumber, committed_step: u64) -> Option<Progress> {
        let (step, fields) = (self.step.load(Relaxed), self.fields.each_ref().map(|field| field.load(Relaxed)));
        let is_intact = self.checksum.load(Relaxed) == checksum_of([request_number.0, step].into_iter().chain(fields));
        let [generated, cached, reused, pages, states, end] = fields.map(|field| field as usize);
        let end = [EndReason::Stop, EndReason::Length, EndReason::Closed, EndReason::Failed, EndReason::Stuck]
            .into_iter()
            .find(|&known| known as usize == end);
        (is_intact && (1..=committed_step).contains(&step)).then_some(Progress {
            generated,
            cached,
            reused,
            pages,
            states: bytemuck::cast(states as u64),
            end,
        })
    }

    /// The step goes first, which hides the rest until its commit.
    pub fn store(&self, set: impl Fn(&AtomicU64, u64), step: u64, request_number: RequestNumber, progress: Progress) {
        let end = progress.end.map_or(0, |end| end as usize);
        let states = bytemuck::cast::<_, u64>(progress.states) as usize;
        let fields = [progress.generated, progress.cached, progress.reused, progress.pages, states, end]
            .map(|field| field as u64);
        set(&self.step, step);
        self.fields.iter().zip(fields).for_each(|(cell, field)| set(cell, field));
        set(&self.checksum, checksum_of([request_number.0, step].into_iter().chain(fields)));
    }
}

/// A checksum that is the same in every build. It tells damage from data, and is no defence against forgery.
pub fn checksum_of(words: impl IntoIterator<Item = u64>) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    words.into_iter().fold(ODD, |sum, word| {
        let product = u128::from(sum ^ word) * u128::from(ODD);
        (product >> u64::BITS) as u64 ^ product as u64
    })
}

/// The upper half is a checksum that ties the token to its request and position.
pub fn pack_token(request_number: RequestNumber, position: usize, token: u32) -> u64 {
    checksum_of([request_number.0, position as u64, token.into()]) << u32::BITS | u64::from(token)
}

pub fn unpack_token(request_number: RequestNumber, position: usize, word: u64) -> Option<u32> {
    Some(word as u32).filter(|&token| pack_token(request_number, position, token) == word)
}

pub fn pack_logprob((token, logprob): (u32, f32)) -> u64 {
    u64::from(token) << 32 | u64::from(logprob.to_bits())
}

pub fn unpack_logprob(word: u64) -> (u32, f32) {
    ((word >> 32) as u32, f32::from_bits(word as u32))
}
