//! A decoder's program while it is being written: its two ends, and the steps that its layers are made of.

use standfast_device::{Activation, Buffer, KvLayer, Matrix, Op, Program, Rope, Vector};

use crate::config::Config;
use crate::packed_weights::{PackedWeights, Part, Transform};

pub const EMBEDDINGS: &str = "model.embed_tokens.weight";
pub const OUTPUT_HEAD: &str = "lm_head.weight";

/// It is finite, so that a soft cap can take it.
const SUPPRESSED_LOGIT: f32 = -1e4;

pub const STREAM: Buffer = Buffer(0);

pub struct Decoder<'a, 'b> {
    pub config: &'a Config,
    pub packed: &'a mut PackedWeights<'b>,
    pub ops: Vec<Op>,
    pub(super) style: Style,
    pub(super) kv_layers: Vec<KvLayer>,
    pub(super) ropes: Vec<Rope>,
    buffers: Vec<(Role, usize)>,
    table: Matrix,
}

/// What sets all of a family's layers apart from Llama's.
#[derive(Clone, Copy)]
pub struct Style {
    pub embedding_factor: f32,
    /// For all that a layer adds to the stream.
    pub residual_factor: f32,
    pub logit_factor: f32,
    pub logit_cap: Option<f32>,
    /// It is added to the weights of norms.
    pub norm_offset: f32,
    /// Whether what a layer adds to the stream is normalized first.
    pub has_post_norms: bool,
    pub activation: Activation,
}

impl Style {
    pub const LLAMA: Self = Self {
        embedding_factor: 1.0,
        residual_factor: 1.0,
        logit_factor: 1.0,
        logit_cap: None,
        norm_offset: 0.0,
        has_post_norms: false,
        activation: Activation::SwiGlu,
    };
}

/// Layers share one buffer for each role and width.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Stream,
    Normed,
    Qkv,
    Attended,
    Qkvz,
    Ba,
    Recalled,
    Gated,
    Up,
    Router,
    SharedGate,
    Branch,
    BranchSum,
    LayerInputs,
    ProjectedInputs,
    InputGate,
    Logits,
}

impl<'a, 'b> Decoder<'a, 'b> {
    pub fn embed(config: &'a Config, packed: &'a mut PackedWeights<'b>, style: Style) -> Self {
        let table = packed.vocabulary_matrix(EMBEDDINGS, config.vocab_size, config.hidden_size);
        let ops = vec![Op::Embed { table: Matrix { factor: style.embedding_factor, ..table }, to: STREAM }];
        let buffers = vec![(Role::Stream, config.hidden_size)];
        Self { config, packed, ops, style, kv_layers: Vec::new(), ropes: Vec::new(), buffers, table }
    }

    pub fn output_head(mut self) -> Program {
        let normed = self.norm("model.norm.weight".into());
        let matrix = match self.config.tie_word_embeddings {
            true => self.table,
            false => self.packed.vocabulary_matrix(OUTPUT_HEAD, self.config.vocab_size, self.config.hidden_size),
        };
        let suppressed = &self.config.suppressed_tokens;
        let logit = |token| if suppressed.contains(&token) { SUPPRESSED_LOGIT } else { 0.0 };
        let bias =
            (!suppressed.is_empty()).then(|| self.packed.constant((0..matrix.out_features).map(logit).collect()));
        let result = self.project(normed, Matrix { bias, factor: self.style.logit_factor, ..matrix }, Role::Logits);
        self.ops.extend(self.style.logit_cap.map(|cap| Op::SoftCap { buffer: result, cap }));
        let widths = self.buffers.iter().map(|&(_, width)| width).collect();
        Program { ops: self.ops, widths, result, is_causal: true, kv_layers: self.kv_layers, ropes: self.ropes }
    }

    pub fn buffer(&mut self, role: Role, width: usize) -> Buffer {
        Buffer(index_in(&mut self.buffers, (role, width)))
    }

    pub fn norm_scale(&mut self, tensor: String, len: usize) -> Vector {
        self.packed.transformed_vector(tensor, &[len], Transform::Add(self.style.norm_offset))
    }

    /// Of the stream.
    pub fn norm(&mut self, tensor: String) -> Buffer {
        let scale = self.norm_scale(tensor, self.config.hidden_size);
        self.norm_with(STREAM, scale, Role::Normed)
    }

    pub fn norm_with(&mut self, from: Buffer, scale: Vector, role: Role) -> Buffer {
        let to = self.buffer(role, scale.len);
        self.ops.push(Op::Norm { from, scale, epsilon: self.config.epsilon, to });
        to
    }

    pub fn norm_add(&mut self, from: Buffer, tensor: String, to: Buffer) {
        let scale = self.norm_scale(tensor, self.config.hidden_size);
        self.ops.push(Op::NormAdd { from, scale, epsilon: self.config.epsilon, to });
    }

    pub fn project(&mut self, from: Buffer, matrix: Matrix, role: Role) -> Buffer {
        let to = self.buffer(role, matrix.out_features);
        self.ops.push(Op::Project { from, matrix, to });
        to
    }

    /// For tensors that multiply the same input. `bias` is for all of their rows.
    pub fn project_stacked(&mut self, from: Buffer, parts: Vec<Part>, bias: Option<Vector>, role: Role) -> Buffer {
        let matrices = self.packed.matrices_by_format(parts, self.buffers[from.0].1);
        if let [matrix] = matrices[..] {
            return self.project(from, Matrix { bias, ..matrix }, role);
        }
        let (to, mut first_column) = (self.buffer(role, matrices.iter().map(|matrix| matrix.out_features).sum()), 0);
        for matrix in matrices {
            let (skipped, len) = (first_column * size_of::<f32>(), matrix.out_features);
            let bias = bias.map(|bias| Vector { offset: bias.offset + skipped, len });
            self.ops.push(Op::ProjectPart { from, matrix: Matrix { bias, ..matrix }, first_column, to });
            first_column += len;
        }
        to
    }

    /// The matrix that takes `from` back to the stream's width.
    pub fn output_matrix(&mut self, tensor: String, from: Buffer) -> Matrix {
        let matrix = self.packed.matrix([Part::new(tensor, self.config.hidden_size)], self.buffers[from.0].1);
        Matrix { factor: self.style.residual_factor, ..matrix }
    }

    /// `post_norm` names the norm that comes before the sum, in families that have one.
    pub fn add_to_stream(&mut self, from: Buffer, matrix: Matrix, post_norm: String) {
        if self.style.has_post_norms {
            let branch = self.project(from, matrix, Role::Branch);
            self.norm_add(branch, post_norm, STREAM);
        } else {
            self.ops.push(Op::ProjectAdd { from, matrix, to: STREAM });
        }
    }

    /// Once the last layer has `mixed` its rows, those without an output have left all that they will leave.
    pub(super) fn drop_rows_after(&mut self, layer: usize, mixed: Buffer) {
        if layer + 1 == self.config.num_hidden_layers {
            let inputs = self.buffers.iter().position(|&(role, _)| role == Role::LayerInputs).map(Buffer);
            self.ops.extend([STREAM, mixed].into_iter().chain(inputs).map(|buffer| Op::KeepOutputRows { buffer }));
        }
    }
}

/// It is added if it is new.
pub(super) fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
