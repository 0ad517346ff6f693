//! The warden process: it runs one private MPS control daemon, and does all the talking to it.
//!
//! So a daemon that hangs cannot stall the keeper, and one that no keeper adopts is still shut down.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use standfast_control::{Report, WardenOrder};
use standfast_ipc::Tether;

use super::adoption::UNKNOWN_CLIENT;
use super::probe::PIPES;
use super::{is_running, logs};

pub const PROGRAM: &str = "nvidia-cuda-mps-control";
pub const LOGS: &str = "CUDA_MPS_LOG_DIRECTORY";
pub const PIPES_PREFIX: &str = "standfast-mps-";

const QUIT: &str = "quit -t 2";
const LOGGED_FAULT: &str = "the MPS server logged a fatal error";
const PATIENCE: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(20);

enum News {
    Order(WardenOrder),
    Trouble(&'static str),
}

pub fn run_warden(tether: &Arc<Tether>) -> Result<()> {
    let folder = |name| env::var_os(name).map(PathBuf::from).with_context(|| format!("{name} is not set"));
    let (pipes, log_folder) = (folder(PIPES)?, folder(LOGS)?);
    replace_predecessor(&pipes, &log_folder)?;
    let log = File::options().append(true).create(true).open(log_folder.join(logs::NAMES[0]))?;
    let daemon = Command::new(PROGRAM).arg("-f").stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
    let mut daemon =
        daemon.with_context(|| format!("cannot run {PROGRAM}; install NVIDIA's MPS programs, or put them on PATH"))?;
    let start = Instant::now();
    while let Err(error) = control("get_server_list") {
        ensure!(daemon.try_wait()?.is_none() && start.elapsed() < PATIENCE, "the MPS daemon did not start: {error:#}");
        thread::sleep(POLL_PAUSE);
    }
    let (news, inbox) = mpsc::channel();
    tell_after(&news, "the MPS daemon died", move || daemon.wait().map(drop));
    let (orders, sender) = (Arc::clone(tether), news.clone());
    thread::spawn(move || {
        while let Ok(Some((order, _))) = orders.next_order() {
            let _ = sender.send(News::Order(order));
        }
        sender.send(News::Order(WardenOrder::Stop { after_fault: false }))
    });

    // The keeper may have gone, and the daemon must be stopped all the same.
    let report = |report| _ = tether.report(&report);
    tether.declare(&Report::Serving);
    let mut is_watching = false;
    let trouble = loop {
        let outcome = match inbox.recv()? {
            News::Order(WardenOrder::Confirm { pid }) => server_of(pid).map(|server| {
                if let Some(server) = server.filter(|_| !std::mem::replace(&mut is_watching, true)) {
                    watch_server(server, log_folder.clone(), &news);
                }
                report(Report::Client { pid, server });
            }),
            // The client may have died of a fault, or before it could hear of one.
            News::Order(WardenOrder::End { .. } | WardenOrder::EndTheDead) if logs::show_a_fault(&log_folder) => {
                Err(anyhow!(LOGGED_FAULT))
            }
            News::Order(WardenOrder::End { pid }) => end(pid).map(|()| report(Report::Ended { pid })),
            News::Order(WardenOrder::EndTheDead) => {
                end_the_dead().map(|()| report(Report::Ended { pid: UNKNOWN_CLIENT }))
            }
            News::Order(WardenOrder::Stop { after_fault: true }) => break None,
            News::Order(WardenOrder::Stop { after_fault: false }) => {
                for (_, pid) in clients().unwrap_or_default() {
                    let _ = end(pid).map(|()| report(Report::Ended { pid }));
                }
                break None;
            }
            News::Trouble(what) => Err(anyhow!(what)),
        };
        if let Err(error) = outcome {
            break Some(error);
        }
    };
    if let Some(error) = trouble {
        report(Report::Fault { error: format!("{error:#}"), suspect: logs::show_a_fault(&log_folder) });
    }
    let _ = control(QUIT);
    report(Report::Culprits(logs::culprits(&log_folder)));
    // Its keeper does this too, unless that is the one who has died.
    let _ = fs::remove_dir_all(pipes);
    Ok(())
}

/// A daemon whose warden and keeper were both killed is still running. A link beside the logs leads to it.
fn replace_predecessor(pipes: &Path, log_folder: &Path) -> io::Result<()> {
    let link = log_folder.join("pipes");
    if let Ok(old) = fs::read_link(&link) {
        if old.is_dir()
            && old.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PIPES_PREFIX.as_bytes()))
        {
            let _ = control_with(Command::new(PROGRAM).env(PIPES, &old), QUIT);
            let _ = fs::remove_dir_all(old);
        }
        fs::remove_file(&link)?;
    }
    std::os::unix::fs::symlink(pipes, link)
}

fn tell_after(news: &Sender<News>, what: &'static str, wait: impl FnOnce() -> io::Result<()> + Send + 'static) {
    let news = news.clone();
    thread::spawn(move || match wait() {
        Ok(()) => _ = news.send(News::Trouble(what)),
        Err(error) => tracing::warn!("cannot watch whether {what}: {error}"),
    });
}

/// An idle client would notice neither the server's death nor a fault until it was needed.
fn watch_server(server: u32, log_folder: PathBuf, news: &Sender<News>) {
    tell_after(news, LOGGED_FAULT, move || logs::wait_for_a_fault(&log_folder));
    tell_after(news, "the MPS server died", move || {
        match pidfd_open(Pid::from_raw(server as i32).ok_or(Errno::INVAL)?, PidfdFlags::empty()) {
            Ok(server) => Ok(retry_on_intr(|| poll(&mut [PollFd::new(&server, PollFlags::IN)], None)).map(drop)?),
            Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    });
}

fn end_the_dead() -> Result<()> {
    clients()?.into_iter().filter(|&(_, pid)| !is_running(pid)).try_for_each(|(_, pid)| end(pid))
}

fn end(pid: u32) -> Result<()> {
    let start = Instant::now();
    // A client that has died cannot be terminated, but leaves the list once the server has cleaned up after it.
    while let Some(server) = server_of(pid)? {
        if control(&format!("terminate_client {server} {pid}"))?.trim() == "0" {
            break;
        }
        ensure!(start.elapsed() < PATIENCE, "the MPS server cannot end its client {pid}");
        thread::sleep(POLL_PAUSE);
    }
    Ok(())
}

fn server_of(client: u32) -> Result<Option<u32>> {
    Ok(clients()?.into_iter().find(|&(_, pid)| pid == client).map(|(server, _)| server))
}

/// Each client, after its server.
fn clients() -> Result<Vec<(u32, u32)>> {
    // Other lines are messages, such as that a server was not found.
    let pids = |command: &str| {
        control(command).map(|text| text.lines().filter_map(|line| line.trim().parse().ok()).collect::<Vec<u32>>())
    };
    let mut clients = Vec::new();
    for server in pids("get_server_list")? {
        clients.extend(pids(&format!("get_client_list {server}"))?.into_iter().map(|client| (server, client)));
    }
    Ok(clients)
}

fn control(command: &str) -> Result<String> {
    control_with(&mut Command::new(PROGRAM), command)
}

fn control_with(program: &mut Command, command: &str) -> Result<String> {
    let (mut output, writer) = io::pipe()?;
    let mut front_end = program.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command holds the pipe's writing end, and the output has no end until it lets go.
    program.stdout(Stdio::null()).stderr(Stdio::null());
    // If it has exited already, its status says why.
    let _ = front_end.stdin.take().map(|mut input| input.write_all(format!("{command}\n").as_bytes()));
    let (finished, inbox) = mpsc::channel();
    thread::spawn(move || {
        let mut text = String::new();
        finished.send(output.read_to_string(&mut text).map(|_| text))
    });
    let text = inbox.recv_timeout(PATIENCE).inspect_err(|_| _ = front_end.kill());
    let status = front_end.wait()?;
    let text = text.with_context(|| format!("the MPS daemon does not answer `{command}`"))??;
    ensure!(status.success(), "`{command}` failed: {}", text.trim());
    Ok(text)
}
