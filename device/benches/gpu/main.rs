//! Times the CUDA kernels on the first GPU, and prints a line of JSON for each figure. See `docs/design/kernels.md`.
//!
//! `gpu kernels|steps|sweep [--tiny] [--portable] [--1b] [bf16] [q8_0] [q4_0] [q4_k] [q6_k] [fp8]`

mod model;
mod sweep;

use serde_json::json;
use standfast_device::Format;
use standfast_device::cuda::CudaError;
use standfast_device::cuda::timing::Part;

use self::model::{LLAMA_1B, LLAMA_8B, Model, Shape, TINY};

struct Bench {
    shape: Shape,
    /// The software driver can run only a few rows.
    is_tiny: bool,
    is_portable: bool,
}

fn main() -> Result<(), CudaError> {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let shape = [("--tiny", TINY), ("--1b", LLAMA_1B)].into_iter().find(|(flag, _)| has(flag));
    let bench = Bench {
        shape: shape.map_or(LLAMA_8B, |(_, shape)| shape),
        is_tiny: has("--tiny"),
        is_portable: has("--portable"),
    };
    let formats = [("bf16", Format::Bf16), ("q8_0", Format::Q8_0), ("q4_0", Format::Q4_0)];
    let on_request = [("q4_k", Format::Q4K), ("q6_k", Format::Q6K), ("fp8", Format::Fp8)];
    let named: Vec<_> = formats.into_iter().chain(on_request).filter(|(name, _)| has(name)).collect();
    for (name, format) in if named.is_empty() { formats.to_vec() } else { named } {
        if has("kernels") {
            bench.matmuls(name, format)?;
        }
        if has("kernels") && format == Format::Bf16 {
            bench.attention()?;
        }
        if has("steps") {
            bench.steps(name, format)?;
        }
        if has("sweep") {
            bench.sweep_matmuls(name, format)?;
        }
        if has("sweep") && format == Format::Bf16 {
            bench.sweep_attention()?;
        }
    }
    Ok(())
}

impl Bench {
    fn open(&self, layers: usize, format: Format, has_head: bool, kv_tokens: usize) -> Result<Model, CudaError> {
        let (rows, kv_tokens) = if self.is_tiny { (64, 4096) } else { (2048, kv_tokens) };
        let mut model = Model::open(self.shape.with_layers(layers), format, has_head, rows, kv_tokens)?;
        if self.is_portable {
            model.gpu.use_portable_kernels()?;
        }
        Ok(model)
    }

    /// Each is a number of sequences, of new tokens in each, and of positions up to the last of those.
    fn cases(&self, real: impl IntoIterator<Item = [usize; 3]>) -> Vec<[usize; 3]> {
        if self.is_tiny { vec![[1, 1, 300], [1, 40, 40]] } else { real.into_iter().collect() }
    }

    /// Eight layers' weights are far more than the L2 cache holds.
    fn matmuls(&self, format_name: &str, format: Format) -> Result<(), CudaError> {
        let mut model = self.open(8, format, true, 2048)?;
        for case @ [_, rows, _] in self.cases([1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048].map(|rows| [1, rows, rows]))
        {
            // This leaves real activations behind.
            model.time(Part::All, case, 0)?;
            for ((name, part), (_, outputs, in_features)) in self.shape.parts().into_iter().zip(self.shape.matrices()) {
                let (us, outputs) = (model.time(part, case, 15)?, outputs << usize::from(name == "gate_up"));
                let tile = model.gpu.picked(part, rows).map(|pick| pick.tile.to_string());
                let line = json!({"kernel": "product", "name": name, "format": format_name, "rows": rows,
                    "outputs": outputs, "depth": in_features, "tile": tile, "us": us});
                println!("{line}");
            }
        }
        Ok(())
    }

    /// With the kernel that rotates and stores the new keys.
    fn attention(&self) -> Result<(), CudaError> {
        let mut model = self.open(16, Format::Bf16, false, 256 << 10)?;
        let Shape { heads, kv_heads, head_dim, .. } = self.shape;
        let decodes = [[1, 1, 1024], [1, 1, 32768], [8, 1, 1024], [64, 1, 1024], [256, 1, 1024]];
        let prompts = [[1, 128, 128], [1, 512, 512], [1, 2048, 2048], [1, 64, 32768], [1, 2048, 16384]];
        for case @ [sequences, tokens, context] in self.cases([decodes, prompts].concat()) {
            model.time(Part::All, case, 0)?;
            let line = json!({"kernel": "attention", "sequences": sequences, "tokens": tokens, "context": context,
                "heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "us": model.time(Part::Attention, case, 15)?});
            println!("{line}");
        }
        Ok(())
    }

    /// Whole steps, with none of the host's work between them.
    fn steps(&self, format_name: &str, format: Format) -> Result<(), CudaError> {
        let decodes = [1, 8, 16, 32, 64, 128, 256].map(|sequences| [sequences, 1, 1000]);
        let prompts = [[1, 512, 512], [1, 2048, 2048]];
        // A prompt's head has one row, so it is left out.
        for (has_head, cases) in [(true, &decodes[..]), (false, &prompts[..])] {
            let mut model = self.open(usize::MAX, format, has_head, if has_head { 256 << 10 } else { 2048 })?;
            for case @ [sequences, tokens, context] in self.cases(cases.iter().copied()) {
                let us = model.time(Part::All, case, 100)?;
                let line = json!({"kernel": "step", "format": format_name, "sequences": sequences, "tokens": tokens,
                    "context": context, "us": us, "tokens_per_s": (sequences * tokens) as f64 * 1e6 / us});
                println!("{line}");
            }
        }
        Ok(())
    }
}
