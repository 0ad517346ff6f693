//! Waiting for this executor's share of its device.

use std::thread;
use std::time::Duration;

use standfast_ipc::monotonic_now;
use standfast_journal::{Journal, ShareSlot, ShareTable};

use super::interruption;

/// Long beside an operation on the CPU and a step on a GPU, and too short for a reader to notice.
const CPU_ROUND: Duration = Duration::from_millis(20);
const GPU_ROUND: Duration = Duration::from_millis(100);
const POLL_PAUSE: Duration = Duration::from_micros(500);
/// A share can be too small to be found by polling, and no wait may look like a hang.
const WAIT_MAX: Duration = Duration::from_millis(200);

pub struct TimeSlicer {
    pub share_table: ShareTable,
    pub share_slot: ShareSlot,
    pub journal: &'static Journal,
}

impl TimeSlicer {
    pub fn set_weight(&self, weight: f64) {
        self.share_table.set_weight(self.share_slot, weight as f32);
    }

    /// Before each operation on the CPU: how many of the `threads` it may use.
    pub fn wait_for_threads(&self, threads: usize) -> usize {
        poll(|| {
            interruption::check(self.journal);
            Some(self.share_table.threads(self.share_slot, threads, || phase(CPU_ROUND))).filter(|&share| share > 0)
        })
        .unwrap_or(1)
    }

    /// Before each step on a GPU.
    pub fn wait_for_gpu(&self) {
        poll(|| {
            interruption::check(self.journal);
            self.share_table.has_turn(self.share_slot, phase(GPU_ROUND)).then_some(())
        });
    }
}

fn phase(round: Duration) -> f64 {
    monotonic_now().div_duration_f64(round).fract()
}

fn poll<T>(look: impl Fn() -> Option<T>) -> Option<T> {
    look().or_else(|| {
        let deadline = monotonic_now() + WAIT_MAX;
        std::iter::repeat_with(|| thread::sleep(POLL_PAUSE))
            .take_while(|()| monotonic_now() < deadline)
            .find_map(|()| look())
    })
}
