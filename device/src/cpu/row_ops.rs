//! The ops that take each row by itself. With one row they run on the caller's thread, and no other thread waits.

use super::rows::Rows;
use super::simd::Simd;
use super::thread_pool::ThreadPool;
use super::{layout, math};
use crate::{Op, Span};

pub struct RowOps<'a> {
    pub packed_weights: &'a [u8],
    pub spans: &'a [Span<'a>],
    pub first_rows: &'a [usize],
    /// All but the destination.
    pub buffers: &'a [Rows],
    pub widths: &'a [usize],
}

impl RowOps<'_> {
    pub fn compute<S: Simd>(&self, simd: S, pool: &mut ThreadPool, op: &Op, to: &mut Rows) {
        pool.each_row(to, |row, out| {
            simd.enter(
                #[inline(always)]
                || self.apply(simd, op, row, out),
            );
        });
    }

    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, op: &Op, row: usize, out: &mut [f32]) {
        let values = |vector| layout::values(vector, self.packed_weights);
        match op {
            Op::Embed { table, .. } => {
                let (span, token) = self.place(row);
                layout::unpack_row(table, self.packed_weights, span.tokens[token] as usize, out);
                out[table.in_features..].fill(0.0);
                math::scale(out, table.factor);
            }
            Op::AddPosition { table, first, .. } => {
                let ((span, token), mut position) = (self.place(row), vec![0.0; table.in_features]);
                layout::unpack_row(table, self.packed_weights, first + span.start + token, &mut position);
                for more in [&position[..]].into_iter().chain(table.bias.as_ref().map(values)) {
                    out.iter_mut().zip(more).for_each(|(out, more)| *out += more);
                }
            }
            Op::Norm { from, scale, epsilon, to } if from == to => {
                for piece in out[..self.widths[to.0]].chunks_mut(scale.len) {
                    math::rms_norm_in_place(piece, Some(values(scale)), *epsilon);
                }
            }
            Op::Norm { from, scale, epsilon, .. } | Op::NormAdd { from, scale, epsilon, .. } => {
                let pieces = self.buffers[from.0].row(row)[..self.widths[from.0]].chunks(scale.len);
                for (piece, out) in pieces.zip(out.chunks_mut(scale.len)) {
                    match op {
                        Op::Norm { .. } => math::rms_norm::<S, false>(simd, piece, values(scale), *epsilon, out),
                        _ => math::rms_norm::<S, true>(simd, piece, values(scale), *epsilon, out),
                    }
                }
            }
            Op::LayerNorm { scale, shift, epsilon, .. } => {
                math::layer_norm(&mut out[..scale.len], values(scale), values(shift), *epsilon);
            }
            Op::Scale { by, .. } => math::scale(out, values(by)[0]),
            Op::Multiply { by, .. } if self.widths[by.0] == 1 => math::scale(out, self.buffers[by.0].row(row)[0]),
            Op::Multiply { buffer, by, first_column } => {
                for (out, by) in
                    out.iter_mut().zip(&self.buffers[by.0].row(row)[*first_column..][..self.widths[buffer.0]])
                {
                    *out *= by;
                }
            }
            Op::SoftCap { cap, .. } => math::soft_cap(simd, out.as_chunks_mut().0, 1.0, *cap),
            Op::Project { .. }
            | Op::ProjectPart { .. }
            | Op::ProjectAdd { .. }
            | Op::Attend { .. }
            | Op::Experts { .. }
            | Op::DeltaNet { .. }
            | Op::KeepOutputRows { .. } => unreachable!("{op:?} takes all rows at once"),
        }
    }

    /// A row's span, and which of its tokens the row is.
    fn place(&self, row: usize) -> (&Span<'_>, usize) {
        let span = self.first_rows.partition_point(|&first| first <= row) - 1;
        (&self.spans[span], row - self.first_rows[span])
    }
}
