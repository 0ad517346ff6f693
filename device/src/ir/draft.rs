//! The room that a device keeps for a program's draft program.

use super::{Capacity, PAGE_TOKENS, PageGroups, Program};

/// A draft program has pages of its own, which die with the process. They are dealt out to a few *streams*.
#[derive(Clone, Copy, Debug)]
pub struct DraftShape {
    pub streams: usize,
    /// Positions in one stream.
    pub context: usize,
    /// The most tokens that a stream drafts for one step.
    pub depth: usize,
    /// In one batch.
    pub rows: usize,
    pub page_groups: usize,
    /// In one slot of recurrent state.
    pub state_pages: usize,
    pub vocabulary: usize,
    /// Of the hidden states that a prediction head takes and gives. Zero for a draft model.
    pub hidden_width: usize,
}

impl DraftShape {
    pub(crate) fn new(draft: &Program, state_pages: usize) -> Self {
        Self {
            streams: 8,
            context: 1024,
            depth: 6,
            rows: 256,
            page_groups: PageGroups::new(&draft.kv_layers).windows.len(),
            state_pages,
            vocabulary: draft.result_width(),
            hidden_width: draft.hidden.map_or(0, |hidden| draft.widths[hidden.0]),
        }
    }

    /// The length of a stream's page table.
    pub fn table_pages(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS) * self.page_groups
    }

    /// A stream may have to go back to the state before any of its draft tokens.
    pub fn state_slots(&self) -> usize {
        self.depth + 1
    }

    pub fn stream_pages(&self) -> usize {
        self.table_pages() + self.state_slots() * self.state_pages
    }

    pub fn pages(&self) -> usize {
        self.streams * self.stream_pages()
    }

    /// `model` is the capacity of the program that it drafts for.
    pub(crate) fn capacity(&self, model: &Capacity) -> Capacity {
        Capacity { rows: self.rows, sequences: self.streams, context: self.context, adjustments: model.adjustments }
    }
}
