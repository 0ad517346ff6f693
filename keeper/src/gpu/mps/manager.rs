//! The MPS manager process: it runs one private MPS control daemon, and does all the talking to it.
//!
//! So a daemon that hangs cannot stall the keeper, and one that no keeper adopts is still shut down.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use standfast_control::{MpsCommand, Report};
use standfast_ipc::{KeeperChannel, monotonic_now};

use super::logs;
use super::policy::UNKNOWN_CLIENT;
use crate::gpu::POLL_PAUSE;
use crate::process::awake_clock::AwakeClock;
use crate::process::mps_control::{MpsControl, PIPES, PROGRAM, TIMEOUT, is_running};

pub const LOGS: &str = "CUDA_MPS_LOG_DIRECTORY";
pub const PIPES_PREFIX: &str = "standfast-mps-";

const PIPES_LINK: &str = "pipes";
const LOGGED_FAULT: &str = "the MPS server logged a fatal GPU error";

enum ManagerEvent {
    Command(MpsCommand),
    Failure(&'static str),
}

pub fn run_mps_manager(channel: &Arc<KeeperChannel>) -> Result<()> {
    let folder = |name| env::var_os(name).map(PathBuf::from).with_context(|| format!("{name} is not set"));
    let (pipes, log_folder) = (folder(PIPES)?, folder(LOGS)?);
    replace_predecessor(&pipes, &log_folder)?;
    let log = File::options().append(true).create(true).open(log_folder.join(logs::NAMES[0]))?;
    let daemon = Command::new(PROGRAM).arg("-f").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
    let mut daemon =
        daemon.with_context(|| format!("cannot run {PROGRAM}; install NVIDIA's MPS programs, or put them on PATH"))?;
    let (mut clock, control) = (AwakeClock::default(), MpsControl(&pipes));
    while let Err(error) = control.servers() {
        let may_start = daemon.try_wait()?.is_none() && clock.read(monotonic_now()) < TIMEOUT;
        ensure!(may_start, "the MPS daemon did not start: {error:#}");
        thread::sleep(POLL_PAUSE);
    }
    let (events, inbox) = mpsc::channel();
    report_after(&events, "the MPS daemon died", move || daemon.wait().map(drop));
    let (commands, sender) = (Arc::clone(channel), events.clone());
    thread::spawn(move || {
        while let Ok(Some((command, _))) = commands.next_command() {
            let _ = sender.send(ManagerEvent::Command(command));
        }
        sender.send(ManagerEvent::Command(MpsCommand::Stop { after_fault: false }))
    });

    // The keeper may have gone, and the daemon must be stopped all the same.
    let report = |report| _ = channel.report(&report);
    channel.declare(&Report::Serving);
    let mut is_watching = false;
    let failure = loop {
        let outcome = match inbox.recv()? {
            ManagerEvent::Command(MpsCommand::Confirm { pid }) => control.server_of(pid).map(|server| {
                if let Some(server) = server.filter(|_| !std::mem::replace(&mut is_watching, true)) {
                    watch_server(server, log_folder.clone(), &events);
                }
                report(Report::Client { pid, server });
            }),
            // The client may have died of a fault, or before it could hear of one.
            ManagerEvent::Command(MpsCommand::End { .. } | MpsCommand::EndDeadClients)
                if logs::show_a_fault(&log_folder) =>
            {
                Err(anyhow!(LOGGED_FAULT))
            }
            ManagerEvent::Command(MpsCommand::End { pid }) => control.end(pid).map(|()| report(Report::Ended { pid })),
            ManagerEvent::Command(MpsCommand::EndDeadClients) => {
                end_dead_clients(control).map(|()| report(Report::Ended { pid: UNKNOWN_CLIENT }))
            }
            ManagerEvent::Command(MpsCommand::Stop { after_fault: true }) => break None,
            ManagerEvent::Command(MpsCommand::Stop { after_fault: false }) => {
                for (_, pid) in control.clients().unwrap_or_default() {
                    let _ = control.end(pid).map(|()| report(Report::Ended { pid }));
                }
                break None;
            }
            ManagerEvent::Failure(what) => Err(anyhow!(what)),
        };
        if let Err(error) = outcome {
            break Some(error);
        }
    };
    if let Some(error) = failure {
        report(Report::Fault { error: format!("{error:#}"), suspect: logs::show_a_fault(&log_folder) });
    }
    control.quit();
    report(Report::Culprits(logs::culprit(&log_folder).into_iter().collect()));
    // Its keeper does this too, unless that is the one who has died.
    let _ = fs::remove_dir_all(pipes);
    Ok(())
}

/// A daemon whose MPS manager and keeper were both killed is still running. A link beside the logs leads to it.
pub fn find_leftover_daemon(log_folder: &Path) -> Option<PathBuf> {
    let is_ours = |name: &OsStr| name.as_encoded_bytes().starts_with(PIPES_PREFIX.as_bytes());
    let pipes = fs::read_link(log_folder.join(PIPES_LINK)).ok()?;
    (pipes.is_dir() && pipes.file_name().is_some_and(is_ours)).then_some(pipes)
}

fn replace_predecessor(pipes: &Path, log_folder: &Path) -> io::Result<()> {
    if let Some(old) = find_leftover_daemon(log_folder) {
        MpsControl(&old).quit();
        let _ = fs::remove_dir_all(old);
    }
    let link = log_folder.join(PIPES_LINK);
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(pipes, link)
}

fn report_after(
    events: &Sender<ManagerEvent>,
    what: &'static str,
    wait: impl FnOnce() -> io::Result<()> + Send + 'static,
) {
    let events = events.clone();
    thread::spawn(move || match wait() {
        Ok(()) => _ = events.send(ManagerEvent::Failure(what)),
        Err(error) => tracing::warn!("cannot watch whether {what}: {error}"),
    });
}

/// An idle client would notice neither the server's death nor a fault until it was needed.
fn watch_server(server: u32, log_folder: PathBuf, events: &Sender<ManagerEvent>) {
    report_after(events, LOGGED_FAULT, move || logs::wait_for_a_fault(&log_folder));
    report_after(events, "the MPS server died", move || {
        match pidfd_open(Pid::from_raw(server as i32).ok_or(Errno::INVAL)?, PidfdFlags::empty()) {
            Ok(server) => Ok(retry_on_intr(|| poll(&mut [PollFd::new(&server, PollFlags::IN)], None)).map(drop)?),
            Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    });
}

fn end_dead_clients(control: MpsControl<'_>) -> Result<()> {
    control.clients()?.into_iter().filter(|&(_, pid)| !is_running(pid)).try_for_each(|(_, pid)| control.end(pid))
}
