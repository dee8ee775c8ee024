//! Counts and latencies of a run.
//!
//! Failed calls have a histogram of their own, so quick refusals cannot flatter the
//! latency of allocations.

use std::{collections::BTreeMap, fmt, time::Duration};

use hdrhistogram::Histogram;
use serde::Serialize;

use super::answer::Outcome;

const OK: &str = "OK";
const UNNAMED_CLUSTER: &str = "(unnamed)";
const MESSAGE_CHARS: usize = 300;

pub struct Tally {
    allocated: Histogram<u64>,
    failed: Histogram<u64>,
    attempts: u64,
    by_status: BTreeMap<String, u64>,
    by_cluster: BTreeMap<String, u64>,
    wrong_answers: BTreeMap<String, u64>,
    first_messages: BTreeMap<String, String>,
}

#[derive(Serialize)]
pub struct Summary {
    pub seconds: f64,
    pub calls: u64,
    pub allocated: u64,
    pub failed: u64,
    /// Due at a fixed rate, but never sent because no stream was free.
    pub not_sent: u64,
    pub calls_per_second: f64,
    /// The sum of `allocgate-attempts` over the allocated calls.
    pub attempts: u64,
    pub latency_ms: Option<Latency>,
    pub failed_latency_ms: Option<Latency>,
    pub by_status: BTreeMap<String, u64>,
    pub by_cluster: BTreeMap<String, u64>,
    pub wrong_answers: BTreeMap<String, u64>,
    /// For each failing status, the first message that came with it.
    pub first_messages: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Latency {
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

impl Default for Tally {
    fn default() -> Self {
        let microseconds = || Histogram::new(3).expect("three digits are within the limit");
        Self {
            allocated: microseconds(),
            failed: microseconds(),
            attempts: 0,
            by_status: BTreeMap::new(),
            by_cluster: BTreeMap::new(),
            wrong_answers: BTreeMap::new(),
            first_messages: BTreeMap::new(),
        }
    }
}

impl Tally {
    pub fn record(&mut self, outcome: Outcome, latency: Duration) {
        let microseconds = latency.as_micros() as u64;
        let (status, message) = match &outcome {
            Outcome::Allocated { cluster, attempts } => {
                self.allocated += microseconds;
                self.attempts = self.attempts.saturating_add(*attempts);
                count(&mut self.by_status, OK);
                count(&mut self.by_cluster, cluster.unwrap_or(UNNAMED_CLUSTER));
                return;
            }
            Outcome::Refused { status, message } => (status.as_str(), message.as_str()),
            Outcome::Wrong(problem) => {
                count(&mut self.wrong_answers, problem);
                ("WrongAnswer", *problem)
            }
            Outcome::Broken(error) => ("ConnectionError", error.as_str()),
            Outcome::NoAnswer => ("NoAnswer", "nothing came back by the deadline"),
        };
        self.failed += microseconds;
        count(&mut self.by_status, status);
        if !self.first_messages.contains_key(status) {
            let message = message.chars().take(MESSAGE_CHARS).collect();
            self.first_messages.insert(status.into(), message);
        }
    }

    pub fn summary(&self, elapsed: Duration, not_sent: u64) -> Summary {
        let calls = self.allocated.len() + self.failed.len();
        Summary {
            seconds: elapsed.as_secs_f64(),
            calls,
            allocated: self.allocated.len(),
            failed: self.failed.len(),
            not_sent,
            calls_per_second: calls as f64 / elapsed.as_secs_f64(),
            attempts: self.attempts,
            latency_ms: Latency::of(&self.allocated),
            failed_latency_ms: Latency::of(&self.failed),
            by_status: self.by_status.clone(),
            by_cluster: self.by_cluster.clone(),
            wrong_answers: self.wrong_answers.clone(),
            first_messages: self.first_messages.clone(),
        }
    }
}

/// Allocates only for a key's first count.
fn count(counts: &mut BTreeMap<String, u64>, key: &str) {
    match counts.get_mut(key) {
        Some(count) => *count += 1,
        None => drop(counts.insert(key.into(), 1)),
    }
}

impl Latency {
    /// The histogram is in microseconds.
    pub fn of(histogram: &Histogram<u64>) -> Option<Self> {
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1000.0;
        (!histogram.is_empty()).then(|| Self {
            min: at(0.0),
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
        })
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "min {:.2}  p50 {:.2}  p90 {:.2}  p99 {:.2}  p99.9 {:.2}  max {:.2}",
            self.min, self.p50, self.p90, self.p99, self.p999, self.max
        )
    }
}

impl Summary {
    /// The failing statuses on one line.
    pub fn failures(&self) -> String {
        let describe = |(status, message): (&String, &String)| {
            format!("{} × {status}: {message:?}", self.by_status[status])
        };
        let failures: Vec<_> = self.first_messages.iter().map(describe).collect();
        failures.join("; ")
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} calls in {:.1} s ({:.0}/s): {} allocated, {} failed",
            self.calls, self.seconds, self.calls_per_second, self.allocated, self.failed
        )?;
        if self.not_sent > 0 {
            let calls = self.not_sent;
            writeln!(f, "{calls} more were due but found no free stream")?;
        }
        if let Some(latency) = self.latency_ms {
            writeln!(f, "\nLatency of allocations, ms\n  {latency}")?;
        }
        if let Some(latency) = self.failed_latency_ms {
            writeln!(f, "\nLatency of failures, ms\n  {latency}")?;
        }
        writeln!(f, "\nBy status")?;
        for (status, count) in &self.by_status {
            match self.first_messages.get(status) {
                // Quoted and escaped: this is the server's text, on the user's terminal.
                Some(message) => writeln!(f, "  {count:>9}  {status}  {message:?}")?,
                None => writeln!(f, "  {count:>9}  {status}")?,
            }
        }
        let groups = [
            ("By cluster", &self.by_cluster),
            ("Wrong answers", &self.wrong_answers),
        ];
        for (title, counts) in groups.iter().filter(|(_, counts)| !counts.is_empty()) {
            writeln!(f, "\n{title}")?;
            for (key, count) in *counts {
                writeln!(f, "  {count:>9}  {key}")?;
            }
        }
        Ok(())
    }
}
