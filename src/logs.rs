//! The log, which never makes a process wait for its reader.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal, Write};
use std::{env, panic, process, thread};

use standfast_ipc::{on_dropped_log_lines, queue_log, write_log};
use tracing_subscriber::EnvFilter;

/// Each write is one whole line.
struct Lines(fn(&[u8]));

/// With `is_busy`, not even a file is written by the thread that logs.
pub fn start(is_busy: bool) {
    let writer = move || Lines(if is_busy { queue_log } else { write_log });
    let filter = EnvFilter::try_from_env("STANDFAST_LOG").unwrap_or_else(|_| "standfast=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    if env::var("STANDFAST_LOG_FORMAT").is_ok_and(|format| format == "json") {
        logs.with_writer(writer).json().flatten_event(true).init();
    } else {
        logs.with_writer(writer).with_ansi(io::stderr().is_terminal()).init();
    }
    on_dropped_log_lines(|lines| {
        tracing::warn!(pid = process::id(), lines, "log lines were dropped, because nobody read them in time");
    });
    // The usual hook writes to standard error itself.
    panic::set_hook(Box::new(|panic| {
        let backtrace = Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let backtrace = backtrace.map(|trace| trace.to_string()).unwrap_or_default();
        let report = format!("thread '{}' {panic}\n{backtrace}", thread::current().name().unwrap_or("<unnamed>"));
        write_log(report.as_bytes());
    }));
}

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
