//! What the policy is shown of the model instances, and of the executors on its GPU.

use std::time::Duration;

use standfast_control::{Task, Verdict};

use crate::process::failover::member::{Stage, Termination};

pub struct Snapshot<'a> {
    /// All of the server's, by their indices.
    pub instances: Vec<Instance<'a>>,
    pub executors: Vec<Executor>,
    /// The verdict on an instance's task. `None` once its request has ended, or has got past it.
    pub verdict: Box<dyn Fn(usize, Task) -> Option<Verdict> + 'a>,
}

#[derive(Clone, Default)]
pub struct Instance<'a> {
    pub model: &'a str,
    pub tenant: Option<&'a str>,
    /// This GPU is its device, whether or not it is loaded.
    pub is_assigned: bool,
    /// It is loaded, and is on this GPU or moving to it. Parked ones count, or each wake-up would replace the other
    /// models' executors.
    pub is_resident: bool,
    /// It has a `gpu_share` or a `gpu_memory_limit`.
    pub has_share: bool,
    /// It has or has had an executor, on any GPU.
    pub has_started: bool,
    /// It has two executors, neither is being stopped, and it is not moving.
    pub is_at_rest: bool,
    pub is_in_crash_loop: bool,
    /// The active executor's takeover, once the processes before it have all exited.
    pub sole_takeover: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Executor {
    pub pid: u32,
    pub instance: usize,
    /// `None` outside MPS.
    pub domain: Option<usize>,
    pub stage: Stage,
    pub stage_since: Duration,
    /// MPS has listed it as a client.
    pub is_confirmed: bool,
    pub termination: Option<Termination>,
}

/// What an executor under MPS was doing at the moment of an event.
#[derive(Clone, Default)]
pub struct Client {
    pub pid: u32,
    pub instance: usize,
    pub domain: usize,
    pub tasks: Vec<Task>,
    pub has_progressed: bool,
    /// A signal is ending it during a step, without MPS having ended its work first.
    pub is_killed_at_work: bool,
}

impl Snapshot<'_> {
    pub fn executor(&self, pid: u32) -> Option<&Executor> {
        self.executors.iter().find(|executor| executor.pid == pid)
    }

    pub fn executors_in(&self, domain: usize) -> impl Iterator<Item = &Executor> {
        self.executors.iter().filter(move |executor| executor.domain == Some(domain))
    }

    pub fn executors_of(&self, instance: usize) -> impl Iterator<Item = &Executor> {
        self.executors.iter().filter(move |executor| executor.instance == instance)
    }

    pub fn residents(&self) -> impl Iterator<Item = &Instance<'_>> {
        self.instances.iter().filter(|instance| instance.is_resident)
    }
}
