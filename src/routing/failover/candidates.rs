//! Which cluster a call tries next: the plan's order, with the doubtful ones moved back.

use std::collections::VecDeque;

use fastrand::Rng;
use foldhash::HashSet;

use crate::routing::{
    order::Order,
    plan::{Choice, Plan},
};

/// Clusters known to be down that one call still tries, when no other has answered.
const LAST_RESORTS: usize = 8;

/// What is known of a policy's cluster before trying it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Ready,
    /// Recently empty or failing: asked after the others.
    Later,
    /// At its in-flight limit: asked last, because that means waiting for a place.
    Crowded,
    Down,
}

#[derive(Debug)]
pub(super) struct Candidates<'p> {
    order: Order<'p>,
    later: VecDeque<Choice>,
    crowded: VecDeque<Choice>,
    down: VecDeque<Choice>,
    last_resorts: usize,
    at_last_crowded: bool,
    asked: HashSet<usize>,
}

impl<'p> Candidates<'p> {
    pub fn new(plan: &'p Plan, rng: Rng) -> Self {
        Self {
            order: Order::new(plan, rng),
            later: VecDeque::new(),
            crowded: VecDeque::new(),
            down: VecDeque::new(),
            last_resorts: 0,
            at_last_crowded: false,
            asked: HashSet::default(),
        }
    }

    /// The request has reached this cluster, so its other policies are passed over.
    pub fn mark_asked(&mut self, cluster: usize) {
        self.asked.insert(cluster);
    }

    pub fn next(&mut self, mut standing: impl FnMut(usize) -> Standing) -> Option<Choice> {
        let asked = &self.asked;
        for choice in self
            .order
            .by_ref()
            .filter(|choice| !asked.contains(&choice.cluster))
        {
            match standing(choice.policy) {
                Standing::Ready => return Some(choice),
                Standing::Later => self.later.push_back(choice),
                Standing::Crowded => self.crowded.push_back(choice),
                Standing::Down => self.down.push_back(choice),
            }
        }
        pop_unasked(&mut self.later, asked).or_else(|| {
            let choice = pop_unasked(&mut self.crowded, asked);
            self.at_last_crowded = choice.is_some() && self.crowded.is_empty();
            choice
        })
    }

    /// Whether the latest choice means waiting for a place, with no other cluster to save time for.
    pub fn is_at_last_crowded(&self) -> bool {
        self.at_last_crowded
    }

    pub fn last_resort(&mut self) -> Option<Choice> {
        if self.last_resorts == LAST_RESORTS {
            return None;
        }
        self.last_resorts += 1;
        pop_unasked(&mut self.down, &self.asked)
    }

    pub fn skipped(&self) -> impl Iterator<Item = usize> {
        let unasked = self
            .down
            .iter()
            .filter(|choice| !self.asked.contains(&choice.cluster));
        unasked.map(|choice| choice.policy)
    }
}

fn pop_unasked(queue: &mut VecDeque<Choice>, asked: &HashSet<usize>) -> Option<Choice> {
    std::iter::from_fn(|| queue.pop_front()).find(|choice| !asked.contains(&choice.cluster))
}
