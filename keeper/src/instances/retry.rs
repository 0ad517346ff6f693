//! When a model that has failed to load or to wake is tried again. It reads no clock.

use std::fmt;
use std::time::Duration;

const DELAY_FIRST: Duration = Duration::from_secs(1);
const DELAY_MAX: Duration = Duration::from_mins(5);

#[derive(Default)]
pub struct LoadRetry {
    retries: u32,
    /// `None` until the failure has been noticed.
    due: Option<Duration>,
}

/// A parked model's GPU has failed the self-test.
#[derive(Default)]
pub struct WakeFailure {
    /// Of the latest attempt.
    pub error: String,
    pub retry: LoadRetry,
}

/// An attempt has given way to a change that somebody is waiting for. That is no failure.
#[derive(Debug)]
pub struct Preempted;

impl LoadRetry {
    pub fn at_once() -> Self {
        Self { retries: 0, due: Some(Duration::ZERO) }
    }

    pub fn is_due(&mut self, now: Duration) -> bool {
        now >= *self.due.get_or_insert(now + DELAY_FIRST)
    }

    /// After a further failure. Returns the delay.
    pub fn postpone(&mut self, now: Duration) -> Duration {
        self.retries = self.retries.saturating_add(1);
        let delay = DELAY_MAX.min(DELAY_FIRST * (1 << self.retries.min(16)));
        self.due = Some(now + delay);
        delay
    }
}

impl fmt::Display for Preempted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("its load has given way to another change")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_from_a_second_to_five_minutes() {
        let (mut retry, mut attempts_s) = (LoadRetry::default(), Vec::new());
        for now in (0..1200).map(Duration::from_secs) {
            if retry.is_due(now) {
                attempts_s.push(now.as_secs());
                retry.postpone(now);
            }
        }
        assert_eq!(attempts_s, [1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]);
    }
}
