//! How large a model's steps may be, where the configuration leaves that open.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

use crate::Limits;

/// The defaults, from the smallest. A CPU has the first, and a GPU the largest that suits it.
pub const DEFAULT_BATCHES: [BatchLimits; 4] =
    [BatchLimits::new(64, 256), BatchLimits::new(64, 512), BatchLimits::new(128, 1024), BatchLimits::new(256, 2048)];

/// One model's `max_running` and `prompt_chunk`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BatchLimits {
    pub max_running: NonZeroU16,
    pub prompt_chunk: NonZeroU16,
}

/// A model's batch limits, and what the others would cost.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BatchChoice {
    /// An index into [`DEFAULT_BATCHES`].
    pub level: usize,
    /// What each executor takes of its device's memory, at each level. On the CPU that is a draft program's pages.
    pub workspace_bytes: [u64; DEFAULT_BATCHES.len()],
}

impl BatchLimits {
    const fn new(max_running: u16, prompt_chunk: u16) -> Self {
        let (max_running, prompt_chunk) = (NonZeroU16::new(max_running), NonZeroU16::new(prompt_chunk));
        Self { max_running: max_running.expect("not zero"), prompt_chunk: prompt_chunk.expect("not zero") }
    }

    pub fn running(self) -> usize {
        self.max_running.get().into()
    }

    /// The most sequences in a step, and the most prompt tokens beside one token of each.
    pub fn shape(self) -> (usize, usize) {
        (self.running(), self.prompt_chunk.get().into())
    }
}

impl Limits {
    /// What is configured, and otherwise the defaults of this level.
    pub fn batch(&self, level: usize) -> BatchLimits {
        let default = DEFAULT_BATCHES[level];
        BatchLimits {
            max_running: self.max_running.unwrap_or(default.max_running),
            prompt_chunk: self.prompt_chunk.unwrap_or(default.prompt_chunk),
        }
    }

    /// For any model.
    pub fn running_max(&self) -> usize {
        self.batch(DEFAULT_BATCHES.len() - 1).running()
    }

    /// For one model, running and queued.
    pub fn requests_max(&self, batch: BatchLimits) -> usize {
        batch.running() + usize::from(self.max_queued)
    }

    pub fn with_batch(self, BatchLimits { max_running, prompt_chunk }: BatchLimits) -> Self {
        Self { max_running: Some(max_running), prompt_chunk: Some(prompt_chunk), ..self }
    }

    /// With a CPU's defaults, unless [`Self::with_batch`] has filled in a model's own.
    pub fn batch_shape(&self) -> (usize, usize) {
        self.batch(0).shape()
    }
}
