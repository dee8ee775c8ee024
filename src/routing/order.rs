//! One call's walk through a plan: tier by tier, drawn by weight without replacement.

use fastrand::Rng;

use super::plan::{Choice, Plan, Tier};

/// Lazy, because most calls need only the first draw, however many policies there are.
#[derive(Debug)]
pub struct Order<'p> {
    tiers: std::slice::Iter<'p, Tier>,
    /// The tier in hand and its first draw, while the rest is still unshuffled.
    started: Option<(&'p Tier, usize)>,
    /// The rest of that tier, last first.
    shuffled: Vec<(f64, Choice)>,
    rng: Rng,
}

impl<'p> Order<'p> {
    pub fn new(plan: &'p Plan, rng: Rng) -> Self {
        Self {
            tiers: plan.tiers.iter(),
            started: None,
            shuffled: Vec::new(),
            rng,
        }
    }
}

impl Iterator for Order<'_> {
    type Item = Choice;

    fn next(&mut self) -> Option<Choice> {
        if let Some((tier, first)) = self.started.take() {
            // Sorting by ln(u) / weight equals drawing one by one (Efraimidis and Spirakis).
            let rest = tier
                .choices
                .iter()
                .enumerate()
                .filter(|(at, _)| *at != first);
            let keyed = rest.map(|(_, choice)| (self.rng.f64().ln() / choice.weight, *choice));
            self.shuffled.extend(keyed);
            self.shuffled.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        }
        if let Some((_, choice)) = self.shuffled.pop() {
            return Some(choice);
        }
        let tier = self.tiers.next()?;
        let first = tier.draw(self.rng.f64());
        self.started = Some((tier, first));
        Some(tier.choices[first])
    }
}
