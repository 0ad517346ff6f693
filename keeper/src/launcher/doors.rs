//! Handles on the processes' doors, by which the next keeper finds them even if the state directory has been deleted
//! and the last keeper has had no time to repair it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::process::{Pid, test_kill_process};
use standfast_ipc::Hall;

use crate::state_dir::{self, Stamp};

#[derive(Default)]
pub struct Doors {
    /// With their labels.
    pinned: HashMap<Pid, (OwnedFd, Option<String>)>,
    stamp: Stamp,
}

impl Doors {
    /// Call it every tick.
    pub fn follow(&mut self, state_dir: &Path) {
        let stamp = state_dir::stamp(state_dir);
        if std::mem::replace(&mut self.stamp, stamp) == stamp {
            return;
        }
        self.pinned.retain(|&pid, _| test_kill_process(pid).is_ok());
        let Ok(hall) = Hall::open(&state_dir.join(state_dir::HALL)) else { return };
        for name in hall.names().unwrap_or_default() {
            let pid = name.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw);
            // A label may be deleted a moment before its door.
            let earlier_label = pid.and_then(|pid| self.pinned.get(&pid)?.1.clone());
            self.pinned.extend(pid.zip(hall.pin(&name).map(|door| (door, hall.label_of(&name).or(earlier_label)))));
        }
    }

    /// Before a keeper is started, which makes real doors in place of these.
    pub fn restore(&self, state_dir: &Path) {
        if self.pinned.is_empty() {
            return;
        }
        let Ok(hall) = state_dir::create_hall(state_dir).and_then(|folder| Hall::open(&folder)) else { return };
        for (pid, (door, label)) in &self.pinned {
            let name = pid.as_raw_pid().to_string();
            if !hall.has_door(&name) {
                let _ =
                    label.iter().try_for_each(|label| hall.label(&name, label)).and_then(|()| hall.link(&name, door));
            }
        }
    }
}
