//! What the loader finds out about a model, for the processes that never read its files.

use serde::{Deserialize, Serialize};

use crate::{BatchChoice, DeviceSet, Paging};

/// What the keeper must know of a model to give it memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ModelFacts {
    pub weight_bytes: u64,
    pub vocabulary: usize,
    /// The length of an encoder's embeddings. Zero for a model that generates.
    pub vector_len: usize,
    pub context_max: usize,
    pub page_tokens: usize,
    /// Zero on a front.
    pub page_bytes: u64,
    pub paging: Paging,
    pub batch: BatchChoice,
    /// The GPUs that have passed the self-test with this model.
    pub tested_gpus: DeviceSet,
    pub has_chat_template: bool,
    pub fingerprint: Fingerprint,
}

/// What an executor must know of a model. `P` is the device's program.
#[derive(Debug, Serialize, Deserialize)]
pub struct ExecutorModel<P> {
    pub program: P,
    pub vocabulary: usize,
    pub end_tokens: Vec<u32>,
    /// For grammars: each token's bytes in hexadecimal, with commas between.
    pub token_bytes: String,
    /// For an encoder.
    pub pooling: Option<Pooling>,
}

/// How a text's rows become one vector.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pooling {
    /// Takes the first row instead of the rows' mean.
    pub first_row_only: bool,
    /// Scales the vector to unit length.
    pub normalizes: bool,
}

/// Digests, by which nodes compare their models. Zero where this node has no need of one.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of what the tokens and the vectors mean.
    pub vocabulary: u64,
    /// Of the weights as they are packed, the program, and the kernels' version.
    pub weights: u64,
}
