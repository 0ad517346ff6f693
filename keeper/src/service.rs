//! What the keeper tells systemd. Without it, this does nothing.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use sd_notify::{NotifyState, notify};

use crate::reception::Reception;

pub fn announce_ready() {
    let _ = notify(false, &[NotifyState::Ready]);
}

/// Keeps `WatchdogSec` from running out, for as long as the keeper is starting or its pulse beats.
pub fn answer_watchdog(reception: Arc<Reception>) {
    let mut timeout_us = 0;
    if sd_notify::watchdog_enabled(false, &mut timeout_us) {
        thread::spawn(move || {
            let mut seen = 0;
            loop {
                let beats = reception.pulse.beats();
                if std::mem::replace(&mut seen, beats) != beats || beats == 0 {
                    let _ = notify(false, &[NotifyState::Watchdog]);
                }
                thread::sleep(Duration::from_micros(timeout_us / 4));
            }
        });
    }
}
