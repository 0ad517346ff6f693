//! Runs a model's [`Program`] on one [`Batch`] after another.
//!
//! `ir` has those two types, `quant` describes the weight formats, and `cpu` and `cuda` each implement [`Device`].
//! This crate knows nothing of checkpoints, text, tenants or the journal.

pub mod cpu;
pub mod cuda;
mod device;
mod error;
mod ir;
mod quant;
mod target;
#[cfg(test)]
mod tests;
mod weights_writer;

pub use device::{Device, Drafted, Drafting, InFlightWork, PagePart};
pub use error::DeviceError;
pub use ir::{
    ALIGNMENT_BYTES, Activation, Attention, Batch, Buffer, Capacity, DeltaNet, DraftShape, Experts, HeadNorm, KvFormat,
    KvLayer, Matrix, NO_PAGE, Op, Output, PAGE_TOKENS, PART_ALIGNMENT, PageGroups, Pick, Program, Rope, SampledToken,
    SamplingInput, Span, StateSave, StateSlots, Vector,
};
pub use quant::{
    BLOCK, E2M1_LEVELS, Encoding, Format, IQ4_LEVELS, Levels, Offset, QuantBlock, QuantRow, ScaleType, SubScales, e4m3,
    e4m3_code,
};
pub use standfast_sampling::{LogitAdjustment, Noise, SamplingParams};
pub use target::Target;
pub use weights_writer::WeightsWriter;

/// Raise it with any change to the kernels or to sampling that can change a token. Replies that are under way are
/// never handed from one version to another.
pub const NUMERICS_VERSION: u32 = 4;
