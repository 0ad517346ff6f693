//! From a program to kernel launches over buffers. All memory is placed here, once, so no step can run out of it.

use super::driver::Address;
use super::launch::*;
use super::layout::{self, GROUP, padded};
use super::step::{self, Choice};
use crate::{Buffer, Capacity, Matrix, Op, Program};

/// Where the three memories begin.
#[derive(Clone, Copy, Default)]
pub struct Bases {
    pub weights: Address,
    pub kv: Address,
    /// Zeroed.
    pub workspace: Address,
}

pub struct Lowered {
    pub launches: Vec<Launch>,
    pub workspace_bytes: usize,
    pub step: Address,
    pub frequencies: Address,
    pub choices: Address,
}

#[derive(Clone, Copy)]
struct Binding {
    address: Address,
    row_bytes: usize,
    /// For a norm's result: its sums of squares, and its epsilon.
    pending_norm: Option<(Address, f32)>,
}

struct Lowering<'a> {
    program: &'a Program,
    bases: Bases,
    /// Rows in each phase, and the phase that the ops have reached.
    rows: [usize; 2],
    phase: usize,
    step: Address,
    bindings: Vec<Option<Binding>>,
    workspace_bytes: usize,
}

/// Panics unless a norm follows each writer of the residual stream, and nothing else: that is how they are fused.
pub fn lower(program: &Program, capacity: &Capacity, bases: Bases) -> Lowered {
    let rows = [capacity.rows, capacity.sequences].map(|rows| rows.next_multiple_of(ROWS_ALIGNMENT));
    let bindings = vec![None; program.widths.len()];
    let mut this = Lowering { program, bases, rows, phase: 0, step: bases.workspace, bindings, workspace_bytes: 0 };
    let (shape, vocabulary) = (&program.attention, program.vocabulary());
    let step = this.place(4 * step::words_max(capacity, shape, vocabulary));
    let frequencies = this.place(size_of_val(&program.rope_frequencies[..]));
    let padded_dim = padded(shape.head_dim);
    let queries = this.place(2 * rows[0] * shape.heads * padded_dim);
    let partials = this.place(4 * rows[0] * shape.heads * SPLITS * (padded_dim + 2));

    let (mut launches, mut ops) = (Vec::new(), program.ops.iter());
    while let Some(&op) = ops.next() {
        match op {
            Op::Embed { table, to } => {
                let (norm, depth) = (this.fuse_norm(to, ops.next()), table.depth as u32);
                let bits = layout::weight_bits(&table) as u32;
                let (table, to) = (this.weights(&table), this.bind(to, 4).address);
                launches.push(Launch::Embed(EmbedArgs { step, table, to, norm, depth, bits }));
            }
            Op::Project { from, matrix, to } => {
                let finish = if matrix.gated { Finish::Gate } else { Finish::Store };
                launches.push(this.product(from, &matrix, to, finish, NormOutput::default()));
            }
            Op::ProjectAdd { from, matrix, to } => {
                let norm = this.fuse_norm(to, ops.next());
                launches.push(this.product(from, &matrix, to, Finish::Add, norm));
            }
            Op::Attend { layer, qkv, to } => launches.push(Launch::Attention(AttentionArgs {
                step,
                qkv: this.bind(qkv, 4).address,
                frequencies,
                queries,
                kv: bases.kv + (2 * layer * layout::layer_values(shape)) as u64,
                partials,
                to: this.bind(to, 2).address,
                page_values: (shape.layers * layout::layer_values(shape)) as u64,
                heads: shape.heads as u32,
                kv_heads: shape.kv_heads as u32,
                head_dim: shape.head_dim as u32,
                padded_dim: padded_dim as u32,
                qkv_stride: this.stride(qkv),
                to_stride: this.stride(to),
            })),
            Op::KeepOutputRows { buffers } => {
                this.phase = 1;
                launches.extend(buffers.map(|buffer| this.keep(buffer)));
            }
            Op::Norm { .. } => panic!("a norm must follow the op that writes its input"),
        }
    }

    let Binding { address: logits, row_bytes, .. } = this.bind(program.logits, 4);
    let (scratch, choices) = (this.place(rows[1] * row_bytes), this.place(rows[1] * size_of::<Choice>()));
    let (vocabulary, stride) = (vocabulary as u32, this.stride(program.logits));
    launches.push(Launch::Sample(SampleArgs { step, logits, scratch, choices, vocabulary, stride }));
    Lowered { launches, workspace_bytes: this.workspace_bytes, step, frequencies, choices }
}

impl Lowering<'_> {
    fn place(&mut self, bytes: usize) -> Address {
        let address = self.bases.workspace + self.workspace_bytes as u64;
        self.workspace_bytes += bytes.next_multiple_of(256);
        address
    }

    fn weights(&self, matrix: &Matrix) -> Weights {
        let values = self.bases.weights + matrix.offset as u64;
        Weights { values, scales: values + layout::slabs_bytes(matrix) as u64 }
    }

    fn stride(&self, buffer: Buffer) -> u32 {
        padded(self.program.widths[buffer.0]) as u32
    }

    /// A buffer's place, which it gets at its first use. Products read BF16, and all else is `f32`.
    fn bind(&mut self, buffer: Buffer, value_bytes: usize) -> Binding {
        let row_bytes = self.stride(buffer) as usize * value_bytes;
        let binding = self.bindings[buffer.0].unwrap_or_else(|| Binding {
            address: self.place(self.rows[self.phase] * row_bytes),
            row_bytes,
            pending_norm: None,
        });
        assert_eq!(binding.row_bytes, row_bytes, "a buffer is used in two formats");
        *self.bindings[buffer.0].insert(binding)
    }

    fn fuse_norm(&mut self, stream: Buffer, next: Option<&Op>) -> NormOutput {
        let Some(&Op::Norm { from, scale, epsilon, to }) = next else {
            panic!("the stream is written but not normalized")
        };
        assert_eq!(from.0, stream.0);
        let binding = self.bind(to, 2);
        let parts = self.stride(to) as usize / GROUP;
        let squares = binding.pending_norm.map_or_else(|| self.place(4 * self.rows[self.phase] * parts), |norm| norm.0);
        self.bindings[to.0] = Some(Binding { pending_norm: Some((squares, epsilon)), ..binding });
        NormOutput { scale: self.bases.weights + scale.offset as u64, scaled: binding.address, squares }
    }

    fn product(&mut self, from: Buffer, matrix: &Matrix, to: Buffer, finish: Finish, norm: NormOutput) -> Launch {
        let from = self.bind(from, 2);
        let (from_squares, epsilon) = from.pending_norm.unwrap_or_default();
        let args = ProductArgs {
            step: self.step,
            weights: self.weights(matrix),
            from: from.address,
            from_squares,
            to: self.bind(to, if matrix.gated { 2 } else { 4 }).address,
            norm,
            phase: self.phase as u32,
            finish: finish as u32,
            outputs: matrix.outputs as u32,
            depth: matrix.depth as u32,
            to_stride: self.stride(to),
            epsilon,
        };
        Launch::Product { args, groups: layout::groups(matrix) as u32, bits: layout::weight_bits(matrix) as u32 }
    }

    /// To a new place, because blocks run in no order.
    fn keep(&mut self, buffer: Buffer) -> Launch {
        let from = self.bindings[buffer.0].expect("only a written buffer is kept");
        let to = self.place(self.rows[1] * from.row_bytes);
        self.bindings[buffer.0] = Some(Binding { address: to, ..from });
        Launch::Keep(KeepArgs {
            step: self.step,
            from: from.address,
            to,
            row_vectors: from.row_bytes as u32 / 16,
            padding: 0,
        })
    }
}
