//! Decides which device each model gets, and opens the GPUs among them.

use std::path::Path;

use anyhow::{Context, Result, bail};
use standfast_control::{DeviceName, GpuInfo};

use crate::Settings;
use crate::estate::Estate;
use crate::gpu::Gpu;
use crate::gpu::probe::{self, Survey};

/// A device for each model, and the GPUs. An earlier keeper's choice stands, and spares a look at the driver.
pub fn assign(settings: &Settings, mps_logs: &Path, estate: &mut Estate) -> Result<(Vec<DeviceName>, Vec<Gpu>)> {
    let (devices, gpus) = estate.value("all/devices", || choose(settings))?;
    let gpus = gpus.into_iter().map(|(name, info)| Gpu::open(name, info, !settings.no_mps, mps_logs, estate));
    Ok((devices, gpus.collect::<Result<_>>()?))
}

type Choice = (Vec<DeviceName>, Vec<(DeviceName, GpuInfo)>);

/// Models that name no device are dealt out over the server's devices in turn.
fn choose(settings: &Settings) -> Result<Choice> {
    let mut turns = settings.devices.iter().copied().cycle();
    let mut devices: Vec<_> =
        settings.models.iter().map(|model| model.device.or_else(|| turns.next()).unwrap_or_default()).collect();
    if devices.iter().all(|&device| device == DeviceName::Cpu) {
        return Ok((devices, Vec::new()));
    }
    let survey = probe::survey();
    if devices.contains(&DeviceName::Auto) {
        let choice = automatic(&survey);
        devices.iter_mut().filter(|device| **device == DeviceName::Auto).for_each(|device| *device = choice);
    }
    let mut gpus = Vec::new();
    for &device in &devices {
        if let DeviceName::Cuda(ordinal) = device
            && gpus.iter().all(|&(name, _)| name != device)
        {
            let info = find(&survey, ordinal).with_context(|| format!("cannot use {device}"))?;
            gpus.push((device, info));
        }
    }
    Ok((devices, gpus))
}

fn find(survey: &Result<Survey>, ordinal: usize) -> Result<GpuInfo> {
    match survey {
        Err(error) => bail!("{error:#}"),
        Ok(Survey::NoDriver(message)) => bail!("{message}"),
        Ok(Survey::Found { gpus, .. }) => gpus.get(ordinal).cloned().with_context(|| {
            let names: Vec<_> =
                gpus.iter().enumerate().map(|(ordinal, gpu)| format!("cuda:{ordinal} ({})", gpu.name)).collect();
            format!("there is no such GPU; choose {}", names.join(" or "))
        }),
    }
}

/// A machine without a driver is not worth a word. One whose GPU cannot be used is.
fn automatic(survey: &Result<Survey>) -> DeviceName {
    match survey {
        Ok(Survey::NoDriver(_)) => {}
        Err(error) => tracing::warn!("using the CPU: {error:#}"),
        Ok(Survey::Found { gpus, .. }) => {
            for (name, gpu) in (0..).map(DeviceName::Cuda).zip(gpus) {
                match probe::check(name, gpu) {
                    Ok(()) => return name,
                    Err(error) => tracing::warn!("{error}"),
                }
            }
        }
    }
    DeviceName::Cpu
}
