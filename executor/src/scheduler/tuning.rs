//! What the scheduler takes a device's steps to cost.

use standfast_control::Limits;
use standfast_device::{KvLayer, Matrix, Op, PAGE_TOKENS, Program, Target};

use super::drafts::DraftCosts;
use super::headroom::RowCosts;

/// Attention does half as many multiply-adds in a given time as the weights' matmuls.
const ATTENTION_SLOWDOWN: usize = 2;
/// A delta net goes over its state four times for each token, without a matrix unit.
const RECURRENCE_SLOWDOWN: usize = 4 * ATTENTION_SLOWDOWN;
/// A value of recurrent state takes the memory of so many 16-bit weights.
const STATE_VALUE_WEIGHTS: usize = 2;
/// In runs. It keeps a small state from being saved in nearly every step.
const SNAPSHOT_INTERVAL_MIN: usize = 512 / PAGE_TOKENS;

#[derive(Clone, Copy)]
pub struct Tuning {
    /// Below these, a step's time is mostly that of reading the weights.
    pub saturating_rows: usize,
    /// Beside streams or other tenants, prompts get this fraction of a chunk, so that nobody waits long for the next
    /// step.
    pub shared_chunk_divisor: usize,
    pub row_costs: RowCosts,
    pub draft_costs: DraftCosts,
    /// Recurrent state is kept for the prefix cache after every so many runs. That takes at most as many pages as one
    /// group's keys and values.
    pub snapshot_interval: usize,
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
        let state_values: usize = program.delta_nets().map(|net| net.value_heads * net.key_dim * net.value_dim).sum();
        let weights = weights_of(program) as f64;
        let row = weights + (state_values * RECURRENCE_SLOWDOWN) as f64;

        let position = |cost: &dyn Fn(usize, KvLayer) -> usize| {
            let layer = |op: &Op| {
                let Op::Attend { attention, .. } = op else { return 0 };
                let layer = program.kv_layers[attention.kv_layer];
                // For keys, and for values.
                2 * layer.head_dim * cost(attention.heads, layer)
            };
            program.ops.iter().map(layer).sum::<usize>() as f64
        };
        let positions_per_row = row / position(&|heads, _| heads * ATTENTION_SLOWDOWN);
        // On a GPU a stream's one row waits for memory instead. The saturating rows take as long as reading the weights.
        let positions_per_decode = match target {
            Target::Cpu => positions_per_row,
            Target::Cuda => row / position(&|_, layer| layer.kv_heads * saturating_rows),
        };
        let windowed = position(&|heads, layer| if layer.window.is_some() { heads } else { 0 });
        let rows_per_state = (state_values * STATE_VALUE_WEIGHTS * saturating_rows) as f64 / weights;
        let row_costs = RowCosts {
            cheap_rows,
            positions_per_row,
            positions_per_decode,
            window: program.kv_layers.iter().filter_map(|layer| layer.window).max().unwrap_or(0),
            windowed_share: windowed / position(&|heads, _| heads),
            // It is read, and written.
            state_rows: 2.0 * rows_per_state,
        };

        let mut draft_costs = DraftCosts { save_rows: rows_per_state as f32, ..DraftCosts::default() };
        for op in &program.ops {
            if let Op::Experts { experts, .. } = op {
                draft_costs.expert_share += (weights_of_row(op) as f64 / weights) as f32;
                draft_costs.expert_miss = 1.0 - experts.chosen as f32 / experts.count as f32;
            }
        }
        let snapshot_interval = target.state_pages(program).next_power_of_two().max(SNAPSHOT_INTERVAL_MIN);
        Self { saturating_rows, shared_chunk_divisor, row_costs, draft_costs, snapshot_interval }
    }

    /// How many rows take as long as reading the weights adds to a step. Some of the reading hides behind the
    /// arithmetic, so half is the cautious figure.
    pub fn weight_rows(&self) -> f32 {
        (self.saturating_rows / 2) as f32
    }
}

/// Those that one row is multiplied by.
pub fn weights_of(program: &Program) -> usize {
    program.ops.iter().map(weights_of_row).sum()
}

fn weights_of_row(op: &Op) -> usize {
    let size = |matrix: &Matrix| matrix.out_features * matrix.in_features * (1 + usize::from(matrix.is_gated()));
    match op {
        Op::Project { matrix, .. } | Op::ProjectPart { matrix, .. } | Op::ProjectAdd { matrix, .. } => size(matrix),
        Op::Experts { experts, .. } => experts.chosen * (size(&experts.up) + size(&experts.down)),
        _ => 0,
    }
}
