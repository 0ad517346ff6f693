//! Perplexity as `llama-perplexity` defines it: a text is cut into chunks, and the second half of each is scored.
//!
//! It runs here, over the server's own weights, tokenizer and kernels.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use standfast_device::cpu::{Kernels, Parts};
use standfast_device::{Batch, Output, PAGE_TOKENS, PageGroups, Pick, Span, Target};
use standfast_ipc::{SealedBytes, SharedMemory};
use standfast_loadtest::Server;
use standfast_tokenizer::Tokenizer;

const CHUNK_TOKENS: usize = 512;

pub fn run(server: &Server, threads: usize, text: &Path, chunks: usize) -> Result<()> {
    let tokenizer = Tokenizer::new(&server.shared_memory("text")?.read_json()?)?;
    let tokens = tokenizer.encode_prompt(&standfast_models::read_text(text)?, true)?;
    ensure!(tokens.len() >= chunks * CHUNK_TOKENS, "the text has only {} tokens", tokens.len());
    let program = crate::program(server)?;
    let pages =
        Vec::from_iter(0..(CHUNK_TOKENS / PAGE_TOKENS * PageGroups::new(&program.kv_layers).windows.len()) as u32);
    let mut device = server.status()?.models[0].kernels.parse::<Kernels>()?.open(Parts {
        kv: SharedMemory::create("bench", pages.len() * Target::Cpu.page_bytes(&program))?,
        weights: Arc::new(SealedBytes::map(&server.shared_memory("weights")?)?),
        program,
        threads,
        thread_limit: Box::new(move || threads),
        on_progress: Arc::new(|| ()),
    })?;
    let mut logprobs = Vec::new();
    for tokens in tokens.chunks(CHUNK_TOKENS).take(chunks) {
        let output = |row| Output { row, pick: Pick::Given(tokens[row + 1]), logprobs: Some(0) };
        let outputs = (CHUNK_TOKENS / 2..CHUNK_TOKENS - 1).map(output).collect();
        for chosen in
            device.run(&Batch { spans: vec![Span { tokens, start: 0, pages: &pages, ..Span::default() }], outputs })?
        {
            logprobs.push(f64::from(chosen.context("the logits are not numbers")?.logprobs[0].1));
        }
    }
    let perplexity = (-logprobs.iter().sum::<f64>() / logprobs.len() as f64).exp();
    println!("perplexity {perplexity:.4} over {} tokens", logprobs.len());
    Ok(())
}
