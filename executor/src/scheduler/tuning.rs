//! What the scheduler takes a device's steps to cost.

use standfast_control::Limits;
use standfast_device::{Op, Program, Target};

use super::headroom::RowCosts;

/// Attention does half as many multiply-adds in a given time as the weights' matmuls.
const ATTENTION_SLOWDOWN: usize = 2;

#[derive(Clone, Copy)]
pub struct Tuning {
    /// Below these, a step's time is mostly that of reading the weights.
    pub saturating_rows: usize,
    /// Beside streams or other tenants, prompts get this fraction of a chunk, so that nobody waits long for the next
    /// step.
    pub shared_chunk_divisor: usize,
    pub row_costs: RowCosts,
}

impl Tuning {
    pub fn of(target: Target, program: &Program, limits: &Limits) -> Self {
        // By default, 8 and 256 rows are cheap. A GPU needs tall steps to be fast and its tallest is short, so there
        // only a quieter tenant cuts a chunk down.
        let (saturating_rows, cheap_rows_divisor, shared_chunk_divisor) = match target {
            Target::Cpu => (8, 32, 4),
            Target::Cuda => (128, 8, 1),
        };
        let cheap_rows = saturating_rows.max(limits.batch_shape().1 / cheap_rows_divisor);
        let multiply_adds = |op: &Op| match op {
            Op::Project { matrix, .. } | Op::ProjectAdd { matrix, .. } => {
                matrix.out_features * matrix.in_features * (1 + usize::from(matrix.is_gated()))
            }
            _ => 0,
        };
        let row = program.ops.iter().map(multiply_adds).sum::<usize>() as f64;
        // For keys, and for values.
        let position = |heads: &dyn Fn(usize, usize) -> usize| {
            let layer = |op: &Op| {
                let Op::Attend { attention, .. } = op else { return 0 };
                let layer = program.kv_layers[attention.kv_layer];
                2 * heads(attention.heads, layer.kv_heads) * layer.head_dim
            };
            program.ops.iter().map(layer).sum::<usize>() as f64
        };
        let positions_per_row = row / position(&|heads, _| heads * ATTENTION_SLOWDOWN);
        // On a GPU a stream's one row waits for memory instead. The saturating rows take as long as reading the weights.
        let positions_per_decode = match target {
            Target::Cpu => positions_per_row,
            Target::Cuda => row / position(&|_, kv_heads| kv_heads * saturating_rows),
        };
        let row_costs = RowCosts { cheap_rows, positions_per_row, positions_per_decode };
        Self { saturating_rows, shared_chunk_divisor, row_costs }
    }
}
