use std::time::Duration;

use anyhow::{Result, ensure};

use super::Lengths;
use crate::trace::{BLOCK_TOKENS, Row, TOKENS_MAX};

const SCHEDULE_DAYS_MAX: f64 = 1000.0;

/// What to send and when, before anything is known about a server.
pub struct Workload {
    /// In the order of their times. There is at least one.
    pub requests: Vec<Request>,
    /// The most in flight.
    pub concurrency: Option<usize>,
    /// The prompt tokens in each of a request's blocks.
    pub block_tokens: f64,
    pub seed: u64,
    pub description: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// From the start of the run. Without one, it is due as soon as there is room in flight.
    pub at: Option<Duration>,
    pub lengths: Lengths,
    /// Prompts are equal as far as these are.
    pub blocks: Vec<u64>,
}

impl Workload {
    pub fn closed_loop(count: usize, lengths: Lengths, concurrency: usize, seed: u64) -> Self {
        let requests = vec![Request { at: None, lengths, blocks: Vec::new() }; count];
        let description = format!("{count} requests of {lengths}, in a closed loop of {concurrency}");
        Self { requests, concurrency: Some(concurrency), block_tokens: BLOCK_TOKENS.into(), seed, description }
    }

    pub fn poisson(count: usize, lengths: Lengths, rate_per_s: f64, seed: u64) -> Result<Self> {
        let (mut rng, mut at_s) = (fastrand::Rng::with_seed(seed), 0.0);
        let mut requests = Vec::new();
        for _ in 0..count {
            requests.push(Request { at: Some(due(at_s)?), lengths, blocks: Vec::new() });
            at_s -= (1.0 - rng.f64()).ln() / rate_per_s;
        }
        let description = format!("{count} requests of {lengths}, in Poisson arrivals at {rate_per_s} a second");
        Ok(Self { requests, concurrency: None, block_tokens: BLOCK_TOKENS.into(), seed, description })
    }

    pub fn replay(mut rows: Vec<Row>, time_scale: f64, length_scale: f64, seed: u64) -> Result<Self> {
        rows.sort_by_key(|row| row.at);
        let start = rows.first().map(|row| row.at).unwrap_or_default();
        // No server takes an empty prompt, or a reply of no tokens.
        let scaled = |tokens: u32| ((f64::from(tokens) * length_scale).round() as u32).clamp(1, TOKENS_MAX);
        let request = |row: Row| {
            let lengths =
                Lengths { prompt_tokens: scaled(row.prompt_tokens), output_tokens: scaled(row.output_tokens) };
            Ok(Request { at: Some(due((row.at - start).as_secs_f64() * time_scale)?), lengths, blocks: row.blocks })
        };
        let requests = rows.into_iter().map(request).collect::<Result<Vec<_>>>()?;
        let span_s = requests.last().and_then(|request| request.at).unwrap_or_default().as_secs_f64();
        let description = format!(
            "{} requests of a trace over {span_s:.1} s, with times scaled by {time_scale} and lengths by {length_scale}",
            requests.len()
        );
        Ok(Self {
            requests,
            concurrency: None,
            block_tokens: f64::from(BLOCK_TOKENS) * length_scale,
            seed,
            description,
        })
    }

    /// Holds scheduled requests back while this many are in flight. Their wait counts as latency.
    pub fn limited(self, concurrency: Option<usize>) -> Self {
        let Some(limit) = concurrency else { return self };
        Self { concurrency, description: format!("{}, at most {limit} in flight", self.description), ..self }
    }
}

fn due(seconds: f64) -> Result<Duration> {
    ensure!(seconds <= SCHEDULE_DAYS_MAX * 86_400.0, "the requests would take over {SCHEDULE_DAYS_MAX} days to send");
    Ok(Duration::from_secs_f64(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: Lengths = Lengths { prompt_tokens: 8, output_tokens: 2 };

    #[test]
    fn poisson_gaps_are_exponential_and_follow_the_seed() {
        let requests = |seed| Workload::poisson(20_001, LENGTHS, 50.0, seed).unwrap().requests;
        let gaps: Vec<_> = requests(1).windows(2).map(|pair| pair[1].at.unwrap() - pair[0].at.unwrap()).collect();
        let mean = gaps.iter().sum::<Duration>() / 20_000;
        let share_above_mean = gaps.iter().filter(|&&gap| gap > mean).count() as f64 / 20_000.0;
        assert!((mean.as_secs_f64() * 50.0 - 1.0).abs() < 0.03 && (share_above_mean - (-1f64).exp()).abs() < 0.02);
        assert!(requests(1) == requests(1) && requests(1) != requests(2));
        assert!(Workload::poisson(3, LENGTHS, 1e-300, 1).is_err());
    }

    #[test]
    fn a_trace_is_sorted_and_scaled() {
        let row = |at_s, prompt_tokens, output_tokens| Row {
            at: Duration::from_secs(at_s),
            prompt_tokens,
            output_tokens,
            blocks: Vec::new(),
        };
        let workload = Workload::replay(vec![row(12, 80, 20), row(4, 3, 0)], 0.25, 0.1, 1).unwrap();
        let planned: Vec<_> = workload.requests.iter().map(|request| (request.at.unwrap(), request.lengths)).collect();
        let least = Lengths { prompt_tokens: 1, output_tokens: 1 };
        assert_eq!(planned, [(Duration::ZERO, least), (Duration::from_secs(2), LENGTHS)]);
    }
}
