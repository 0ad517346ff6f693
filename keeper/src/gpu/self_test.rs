//! Limits the time of the self-test that a loader or a migrator runs. It reads no clock.

use std::time::Duration;

use anyhow::{Result, ensure};
use standfast_control::Report;

use crate::process::awake_clock::AwakeClock;

pub struct SelfTestTimer {
    timeout: Duration,
    /// From the test's start until it has passed.
    clock: Option<AwakeClock>,
}

impl SelfTestTimer {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, clock: None }
    }

    /// Says whether the report was about the self-test.
    pub fn handle_report(&mut self, report: &Report) -> bool {
        match report {
            Report::SelfTestStarted => self.clock = Some(AwakeClock::default()),
            Report::Passed => self.clock = None,
            _ => return false,
        }
        true
    }

    /// Whether the test has started and has not passed.
    pub fn is_running(&self) -> bool {
        self.clock.is_some()
    }

    /// Call it at least every tick.
    pub fn check(&mut self, now: Duration) -> Result<()> {
        ensure!(
            self.clock.as_mut().is_none_or(|clock| clock.read(now) <= self.timeout),
            "the GPU failed its self-test: it did not finish within limits.self_test_timeout ({:?}); see whether \
             nvidia-smi answers, or use another GPU or --device cpu",
            self.timeout
        );
        Ok(())
    }
}
