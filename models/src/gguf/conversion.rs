//! What llama.cpp's converter does to a checkpoint's tensors, so that it can be undone.

use serde_json::Value;

use crate::config::Family;

pub struct Conversion {
    pub family: Family,
    head_dim: usize,
    /// Of the delta nets, if there are any.
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
}

/// The changes to one tensor.
#[derive(Default)]
pub struct Changes {
    pub rows: Option<Transposition>,
    pub columns: Option<Transposition>,
    /// From a file's value to the checkpoint's.
    pub restore: Option<fn(f32) -> f32>,
}

/// From `first` on, a checkpoint's indexes count through `[.., outer, inner, run]`. The file's have the middle two swapped.
#[derive(Clone, Copy)]
pub struct Transposition {
    first: usize,
    outer: usize,
    inner: usize,
    pub run: usize,
}

impl Transposition {
    pub fn stored_index(self, index: usize) -> usize {
        let Some(offset) = index.checked_sub(self.first) else { return index };
        let run = offset / self.run % (self.outer * self.inner);
        index - run * self.run + (run % self.inner * self.outer + run / self.inner) * self.run
    }
}

impl Conversion {
    /// `fields` are those of the model's config.
    pub fn new(family: Family, fields: &Value) -> Self {
        let size = |name: &str| fields[name].as_u64().unwrap_or(0) as usize;
        Self {
            family,
            head_dim: size("head_dim"),
            key_heads: size("linear_num_key_heads"),
            value_heads: size("linear_num_value_heads"),
            key_dim: size("linear_key_head_dim"),
            value_dim: size("linear_value_head_dim"),
        }
    }

    /// `name` is the file's, without its layer.
    pub fn changes(&self, name: &str) -> Changes {
        let mut changes = Changes::default();
        let is_hybrid = matches!(self.family, Family::Qwen35 | Family::Qwen35Moe | Family::Qwen3Next);
        if name == "ssm_a" {
            changes.restore = Some(|decay| (-decay).ln());
        } else if (is_hybrid || self.family == Family::Gemma3)
            && name.ends_with("norm.weight")
            && name != "ssm_norm.weight"
        {
            changes.restore = Some(|scale| scale - 1.0);
        }
        match self.family {
            // The two dimensions that rope turns together are neighbours, not half a head apart.
            Family::Llama | Family::Granite | Family::GraniteMoe => {
                let pairs = Some(Transposition { first: 0, outer: 2, inner: self.head_dim / 2, run: 1 });
                match name {
                    "attn_q.weight" | "attn_k.weight" => changes.rows = pairs,
                    "attn_q.bias" | "attn_k.bias" => changes.columns = pairs,
                    _ => {}
                }
            }
            // The value heads take turns at the key heads. In a checkpoint, neighbours share one.
            Family::Qwen35 | Family::Qwen35Moe => {
                let (outer, inner) = (self.key_heads, self.value_heads / self.key_heads.max(1));
                let heads = |first, run| (outer > 1 && inner > 1).then_some(Transposition { first, outer, inner, run });
                match name {
                    "attn_qkv.weight" | "ssm_conv1d.weight" => {
                        changes.rows = heads(2 * self.key_heads * self.key_dim, self.value_dim);
                    }
                    "attn_gate.weight" => changes.rows = heads(0, self.value_dim),
                    "ssm_alpha.weight" | "ssm_beta.weight" => changes.rows = heads(0, 1),
                    "ssm_a" | "ssm_dt.bias" => changes.columns = heads(0, 1),
                    "ssm_out.weight" => changes.columns = heads(0, self.value_dim),
                    _ => {}
                }
            }
            _ => {}
        }
        changes
    }
}
