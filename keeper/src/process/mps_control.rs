//! Commands to an MPS control daemon, through NVIDIA's front end.

use std::io::{self, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use standfast_ipc::monotonic_now;

use super::awake_clock::AwakeClock;
use super::heartbeat;

/// The variable that names the folder in which a daemon listens.
pub const PIPES: &str = "CUDA_MPS_PIPE_DIRECTORY";
pub const PROGRAM: &str = "nvidia-cuda-mps-control";
pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const POLL_PAUSE: Duration = Duration::from_millis(20);

/// The daemon that listens in this folder.
#[derive(Clone, Copy)]
pub struct MpsControl<'a>(pub &'a Path);

impl MpsControl<'_> {
    /// Returns once none of a client's work is running. If it lives, it can then be killed with no harm to the others.
    pub fn end(self, pid: u32) -> Result<()> {
        let mut clock = AwakeClock::default();
        while let Some(server) = self.server_of(pid)? {
            // A client takes part in its termination. A dead one leaves the list once the server has cleaned up after
            // it.
            if is_running(pid) && self.run(&format!("terminate_client {server} {pid}"))?.trim() == "0" {
                break;
            }
            ensure!(clock.read(monotonic_now()) < TIMEOUT, "the MPS server cannot end its client {pid}");
            thread::sleep(POLL_PAUSE);
        }
        Ok(())
    }

    /// For the keeper, where it cannot wait for an MPS manager's answer. The kill follows in any case.
    pub fn end_before_kill(self, pid: u32) {
        if let Err(error) = heartbeat::during_long_wait(|| self.end(pid)) {
            tracing::debug!(pid, "a client of MPS is killed unannounced: {error:#}");
        }
    }

    pub fn server_of(self, client: u32) -> Result<Option<u32>> {
        Ok(self.clients()?.into_iter().find(|&(_, pid)| pid == client).map(|(server, _)| server))
    }

    /// Pairs of a server and one of its clients.
    pub fn clients(self) -> Result<Vec<(u32, u32)>> {
        let mut clients = Vec::new();
        for server in self.servers()? {
            clients.extend(self.pids(&format!("get_client_list {server}"))?.into_iter().map(|client| (server, client)));
        }
        Ok(clients)
    }

    pub fn servers(self) -> Result<Vec<u32>> {
        self.pids("get_server_list")
    }

    /// The command fails if the server had to be forced, which does not matter.
    pub fn quit(self) {
        let _ = self.run("quit -t 2");
    }

    /// Other lines are messages, such as that a server was not found.
    fn pids(self, command: &str) -> Result<Vec<u32>> {
        Ok(self.run(command)?.lines().filter_map(|line| line.trim().parse().ok()).collect())
    }

    fn run(self, command: &str) -> Result<String> {
        let (mut output, writer) = io::pipe()?;
        // The output has no end while a `Command` holds the pipe's writing end, so this one is not kept.
        let mut front_end = Command::new(PROGRAM)
            .env(PIPES, self.0)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        // If it has exited already, its status says why.
        let _ = front_end.stdin.take().map(|mut input| input.write_all(format!("{command}\n").as_bytes()));
        let (finished, inbox) = mpsc::channel();
        thread::spawn(move || {
            let mut text = String::new();
            finished.send(output.read_to_string(&mut text).map(|_| text))
        });
        let mut clock = AwakeClock::default();
        let text = loop {
            match inbox.recv_timeout(POLL_PAUSE) {
                Err(RecvTimeoutError::Timeout) if clock.read(monotonic_now()) < TIMEOUT => {}
                outcome => break outcome.inspect_err(|_| _ = front_end.kill()),
            }
        };
        let status = front_end.wait()?;
        let text = text.with_context(|| format!("the MPS daemon does not answer `{command}`"))??;
        ensure!(status.success(), "`{command}` failed: {}", text.trim());
        Ok(text)
    }
}

/// A zombie has closed its files, and with them its GPU context.
pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}
