//! From a checkpoint to what the other processes need: a weight image, a program, and the model's text.
//!
//! Only the loader calls [`load`], and only its fetcher [`fetch`]. The gateway uses [`text`], which reads no file.

mod checkpoint;
mod config;
mod fetcher;
mod files;
mod hub;
mod image;
mod llama;
mod rope;
mod synthetic;
pub mod text;

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
pub use fetcher::fetch;
pub use files::read_text;
use standfast_control::{BIASES_MAX, LoadOrder, Model, ModelFacts, Quantization, Report};
use standfast_device::cuda::{self, Allocator};
use standfast_device::{Capacity, Format, PAGE_TOKENS, Target};
use standfast_ipc::{Link, SharedMemory};

use self::checkpoint::Checkpoint;
use self::config::Config;
use self::files::Files;
use self::image::Tensors;
use self::text::{Text, TextSources};

/// The loader process: answers its order with sealed memory.
pub fn load(link: &Link, order: &LoadOrder, fetcher: Link) -> Result<()> {
    ensure!(
        !order.on_gpu || order.quantize.is_none(),
        "only the CPU has quantized kernels; use --device cpu, or leave out `quantize`"
    );
    let gpu = order.on_gpu.then(Allocator::open).transpose()?;
    let (facts, handles) = match order.source.strip_prefix("synthetic:") {
        Some(name) => {
            let (config, text) = synthetic::describe(name)?;
            check_fit(&config, order, gpu.as_ref())?;
            convert(&config, &text, &synthetic::RandomTensors, order, gpu)?
        }
        None => {
            let files = Files(fetcher);
            let config = Config::read(&files)?;
            // Before the weights are downloaded.
            check_fit(&config, order, gpu.as_ref())?;
            convert(&config, &TextSources::read(&files)?, &Checkpoint::open(&files, target(order))?, order, gpu)?
        }
    };
    Ok(link.send(&Report::Loaded(facts), &handles.each_ref().map(AsFd::as_fd))?)
}

fn target(order: &LoadOrder) -> Target {
    if order.on_gpu { Target::Cuda } else { Target::Cpu }
}

fn format(order: &LoadOrder, stored: Format) -> Format {
    match order.quantize {
        None => stored,
        Some(Quantization::Q8_0) => Format::Q8_0,
        Some(Quantization::Q4_0) => Format::Q4_0,
    }
}

fn check_fit(config: &Config, order: &LoadOrder, gpu: Option<&Allocator>) -> Result<()> {
    let needed = ByteSize(llama::plan(config, target(order), format(order, Format::Bf16)).1.bytes() as u64);
    let Some(gpu) = gpu else {
        let available = ByteSize(order.memory_available_bytes);
        ensure!(needed <= available, "its weights need {needed} of memory, but only {available} is available");
        return Ok(());
    };
    let (free, head_dim) = (ByteSize(gpu.memory()?.0 as u64), config.head_dim());
    ensure!(
        needed <= free,
        "its weights need {needed} of GPU memory, but only {free} is free; end other programs there, or choose a smaller model"
    );
    ensure!(
        head_dim <= cuda::HEAD_DIM_MAX,
        "head_dim is {head_dim}, but the GPU kernels take at most {}; use --device cpu",
        cuda::HEAD_DIM_MAX
    );
    Ok(())
}

fn convert(
    config: &Config,
    text: &TextSources,
    tensors: &dyn Tensors,
    order: &LoadOrder,
    gpu: Option<Allocator>,
) -> Result<(ModelFacts, [OwnedFd; 3])> {
    // Parsed here too, so that a bad tokenizer fails its own model and not the gateway.
    let (tokens, tokenizer_end) = Text::new(text).map(|text| (text.base_vocabulary(), text.end_token()))?;
    let vocab_size = config.vocab_size;
    ensure!(
        tokens <= vocab_size,
        "tokenizer.json has {tokens} tokens, but the vocab_size in config.json is {vocab_size}"
    );
    let end_tokens = config.end_tokens().into_iter().chain(tokenizer_end).collect();
    let (program, image) = llama::plan(config, target(order), format(order, tensors.format()));
    let (weights, weight_bytes) = image.fill(tensors, gpu)?;
    let capacity = Capacity::new(order.limits.batch_shape(), config.max_position_embeddings, vocab_size, BIASES_MAX);
    let facts = ModelFacts {
        weight_bytes: weight_bytes as u64,
        vocabulary: program.vocabulary(),
        context_max: config.max_position_embeddings,
        page_tokens: PAGE_TOKENS,
        page_bytes: target(order).page_bytes(&program.attention) as u64,
        workspace_bytes: if order.on_gpu { cuda::workspace_bytes(&program, &capacity) as u64 } else { 0 },
        has_chat_template: text.chat_template.is_some(),
    };
    let model = SharedMemory::from_json("model", &Model { program, end_tokens })?;
    Ok((facts, [weights, model.into(), SharedMemory::from_json("text", text)?.into()]))
}
