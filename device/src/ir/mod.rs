//! What a device is given: a model's forward pass as data, and the batches to run it on.

mod batch;
mod draft;
mod layers;
mod page_groups;
mod program;

pub use batch::{Batch, Capacity, Output, Pick, SampledToken, SamplingInput, Span, StateSave, StateSlots};
pub use draft::DraftShape;
pub use layers::{Attention, DeltaNet, Experts, HeadNorm, KvFormat, KvLayer, Rope};
pub use page_groups::PageGroups;
pub use program::{Activation, Buffer, Matrix, Op, Program, Vector};

/// Positions in one KV page.
pub const PAGE_TOKENS: usize = 32;

/// In a page table, in place of a page that a window has left behind.
pub const NO_PAGE: u32 = u32::MAX;

/// An [`Op::ProjectPart`] begins at a multiple of this many columns.
pub const PART_ALIGNMENT: usize = 64;

/// Every matrix and vector begins at a multiple of this: a GPU's cache line, and two of a CPU's.
pub const ALIGNMENT_BYTES: usize = 128;
