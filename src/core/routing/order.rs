//! The order in which one call tries a plan: tier by tier, drawn by weight without replacement.

use super::plan::{Choice, Plan};

/// It is drawn lazily, because most calls need only the first draw, however many policies there are.
#[derive(Debug)]
pub struct Order<'p> {
    plan: &'p Plan,
    next_tier: usize,
    /// The first draw from the tier in hand, while the rest is still unshuffled.
    started: Option<usize>,
    /// The rest of that tier, last first.
    shuffled: Vec<(f64, Choice)>,
}

impl<'p> Order<'p> {
    pub fn new(plan: &'p Plan) -> Self {
        Self {
            plan,
            next_tier: 0,
            started: None,
            shuffled: Vec::new(),
        }
    }
}

impl Iterator for Order<'_> {
    type Item = Choice;

    fn next(&mut self) -> Option<Choice> {
        if let Some(first) = self.started.take() {
            // Sorting by ln(u) / weight equals drawing one by one (Efraimidis and Spirakis).
            let rest = self.plan.tiers[self.next_tier - 1]
                .choices
                .iter()
                .enumerate()
                .filter(|(at, _)| *at != first);
            let keyed = rest.map(|(_, choice)| (fastrand::f64().ln() / choice.weight, *choice));
            self.shuffled.extend(keyed);
            self.shuffled.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        }
        if let Some((_, choice)) = self.shuffled.pop() {
            return Some(choice);
        }
        let tier = self.plan.tiers.get(self.next_tier)?;
        self.next_tier += 1;
        let first = tier.draw(fastrand::f64());
        self.started = Some(first);
        Some(tier.choices[first])
    }
}
