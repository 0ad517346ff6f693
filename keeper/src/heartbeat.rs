//! The keeper's own pulse, by which its launcher and its gateway see that it is awake.

use std::io;
use std::sync::OnceLock;

use standfast_control::Task;
use standfast_journal::Pulse;

static OWN: OnceLock<&Pulse> = OnceLock::new();

/// It beats once start-up is over.
pub fn create() -> io::Result<&'static Pulse> {
    Pulse::create(1)?.into_own().map(|pulse| *OWN.get_or_init(|| pulse))
}

/// For a wait that may rightly be long, such as one for the GPU's driver. It does not count as a hang.
pub fn excused<T>(wait: impl FnOnce() -> T) -> T {
    OWN.get().inspect(|pulse| pulse.begin(0, Task { until: 1, ..Task::default() }));
    let outcome = wait();
    OWN.get().inspect(|pulse| pulse.finish(0));
    outcome
}

/// `None` while a keeper need not beat.
pub fn due_beats(pulse: &Pulse) -> Option<u64> {
    Some(pulse.beats()).filter(|&beats| beats > 0 && pulse.tasks().is_empty())
}
