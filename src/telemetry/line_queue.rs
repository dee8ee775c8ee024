//! A bounded queue of lines that a thread of its own writes to a stream. If the reader stalls,
//! lines are dropped and no call waits.

use std::{
    io::{self, Write},
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

const MAX_QUEUED_BYTES: usize = 8 << 20;

pub struct LineQueue(Arc<Shared>);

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

impl LineQueue {
    pub fn start(out: impl Write + Send + 'static, dropped: IntCounter) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            queue: Mutex::default(),
            changed: Condvar::new(),
            dropped,
        });
        let writer = shared.clone();
        // Ends when the queue is dropped.
        thread::Builder::new()
            .name("log".into())
            .spawn(move || writer.drain_into(out))?;
        Ok(Self(shared))
    }

    /// `line` must end with a newline.
    pub fn push(&self, line: &[u8]) {
        self.push_within(line, MAX_QUEUED_BYTES);
    }

    /// Queues a line even if the queue is full. It is meant for the process's last line.
    pub fn push_last(&self, line: &[u8]) {
        self.push_within(line, usize::MAX);
    }

    fn push_within(&self, line: &[u8], limit: usize) {
        let mut queue = self.0.queue.lock();
        if queue.lines.len() + line.len() > limit {
            return self.0.dropped.inc();
        }
        queue.lines.extend_from_slice(line);
        self.0.changed.notify_all();
    }

    pub fn flush(&self, limit: Duration) {
        let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
        self.0
            .changed
            .wait_while_for(&mut self.0.queue.lock(), is_busy, limit);
    }
}

impl Drop for LineQueue {
    fn drop(&mut self) {
        self.0.queue.lock().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn drain_into(&self, mut out: impl Write) {
        let mut batch = Vec::new();
        while self.next_batch(&mut batch) {
            // Each line is one write, because a larger write can be torn in a pipe that both
            // streams share.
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
        let dropped = IntCounter::new("dropped", "Lines.").unwrap();
        let log = LineQueue::start(writer, dropped.clone()).unwrap();
        let line = "x".repeat(MAX_QUEUED_BYTES / 16);
        (0..LINES).for_each(|_| log.push(format!("{line}\n").as_bytes()));
        log.push_last(format!("{line}!\n").as_bytes());
        drop(log);

        let mut lines: Vec<_> = BufReader::new(reader).lines().map(Result::unwrap).collect();
        assert!(lines.pop().unwrap().ends_with('!'));
        assert!(lines.iter().all(|read| *read == line));
        assert!(dropped.get() > 0);
        assert_eq!(lines.len() as u64 + dropped.get(), LINES);
    }
}
