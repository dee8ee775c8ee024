//! One JSON line a call. A thread does the writing, so a stalled reader costs lines, never calls.

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};
use prometheus::{IntCounter, Registry};
use serde::Serialize;

use super::register;

const MAX_QUEUED_BYTES: usize = 8 << 20;

pub struct AccessLog(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    is_writing: bool,
    is_closed: bool,
}

#[derive(Serialize)]
struct Line<T> {
    timestamp: String,
    message: &'static str,
    #[serde(flatten)]
    call: T,
}

impl AccessLog {
    pub fn dropped_counter(registry: &Registry) -> IntCounter {
        let help = "Access log lines that standard output did not take.";
        register(
            registry,
            IntCounter::new("allocgate_access_log_dropped_total", help),
        )
    }

    pub fn start(out: impl Write + Send + 'static, dropped: IntCounter) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            changed: Condvar::new(),
            dropped,
        });
        let writer = shared.clone();
        // Ends when the log is dropped.
        thread::Builder::new()
            .name("access-log".into())
            .spawn(move || writer.drain_into(out))?;
        Ok(Self(shared))
    }

    pub fn write(&self, call: &impl Serialize) {
        let line = Line {
            timestamp: format!("{:.6}", Timestamp::now()),
            message: "call",
            call,
        };
        let mut line = serde_json::to_vec(&line).expect("a record is a plain struct");
        line.push(b'\n');
        let mut queue = self.0.queue.lock();
        if queue.lines.len() + line.len() > MAX_QUEUED_BYTES {
            return self.0.dropped.inc();
        }
        queue.lines.append(&mut line);
        self.0.changed.notify_all();
    }

    pub fn flush(&self, limit: Duration) {
        let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        self.0
            .changed
            .wait_while_for(&mut self.0.queue.lock(), is_busy, limit);
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn drain_into(&self, mut out: impl Write) {
        let mut batch = Vec::new();
        while self.next_batch(&mut batch) {
            // A write a line: in a pipe that standard error shares, a larger write can be torn.
            for line in batch.split_inclusive(|&byte| byte == b'\n') {
                if out.write_all(line).is_err() {
                    self.dropped.inc();
                }
            }
            batch.clear();
        }
    }

    /// Waits for lines and swaps them into `batch`. False once there will be none.
    fn next_batch(&self, batch: &mut Vec<u8>) -> bool {
        let mut queue = self.queue.lock();
        queue.is_writing = false;
        self.changed.notify_all();
        self.changed.wait_while(&mut queue, |queue| {
            queue.lines.is_empty() && !queue.is_closed
        });
        std::mem::swap(&mut queue.lines, batch);
        queue.is_writing = !batch.is_empty();
        queue.is_writing
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_loses_whole_lines_that_are_counted_and_blocks_nobody() {
        const LINES: u64 = 40;
        let (reader, writer) = io::pipe().unwrap();
        let dropped = AccessLog::dropped_counter(&Registry::new());
        let log = AccessLog::start(writer, dropped.clone()).unwrap();
        let call = serde_json::json!({"padding": "x".repeat(MAX_QUEUED_BYTES / 16)});
        (0..LINES).for_each(|_| log.write(&call));
        drop(log);

        let lines: Vec<_> = BufReader::new(reader).lines().map(Result::unwrap).collect();
        assert!(
            lines
                .iter()
                .all(|line| line.starts_with("{\"timestamp\"") && line.ends_with("x\"}"))
        );
        assert!(dropped.get() > 0);
        assert_eq!(lines.len() as u64 + dropped.get(), LINES);
    }
}
