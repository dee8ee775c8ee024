//! One walk through a plan: its order, with the doubtful clusters moved back, and what they said.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use allocgate_api::Failure;
use fastrand::Rng;
use foldhash::HashSet;

use super::vocabulary::{AttemptId, Standing};
use crate::routing::{Choice, Outcome, Plan, order::Order};

/// Clusters known to be down that one call still tries, when no other has answered.
const LAST_RESORTS: usize = 8;

/// Why a round gave no server, in the order of precedence, so that it does not depend on the
/// order tried.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    DeadlinePassed,
    /// An attempt may have allocated, and the rules forbid another.
    UnknownOutcome,
    // In these three, a healthy cluster was not asked, so "no server" might be untrue.
    EarlierCallInDoubt,
    Crowded,
    NoTimeToAsk,
    Empty,
    Contention,
    Invalid,
    /// A cluster was reached, and failed.
    Failed,
    #[default]
    Unreachable,
}

impl Verdict {
    /// `rejection` is what a cluster found invalid.
    pub fn failure(self, rejection: Option<&String>) -> Failure {
        match self {
            Self::DeadlinePassed => {
                Failure::Deadline("the deadline passed before a cluster gave a server")
            }
            Self::UnknownOutcome => Failure::Deadline(
                "a cluster may have allocated a server, and --on-unknown-outcome=fail forbids trying another",
            ),
            Self::EarlierCallInDoubt => Failure::Unavailable(
                "an earlier call with this idempotency-key may have allocated a server that has not been found yet; retry with the same key",
            ),
            Self::Crowded => Failure::busy(
                "a cluster that may have servers is at its allocgate.dev/max-in-flight",
            ),
            Self::NoTimeToAsk => Failure::busy(
                "a cluster that may have servers went unasked, because it could not have answered before the deadline",
            ),
            Self::Empty => Failure::NoServer,
            Self::Contention => Failure::Contention,
            Self::Invalid => Failure::Invalid(rejection.cloned().unwrap_or_default()),
            Self::Failed => Failure::Unavailable("no cluster gave a usable answer"),
            Self::Unreachable => Failure::Unavailable("no cluster could be reached"),
        }
    }
}

#[derive(Debug, Default)]
pub struct Round {
    pub verdict: Verdict,
    order: Option<Order>,
    /// Attempts from this one on were chosen from this walk's plan.
    pub first_attempt: AttemptId,
    /// The next part for each cluster that had no server for the part before.
    pub follow_ups: VecDeque<Choice>,
    later: VecDeque<Choice>,
    crowded: VecDeque<Choice>,
    down: VecDeque<Choice>,
    last_resorts: usize,
    /// Clusters known to be down share one connect timeout, until one of them takes the request.
    pub last_resorts_end: Option<Instant>,
    /// Healthy, but too slow for the time that was left.
    pub too_slow: Vec<Choice>,
    /// Clusters that the request has reached, each with the selector that it had no server for.
    /// Without a selector, the cluster is done with.
    pub asked: HashSet<(usize, Option<u8>)>,
}

impl Round {
    /// Starts at the top of the plan. What was asked and answered stays.
    pub fn walk(&mut self, plan: Option<Arc<Plan>>, rng: Rng, first_attempt: AttemptId) {
        *self = Self {
            first_attempt,
            verdict: self.verdict,
            asked: std::mem::take(&mut self.asked),
            order: plan.map(|plan| Order::new(plan, rng)),
            ..Self::default()
        };
    }

    /// The next choice, with the standing for which it was put off before.
    pub fn next(&mut self) -> Option<(Choice, Option<Standing>)> {
        let put_off = |queue: &mut VecDeque<_>, why| Some((queue.pop_front()?, Some(why)));
        (self.order.as_mut()?.next().map(|choice| (choice, None)))
            .or_else(|| put_off(&mut self.later, Standing::Later))
            .or_else(|| put_off(&mut self.crowded, Standing::Crowded))
    }

    pub fn put_off(&mut self, choice: Choice, standing: Standing) {
        match standing {
            Standing::Ready | Standing::Later => self.later.push_back(choice),
            Standing::Crowded => self.crowded.push_back(choice),
            Standing::Down => self.down.push_back(choice),
        }
    }

    pub fn has_more_crowded(&self) -> bool {
        !self.crowded.is_empty()
    }

    pub fn last_resort(&mut self) -> Option<Choice> {
        if self.last_resorts == LAST_RESORTS || self.verdict < Verdict::Failed {
            return None;
        }
        self.last_resorts += 1;
        self.down.pop_front()
    }

    pub fn known_down(&self) -> impl Iterator<Item = &Choice> {
        self.down.iter().filter(|choice| !self.has_asked(choice))
    }

    /// Those that are down or were put off, and have not been asked.
    pub fn passed_over(&self) -> impl Iterator<Item = &Choice> {
        let later = self.later.iter().filter(|choice| !self.has_asked(choice));
        self.known_down().chain(later)
    }

    pub fn has_asked(&self, choice: &Choice) -> bool {
        let has = |selector| self.asked.contains(&(choice.cluster, selector));
        !self.asked.is_empty() && (has(None) || has(choice.selector))
    }

    pub fn note(&mut self, verdict: Verdict) {
        self.verdict = self.verdict.min(verdict);
    }

    pub fn heard(&mut self, choice: &Choice, outcome: &Outcome) {
        let (verdict, selector) = match outcome {
            Outcome::Allocated(_) | Outcome::Unreachable(_) => return,
            // Another policy's way into the cluster may do better.
            Outcome::Returned(_) => return self.note(Verdict::Failed),
            Outcome::Empty => (Verdict::Empty, choice.selector),
            Outcome::Crowded => (Verdict::Crowded, None),
            Outcome::Contention { .. } => (Verdict::Contention, None),
            Outcome::Invalid(_) => (Verdict::Invalid, None),
            Outcome::Refused(_) | Outcome::Unknown(..) => (Verdict::Failed, None),
        };
        self.note(verdict);
        self.asked.insert((choice.cluster, selector));
    }
}
