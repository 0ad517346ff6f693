//! From a checkpoint to what the other processes need: a weight image, a program, and the model's text.
//!
//! Only the loader calls [`load`]. The gateway uses [`text`], which reads no file.

mod checkpoint;
mod config;
mod files;
mod hub;
mod image;
mod llama;
mod rope;
mod synthetic;
pub mod text;

use std::os::fd::AsFd;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
pub use files::read_text;
use standfast_control::{LoadOrder, Model, ModelFacts, Report};
use standfast_device::{Format, PAGE_TOKENS, cpu};
use standfast_ipc::{Link, SharedMemory};

use self::checkpoint::Checkpoint;
use self::config::Config;
use self::files::Files;
use self::image::Tensors;
use self::text::{Text, TextSources};

/// The loader process: answers its order with sealed memory.
pub fn load(link: &Link, order: &LoadOrder) -> Result<()> {
    let (facts, memories) = match order.source.strip_prefix("synthetic:") {
        Some(name) => {
            let (config, text) = synthetic::describe(name)?;
            require_memory(&config, order.memory_available_bytes)?;
            convert(&config, &text, &synthetic::RandomTensors)?
        }
        None => {
            let files = Files::locate(&order.source)?;
            let config = Config::read(&files)?;
            // Before the weights are downloaded.
            require_memory(&config, order.memory_available_bytes)?;
            convert(&config, &TextSources::read(&files)?, &Checkpoint::open(&files)?)?
        }
    };
    Ok(link.send(&Report::Loaded(facts), &memories.each_ref().map(AsFd::as_fd))?)
}

fn require_memory(config: &Config, available_bytes: u64) -> Result<()> {
    let needed_bytes = llama::plan(config, Format::Bf16).1.bytes() as u64;
    let (needed, available) = (ByteSize(needed_bytes), ByteSize(available_bytes));
    ensure!(needed <= available, "its weights need {needed} of memory, but only {available} is available");
    Ok(())
}

fn convert(config: &Config, text: &TextSources, tensors: &dyn Tensors) -> Result<(ModelFacts, [SharedMemory; 3])> {
    // Parsed here too, so that a bad tokenizer fails its own model and not the gateway.
    let (tokens, tokenizer_end) = Text::new(text).map(|text| (text.base_vocabulary(), text.end_token()))?;
    let vocab_size = config.vocab_size;
    ensure!(
        tokens <= vocab_size,
        "tokenizer.json has {tokens} tokens, but the vocab_size in config.json is {vocab_size}"
    );
    let end_tokens = config.end_tokens().into_iter().chain(tokenizer_end).collect();
    let (program, image) = llama::plan(config, tensors.format());
    let weights = image.fill(tensors)?;
    let facts = ModelFacts {
        weight_bytes: weights.size()? as u64,
        vocabulary: program.vocabulary(),
        context_max: config.max_position_embeddings,
        page_tokens: PAGE_TOKENS,
        page_bytes: cpu::page_bytes(&program.attention) as u64,
        has_chat_template: text.chat_template.is_some(),
    };
    let model = SharedMemory::from_json("model", &Model { program, end_tokens })?;
    Ok((facts, [weights, model, SharedMemory::from_json("text", text)?]))
}
