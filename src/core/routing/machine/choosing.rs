//! Which cluster a call asks next, and what it does when there is none.

use std::time::{Duration, Instant};

use allocgate_api::Failure;

use super::{Attempt, Machine, Phase, Standing, State, Step, Verdict, Waiting, World};
use crate::routing::{Choice, Outcome, Pace, lines::LineId, timing::ANSWER};

impl<W: World> Machine<'_, W> {
    /// For when no attempt holds the call. `None`: something has changed, so look again.
    pub(super) fn move_on(&mut self, now: Instant) -> Option<Step> {
        if let Some(waiting) = &self.waiting
            && waiting.wait.is_long
            && self.world.is_shutting_down()
        {
            self.stop(Failure::shutting_down());
            return None;
        }
        let is_idle = self.waiting.as_ref().is_some_and(|waiting| waiting.is_idle);
        if is_idle || matches!(self.phase, Phase::Beginning) {
            self.begin_walk(now);
        }
        let mut connect_by = self.share_of_time(now);
        if let (Some(_), Some((_, choice, resends))) = (self.resend_at.take(), self.latest)
            && now < self.send_by(now, &choice)
        {
            return Some(self.send(now, choice, resends + 1, connect_by));
        }
        while let Some(choice) = self.round.follow_ups.pop_front() {
            if now < self.send_by(now, &choice) {
                return Some(self.send(now, choice, 0, connect_by));
            }
            self.round.asked.insert((choice.cluster, None));
            let news = |waiting: &Waiting<'_>| waiting.news(now, line(&self.world, &choice));
            if self
                .waiting
                .as_deref()
                .is_some_and(|waiting| news(waiting).was_empty)
            {
                self.round.note(Verdict::Empty);
            } else {
                self.round.note(Verdict::NoTimeToAsk);
                self.round.too_slow.push(choice);
            }
        }
        while let Some((choice, put_off)) = self.round.next() {
            if !self.may_ask(now, &choice) {
                continue;
            }
            match put_off {
                None => match self.world.standing(now, &choice) {
                    Standing::Ready => {}
                    standing => {
                        self.round.put_off(choice, standing);
                        continue;
                    }
                },
                // There is no other cluster to save time for.
                Some(Standing::Crowded) if !self.round.has_more_crowded() && !self.saw_empty() => {
                    connect_by = connect_by.max(now + (self.deadline - now).saturating_sub(ANSWER));
                }
                Some(_) => {}
            }
            return Some(self.send(now, choice, 0, connect_by));
        }
        let end = now + self.rules.connect_timeout;
        let end = *self.round.last_resorts_end.get_or_insert(end);
        while now < end
            && !self.saw_empty()
            && let Some(choice) = self.round.last_resort()
        {
            if self.may_ask(now, &choice) {
                return Some(self.send(now, choice, 0, connect_by.min(end)));
            }
        }
        self.end_walk(now)
    }

    /// A call that has waited is told what the clusters last said, and not merely that time is up.
    pub(super) fn verdict_at_the_deadline(&mut self, now: Instant) -> Verdict {
        let unknown = |open: &Attempt<_>| open.is_sent() || open.is_in_doubt();
        let is_excused = self.saw_empty() && !self.rules.fail_on_unknown;
        let has_waited = self.saw_empty() || self.is_in_line();
        if !has_waited || !is_excused && self.attempts.open().any(unknown) {
            return Verdict::DeadlinePassed;
        }
        self.begin_walk(now);
        while let Some((choice, _)) = self.round.next() {
            self.may_ask(now, &choice);
        }
        match self.verdict() {
            verdict if verdict <= Verdict::Contention => verdict,
            _ => Verdict::DeadlinePassed,
        }
    }

    fn begin_walk(&mut self, now: Instant) {
        self.phase = Phase::Searching;
        let plan = self.world.plan();
        self.refusal = plan.as_ref().err().cloned().map(Box::new);
        if let Some(waiting) = &self.waiting {
            let can_be_asked = |choice: &&Choice| {
                waiting.is_within_cap(now, choice)
                    && !self.world.is_down(choice)
                    && !self.has_rejected(choice)
            };
            let front = plan
                .iter()
                .flat_map(|plan| plan.choices())
                .find(can_be_asked);
            let front = front.map(|choice| choice.tier);
            let waiting = self.waiting.as_mut().expect("seen above");
            if waiting.begin_walk(now, self.deadline, front) {
                self.round.asked.clear();
                self.attempts.forget_outdated();
                if !waiting.has_verdict() {
                    self.round.verdict = Verdict::default();
                }
            }
        }
        self.round
            .walk(plan.ok(), self.rng.fork(), self.attempts.next_id);
    }

    fn end_walk(&mut self, now: Instant) -> Option<Step> {
        let (verdict, saw_empty) = (self.verdict(), self.saw_empty());
        let is_alive =
            |open: &Attempt<_>| open.is_sent() || open.is_in_doubt() && open.search.missed;
        let has_hope = verdict <= Verdict::Contention || self.attempts.open().any(is_alive);
        let Some(waiting) = &mut self.waiting else {
            return self.conclude_unless_awaited(now, verdict);
        };
        if self.round.verdict == Verdict::Invalid && !waiting.has_more_to_ask() {
            waiting.leave_lines(now);
            return self.conclude_unless_awaited(now, Verdict::Invalid);
        }
        if waiting.is_over(now) && saw_empty {
            return self.conclude(verdict);
        }
        if waiting.is_over(now) || !(has_hope || waiting.has_more_to_ask()) {
            waiting.leave_lines(now);
            return self.conclude_unless_awaited(now, verdict);
        }
        match waiting.stand_in_line(now, self.deadline) {
            next_walk if next_walk > now => self.sleep(now, next_walk),
            _ => None,
        }
    }

    /// If not, notes what that means for the round's verdict.
    fn may_ask(&mut self, now: Instant, choice: &Choice) -> bool {
        if self.round.has_asked(choice) {
            return false;
        }
        if let Some(barring) = self.attempts.barring(choice.cluster) {
            self.round
                .note(match barring.is_inherited() && !barring.search.failed {
                    true => Verdict::EarlierCallInDoubt,
                    false => Verdict::Failed,
                });
            return false;
        }
        let in_time = now < self.send_by(now, choice);
        if self.waiting.is_some() && self.has_rejected(choice) {
            self.round.note(Verdict::Invalid);
            return false;
        }
        let mut was_empty = false;
        if let Some(waiting) = &mut self.waiting {
            let line = line(&self.world, choice);
            if !waiting.may_come(now, choice) {
                return false;
            }
            // A newcomer learns of an outage for itself, and not from an old "no server".
            let is_outage = !waiting.saw_empty && self.world.is_down(choice);
            if in_time && (is_outage || waiting.has_turn(now, line)) {
                return true;
            }
            was_empty = !is_outage && waiting.news(now, line).was_empty;
            waiting.saw_empty |= was_empty;
        } else if in_time {
            return true;
        }
        if was_empty {
            self.round.note(Verdict::Empty);
        } else if !in_time && self.world.is_down(choice) {
            self.round.put_off(*choice, Standing::Down);
        } else if !in_time {
            self.round.note(Verdict::NoTimeToAsk);
            self.round.too_slow.push(*choice);
        }
        false
    }

    /// A cluster that called the request invalid would do so in every round.
    fn has_rejected(&self, choice: &Choice) -> bool {
        let mut here = self
            .attempts()
            .iter()
            .filter(|attempt| attempt.cluster == choice.cluster);
        here.any(|attempt| matches!(attempt.outcome(), Some(Outcome::Invalid(_))))
    }

    /// The last moment at which a request to this cluster can still be answered in time.
    fn send_by(&self, now: Instant, choice: &Choice) -> Instant {
        // A first attempt is the call's only chance, and what keeps the cluster's pace known.
        if self.attempts.made == 0 && !self.saw_empty() {
            return self.deadline;
        }
        // A cluster that is new to us is taken to work in batches as long as the last one's.
        let guess = || match self.attempts().last().and_then(|last| last.end.as_ref()) {
            Some((Outcome::Empty, took)) => ANSWER.min(*took) / 2,
            _ => Duration::ZERO,
        };
        let usual = self.world.pace(now, choice).unwrap_or_else(guess);
        // One more poll is worth less than a first try, so it must be sure of its answer.
        let needed = if self.saw_empty() {
            Pace::at_worst(usual)
        } else {
            usual
        };
        now + (self.deadline - now).saturating_sub(needed)
    }

    fn send(&mut self, now: Instant, choice: Choice, resends: u32, connect_by: Instant) -> Step {
        let send_by = self.send_by(now, &choice);
        let turn = (self.waiting.as_mut())
            .map(|waiting| waiting.take_turn(now, line(&self.world, &choice)));
        let (target, state) = (self.world.target(&choice), State::Connecting { send_by });
        let attempt = self
            .attempts
            .add(now, target, (choice.cluster, Some(choice)), state);
        (attempt.turn, attempt.holds_until) = (turn, self.deadline);
        self.latest = Some((attempt.id, choice, resends));
        Step::Send {
            attempt: attempt.id,
            connect_by,
        }
    }
}

fn line(world: &impl World, choice: &Choice) -> LineId {
    LineId {
        cluster: choice.cluster,
        kind: world.kind(choice),
    }
}
