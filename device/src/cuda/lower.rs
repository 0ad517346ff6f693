//! From a program to kernel launches over buffers. All memory is placed here, once, so no step can run out of it.

use std::f32::consts::LOG2_E;
use std::iter::Peekable;
use std::slice::Iter;

use super::args::*;
use super::driver::Address;
use super::layout::{self, GROUP, padded, padded_head};
use super::query_tiles;
use super::step::{self, Choice};
use crate::{Activation, Buffer, Capacity, Matrix, Op, Program, Vector};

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
    /// A decoder's checksum for each row and then its choice for each output, or an encoder's rows.
    pub results: Address,
}

#[derive(Clone, Copy)]
struct Binding {
    address: Address,
    row_bytes: usize,
    /// For a norm's result: its sums of squares, and its epsilon.
    pending_norm: Option<(Address, f32)>,
    /// After a layer norm: the copy in BF16 that matmuls read.
    narrow: Option<Address>,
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

/// Panics unless each RMS norm follows the writer of its input: that is how they are fused. Likewise a norm of
/// heads is applied by the attention that follows it.
pub fn lower(program: &Program, capacity: &Capacity, bases: Bases) -> Lowered {
    let rows = [capacity.rows, capacity.sequences].map(|rows| rows.next_multiple_of(8));
    let bindings = vec![None; program.widths.len()];
    let mut this = Lowering { program, bases, rows, phase: 0, step: bases.workspace, bindings, workspace_bytes: 0 };
    let (shape, vocabulary) = (&layout::shape(program), program.result_width());
    let step = this.place(4 * step::words_max(capacity, shape, vocabulary));
    let frequencies = this.place(size_of_val(&program.ropes[0].frequencies[..]));
    let padded_dim = padded_head(shape.head_dim);
    let queries = this.place(2 * rows[0] * shape.heads * padded_dim);
    let partials_max = query_tiles::partials_max(capacity, shape);
    let partials = this.place(partials_max * query_tiles::partial_bytes(shape));
    let arrivals = this.place(4 * partials_max * query_tiles::slices(shape.kv_heads, padded_dim).0);
    let checksums = this.place(rows[0] * size_of::<u64>() + rows[1] * size_of::<Choice>());

    let (mut launches, mut ops) = (Vec::new(), program.ops.iter().peekable());
    while let Some(&op) = ops.next() {
        match op {
            Op::Embed { table, to } => {
                let (norm, in_features) = (this.fuse_norm(to, &mut ops), table.in_features as u32);
                let bits = layout::weight_bits(&table) as u32;
                let (table, to) = (this.weights(&table), this.bind(to, 4).address);
                launches.push(Launch::Embed(EmbedArgs { step, table, to, norm, checksums, in_features, bits }));
            }
            Op::AddPosition { table, first, to } => launches.push(Launch::AddPosition(PositionArgs {
                step,
                table: this.weights(&table),
                bias: this.bias(&table),
                to: this.bind(to, 4).address,
                in_features: table.in_features as u32,
                bits: layout::weight_bits(&table) as u32,
                first: first as u32,
                padding: 0,
            })),
            Op::LayerNorm { buffer, scale, shift, epsilon } => {
                launches.push(this.layer_norm(buffer, scale, shift, epsilon));
            }
            Op::Project { from, matrix, to } => {
                let finish = match matrix.activation {
                    Activation::None => Finish::Store,
                    Activation::SwiGlu => Finish::Gate,
                    Activation::Gelu => Finish::Gelu,
                    _ => todo!(),
                };
                launches.push(this.matmul(from, &matrix, to, finish, NormOutput::default()));
            }
            Op::ProjectAdd { from, matrix, to } => {
                let norm = this.fuse_norm(to, &mut ops);
                launches.push(this.matmul(from, &matrix, to, Finish::Add, norm));
            }
            Op::Attend { qkv, attention, to } => {
                let (layer, window) = (attention.kv_layer, program.kv_layers[attention.kv_layer].window);
                let (query_scale, key_scale, epsilon) = attention
                    .head_norm
                    .map(|norm| (this.vector(norm.query_scale), this.vector(norm.key_scale), norm.epsilon))
                    .unwrap_or_default();
                launches.push(Launch::Attention(AttentionArgs {
                    step,
                    qkv: this.bind(qkv, 4).address,
                    frequencies,
                    query_scale,
                    key_scale,
                    queries,
                    kv: bases.kv,
                    checksums,
                    partials,
                    arrivals,
                    to: this.bind(to, 2).address,
                    page_values: (shape.layers * layout::layer_values(shape)) as u64,
                    heads: shape.heads as u32,
                    kv_heads: shape.kv_heads as u32,
                    head_dim: shape.head_dim as u32,
                    padded_dim: padded_dim as u32,
                    qkv_stride: this.stride(qkv),
                    window: window.map_or(step::NONE, |window| window as u32),
                    epsilon,
                    scale: LOG2_E / (shape.head_dim as f32).sqrt(),
                    layer: layer as u32,
                    padding: 0,
                }));
            }
            Op::KeepOutputRows { buffer } => {
                this.phase = 1;
                launches.push(this.keep(buffer));
            }
            Op::Norm { .. } => panic!("a norm must follow the op that writes its input"),
            _ => todo!(),
        }
    }

    let Binding { address: logits, row_bytes, .. } = this.bind(program.result, 4);
    if !shape.is_causal {
        return Lowered { launches, workspace_bytes: this.workspace_bytes, step, frequencies, results: logits };
    }
    let (scratch, results) = (this.place(rows[1] * row_bytes), checksums);
    let (vocabulary, stride) = (vocabulary as u32, this.stride(program.result));
    launches.push(Launch::Sample(SampleArgs { step, logits, scratch, results, vocabulary, stride }));
    Lowered { launches, workspace_bytes: this.workspace_bytes, step, frequencies, results }
}

impl Lowering<'_> {
    fn place(&mut self, bytes: usize) -> Address {
        let address = self.bases.workspace + self.workspace_bytes as u64;
        self.workspace_bytes += bytes.next_multiple_of(256);
        address
    }

    fn weights(&self, matrix: &Matrix) -> Address {
        self.bases.weights + matrix.offset as u64
    }

    fn vector(&self, vector: Vector) -> Address {
        self.bases.weights + vector.offset as u64
    }

    fn bias(&self, matrix: &Matrix) -> Address {
        matrix.bias.map_or(0, |bias| self.vector(bias))
    }

    fn stride(&self, buffer: Buffer) -> u32 {
        padded(self.program.widths[buffer.0]) as u32
    }

    /// A buffer's place, which it gets at its first use. Matmuls read BF16, and all else is `f32`.
    fn bind(&mut self, buffer: Buffer, value_bytes: usize) -> Binding {
        let row_bytes = self.stride(buffer) as usize * value_bytes;
        let binding = self.bindings[buffer.0].unwrap_or_else(|| Binding {
            address: self.place(self.rows[self.phase] * row_bytes),
            row_bytes,
            pending_norm: None,
            narrow: None,
        });
        assert_eq!(binding.row_bytes, row_bytes, "a buffer is used in two formats");
        *self.bindings[buffer.0].insert(binding)
    }

    fn fuse_norm(&mut self, stream: Buffer, ops: &mut Peekable<Iter<'_, Op>>) -> NormOutput {
        let Some(&Op::Norm { from, scale, epsilon, to }) = ops.next_if(|op| matches!(op, Op::Norm { .. })) else {
            return NormOutput::default();
        };
        assert_eq!(from.0, stream.0);
        let binding = self.bind(to, 2);
        let parts = (self.stride(to) as usize / GROUP).next_multiple_of(4);
        let squares = binding.pending_norm.map_or_else(|| self.place(4 * self.rows[self.phase] * parts), |norm| norm.0);
        self.bindings[to.0] = Some(Binding { pending_norm: Some((squares, epsilon)), ..binding });
        NormOutput { scale: self.vector(scale), scaled: binding.address, squares }
    }

    fn layer_norm(&mut self, buffer: Buffer, scale: Vector, shift: Vector, epsilon: f32) -> Launch {
        assert_eq!(self.phase, 0, "a layer norm works on all rows");
        let binding = self.bind(buffer, 4);
        let narrow = binding.narrow.unwrap_or_else(|| self.place(self.rows[0] * binding.row_bytes / 2));
        self.bindings[buffer.0] = Some(Binding { narrow: Some(narrow), ..binding });
        Launch::LayerNorm(LayerNormArgs {
            step: self.step,
            values: binding.address,
            narrow,
            scale: self.vector(scale),
            shift: self.vector(shift),
            width: scale.len as u32,
            stride: self.stride(buffer),
            epsilon,
            padding: 0,
        })
    }

    fn matmul(&mut self, from: Buffer, matrix: &Matrix, to: Buffer, finish: Finish, norm: NormOutput) -> Launch {
        let (from, (from_squares, epsilon)) = match self.bindings[from.0].and_then(|binding| binding.narrow) {
            Some(narrow) => (narrow, Default::default()),
            None => (self.bind(from, 2).address, self.bind(from, 2).pending_norm.unwrap_or_default()),
        };
        let args = MatmulArgs {
            step: self.step,
            weights: self.weights(matrix),
            bias: self.bias(matrix),
            from,
            from_squares,
            to: self.bind(to, if matrix.activation == Activation::None { 4 } else { 2 }).address,
            norm,
            phase: self.phase as u32,
            finish: finish as u32,
            outputs: matrix.out_features as u32,
            groups: layout::groups(matrix) as u32,
            in_features: matrix.in_features as u32,
            epsilon,
            ahead_bytes: 0,
            padding: 0,
        };
        Launch::Matmul { args, bits: layout::weight_bits(matrix) as u32 }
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
            stride: self.stride(buffer),
            is_narrow: (from.row_bytes == 2 * self.stride(buffer) as usize).into(),
        })
    }
}
