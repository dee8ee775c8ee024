//! Logs go to standard error: JSON lines, or plain text on a terminal. No logger waits for it.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, IsTerminal},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{IntCounterVec, Opts};
use tracing::{Event, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{Layer, filter::Targets, fmt, layer::Context, prelude::*};

use super::line_queue::LineQueue;

/// A line's target starts with its crate's name, and the names of all our crates start with this.
const OURS: &str = "allocgate";
/// How long the exit waits for standard error to take the last lines.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub(super) static DROPPED: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Log lines that were not written, by reason.";
    let options = Opts::new("allocgate_log_dropped_total", help);
    IntCounterVec::new(options, &["reason"]).expect("a valid metric name")
});

/// Dropping it writes out what is still queued.
pub struct Logging(Arc<LineQueue>);

impl Logging {
    pub fn start(level: LevelFilter) -> io::Result<Self> {
        let unread = DROPPED.with_label_values(&["unread"]);
        let queue = Arc::new(LineQueue::start(io::stderr(), unread)?);
        // Libraries are held to warnings, because they print headers and bodies at their lower
        // levels.
        let filter = Targets::new()
            .with_default(level.min(LevelFilter::WARN))
            .with_target(OURS, level);
        let lines = fmt::layer().with_writer(queue.clone()).with_target(false);
        let lines = if io::stderr().is_terminal() {
            lines.boxed()
        } else {
            lines.json().flatten_event(true).boxed()
        };
        let libraries = LibraryLimit(LogLimit::new(), DROPPED.with_label_values(&["library"]));
        let subscriber = tracing_subscriber::registry().with(filter).with(libraries);
        tracing::subscriber::set_global_default(subscriber.with(lines))
            .map_err(io::Error::other)?;
        if log::set_logger(&LogCrate).is_ok() {
            log::set_max_level(log::LevelFilter::Warn);
        }
        // The default hook would block its thread on standard error.
        std::panic::set_hook(Box::new(|panic| {
            let trace = Some(Backtrace::capture());
            let trace = trace.filter(|trace| trace.status() == BacktraceStatus::Captured);
            tracing::error!(backtrace = trace.map(|trace| trace.to_string()), "{panic}");
        }));
        Ok(Self(queue))
    }

    /// Writes why the process ends, after everything that it has logged.
    pub fn end_with(self, line: &str) {
        self.0.push_last(format!("{line}\n").as_bytes());
    }
}

impl Drop for Logging {
    fn drop(&mut self) {
        self.0.flush(FLUSH_LIMIT);
    }
}

/// The formatter writes each line in one piece.
impl io::Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Limits the rate of libraries' lines, which outsiders can trigger, and counts those it drops.
struct LibraryLimit(LogLimit, prometheus::IntCounter);

impl<S: Subscriber> Layer<S> for LibraryLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let passes = event.metadata().target().starts_with(OURS) || self.0.allow().is_some();
        if !passes {
            self.1.inc();
        }
        passes
    }
}

/// Takes the lines of libraries that use `log`, without the paths of their sources.
struct LogCrate;

impl log::Log for LogCrate {
    /// We explain each failed handshake ourselves, and rustls warns of harmless ones too.
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        !metadata.target().starts_with("rustls::")
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            tracing::warn!(target: "library", library = record.target(), "{}", record.args());
        }
    }

    fn flush(&self) {}
}

/// Lets a log line that outsiders can trigger through a few times every ten seconds.
#[derive(Debug, Default)]
pub struct LogLimit(Mutex<Window>);

#[derive(Debug, Default)]
struct Window {
    opened: Option<Instant>,
    written: u8,
    suppressed: u64,
}

impl LogLimit {
    const WINDOW: Duration = Duration::from_secs(10);
    const LINES: u8 = 5;

    pub const fn new() -> Self {
        Self(Mutex::new(Window {
            opened: None,
            written: 0,
            suppressed: 0,
        }))
    }

    /// Returns `None` if the line must not be written, and otherwise how many were held back before
    /// it.
    pub fn allow(&self) -> Option<u64> {
        let mut window = self.0.lock();
        if window.opened.is_none_or(|at| at.elapsed() >= Self::WINDOW) {
            (window.opened, window.written) = (Some(Instant::now()), 0);
        }
        if window.written == Self::LINES {
            window.suppressed += 1;
            return None;
        }
        window.written += 1;
        Some(std::mem::take(&mut window.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use log::Log;

    use super::*;

    #[test]
    fn libraries_lines_are_limited_and_hold_no_path() {
        let (mut reader, writer) = io::pipe().unwrap();
        let dropped = prometheus::IntCounter::new("dropped", "Lines.").unwrap();
        let subscriber = tracing_subscriber::registry()
            .with(LibraryLimit(LogLimit::new(), dropped.clone()))
            .with(fmt::layer().json().with_writer(Arc::new(writer)));
        tracing::subscriber::with_default(subscriber, || {
            for _ in 0..10 {
                let mut record = log::Record::builder();
                let record = record.target("redis").file(Some("/build/lib.rs"));
                LogCrate.log(&record.args(format_args!("theirs")).build());
                tracing::warn!(target: "h2::proto", "theirs");
                tracing::warn!("ours");
            }
        });
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        let count = |word| text.matches(word).count();
        assert_eq!((count("theirs"), dropped.get()), (5, 15));
        assert_eq!((count("ours"), count("/build")), (10, 0));
    }
}
