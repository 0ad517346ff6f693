//! Measures what an executor asks of its GPU and of the processor, from its own steps.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use standfast_control::GpuDemand;
use standfast_device::{Batch, Device, DeviceError, Drafted, Drafting, InFlightWork, SampledToken};
use standfast_ipc::thread_time;
use standfast_journal::Counters;

const OFFERS_DRAFTING: &str = "drafting is offered only if the device offers it";

pub struct MeteredDevice<'a, D> {
    device: D,
    counters: &'a Counters,
    launched_at: Instant,
}

impl<'a, D> MeteredDevice<'a, D> {
    pub fn new(device: D, counters: &'a Counters) -> Self {
        Self { device, counters, launched_at: Instant::now() }
    }

    fn count(&self, batch: &Batch<'_>, start: Instant) {
        let (demand, elapsed_ns) = (GpuDemand::of_step(batch.rows() as f64), start.elapsed().as_nanos() as f64);
        self.counters.compute_ns.fetch_add((demand.compute * elapsed_ns) as u64, Relaxed);
        self.counters.bandwidth_ns.fetch_add((demand.bandwidth * elapsed_ns) as u64, Relaxed);
    }
}

impl<D: Device> Device for MeteredDevice<'_, D> {
    fn run(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.launch(batch).and_then(|()| self.wait(batch))
    }

    fn launch(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        self.launched_at = Instant::now();
        self.device.launch(batch)
    }

    fn replace_outputs(&mut self, batch: &Batch<'_>) -> Result<(), DeviceError> {
        self.device.replace_outputs(batch)
    }

    fn is_running(&mut self) -> Result<bool, DeviceError> {
        self.device.is_running()
    }

    fn wait(&mut self, batch: &Batch<'_>) -> Result<Vec<Option<SampledToken>>, DeviceError> {
        self.device.wait(batch).inspect(|_| self.count(batch, self.launched_at))
    }

    fn encode(&mut self, batch: &Batch<'_>) -> Result<Vec<f32>, DeviceError> {
        let start = Instant::now();
        self.device.encode(batch).inspect(|_| self.count(batch, start))
    }

    fn in_flight_work(&mut self) -> Option<&mut dyn InFlightWork> {
        self.device.in_flight_work()
    }

    fn drafting(&mut self) -> Option<&mut dyn Drafting> {
        if self.device.drafting().is_some() { Some(self) } else { None }
    }
}

impl<D: Device> Drafting for MeteredDevice<'_, D> {
    fn run_draft(&mut self, batch: &Batch<'_>, hidden_states: &[f32]) -> Result<Drafted, DeviceError> {
        let (start, device) = (Instant::now(), self.device.drafting().expect(OFFERS_DRAFTING));
        device.run_draft(batch, hidden_states).inspect(|_| self.count(batch, start))
    }

    fn hidden_states(&mut self, outputs: usize) -> Result<Vec<f32>, DeviceError> {
        self.device.drafting().expect(OFFERS_DRAFTING).hidden_states(outputs)
    }
}

/// Counts the step loop's processor time outside its device.
pub struct Bookkeeping<'a> {
    counters: &'a Counters,
    left_device_at: Duration,
}

impl<'a> Bookkeeping<'a> {
    pub fn new(counters: &'a Counters) -> Self {
        Self { counters, left_device_at: thread_time() }
    }

    pub fn exclude<T>(&mut self, in_device: impl FnOnce() -> T) -> T {
        self.counters.bookkeeping_ns.fetch_add((thread_time() - self.left_device_at).as_nanos() as u64, Relaxed);
        let outcome = in_device();
        self.left_device_at = thread_time();
        outcome
    }
}
