use anyhow::{Context, Result};
use standfast_device::{Activation, Buffer, Experts, Matrix, Op, Vector};

use super::builder::{Decoder, Role, STREAM};
use crate::config::{EXPERTS_MAX, Fields};
use crate::packed_weights::Part;

#[derive(Clone, Copy)]
pub struct ExpertsShape {
    pub count: usize,
    pub chosen: usize,
    pub inner: usize,
    /// Whether the chosen experts' weights add up to one.
    pub normalizes: bool,
    /// In the router and in each expert.
    pub has_biases: bool,
    /// The inner width of one more expert, which every row takes as far as a gate lets it.
    pub shared_inner: Option<usize>,
}

impl ExpertsShape {
    /// `chosen` names the field that says how many a row takes.
    pub fn read(fields: &Fields, chosen: &str, inner: usize) -> Result<Self> {
        let [count, alias] = ["num_local_experts", "num_experts"].map(|name| fields.find_size(name, EXPERTS_MAX));
        let count = count?.or(alias?).context("num_experts is missing")?;
        let chosen = fields.size(chosen, count)?;
        Ok(Self { count, chosen, inner, normalizes: true, has_biases: false, shared_inner: None })
    }
}

impl Decoder<'_, '_> {
    pub fn feed_forward(&mut self, layer: usize, inner: usize) {
        let normed = self.feed_forward_norm(layer);
        let (gated, down) = self.widen(normed, &format!("model.layers.{layer}.mlp"), inner);
        self.add_to_stream(gated, down, format!("model.layers.{layer}.post_feedforward_layernorm.weight"));
    }

    pub fn feed_forward_norm(&mut self, layer: usize) -> Buffer {
        let norm = if self.style.has_post_norms { "pre_feedforward" } else { "post_attention" };
        self.norm(format!("model.layers.{layer}.{norm}_layernorm.weight"))
    }

    /// The first half of a gated network, and the matrix for its second.
    pub fn widen(&mut self, normed: Buffer, network: &str, inner: usize) -> (Buffer, Matrix) {
        let name = |part: &str| format!("{network}.{part}_proj.weight");
        let parts = match self.packed.has(&name("gate_up")) {
            true => vec![Part::new(name("gate_up"), 2 * inner)],
            false => vec![Part::new(name("gate"), inner), Part::new(name("up"), inner)],
        };
        let gated = self.project_gated(normed, parts);
        (gated, self.output_matrix(name("down"), gated))
    }

    /// A gate and an up matrix that differ in format are multiplied one after the other.
    fn project_gated(&mut self, normed: Buffer, parts: Vec<Part>) -> Buffer {
        let hidden = self.config.hidden_size;
        let activation = match (self.packed.have_one_format(&parts, hidden), self.style.activation) {
            (false, Activation::SwiGlu) => Activation::Silu,
            (false, Activation::GeGlu) => Activation::GeluTanh,
            (_, activation) => {
                let matrix = self.packed.gated_matrix(parts, hidden, activation);
                return self.project(normed, matrix, Role::Gated);
            }
        };
        let [gate, up] = [0, 1].map(|part| self.packed.matrix(&parts[part..=part], hidden));
        let gated = self.project(normed, Matrix { activation, ..gate }, Role::Gated);
        let by = self.project(normed, up, Role::Up);
        self.ops.push(Op::Multiply { buffer: gated, by, first_column: 0 });
        gated
    }

    pub fn mixture_of_experts(&mut self, layer: usize, shape: &ExpertsShape) {
        let from = self.feed_forward_norm(layer);
        let (router, experts) = (self.route(from, layer, shape), self.experts(layer, shape));
        self.ops.push(Op::Experts { from, router, experts, to: STREAM });

        let Some(inner) = shape.shared_inner else { return };
        let network = format!("model.layers.{layer}.mlp.shared_expert");
        let gate =
            self.packed.precise_matrix([Part::new(format!("{network}_gate.weight"), 1)], self.config.hidden_size);
        let gate = self.project(from, Matrix { activation: Activation::Sigmoid, ..gate }, Role::SharedGate);
        let (gated, matrix) = self.widen(from, &network, inner);
        self.ops.push(Op::Multiply { buffer: gated, by: gate, first_column: 0 });
        self.ops.push(Op::ProjectAdd { from: gated, matrix, to: STREAM });
    }

    /// Each expert's logit.
    pub fn route(&mut self, normed: Buffer, layer: usize, shape: &ExpertsShape) -> Buffer {
        let name = |kind: &str| format!("model.layers.{layer}.mlp.gate.{kind}");
        let bias = shape.has_biases.then(|| self.packed.vector(name("bias"), shape.count));
        let matrix = self.packed.precise_matrix([Part::new(name("weight"), shape.count)], self.config.hidden_size);
        self.project(normed, Matrix { bias, ..matrix }, Role::Router)
    }

    pub fn experts(&mut self, layer: usize, shape: &ExpertsShape) -> Experts {
        let (ExpertsShape { count, chosen, inner, normalizes, .. }, hidden) = (*shape, self.config.hidden_size);
        let mut matrix = |parts: &[&str], rows: usize, in_features, activation| {
            let names = |id: usize, kind: &str| -> Vec<_> {
                parts.iter().map(|part| format!("model.layers.{layer}.mlp.experts.{id}.{part}_proj.{kind}")).collect()
            };
            let biases: Vec<Vector> = (0..count)
                .filter(|_| shape.has_biases)
                .map(|id| self.packed.stacked_vector(names(id, "bias").into_iter().map(|name| (name, rows))))
                .collect();
            let weights = |id| names(id, "weight").into_iter().map(|name| Part::new(name, rows)).collect();
            let first = self.packed.expert_matrices((0..count).map(weights).collect(), in_features, activation);
            Matrix { bias: biases.first().copied(), ..first }
        };
        let up = matrix(&["gate", "up"], inner, hidden, self.style.activation);
        let down = Matrix { factor: self.style.residual_factor, ..matrix(&["down"], hidden, inner, Activation::None) };
        Experts { count, chosen, normalizes, scales: None, up, down }
    }
}
