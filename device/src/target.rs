//! What the loader needs to know of a kind of device: how weights and KV pages are laid out there.

use crate::{DraftShape, Format, Matrix, Program, cpu, cuda};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda,
}

impl Target {
    /// Names the way that weights are packed. It must change with that way, or cached weights would be misread.
    pub fn layout(self) -> &'static str {
        match self {
            Self::Cpu => "Cpu 2",
            Self::Cuda => "Cuda 3",
        }
    }

    /// Whether it has a kernel for matrices in this format.
    pub fn supports(self, format: Format) -> bool {
        self == Self::Cpu || cuda::layout::Kind::of(format).is_some()
    }

    pub fn packed_bytes(self, matrix: &Matrix) -> usize {
        match self {
            Self::Cpu => cpu::layout::packed_bytes(matrix),
            Self::Cuda => cuda::layout::packed_bytes(matrix),
        }
    }

    /// Experts' matrices follow each other, and so do their biases, each padded.
    pub fn expert(self, first: &Matrix, id: usize) -> Matrix {
        let bias = first.bias.map(|bias| bias.nth(id));
        Matrix { offset: first.offset + id * self.packed_bytes(first), bias, ..*first }
    }

    pub fn page_bytes(self, program: &Program) -> usize {
        match self {
            Self::Cpu => cpu::page_bytes(program),
            Self::Cuda => cuda::page_layout::page_bytes(program),
        }
    }

    pub fn draft_shape(self, draft: &Program) -> DraftShape {
        DraftShape::new(draft, self.state_pages(draft))
    }

    /// How many pages hold one sequence's recurrent state.
    pub fn state_pages(self, program: &Program) -> usize {
        match self {
            Self::Cpu => cpu::state_pages(program),
            Self::Cuda => cuda::page_layout::state_pages(program),
        }
    }
}
