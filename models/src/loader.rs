//! The loader process: reads a checkpoint, and packs its weights for a device.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use standfast_control::{
    BIASES_MAX, BatchChoice, DeviceSet, ExecutorModel, Fingerprint, LoadCommand, ModelFacts, NodeRole, Paging,
    Quantization, Report, handle,
};
use standfast_device::cuda::{self, Allocator};
use standfast_device::{Capacity, Format, PAGE_TOKENS, PageGroups, Program, Target, WeightsWriter};
use standfast_ipc::{Link, SharedMemory};
use standfast_tokenizer::{Tokenizer, TokenizerSources};

use crate::checkpoint::{Checkpoint, ExpectedTensors};
use crate::config::Config;
use crate::files::Files;
use crate::packed_weights::{PackedWeights, TensorSource};
use crate::self_test::self_test;
use crate::synthetic::RandomTensors;
use crate::{cached_weights, families, fingerprint, gguf, synthetic, tokenizer_files};

/// The loader process: answers its command with sealed memory.
pub fn load(link: &Link, command: &LoadCommand, fetcher: Link) -> Result<()> {
    let files = Files(fetcher);
    if let Some(version) = &command.compare_with {
        return Ok(link.send(&Report::Changed(files.have_changed(version)?), &[])?);
    }
    let gpu = (command.on_gpu && !command.is_parked).then(Allocator::open).transpose()?;
    let synthetic = command.source.strip_prefix("synthetic:");
    let (facts, [weights, program, tokenizer]) = if let Some(name) = synthetic {
        let (config, text) = synthetic::describe(name)?;
        convert(&config, &text, &RandomTensors, None, command, gpu, link)?
    } else if let Some(file) = files.find_gguf()? {
        let (mut config, text, tensors) = gguf::open(file)?;
        config.max_model_len = command.max_model_len;
        convert(&config, &text, &tensors, Some(&files), command, gpu, link)?
    } else {
        let mut config = Config::read(&files)?;
        config.max_model_len = command.max_model_len;
        // Before the weights are downloaded.
        let expected = ExpectedTensors { has_mxfp4_experts: config.has_mxfp4_experts };
        plan(&config, &expected, command, gpu.as_ref())?;
        let mut text = tokenizer_files::read(&files, config.family.is_encoder())?;
        config.pooling_config.iter().try_for_each(|pooling_config| pooling_config.apply_to(&mut text))?;
        if command.role == NodeRole::Front {
            convert(&config, &text, &expected, None, command, gpu, link)?
        } else {
            let mut checkpoint = Checkpoint::open(&files, config.family)?;
            config.tie_word_embeddings = config.tie_word_embeddings && checkpoint.tie_embeddings()?;
            convert(&config, &text, &checkpoint, Some(&files), command, gpu, link)?
        }
    };
    let version = synthetic.is_none().then(|| files.finish()).transpose()?;
    let handles = [
        (handle::WEIGHTS, weights.as_fd()),
        (handle::PROGRAM, program.as_fd()),
        (handle::TOKENIZER, tokenizer.as_fd()),
    ];
    Ok(link.send(&Report::Loaded(facts, version), &handles)?)
}

/// The self-test without a model at hand: for a Llama with heads of 128, in each format.
pub fn self_test_usual_kernels() -> Result<()> {
    let config = synthetic::narrow_llama()?;
    let program = |format| families::plan(&config, &mut PackedWeights::new(Target::Cuda, format, &RandomTensors));
    [None, Some(Format::Q8_0), Some(Format::Q4_0)].into_iter().try_for_each(|format| self_test(&program(format)?))
}

fn target(command: &LoadCommand) -> Target {
    if command.on_gpu { Target::Cuda } else { Target::Cpu }
}

fn plan<'a>(
    config: &Config,
    tensors: &'a dyn TensorSource,
    command: &LoadCommand,
    gpu: Option<&Allocator>,
) -> Result<(Program, PackedWeights<'a>)> {
    let quantize = command.quantize.map(|quantization| match quantization {
        Quantization::Q8_0 => Format::Q8_0,
        Quantization::Q4_0 => Format::Q4_0,
    });
    let mut packed = PackedWeights::new(target(command), quantize, tensors);
    let program = families::plan(config, &mut packed)?;
    packed.check()?;
    if command.role != NodeRole::Front {
        check_fit(&program, ByteSize(packed.bytes() as u64), command, gpu)?;
    }
    Ok((program, packed))
}

fn check_fit(program: &Program, needed: ByteSize, command: &LoadCommand, gpu: Option<&Allocator>) -> Result<()> {
    if let Some(problem) = cuda::unsupported(program).filter(|_| command.on_gpu) {
        bail!("{problem}; use --device cpu");
    }
    let Some(gpu) = gpu else {
        let available = ByteSize(command.memory_available_bytes);
        ensure!(needed <= available, "its weights need {needed} of memory, but only {available} is available");
        return Ok(());
    };
    let free = ByteSize(gpu.memory()?.0 as u64);
    ensure!(
        needed <= free,
        "its weights need {needed} of GPU memory, but only {free} is free; end other programs there, or choose a smaller model"
    );
    Ok(())
}

fn convert(
    config: &Config,
    text: &TokenizerSources,
    tensors: &dyn TensorSource,
    cache: Option<&Files>,
    command: &LoadCommand,
    gpu: Option<Allocator>,
    keeper: &Link,
) -> Result<(ModelFacts, [OwnedFd; 3])> {
    // Parsed here too, so that a bad tokenizer fails its own model and not the gateway.
    let parsed = Tokenizer::new(text)?;
    let (tokens, vocab_size) = (parsed.base_vocab_size(), config.vocab_size);
    ensure!(
        tokens <= vocab_size,
        "tokenizer.json has {tokens} tokens, but the vocab_size in config.json is {vocab_size}"
    );
    let end_tokens = config.end_tokens().into_iter().chain(parsed.end_token()).collect();
    let pooling = config.pooling_config.as_ref().map(|pooling_config| pooling_config.pooling);
    let text_tokens = (0..vocab_size as u32).filter(|_| pooling.is_none());
    let token_bytes =
        text_tokens.map(|token| hex::encode(parsed.reply_bytes(token, true))).collect::<Vec<_>>().join(",");
    drop(parsed);
    let (program, packed) = plan(config, tensors, command, gpu.as_ref())?;
    if gpu.is_some() {
        keeper.send(&Report::SelfTestStarted, &[])?;
        self_test(&program)?;
        keeper.send(&Report::Passed, &[])?;
    }
    let workspace_bytes = |level| {
        let capacity = Capacity::new(&program, command.limits.batch(level).shape(), config.context_max(), BIASES_MAX);
        if command.on_gpu { cuda::workspace_bytes(&program, &capacity) as u64 } else { 0 }
    };
    let mut facts = ModelFacts {
        weight_bytes: 0,
        vocabulary: vocab_size,
        vector_len: config.pooling_config.as_ref().map_or(0, |pooling_config| pooling_config.dimensions),
        context_max: config.context_max(),
        page_tokens: PAGE_TOKENS,
        page_bytes: target(command).page_bytes(&program) as u64,
        paging: Paging::new(
            &PageGroups::new(&program.kv_layers).windows,
            PAGE_TOKENS,
            target(command).state_pages(&program),
        ),
        batch: BatchChoice { level: 0, workspace_bytes: std::array::from_fn(workspace_bytes) },
        tested_gpus: DeviceSet::default(),
        has_chat_template: text.chat_template.is_some(),
        fingerprint: Fingerprint::default(),
    };
    let model = ExecutorModel { program, vocabulary: vocab_size, end_tokens, token_bytes, pooling };
    if command.role != NodeRole::Alone {
        facts.fingerprint.vocabulary = fingerprint::of_vocabulary(text, vocab_size, facts.vector_len);
    }
    let weights = if command.role == NodeRole::Front {
        facts.page_bytes = 0;
        SharedMemory::create("weights", 0)?.into()
    } else {
        let mut writer =
            WeightsWriter::create(target(command), gpu, packed.bytes()).context("cannot get memory for the weights")?;
        match cache {
            Some(files) => cached_weights::fill(&packed, &mut writer, files)?,
            None => packed.fill(&mut writer)?,
        }
        let whole = (command.role == NodeRole::Worker).then_some(&mut writer);
        facts.fingerprint.weights = fingerprint::of_weights(&packed, whole, &model)?;
        let (weights, bytes) = writer.finish()?;
        facts.weight_bytes = bytes as u64;
        weights
    };
    let model = SharedMemory::from_json("model", &model)?;
    Ok((facts, [weights, model.into(), SharedMemory::from_json("text", text)?.into()]))
}
