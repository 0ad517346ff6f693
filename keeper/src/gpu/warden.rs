//! The warden process: it runs one private MPS control daemon, and does all the talking to it.
//!
//! So a daemon that hangs cannot stall the keeper, and one whose keeper has died is still shut down.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use standfast_control::{Report, WardenOrder};
use standfast_ipc::Link;

use super::probe::PIPES;

pub const PROGRAM: &str = "nvidia-cuda-mps-control";
pub const LOGS: &str = "CUDA_MPS_LOG_DIRECTORY";

const PATIENCE: Duration = Duration::from_secs(10);
const POLL_PAUSE: Duration = Duration::from_millis(20);

enum News {
    Order(WardenOrder),
    Died(&'static str),
}

pub fn run_warden(link: &Arc<Link>) -> Result<()> {
    let daemon = Command::new(PROGRAM).arg("-f").stdin(Stdio::null()).stdout(Stdio::null()).spawn();
    let mut daemon =
        daemon.with_context(|| format!("cannot run {PROGRAM}; install NVIDIA's MPS programs, or put them on PATH"))?;
    let start = Instant::now();
    while let Err(error) = control("get_server_list") {
        ensure!(daemon.try_wait()?.is_none() && start.elapsed() < PATIENCE, "the MPS daemon did not start: {error:#}");
        thread::sleep(POLL_PAUSE);
    }
    let (news, inbox) = mpsc::channel();
    tell_after(&news, "the MPS daemon died", move || _ = daemon.wait());
    let (orders, sender) = (Arc::clone(link), news.clone());
    thread::spawn(move || {
        while let Ok(Some((order, _))) = orders.receive() {
            let _ = sender.send(News::Order(order));
        }
        sender.send(News::Order(WardenOrder::Stop { after_fault: false }))
    });

    // The keeper may have gone, and the daemon must be stopped all the same.
    let report = |report| _ = link.send(&report, &[]);
    report(Report::Serving);
    let mut is_watching = false;
    let trouble = loop {
        let outcome = match inbox.recv()? {
            News::Order(WardenOrder::Confirm { pid }) => server_of(pid).map(|server| {
                if let Some(server) = server.filter(|_| !std::mem::replace(&mut is_watching, true)) {
                    watch_server(server, &news);
                }
                report(Report::Client { pid, server });
            }),
            News::Order(WardenOrder::End { pid }) => end(pid).map(|()| report(Report::Ended { pid })),
            News::Order(WardenOrder::Stop { after_fault: true }) => break None,
            News::Order(WardenOrder::Stop { after_fault: false }) => {
                for (_, pid) in clients().unwrap_or_default() {
                    let _ = end(pid).map(|()| report(Report::Ended { pid }));
                }
                break None;
            }
            News::Died(what) => Err(anyhow!(what)),
        };
        if let Err(error) = outcome {
            break Some(error);
        }
    };
    if let Some(error) = trouble {
        report(Report::Fault { error: format!("{error:#}"), suspect: logs().contains("fatal") });
    }
    let _ = control("quit -t 2");
    report(Report::Culprits(culprits(&logs())));
    // Its keeper does this too, unless that is the one who has died.
    Ok(env::var_os(PIPES).map(fs::remove_dir_all).map_or((), drop))
}

fn tell_after(news: &Sender<News>, what: &'static str, wait: impl FnOnce() + Send + 'static) {
    let news = news.clone();
    thread::spawn(move || {
        wait();
        news.send(News::Died(what))
    });
}

/// An idle client would not notice the server's death until it was needed.
fn watch_server(server: u32, news: &Sender<News>) {
    match Pid::from_raw(server as i32).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(server)) => tell_after(news, "the MPS server died", move || {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(&server, PollFlags::IN)], None));
        }),
        failure => tracing::warn!("cannot watch the MPS server: {failure:?}"),
    }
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
    let (mut output, writer) = io::pipe()?;
    let mut front_end =
        Command::new(PROGRAM).stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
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

fn logs() -> String {
    let folder = PathBuf::from(env::var_os(LOGS).unwrap_or_default());
    ["server.log", "control.log"]
        .map(|name| fs::read_to_string(folder.join(name)).unwrap_or_default())
        .concat()
        .to_lowercase()
}

/// The numbers that follow a mention of what triggered a fault. The wording around them is NVIDIA's to change.
fn culprits(log: &str) -> Vec<u32> {
    let mentions = log.lines().filter_map(|line| Some(line.split_once("trigger")?.1));
    mentions
        .flat_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()))
        .collect()
}
