//! A model of Llama 3.1 8B's shapes with random weights, ready in a fraction of a second.

use half::{bf16, f16};
use standfast_device::cuda::timing::Part;
use standfast_device::cuda::{Allocator, Cuda, CudaError, GpuMemory, KvRange};
use standfast_device::*;

#[derive(Clone, Copy)]
pub struct Shape {
    pub hidden: usize,
    pub inner: usize,
    pub vocabulary: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

pub const LLAMA_8B: Shape =
    Shape { hidden: 4096, inner: 14336, vocabulary: 128_256, layers: 32, heads: 32, kv_heads: 8, head_dim: 128 };

pub const LLAMA_1B: Shape =
    Shape { hidden: 2048, inner: 8192, vocabulary: 128_256, layers: 16, heads: 32, kv_heads: 8, head_dim: 64 };

pub const TINY: Shape =
    Shape { hidden: 64, inner: 192, vocabulary: 256, layers: 2, heads: 2, kv_heads: 1, head_dim: 32 };

impl Shape {
    pub fn with_layers(self, layers: usize) -> Self {
        Self { layers: layers.min(self.layers), ..self }
    }

    /// Each one's name, output and input features.
    pub fn matrices(self) -> [(&'static str, usize, usize); 5] {
        let Self { hidden, inner, vocabulary, heads, kv_heads, head_dim, .. } = self;
        [
            ("qkv", (heads + 2 * kv_heads) * head_dim, hidden),
            ("out", hidden, heads * head_dim),
            ("gate_up", inner, hidden),
            ("down", hidden, inner),
            ("head", vocabulary, hidden),
        ]
    }

    pub fn parts(self) -> [(&'static str, Part); 5] {
        self.matrices().map(|(name, outputs, in_features)| (name, Part::Matmuls { outputs, in_features }))
    }

    /// No rows are dropped, so that every layer does the same work. Also gives the bytes of the weights.
    fn program(self, format: Format, has_head: bool) -> (Program, usize) {
        let [stream, normed, qkv, attended, inner, logits] = std::array::from_fn(Buffer);
        let norm = Op::Norm { from: stream, scale: Vector { offset: 0, len: self.hidden }, epsilon: 1e-5, to: normed };
        let mut end = self.weights_start();
        let mut matrix = |index: usize| {
            let (name, outputs, in_features) = self.matrices()[index];
            let activation = if name == "gate_up" { Activation::SwiGlu } else { Activation::None };
            let outputs = if name == "head" && !has_head { TINY.vocabulary } else { outputs };
            let matrix =
                Matrix { offset: end, out_features: outputs, in_features, format, bias: None, activation, factor: 1.0 };
            end += Target::Cuda.packed_bytes(&matrix);
            matrix
        };
        let table = matrix(4);
        let mut ops = vec![Op::Embed { table, to: stream }];
        for kv_layer in 0..self.layers {
            let attention = Attention {
                kv_layer,
                stores_kv: true,
                heads: self.heads,
                rope: 0,
                head_norm: None,
                scale: (self.head_dim as f32).sqrt().recip(),
                soft_cap: None,
                sinks: None,
                is_gated: false,
            };
            ops.extend([
                norm,
                Op::Project { from: normed, matrix: matrix(0), to: qkv },
                Op::Attend { qkv, attention, to: attended },
                Op::ProjectAdd { from: attended, matrix: matrix(1), to: stream },
                norm,
                Op::Project { from: normed, matrix: matrix(2), to: inner },
                Op::ProjectAdd { from: inner, matrix: matrix(3), to: stream },
            ]);
        }
        ops.extend([norm, Op::Project { from: normed, matrix: table, to: logits }]);
        let [(_, qkv_width, _), (_, _, attended_width), ..] = self.matrices();
        let widths = vec![self.hidden, self.hidden, qkv_width, attended_width, self.inner, table.out_features];
        let frequencies = (0..self.head_dim as i32 / 2).map(|pair| 0.8f32.powi(pair)).collect();
        let kv_layers =
            vec![
                KvLayer { kv_heads: self.kv_heads, head_dim: self.head_dim, window: None, format: KvFormat::Bits16 };
                self.layers
            ];
        let ropes = vec![Rope { frequencies, factor: 1.0 }];
        (Program { ops, widths, result: logits, is_causal: true, kv_layers, ropes, draft: None, hidden: None }, end)
    }

    fn weights_start(self) -> usize {
        self.hidden * size_of::<f32>()
    }
}

pub struct Model {
    pub gpu: Cuda,
    pages: Vec<u32>,
    tokens: Vec<u32>,
}

impl Model {
    /// Without `has_head` its vocabulary is tiny, so that a step's time is that of its layers.
    pub fn open(
        shape: Shape,
        format: Format,
        has_head: bool,
        rows: usize,
        kv_tokens: usize,
    ) -> Result<Self, CudaError> {
        let ((program, bytes), mut rng) = (shape.program(format, has_head), fastrand::Rng::with_seed(1));
        let (allocator, page_count) = (Allocator::open()?, kv_tokens.div_ceil(PAGE_TOKENS));
        let (weights, kv) =
            (allocator.create(bytes)?, allocator.create(page_count * Target::Cuda.page_bytes(&program))?);
        let capacity = Capacity { rows, sequences: rows.min(256), context: kv_tokens, adjustments: 0 };
        let (gpu, range) = Cuda::open(program, capacity, &weights, kv.bytes, None)?;
        gpu.fill(&weights, 0..shape.weights_start(), bytemuck::cast_slice(&[1.0f32]))?;
        gpu.fill(&weights, shape.weights_start()..bytes, &random_weights(format, &mut rng))?;
        fill_pages(&gpu, range, kv, &mut rng)?;
        let mut pages = Vec::from_iter(0..page_count as u32);
        rng.shuffle(&mut pages);
        Ok(Self { gpu, pages, tokens: (0..rows).map(|_| rng.u32(..TINY.vocabulary as u32)).collect() })
    }

    /// In microseconds, for each of the part's launches or for all of a step. Each sequence has `tokens` new ones, the
    /// last of `context`.
    pub fn time(
        &mut self,
        part: Part,
        [sequences, tokens, context]: [usize; 3],
        budget_ms: u64,
    ) -> Result<f64, CudaError> {
        let tables = self.tokens.chunks(tokens).zip(self.pages.chunks_exact(context.div_ceil(PAGE_TOKENS)));
        let spans: Vec<_> = tables
            .take(sequences)
            .map(|(new, pages)| Span { tokens: new, start: context - tokens, pages, ..Span::default() })
            .collect();
        assert_eq!(spans.len(), sequences, "the model has too few pages");
        let output =
            |index| Output { row: (index + 1) * tokens - 1, pick: Pick::Sample(SamplingInput::GREEDY), logprobs: None };
        let batch = Batch { spans, outputs: (0..sequences).map(output).collect() };
        let (time, launches) = self.gpu.time(&batch, part, std::time::Duration::from_millis(budget_ms))?;
        Ok(time.as_secs_f64() * 1e6 / if part == Part::All { 1.0 } else { launches as f64 })
    }
}

/// Zeros would flatter the GPU, which draws less power for them. Levels and their scales get the same small numbers.
fn random_weights(format: Format, rng: &mut fastrand::Rng) -> Vec<u16> {
    let weight = |_| match format.quantized_bits() {
        None => bf16::from_f32((rng.f32() - 0.5) / 20.0).to_bits(),
        Some(_) => f16::from_f32((rng.f32() - 0.5) / 200.0).to_bits(),
    };
    (0..1_000_003).map(weight).collect()
}

fn fill_pages(gpu: &Cuda, mut range: KvRange, kv: GpuMemory, rng: &mut fastrand::Rng) -> Result<(), CudaError> {
    let values: Vec<_> = (0..1_000_003).map(|_| f16::from_f32(2.0 * rng.f32() - 1.0).to_bits()).collect();
    gpu.fill(&kv, 0..kv.bytes, &values)?;
    range.map(&[(0, kv)])
}
