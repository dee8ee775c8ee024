//! A running count of the servers that calls have wanted, which can be read back for any span.

use std::collections::VecDeque;

use super::Seconds;

/// The count is noted at points in time, and taken to rise evenly between them.
#[derive(Clone, Debug)]
pub struct History {
    /// Times and the count at each, oldest first. There is always at least one.
    points: VecDeque<(Seconds, f64)>,
    total: f64,
}

impl History {
    pub fn new(now: Seconds) -> Self {
        Self {
            points: [(now, 0.0)].into(),
            total: 0.0,
        }
    }

    /// A history in which `count` came evenly over the `span` before `now`.
    pub fn steady(now: Seconds, span: Seconds, count: f64) -> Self {
        Self {
            points: [(now - span, 0.0), (now, count)].into(),
            total: count,
        }
    }

    pub fn total(&self) -> f64 {
        self.total
    }

    pub fn add(&mut self, count: f64) {
        self.total += count;
    }

    /// Adds a count that came at unknown times between `from` and `now`.
    pub fn add_since(&mut self, from: Seconds, now: Seconds, count: f64) {
        let later = self.points.iter_mut().rev();
        for (at, total) in later.take_while(|(at, _)| from < *at && *at <= now) {
            *total += count * (*at - from) / (now - from);
        }
        self.total += count;
    }

    /// Notes the count as it is at `now`.
    pub fn note(&mut self, now: Seconds) {
        // A silence needs only its two ends.
        let mut latest = self.points.iter().rev();
        if latest.nth(1).is_some_and(|(_, total)| *total == self.total) {
            self.points.pop_back();
        }
        self.points.push_back((now, self.total));
    }

    /// Before `coarse_until`, joins the times between points into spans of up to `step`, and into
    /// longer ones as they grow very old. Forgets what is before `oldest`.
    pub fn thin(&mut self, oldest: Seconds, coarse_until: Seconds, step: Seconds) {
        while self.points.get(1).is_some_and(|(at, _)| *at <= oldest) {
            self.points.pop_front();
        }
        let mut kept = 0;
        for index in 1..self.points.len() {
            let (from, at) = (self.points[kept].0, self.points[index].0);
            let next = self.points.get(index + 1).map_or(f64::MAX, |it| it.0);
            if at >= coarse_until || next > from + step.max((coarse_until - at) / 64.0) {
                kept += 1;
                self.points.swap(kept, index);
            }
        }
        self.points.truncate(kept + 1);
    }

    /// How far back from `now` one must go to find `count`. It is the whole history if that has less.
    pub fn span_of(&self, now: Seconds, count: f64) -> Seconds {
        let next = (self.points).partition_point(|(_, total)| *total <= self.total - count);
        now - self.points[next.saturating_sub(1)].0
    }

    /// The count of the `span` that ends at `now`.
    pub fn within(&self, now: Seconds, span: Seconds) -> f64 {
        let from = now - span;
        let next = self.points.partition_point(|(at, _)| *at <= from);
        let Some(&(start, before)) = next.checked_sub(1).map(|last| &self.points[last]) else {
            return self.total - self.points[0].1;
        };
        let (end, after) = self.points.get(next).copied().unwrap_or((now, self.total));
        let share = (from - start) / (end - start).max(f64::MIN_POSITIVE);
        (self.total - before - (after - before) * share).max(0.0)
    }
}
