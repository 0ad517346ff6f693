//! Does one round of faults to a server.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use standfast_control::{Process, Role};

use super::{Fault, Step};
use crate::process::{self, Signal};
use crate::{Client, Server};

/// A server that has not recovered by then has failed.
pub const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_PAUSE: Duration = Duration::from_millis(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// Its victims are chosen beforehand, since a server with a fault may not answer.
pub struct Round<'a> {
    server: &'a Server,
    steps: Vec<(Step, Option<Victim>)>,
    chosen: Mutex<Vec<u32>>,
}

/// The descriptor keeps a signal from reaching another process that has got the pid since.
struct Victim {
    pid: u32,
    pidfd: OwnedFd,
}

impl<'a> Round<'a> {
    /// Waits until each step, taken alone, has a process to signal.
    pub fn prepare(server: &'a Server, steps: &[Step]) -> Result<Self> {
        let processes = wait(server, "processes to signal", || {
            let processes = live_processes(server)?;
            let mut roles = steps.iter().filter_map(|step| target(step.fault)).chain([Role::Gateway]);
            let is_there = |role| processes.iter().any(|process| process.role == role);
            // A gateway's standby that is still missing from the last round would be one more fault.
            let has_standby = processes.iter().any(|process| process.role == Role::Standby && process.model.is_none());
            ensure!(roles.all(is_there) && (has_standby || steps.len() == 1), "the status lists {processes:?}");
            Ok(processes)
        })?;
        let mut round = Self { server, steps: Vec::new(), chosen: Mutex::default() };
        round.steps = steps.iter().map(|&step| (step, round.choose(step, &processes))).collect();
        Ok(round)
    }

    /// Calls `before` just ahead of each fault. Returns the faults with their times, once the victims have gone and
    /// the commands have succeeded. It leaves out those that came after the end of a drain.
    pub fn inject_all(&self, before: impl Fn(Fault) -> Result<()> + Sync) -> Result<Vec<(Fault, Instant)>> {
        let (start, before) = (Instant::now(), &before);
        let outcomes: Vec<_> = thread::scope(|scope| {
            let threads = self.steps.iter().map(|(step, victim)| {
                scope.spawn(move || {
                    thread::sleep((start + step.delay).saturating_duration_since(Instant::now()));
                    before(step.fault)?;
                    let time = self.inject(*step, victim.as_ref()).context(step.fault.names().0)?;
                    Ok(time.map(|time| (step.fault, time)))
                })
            });
            Vec::from_iter(threads).into_iter().map(|thread| thread.join().expect("a fault does not panic")).collect()
        });
        let mut injected = outcomes.into_iter().filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        injected.sort_by_key(|&(_, time)| time);
        Ok(injected)
    }

    fn inject(&self, step: Step, victim: Option<&Victim>) -> Result<Option<Instant>> {
        let signal = match step.fault {
            Fault::Upgrade => return self.command(|| self.server.upgrade(None)),
            Fault::Reload | Fault::ReplaceModel => return self.command(|| reload(self.server)),
            Fault::Drain | Fault::DrainTimeout => {
                let time = Instant::now();
                return process::signal(self.server.command_pid(), Signal::TERM).map(|()| Some(time));
            }
            Fault::StopExecutor | Fault::StopGateway | Fault::StopKeeper => Signal::STOP,
            Fault::KillExecutor | Fault::KillGateway | Fault::KillStandby | Fault::KillKeeper => Signal::KILL,
        };
        let send = |victim: &Victim| {
            let time = Instant::now();
            (process::is_alive(victim.pid) && pidfd_send_signal(&victim.pidfd, signal).is_ok())
                .then_some((victim.pid, time))
        };
        let (pid, time) = match victim.and_then(send) {
            Some(sent) => sent,
            None if self.drains() => return Ok(None),
            // Another fault of the round has taken it, so this one is for its successor.
            None => wait(self.server, "a process to signal", || {
                self.choose(step, &live_processes(self.server)?).as_ref().and_then(send).context("there is none")
            })?,
        };
        wait_for_end("its victim", pid)?;
        Ok(Some(time))
    }

    /// Another fault may have a command refused or cut off. It is then given again, as an operator would.
    fn command(&self, run: impl Fn() -> Result<()>) -> Result<Option<Instant>> {
        let time = Instant::now();
        match run() {
            Err(_) if self.drains() => {}
            Err(_) if self.steps.len() > 1 => wait(self.server, "the command to succeed", || {
                thread::sleep(RETRY_PAUSE);
                run()
            })?,
            outcome => outcome?,
        }
        Ok(Some(time))
    }

    fn drains(&self) -> bool {
        self.steps.iter().any(|(step, _)| step.fault.is_drain())
    }

    /// A second fault for the gateway or the executor gets its standby.
    fn choose(&self, step: Step, processes: &[Process]) -> Option<Victim> {
        let (role, mut chosen) = (target(step.fault)?, self.chosen.lock().unwrap_or_else(PoisonError::into_inner));
        let free = || processes.iter().filter(|process| !chosen.contains(&process.pid));
        let with_role: Vec<_> = free().filter(|process| process.role == role).collect();
        let stands_in = |process: &&Process| {
            let is_for = if process.model.is_some() { Role::Executor } else { Role::Gateway };
            process.role == Role::Standby && is_for == role
        };
        let first_choice = step.choice.checked_rem(with_role.len()).map(|index| with_role[index]);
        let pid = first_choice.or_else(|| free().find(stands_in))?.pid;
        chosen.push(pid);
        Some(Victim { pid, pidfd: pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()? })
    }
}

fn target(fault: Fault) -> Option<Role> {
    match fault {
        Fault::KillExecutor | Fault::StopExecutor => Some(Role::Executor),
        Fault::KillGateway | Fault::StopGateway => Some(Role::Gateway),
        Fault::KillStandby => Some(Role::Standby),
        Fault::KillKeeper | Fault::StopKeeper => Some(Role::Keeper),
        Fault::Upgrade | Fault::Reload | Fault::ReplaceModel | Fault::Drain | Fault::DrainTimeout => None,
    }
}

/// Fails while there is no keeper, or while a replaced model's executors could be taken for the present ones.
fn live_processes(server: &Server) -> Result<Vec<Process>> {
    let mut status = server.status()?;
    status.processes.retain(|process| process::is_alive(process.pid));
    ensure!(status.processes.iter().any(|process| process.role == Role::Keeper), "there is no keeper");
    ensure!(status.arriving.is_empty() && status.leaving.is_empty(), "a model is still being replaced");
    Ok(status.processes)
}

pub fn wait_for_end(what: &str, pid: u32) -> Result<()> {
    let start = Instant::now();
    while process::is_alive(pid) {
        ensure!(start.elapsed() < RECOVERY_TIMEOUT, "waited in vain for the end of {what}, pid {pid}");
        thread::sleep(POLL_PAUSE);
    }
    Ok(())
}

/// Polls until `probe` succeeds, and otherwise gives its last error.
pub fn wait<T>(server: &Server, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        ensure!(process::is_alive(server.command_pid()), "the server has exited");
        match probe() {
            Err(_) if start.elapsed() < RECOVERY_TIMEOUT => thread::sleep(POLL_PAUSE),
            outcome => return outcome.map_err(|error| anyhow!("waited in vain for {what}: {error:#}")),
        }
    }
}

pub fn operator(server: &Server) -> Result<Client> {
    Ok(server.admin.with_key(&fs::read_to_string(server.state_dir().join("admin.token"))?))
}

pub fn reload(server: &Server) -> Result<()> {
    let reply = operator(server)?.call("POST", "/admin/reload", "")?;
    ensure!(reply.status == 200, reply.text);
    Ok(())
}

/// Makes an executor's recovery wrong, as if its KV pages had died with it and its successor did not know.
pub fn lose_kv_pages(server: &Server) -> Result<()> {
    let kv = server.shared_memory("kv").context("recovery can be broken only on the CPU")?;
    Ok(kv.write(0, &vec![0; 2 << 20])?)
}
