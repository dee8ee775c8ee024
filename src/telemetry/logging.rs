//! Logs go to standard error: JSON lines, or plain text on a terminal.

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub fn init_logging(level: LevelFilter) {
    // Libraries print headers and bodies at their lower levels.
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target(env!("CARGO_CRATE_NAME"), level);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = if io::stderr().is_terminal() {
        lines.boxed()
    } else {
        lines.json().flatten_event(true).boxed()
    };
    tracing_subscriber::registry()
        .with(filter)
        .with(lines)
        .init();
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

    /// If the line may be written: how many were held back since the last one.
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
