//! Threads that stay for the life of the device, spin briefly between jobs, and sleep when idle.
//!
//! The caller works too, and waits only for workers that have joined a job. A worker that is asleep, or has lost its
//! core, therefore holds up nothing that it has not started.

use std::hint::spin_loop;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::disjoint::Disjoint;
use super::rows::Rows;

/// Longer than the gap between two steps, so that a busy executor makes no system call to wake a worker.
const SPIN_TIME: Duration = Duration::from_micros(300);
const SPINS_PER_YIELD: u32 = 256;

// `Shared::state`: the job's number, the threads that may take part, whether it can be joined, the workers inside.
const NUMBER_SHIFT: u32 = 32;
const THREADS_SHIFT: u32 = 16;
const OPEN: u64 = 1 << 15;
const INSIDE_MASK: u64 = OPEN - 1;

/// Says how many threads the next job may use.
pub type ThreadLimit = Box<dyn Fn() -> usize + Send>;

/// Called on the pool owner's thread with each small piece of work, to show that a long job is moving.
pub type ProgressCallback = Arc<dyn Fn() + Send + Sync>;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The next task in each thread's share of a job.
    cursors: Arc<[Cursor]>,
    thread_limit: ThreadLimit,
    pub on_progress: ProgressCallback,
}

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Points at a [`Job`] on the caller's stack.
    job: AtomicPtr<()>,
    closing: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

impl Cursor {
    /// A third of what is left before `end`. Each claim stalls the reads that are in flight, so there should be few.
    fn claim(&self, end: usize) -> Option<Range<usize>> {
        let count = end.saturating_sub(self.0.load(Relaxed)).div_ceil(3);
        let first = (count > 0).then(|| self.0.fetch_add(count, Relaxed)).filter(|&first| first < end)?;
        Some(first..end.min(first + count))
    }
}

impl ThreadPool {
    pub fn new(threads: usize, thread_limit: ThreadLimit, on_progress: ProgressCallback) -> io::Result<Self> {
        assert!((1..=INSIDE_MASK as usize).contains(&threads));
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let mut pool = Self { shared: Arc::default(), workers: Vec::new(), cursors, thread_limit, on_progress };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers.push(thread::Builder::new().name("compute".into()).spawn(move || shared.work(index))?);
        }
        Ok(pool)
    }

    /// How many the next job may use.
    pub fn threads(&self) -> usize {
        (self.thread_limit)().clamp(1, self.cursors.len())
    }

    /// Calls `task` once for each number below `count`. A thread takes a run of neighbours, then helps the others.
    pub fn run(&mut self, count: usize, task: impl Fn(usize) + Sync) {
        let threads = self.threads().min(count);
        if threads <= 1 {
            return (0..count).for_each(|next| {
                task(next);
                (self.on_progress)();
            });
        }
        let (cursors, on_progress) = (Arc::clone(&self.cursors), Arc::clone(&self.on_progress));
        for share in 0..threads {
            cursors[share].0.store(share * count / threads, Relaxed);
        }
        self.offer(threads, &|thread| {
            for share in (thread..threads).chain(0..thread) {
                let end = (share + 1) * count / threads;
                for next in std::iter::from_fn(|| cursors[share].claim(end)).flatten() {
                    task(next);
                    if thread == 0 {
                        on_progress();
                    }
                }
            }
        });
    }

    pub fn each_row(&mut self, rows: &mut Rows, task: impl Fn(usize, &mut [f32]) + Sync) {
        let (count, stride) = (rows.count(), rows.stride());
        let values = Disjoint::new(rows.values_mut());
        // SAFETY: `run` gives each row's number to one thread, once.
        self.run(count, |row| task(row, unsafe { values.part(row * stride, stride) }));
    }

    /// Calls `task` once on every worker, with numbers from 0.
    pub fn each_worker(&mut self, task: &(dyn Fn(usize) + Sync)) {
        let everyone = Barrier::new(self.cursors.len());
        self.offer(self.cursors.len(), &|thread| {
            if let Some(worker) = thread.checked_sub(1) {
                task(worker);
            }
            everyone.wait();
        });
    }

    /// Runs `job` here as thread 0, and on each worker below `threads` that arrives before it has returned here.
    fn offer(&mut self, threads: usize, job: Job<'_>) {
        let _guard = AbortOnPanic;
        let state = &self.shared.state;
        self.shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        let number = (state.load(Relaxed) >> NUMBER_SHIFT) + 1;
        state.store(number << NUMBER_SHIFT | (threads as u64) << THREADS_SHIFT | OPEN, Release);
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        job(0);
        state.fetch_and(!OPEN, AcqRel);
        let mut spins = 0;
        while state.load(Acquire) & INSIDE_MASK != 0 {
            pause(&mut spins);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn work(&self, index: usize) {
        let _guard = AbortOnPanic;
        let mut done = 0;
        while let Some(number) = self.join(index, done) {
            // SAFETY: `join` counted this thread in while the job was open, and `offer` neither returns nor unwinds
            // until that count is zero again. So the job, and all that it borrows, is still on the caller's stack.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
            job(index);
            self.state.fetch_sub(1, Release);
            done = number;
        }
    }

    /// Waits for a job other than `done`, and enters it. `None` when the pool closes.
    fn join(&self, index: usize, done: u64) -> Option<u64> {
        let (mut spins, mut since) = (0, Instant::now());
        while !self.closing.load(Acquire) {
            let state = self.state.load(Relaxed);
            let wanted = index < usize::from((state >> THREADS_SHIFT) as u16);
            if wanted && state & OPEN != 0 && state >> NUMBER_SHIFT != done {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    return Some(state >> NUMBER_SHIFT);
                }
            } else if pause(&mut spins) && since.elapsed() > SPIN_TIME {
                thread::park();
                since = Instant::now();
            }
        }
        None
    }
}

/// Spins once. Now and then it offers the core to others, and says so.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % SPINS_PER_YIELD;
    if *spins == 0 {
        thread::yield_now();
    } else {
        spin_loop();
    }
    *spins == 0
}

/// Unwinding would free a job that others still run, or leave the caller waiting for ever.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn every_task_runs_once_while_the_thread_limit_changes() {
        let calls = AtomicUsize::new(0);
        let mut pool = ThreadPool::new(4, Box::new(move || calls.fetch_add(1, Relaxed) % 6), Arc::new(|| ())).unwrap();
        for job in 0..20_000 {
            let runs: Vec<_> = (0..job % 23).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn each_worker_is_reached_even_when_asleep() {
        let mut pool = ThreadPool::new(4, Box::new(|| 1), Arc::new(|| ())).unwrap();
        thread::sleep(10 * SPIN_TIME);
        let threads = Mutex::new(HashSet::from([thread::current().id()]));
        pool.each_worker(&|_| assert!(threads.lock().unwrap().insert(thread::current().id())));
        assert_eq!(threads.into_inner().unwrap().len(), 4);
    }
}
