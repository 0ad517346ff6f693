//! The keeper's end of its link to the launcher.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::{io, thread};

use anyhow::{Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use standfast_ipc::{Link, UNNAMED, exit_failing};
use standfast_journal::Heartbeat;

use super::launcher_protocol::{Begin, SavedCommand, ToKeeper, ToLauncher};
use crate::process::child::Event;

pub struct LauncherLink {
    link: Link,
    pub pidfd: OwnedFd,
    pub begin: Begin,
}

impl LauncherLink {
    /// From here on, this process dies with the launcher. It also returns the command that was saved last.
    pub fn open(heartbeat: &Heartbeat, events: Sender<Event>) -> Result<(Arc<Self>, SavedCommand)> {
        // A keeper that is stopped would not notice the link closing.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let link = Link::from_stdin()?;
        link.send(&ToLauncher::Hello, &[(UNNAMED, heartbeat.memory().as_fd())])?;
        let (begin, mut handles) = loop {
            match link.receive()? {
                Some((ToKeeper::Begin(begin), handles)) => break (begin, handles),
                Some((ToKeeper::Stop(_), _)) => {}
                None => bail!("the launcher has gone"),
            }
        };
        let launcher = Arc::new(Self { link, pidfd: handles.take(UNNAMED)?, begin });
        let shared = Arc::clone(&launcher);
        thread::Builder::new().name("launcher-link".into()).spawn(move || {
            while let Ok(Some((ToKeeper::Stop(stops), _))) = shared.link.receive() {
                let _ = events.send(Event::Stop(stops));
            }
            exit_failing(1);
        })?;
        Ok((launcher, SavedCommand::from_handles(&mut handles)?))
    }

    /// Gives the launcher the command with which to start the next keeper.
    pub fn save(&self, command: &SavedCommand) -> io::Result<()> {
        self.link.send(&ToLauncher::Serving, &command.handles()?.borrow())
    }

    /// Tells the launcher of signals to stop, so that the next keeper goes on stopping.
    pub fn note_stops(&self, stops: u32) {
        let _ = self.link.send(&ToLauncher::Stopping(stops), &[]);
    }
}
