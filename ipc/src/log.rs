//! Standard error, without ever waiting for its reader. A thread writes, and lines are dropped while it is far behind.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio::stderr;

const QUEUE_BYTES_MAX: usize = 2 << 20;
/// PIPE_BUF. A pipe that has room takes this much at once, and unmixed with other processes' lines.
const WRITE_BYTES_MAX: usize = 4096;
/// A flush ends once the reader has left no room for this long, or after the second time in any case.
const READER_TIMEOUT: Duration = Duration::from_millis(50);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// A new keeper replaces standard error, so the writer looks at it afresh this often.
const POLL_TIMEOUT: Duration = Duration::from_millis(500);
/// Lines that follow a write gather this long, since waking the writer for each would slow the thread that logs.
const GATHERING: Duration = Duration::from_millis(4);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: VecDeque::new(),
    bytes: 0,
    has_writer: false,
    is_writer_idle: false,
    dropped: 0,
    unreported: 0,
    report: |_| {},
});
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: VecDeque<Vec<u8>>,
    /// With those that are being written.
    bytes: usize,
    has_writer: bool,
    is_writer_idle: bool,
    /// Lines, in all and since the last report.
    dropped: u64,
    unreported: u64,
    report: fn(u64),
}

/// Called with the number of lines that were dropped, when the reader has caught up. It may log.
pub fn on_dropped_log_lines(report: fn(u64)) {
    queue().report = report;
}

/// By this process.
pub fn dropped_log_lines() -> u64 {
    queue().dropped
}

/// Leaves the line to the writer thread. That starts with the first line, since a sandbox needs a lone thread.
pub fn queue_log(line: &[u8]) {
    let mut queue = queue();
    if queue.bytes + line.len() > QUEUE_BYTES_MAX {
        queue.dropped += 1;
        queue.unreported += 1;
        return;
    }
    queue.bytes += line.len();
    queue.lines.push_back(line.into());
    let is_writer_idle = queue.is_writer_idle;
    if !queue.has_writer {
        queue.has_writer = thread::Builder::new().name("log".into()).spawn(write_queue).is_ok();
    }
    drop(queue);
    if is_writer_idle {
        CHANGED.notify_all();
    }
}

/// The same, but a file has no reader to wait for, and so gets the line at once.
pub fn write_log(line: &[u8]) {
    let is_file = fstat(stderr()).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile);
    if is_file && queue().bytes == 0 { write_all(line) } else { queue_log(line) }
}

/// For a process that is about to end. It gives up on a reader that does not read.
pub fn flush_log() {
    let start = Instant::now();
    while queue().bytes > 0 && start.elapsed() < FLUSH_TIMEOUT && has_room_within(READER_TIMEOUT) {
        drop(CHANGED.wait_timeout_while(queue(), Duration::from_millis(5), |queue| queue.bytes > 0));
    }
}

fn write_queue() {
    loop {
        if queue().lines.is_empty() {
            thread::sleep(GATHERING);
        }
        let is_idle = |queue: &mut Queue| {
            queue.is_writer_idle = queue.lines.is_empty();
            queue.is_writer_idle
        };
        let mut waiting = CHANGED.wait_while(queue(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let mut batch = waiting.lines.pop_front().unwrap_or_default();
        while let Some(line) = waiting.lines.pop_front_if(|line| batch.len() + line.len() <= WRITE_BYTES_MAX) {
            batch.extend(line);
        }
        drop(waiting);
        write_all(&batch);
        let mut waiting = queue();
        let (dropped, report) =
            (if waiting.lines.is_empty() { mem::take(&mut waiting.unreported) } else { 0 }, waiting.report);
        drop(waiting);
        // Before the batch counts as written, so that a flush waits for the report too.
        if dropped > 0 {
            report(dropped);
        }
        queue().bytes -= batch.len();
        CHANGED.notify_all();
    }
}

/// A closed log or a full disk loses the rest.
fn write_all(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        if has_room_within(POLL_TIMEOUT) {
            match rustix::io::write(stderr(), &bytes[..bytes.len().min(WRITE_BYTES_MAX)]) {
                Ok(written @ 1..) => bytes = &bytes[written..],
                Err(Errno::INTR | Errno::AGAIN) => {}
                _ => return,
            }
        }
    }
}

/// Also if writing would fail at once.
fn has_room_within(timeout: Duration) -> bool {
    let timeout = timeout.try_into().ok();
    retry_on_intr(|| poll(&mut [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)], timeout.as_ref())) != Ok(0)
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
