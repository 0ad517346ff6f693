//! Goes through the rounds of faults, with the changes to the configuration file and the restarts that they need.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use serde_json::Value;

use super::clients::Target;
use super::inject::{self, Round};
use super::{Fault, Plan, Step, fault};
use crate::Server;

/// Beyond the longest reply: room for any prompt.
const CONTEXT_MARGIN: usize = 256;

/// When things happened.
#[derive(Default)]
pub struct Record {
    /// The starts of the intervals with no fault, which come first.
    pub controls: Vec<Instant>,
    pub rounds: Vec<Vec<(Fault, Instant)>>,
}

/// The server's configuration file.
#[derive(Default)]
pub struct Config {
    model: String,
    max_model_len: Option<usize>,
    reloads: usize,
    cuts_drains: bool,
}

impl Config {
    pub fn new(model: &str) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub fn toml(&self) -> String {
        let context = self.max_model_len.map(|len| format!("max_model_len = {len}\n")).unwrap_or_default();
        let (drain, queue_s) = (if self.cuts_drains { "1ms" } else { "2m" }, 300 + self.reloads);
        // A JSON string is a TOML string too.
        let source = Value::from(self.model.as_str());
        format!(
            "[limits]\ndrain_timeout = '{drain}'\nqueue_timeout = '{queue_s}s'\n[[models]]\nsource = {source}\n{context}"
        )
    }
}

pub struct FaultRunner<'a> {
    plan: &'a Plan,
    target: &'a Target,
    rounds: Vec<Vec<Step>>,
    config: Mutex<Config>,
    context: usize,
}

impl<'a> FaultRunner<'a> {
    /// Makes the changes that last, so that they neither look like a leak nor hide one: the first reload leaves a few
    /// descriptors open, and a shorter context frees memory.
    pub fn prepare(server: &Server, plan: &'a Plan, target: &'a Target) -> Result<Self> {
        let context = server.status()?.models[0].max_model_len.min(plan.tokens as usize + CONTEXT_MARGIN);
        let (rounds, config) = (fault::schedule(plan), Mutex::new(Config::new(&plan.model)));
        let runner = Self { plan, target, rounds, config, context };
        if runner.rounds.iter().flatten().any(|step| step.fault == Fault::ReplaceModel) {
            runner.edit(server, |config| config.max_model_len = Some(context))?;
        }
        inject::reload(server).map(|()| runner)
    }

    /// Rounds keep their pace, unless the server has not recovered yet. `record` also has those before an error.
    pub fn run(&self, server: &mut Server, record: &mut Record) -> Result<()> {
        let progress = ProgressBar::new(self.plan.faults as u64);
        for _ in 0..(self.rounds.len() / 4).clamp(3, 20) {
            record.controls.push(Instant::now());
            thread::sleep(self.plan.interval);
        }
        for (steps, number) in self.rounds.iter().zip(1..) {
            let name = || Vec::from_iter(steps.iter().map(|step| step.fault.names().0)).join(" + ");
            self.round(server, steps, record).with_context(|| format!("round {number} ({})", name()))?;
            progress.inc(steps.len() as u64);
        }
        progress.finish_and_clear();
        Ok(())
    }

    /// Returns when the next one is due.
    fn round(&self, server: &mut Server, steps: &[Step], record: &mut Record) -> Result<()> {
        let has = |fault| steps.iter().any(|step| step.fault == fault);
        if has(Fault::DrainTimeout) {
            self.edit(server, |config| config.cuts_drains = true)?;
            inject::wait(server, "a reload", || inject::reload(server))?;
        }
        let round = Round::prepare(server, steps)?;
        // As planned, until it is known better.
        let start = Instant::now();
        record.rounds.push(steps.iter().map(|step| (step.fault, start + step.delay)).collect());
        let injected = round.inject_all(|fault| self.prepare_fault(fault, server))?;
        record.rounds.pop();
        record.rounds.push(injected);

        if has(Fault::Drain) || has(Fault::DrainTimeout) {
            inject::wait_for_end("the draining server", server.command_pid())?;
            let exit = server.wait_for_exit()?;
            ensure!(exit.success() || steps.len() > 1, "the drain ended with {exit}");
            self.edit(server, |config| config.cuts_drains = false)?;
            server.run_again()?;
            self.target.restarted(&server.client.url);
        }
        if has(Fault::ReplaceModel) {
            let wanted = self.config.lock().unwrap_or_else(PoisonError::into_inner).max_model_len;
            let served = server.status()?.models.first().map(|model| model.max_model_len);
            ensure!(served == wanted, "the reload has succeeded, but the old model is served");
        }
        // So that the next round hits running streams, and is not blamed for this one's stall.
        self.target.watch_streams();
        thread::sleep(self.plan.interval.saturating_sub(start.elapsed()).max(self.plan.interval / 2));
        inject::wait(server, "the streams to go on", || {
            let waiting = self.target.waiting_streams();
            ensure!(waiting == 0, "{waiting} get nothing");
            Ok(())
        })
    }

    fn prepare_fault(&self, fault: Fault, server: &Server) -> Result<()> {
        match fault {
            Fault::KillExecutor | Fault::StopExecutor if self.plan.breaks_recovery => inject::lose_kv_pages(server),
            Fault::Reload => self.edit(server, |config| config.reloads += 1),
            Fault::ReplaceModel => self.edit(server, |config| {
                // It goes round in more steps than a round has faults.
                let last = config.max_model_len.filter(|&len| len + 8 > self.context);
                config.max_model_len = Some(last.unwrap_or(self.context) - 1);
            }),
            Fault::Drain | Fault::DrainTimeout => {
                self.target.draining(fault);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A keeper may read the file at any moment, so it changes at once.
    fn edit(&self, server: &Server, change: impl FnOnce(&mut Config)) -> Result<()> {
        let mut config = self.config.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut config);
        let draft = server.config_path().with_extension("new");
        fs::write(&draft, config.toml())?;
        Ok(fs::rename(draft, server.config_path())?)
    }
}
