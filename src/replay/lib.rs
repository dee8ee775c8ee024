//! Runs the webhook's rule over past calls on a virtual clock, beside the best fixed buffer.
//!
//! `read` turns a file into `calls`. `cluster` plays one fleet's calls under one autoscaler,
//! `compare` does so for the rule and for fixed buffers, and `report` sums up and draws the
//! outcomes. Every error is a sentence for the user.

mod calls;
mod cluster;
mod compare;
mod progress;
mod read;
mod report;
mod settings;
mod starting;
#[cfg(test)]
mod tests;

pub use self::{
    calls::Selection,
    compare::replay,
    progress::Progress,
    read::{DateOrder, DecimalMark, Format, read},
    report::Report,
    settings::{Scheduling, Settings},
};

/// A duration or a point in time. Whole numbers give the same result wherever a file's clock starts.
type Millis = i64;

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
const HOUR: Millis = 60 * MINUTE;
const DAY: Millis = 24 * HOUR;

fn millis(duration: std::time::Duration) -> Millis {
    duration.as_millis() as Millis
}

fn seconds(time: Millis) -> f64 {
    time as f64 / SECOND as f64
}
