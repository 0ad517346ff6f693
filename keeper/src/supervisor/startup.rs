//! Loading the models and giving them memory, while the loop keeps the gateway answering.

use anyhow::{Context, Result, anyhow, bail, ensure};
use standfast_control::{DeviceName, LoadOrder, Report};
use standfast_ipc::Handles;

use super::Supervisor;
use crate::child::Event;
use crate::gpu::probe;
use crate::memory;
use crate::model::{Loaded, Memory, keepsake_name};
use crate::sizing::{self, Budget};

impl Supervisor<'_> {
    /// Returns once the models are served. `false` if a signal came first.
    pub fn start(&mut self) -> Result<bool> {
        let mut loaded = Vec::new();
        for index in 0..self.models.len() {
            if self.models[index].memory.is_some() || self.models[index].error.is_some() {
                continue;
            }
            match self.find_or_load(index) {
                _ if self.signals > 0 => return Ok(false),
                Ok(model) => loaded.push((index, model)),
                Err(error) => self.give_up(index, &error)?,
            }
        }
        // After all weights are in, so that the KV pools divide what is really left. Chosen sizes go first.
        loaded.sort_by_key(|(index, _)| self.models[*index].settings.kv_memory.is_none());
        while let Some(device) = loaded.first().map(|(index, _)| self.models[*index].device) {
            let on_device = loaded.extract_if(.., |(index, _)| self.models[*index].device == device).collect();
            self.give_memory(device, on_device)?;
        }
        while self.signals == 0 {
            self.turn();
            if self.gateway.active().is_some_and(|gateway| gateway.is_serving) {
                let cause = self.models.iter().find_map(|model| model.executors.crash_loop()).unwrap_or_default();
                ensure!(
                    self.models.iter().any(|model| model.executors.is_covered()),
                    "no executor could start: {cause}"
                );
                return Ok(true);
            }
            if let Some(cause) = self.gateway.crash_loop().filter(|_| self.gateway.active().is_none()) {
                bail!("the gateway could not start: {cause}");
            }
        }
        Ok(false)
    }

    /// The gateways keep it at once, so that a keeper's death during a later load does not undo this one.
    fn find_or_load(&mut self, index: usize) -> Result<Loaded> {
        let name = Loaded::keepsake_name(index);
        let loaded = match self.family.estate.find(&name)?.filter(|handles| !handles.borrow().is_empty()) {
            Some(handles) => Loaded::from_keepsake(handles)?,
            None => self.load(index)?,
        };
        self.models[index].loads += 1;
        self.set_keepsake(&name, loaded.keep()?);
        Ok(loaded)
    }

    fn load(&mut self, index: usize) -> Result<Loaded> {
        let (source, gpu) = (self.models[index].settings.source.clone(), self.gpu(self.models[index].device));
        tracing::info!("loading {source}");
        let environment = gpu.map(|gpu| probe::bare_environment(&gpu.info)).unwrap_or_default();
        let order = LoadOrder {
            source,
            on_gpu: gpu.is_some(),
            memory_available_bytes: memory::available_bytes()?,
            limits: self.settings.limits,
        };
        let started = self.family.confinement.start_load(&order, &environment, &self.family.events);
        let (loader, _fetcher) = started.context("cannot start a loader")?;
        let mut outcome = None;
        while self.signals == 0 {
            match self.turn() {
                Some(Event::Report { pid, report, mut handles }) if pid == loader.pid() => match report {
                    Report::Loaded(facts) => outcome = Some(Ok(Loaded::new(facts, &mut handles)?)),
                    Report::Failed(message) => outcome = Some(Err(anyhow!(message))),
                    _ => {}
                },
                Some(Event::Exited { pid }) if pid == loader.pid() => {
                    let cause = loader.reap().map(|death| death.cause).unwrap_or_default();
                    return outcome.unwrap_or_else(|| Err(anyhow!("its loader died: {cause}")));
                }
                _ => {}
            }
        }
        bail!("interrupted")
    }

    fn give_memory(&mut self, device: DeviceName, loaded: Vec<(usize, Loaded)>) -> Result<()> {
        let gpu = self.gpu(device).map(|gpu| gpu.info.clone());
        let mut budget = match &gpu {
            Some(gpu) => {
                Budget::on_gpu(probe::measure(gpu)?.free_bytes, loaded.iter().map(|(_, loaded)| &loaded.facts))
            }
            None => Budget::on_cpu(memory::available_bytes()?, loaded.len()),
        };
        for (index, loaded) in loaded {
            let model = &mut self.models[index];
            let geometry = sizing::geometry(&model.settings, &loaded.facts, &self.settings.limits, budget);
            match geometry.and_then(|geometry| Memory::create(loaded, geometry, gpu.as_ref())) {
                Ok(memory) => {
                    budget.bytes -= memory.kv_bytes();
                    model.set_memory(memory, &mut self.family.estate)?;
                    for gateway in self.gateway.workers() {
                        self.family.bequeath(gateway, &keepsake_name(index));
                        model.introduce(gateway);
                    }
                }
                Err(error) => self.give_up(index, &error)?,
            }
            self.set_keepsake(&Loaded::keepsake_name(index), Handles::default());
            budget.models -= 1;
        }
        Ok(())
    }

    /// The other models go on. It is an error only for the last one.
    fn give_up(&mut self, index: usize, error: &anyhow::Error) -> Result<()> {
        let model = &mut self.models[index];
        let place = if model.device == DeviceName::Cpu { String::new() } else { format!(" on {}", model.device) };
        let message = model.error.insert(format!("cannot serve {}{place}: {error:#}", model.settings.source)).clone();
        ensure!(self.models.iter().any(|model| model.error.is_none()), message);
        tracing::error!("{message}");
        Ok(())
    }
}
