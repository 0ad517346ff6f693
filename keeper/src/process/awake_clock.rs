//! A clock for timeouts that a stall of the whole machine must not trip.

use std::time::Duration;

/// A longer gap between two readings means that the reader was held up, and so most likely was what it waits for.
const INTERVAL_MAX: Duration = Duration::from_secs(1);

/// It starts at its first reading, and must be read several times a second.
#[derive(Default)]
pub struct AwakeClock {
    last_reading: Option<Duration>,
    elapsed: Duration,
}

impl AwakeClock {
    /// `now` is a reading of the monotonic clock.
    pub fn read(&mut self, now: Duration) -> Duration {
        let last = self.last_reading.replace(now).unwrap_or(now);
        self.elapsed += now.saturating_sub(last).min(INTERVAL_MAX);
        self.elapsed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_as_one_second() {
        let mut clock = AwakeClock::default();
        let readings_ms = [5000, 5100, 65_000, 65_100].map(|now| clock.read(Duration::from_millis(now)).as_millis());
        assert_eq!(readings_ms, [0, 100, 1100, 1200]);
    }
}
