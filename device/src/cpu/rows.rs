use std::ops::Range;

use super::simd::{LANES, Line};

/// Quantized weights are unpacked once for a *strip* of this many rows, whose sums stay in the first cache.
pub const STRIP_ROWS: usize = 64;

/// Activations: rows of `f32`, each aligned to a cache line and padded to a whole group of outputs.
#[derive(Default)]
pub struct Rows {
    storage: Vec<Line>,
    stride: usize,
    count: usize,
}

/// Neighbouring rows that meet the same matrix.
pub struct Run {
    /// Zero where there is only one matrix.
    pub expert: usize,
    pub rows: Range<usize>,
}

impl Run {
    pub fn strips(&self) -> impl Iterator<Item = Range<usize>> {
        self.rows.clone().step_by(STRIP_ROWS).map(|first| first..self.rows.end.min(first + STRIP_ROWS))
    }
}

impl Rows {
    /// Sets the shape. The contents are whatever was there before, and zeros where nothing was.
    pub fn shape(&mut self, count: usize, width: usize) {
        (self.count, self.stride) = (count, width.next_multiple_of(2 * LANES));
        let lines = count * self.stride / LANES;
        if self.storage.len() < lines {
            self.storage.resize(lines, bytemuck::Zeroable::zeroed());
        }
    }

    /// With an odd number of line pairs in a row. Rows that lie a power of two apart would push each other out of the
    /// first cache.
    pub fn shape_staggered(&mut self, count: usize, width: usize) {
        self.shape(count, width.next_multiple_of(2 * LANES) | (2 * LANES));
    }

    /// Keeps only the given rows, which must rise.
    pub fn keep(&mut self, rows: impl ExactSizeIterator<Item = usize>) {
        let (stride, count) = (self.stride, rows.len());
        for (to, from) in rows.enumerate() {
            self.values_mut().copy_within(from * stride..(from + 1) * stride, to * stride);
        }
        self.count = count;
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.storage)[..self.count * self.stride]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.storage)[..self.count * self.stride]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.stride..][..self.stride]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let stride = self.stride;
        &mut self.values_mut()[row * stride..][..stride]
    }
}
