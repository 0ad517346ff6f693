//! The executor process: it waits as a standby, takes over its model's journal, and turns requests into tokens.
//!
//! `engine` has the step loop, `scheduler` decides what each step prefills and decodes, `speculation` proposes draft
//! tokens, `drafter` decides when a draft program runs, and `runtime` has shutdown, time slices and migration. This
//! crate knows nothing of HTTP, keys, text or checkpoints.

mod drafter;
mod engine;
mod runtime;
mod scheduler;
mod sequence;
#[cfg(test)]
mod simulation;
mod speculation;
mod states;
mod token_limits;

use std::io::ErrorKind;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use standfast_control::{BEAT_INTERVAL, BIASES_MAX, ExecuteCommand, ExecutorModel, Hardware, Report, handle};
use standfast_device::cpu::{Kernels, Parts};
use standfast_device::cuda::{Cuda, CudaError, GpuMemory, KvRange, Severity};
use standfast_device::{Capacity, Device, DeviceError, Program, Target};
use standfast_ipc::{Handles, KeeperChannel, Notifier, SealedBytes, SharedMemory, exit_failing, monotonic_now};
use standfast_journal::{Heartbeat, Journal, ShareSlot, ShareTable};

use self::drafter::Drafter;
pub use self::engine::MeteredDevice;
use self::engine::{EmbeddingEngine, Encoder, Engine, EngineConfig, grammar_compiler};
use self::runtime::{MigrationHook, ShutdownGuard, TimeSlicer, in_background, kv_mapping};
use self::scheduler::{Tuning, weights_of};

/// The CPU's pages take memory only once they are used, whereas a GPU's whole pool is there from the start.
const PREFIX_CACHE_BYTES_CPU: u64 = 2 << 30;

/// Returns only with an error. Otherwise the process ends by a signal, or when its [`ShutdownGuard`] does.
pub fn run(keeper_channel: &Arc<KeeperChannel>, heartbeat: &'static Heartbeat) -> Result<()> {
    let (command, mut handles) =
        keeper_channel.next_command::<ExecuteCommand>()?.context("the keeper sent no command")?;
    // Leases must stay mapped for as long as they are held, which is until the process ends.
    let journal: &'static Journal = Box::leak(Box::new(Journal::open(handles.take(handle::JOURNAL)?)?));
    let mut has_lease = false;
    serve(keeper_channel, heartbeat, &command, journal, handles, &mut has_lease).inspect_err(|error| {
        let Some(cause) = error.chain().find_map(cuda_error) else { return };
        let suspect = match cause.severity() {
            Severity::Executor => return,
            // A standby can write the pages too. The driver's own notice may have been acted on while the kernel still ran.
            Severity::Poisoned => {
                journal.invalidate_kv();
                keeper_channel.report(&Report::Contained(cause.to_string()));
                return;
            }
            // The retries are used up, so the server is stuck.
            Severity::Retry => false,
            Severity::Device { suspect } => suspect,
        };
        // The successor finds any other damage by the checksums. Here it must not even read the pages.
        if cause.is_memory_failure() && has_lease {
            journal.invalidate_kv();
        }
        keeper_channel.report(&Report::Fault { error: cause.to_string(), suspect });
    })
}

fn cuda_error<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a CudaError> {
    match error.downcast_ref() {
        Some(DeviceError::Cuda(error)) => Some(error),
        _ => error.downcast_ref(),
    }
}

fn serve(
    keeper_channel: &Arc<KeeperChannel>,
    heartbeat: &'static Heartbeat,
    command: &ExecuteCommand,
    journal: &'static Journal,
    mut handles: Handles,
    has_lease: &mut bool,
) -> Result<()> {
    let (kv_commands, kv_inbox) = mpsc::channel();
    let shutdown = ShutdownGuard::begin(keeper_channel, kv_commands)?;
    let ExecutorModel::<Program> { program, vocabulary, end_tokens, token_bytes, pooling } =
        handles.take::<SharedMemory>(handle::PROGRAM)?.read_json()?;
    let weights = handles.take(handle::WEIGHTS)?;
    let (request_notifier, token_notifier): (Arc<Notifier>, Notifier) =
        (Arc::new(handles.take(handle::REQUEST_NOTIFIER)?), handles.take(handle::TOKEN_NOTIFIER)?);
    let share_slot = ShareSlot { index: command.share_slot, device: command.device.number() };
    let time_slicer = Arc::new(TimeSlicer {
        share_table: ShareTable::open(handles.take(handle::SHARE_TABLE)?)?,
        share_slot,
        journal,
    });
    let is_on_gpu = matches!(command.hardware, Hardware::Gpu { .. });
    let capacity = Capacity::new(&program, command.batch.shape(), journal.dims().context, BIASES_MAX);
    let notifier = Arc::clone(&request_notifier);
    let compiler =
        grammar_compiler::start(token_bytes, end_tokens.clone(), journal.counters(), move || notifier.notify())?;
    let (mut config, row_width) = (engine_config(command, &program, end_tokens, compiler), program.result_width());
    let mut device = shutdown.defer_during(|| match command.hardware {
        Hardware::Cpu { ref kernels, threads } => {
            open_cpu(kernels, threads, program, [weights, handles.take(handle::KV_CHUNK)?], &time_slicer, heartbeat)
        }
        Hardware::Gpu { weight_bytes, kv_bytes_max, ref kv } => {
            let weights = GpuMemory { handle: weights.into(), bytes: weight_bytes as usize };
            let (gpu, range) = open_gpu(program, capacity, &weights, kv_bytes_max, heartbeat, journal)?;
            let keeper_channel = Arc::clone(keeper_channel);
            config.await_mapping = kv_mapping::follow(range, (kv, handles), kv_inbox, move |error| {
                keeper_channel.report(&Report::Failed(format!("cannot map KV pages: {error}")));
                exit_failing(1)
            })?;
            Ok(gpu)
        }
    })?;

    keeper_channel.declare(&Report::Standby);
    let migration = MigrationHook {
        journal,
        heartbeat,
        allocation_number: command.allocation_number,
        pause_max: command.limits.hang_timeout,
    };
    migration.await_arrival();
    journal.leases()[0].hold()?;
    migration.end_pause();
    *has_lease = true;
    let since = monotonic_now();
    fence_writers(journal, &mut *device)?;
    let wait_for_slice = |weight| {
        time_slicer.set_weight(weight);
        if is_on_gpu {
            time_slicer.wait_for_gpu();
        }
    };
    let work = |takeover, step: &mut dyn FnMut() -> Result<bool>| {
        keeper_channel.declare(&Report::Active { since, ready: monotonic_now(), takeover });
        loop {
            migration.pause_if_asked();
            if !shutdown.defer_during(&mut *step)? {
                time_slicer.set_weight(0.0);
                request_notifier.wait(BEAT_INTERVAL)?;
            }
        }
    };
    let announce = || token_notifier.notify();
    if let Some(pooling) = pooling {
        let cheap_rows = config.tuning.row_costs.cheap_rows;
        let encoder = Encoder { device, capacity, vocabulary, row_width, pooling, cheap_rows };
        let mut engine = EmbeddingEngine::take_over(journal, heartbeat, encoder, announce);
        return work(engine.takeover(), &mut || engine.step(wait_for_slice));
    }
    let mut engine = shutdown.defer_during(|| Engine::take_over(journal, heartbeat, device, config, announce))?;
    work(engine.takeover(), &mut || engine.step(wait_for_slice))
}

fn engine_config(
    command: &ExecuteCommand,
    program: &Program,
    end_tokens: Vec<u32>,
    compiler: grammar_compiler::Compiler,
) -> EngineConfig {
    let (target, cache_bytes) = match command.hardware {
        Hardware::Cpu { .. } => (Target::Cpu, PREFIX_CACHE_BYTES_CPU),
        Hardware::Gpu { kv_bytes_max, .. } => (Target::Cuda, kv_bytes_max),
    };
    let (limits, speculates) = (command.limits.with_batch(command.batch), command.speculates);
    let cache_bytes = limits.prefix_cache.map_or(cache_bytes, |size| size.0);
    let idle_pages_max = (cache_bytes as usize).div_ceil(target.page_bytes(program));
    let tuning = Tuning::of(target, program, &limits);
    let drafter = |draft: &Program| {
        let share = weights_of(draft) as f32 / weights_of(program) as f32;
        Drafter::new(target.draft_shape(draft), share, tuning.weight_rows())
    };
    EngineConfig {
        vocabulary: program.result_width(),
        end_tokens,
        limits,
        tuning,
        idle_pages_max,
        speculates,
        drafter: program.draft.as_deref().map(drafter),
        clock: monotonic_now,
        compiler,
        await_mapping: Box::new(drop),
    }
}

fn open_cpu(
    kernels: &str,
    threads: usize,
    program: Program,
    [weights, kv]: [SharedMemory; 2],
    time_slicer: &Arc<TimeSlicer>,
    heartbeat: &'static Heartbeat,
) -> Result<Box<dyn Device>> {
    let (weights, time_slicer) = (Arc::new(SealedBytes::map(&weights)?), Arc::clone(time_slicer));
    let cold = Arc::clone(&weights);
    in_background(move || cold.populate());
    let (thread_limit, on_progress) =
        (Box::new(move || time_slicer.wait_for_threads(threads)), Arc::new(|| heartbeat.beat()));
    Ok(kernels.parse::<Kernels>()?.open(Parts { program, weights, kv, threads, thread_limit, on_progress })?)
}

fn open_gpu(
    program: Program,
    capacity: Capacity,
    weights: &GpuMemory,
    kv_bytes_max: u64,
    heartbeat: &Heartbeat,
    journal: &'static Journal,
) -> Result<(Box<dyn Device>, KvRange)> {
    let witness = Some(journal.wild_access_witness());
    let (device, range) = Cuda::open(program, capacity, weights, kv_bytes_max as usize, witness)?;
    match &device.isolation {
        Ok(()) => heartbeat.note_isolation(),
        Err(error) if error.kind() == ErrorKind::Unsupported => {}
        Err(error) => tracing::warn!("the driver refused to isolate this executor's faults: {error}"),
    }
    tracing::debug!("opened the GPU in {:?}", device.timings);
    Ok((Box::new(MeteredDevice::new(device, journal.counters())), range))
}

/// The first lease speaks only for the old step loop. Its other threads may still be writing KV pages.
fn fence_writers(journal: &'static Journal, device: &mut dyn Device) -> Result<()> {
    let leases = &journal.leases()[1..];
    leases.iter().try_for_each(|lease| lease.wait_until_free())?;
    device.register_writers(&|writer| leases[writer].hold().expect("a free lease can be held"));
    Ok(())
}
