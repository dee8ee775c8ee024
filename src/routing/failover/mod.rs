//! One call's retries and failovers, as a state machine.
//!
//! - It ends by the deadline, and nothing follows an allocation.
//! - A cluster that may have allocated never gets the request again.
//! - A new attempt starts only when the last has ended or has had its share of the time.
//!   An attempt that is passed over keeps running, and its late answer still wins.

mod candidates;
mod vocabulary;

use std::time::{Duration, Instant};

use candidates::Candidates;
pub use candidates::Standing;
use fastrand::Rng;
use smallvec::SmallVec;
pub use vocabulary::{Answer, AttemptId, Rules, Sighting, Step, Verdict};

use super::plan::{Choice, Plan};

/// Agones answers in up to half a second. Giving up sooner than twice that only leaks servers.
const MIN_PATIENCE: Duration = Duration::from_millis(1100);
/// The least time in which another cluster is likely to answer.
const WORTH_MOVING_ON: Duration = Duration::from_millis(300);
/// A request sent later than this before the deadline is likely to leak its server.
const ANSWER_ALLOWANCE: Duration = Duration::from_millis(700);
/// Twice the slowest answer of a healthy allocator in a burst.
pub const OVERDUE: Duration = Duration::from_secs(3);
/// A lookup any sooner after the loss can overtake the allocation it is looking for.
const LOOKUP_INTERVAL: Duration = Duration::from_millis(600);
const LOOKUP_ROUND_TRIP: Duration = Duration::from_millis(900);
const LOOKUPS: u32 = 2;
const LOOKUPS_WITHOUT_FAILOVER: u32 = 4;
/// Further sends to one cluster, after contention or a returned request.
const RESENDS: u32 = 2;
const CONTENTION_PAUSE_MS: std::ops::Range<u64> = 10..40;

#[derive(Debug)]
pub struct Failover<'p> {
    plan: &'p Plan,
    rules: Rules,
    deadline: Instant,
    rng: Rng,
    candidates: Candidates<'p>,
    /// Attempts that have not ended for certain.
    open: SmallVec<[Open; 1]>,
    next_id: AttemptId,
    /// The newest attempt, its policy, and the resends that went before it.
    latest: Option<(AttemptId, Choice, u32)>,
    resend_at: Option<Instant>,
    /// Clusters known to be down share one connect timeout, until one of them takes the request.
    last_resorts_end: Option<Instant>,
    /// An earlier call's attempt may have allocated, in a cluster that cannot be asked.
    unfindable: bool,
    verdict: Verdict,
}

#[derive(Debug)]
struct Open {
    id: AttemptId,
    /// `None`: an earlier call's attempt, on a cluster outside this plan.
    cluster: Option<usize>,
    /// No other cluster is tried before this.
    holds_until: Instant,
    state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Sent {
        overdue_at: Option<Instant>,
    },
    /// The answer is lost, and we are looking for the server.
    Lost {
        next_lookup: Instant,
        looking: bool,
        lookups_left: u32,
        give_up_at: Instant,
        /// So long ago that it cannot allocate any more, and a miss frees its cluster.
        long_ago: bool,
    },
    /// May have allocated, and this call will not find out.
    Doubtful,
}

impl<'p> Failover<'p> {
    pub fn new(plan: &'p Plan, rules: Rules, deadline: Instant, mut rng: Rng) -> Self {
        Self {
            plan,
            rules,
            deadline,
            candidates: Candidates::new(plan, rng.fork()),
            rng,
            open: SmallVec::new(),
            next_id: 0,
            latest: None,
            resend_at: None,
            last_resorts_end: None,
            unfindable: false,
            verdict: Verdict::Unreachable,
        }
    }

    /// Takes on an earlier call's attempt with an unknown outcome, to be looked for first.
    pub fn inherit(&mut self, now: Instant, cluster: Option<usize>, long_ago: bool) -> AttemptId {
        let (state, holds_until) = self.lost(now, long_ago);
        self.add(cluster, holds_until, state)
    }

    /// Like [`Self::inherit`], when there is no route to look by.
    pub fn inherit_unfindable(&mut self) {
        self.unfindable = true;
    }

    /// Starts over after a verdict, for a call that waits for capacity.
    pub fn ask_again(&mut self) {
        self.candidates = Candidates::new(self.plan, self.rng.fork());
        (self.latest, self.last_resorts_end) = (None, None);
        self.verdict = Verdict::Unreachable;
    }

    /// The policies that were not tried because their cluster is down.
    pub fn skipped(&self) -> impl Iterator<Item = usize> {
        self.candidates.skipped()
    }

    /// `standing` is asked once for each policy that comes up, so it may use up a probe.
    pub fn step(&mut self, now: Instant, standing: impl FnMut(usize) -> Standing) -> Step {
        if self.verdict == Verdict::Allocated {
            return Step::Finish(Verdict::Allocated);
        }
        if now >= self.deadline {
            return Step::Finish(Verdict::DeadlinePassed);
        }
        if let Some(step) = self.open.iter_mut().find_map(|open| open.due(now)) {
            return step;
        }
        let in_doubt =
            self.unfindable || self.open.iter().any(|open| open.state == State::Doubtful);
        let barred = in_doubt && self.rules.fail_on_unknown;
        let held = self.open.iter().any(|open| open.holds(now));
        if !held
            && !barred
            && let Some(step) = self.move_on(now, standing)
        {
            return step;
        }
        let wakes = self
            .open
            .iter()
            .filter_map(|open| open.next_event(now, self.deadline));
        match wakes.min() {
            Some(at) => Step::Wait(at.min(self.deadline)),
            None if barred => Step::Finish(Verdict::UnknownOutcome),
            None => Step::Finish(self.verdict),
        }
    }

    fn move_on(&mut self, now: Instant, standing: impl FnMut(usize) -> Standing) -> Option<Step> {
        let mut connect_by = self.share_of_time(now);
        let (choice, resends) = match (self.resend_at, self.latest) {
            (Some(at), _) if now < at => return Some(Step::Wait(at.min(self.deadline))),
            (Some(_), Some((_, choice, resends))) => (choice, resends + 1),
            _ => {
                for cluster in self.open.iter().filter_map(|open| open.cluster) {
                    self.candidates.mark_asked(cluster);
                }
                let choice = self.candidates.next(standing).or_else(|| {
                    let end = *self
                        .last_resorts_end
                        .get_or_insert(now + self.rules.connect_timeout);
                    connect_by = connect_by.min(end);
                    let nobody_answered = self.verdict == Verdict::Unreachable;
                    (nobody_answered && now < end).then(|| self.candidates.last_resort())?
                });
                if self.candidates.is_at_last_crowded() {
                    let left = self.deadline.saturating_duration_since(now);
                    connect_by = connect_by.max(now + left.saturating_sub(ANSWER_ALLOWANCE));
                }
                (choice?, 0)
            }
        };
        let attempt = self.add(Some(choice.cluster), self.deadline, State::Connecting);
        (self.latest, self.resend_at) = (Some((attempt, choice, resends)), None);
        Some(Step::Try {
            attempt,
            policy: choice.policy,
            connect_by,
        })
    }

    pub fn sent(&mut self, now: Instant, attempt: AttemptId) {
        self.last_resorts_end = None;
        let share = self.share_of_time(now);
        let holds_until = if self.rules.fail_on_unknown {
            self.deadline
        } else {
            share
        };
        if let Some(open) = self.open.iter_mut().find(|open| open.id == attempt) {
            open.holds_until = holds_until;
            open.state = State::Sent {
                overdue_at: Some(share.min(now + OVERDUE)),
            };
        }
    }

    pub fn answered(&mut self, now: Instant, attempt: AttemptId, answer: Answer) {
        let Some(at) = self.open.iter().position(|open| open.id == attempt) else {
            return;
        };
        let verdict = match answer {
            Answer::Allocated => {
                self.verdict = Verdict::Allocated;
                return;
            }
            Answer::Unknown => {
                let (state, holds_until) = self.lost(now, false);
                let passed_over = self.latest.is_none_or(|(id, ..)| id != attempt);
                self.open[at].state = state;
                self.open[at].holds_until = if passed_over { now } else { holds_until };
                return;
            }
            Answer::Crowded => Verdict::Crowded,
            Answer::Empty => Verdict::Empty,
            Answer::Contention => Verdict::Contention,
            Answer::Invalid => Verdict::Invalid,
            Answer::Refused | Answer::Unreachable | Answer::Returned => Verdict::Unreachable,
        };
        self.verdict = self.verdict.min(verdict);
        let cluster = self.open.remove(at).cluster;
        if let Some(cluster) =
            cluster.filter(|_| !matches!(answer, Answer::Unreachable | Answer::Returned))
        {
            self.candidates.mark_asked(cluster);
        }
        if let Some((_, _, resends @ ..RESENDS)) = self.latest.filter(|(id, ..)| *id == attempt) {
            self.resend_at = match answer {
                Answer::Returned => Some(now),
                Answer::Contention => {
                    Some(now + Duration::from_millis(self.rng.u64(CONTENTION_PAUSE_MS) << resends))
                }
                _ => None,
            };
        }
    }

    pub fn looked_up(&mut self, now: Instant, attempt: AttemptId, sighting: Sighting) {
        if sighting == Sighting::Found {
            self.verdict = Verdict::Allocated;
            return;
        }
        let Some(at) = self.open.iter().position(|open| open.id == attempt) else {
            return;
        };
        match (&mut self.open[at].state, sighting) {
            (State::Lost { long_ago: true, .. }, Sighting::Miss) => drop(self.open.remove(at)),
            (
                State::Lost {
                    looking,
                    lookups_left: 1..,
                    next_lookup,
                    ..
                },
                Sighting::Miss,
            ) => {
                (*looking, *next_lookup) = (false, now.max(*next_lookup));
            }
            (state, _) => *state = State::Doubtful,
        }
    }

    fn add(&mut self, cluster: Option<usize>, holds_until: Instant, state: State) -> AttemptId {
        let id = self.next_id;
        self.next_id += 1;
        self.open.push(Open {
            id,
            cluster,
            holds_until,
            state,
        });
        id
    }

    /// Until when one cluster may keep the call to itself: half of what is left.
    fn share_of_time(&self, now: Instant) -> Instant {
        let left = self.deadline.saturating_duration_since(now);
        let until = now + MIN_PATIENCE.max(left / 2);
        if until + WORTH_MOVING_ON <= self.deadline {
            until
        } else {
            self.deadline
        }
    }

    /// The state of an attempt whose answer is lost as of `now`, and how long it holds the call.
    fn lost(&self, now: Instant, long_ago: bool) -> (State, Instant) {
        if !self.rules.stamped {
            return (State::Doubtful, now);
        }
        let lookups_left = if self.rules.fail_on_unknown {
            LOOKUPS_WITHOUT_FAILOVER
        } else {
            LOOKUPS
        };
        let give_up_at = now + LOOKUP_INTERVAL * (lookups_left - 1) + LOOKUP_ROUND_TRIP;
        let holds_until = if self.rules.fail_on_unknown {
            give_up_at
        } else {
            give_up_at.min(self.share_of_time(now))
        };
        let state = State::Lost {
            next_lookup: now,
            looking: false,
            lookups_left,
            give_up_at,
            long_ago,
        };
        (state, holds_until)
    }
}

impl Open {
    /// Moves on with the clock, and returns what the driver must do about it.
    fn due(&mut self, now: Instant) -> Option<Step> {
        match &mut self.state {
            State::Sent { overdue_at } => overdue_at
                .take_if(|at| now >= *at)
                .map(|_| Step::Overdue(self.id)),
            State::Lost { give_up_at, .. } if now >= *give_up_at => {
                self.state = State::Doubtful;
                None
            }
            State::Lost {
                next_lookup,
                looking: looking @ false,
                lookups_left,
                ..
            } if now >= *next_lookup => {
                (*looking, *next_lookup) = (true, now + LOOKUP_INTERVAL);
                *lookups_left -= 1;
                Some(Step::LookUp(self.id))
            }
            _ => None,
        }
    }

    fn holds(&self, now: Instant) -> bool {
        self.state != State::Doubtful && now < self.holds_until
    }

    /// When to look at this attempt again. `None`: it is not worth waiting for.
    fn next_event(&self, now: Instant, deadline: Instant) -> Option<Instant> {
        let own = match self.state {
            State::Doubtful => return None,
            State::Connecting => deadline,
            State::Sent { overdue_at } => overdue_at.unwrap_or(deadline),
            State::Lost {
                looking: true,
                give_up_at,
                ..
            } => give_up_at,
            State::Lost {
                next_lookup,
                give_up_at,
                ..
            } => next_lookup.min(give_up_at),
        };
        Some(if self.holds(now) {
            own.min(self.holds_until)
        } else {
            own
        })
    }
}
