//! When callers lately went away without a server, and how many.

use std::collections::VecDeque;

use super::{
    Seconds,
    refusals::{LONGEST_PAUSE, STEP},
};

/// Oldest first, and no older than [`LONGEST_PAUSE`].
#[derive(Clone, Debug, Default)]
pub struct Departures(VecDeque<(Seconds, f64)>);

impl Departures {
    pub fn total(&self) -> f64 {
        self.0.iter().map(|(_, count)| count).sum()
    }

    pub fn add(&mut self, at: Seconds, count: f64) {
        let place = self.0.partition_point(|it| it.0 < at - STEP / 2.0);
        match self.0.get_mut(place) {
            Some(same) if same.0 < at + STEP / 2.0 => same.1 += count,
            _ => self.0.insert(place, (at, count)),
        }
    }

    /// Takes out up to `count` callers, those first who left nearest to `at`. Returns how many.
    pub fn take(&mut self, at: Seconds, count: f64) -> f64 {
        let distance = |it: &(usize, &(Seconds, f64))| (it.1.0 - at).abs();
        let mut wanted = count;
        while wanted > 0.0
            && let Some((nearest, &(_, there))) =
                (self.0.iter().enumerate()).min_by(|a, b| distance(a).total_cmp(&distance(b)))
        {
            match there > wanted + 1e-9 {
                true => self.0[nearest].1 -= wanted,
                false => drop(self.0.remove(nearest)),
            }
            wanted -= there.min(wanted);
        }
        count - wanted
    }

    pub fn expire(&mut self, now: Seconds) {
        while (self.0.pop_front_if(|(at, _)| *at < now - LONGEST_PAUSE)).is_some() {}
    }
}
