//! The starting servers that take longer than the fleet's `startup` says.
//!
//! The forecast provides for one `startup`. If servers really take longer, more of the spare ones are
//! starting and fewer are Ready, and a busy fleet would have none Ready at all. So the late servers
//! come on top.

use super::{Seconds, fleet::Sample};

/// The figures are averaged over about this many start-ups.
const MEMORY: f64 = 4.0;
/// At most this many servers are late for each that is delivered in one `startup`. Servers that wait
/// for a node look late too, and asking for more of those must not go on without end.
pub const MOST_LATE: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Late {
    overdue: f64,
    delivered: f64,
}

impl Late {
    pub fn servers(&self) -> f64 {
        self.overdue.min(MOST_LATE * self.delivered)
    }

    /// `samples` are those of the last `startup` and the one before, and `gap` is the time since the
    /// last update.
    pub fn update(&mut self, samples: &[Sample], startup: Seconds, gap: Seconds) {
        let [first, .., last] = samples else {
            return;
        };
        if last.at - first.at < startup {
            return;
        }
        let cut = |it: &Sample| (it.ready + it.starting + it.in_use - f64::from(it.size)).max(0.0);
        let deleted: f64 = samples[..samples.len() - 1].iter().map(cut).sum();
        let delivered = last.delivered_since(first);
        let fewest_starting = samples.iter().fold(f64::MAX, |a, it| it.starting.min(a));
        let overdue = (first.starting - delivered - deleted).clamp(0.0, fewest_starting);

        let weight = 1.0 - (-gap / (MEMORY * startup)).exp();
        self.overdue += (overdue - self.overdue) * weight;
        self.delivered += (delivered - self.delivered) * weight;
    }
}
