//! The table of a call's attempts, and the life of each.

use std::time::{Duration, Instant};

use foldhash::HashSet;
use smallvec::SmallVec;

use super::vocabulary::{AttemptId, Step};
use crate::routing::{Choice, Evidence, Outcome, lines::Turn};

/// Past this many, a waiting call forgets the attempts that later ones have outdated.
const REMEMBERED: usize = 32;

#[derive(Debug)]
pub struct Attempt<T> {
    pub id: AttemptId,
    pub target: T,
    pub started: Instant,
    /// How it ended and how long that took.
    pub end: Option<(Outcome, Duration)>,
    /// Made for it in this call.
    pub lookups: usize,
    /// It found no server, but its cluster is still to be asked for another part of the request.
    pub has_follow_up: bool,
    /// Its server came from a lookup.
    pub was_found: bool,
    /// Lookups missed twice, the second when it could no longer allocate.
    pub is_cleared: bool,
    /// `None`: an earlier call with the same key made it.
    pub(super) choice: Option<Choice>,
    pub(super) cluster: usize,
    pub(super) state: State,
    /// No other cluster is tried before this.
    pub(super) holds_until: Instant,
    pub(super) search: Search,
    pub(super) turn: Option<Turn>,
    /// The driver has not been told of its end yet.
    pub(super) to_close: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Connecting {
        send_by: Instant,
    },
    Sent {
        at: Instant,
        overdue_at: Option<Instant>,
        expires: Instant,
    },
    /// May have allocated. Its cluster is not asked again meanwhile.
    InDoubt {
        /// Until then, the call does not end without it.
        awaited_until: Instant,
        /// From then on it may be given up; an earlier call's attempt, only after misses.
        settles_at: Option<Instant>,
    },
    /// May have a server that this call will not hand over.
    Unwanted,
    Settled,
}

/// The lookups for one attempt's server.
#[derive(Debug, Default)]
pub(super) struct Search {
    pub next: Option<Instant>,
    /// When the lookup that is under way began.
    pub began: Option<Instant>,
    pub missed: bool,
    pub failed: bool,
}

impl<T> Attempt<T> {
    pub fn outcome(&self) -> Option<&Outcome> {
        self.end.as_ref().map(|(outcome, _)| outcome)
    }

    pub fn is_inherited(&self) -> bool {
        self.choice.is_none()
    }

    /// `None` if it certainly allocated nothing.
    pub fn evidence(&self) -> Option<Evidence> {
        match self.outcome() {
            _ if self.was_found => Some(Evidence::Server),
            Some(outcome) => outcome.evidence(),
            None => Some(Evidence::Silence),
        }
    }

    /// The pause before its next lookup. The last lookup is left to recovery.
    pub(super) fn lookup_pause(&self) -> Option<Duration> {
        let (_, within_the_call) = self.evidence()?.lookup_pauses().split_last()?;
        within_the_call.get(self.lookups).copied()
    }

    pub(super) fn is_sent(&self) -> bool {
        matches!(self.state, State::Sent { .. })
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        matches!(self.state, State::InDoubt { .. })
    }

    pub(super) fn is_awaited(&self, now: Instant) -> bool {
        match self.state {
            State::Connecting { .. } | State::Sent { .. } => true,
            State::InDoubt { awaited_until, .. } => now < awaited_until,
            State::Unwanted | State::Settled => false,
        }
    }

    pub(super) fn holds(&self, now: Instant) -> bool {
        self.is_awaited(now) && now < self.holds_until
    }

    /// What the driver must do about it by now.
    pub(super) fn due(&mut self, now: Instant) -> Option<Step> {
        let gives_up = self.gives_up_at().is_some_and(|at| now >= at);
        if gives_up || self.state == State::Unwanted {
            self.settle(State::Settled);
            return Some(Step::GiveUp(self.id));
        }
        if let State::Sent { overdue_at, .. } = &mut self.state
            && overdue_at.take_if(|at| now >= *at).is_some()
        {
            return Some(Step::Overdue(self.id));
        }
        self.search.next.take_if(|at| now >= *at)?;
        self.search.began = Some(now);
        self.lookups += 1;
        Some(Step::LookUp(self.id))
    }

    pub(super) fn settle(&mut self, state: State) {
        (self.state, self.search) = (state, Search::default());
    }

    fn gives_up_at(&self) -> Option<Instant> {
        match self.state {
            State::InDoubt { settles_at, .. } if self.search.began.is_none() => {
                settles_at.filter(|_| !self.is_inherited())
            }
            _ => None,
        }
    }

    fn next_event(&self, now: Instant) -> Option<Instant> {
        let own = match self.state {
            State::Sent {
                overdue_at,
                expires,
                ..
            } => overdue_at.or(Some(expires)),
            State::InDoubt { awaited_until, .. } => Some(awaited_until),
            _ => None,
        };
        let hold = self.holds(now).then_some(self.holds_until);
        let times = [own, hold, self.search.next, self.gives_up_at()];
        times.into_iter().flatten().filter(|&at| at > now).min()
    }
}

#[derive(Debug)]
pub(super) struct Attempts<T> {
    /// By ascending id.
    all: SmallVec<[Attempt<T>; 1]>,
    /// All before this one are settled.
    first_open: usize,
    pub next_id: AttemptId,
    /// This call's own, the forgotten ones too.
    pub made: usize,
}

impl<T> Attempts<T> {
    pub fn new() -> Self {
        Self {
            all: SmallVec::new(),
            first_open: 0,
            next_id: 0,
            made: 0,
        }
    }

    pub fn add(
        &mut self,
        now: Instant,
        target: T,
        (cluster, choice): (usize, Option<Choice>),
        state: State,
    ) -> &mut Attempt<T> {
        let is_over = |attempt: &&Attempt<T>| attempt.state == State::Settled && !attempt.to_close;
        self.first_open += self.open().take_while(is_over).count();
        self.all.push(Attempt {
            id: self.next_id,
            target,
            started: now,
            end: None,
            lookups: 0,
            has_follow_up: false,
            was_found: false,
            is_cleared: false,
            choice,
            cluster,
            state,
            holds_until: now,
            search: Search::default(),
            turn: None,
            to_close: false,
        });
        self.next_id += 1;
        self.made += usize::from(choice.is_some());
        self.all.last_mut().expect("just added")
    }

    pub fn all(&self) -> &[Attempt<T>] {
        &self.all
    }

    /// Every attempt that is not settled, and a few that are.
    pub fn open(&self) -> impl Iterator<Item = &Attempt<T>> {
        self.all[self.first_open..].iter()
    }

    pub fn open_mut(&mut self) -> impl Iterator<Item = &mut Attempt<T>> {
        self.all[self.first_open..].iter_mut()
    }

    pub fn get_mut(&mut self, id: AttemptId) -> Option<&mut Attempt<T>> {
        self.open_mut().find(|attempt| attempt.id == id)
    }

    /// The attempt that keeps this call from asking the cluster.
    pub fn barring(&self, cluster: usize) -> Option<&Attempt<T>> {
        self.open()
            .find(|open| open.cluster == cluster && (open.is_sent() || open.is_in_doubt()))
    }

    pub fn next_event(&self, now: Instant) -> Option<Instant> {
        self.open().filter_map(|open| open.next_event(now)).min()
    }

    /// Keeps each cluster's last word, so that a long wait takes no more memory than a short one.
    pub fn forget_outdated(&mut self) {
        if self.all.len() <= REMEMBERED {
            return;
        }
        let mut seen = HashSet::default();
        self.all.reverse();
        self.all
            .retain(|attempt| seen.insert(attempt.cluster) || attempt.state != State::Settled);
        self.all.reverse();
        self.first_open = 0;
    }
}
