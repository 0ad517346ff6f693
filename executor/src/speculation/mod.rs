//! Proposers of draft tokens for speculative decoding: a sequence's own text, or a draft program.
//!
//! `scheduler/drafts.rs` decides how many drafts join a step, and `Engine::advance` accepts or rejects them.

mod acceptance;
mod ngram;
mod step_times;
mod stream;

pub use ngram::NgramProposer;
pub use step_times::{StepTime, StepTimes};
pub use stream::Stream;

/// A draft program's, for one step.
pub struct Proposals {
    /// For each of a step's sequences: tokens, each with its chance if those before it are right.
    pub of_work: Vec<Vec<(u32, f32)>>,
    /// With the runs that have made them.
    pub step_time: StepTime,
}
