//! A program, run plainly in `f64`.

use super::model::Model;
use crate::{Attention, Matrix, Op, Program};

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn reference_attention(program: &Program, qkv: &[Vec<f64>], row: usize) -> Vec<f64> {
    let Attention { heads, kv_heads, head_dim, .. } = program.attention;
    let head = |row: usize, index: usize| &qkv[row][index * head_dim..][..head_dim];
    let rotated = |row: usize, index: usize| -> Vec<f64> {
        let (head, half) = (head(row, index), head_dim / 2);
        let turn = |i: usize| {
            let (sin, cos) = (row as f64 * f64::from(program.rope_frequencies[i % half])).sin_cos();
            head[i] * cos + if i < half { -head[i + half] * sin } else { head[i - half] * sin }
        };
        (0..head_dim).map(turn).collect()
    };
    let attend = |index: usize| {
        let (query, kv_head) = (rotated(row, index), index / (heads / kv_heads));
        let weigh = |past| (dot(&query, &rotated(past, heads + kv_head)) / (head_dim as f64).sqrt()).exp();
        let weights: Vec<f64> = (0..=row).map(weigh).collect();
        let value = move |past: usize, i: usize| head(past, heads + kv_heads + kv_head)[i];
        (0..head_dim).map(move |i| {
            (0..=row).map(|past| weights[past] * value(past, i)).sum::<f64>() / weights.iter().sum::<f64>()
        })
    };
    (0..heads).flat_map(attend).collect()
}

fn weights<'a>(model: &'a Model, matrix: &Matrix, output: usize) -> &'a [f64] {
    &model.plain[&matrix.offset][output * matrix.depth..][..matrix.depth]
}

pub fn project(model: &Model, matrix: &Matrix, row: &[f64]) -> Vec<f64> {
    let output = |output| match dot(row, weights(model, matrix, output)) {
        gate if matrix.gated => {
            gate / (1.0 + (-gate).exp()) * dot(row, weights(model, matrix, matrix.outputs + output))
        }
        sum => sum,
    };
    (0..matrix.outputs).map(output).collect()
}

/// The log-probabilities after each token.
pub fn reference(model: &Model, tokens: &[u32]) -> Vec<Vec<f64>> {
    let mut buffers: Vec<Vec<Vec<f64>>> = vec![vec![Vec::new(); tokens.len()]; model.program.widths.len()];
    for op in &model.program.ops {
        for (row, &token) in tokens.iter().enumerate() {
            let (to, values) = match op {
                Op::Embed { table, to } => (to, weights(model, table, token as usize).to_vec()),
                Op::Norm { from, scale, epsilon, to } => {
                    let row = &buffers[from.0][row];
                    let rms = (dot(row, row) / row.len() as f64 + f64::from(*epsilon)).sqrt();
                    (to, row.iter().zip(&model.plain[&scale.offset]).map(|(x, scale)| x / rms * scale).collect())
                }
                Op::Project { from, matrix, to } => (to, project(model, matrix, &buffers[from.0][row])),
                Op::ProjectAdd { from, matrix, to } => {
                    let product = project(model, matrix, &buffers[from.0][row]);
                    (to, product.iter().zip(&buffers[to.0][row]).map(|(a, b)| a + b).collect())
                }
                Op::Attend { qkv, to, .. } => (to, reference_attention(&model.program, &buffers[qkv.0], row)),
                Op::KeepOutputRows { .. } => continue,
            };
            buffers[to.0][row] = values;
        }
    }
    let normalize = |logits: &Vec<f64>| {
        let log_total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        logits.iter().map(|logit| logit - log_total).collect()
    };
    buffers[model.program.logits.0].iter().map(normalize).collect()
}
