//! Which of a real model's ops the tiny one keeps.

use std::collections::HashSet;
use std::mem::discriminant;

use standfast_device::{Buffer, Matrix, Op, Program};

/// Cuts the ops into sublayers, and keeps the last one and those with an op of a kind not kept before.
pub fn distinct_sublayers(real: &Program) -> Vec<Op> {
    let stream = real.ops.iter().rev().find_map(|op| if let Op::Norm { from, .. } = op { Some(*from) } else { None });
    let is_cut = |op: &Op, next: &Op| match (op, next) {
        (Op::LayerNorm { .. }, _) => true,
        (_, Op::Norm { from, .. }) => Some(*from) == stream && added_to(op) == stream,
        _ => false,
    };
    let pieces: Vec<_> = real.ops.chunk_by(|op, next| !is_cut(op, next)).collect();
    let (mut seen, mut kept) = (HashSet::new(), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        let known = seen.len();
        seen.extend(piece.iter().map(|op| (discriminant(op), details(real, op))));
        if seen.len() > known || index + 1 == pieces.len() {
            kept.extend_from_slice(piece);
        }
    }
    kept
}

/// For an op that can end a sublayer.
fn added_to(op: &Op) -> Option<Buffer> {
    match *op {
        Op::ProjectAdd { to, .. } | Op::NormAdd { to, .. } | Op::Experts { to, .. } | Op::Scale { buffer: to, .. } => {
            Some(to)
        }
        _ => None,
    }
}

/// All that may lead an op to another kernel, or to another branch of one.
fn details(real: &Program, op: &Op) -> String {
    let of = |matrix: &Matrix| (matrix.format, matrix.activation, matrix.bias.is_some());
    match op {
        Op::Project { matrix, .. } | Op::ProjectPart { matrix, .. } | Op::ProjectAdd { matrix, .. } => {
            format!("{:?}", of(matrix))
        }
        Op::Experts { experts, .. } => format!("{:?}", [&experts.up, &experts.down].map(of)),
        Op::Attend { attention, .. } => {
            let options = [attention.head_norm.is_some(), attention.soft_cap.is_some(), attention.sinks.is_some()];
            let layer = real.kv_layers[attention.kv_layer];
            format!("{:?}", (layer, attention.heads, attention.rope, attention.stores_kv, attention.is_gated, options))
        }
        _ => String::new(),
    }
}
