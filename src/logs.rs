use std::env;
use std::io::{self, IsTerminal};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

const BUFFERED_LINES_MAX: usize = 8192;

/// With `never_waits`, a thread does the writing, and lines are dropped while their reader is too far behind.
/// Dropping the result writes the rest.
pub fn start(never_waits: bool) -> Option<WorkerGuard> {
    let buffered = || NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES_MAX).finish(io::stderr());
    let (buffer, guard) = never_waits.then(buffered).unzip();
    let writer = buffer.map_or_else(|| BoxMakeWriter::new(io::stderr), BoxMakeWriter::new);
    let filter = EnvFilter::try_from_env("STANDFAST_LOG").unwrap_or_else(|_| "standfast=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    if env::var("STANDFAST_LOG_FORMAT").is_ok_and(|format| format == "json") {
        logs.with_writer(writer).json().flatten_event(true).init();
    } else {
        logs.with_writer(writer).with_ansi(io::stderr().is_terminal()).init();
    }
    guard
}
