use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use standfast_ipc::{SharedBytes, SharedMemory};

use crate::records::seal;

/// A hash table with room to spare for the most tenants. Only the pages in use take memory.
const METERS: usize = 1 << 18;
const PROBES_MAX: usize = 64;
const MINUTE_NS: u64 = 60_000_000_000;
const MONTH_TOKEN_BITS: u32 = 48;

/// What each tenant has used of its limits. The active gateway writes it, and each figure is one word, so that no
/// death leaves one half written.
pub struct Meters(SharedBytes);

pub struct Meter<'a> {
    pub requests: Bucket<'a>,
    pub tokens: Bucket<'a>,
    month: &'a AtomicU64,
}

/// It holds one minute's allowance, and refills evenly. The word is the time at which it will be full again, on the
/// monotonic clock.
pub struct Bucket<'a>(&'a AtomicU64);

impl Meters {
    pub fn create() -> io::Result<SharedMemory> {
        SharedMemory::create("meters", METERS * size_of::<[AtomicU64; 4]>())
    }

    pub fn open(memory: SharedMemory) -> io::Result<Self> {
        SharedBytes::map(memory).map(Self)
    }

    pub fn memory(&self) -> &SharedMemory {
        self.0.memory()
    }

    /// In a table that is crowded with deleted tenants, a new one takes the place that has been idle longest.
    pub fn of(&self, tenant: &str) -> Meter<'_> {
        let owner = seal(tenant.bytes().map(u64::from)).max(1);
        let entries = self.0.records::<AtomicU64>(0, 4 * METERS).as_chunks::<4>().0;
        let probes = || (0..PROBES_MAX).map(|probe| &entries[(owner as usize % METERS + probe) % METERS]);
        let found = probes().find(|entry| [0, owner].contains(&entry[0].load(Relaxed)));
        let stalest = || probes().min_by_key(|[.., month]| month.load(Relaxed)).expect("there are probes");
        let [holder, requests, tokens, month] = found.unwrap_or_else(stalest);
        if holder.load(Relaxed) != owner {
            [requests, tokens, month].iter().for_each(|word| word.store(0, Relaxed));
            holder.store(owner, Relaxed);
        }
        Meter { requests: Bucket(requests), tokens: Bucket(tokens), month }
    }
}

impl Meter<'_> {
    pub fn month_tokens(&self, month: u16) -> u64 {
        let word = self.month.load(Relaxed);
        if word >> MONTH_TOKEN_BITS == u64::from(month) { word % (1 << MONTH_TOKEN_BITS) } else { 0 }
    }

    pub fn add_month_tokens(&self, month: u16, tokens: u64) {
        let tokens = self.month_tokens(month).saturating_add(tokens).min((1 << MONTH_TOKEN_BITS) - 1);
        self.month.store(u64::from(month) << MONTH_TOKEN_BITS | tokens, Relaxed);
    }
}

impl Bucket<'_> {
    pub fn remaining(&self, per_minute: u64, now: Duration) -> u64 {
        let level_ns = u128::from(MINUTE_NS).saturating_sub(self.until_full(now).as_nanos());
        (level_ns * u128::from(per_minute) / u128::from(MINUTE_NS)) as u64
    }

    pub fn until_full(&self, now: Duration) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed)).saturating_sub(now)
    }

    /// Zero if it holds `amount` now.
    pub fn until_holding(&self, amount: u64, per_minute: u64, now: Duration) -> Duration {
        (self.until_full(now) + refill_time(amount, per_minute)).saturating_sub(Duration::from_nanos(MINUTE_NS))
    }

    /// It may run into debt.
    pub fn take(&self, amount: u64, per_minute: u64, now: Duration) {
        self.set_full_at(now + self.until_full(now) + refill_time(amount, per_minute));
    }

    pub fn put_back(&self, amount: u64, per_minute: u64, now: Duration) {
        self.set_full_at(now + self.until_full(now).saturating_sub(refill_time(amount, per_minute)));
    }

    fn set_full_at(&self, time: Duration) {
        self.0.store(time.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

fn refill_time(amount: u64, per_minute: u64) -> Duration {
    let nanoseconds = u128::from(amount) * u128::from(MINUTE_NS) / u128::from(per_minute.max(1));
    Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meters() -> Meters {
        Meters::open(Meters::create().unwrap()).unwrap()
    }

    #[test]
    fn a_bucket_gives_its_allowance_at_once_and_then_at_its_rate() {
        let (meters, at) = (meters(), Duration::from_secs);
        for per_minute in [1, 7, 60, 1000] {
            let bucket = meters.of(&per_minute.to_string()).requests;
            for left in (0..per_minute).rev() {
                assert_eq!(bucket.until_holding(1, per_minute, at(5)), Duration::ZERO);
                bucket.take(1, per_minute, at(5));
                assert_eq!(bucket.remaining(per_minute, at(5)), left);
            }
            let wait = bucket.until_holding(1, per_minute, at(5));
            assert!((wait.as_secs_f64() - 60.0 / per_minute as f64).abs() < 1e-6);
            assert_eq!(bucket.until_holding(1, per_minute, at(5) + wait), Duration::ZERO);
            assert_eq!(bucket.remaining(per_minute, at(1000)), per_minute);
        }
    }

    #[test]
    fn a_debt_is_paid_off_and_a_refund_never_overfills() {
        let (meters, at) = (meters(), Duration::from_secs);
        let bucket = meters.of("a").tokens;
        bucket.take(300, 100, at(0));
        assert_eq!([120, 150].map(|time| bucket.remaining(100, at(time))), [0, 50]);
        bucket.put_back(1000, 100, at(150));
        bucket.take(100, 100, at(150));
        assert_eq!(bucket.remaining(100, at(150)), 0);
    }

    #[test]
    fn the_most_tenants_keep_their_months_apart() {
        let meters = meters();
        (0..100_000).for_each(|tenant: u64| meters.of(&format!("tenant-{tenant}")).add_month_tokens(7, tenant));
        assert!((0..100_000).all(|tenant| meters.of(&format!("tenant-{tenant}")).month_tokens(7) == tenant));
        meters.of("tenant-9").add_month_tokens(8, 1);
        assert_eq!(meters.of("tenant-9").month_tokens(8), 1);
    }
}
