//! Asks one cluster after another, until one gives a server.
//!
//! - The next attempt starts when the last one has ended, or has had its share of the time.
//! - A round asks each cluster once, apart from resends and the parts of a split request.
//! - A cluster that is full for newcomers is still asked for a match that lists the call's player.
//! - A busy agent withdraws a backfill whose write has not begun in time. It is asked again
//!   if no other cluster has a server.
//! - A cluster is not asked while an attempt there is running, or while one of an earlier call with
//!   the same key is in doubt. After losing an answer itself, a call does not ask that cluster again,
//!   except that a waiting call may after three seconds.
//!
//! A call that does not wait makes one round. A waiting call makes many, and each consults its
//! queues through the trait [`Waiting`].

use std::{collections::VecDeque, ops::ControlFlow::Continue, sync::Arc, time::Duration};

use allocgate_api::{Failure, headers::LONGEST_WRITE_WITHIN};
use foldhash::HashSet;
use tokio::time::Instant;

use super::{
    Call, Flow,
    attempt::{Attempt, Budget},
    demand::Demand,
    race::{Race, Skipped, resend_pause},
    target::{Target, Wanted},
};
use crate::{
    gateway::snapshot::{Planned, Snapshot},
    routing::{
        Choice, Order, Outcome, Pace, QueuedAttempt, Verdict,
        timing::{ONE_BATCH, TWO_BATCHES, hedge_time, hedge_time_after_write},
    },
    upstream::Readiness,
};

/// How many clusters that are known to be down one round still tries, when no other has answered.
const LAST_RESORTS: usize = 8;

/// How a wait changes a round. The defaults are those of a call that does not wait.
pub trait Waiting: Send {
    /// Whether some cluster has said "no server", to this call or to one of its queues.
    fn has_seen_empty(&self) -> bool {
        false
    }

    /// Whether another round is sure to follow, if this one gives no server.
    fn has_later_round(&self) -> bool {
        false
    }

    /// The longest that one cluster may keep the call from the others.
    fn max_hedge_delay(&self) -> Duration {
        Duration::MAX
    }

    /// Whether the call has waited long enough for `spill-after` and its latency cap.
    fn has_waited_for(&mut self, _: &Choice, _now: Instant) -> bool {
        true
    }

    /// Why an attempt of an earlier round keeps the call from this cluster, if one does.
    fn barred_from(&self, _cluster: usize, _now: Instant) -> Option<Verdict> {
        None
    }

    fn has_turn(&mut self, _: &Target, _now: Instant) -> bool {
        true
    }

    /// Whether the cluster's queue knows it to be empty, so that this call need not ask.
    fn knows_empty(&mut self, _: &Target, _now: Instant) -> bool {
        false
    }

    fn begin_attempt(&mut self, _: &Target, _now: Instant) -> Option<QueuedAttempt> {
        None
    }

    fn note_attempt_ended(&mut self, _: &Attempt) {}
}

/// What a round asks for, and where.
pub struct Routed {
    wanted: Arc<Wanted>,
    pub planned: Planned,
}

pub struct NoWait;

impl Waiting for NoWait {}

pub struct Failover<'f, 'c, W> {
    call: &'c Call<'c>,
    pub race: &'f mut Race<'c>,
    pub demand: &'f mut Demand<'c>,
    pub waiting: W,
    /// The verdict so far, from every cluster that was asked or passed over.
    pub verdict: Verdict,
    /// Set when the policies leave this call no cluster. It says why.
    refusal: Option<Box<Failure>>,
    /// The clusters that have answered. An entry with a selector means that the cluster had no
    /// server for that preferred one, and can still be asked for the others.
    pub asked: HashSet<(usize, Option<u8>)>,
    /// The clusters that are known to have no match which lists the call's player, or have been
    /// asked for one. This outlasts a round.
    searched_for_player: HashSet<usize>,
    /// The next part for each cluster that had no server for the part before.
    follow_ups: VecDeque<Target>,
    /// The agents that have withdrawn an attempt, and have not been asked since. They may have a
    /// server, so this outlasts a round.
    withdrawn: VecDeque<Target>,
    first_attempt_of_round: usize,
}

impl<'f, 'c, W: Waiting> Failover<'f, 'c, W> {
    pub fn new(
        call: &'c Call<'c>,
        race: &'f mut Race<'c>,
        demand: &'f mut Demand<'c>,
        waiting: W,
    ) -> Self {
        Self {
            call,
            race,
            demand,
            waiting,
            verdict: Verdict::default(),
            refusal: None,
            asked: HashSet::default(),
            searched_for_player: HashSet::default(),
            follow_ups: VecDeque::new(),
            withdrawn: VecDeque::new(),
            first_attempt_of_round: 0,
        }
    }

    /// The whole search of a call that does not wait.
    pub async fn run(&mut self) -> Flow<Failure> {
        if let Some(routed) = self.plan(None) {
            self.round(&routed).await?;
        }
        Box::pin(self.await_slow_attempts()).await?;
        Continue(self.failure())
    }

    /// Begins a round, with the configuration as it is now. `previous` is kept if that is unchanged.
    pub fn plan(&mut self, previous: Option<Routed>) -> Option<Routed> {
        self.race.skipped.clear();
        self.follow_ups.clear();
        self.first_attempt_of_round = self.race.made;
        let snapshot = self.call.gateway.snapshot();
        if (previous.as_ref()).is_some_and(|old| Arc::ptr_eq(&old.planned.snapshot, &snapshot)) {
            return previous;
        }
        self.withdrawn.clear();
        let routed = self.route(snapshot);
        let routed_ok = routed.as_ref().ok();
        (self.demand).follow(routed_ok.map(|it| (&it.wanted.request, &it.planned)));
        self.refusal = routed.as_ref().err().cloned().map(Box::new);
        routed.ok()
    }

    fn route(&self, snapshot: Arc<Snapshot>) -> Result<Routed, Failure> {
        let call = self.call;
        let rewritten = call.envelope.rewrite.draw_version(&snapshot.queues)?;
        let wanted = Wanted::new(
            rewritten.unwrap_or_else(|| call.request.clone()),
            call.rules,
        )?;
        let planned = snapshot.plan_for(&wanted.request, call.options.placement.as_deref())?;
        Ok(Routed { wanted, planned })
    }

    /// Goes through the plan once. A cluster that was recently empty, or is failing, crowded or
    /// down, is put off until the end.
    pub async fn round(&mut self, Routed { wanted, planned }: &Routed) -> Flow {
        let mut put_off = Vec::new();
        for choice in Order::new(&planned.plan) {
            let mut target = Target::new(wanted.clone(), planned.route(&choice).clone(), &choice);
            target.is_only_choice =
                (planned.plan.choices()).all(|other| other.cluster == choice.cluster);
            let now = Instant::now();
            if !self.is_open(&choice, &target, now) {
                continue;
            }
            if !self.has_turn(&target, now) {
                Box::pin(self.ask_for_returning_player(&target, now)).await?;
                continue;
            }
            let readiness = target.readiness(now);
            match readiness {
                // This is the usual case, so it is spared the boxed future below.
                Readiness::Ready if put_off.is_empty() => {
                    self.ask(target, self.hedge_time(now), now).await?;
                    continue;
                }
                Readiness::Ready => {
                    Box::pin(self.ask_ahead_of(&put_off, target)).await?;
                    continue;
                }
                Readiness::Deferred => self.skip(&target, Skipped::Deferred),
                Readiness::Down => self.skip(&target, Skipped::Down),
                Readiness::Crowded => {}
            }
            put_off.push((readiness, choice, target));
        }
        Box::pin(self.ask_those_put_off(&put_off)).await
    }

    /// Asks a cluster that comes after some which are put off. One of those may have the match of the
    /// call's player, and is asked for that first if the deadline allows.
    async fn ask_ahead_of(
        &mut self,
        put_off: &[(Readiness, Choice, Target)],
        next: Target,
    ) -> Flow {
        let deferred = put_off.iter().filter(|it| it.0 == Readiness::Deferred);
        for (_, _, earlier) in deferred {
            let now = Instant::now();
            let at_worst = |target: &Target| {
                let usual = target.route.cluster.pace.usual(now);
                usual.map_or(ONE_BATCH, Pace::at_worst)
            };
            // A backfill can take two requests at the next cluster.
            if now < self.deadline_less(at_worst(earlier) + 2 * at_worst(&next), now) {
                self.ask_for_returning_player(earlier, now).await?;
            }
        }
        let now = Instant::now();
        self.ask(next, self.hedge_time(now), now).await
    }

    /// Backfills for a single player share one queue and its "no server", whoever the player is. But
    /// a player who is in a match already needs no seat, so asking for that match overtakes nobody.
    async fn ask_for_returning_player(&mut self, target: &Target, now: Instant) -> Flow {
        if self.call.request.is_backfill()
            && !target.route.is_down()
            && self.searched_for_player.insert(target.cluster)
            && target.wanted.request.may_be_returning_player()
        {
            (self.ask(target.for_returning_player(), self.hedge_time(now), now)).await?;
        }
        Continue(())
    }

    async fn ask_those_put_off(&mut self, put_off: &[(Readiness, Choice, Target)]) -> Flow {
        let those = |wanted| {
            let those = put_off
                .iter()
                .filter(|(readiness, ..)| *readiness == wanted);
            Vec::from_iter(those.map(|(_, choice, target)| (choice, target.clone())))
        };
        for (choice, target) in those(Readiness::Deferred) {
            let now = Instant::now();
            if self.may_ask(choice, &target, now) {
                self.ask(target, self.hedge_time(now), now).await?;
            }
        }

        let mut crowded = those(Readiness::Crowded).into_iter();
        while let Some((choice, target)) = crowded.next() {
            let now = Instant::now();
            let mut connect_by = self.hedge_time(now);
            if self.waiting.has_later_round() {
                // The next round may have a new plan, or a cluster that the call has waited for.
                connect_by = connect_by.min(now + TWO_BATCHES);
            } else if crowded.len() == 0 && !self.waiting.has_seen_empty() {
                // After the last crowded cluster there is no other to save time for.
                connect_by = connect_by.max(self.deadline_less(ONE_BATCH, now));
            }
            if self.may_ask(choice, &target, now) {
                self.ask(target, connect_by, now).await?;
            }
        }

        // Those that are down share one connect timeout, until one of them takes the request.
        let mut give_up_at = Instant::now() + self.call.rules.connect_timeout;
        for (choice, target) in those(Readiness::Down).into_iter().take(LAST_RESORTS) {
            let now = Instant::now();
            if now >= give_up_at || self.final_verdict() < Verdict::Failed {
                break;
            }
            if self.may_ask(choice, &target, now) {
                self.ask(target, self.hedge_time(now).min(give_up_at), now)
                    .await?;
                if self
                    .race
                    .attempts
                    .last()
                    .is_some_and(|last| last.sent_at().is_some())
                {
                    give_up_at = Instant::now() + self.call.rules.connect_timeout;
                }
            }
        }
        Continue(())
    }

    /// If the answer is no, this notes what leaving the cluster out means for the verdict.
    fn may_ask(&mut self, choice: &Choice, target: &Target, now: Instant) -> bool {
        self.is_open(choice, target, now) && self.has_turn(target, now)
    }

    /// Whether nothing but its queue could keep the call from this cluster.
    fn is_open(&mut self, choice: &Choice, target: &Target, now: Instant) -> bool {
        let has_asked = |selector| self.asked.contains(&(target.cluster, selector));
        if has_asked(None) || has_asked(target.preferred) {
            return false;
        }
        let is_running = self
            .race
            .running()
            .any(|other| other.target.cluster == target.cluster);
        let place = &target.route.place;
        let barred = (self.race.in_doubt.bars(|other| other.may_be(place)))
            .or_else(|| is_running.then_some(Verdict::Failed))
            .or_else(|| self.waiting.barred_from(target.cluster, now));
        if let Some(verdict) = barred {
            self.note(verdict);
            return false;
        }
        if !self.waiting.has_waited_for(choice, now) {
            return false;
        }
        if now >= self.send_by(target, now) {
            self.note_too_late(target, now);
            return false;
        }
        true
    }

    fn has_turn(&mut self, target: &Target, now: Instant) -> bool {
        let has_turn = self.waiting.has_turn(target, now);
        if !has_turn && self.waiting.knows_empty(target, now) {
            self.note(Verdict::Empty);
        }
        has_turn
    }

    /// Asks one cluster: for the request, and then for each further part of it.
    async fn ask(&mut self, target: Target, connect_by: Instant, now: Instant) -> Flow {
        self.send(target, connect_by, now).await?;
        Box::pin(self.send_follow_ups()).await
    }

    async fn send_follow_ups(&mut self) -> Flow {
        while let Some(target) = self.follow_ups.pop_front() {
            let now = Instant::now();
            if now < self.send_by(&target, now) {
                self.send(target, self.hedge_time(now), now).await?;
            } else {
                self.asked.insert((target.cluster, None));
                self.note_too_late(&target, now);
            }
        }
        Continue(())
    }

    /// One attempt, and its resends. It returns when they have ended or it is time to hedge.
    async fn send(
        &mut self,
        mut target: Target,
        mut connect_by: Instant,
        mut now: Instant,
    ) -> Flow {
        self.withdrawn
            .retain(|other| other.cluster != target.cluster);
        for resends in 0.. {
            let budget = Budget {
                connect_by,
                send_by: self.send_by(&target, now),
                write_by: match target.is_only_choice {
                    true => now + LONGEST_WRITE_WITHIN,
                    false => self.hedge_time(now).min(now + LONGEST_WRITE_WITHIN),
                },
                max_hedge_delay: self.waiting.max_hedge_delay(),
            };
            let queued = self.waiting.begin_attempt(&target, now);
            let attempt = self.race.start(target, budget, queued, now);
            self.await_end_or_hedge(&attempt, budget.max_hedge_delay)
                .await?;

            let Some(pause) = attempt
                .outcome()
                .and_then(|outcome| resend_pause(outcome, resends))
            else {
                break;
            };
            let resend_at = Instant::now() + pause;
            while !pause.is_zero() && self.await_any_end(resend_at).await? {}
            (target, now) = (attempt.target.clone(), Instant::now());
            connect_by = self.hedge_time(now);
            if now >= self.send_by(&target, now) {
                break;
            }
        }
        Continue(())
    }

    async fn await_end_or_hedge(&mut self, attempt: &Attempt, max_hedge_delay: Duration) -> Flow {
        let Call { options, rules, .. } = self.call;
        // The time counts from the sending, and again from the loss of the answer, for the lookups.
        let hedge_at = || match attempt.ended().map(|end| end.at).or(attempt.sent_at()) {
            Some(_) if rules.fail_on_unknown => options.deadline,
            Some(since) => match attempt.write_by.filter(|_| attempt.ended().is_none()) {
                Some(time) => hedge_time_after_write(time, options.deadline, max_hedge_delay),
                None => hedge_time(since, options.deadline, max_hedge_delay),
            },
            // It is still connecting, and has its own time limit for that.
            None => Instant::now() + TWO_BATCHES,
        };
        loop {
            match self.race.next_end(hedge_at).await? {
                Some(ended) => {
                    self.note_attempt_ended(&ended);
                    if ended.number == attempt.number {
                        return Continue(());
                    }
                }
                None if Instant::now() >= hedge_at() => return Continue(()),
                None => {}
            }
        }
    }

    /// Lets the attempts run until the given time. Returns early, with `true`, if one ends.
    pub async fn await_any_end(&mut self, until: Instant) -> Flow<bool> {
        let ended = self.race.next_end(|| until).await?;
        Continue(
            ended
                .inspect(|attempt| self.note_attempt_ended(attempt))
                .is_some(),
        )
    }

    /// When there is no other cluster to ask, the attempts that were hedged may still answer, and
    /// the busy agents get the rest of the time.
    pub async fn await_slow_attempts(&mut self) -> Flow {
        loop {
            let now = Instant::now();
            let has_time = now < self.deadline_less(ONE_BATCH, now);
            if self.race.running().next().is_some() {
                self.await_any_end(self.call.options.deadline).await?;
                self.send_follow_ups().await?;
            } else if let Some(mut target) = self.withdrawn.pop_front_if(|_| has_time) {
                target.is_only_choice = true;
                self.ask(target, self.hedge_time(now), now).await?;
            } else {
                return Continue(());
            }
        }
    }

    fn note_attempt_ended(&mut self, attempt: &Attempt) {
        let (target, end) = (&attempt.target, attempt.ended().expect("it has ended"));
        self.waiting.note_attempt_ended(attempt);
        if matches!(end.outcome, Outcome::Empty) && attempt.asks_for_running_match() {
            self.searched_for_player.insert(target.cluster);
        }
        match &end.outcome {
            // The rest of the request waits for the call's turn.
            Outcome::Empty if target.is_for_returning_player => {}
            // If a later round has begun, that one asks the cluster from the first part again.
            _ if end.has_follow_up && attempt.number < self.first_attempt_of_round => {}
            _ if end.has_follow_up => self.follow_ups.push_back(target.next_part()),
            Outcome::TooLate => self.note_too_late(target, end.at),
            Outcome::Withdrawn => {
                self.asked.insert((target.cluster, None));
                self.withdrawn.push_back(target.clone());
            }
            // Another policy's way into the same cluster may do better.
            outcome @ (Outcome::Unreachable(_) | Outcome::Returned(_)) => {
                self.note(Verdict::of(outcome))
            }
            outcome => {
                let selector = target
                    .preferred
                    .filter(|_| matches!(outcome, Outcome::Empty));
                self.asked.insert((target.cluster, selector));
                self.note(Verdict::of(outcome));
            }
        }
    }

    /// For a cluster that goes unasked, because it could not have answered before the deadline.
    fn note_too_late(&mut self, target: &Target, now: Instant) {
        if self.waiting.knows_empty(target, now) {
            self.note(Verdict::Empty);
        } else if target.route.is_down() {
            self.skip(target, Skipped::Down);
        } else {
            self.note(Verdict::NoTimeToAsk);
            self.skip(target, Skipped::TooSlow);
        }
    }

    fn note(&mut self, verdict: Verdict) {
        self.verdict = std::mem::take(&mut self.verdict).min(verdict);
    }

    fn skip(&mut self, target: &Target, why: Skipped) {
        self.race.skipped.push((target.route.clone(), why));
    }

    pub fn has_withdrawn_attempts(&self) -> bool {
        !self.withdrawn.is_empty()
    }

    /// A waiting call's "no server" stands even if that cluster has failed since.
    pub fn final_verdict(&self) -> Verdict {
        let empty = self.waiting.has_seen_empty().then_some(Verdict::Empty);
        let withdrawn = self.has_withdrawn_attempts().then_some(Verdict::Withdrawn);
        (empty.into_iter().chain(withdrawn)).fold(self.verdict.clone(), Verdict::min)
    }

    /// What the caller is told if the search ends now.
    pub fn failure(&mut self) -> Failure {
        match self.refusal.take() {
            Some(refusal) if !self.waiting.has_seen_empty() => *refusal,
            _ => self.final_verdict().into(),
        }
    }

    fn hedge_time(&self, now: Instant) -> Instant {
        hedge_time(
            now,
            self.call.options.deadline,
            self.waiting.max_hedge_delay(),
        )
    }

    /// The last moment at which a request to this cluster can still be answered in time.
    fn send_by(&self, target: &Target, now: Instant) -> Instant {
        // A first attempt is always sent. Otherwise a cluster that was once slow would never be
        // measured again.
        let is_asking_again = self.waiting.has_seen_empty();
        if self.race.made == 0 && !is_asking_again {
            return self.call.options.deadline;
        }
        // For a cluster that has not been measured, the guess is half of what the last cluster took
        // to say "no server".
        let guess = || match self
            .race
            .attempts
            .last()
            .map(|last| (last.started, last.ended()))
        {
            Some((started, Some(end))) if matches!(end.outcome, Outcome::Empty) => {
                ONE_BATCH.min(end.at - started) / 2
            }
            // The call has had earlier rounds, so a last try is not worth a leaked server.
            _ if self.first_attempt_of_round > 0 => ONE_BATCH,
            _ => Duration::ZERO,
        };
        let usual = target.route.cluster.pace.usual(now).unwrap_or_else(guess);
        // A poll that is answered after the deadline leaks a server, so it needs the worst-case time.
        self.deadline_less(
            if is_asking_again {
                Pace::at_worst(usual)
            } else {
                usual
            },
            now,
        )
    }

    /// The deadline less `time`, but not before `now`.
    fn deadline_less(&self, time: Duration, now: Instant) -> Instant {
        now + (self.call.options.deadline - now).saturating_sub(time)
    }
}
