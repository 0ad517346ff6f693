//! From a program to kernel launches over buffers. All memory is placed here, once, so no step can run out of it.

mod buffers;
mod layers;

use std::collections::HashMap;
use std::f32::consts::{FRAC_2_PI, LOG2_E};

use bytemuck::Zeroable;

use self::buffers::Form::{Narrow, Wide};
use self::buffers::{Binding, Form};
use super::args::*;
use super::driver::Address;
use super::layout::{self, SLAB, weight_kind};
use super::step::{Choice, StepLayout};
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
    pub layout: StepLayout,
    /// For each one's frequencies.
    pub ropes: Vec<Address>,
    /// A decoder's checksums and then its choice for each output, or an encoder's rows.
    pub results: Address,
}

struct Lowering<'a> {
    program: &'a Program,
    /// Those that are still to come.
    ops: &'a [Op],
    launches: Vec<Launch>,
    bases: Bases,
    /// Rows in each phase, and the phase that the ops have reached.
    rows: [usize; 2],
    phase: usize,
    step: Address,
    layout: StepLayout,
    ropes: Vec<Address>,
    checksums: Address,
    bindings: Vec<Binding>,
    /// By purpose and size.
    scratch: HashMap<(&'static str, usize), Address>,
    workspace_bytes: usize,
}

pub fn lower(program: &Program, capacity: &Capacity, bases: Bases) -> Lowered {
    let rows = [capacity.rows.max(capacity.sequences), capacity.sequences].map(|rows| rows.next_multiple_of(8));
    let mut this = Lowering {
        program,
        ops: &program.ops,
        launches: Vec::new(),
        bases,
        rows,
        phase: 0,
        step: 0,
        layout: StepLayout::new(program, capacity),
        ropes: Vec::new(),
        checksums: 0,
        bindings: vec![Binding::default(); program.widths.len()],
        scratch: HashMap::new(),
        workspace_bytes: 0,
    };
    this.step = this.place(this.layout.words_max * size_of::<u32>());
    this.ropes = program.ropes.iter().map(|rope| this.place(size_of_val(&rope.frequencies[..]))).collect();
    // A row has at most one save.
    let checksums = rows[0] * (this.layout.page_groups() + 1);
    this.checksums = this.place(checksums * size_of::<u64>() + rows[1] * size_of::<Choice>());
    while let [op, later @ ..] = this.ops {
        this.ops = later;
        this.lower(op);
    }

    let (step, mut results) = (this.step, this.read(program.result, Wide));
    if program.is_causal {
        let (vocabulary, stride) = (this.width(program.result), this.stride(program.result));
        let (logits, scratch) = (results, this.place(rows[1] * stride as usize * size_of::<u32>()));
        results = this.checksums;
        this.launches.push(Launch::Sample(SampleArgs { step, logits, scratch, results, vocabulary, stride }));
    }
    let Lowering { launches, workspace_bytes, layout, ropes, .. } = this;
    Lowered { launches, workspace_bytes, step, layout, ropes, results }
}

impl Lowering<'_> {
    fn lower(&mut self, op: &Op) {
        let launch = match *op {
            Op::Embed { table, to } => Launch::Embed(EmbedArgs {
                step: self.step,
                table: self.weights(&table),
                to: self.write(to, Wide),
                norm: self.fuse_norm(to, None),
                checksums: if self.launches.is_empty() { self.checksums } else { 0 },
                in_features: table.in_features as u32,
                kind: weight_kind(&table) as u32,
                factor: table.factor,
                encoding: layout::encoding(&table).unwrap_or_default(),
                padding: 0,
            }),
            Op::AddPosition { table, first, to } => Launch::AddPosition(PositionArgs {
                step: self.step,
                table: self.weights(&table),
                bias: self.optional(table.bias),
                to: self.change(to),
                in_features: table.in_features as u32,
                kind: weight_kind(&table) as u32,
                first: first as u32,
                encoding: layout::encoding(&table).unwrap_or_default(),
                padding: 0,
            }),
            Op::LayerNorm { buffer, scale, shift, epsilon } => {
                assert_eq!(self.phase, 0, "a layer norm works on all rows");
                Launch::LayerNorm(LayerNormArgs {
                    step: self.step,
                    values: self.change(buffer),
                    narrow: self.write_also(buffer, Narrow),
                    scale: self.vector(scale),
                    shift: self.vector(shift),
                    width: scale.len as u32,
                    stride: self.stride(buffer),
                    epsilon,
                    padding: 0,
                })
            }
            Op::Norm { from, scale, epsilon, to } => self.norm(from, scale, epsilon, 0, to),
            Op::NormAdd { from, scale, epsilon, to } => {
                let addend = self.read(to, Wide);
                self.norm(from, scale, epsilon, addend, to)
            }
            Op::Scale { buffer, by } => {
                let from = self.read(buffer, Wide);
                Launch::Map(MapArgs { by: self.vector(by), ..self.map(Mapping::Scale, from, buffer) })
            }
            Op::Multiply { buffer, by, first_column } => {
                let (from, by_width, by) = (self.read(buffer, Wide), self.width(by), self.read(by, Wide));
                let first_column = first_column as u32;
                Launch::Map(MapArgs { by, by_width, first_column, ..self.map(Mapping::Multiply, from, buffer) })
            }
            Op::SoftCap { buffer, cap } => {
                let from = self.read(buffer, Wide);
                Launch::Map(MapArgs { constant: cap, ..self.map(Mapping::SoftCap, from, buffer) })
            }
            Op::Project { from, matrix, to } => {
                let (source, from_squares, epsilon) = self.read_for_matmul(from);
                let form = if from == to || self.uses(to, self.ops).wide { Wide } else { Narrow };
                let place = self.write(to, form);
                let args = MatmulArgs { from_squares, epsilon, ..self.matmul(&matrix, source, (form, place)) };
                Launch::Matmul { args, kind: weight_kind(&matrix) }
            }
            Op::ProjectPart { from, matrix, first_column, to } => {
                assert!(first_column.is_multiple_of(SLAB), "a matmul writes whole slabs");
                let (source, from_squares, epsilon) = self.read_for_matmul(from);
                let place = self.write(to, Wide) + (first_column * size_of::<f32>()) as u64;
                let (args, to_stride) = (self.matmul(&matrix, source, (Wide, place)), self.stride(to));
                Launch::Matmul {
                    args: MatmulArgs { from_squares, epsilon, to_stride, ..args },
                    kind: weight_kind(&matrix),
                }
            }
            Op::ProjectAdd { from, matrix, to } => self.project_add(from, &matrix, to),
            Op::Attend { qkv, attention, to } => self.attend(qkv, &attention, to),
            Op::Experts { from, router, experts, to } => self.experts(from, router, &experts, to),
            Op::DeltaNet { qkvz, ba, net, to } => self.delta_net(qkvz, ba, &net, to),
            Op::KeepOutputRows { buffer } => return self.keep(buffer),
        };
        self.launches.push(launch);
    }

    fn place(&mut self, bytes: usize) -> Address {
        let address = self.bases.workspace + self.workspace_bytes as u64;
        self.workspace_bytes += bytes.next_multiple_of(256);
        address
    }

    fn scratch(&mut self, purpose: &'static str, bytes: usize) -> Address {
        let address = self.scratch.get(&(purpose, bytes)).copied().unwrap_or_else(|| self.place(bytes));
        *self.scratch.entry((purpose, bytes)).or_insert(address)
    }

    fn weights(&self, matrix: &Matrix) -> Address {
        self.bases.weights + matrix.offset as u64
    }

    fn vector(&self, vector: Vector) -> Address {
        self.bases.weights + vector.offset as u64
    }

    fn optional(&self, vector: Option<Vector>) -> Address {
        vector.map_or(0, |vector| self.vector(vector))
    }

    fn map(&mut self, mapping: Mapping, from: Address, to: Buffer) -> MapArgs {
        MapArgs {
            step: self.step,
            from,
            to: self.write(to, Wide),
            narrow: if self.uses(to, self.ops).narrow { self.write_also(to, Narrow) } else { 0 },
            norm: self.fuse_norm(to, None),
            phase: self.phase as u32,
            mapping: mapping as u32,
            width: self.width(to),
            ..MapArgs::zeroed()
        }
    }

    fn norm(&mut self, from: Buffer, scale: Vector, epsilon: f32, addend: Address, to: Buffer) -> Launch {
        let (source, by, by_width) = (self.read(from, Wide), self.vector(scale), scale.len as u32);
        if from == to {
            self.move_aside(to);
        }
        Launch::Map(MapArgs { by, by_width, constant: epsilon, addend, ..self.map(Mapping::Norm, source, to) })
    }

    fn project_add(&mut self, from: Buffer, matrix: &Matrix, to: Buffer) -> Launch {
        let ((source, from_squares, epsilon), kind) = (self.read_for_matmul(from), weight_kind(matrix));
        let place = self.change(to);
        let args = MatmulArgs { from_squares, epsilon, ..self.matmul(matrix, source, (Wide, place)) };
        if matrix.activation == Activation::None {
            let norm = self.fuse_norm(to, Some(from));
            return Launch::Matmul { args: MatmulArgs { finish: Finish::Add as u32, norm, ..args }, kind };
        }
        // A matmul either activates or adds.
        let activated = self.scratch("activated", self.rows[0] * self.stride(to) as usize * size_of::<f32>());
        self.launches.push(Launch::Matmul { args: MatmulArgs { to: activated, ..args }, kind });
        Launch::Map(MapArgs { addend: place, ..self.map(Mapping::Unchanged, activated, to) })
    }

    fn matmul(&self, matrix: &Matrix, from: Address, (form, to): (Form, Address)) -> MatmulArgs {
        let silu = Swish { linear: -LOG2_E, cubic: 0.0, limit: f32::INFINITY, up_shift: 0.0 };
        let linear = -LOG2_E * 2.0 * FRAC_2_PI.sqrt();
        let gelu_tanh = Swish { linear, cubic: linear * 0.044715, ..silu };
        let is_plain = form == Narrow && matrix.bias.is_none() && matrix.factor == 1.0;
        let (finish, swish) = match matrix.activation {
            Activation::None => (Finish::Store, silu),
            Activation::Gelu => (Finish::Gelu, silu),
            Activation::GeluTanh => (Finish::Swish, gelu_tanh),
            Activation::Sigmoid => (Finish::Sigmoid, silu),
            Activation::Silu => (Finish::Swish, silu),
            Activation::SwiGlu if is_plain => (Finish::PlainGate, silu),
            Activation::SwiGlu => (Finish::Gate, silu),
            Activation::GeGlu => (Finish::Gate, gelu_tanh),
            Activation::ClampedSwiGlu { alpha, limit } => {
                (Finish::Gate, Swish { linear: -LOG2_E * alpha, cubic: 0.0, limit, up_shift: 1.0 })
            }
        };
        MatmulArgs {
            step: self.step,
            weights: self.weights(matrix),
            bias: self.optional(matrix.bias),
            from,
            to,
            swish,
            phase: self.phase as u32,
            finish: finish as u32,
            is_narrow: (form == Narrow).into(),
            outputs: matrix.out_features as u32,
            groups: layout::groups(matrix) as u32,
            in_features: matrix.in_features as u32,
            factor: matrix.factor,
            to_stride: layout::padded(matrix.out_features) as u32,
            encoding: layout::encoding(matrix).unwrap_or_default(),
            ..MatmulArgs::zeroed()
        }
    }
}
