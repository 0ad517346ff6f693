//! Whether a tenant's limits have room for a request. It reads no clock.

use std::time::Duration;

use jiff::Timestamp;
use standfast_control::Tenant;
use standfast_journal::{TenantUsage, TokenBucket};
use standfast_store::{InFlight, Month};

use crate::error::{ApiError, Limit};

const MINUTE: Duration = Duration::from_mins(1);
/// The `Retry-After` for a limit that frees up when other requests end.
pub const SHORT_WAIT: Duration = Duration::from_secs(1);

pub struct Quota<'a> {
    pub tenant: &'a Tenant,
    pub tenant_usage: TenantUsage<'a>,
    pub in_flight: InFlight,
    /// On the monotonic clock.
    pub now: Duration,
    pub date: Timestamp,
}

/// The tokens that a request counts for until it ends.
#[derive(Clone, Copy)]
pub struct TokenEstimate {
    pub tokens: u64,
    /// The part of `tokens` that it is sure to use. Without `max_tokens` the rest is a guess, which must not get the
    /// request refused for good.
    pub certain_tokens: u64,
}

impl TokenEstimate {
    pub const NONE: Self = Self { tokens: 0, certain_tokens: 0 };
    pub const LEAST: Self = Self { tokens: 1, certain_tokens: 1 };
}

impl Quota<'_> {
    /// If several limits are hit, the error names the one with the longest wait.
    pub fn check(&self, estimate: TokenEstimate, paid_tokens: u64) -> Result<(), ApiError> {
        let unpaid = TokenEstimate { certain_tokens: estimate.certain_tokens.saturating_sub(paid_tokens), ..estimate };
        let budget = self.check_budget(unpaid).filter(|_| paid_tokens == 0 || unpaid.certain_tokens > 0);
        let exceeded = [self.check_concurrency(), self.check_requests(), self.check_tokens(estimate), budget];
        self.refuse(exceeded.into_iter().flatten().max_by_key(|&(_, wait)| wait))
    }

    pub fn check_rate(&self) -> Result<(), ApiError> {
        self.refuse(self.check_requests())
    }

    /// Whether the limits for a minute are at least half free, and `max_concurrent` has room beside `low_priority`
    /// further requests.
    pub fn has_spare_room(&self, low_priority: u32) -> bool {
        let requests = self.in_flight.requests.saturating_add(low_priority);
        self.tenant.max_concurrent.is_none_or(|limit| requests < limit.get())
            && [self.requests(), self.tokens()].into_iter().flatten().all(|bucket| bucket.until_full() <= MINUTE / 2)
    }

    pub fn take(&self, estimate: TokenEstimate) {
        self.requests().inspect(|bucket| bucket.take(1));
        self.tokens().inspect(|bucket| bucket.take(estimate.tokens));
    }

    /// The part of the month's budget that has not been billed.
    pub fn budget_left(&self) -> u64 {
        let billed = self.tenant_usage.month_tokens(Month::of(self.date).number());
        self.tenant.tokens_per_month.map_or(u64::MAX, |limit| limit.get().saturating_sub(billed))
    }

    /// The rate-limit headers as OpenAI sends them, for the limits that the tenant has.
    pub fn headers(&self) -> Vec<(String, String)> {
        let describe = |(unit, bucket): (&str, Option<TokenBucket<'_>>)| {
            let values = bucket.map(|bucket| {
                [bucket.per_minute.to_string(), bucket.remaining().to_string(), format_duration(bucket.until_full())]
            })?;
            Some(
                ["limit", "remaining", "reset"]
                    .map(|name| format!("x-ratelimit-{name}-{unit}"))
                    .into_iter()
                    .zip(values),
            )
        };
        [("requests", self.requests()), ("tokens", self.tokens())].into_iter().filter_map(describe).flatten().collect()
    }

    fn refuse(&self, exceeded: Option<(Limit, Duration)>) -> Result<(), ApiError> {
        exceeded.map_or(Ok(()), |(limit, wait)| Err(ApiError::Limited { limit, wait, headers: self.headers() }))
    }

    fn requests(&self) -> Option<TokenBucket<'_>> {
        Some(self.tenant_usage.requests(self.tenant.requests_per_minute?.get(), self.now))
    }

    fn tokens(&self) -> Option<TokenBucket<'_>> {
        Some(self.tenant_usage.tokens(self.tenant.tokens_per_minute?.get(), self.now))
    }

    fn check_concurrency(&self) -> Option<(Limit, Duration)> {
        let limit = self.tenant.max_concurrent?.get();
        (self.in_flight.requests >= limit).then_some((Limit::Concurrency(limit), SHORT_WAIT))
    }

    fn check_requests(&self) -> Option<(Limit, Duration)> {
        let limit = self.tenant.requests_per_minute?.get();
        let wait = self.requests()?.until_holding(1);
        (!wait.is_zero()).then_some((Limit::Requests(limit), wait))
    }

    fn check_tokens(&self, estimate: TokenEstimate) -> Option<(Limit, Duration)> {
        let limit = self.tenant.tokens_per_minute?.get();
        if estimate.certain_tokens > limit {
            return Some((Limit::TokensAtOnce(estimate.certain_tokens, limit), MINUTE));
        }
        let wait = self.tokens()?.until_holding(estimate.certain_tokens);
        (!wait.is_zero()).then_some((Limit::Tokens(limit), wait))
    }

    fn check_budget(&self, estimate: TokenEstimate) -> Option<(Limit, Duration)> {
        let (limit, month) = (self.tenant.tokens_per_month?.get(), Month::of(self.date));
        let needed = self.tenant_usage.month_tokens(month.number()) + estimate.certain_tokens;
        let wait = if needed > limit { month.end().duration_since(self.date).unsigned_abs() } else { SHORT_WAIT };
        (needed + self.in_flight.tokens > limit).then_some((Limit::Budget(limit), wait))
    }
}

/// Such as `20ms`, `1.5s` or `6m0s`.
fn format_duration(time: Duration) -> String {
    let milliseconds = time.as_nanos().div_ceil(1_000_000);
    match (milliseconds / 60_000, (milliseconds % 60_000) as f64 / 1000.0) {
        _ if (1..1000).contains(&milliseconds) => format!("{milliseconds}ms"),
        (0, seconds) => format!("{seconds}s"),
        (minutes, seconds) => format!("{minutes}m{seconds}s"),
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU64;

    use standfast_journal::UsageState;

    use super::*;

    #[test]
    fn a_budget_counts_requests_in_flight_and_begins_anew_each_month() {
        let usage_state = UsageState::open(UsageState::create().unwrap()).unwrap();
        let tenant = Tenant { tokens_per_month: NonZeroU64::new(100), ..Tenant::named("a") };
        let (eve, morning) = ("2030-02-28T23:00:00Z", "2030-03-01T00:00:00Z");
        usage_state.of("a").add_month_tokens(Month::of(eve.parse().unwrap()).number(), 70);
        let wait_s = |date: &str, reserved, tokens| {
            let (in_flight, date) = (InFlight { requests: 1, tokens: reserved }, date.parse().unwrap());
            let quota =
                Quota { tenant: &tenant, tenant_usage: usage_state.of("a"), in_flight, now: Duration::ZERO, date };
            quota.check_budget(TokenEstimate { tokens, certain_tokens: tokens }).map(|(_, wait)| wait.as_secs())
        };
        assert_eq!([wait_s(eve, 0, 30), wait_s(eve, 1, 30), wait_s(eve, 0, 31)], [None, Some(1), Some(3600)]);
        assert_eq!(wait_s(morning, 0, 100), None);
    }

    #[test]
    fn durations_are_formatted_as_openai_does() {
        let formatted =
            [0, 20, 1000, 8640, 360_000].map(|milliseconds| format_duration(Duration::from_millis(milliseconds)));
        assert_eq!(formatted, ["0s", "20ms", "1s", "8.64s", "6m0s"]);
    }
}
