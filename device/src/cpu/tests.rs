//! Every path against a plain `f64` interpreter, and invariant 4 on every path.

use half::{bf16, f16};
use standfast_ipc::Draft;

use super::simd::Portable;
use super::*;
use crate::{Attention, Format, Matrix, Output, Pick, Span, Vector};

const VOCABULARY: usize = 75;
const PAGES_PER_SEQUENCE: u32 = 4;

/// A random model, with its weights both packed and plain.
struct Model {
    program: Program,
    weights: Arc<SealedBytes>,
    /// By offset in the image.
    plain: std::collections::HashMap<usize, Vec<f64>>,
}

fn model(format: Format, hidden: usize, heads: usize, kv_heads: usize, head_dim: usize) -> Model {
    let mut rng = fastrand::Rng::with_seed(7);
    let mut image = Draft::create("test", 4 << 20).unwrap();
    let mut plain = std::collections::HashMap::new();
    let scale = Vector { offset: 0, len: hidden };
    let values: Vec<f32> = (0..hidden).map(|_| 0.5 + rng.f32()).collect();
    image.bytes_mut()[..4 * hidden].copy_from_slice(bytemuck::cast_slice(&values));
    plain.insert(0, values.into_iter().map(f64::from).collect());
    let mut offset = 4096;
    let mut matrix = |outputs: usize, depth: usize, gated| {
        let matrix = Matrix { offset, outputs, depth, format, gated };
        offset += packed_bytes(&matrix);
        let random = |_| match ((rng.f32() - 0.5) * 4.0 / (depth as f32).sqrt(), format) {
            (value, Format::Bf16) => (bf16::from_f32(value).to_bits(), bf16::from_f32(value).to_f64()),
            (value, Format::F16) => (f16::from_f32(value).to_bits(), f16::from_f32(value).to_f64()),
        };
        let (bits, values): (Vec<_>, _) = (0..2 * outputs * depth).map(random).unzip();
        plain.insert(matrix.offset, values);
        let read = |output: usize, row: &mut [u16]| {
            row.copy_from_slice(&bits[output * depth..][..depth]);
            Ok::<_, ()>(())
        };
        pack(&matrix, image.bytes_mut(), read).unwrap();
        matrix
    };

    let widths = vec![hidden, hidden, (heads + 2 * kv_heads) * head_dim, heads * head_dim, hidden + 7, VOCABULARY];
    let [stream, normed, qkv, attended, inner, logits] = std::array::from_fn(Buffer);
    let norm = Op::Norm { from: stream, scale, epsilon: 1e-5, to: normed };
    let table = matrix(VOCABULARY, hidden, false);
    let mut ops = vec![Op::Embed { table, to: stream }];
    for layer in 0..2 {
        ops.extend([norm, Op::Project { from: normed, matrix: matrix(widths[2], hidden, false), to: qkv }]);
        ops.push(Op::Attend { layer, qkv, to: attended });
        ops.extend((layer == 1).then_some(Op::KeepOutputRows { buffers: [stream, attended] }));
        ops.push(Op::ProjectAdd { from: attended, matrix: matrix(hidden, widths[3], false), to: stream });
        ops.extend([norm, Op::Project { from: normed, matrix: matrix(widths[4], hidden, true), to: inner }]);
        ops.push(Op::ProjectAdd { from: inner, matrix: matrix(hidden, widths[4], false), to: stream });
    }
    ops.extend([norm, Op::Project { from: normed, matrix: table, to: logits }]);
    let attention = Attention { layers: 2, heads, kv_heads, head_dim };
    let rope_frequencies = (0..head_dim / 2).map(|i| 0.7f32.powi(i as i32)).collect();
    let weights = Arc::new(SealedBytes::map(&image.seal().unwrap()).unwrap());
    Model { program: Program { ops, widths, logits, attention, rope_frequencies }, weights, plain }
}

fn models() -> impl Iterator<Item = Model> {
    let shapes = [(64, 4, 2, 32), (45, 3, 3, 18), (70, 7, 1, 80)];
    [Format::Bf16, Format::F16].into_iter().flat_map(move |format| shapes.map(|s| model(format, s.0, s.1, s.2, s.3)))
}

fn parts(model: &Model, threads: usize) -> Parts {
    Parts {
        program: model.program.clone(),
        weights: Arc::clone(&model.weights),
        kv: SharedMemory::create("test", 64 * page_bytes(&model.program.attention)).unwrap(),
        threads,
        allowance: Box::new(|| usize::MAX),
    }
}

/// Each path of this processor, and a stand-in with the tiles and rounding of AVX-512.
fn devices(model: &Model, threads: usize) -> Vec<(String, Box<dyn Device>)> {
    let parts = || parts(model, threads);
    let stand_in: Box<dyn Device> = Box::new(Cpu::new(Portable::<true>, parts()).unwrap());
    let real = Kernels::available().into_iter().map(|kernels| (kernels.to_string(), kernels.open(parts()).unwrap()));
    real.chain([("like avx512".into(), stand_in)]).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn reference_attention(program: &Program, qkv: &[Vec<f64>], row: usize) -> Vec<f64> {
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

/// The log-probabilities after each token.
fn reference(model: &Model, tokens: &[u32]) -> Vec<Vec<f64>> {
    let weights =
        |matrix: &Matrix, output: usize| &model.plain[&matrix.offset][output * matrix.depth..][..matrix.depth];
    let project = |matrix: &Matrix, row: &[f64]| -> Vec<f64> {
        let output = |output| match dot(row, weights(matrix, output)) {
            gate if matrix.gated => gate / (1.0 + (-gate).exp()) * dot(row, weights(matrix, matrix.outputs + output)),
            sum => sum,
        };
        (0..matrix.outputs).map(output).collect()
    };
    let mut buffers: Vec<Vec<Vec<f64>>> = vec![vec![Vec::new(); tokens.len()]; model.program.widths.len()];
    for op in &model.program.ops {
        for (row, &token) in tokens.iter().enumerate() {
            let (to, values) = match op {
                Op::Embed { table, to } => (to, weights(table, token as usize).to_vec()),
                Op::Norm { from, scale, epsilon, to } => {
                    let row = &buffers[from.0][row];
                    let rms = (dot(row, row) / row.len() as f64 + f64::from(*epsilon)).sqrt();
                    (to, row.iter().zip(&model.plain[&scale.offset]).map(|(x, scale)| x / rms * scale).collect())
                }
                Op::Project { from, matrix, to } => (to, project(matrix, &buffers[from.0][row])),
                Op::ProjectAdd { from, matrix, to } => {
                    let product = project(matrix, &buffers[from.0][row]);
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

fn random_tokens(rng: &mut fastrand::Rng) -> Vec<u32> {
    (0..rng.usize(40..=100)).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// Feeds the sequences together, on shuffled pages, in spans as long as `span_len` says. `collect` reads the result
/// after each of their tokens.
fn feed<D: Device + ?Sized, T>(
    device: &mut D,
    sequences: &[Vec<u32>],
    rng: &mut fastrand::Rng,
    span_len: impl Fn(&mut fastrand::Rng) -> usize,
    collect: impl Fn(&mut D, &Batch<'_>) -> Vec<T>,
) -> Vec<Vec<T>> {
    let mut pages: Vec<u32> = (0..sequences.len() as u32 * PAGES_PER_SEQUENCE).collect();
    rng.shuffle(&mut pages);
    let mut results: Vec<Vec<T>> = sequences.iter().map(|_| Vec::new()).collect();
    while results.iter().zip(sequences).any(|(results, tokens)| results.len() < tokens.len()) {
        let (mut batch, mut owners) = (Batch::default(), Vec::new());
        for (index, (tokens, pages)) in sequences.iter().zip(pages.chunks(PAGES_PER_SEQUENCE as usize)).enumerate() {
            let start = results[index].len();
            let tokens = &tokens[start..tokens.len().min(start + span_len(rng))];
            owners.extend(tokens.iter().map(|_| index));
            batch.spans.extend((!tokens.is_empty()).then_some(Span { tokens, start, pages }));
        }
        let output = |row| Output { row, pick: Pick::Given(0), logprobs: Some(VOCABULARY) };
        batch.outputs = (0..owners.len()).map(output).collect();
        for (owner, result) in owners.into_iter().zip(collect(device, &batch)) {
            results[owner].push(result);
        }
    }
    results
}

fn logprobs(device: &mut (dyn Device + 'static), batch: &Batch<'_>) -> Vec<Vec<(u32, f32)>> {
    device.run(batch).unwrap().into_iter().map(|chosen| chosen.unwrap().logprobs).collect()
}

#[test]
fn every_path_agrees_with_the_reference() {
    let mut rng = fastrand::Rng::with_seed(1);
    for model in models() {
        let tokens = random_tokens(&mut rng);
        let expected = reference(&model, &tokens);
        for (name, mut device) in devices(&model, 2) {
            // KV is kept in F16 everywhere. The BF16 dot product also rounds its inputs to eight bits.
            let tolerance = if name.contains("avx512") { 0.1 } else { 0.01 };
            let results = feed(&mut *device, std::slice::from_ref(&tokens), &mut rng, |_| 29, logprobs);
            for (actual, expected) in results[0].iter().zip(&expected) {
                assert_eq!(actual.len(), 1 + VOCABULARY);
                for &(token, logprob) in actual {
                    let error = (f64::from(logprob) - expected[token as usize]).abs();
                    assert!(error < tolerance, "{name} is off by {error} with {:?}", model.program.attention);
                }
            }
        }
    }
}

fn check_same_bits<S: Simd>(simd: S) {
    let logit_bits = |cpu: &mut Cpu<S>, batch: &Batch<'_>| -> Vec<Vec<u32>> {
        cpu.claim_pages(batch).unwrap();
        cpu.forward(batch);
        let logits = &cpu.buffers[cpu.program.logits.0];
        assert!(batch.outputs.is_empty() || logits.values().iter().all(|logit| logit.is_finite()));
        (0..batch.outputs.len()).map(|row| bytemuck::cast_slice(&logits.row(row)[..VOCABULARY]).to_vec()).collect()
    };
    let mut rng = fastrand::Rng::with_seed(2);
    for model in models() {
        let open = |threads| Cpu::new(simd, parts(&model, threads)).unwrap();
        let sequences: Vec<_> = (0..5).map(|_| random_tokens(&mut rng)).collect();
        let alone = sequences.chunks(1).flat_map(|sequence| feed(&mut open(1), sequence, &mut rng, |_| 1, logit_bits));
        let alone: Vec<_> = alone.collect();
        for threads in [1, 2, 3, 5] {
            // One device for all rounds, so that its pages and buffers hold what earlier rounds left.
            let mut cpu = open(threads);
            for longest in [1, 3, 14, 50, 400] {
                let together = feed(&mut cpu, &sequences, &mut rng, |rng| rng.usize(..=longest), logit_bits);
                assert!(together == alone, "{threads} threads, spans of up to {longest}");
            }
        }
    }
}

#[test]
fn logits_have_the_same_bits_in_any_batch_with_any_chunks_and_threads() {
    check_same_bits(Portable::<false>);
    check_same_bits(Portable::<true>);
    #[cfg(target_arch = "x86_64")]
    {
        simd::Avx2::detect().into_iter().for_each(check_same_bits);
        simd::Avx512::detect().into_iter().for_each(check_same_bits);
    }
}
