//! A program, run plainly in `f64`.

use std::collections::HashMap;

use super::model::Model;
use crate::{Activation, Attention, DeltaNet, Experts, KvLayer, Matrix, Op, Vector};

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The result for each row of `qkv`. `stored` has the rows of the op that stored the keys and values, and that op.
pub fn attend(
    model: &Model,
    attention: &Attention,
    qkv: &[Vec<f64>],
    stored: (&[Vec<f64>], &Attention),
) -> Vec<Vec<f64>> {
    let (program, (kv, storer)) = (&model.program, stored);
    let KvLayer { kv_heads, head_dim, window, .. } = program.kv_layers[attention.kv_layer];
    let head = |row: &[f64], index: usize| row[index * head_dim..][..head_dim].to_vec();
    let prepare = |op: &Attention, mut head: Vec<f64>, position: usize, is_key: bool| {
        if let Some(norm) = op.head_norm {
            head = rms_norm(model, &head, if is_key { &norm.key_scale } else { &norm.query_scale }, norm.epsilon);
        }
        let rope = &program.ropes[op.rope];
        for (i, &frequency) in rope.frequencies.iter().enumerate() {
            let ((sin, cos), j) = ((position as f64 * f64::from(frequency)).sin_cos(), i + rope.frequencies.len());
            let turned = [head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin];
            [head[i], head[j]] = turned.map(|value| value * f64::from(rope.factor));
        }
        head
    };
    let mut results = vec![Vec::new(); qkv.len()];
    for index in 0..attention.heads {
        let key_index = storer.heads + index / (attention.heads / kv_heads);
        let keys: Vec<_> = (0..kv.len()).map(|row| prepare(storer, head(&kv[row], key_index), row, true)).collect();
        let mut values: Vec<_> = kv.iter().map(|row| head(row, key_index + kv_heads)).collect();
        if let Some(norm) = storer.head_norm.filter(|norm| norm.normalizes_values) {
            values = values.iter().map(|value| unit_rms(value, norm.epsilon)).collect();
        }
        for (row, result) in results.iter_mut().enumerate() {
            let query = prepare(attention, head(&qkv[row], index), row, false);
            let sees = |past| !program.is_causal || past <= row && window.is_none_or(|window| row - past < window);
            let weigh = |past: usize| {
                let score = dot(&query, &keys[past]) * f64::from(attention.scale);
                attention.soft_cap.map_or(score, |cap| soft_cap(score, cap)).exp()
            };
            let weights: Vec<f64> = (0..kv.len()).map(|past| if sees(past) { weigh(past) } else { 0.0 }).collect();
            let sink = attention.sinks.map_or(0.0, |sinks| model.plain[&sinks.offset][index].exp());
            let total = weights.iter().sum::<f64>() + sink;
            let gate_index = attention.heads + 2 * kv_heads * usize::from(attention.stores_kv) + index;
            result.extend((0..head_dim).map(|i| {
                let gate = if attention.is_gated { sigmoid(qkv[row][gate_index * head_dim + i]) } else { 1.0 };
                weights.iter().zip(&values).map(|(weight, value)| weight * value[i]).sum::<f64>() / total * gate
            }));
        }
    }
    results
}

fn mix_experts(model: &Model, experts: &Experts, row: &[f64], logits: &[f64]) -> Vec<f64> {
    let mut ids = Vec::from_iter(0..experts.count);
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let chosen = &ids[..experts.chosen];
    let total: f64 = if experts.normalizes { chosen } else { &ids }.iter().map(|&id| logits[id].exp()).sum();
    chosen.iter().fold(vec![0.0; experts.down.out_features], |sum, &id| {
        let [up, down] = [experts.up, experts.down].map(|first| model.target.expert(&first, id));
        let weight = logits[id].exp() / total * experts.scales.map_or(1.0, |scales| model.plain[&scales.offset][id]);
        add(&sum, &times(&project(model, &down, &project(model, &up, row)), weight))
    })
}

fn delta_net(model: &Model, net: &DeltaNet, qkvz: &[Vec<f64>], ba: &[Vec<f64>]) -> Vec<Vec<f64>> {
    let DeltaNet { key_heads, value_heads, key_dim, value_dim, taps, .. } = *net;
    let [convolution, decay, decay_bias] =
        [net.convolution, net.decay, net.decay_bias].map(|v| &model.plain[&v.offset]);
    let (keys, channels) = (key_heads * key_dim, 2 * key_heads * key_dim + value_heads * value_dim);
    let unit = |head: &[f64]| times(head, (dot(head, head) + 1e-6).sqrt().recip());
    // By head, then by the value's dimension.
    let mut states = vec![vec![vec![0.0; key_dim]; value_dim]; value_heads];
    let mut results = vec![Vec::new(); qkvz.len()];
    for (row, result) in results.iter_mut().enumerate() {
        let convolve = |channel: usize| {
            let product = |back: usize| qkvz[row - back][channel] * convolution[channel * taps + taps - 1 - back];
            silu((0..taps.min(row + 1)).map(product).sum())
        };
        let mixed: Vec<f64> = (0..channels).map(convolve).collect();
        for (head, state) in states.iter_mut().enumerate() {
            let first = head / (value_heads / key_heads) * key_dim;
            let (query, key) = (unit(&mixed[first..][..key_dim]), unit(&mixed[keys + first..][..key_dim]));
            let kept = (decay[head] * (ba[row][value_heads + head] + decay_bias[head]).exp().ln_1p()).exp();
            let mut read = Vec::new();
            for (column, value) in state.iter_mut().zip(&mixed[2 * keys + head * value_dim..]) {
                *column = times(column, kept);
                *column = add(column, &times(&key, sigmoid(ba[row][head]) * (value - dot(&key, column))));
                read.push(dot(&query, column) / (key_dim as f64).sqrt());
            }
            let gates = &qkvz[row][channels + head * value_dim..];
            result.extend(rms_norm(model, &read, &net.scale, net.epsilon).iter().zip(gates).map(|(x, &z)| x * silu(z)));
        }
    }
    results
}

fn weights<'a>(model: &'a Model, matrix: &Matrix, output: usize) -> &'a [f64] {
    &model.plain[&matrix.offset][output * matrix.in_features..][..matrix.in_features]
}

pub fn project(model: &Model, matrix: &Matrix, row: &[f64]) -> Vec<f64> {
    let product = |output| dot(row, weights(model, matrix, output)) + bias(model, matrix, output);
    let output = |output| {
        let (sum, up) = (product(output), || product(matrix.out_features + output));
        let activated = match matrix.activation {
            Activation::None => sum,
            Activation::Gelu => sum * normal_distribution(sum),
            Activation::GeluTanh => gelu_tanh(sum),
            Activation::Sigmoid => sigmoid(sum),
            Activation::Silu => silu(sum),
            Activation::SwiGlu => silu(sum) * up(),
            Activation::GeGlu => gelu_tanh(sum) * up(),
            Activation::ClampedSwiGlu { alpha, limit } => {
                let (gate, limit) = (sum.min(limit.into()), f64::from(limit));
                gate * sigmoid(f64::from(alpha) * gate) * (up().clamp(-limit, limit) + 1.0)
            }
        };
        activated * f64::from(matrix.factor)
    };
    (0..matrix.out_features).map(output).collect()
}

fn add(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn times(row: &[f64], factor: f64) -> Vec<f64> {
    row.iter().map(|x| x * factor).collect()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

fn gelu_tanh(x: f64) -> f64 {
    x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

fn soft_cap(x: f64, cap: f32) -> f64 {
    f64::from(cap) * (x / f64::from(cap)).tanh()
}

fn bias(model: &Model, matrix: &Matrix, index: usize) -> f64 {
    matrix.bias.map_or(0.0, |bias| model.plain[&bias.offset][index])
}

/// By the midpoint rule.
fn normal_distribution(x: f64) -> f64 {
    let density = |step: i32| (-((f64::from(step) + 0.5) * x / 100.0).powi(2) / 2.0).exp();
    0.5 + (0..100).map(density).sum::<f64>() * x / 100.0 / std::f64::consts::TAU.sqrt()
}

fn unit_rms(row: &[f64], epsilon: f32) -> Vec<f64> {
    times(row, (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt().recip())
}

fn rms_norm(model: &Model, row: &[f64], scale: &Vector, epsilon: f32) -> Vec<f64> {
    let pieces = row.chunks(scale.len).flat_map(|piece| unit_rms(piece, epsilon));
    pieces.zip(model.plain[&scale.offset].iter().cycle()).map(|(x, scale)| x * scale).collect()
}

/// The log-probabilities after each token.
pub fn reference(model: &Model, tokens: &[u32]) -> Vec<Vec<f64>> {
    let normalize = |logits: &Vec<f64>| {
        let log_total = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        logits.iter().map(|logit| logit - log_total).collect()
    };
    results(model, tokens).iter().map(normalize).collect()
}

pub fn results(model: &Model, tokens: &[u32]) -> Vec<Vec<f64>> {
    let mut buffers: Vec<Vec<Vec<f64>>> = vec![vec![Vec::new(); tokens.len()]; model.program.widths.len()];
    let mut stored = HashMap::new();
    for op in &model.program.ops {
        let each = |result: &dyn Fn(usize) -> Vec<f64>| (0..tokens.len()).map(result).collect::<Vec<_>>();
        let (to, rows) = match op {
            Op::Embed { table, to } => {
                (to, each(&|row| times(weights(model, table, tokens[row] as usize), table.factor.into())))
            }
            Op::AddPosition { table, first, to } => {
                let shift: Vec<_> = (0..table.in_features).map(|i| bias(model, table, i)).collect();
                (to, each(&|row| add(&add(&buffers[to.0][row], weights(model, table, first + row)), &shift)))
            }
            Op::Norm { from, scale, epsilon, to } => {
                (to, each(&|row| rms_norm(model, &buffers[from.0][row], scale, *epsilon)))
            }
            Op::NormAdd { from, scale, epsilon, to } => {
                (to, each(&|row| add(&buffers[to.0][row], &rms_norm(model, &buffers[from.0][row], scale, *epsilon))))
            }
            Op::LayerNorm { buffer, scale, shift, epsilon } => {
                let normalize = |row: &Vec<f64>| {
                    let centred: Vec<_> = row.iter().map(|x| x - row.iter().sum::<f64>() / row.len() as f64).collect();
                    add(&rms_norm(model, &centred, scale, *epsilon), &model.plain[&shift.offset])
                };
                (buffer, buffers[buffer.0].iter().map(normalize).collect())
            }
            Op::Project { from, matrix, to } => (to, each(&|row| project(model, matrix, &buffers[from.0][row]))),
            Op::ProjectPart { from, matrix, first_column, to } => {
                let part = |row: usize| project(model, matrix, &buffers[from.0][row]);
                (to, each(&|row| [&buffers[to.0][row][..*first_column], &part(row)[..]].concat()))
            }
            Op::ProjectAdd { from, matrix, to } => {
                (to, each(&|row| add(&buffers[to.0][row], &project(model, matrix, &buffers[from.0][row]))))
            }
            Op::Scale { buffer, by } => {
                (buffer, each(&|row| times(&buffers[buffer.0][row], model.plain[&by.offset][0])))
            }
            Op::Multiply { buffer, by, first_column } => {
                let factors = |row: usize| buffers[by.0][row][*first_column..].iter().cycle();
                (buffer, each(&|row| buffers[buffer.0][row].iter().zip(factors(row)).map(|(a, b)| a * b).collect()))
            }
            Op::SoftCap { buffer, cap } => {
                (buffer, each(&|row| buffers[buffer.0][row].iter().map(|&x| soft_cap(x, *cap)).collect()))
            }
            Op::Attend { qkv, attention, to } => {
                let (kv, storer) = stored.entry(attention.kv_layer).or_insert((buffers[qkv.0].clone(), attention));
                (to, attend(model, attention, &buffers[qkv.0], (kv, storer)))
            }
            Op::Experts { from, router, experts, to } => {
                let mixed = |row: usize| mix_experts(model, experts, &buffers[from.0][row], &buffers[router.0][row]);
                (to, each(&|row| add(&buffers[to.0][row], &mixed(row))))
            }
            Op::DeltaNet { qkvz, ba, net, to } => (to, delta_net(model, net, &buffers[qkvz.0], &buffers[ba.0])),
            Op::KeepOutputRows { .. } => continue,
        };
        buffers[to.0] = rows;
    }
    buffers.swap_remove(model.program.result.0)
}
