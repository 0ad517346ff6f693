//! How much a journal holds.

use crate::{Paging, STATE_SLOTS_MAX};

/// The most texts, and the most tokens, in one request to an encoder.
pub const INPUTS_MAX: usize = 2048;
pub const INPUT_TOKENS_MAX: usize = 300_000;
pub const TOP_LOGPROBS_MAX: usize = 20;
/// A checksum, the token that was drawn, and the likeliest ones.
const LOGPROB_ROW_WORDS: usize = 2 + TOP_LOGPROBS_MAX;

#[derive(Clone, Copy, Debug)]
pub struct JournalDims {
    pub slots: usize,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    pub pages: usize,
    pub page_tokens: usize,
    pub paging: Paging,
    /// The length of an encoder's embeddings. Zero for a model that generates.
    pub vector_len: usize,
}

impl JournalDims {
    pub(crate) fn slot_tokens(self) -> usize {
        if self.vector_len > 0 { INPUT_TOKENS_MAX } else { self.context }
    }

    /// In the longest page table.
    pub(crate) fn table_entries(self) -> usize {
        self.context.div_ceil(self.page_tokens) * self.paging.groups()
    }

    /// Those, and the state slots' entries.
    pub(crate) fn slot_entries(self) -> usize {
        self.table_entries() + STATE_SLOTS_MAX * self.paging.state_pages
    }

    /// How many output rows a slot has, and the words in each: a position's log-probabilities, or a checksum and an
    /// input's vector.
    pub(crate) fn output_rows(self) -> (usize, usize) {
        if self.vector_len > 0 {
            (INPUTS_MAX, 1 + self.vector_len.div_ceil(2))
        } else {
            (self.context, LOGPROB_ROW_WORDS)
        }
    }
}

/// How many KV pages have memory behind them. An executor may use them once it has mapped the list of chunks with
/// this serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Extent {
    pub serial: u32,
    pub pages: u32,
}
