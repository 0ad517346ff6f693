//! Asks short-lived children about GPUs, because the keeper itself must never load the driver.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use standfast_control::{DeviceName, GpuCommand, GpuInfo, GpuUsage, Report, handle};
use standfast_ipc::Handles;

use super::nvidia;
use crate::process::child::{Child, Environment, Event, mps_pipes_in};
use crate::process::heartbeat;
use crate::process::mps_control::PIPES;

/// A client that finds no daemon runs without MPS. Left unset, the variable would lead to the machine's own daemon.
const NO_DAEMON: &str = "/nonexistent";

/// Waking a machine's GPUs can take tens of seconds.
const TIMEOUT: Duration = Duration::from_mins(3);

/// A handle, and the size of its memory.
pub type MemoryBlock = (OwnedFd, u64);

/// What the driver shows.
pub enum DriverInfo {
    NoDriver(String),
    Found { cuda_version: i32, gpus: Vec<GpuInfo> },
}

pub fn query_driver() -> Result<DriverInfo> {
    match ask(&GpuCommand::List, &driver_environment())?.0 {
        Report::NoDriver(message) => Ok(DriverInfo::NoDriver(message)),
        Report::Gpus { cuda_version, gpus } => Ok(DriverInfo::Found { cuda_version, gpus }),
        other => bail!("unexpected {other:?}"),
    }
}

/// One that can be used, by its number. `Auto` is the first.
pub fn find_gpu(name: DeviceName) -> Result<GpuInfo> {
    let index = match name {
        DeviceName::Cpu => bail!("this needs a GPU; choose --device cuda:N"),
        DeviceName::Auto => 0,
        DeviceName::Cuda(index) => index,
    };
    let gpus = match query_driver()? {
        DriverInfo::NoDriver(_) => bail!("this needs a GPU, and no NVIDIA driver was found (libcuda.so.1)"),
        DriverInfo::Found { gpus, .. } => gpus,
    };
    let gpu = gpus.get(index).with_context(|| format!("there is no {name}: the driver shows {} in all", gpus.len()))?;
    check(name, gpu).map(|()| gpu.clone())
}

/// Whether a new process outside MPS can load the kernels and use the memory.
pub fn check_health(gpu: &GpuInfo) -> Result<()> {
    ask(&GpuCommand::SelfTest, &environment_without_mps(gpu)).map(drop)
}

/// Says what is wrong with a GPU that cannot be used.
pub fn check(name: DeviceName, gpu: &GpuInfo) -> Result<()> {
    let GpuInfo { name: model, capability: (major, minor), .. } = gpu;
    ensure!(
        *major >= 8,
        "{name} ({model}) has compute capability {major}.{minor}, but 8.0 is needed; use a newer GPU or --device cpu"
    );
    ensure!(
        gpu.shares_memory,
        "{name} ({model}) cannot export memory to other processes; use another GPU or --device cpu"
    );
    Ok(())
}

/// For a process that is to see only this GPU, outside MPS.
pub fn environment_without_mps(gpu: &GpuInfo) -> Environment {
    environment_without_mps_of([gpu])
}

pub fn environment_without_mps_of<'a>(gpus: impl IntoIterator<Item = &'a GpuInfo>) -> Environment {
    let uuids: Vec<_> = gpus.into_iter().map(|gpu| gpu.uuid.as_str()).collect();
    [driver_environment(), vec![("CUDA_VISIBLE_DEVICES", uuids.join(",").into())]].concat()
}

/// For a process that is to find the driver, and no MPS daemon.
fn driver_environment() -> Environment {
    nvidia::library_path().into_iter().chain([(PIPES, NO_DAEMON.into())]).collect()
}

pub fn measure(gpu: &GpuInfo) -> Result<GpuUsage> {
    measure_in(&environment_without_mps(gpu))
}

pub fn measure_in(environment: &Environment) -> Result<GpuUsage> {
    match ask(&GpuCommand::Measure, environment)?.0 {
        Report::Usage(usage) => Ok(usage),
        other => bail!("unexpected {other:?}"),
    }
}

pub fn allocate(environment: &Environment, sizes: &[u64]) -> Result<Vec<MemoryBlock>> {
    match ask(&GpuCommand::Allocate(sizes.into()), environment)? {
        (Report::Allocated(sizes), handles, _) => Ok(memory_blocks(&sizes, &handles)?),
        (other, ..) => bail!("unexpected {other:?}"),
    }
}

/// The child keeps its context until it is dropped.
pub fn ask(command: &GpuCommand, environment: &Environment) -> Result<(Report, Handles, Child)> {
    ask_child(command, |events| Ok(Child::spawn("gpu", environment, events)?.under_mps(mps_pipes_in(environment))))
}

pub fn ask_child(
    command: &GpuCommand,
    start: impl FnOnce(&mpsc::Sender<Event>) -> io::Result<Child>,
) -> Result<(Report, Handles, Child)> {
    let (events, inbox) = mpsc::channel();
    let child = start(&events)?;
    child.send(command, &[]);
    let answer = heartbeat::during_long_wait(|| inbox.recv_timeout(TIMEOUT));
    match answer.context("the NVIDIA driver does not answer; see whether nvidia-smi does")? {
        Event::Report { report: Report::Failed(message), .. } => bail!(message),
        Event::Report { report, handles, .. } => Ok((report, handles, child)),
        _ => bail!(
            "the process that loaded the NVIDIA driver died: {}",
            child.reap().map(|exit| exit.cause).unwrap_or_default()
        ),
    }
}

/// Pairs a child's handles with the sizes that it has reported.
pub fn memory_blocks(sizes: &[u64], handles: &Handles) -> io::Result<Vec<MemoryBlock>> {
    let mut handles = Handles::duplicate(&handles.borrow())?;
    sizes.iter().map(|&bytes| Ok((handles.take(handle::GPU_MEMORY)?, bytes))).collect()
}
