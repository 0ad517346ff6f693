//! The signals that the keeper heeds, from its first moment and across an upgrade.

use std::io::IsTerminal;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use standfast_ipc::hold_signals;

use crate::child::Event;
use crate::reception::Reception;

pub const HEEDED: [i32; 4] = [SIGHUP, SIGINT, SIGTERM, SIGUSR2];
/// A SIGHUP this soon after the terminal has closed is the terminal's.
const HANG_UP_WINDOW: Duration = Duration::from_secs(2);

/// They wait in the result until [`forward`]. That includes any that the keeper before an upgrade has held back.
pub fn catch() -> io::Result<Signals> {
    Signals::new(HEEDED).inspect(|_| hold_signals(&HEEDED, false))
}

pub fn forward(mut signals: Signals, events: Sender<Event>, reception: Arc<Reception>) {
    thread::spawn(move || {
        let (mut stops, has_just_lost_terminal) = (0, watch_terminal());
        for signal in signals.forever() {
            if signal == SIGUSR2 {
                reception.request_upgrade(None);
                continue;
            }
            // A terminal that closes sends the same signal, and may send it twice.
            if signal == SIGHUP && !has_just_lost_terminal() {
                let _ = events.send(Event::Reload);
                continue;
            } else if signal == SIGHUP && stops > 0 {
                continue;
            }
            stops += 1;
            // Start-up may be waiting for the driver, or for an earlier server's drain.
            if stops > 1 && reception.pulse.beats() == 0 {
                let _ = emulate_default_handler(signal);
            }
            let _ = events.send(Event::Signal);
        }
    });
}

fn watch_terminal() -> impl Fn() -> bool {
    static LOST_AT: OnceLock<Instant> = OnceLock::new();
    let had_terminal = io::stderr().is_terminal();
    if had_terminal {
        thread::spawn(|| {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(&io::stderr(), PollFlags::empty())], None));
            LOST_AT.get_or_init(Instant::now);
        });
    }
    move || had_terminal && !io::stderr().is_terminal() && LOST_AT.get_or_init(Instant::now).elapsed() < HANG_UP_WINDOW
}
