//! One call's walk through a plan: tier by tier, drawn by weight without replacement.

use std::sync::Arc;

use fastrand::Rng;

use super::plan::{Choice, Plan};

/// Lazy, because most calls need only the first draw, however many policies there are.
#[derive(Debug)]
pub struct Order {
    plan: Arc<Plan>,
    next_tier: usize,
    /// The first draw from the tier in hand, while the rest is still unshuffled.
    started: Option<usize>,
    /// The rest of that tier, last first.
    shuffled: Vec<(f64, Choice)>,
    rng: Rng,
}

impl Order {
    pub fn new(plan: Arc<Plan>, rng: Rng) -> Self {
        Self {
            plan,
            next_tier: 0,
            started: None,
            shuffled: Vec::new(),
            rng,
        }
    }
}

impl Iterator for Order {
    type Item = Choice;

    fn next(&mut self) -> Option<Choice> {
        if let Some(first) = self.started.take() {
            // Sorting by ln(u) / weight equals drawing one by one (Efraimidis and Spirakis).
            let rest = self.plan.tiers[self.next_tier - 1]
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
        let tier = self.plan.tiers.get(self.next_tier)?;
        self.next_tier += 1;
        let first = tier.draw(self.rng.f64());
        self.started = Some(first);
        Some(tier.choices[first])
    }
}
