//! Counts by time, in which times that are close together are one.

use std::collections::VecDeque;

use super::Seconds;

/// Calls' times are rounded to this.
pub const STEP: Seconds = 0.1;

/// Oldest first.
#[derive(Clone, Debug, Default)]
pub struct Series(VecDeque<(Seconds, f64)>);

impl Series {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Seconds, f64)> {
        self.0.iter().copied()
    }

    pub fn after(&self, time: Seconds) -> impl DoubleEndedIterator<Item = (Seconds, f64)> {
        let first = self.0.partition_point(|(at, _)| *at <= time);
        self.0.range(first..).copied()
    }

    pub fn total(&self) -> f64 {
        self.total_after(f64::MIN)
    }

    pub fn total_after(&self, time: Seconds) -> f64 {
        self.after(time).map(|(_, count)| count).sum()
    }

    /// Other replicas' calls are counted late, so the times can come in any order.
    pub fn add(&mut self, at: Seconds, count: f64) {
        let place = self.0.partition_point(|it| it.0 < at - STEP / 2.0);
        match self.0.get_mut(place) {
            Some(same) if same.0 < at + STEP / 2.0 => same.1 += count,
            _ => self.0.insert(place, (at, count)),
        }
    }

    /// Takes out up to `count`, from the times nearest to `at` first. Returns how much it took.
    pub fn take(&mut self, at: Seconds, count: f64) -> f64 {
        let mut wanted = count;
        while wanted > 0.0 && !self.0.is_empty() {
            let later = (self.0.partition_point(|it| it.0 < at)).min(self.0.len() - 1);
            let earlier = later.saturating_sub(1);
            let nearest = match at - self.0[earlier].0 < self.0[later].0 - at {
                true => earlier,
                false => later,
            };
            let there = self.0[nearest].1;
            match there > wanted + 1e-9 {
                true => self.0[nearest].1 -= wanted,
                false => drop(self.0.remove(nearest)),
            }
            wanted -= there.min(wanted);
        }
        count - wanted
    }

    pub fn forget_before(&mut self, time: Seconds) {
        while self.0.pop_front_if(|(at, _)| *at < time).is_some() {}
        // Each of thousands of fleets has several series, which are empty outside a shortage.
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
    }
}
