//! How a step's time grows with its rows, fitted to the steps that have been measured.

/// About so many recent steps count.
const SAMPLES_MAX: f32 = 32.0;
/// Rows that vary by less than this variance say less about a row's time than the guess does.
const GUESS_VARIANCE: f32 = 0.1;
/// A step that is off by more than this factor is an accident, or shows that the others were.
const SURPRISE: f32 = 2.0;

/// In seconds.
#[derive(Clone, Copy, Debug)]
pub struct StepTime {
    pub fixed: f32,
    pub per_row: f32,
}

impl StepTime {
    pub fn of(self, rows: usize) -> f32 {
        self.fixed + self.per_row * rows as f32
    }

    pub fn times(self, factor: f32) -> Self {
        Self { fixed: self.fixed * factor, per_row: self.per_row * factor }
    }
}

/// Moving averages for a line of least squares.
#[derive(Clone, Copy, Default)]
pub struct StepTimes {
    samples: f32,
    rows: f32,
    seconds: f32,
    variance: f32,
    covariance: f32,
}

impl StepTimes {
    /// The guess is that the fixed part takes as long as `weight_rows`.
    pub fn fit(&self, weight_rows: f32) -> Option<StepTime> {
        (self.seconds > 0.0).then(|| {
            let guess = self.seconds / (self.rows + weight_rows);
            let slope = (self.covariance + GUESS_VARIANCE * guess) / (self.variance + GUESS_VARIANCE);
            let per_row = slope.clamp(0.0, self.seconds / self.rows);
            StepTime { fixed: self.seconds - per_row * self.rows, per_row }
        })
    }

    pub fn record(&mut self, rows: usize, seconds: f32, expected: Option<StepTime>) {
        let expected = expected.map_or(seconds, |expected| expected.of(rows));
        if seconds * SURPRISE < expected {
            *self = Self::default();
        }
        self.samples = (self.samples + 1.0).min(SAMPLES_MAX);
        let (weight, more_rows) = (self.samples.recip(), rows as f32 - self.rows);
        let more_seconds = seconds.min(expected * SURPRISE) - self.seconds;
        self.rows += weight * more_rows;
        self.seconds += weight * more_seconds;
        self.variance = (1.0 - weight) * (self.variance + weight * more_rows * more_rows);
        self.covariance = (1.0 - weight) * (self.covariance + weight * more_rows * more_seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(steps: impl IntoIterator<Item = (usize, f32)>) -> [f32; 2] {
        let mut times = StepTimes::default();
        steps.into_iter().for_each(|(rows, seconds)| times.record(rows, seconds, times.fit(4.0)));
        times.fit(4.0).map(|StepTime { fixed, per_row }| [fixed, per_row].map(f32::round)).unwrap()
    }

    #[test]
    fn the_guess_stands_until_rows_vary() {
        assert_eq!(fitted([(1, 50.0); 99]), [40.0, 10.0]);
        assert_eq!(fitted((0..99).map(|step| 1 + step % 9).map(|rows| (rows, 48.0 + 2.0 * rows as f32))), [48.0, 2.0]);
    }

    #[test]
    fn a_cold_start_or_a_stall_leaves_little_trace() {
        assert_eq!(fitted([(1, 9000.0), (1, 50.0)]), [40.0, 10.0]);
        assert_eq!(fitted([(1, 50.0); 99].into_iter().chain([(1, 9000.0)])), [41.0, 10.0]);
    }
}
