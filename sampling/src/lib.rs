//! The sampling parameters, as one struct that travels unchanged from the request to the kernel.
//!
//! To add a parameter:
//! 1. Add a field to [`SamplingParams`] here, and to its copy in `device/src/cuda/kernels/step.cuh`.
//! 2. Parse it in `gateway/src/api/sampling.rs`.
//! 3. Apply it in `device/src/cpu/sample.rs` and `device/src/cuda/kernels/sample.cuh`. One that depends on the tokens
//!    so far belongs in `penalties.rs` instead, which serves both devices.
//!
//! The seed and whatever has no fixed size, such as `logit_bias` and the grammar, are fields of the journal's `Request`.

mod noise;
mod penalties;

use bytemuck::{Pod, Zeroable};
pub use noise::Noise;
pub use penalties::{LogitAdjustment, Penalties};
use serde::{Deserialize, Serialize};

/// They apply in the order of the fields. Each field has four bytes, since a GPU gets the struct's bytes as they are.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct SamplingParams {
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// Zero takes the likeliest token.
    pub temperature: f32,
    /// Zero keeps all tokens.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
}

impl SamplingParams {
    /// Samples from the model's own distribution.
    pub const NEUTRAL: Self = Self {
        repetition_penalty: 1.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
    };

    pub const GREEDY: Self = Self { temperature: 0.0, ..Self::NEUTRAL };

    pub fn has_penalties(&self) -> bool {
        (self.presence_penalty, self.frequency_penalty, self.repetition_penalty) != (0.0, 0.0, 1.0)
    }
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self::NEUTRAL
    }
}
