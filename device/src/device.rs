//! The trait that the executor drives, and that the CPU and CUDA implement.

use std::ops::Range;

use crate::{Batch, DeviceError, SampledToken};

/// Something that computes, over weights and KV pages that outlive it.
///
/// A row's result depends only on the tokens of its own sequence: never on the other rows, on how the sequence
/// was cut into spans, or on the number of threads.
pub trait Device {
    /// Computes the batch and answers each of its outputs, with `None` where the model gave no usable logits.
    ///
    /// It writes KV only at the batch's own positions, so running a batch again is harmless. The caller must be
    /// the only one, in any process, to use the KV pages.
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError>;

    /// The first half of [`Self::run`]. A device that works by itself begins, and the caller is free meanwhile.
    fn launch(&mut self, _batch: &Batch<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Changes what is asked of the launched batch's output rows, so that draws can be made during the forward pass.
    /// Its spans, and the rows that have an output, stay the same.
    fn replace_outputs(&mut self, _batch: &Batch<'_>) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Whether the device is still working by itself on the launched batch. It does not wait.
    fn is_running(&mut self) -> Result<bool, DeviceError> {
        Ok(false)
    }

    /// The second half, for the batch that was launched last, with its final outputs.
    fn wait(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.run(batch)
    }

    /// Computes an encoder's whole sequences, and returns each row's result. Their KV pages are only scratch.
    fn encode(&mut self, batch: &Batch<'_>) -> Result<Vec<f32>, DeviceError>;

    /// Calls `register`, with numbers from 0, once on each other thread that may write KV pages.
    fn register_writers(&mut self, _register: &(dyn Fn(usize) + Sync)) {}

    /// `Some` if a batch may go on writing KV pages after all the threads of its process have died.
    fn in_flight_work(&mut self) -> Option<&mut dyn InFlightWork> {
        None
    }

    /// `Some` if the program has a draft program.
    fn drafting(&mut self) -> Option<&mut dyn Drafting> {
        None
    }
}

/// Runs a draft program. Nothing that it computes reaches the KV pages or outlives the process.
pub trait Drafting {
    /// As [`Device::run`], over the pages of a [`crate::DraftShape`]. A prediction head takes a hidden state for each
    /// row: the one from which the row's token was drawn.
    fn run_draft(&mut self, batch: &Batch<'_>, hidden_states: &[f32]) -> Result<Drafted, DeviceError>;

    /// For a prediction head: those of the first `outputs` of the model's last batch.
    fn hidden_states(&mut self, outputs: usize) -> Result<Vec<f32>, DeviceError>;
}

/// For each output of a draft program's batch.
pub struct Drafted {
    pub sampled: Vec<Option<SampledToken>>,
    /// A prediction head's own, which stand in for the model's when it drafts further.
    pub hidden_states: Vec<f32>,
}

/// What a successor needs, to get out of the way of a dead process's work, and to see whether that did damage.
pub trait InFlightWork {
    /// Copies whole KV pages, each from the first of a pair to the second.
    fn copy_pages(&mut self, pairs: &[(u32, u32)]) -> Result<(), DeviceError>;

    /// One for each part, as the batch that has been launched leaves it. It depends on the part's keys and values and
    /// not on its page, and those of two neighbouring parts add up to that of both, modulo 2^64.
    fn checksums(&mut self, parts: &[PagePart]) -> Result<Vec<u64>, DeviceError>;

    /// For each row of the batch that was waited for last, the checksum of its position, taken from the keys and values
    /// as they were computed and not from the page, for each page group in turn. After all those, likewise, one for
    /// each of its [`crate::StateSave`]s.
    fn written_checksums(&self) -> &[u64];

    /// One for each slot of recurrent state, from its pages. It does not depend on which pages those are.
    fn state_checksums(&mut self, slots: &[&[u32]]) -> Result<Vec<u64>, DeviceError>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PagePart {
    pub page: u32,
    /// Counted from the start of the page.
    pub positions: Range<usize>,
}
