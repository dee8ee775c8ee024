//! Says on standard error how far a long replay has come. A short one says nothing.

use std::{
    fmt::Arguments,
    io::{IsTerminal, Write, stderr},
    time::{Duration, Instant},
};

/// A file of this many lines is long, however fast it is read.
const LONG_FILE: u64 = 200_000;
const INTERVAL: Duration = Duration::from_secs(1);

pub struct Progress {
    due: Instant,
    has_shown: bool,
    /// A terminal gets one line, which is written over.
    is_terminal: bool,
}

impl Progress {
    pub fn start() -> Self {
        Self {
            due: Instant::now() + 2 * INTERVAL,
            has_shown: false,
            is_terminal: stderr().is_terminal(),
        }
    }

    /// Call it for each line of the file.
    pub(crate) fn reading(&mut self, line: u64) {
        if line >= LONG_FILE && !self.has_shown {
            self.due = Instant::now();
        } else if !line.is_multiple_of(10_000) {
            return;
        }
        self.show(format_args!("Reading line {line}"));
    }

    pub(crate) fn show(&mut self, text: Arguments<'_>) {
        let now = Instant::now();
        if now >= self.due {
            (self.due, self.has_shown) = (now + INTERVAL, true);
            let _ = match self.is_terminal {
                true => write!(stderr(), "\r\x1b[K{text}"),
                false => writeln!(stderr(), "{text}"),
            };
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.has_shown && self.is_terminal {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}
