//! One call, from its first attempt to the last word on every server that it may have allocated.
//!
//! - It replies once, by the deadline, and sends nothing after that.
//! - A new attempt starts only when the last has ended or has had its share of the time.
//!   An attempt that is passed over keeps running, and its late answer still wins.
//! - A cluster is not asked again while an attempt there is open or in doubt.
//! - An attempt that may have allocated is replied with, kept under the key or given up: once.

mod attempts;
mod choosing;
mod round;
mod vocabulary;
mod waiting;

use std::time::{Duration, Instant};

use allocgate_api::{Failure, Server};
use fastrand::Rng;

pub use self::{
    attempts::Attempt,
    vocabulary::{AttemptId, Rules, Standing, Step, World},
    waiting::Wait,
};
use self::{
    attempts::{Attempts, State},
    round::{Round, Verdict},
    waiting::Waiting,
};
use super::{
    Choice, Evidence, Found, Outcome,
    timing::{ANSWER, OVERDUE, PATIENCE},
};

/// How long a call stays for the server of a lost answer: two lookups, or four without failover.
const SEARCH_TIME: Duration = Duration::from_millis(1500);
const SEARCH_TIME_WITHOUT_FAILOVER: Duration = Duration::from_millis(3900);
/// Further sends to one cluster, after contention or a returned request.
const RESENDS: u32 = 2;
const CONTENTION_PAUSE_MS: std::ops::Range<u64> = 10..40;

pub struct Machine<'l, W: World> {
    pub world: W,
    rules: Rules,
    deadline: Instant,
    rng: Rng,
    phase: Phase,
    attempts: Attempts<W::Target>,
    round: Round,
    waiting: Option<Box<Waiting<'l>>>,
    /// The call has a key that holds no server, so an answer after the reply is still of use.
    key_wants_server: bool,
    /// The newest attempt, and the resends that went before it.
    latest: Option<(AttemptId, Choice, u32)>,
    resend_at: Option<Instant>,
    /// Why the policies leave this call no cluster.
    refusal: Option<Box<Failure>>,
    /// An earlier call's attempt may have allocated, in a cluster that cannot be asked.
    unfindable: bool,
    is_join: bool,
}

enum Phase {
    Beginning,
    Searching,
    Replying(Result<(AttemptId, Server), Failure>),
    HearingOut,
    Keeping(AttemptId, Server),
}

impl<'l, W: World> Machine<'l, W> {
    pub fn new(world: W, rules: Rules, deadline: Instant, rng: Rng) -> Self {
        Self {
            world,
            rules,
            deadline,
            rng,
            phase: Phase::Beginning,
            attempts: Attempts::new(),
            round: Round::default(),
            waiting: None,
            key_wants_server: false,
            latest: None,
            resend_at: None,
            refusal: None,
            unfindable: false,
            is_join: false,
        }
    }

    pub fn wait(&mut self, wait: Wait<'l>) {
        self.waiting = Some(Box::new(Waiting::new(wait, self.rng.u64(..))));
    }

    /// Says whether the call is for one known server.
    pub fn set_join(&mut self, is_join: bool) {
        self.is_join = is_join;
    }

    pub fn set_keyed(&mut self, keyed: bool) {
        self.key_wants_server = keyed;
    }

    /// Takes on an earlier call's attempt, to be looked for first. It can allocate for `open_for`
    /// longer. Without a target, there is no route to look by.
    pub fn inherit(
        &mut self,
        now: Instant,
        cluster: usize,
        target: Option<W::Target>,
        open_for: Duration,
    ) {
        let Some(target) = target else {
            self.unfindable = true;
            return;
        };
        let id = (self
            .attempts
            .add(now, target, (cluster, None), State::Settled))
        .id;
        self.doubt(now, id, now, Some(now + open_for));
    }

    /// A waiting call keeps only each cluster's latest.
    pub fn attempts(&self) -> &[Attempt<W::Target>] {
        self.attempts.all()
    }

    /// For the attempt that the last step named.
    pub fn attempt(&mut self, id: AttemptId) -> &mut Attempt<W::Target> {
        self.attempts.get_mut(id).expect("a step's attempt is open")
    }

    pub fn attempts_made(&self) -> usize {
        self.attempts.made
    }

    /// Whether a round has found nothing, and the call waits for that reason.
    pub fn is_in_line(&self) -> bool {
        (self.waiting.as_ref()).is_some_and(|waiting| waiting.is_idle || waiting.is_in_line())
    }

    pub fn skipped_as_down(&self) -> impl Iterator<Item = &Choice> {
        self.round.known_down()
    }

    /// The clusters that would have been asked by now, if they were not down or failing.
    pub fn passed_over_as_down(&self) -> impl Iterator<Item = &Choice> {
        (self.round.passed_over()).filter(|choice| self.world.is_down(choice))
    }

    pub fn skipped_as_slow(&self) -> &[Choice] {
        &self.round.too_slow
    }

    pub fn step(&mut self, now: Instant) -> Step {
        loop {
            if let Some(ended) = self.attempts.open_mut().find(|open| open.to_close) {
                ended.to_close = false;
                return Step::Close(ended.id);
            }
            let step = match self.phase {
                Phase::Beginning | Phase::Searching => self.search(now),
                _ => self.wind_up(now),
            };
            if let Some(step) = step {
                return step;
            }
        }
    }

    /// Ends the search for a reason from outside, such as a caller who has gone.
    pub fn stop(&mut self, failure: Failure) {
        if matches!(self.phase, Phase::Beginning | Phase::Searching) {
            self.phase = Phase::Replying(Err(failure));
        }
    }

    /// Whether the request may still go. If so, it counts as sent.
    pub fn sending(&mut self, now: Instant, id: AttemptId) -> bool {
        let (share, rules, deadline) = (self.share_of_time(now), self.rules, self.deadline);
        let is_searching = matches!(self.phase, Phase::Searching);
        let attempt = self.attempt(id);
        let in_time = matches!(attempt.state, State::Connecting { send_by } if now < send_by);
        if !is_searching || !in_time {
            let line = attempt.turn.as_ref().map(|turn| turn.line);
            let news =
                (self.waiting.as_ref().zip(line)).map(|(waiting, line)| waiting.news(now, line));
            // One poll fewer does not make its cluster unasked.
            self.round
                .note(match news.is_some_and(|news| news.was_empty) {
                    true => Verdict::Empty,
                    false => Verdict::NoTimeToAsk,
                });
            self.ended(now, id, not_sent());
            return false;
        }
        let expires = now + rules.attempt_timeout;
        attempt.state = State::Sent {
            at: now,
            overdue_at: Some(expires.min(now + OVERDUE)),
            expires,
        };
        attempt.holds_until = if rules.fail_on_unknown {
            deadline
        } else {
            share
        };
        // In case its answer never comes.
        attempt.search.next = rules.stamped.then_some(share.min(now + OVERDUE));
        self.round.last_resorts_end = None;
        true
    }

    pub fn ended(&mut self, now: Instant, id: AttemptId, outcome: Outcome) {
        let Some(attempt) = self.attempts.get_mut(id) else {
            return;
        };
        let sent_at = match attempt.state {
            State::Sent { at, .. } => at,
            State::Connecting { .. } => now,
            _ => return,
        };
        // A cluster that had no server for one part of the request may have one for the next.
        let follow_up = (attempt.choice)
            .filter(|_| matches!(outcome, Outcome::Empty))
            .map(|choice| Choice {
                part: choice.part + 1,
                ..choice
            })
            .filter(|next| self.world.has_part(now, &attempt.target, next.part));
        attempt.has_follow_up = follow_up.is_some();
        if let Some((waiting, turn)) = self.waiting.as_mut().zip(attempt.turn.take()) {
            let is_cut_short = !matches!(self.phase, Phase::Searching) && !outcome.is_healthy();
            let is_last_word = !is_cut_short && follow_up.is_none();
            waiting.end_turn(now, turn, is_last_word.then_some(&outcome));
        }
        let outcome = match outcome {
            // Its actions may have run, on the very server that a resend would get.
            Outcome::Contention {
                may_have_allocated: true,
            } if self.is_join => Outcome::Unknown(Evidence::Error, outcome.message().into()),
            outcome => outcome,
        };
        match (follow_up, &attempt.choice) {
            (Some(next), _) if id >= self.round.first_attempt => {
                self.round.follow_ups.push_back(next);
            }
            (None, Some(choice)) => self.round.heard(choice, &outcome),
            // A later walk has begun, and asks this cluster from the first part again.
            _ => {}
        }
        let resends = self.latest.filter(|(latest, ..)| *latest == id);
        if let Some((_, _, resends @ ..RESENDS)) = resends {
            let pause = Duration::from_millis(self.rng.u64(CONTENTION_PAUSE_MS) << resends);
            self.resend_at = match outcome {
                Outcome::Returned(_) => Some(now),
                Outcome::Contention { .. } => Some(now + pause),
                _ => None,
            };
        }
        attempt.to_close = true;
        let (outcome, _) = attempt.end.insert((outcome, now - attempt.started));
        match outcome {
            Outcome::Allocated(server) => {
                let server = server.clone();
                self.won(id, server);
            }
            Outcome::Unknown(..) => {
                let settles_at = (!self.rules.fail_on_unknown).then_some(now + OVERDUE);
                self.doubt(now, id, sent_at, settles_at);
            }
            _ if outcome.evidence().is_some() => attempt.settle(State::Unwanted),
            _ => attempt.settle(State::Settled),
        }
    }

    pub fn looked_up(&mut self, now: Instant, id: AttemptId, found: Found) {
        let Some(attempt) = self.attempts.get_mut(id) else {
            return;
        };
        let Some(began) = attempt.search.began.take() else {
            return;
        };
        let missed = matches!(found, Found::Miss);
        if let Found::Server(server) = found {
            attempt.was_found = true;
            return match attempt.is_sent() {
                true => self.ended(now, id, Outcome::Allocated(server)),
                false => self.won(id, server),
            };
        }
        let missed_twice = std::mem::replace(&mut attempt.search.missed, missed) && missed;
        attempt.search.failed = !missed;
        attempt.search.next = attempt.lookup_pause().map(|pause| began + pause);
        let is_inherited = attempt.is_inherited();
        let allocates_until =
            attempt.started + attempt.evidence().unwrap_or_default().allocates_within();
        let State::InDoubt {
            awaited_until,
            settles_at,
        } = &mut attempt.state
        else {
            return;
        };
        if !missed || attempt.search.next.is_none_or(|at| at >= *awaited_until) {
            *awaited_until = now;
        }
        let allocates_until = settles_at
            .filter(|_| is_inherited)
            .unwrap_or(allocates_until);
        attempt.is_cleared |= missed_twice && began >= allocates_until;
        if is_inherited && attempt.is_cleared {
            attempt.settle(State::Unwanted);
        }
    }

    /// The server of the reply did not reach the caller, and no key holds it.
    pub fn undelivered(&mut self, id: AttemptId) {
        self.attempt(id).settle(State::Unwanted);
    }

    /// `None`: something has changed, so look again.
    fn search(&mut self, now: Instant) -> Option<Step> {
        if now >= self.deadline {
            let verdict = self.verdict_at_the_deadline(now);
            return self.conclude(verdict);
        }
        if self.expire(now) {
            return None;
        }
        if let Some(step) = self.attempts.open_mut().find_map(|open| open.due(now)) {
            return Some(step);
        }
        let lost = |open: &Attempt<_>| open.is_in_doubt() && !open.is_awaited(now);
        if self.rules.fail_on_unknown && (self.unfindable || self.attempts.open().any(lost)) {
            return self.conclude_unless_awaited(now, Verdict::UnknownOutcome);
        }
        if self.attempts.open().any(|open| open.holds(now)) {
            return self.sleep(now, self.deadline);
        }
        match self.resend_at {
            Some(at) if now < at => self.sleep(now, at),
            _ => self.move_on(now),
        }
    }

    /// After the search: replies, cancels what nobody can use, and leaves no server without an owner.
    fn wind_up(&mut self, now: Instant) -> Option<Step> {
        let unsent = |open: &&Attempt<_>| matches!(open.state, State::Connecting { .. });
        if let Some(id) = { self.attempts.open().find(unsent).map(|open| open.id) } {
            self.ended(now, id, not_sent());
            return None;
        }
        match std::mem::replace(&mut self.phase, Phase::HearingOut) {
            Phase::Replying(result) => {
                (self.waiting.iter_mut()).for_each(|waiting| waiting.leave_lines(now));
                return Some(Step::Reply(result));
            }
            Phase::Keeping(id, server) => return Some(Step::Keep(id, server)),
            _ => {}
        }
        let sent = self.attempts.open().find(|open| open.is_sent());
        if let Some(id) = sent.map(|sent| sent.id).filter(|_| !self.key_wants_server) {
            let why = "cancelled: nobody could use its answer any more";
            self.ended(now, id, Outcome::Unknown(Evidence::Silence, why.into()));
            return None;
        }
        if self.expire(now) {
            return None;
        }
        for open in self.attempts.open_mut() {
            match (open.state, &mut open.search.next) {
                (State::InDoubt { .. }, _) => open.settle(State::Unwanted),
                // A retry waits behind this call, so it must not sit out an answer that is lost.
                (State::Sent { at, .. }, Some(next)) if open.lookups == 0 => *next = at + ANSWER,
                _ => {}
            }
        }
        let due = self.attempts.open_mut().find_map(|open| open.due(now));
        let sleep = || self.attempts.next_event(now).map(Step::Sleep);
        Some(due.or_else(sleep).unwrap_or(Step::Done))
    }

    /// Ends an attempt whose time is up, and returns whether there was one.
    fn expire(&mut self, now: Instant) -> bool {
        let is_up = |open: &&Attempt<_>| matches!(open.state, State::Sent { overdue_at: None, expires, .. } if now >= expires);
        let Some(id) = self.attempts.open().find(is_up).map(|open| open.id) else {
            return false;
        };
        let why = "no answer within --remote-allocation-timeout";
        self.ended(now, id, Outcome::Unknown(Evidence::Silence, why.into()));
        true
    }

    fn won(&mut self, id: AttemptId, server: Server) {
        let mut state = State::Settled;
        match self.phase {
            Phase::Beginning | Phase::Searching => self.phase = Phase::Replying(Ok((id, server))),
            Phase::HearingOut if self.key_wants_server => self.phase = Phase::Keeping(id, server),
            _ => state = State::Unwanted,
        }
        self.key_wants_server &= state == State::Unwanted;
        self.attempt(id).settle(state);
    }

    /// Starts looking for the server of an attempt whose answer is lost.
    fn doubt(
        &mut self,
        now: Instant,
        id: AttemptId,
        sent_at: Instant,
        settles_at: Option<Instant>,
    ) {
        let (share, rules) = (self.share_of_time(now), self.rules);
        let was_passed_over = self.latest.is_some_and(|(latest, ..)| latest != id);
        let attempt = self.attempt(id);
        let awaited_until = match (rules.stamped, rules.fail_on_unknown) {
            (false, _) => now,
            (true, false) => now + SEARCH_TIME,
            (true, true) => now + SEARCH_TIME_WITHOUT_FAILOVER,
        };
        attempt.state = State::InDoubt {
            awaited_until,
            settles_at,
        };
        attempt.holds_until = match (rules.fail_on_unknown, was_passed_over) {
            (true, _) => awaited_until,
            (false, true) => now,
            (false, false) => share,
        };
        if rules.stamped && attempt.search.began.is_none() {
            let first = |pause| sent_at + if attempt.lookups == 0 { pause } else { ANSWER };
            attempt.search.next = attempt.lookup_pause().map(first);
        }
    }

    /// Until when one cluster may keep the call to itself: half of what is left, at most.
    fn share_of_time(&self, now: Instant) -> Instant {
        let mut share = PATIENCE.max((self.deadline - now) / 2);
        if let Some(waiting) = &self.waiting {
            share = share.min(waiting.patience());
        }
        let leaves_time_for_another = now + share + ANSWER / 2 <= self.deadline;
        if leaves_time_for_another {
            now + share
        } else {
            self.deadline
        }
    }

    fn sleep(&self, now: Instant, until: Instant) -> Option<Step> {
        let next_event = self.attempts.next_event(now).unwrap_or(until);
        Some(Step::Sleep(next_event.min(until).min(self.deadline)))
    }

    fn saw_empty(&self) -> bool {
        (self.waiting.as_ref()).is_some_and(|waiting| waiting.saw_empty)
    }

    /// A cluster that has failed since does not undo a waiting call's "no server".
    fn verdict(&self) -> Verdict {
        match self.round.verdict {
            verdict if self.saw_empty() => verdict.min(Verdict::Empty),
            verdict => verdict,
        }
    }

    fn conclude_unless_awaited(&mut self, now: Instant, verdict: Verdict) -> Option<Step> {
        if self.attempts.open().any(|open| open.is_awaited(now)) {
            return self.sleep(now, self.deadline);
        }
        self.conclude(verdict)
    }

    fn conclude(&mut self, verdict: Verdict) -> Option<Step> {
        let refusal = self.refusal.take().filter(|_| !self.saw_empty());
        let rejections = self
            .attempts()
            .iter()
            .filter_map(|attempt| match attempt.outcome() {
                Some(Outcome::Invalid(message)) => Some(message),
                _ => None,
            });
        let failure = refusal.map_or_else(|| verdict.failure(rejections.min()), |why| *why);
        self.stop(failure);
        None
    }
}

fn not_sent() -> Outcome {
    Outcome::Unreachable("the call ended, or was about to, before it could be sent".into())
}
