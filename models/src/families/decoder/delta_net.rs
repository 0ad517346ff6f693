use anyhow::{Result, ensure};
use standfast_device::{DeltaNet, Op};

use super::builder::{Decoder, Role, STREAM};
use crate::config::{Config, Fields, HEADS_MAX};
use crate::packed_weights::{Part, Transform};

const DIM_MAX: usize = 256;
const TAPS_MAX: usize = 8;

#[derive(Clone, Copy)]
pub struct DeltaNetShape {
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    taps: usize,
}

impl DeltaNetShape {
    pub fn read(fields: &Fields) -> Result<Self> {
        let size = |name, usual, max| fields.find_size(name, max).map(|size| size.unwrap_or(usual));
        let shape = Self {
            key_heads: size("linear_num_key_heads", 16, HEADS_MAX)?,
            value_heads: size("linear_num_value_heads", 32, HEADS_MAX)?,
            key_dim: size("linear_key_head_dim", 128, DIM_MAX)?,
            value_dim: size("linear_value_head_dim", 128, DIM_MAX)?,
            taps: size("linear_conv_kernel_dim", 4, TAPS_MAX)?,
        };
        let is_grouped = shape.value_heads.is_multiple_of(shape.key_heads);
        ensure!(is_grouped, "linear_num_value_heads must be a multiple of linear_num_key_heads");
        Ok(shape)
    }
}

impl Decoder<'_, '_> {
    pub fn delta_net(&mut self, layer: usize, shape: &DeltaNetShape) {
        let DeltaNetShape { key_heads, value_heads, key_dim, value_dim, taps } = *shape;
        let Config { hidden_size: hidden, epsilon, .. } = *self.config;
        let (group, values) = (value_heads / key_heads, value_heads * value_dim);
        let channels = 2 * key_heads * key_dim + values;
        let name = |part: &str| format!("model.layers.{layer}.linear_attn.{part}");
        let input = |part: &str| name(&format!("in_proj_{part}.weight"));

        let normed = self.norm(format!("model.layers.{layer}.input_layernorm.weight"));
        // Qwen3-Next has them in one tensor, with the rows of each key head together.
        let parts = match self.packed.has(&input("qkvz")) {
            true => Part::new(input("qkvz"), channels + values)
                .deal([key_dim, key_dim, group * value_dim, group * value_dim])
                .into(),
            false => vec![Part::new(input("qkv"), channels), Part::new(input("z"), values)],
        };
        let qkvz = self.project_stacked(normed, parts, None, Role::Qkvz);
        let parts = match self.packed.has(&input("ba")) {
            true => Part::new(input("ba"), 2 * value_heads).deal([group; 2]),
            false => ["b", "a"].map(|part| Part::new(input(part), value_heads)),
        };
        let matrix = self.packed.precise_matrix(parts, hidden);
        let ba = self.project(normed, matrix, Role::Ba);

        let net = DeltaNet {
            layer: self.ops.iter().filter(|op| matches!(op, Op::DeltaNet { .. })).count(),
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            taps,
            convolution: self.packed.transformed_vector(name("conv1d.weight"), &[channels, 1, taps], Transform::None),
            decay: self.packed.transformed_vector(name("A_log"), &[value_heads], Transform::NegativeExp),
            decay_bias: self.packed.vector(name("dt_bias"), value_heads),
            scale: self.packed.vector(name("norm.weight"), value_dim),
            epsilon,
        };
        let to = self.buffer(Role::Recalled, values);
        self.ops.push(Op::DeltaNet { qkvz, ba, net, to });
        self.drop_rows_after(layer, to);
        let matrix = self.output_matrix(name("out_proj.weight"), to);
        self.ops.push(Op::ProjectAdd { from: to, matrix, to: STREAM });
    }
}
