//! What other tenants may add to a step of the quietest one.
//!
//! Every stream in a step waits for all of its rows. So the tenant that asks least for its weight gets all that it
//! asks, and the others together get their weights' worth of that, or else the few rows that cost next to no time.
//! Tenants that are equally busy leave each other everything.

use crate::sequence::{GrammarState, Sequence};

/// Steps stay short for this many after a quiet tenant's last, since its next request must wait for the one under way.
pub const QUIET_STEPS_KEPT: u64 = 128;
/// In rows: ranking the whole vocabulary for log-probabilities, or masking it for a grammar.
const VOCABULARY_PASS_ROWS: f64 = 0.25;

/// The time of a step, in rows at the start of a sequence.
#[derive(Clone, Copy, Default)]
pub struct RowCosts {
    /// A step with this many takes about twice as long as one with a single row, at most.
    pub cheap_rows: usize,
    /// Attending to this many positions takes as long as one more row.
    pub positions_per_row: f64,
    /// The same for a row that is its sequence's only one.
    pub positions_per_decode: f64,
    /// This share of the attention sees no more positions than `window`.
    pub windowed_share: f64,
    pub window: usize,
    /// What a stream's recurrent state adds to its row.
    pub state_rows: f64,
}

pub struct Headroom {
    /// The quietest tenant's account, which these limits do not apply to.
    pub quietest: usize,
    costs: RowCosts,
    rows_left: f64,
    /// In the units of the tenants' counters, before weights.
    service_left: f64,
}

impl RowCosts {
    fn row_of(self, sequence: &Sequence) -> f64 {
        let has_outputs = sequence.uncached() == 1 || sequence.is_scoring();
        let passes = [sequence.request.logprobs.is_some(), !matches!(sequence.grammar, GrammarState::Unconstrained)];
        let passes = passes.into_iter().filter(|&is_needed| is_needed && has_outputs).count();
        let (positions, state_rows) = match sequence.uncached() {
            1 => (self.positions_per_decode, self.state_rows),
            _ => (self.positions_per_row, 0.0),
        };
        let seen = sequence.cached as f64 - sequence.cached.saturating_sub(self.window) as f64 * self.windowed_share;
        // Whole rows only, since a short context's attention is part of every row.
        1.0 + (seen / positions + state_rows).floor() + passes as f64 * VOCABULARY_PASS_ROWS
    }
}

impl Headroom {
    /// `service` is what the others' weights entitle them to in this step.
    pub fn new(quietest: usize, service: f64, costs: RowCosts) -> Self {
        Self { quietest, costs, rows_left: (costs.cheap_rows - 1) as f64, service_left: service }
    }

    /// So many rows, for all tenants together.
    pub fn of_rows(rows: usize, costs: RowCosts) -> Self {
        Self { quietest: usize::MAX, costs, rows_left: rows as f64, service_left: 0.0 }
    }

    /// How many more of a sequence's tokens fit, if each counts as `token_cost`.
    pub fn tokens_for(&self, sequence: &Sequence, token_cost: f64) -> usize {
        if sequence.account == self.quietest {
            return usize::MAX;
        }
        (self.rows_left / self.costs.row_of(sequence)).max((self.service_left / token_cost).ceil()) as usize
    }

    pub fn spend(&mut self, sequence: &Sequence, tokens: usize, token_cost: f64) {
        if sequence.account != self.quietest {
            self.rows_left -= tokens as f64 * self.costs.row_of(sequence);
            self.service_left -= tokens as f64 * token_cost;
        }
    }
}
