//! Proposers of draft tokens for speculative decoding: a sequence's own text, or a draft program.
//!
//! `scheduler/drafts.rs` decides how many drafts join a step, and `Engine::advance` accepts or rejects them.

mod acceptance;
mod drafter;
mod ngram;
mod step_times;
mod stream;

pub use drafter::{Drafter, Proposals, Request};
pub use ngram::NgramProposer;
