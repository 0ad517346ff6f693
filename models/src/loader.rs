//! The loader process: reads a checkpoint, and packs its weights for a device.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use standfast_control::{
    BIASES_MAX, BatchChoice, DeviceSet, ExecutorModel, Fingerprint, KvPrecision, LoadCommand, ModelFacts, NodeRole,
    Paging, Quantization, Report, handle,
};
use standfast_device::cuda::{self, Allocator};
use standfast_device::{Capacity, PAGE_TOKENS, PageGroups, Program, Target, WeightsWriter};
use standfast_ipc::{Handles, Link, SharedMemory};
use standfast_tokenizer::Tokenizer;

use crate::config::Config;
use crate::draft_model::DraftModel;
use crate::families::prediction_head::{self, HeadTensors};
use crate::files::Files;
use crate::format_choice::Recipe;
use crate::packed_weights::{PackedWeights, TensorSource};
use crate::self_test::self_test;
use crate::source::{EarlyChecks, Source};
use crate::synthetic::RandomTensors;
use crate::{cached_weights, families, fingerprint, synthetic};

/// The loader process: answers its command with sealed memory.
///
/// A version has a line for each fetcher: the model's, and then the draft model's.
pub fn load(link: &Link, command: &LoadCommand, mut handles: Handles) -> Result<()> {
    let mut next_files = || handles.take(handle::FETCH_LINK).map(Files);
    let (files, draft_files) = (next_files()?, command.draft_model.as_ref().map(|_| next_files()).transpose()?);
    if let Some(version) = &command.compare_with {
        let versions = version.lines().zip([&files].into_iter().chain(&draft_files));
        let changes = versions.filter(|(line, _)| !line.is_empty()).map(|(line, files)| files.have_changed(line));
        // If either is gone, the model could not be loaded again.
        let has_changed = changes.collect::<Result<Vec<_>>>()?.contains(&true);
        return Ok(link.send(&Report::Changed(has_changed), &[])?);
    }
    let gpu = (command.on_gpu && !command.is_parked).then(Allocator::open).transpose()?;
    let draft = command.draft_model.as_deref().zip(draft_files.as_ref());
    let draft = draft.map(|(name, files)| DraftModel::open(name, files, command.max_model_len)).transpose()?;
    let checks = EarlyChecks {
        config: &|config, expected| plan(config, expected, command, gpu.as_ref()).map(drop),
        text: &|config, text| draft.iter().try_for_each(|draft| draft.check_suits(config, text)),
    };
    let source =
        Source::open(&command.source, &files, command.max_model_len, command.role != NodeRole::Front, &checks)?;
    (checks.text)(&source.config, &source.text)?;
    let (facts, [weights, program, tokenizer]) = convert(&source, draft.as_ref(), command, gpu, link)?;
    let versions = [&source].into_iter().chain(draft.as_ref().map(|draft| &draft.source)).map(Source::finish);
    let version = Some(versions.collect::<Result<Vec<_>>>()?.join("\n")).filter(|version| !version.trim().is_empty());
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
    let program = |recipe| families::plan(&config, &mut PackedWeights::new(Target::Cuda, recipe, &RandomTensors));
    let recipes = [Quantization::Q8_0, Quantization::Q4_0].map(|quantization| Some(Recipe::new(quantization, &config)));
    [None].into_iter().chain(recipes).try_for_each(|recipe| self_test(&program(recipe)?))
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
    let quantize = command.quantize.map(|quantization| Recipe::new(quantization, config));
    let mut packed = PackedWeights::new(target(command), quantize, tensors);
    let mut program = families::plan(config, &mut packed)?;
    if command.kv_format == KvPrecision::Q8_0 {
        families::quantize_kv(config, &mut program);
    }
    packed.check()?;
    if command.role != NodeRole::Front {
        check_fit(&program, ByteSize(packed.bytes() as u64), command, gpu)?;
    }
    Ok((program, packed))
}

/// Returns the `model` with its head as its draft program, whose weights follow the model's `bytes`.
fn plan_head<'a>(
    config: &Config,
    tensors: &'a HeadTensors<'_>,
    (model, bytes): (&Program, usize),
    command: &LoadCommand,
    gpu: Option<&Allocator>,
) -> Result<(Program, PackedWeights<'a>)> {
    let quantize = command.quantize.map(|quantization| Recipe::new(quantization, config));
    let mut packed = PackedWeights::new(target(command), quantize, tensors).after(bytes);
    let program = prediction_head::plan(config, model, &mut packed)?;
    packed.check()?;
    check_fit(&program, ByteSize(packed.bytes() as u64), command, gpu)?;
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
    Source { config, text, tensors, files: cache }: &Source<'_>,
    draft_model: Option<&DraftModel<'_>>,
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
    let (program, packed) = plan(config, &**tensors, command, gpu.as_ref())?;
    let head = HeadTensors::find(config, &**tensors, &packed).filter(|_| command.speculates);
    let draft = if let Some(draft_model) = draft_model {
        let (program, packed) = draft_model.plan(&program, target(command), packed.bytes())?;
        check_fit(&program, ByteSize(packed.bytes() as u64), command, gpu.as_ref())?;
        Some((program, packed))
    } else {
        let plan = |head| plan_head(config, head, (&program, packed.bytes()), command, gpu.as_ref());
        let warn = |error: &anyhow::Error| tracing::warn!("its prediction head is left out: {error:#}");
        head.as_ref().and_then(|head| plan(head).inspect_err(warn).ok())
    };
    let (whole_program, draft_weights) = draft.unzip();
    let whole_program = whole_program.unwrap_or_else(|| program.clone());
    // A draft program changes no token, so it has no part in the self-test or the fingerprint.
    if gpu.is_some() {
        keeper.send(&Report::SelfTestStarted, &[])?;
        self_test(&program)?;
        keeper.send(&Report::Passed, &[])?;
    }
    let workspace_bytes = |level| {
        let capacity = Capacity::new(&program, command.limits.batch(level).shape(), config.context_max(), BIASES_MAX);
        match target(command) {
            Target::Cuda => cuda::workspace_bytes(&whole_program, &capacity) as u64,
            cpu @ Target::Cpu => {
                let of_draft = |draft: &Program| cpu.draft_shape(draft).pages() * cpu.page_bytes(draft);
                whole_program.draft.as_deref().map_or(0, of_draft) as u64
            }
        }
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
        let bytes = draft_weights.as_ref().unwrap_or(&packed).bytes();
        let mut writer =
            WeightsWriter::create(target(command), gpu, bytes).context("cannot get memory for the weights")?;
        match cache {
            Some(files) => cached_weights::fill(&packed, &mut writer, files)?,
            None => packed.fill(&mut writer)?,
        }
        draft_weights.iter().try_for_each(|weights| weights.fill(&mut writer))?;
        let whole = (command.role == NodeRole::Worker).then_some(&mut writer);
        facts.fingerprint.weights = fingerprint::of_weights(&packed, whole, &model)?;
        let (weights, bytes) = writer.finish()?;
        facts.weight_bytes = bytes as u64;
        weights
    };
    let model = SharedMemory::from_json("model", &ExecutorModel { program: whole_program, ..model })?;
    Ok((facts, [weights, model.into(), SharedMemory::from_json("text", text)?.into()]))
}
