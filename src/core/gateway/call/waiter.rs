//! One waiting call's place in the queues, and when that lets it ask a cluster.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use tokio::{sync::Notify, time::Instant};

use super::{Call, attempt::Attempt, failover::Waiting, target::Target};
use crate::{
    gateway::snapshot::Planned,
    routing::{
        Choice, Kind, Outcome, Position, QueuedAttempt, Ticket, Verdict, Words,
        timing::{BURST_ANSWER, ONE_BATCH, OVERDUE, TWO_BATCHES},
    },
};

/// How soon a call that is far back in its queues notices a reload, an outage or a shutdown.
const RECHECK: Duration = Duration::from_secs(1);
/// After its turn at one cluster, a call is free for the others for twice the time that the turn
/// took, up to this. Otherwise the first in a queue could poll an empty cluster for ever, while
/// those behind it are served by another.
const MAX_REST: Duration = Duration::from_millis(800);
/// The most clusters behind `spill-after` that the last round makes time for.
const SPILLS_ALLOWED_FOR: u32 = 3;

/// The stages of a wait, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The call asks a cluster at once, unless other calls are waiting there.
    FirstRound,
    Queueing,
    /// It skips the queue, unless the cluster has just said "no server". This round gives the verdict.
    LastRound,
    /// It queues again, for the time that the last round has left.
    Ending,
}

/// A waiting call's own state: how far along it is, and its tickets for the queues.
pub struct Waiter<'c> {
    call: &'c Call<'c>,
    pub until: Instant,
    position: Position,
    /// Notified when the call's turn may have come.
    pub wake: LazyLock<Arc<Notify>>,
    tickets: IndexMap<Kind, Ticket>,
    first_attempt: FirstAttempt,
    pub stage: Stage,
    /// The words of its selectors, from when the call first has to queue.
    words: Option<Words>,
    pub has_seen_empty: bool,
    rests_until: Option<Instant>,
    /// A cluster counted as up when the call asked it, or has answered one of its lookups.
    has_seen_cluster_up: bool,
    /// The clusters that have lost an answer, and until when the call stays away from each.
    lost_answers: HashMap<usize, Instant>,
    /// The clusters that have called the request invalid, and why.
    rejections: HashMap<usize, String>,
    round: Round,
}

/// Most calls are served by their first attempt, at a cluster where nobody waits. To keep those
/// cheap, that attempt takes no ticket, and its queue is told of it only if it ends without a server.
#[derive(PartialEq, Eq)]
enum FirstAttempt {
    NotMade,
    ReportAtEnd,
    NeedsNoReport,
}

/// What the latest round has passed over.
#[derive(Default)]
struct Round {
    /// The first tier that can start a match. `spill-after` holds back only those behind it.
    front_tier: Option<usize>,
    without_turn: HashSet<Kind>,
    /// When the first of the clusters that are held back can be asked.
    opens_at: Option<Instant>,
    /// How many clusters `spill-after` is holding back.
    spills: u32,
}

impl<'c> Waiter<'c> {
    pub fn new(call: &'c Call<'c>) -> Self {
        let first_came = call.journal.first_came().unwrap_or(call.envelope.arrived);
        Self {
            call,
            until: call.options.wait.expect("the call waits").until,
            position: (first_came, fastrand::u64(..)),
            wake: LazyLock::default(),
            tickets: IndexMap::new(),
            first_attempt: FirstAttempt::NotMade,
            stage: Stage::FirstRound,
            words: None,
            has_seen_empty: false,
            rests_until: None,
            has_seen_cluster_up: false,
            lost_answers: HashMap::default(),
            rejections: HashMap::default(),
            round: Round::default(),
        }
    }

    pub fn begin_round(&mut self, planned: Option<&Planned>, now: Instant) {
        self.stage = match self.stage {
            Stage::LastRound | Stage::Ending => Stage::Ending,
            _ if now >= self.last_round_at() => Stage::LastRound,
            _ if self.has_queued() => Stage::Queueing,
            _ => Stage::FirstRound,
        };
        let front = planned.and_then(|planned| {
            planned.plan.choices().find(|choice| {
                now >= self.call.envelope.arrived + choice.within_cap_after
                    && !planned.route(choice).is_down()
                    && !planned.route(choice).drain
                    && !self.rejections.contains_key(&choice.cluster)
            })
        });
        self.round = Round {
            front_tier: front.map(|choice| choice.tier),
            ..Round::default()
        };
        self.rests_until.take_if(|at| now >= *at);
    }

    /// Whether the call still skips the clusters that it has just asked. See [`MAX_REST`].
    pub fn is_resting(&self) -> bool {
        self.rests_until.is_some()
    }

    /// At the end of the wait, or early enough for the answers to beat the deadline.
    fn last_round_at(&self) -> Instant {
        let (arrived, deadline) = (self.call.envelope.arrived, self.call.options.deadline);
        let needed = TWO_BATCHES + ONE_BATCH * self.round.spills.min(SPILLS_ALLOWED_FOR);
        self.until
            .min(arrived + (deadline - arrived).saturating_sub(needed))
    }

    /// Stands in the queues where this round had no turn, and returns when the next round is due.
    pub fn enter_queues(&mut self, now: Instant) -> Instant {
        let words = (self
            .words
            .get_or_insert_with(|| Words::of(self.call.request)))
        .clone();
        let stage_ends = match self.stage < Stage::LastRound {
            true => self.last_round_at(),
            false => self.until,
        };
        // A rest only frees the call for other queues, so it is skipped if the call is in none.
        if now >= stage_ends
            || self.round.without_turn.is_empty() && self.rests_until.take().is_some()
        {
            return now;
        }
        for (kind, ticket) in &mut self.tickets {
            match self.round.without_turn.contains(kind) {
                true => {
                    ticket.count_as_waiting(&words);
                    ticket.enter(&self.wake);
                }
                false => ticket.leave(),
            }
        }
        let turns =
            (self.round.without_turn.iter()).filter_map(|kind| self.tickets[kind].turn_at(now));
        let times = turns.chain(self.round.opens_at).chain(self.rests_until);
        times.fold(stage_ends.min(now + RECHECK), Instant::min)
    }

    pub fn leave_queues(&mut self) {
        self.tickets.values_mut().for_each(Ticket::leave);
    }

    pub fn has_queued(&self) -> bool {
        self.words.is_some()
    }

    /// Whether the latest round passed over a cluster that the call can ask later.
    pub fn has_more_to_ask(&self) -> bool {
        !self.round.without_turn.is_empty() || self.round.opens_at.is_some()
    }

    /// The message for the caller, if every cluster in the plan has called the request invalid.
    pub fn rejected_by_all(&self, planned: &Planned) -> Option<String> {
        let messages = (planned.plan.choices()).map(|choice| self.rejections.get(&choice.cluster));
        let messages: Vec<_> = messages.collect::<Option<_>>()?;
        messages.into_iter().min().cloned()
    }

    /// Whether an answer was lost, and some cluster has been up since the call arrived. The outage
    /// may then be a short one, and is worth waiting through.
    pub fn has_seen_outage_begin(&self) -> bool {
        self.has_seen_cluster_up && !self.lost_answers.is_empty()
    }

    fn ticket(&mut self, target: &Target) -> &mut Ticket {
        let (kind, position) = (target.kind(), self.position);
        let availability = &target.route.cluster.availability;
        let new = || Ticket::new(availability, kind, position);
        let ticket = self.tickets.entry(kind).or_insert_with(new);
        // A cluster that left the policies and came back has new queues.
        if !ticket.is_from(availability) {
            *ticket = new();
        }
        ticket
    }

    fn needs_ticket(&self, target: &Target) -> bool {
        self.first_attempt != FirstAttempt::NotMade
            || self.stage != Stage::FirstRound
            || target.route.cluster.availability.has_waiting_calls()
    }

    /// What the queue of a cluster that is down last heard dates from before the outage. So a call
    /// that has heard no "no server" yet ignores that queue, and tries the cluster itself.
    fn ignores_queue(&self, target: &Target) -> bool {
        !self.has_seen_empty && target.route.is_down()
    }
}

impl Waiting for Waiter<'_> {
    fn has_seen_empty(&self) -> bool {
        self.has_seen_empty
    }

    fn has_later_round(&self) -> bool {
        self.stage < Stage::LastRound
    }

    fn max_hedge_delay(&self) -> Duration {
        match self.stage {
            Stage::FirstRound => OVERDUE,
            Stage::Queueing => TWO_BATCHES,
            Stage::LastRound | Stage::Ending => BURST_ANSWER,
        }
    }

    fn has_waited_for(&mut self, choice: &Choice, now: Instant) -> bool {
        let is_behind = self
            .round
            .front_tier
            .is_some_and(|front| front < choice.tier);
        let spill_after = match is_behind && self.stage < Stage::LastRound {
            true => choice.spill_after,
            false => Duration::ZERO,
        };
        let opens_at = self.call.envelope.arrived + spill_after.max(choice.within_cap_after);
        if now < opens_at {
            self.round.opens_at = Some(self.round.opens_at.map_or(opens_at, |at| at.min(opens_at)));
            self.round.spills += u32::from(!spill_after.is_zero());
        }
        now >= opens_at
    }

    fn barred_from(&self, cluster: usize, now: Instant) -> Option<Verdict> {
        if self
            .lost_answers
            .get(&cluster)
            .is_some_and(|until| now < *until)
        {
            return Some(Verdict::Failed);
        }
        // A cluster that called the request invalid would do so in every round.
        self.rejections.get(&cluster).cloned().map(Verdict::Invalid)
    }

    fn has_turn(&mut self, target: &Target, now: Instant) -> bool {
        if !self.needs_ticket(target) {
            return true;
        }
        let (stage, ignores_queue) = (self.stage, self.ignores_queue(target));
        let words = self.words.clone();
        let ticket = self.ticket(target);
        if let Some(words) = &words {
            ticket.count_as_waiting(words);
        }
        let needs_no_turn = match stage {
            Stage::FirstRound => ignores_queue || !ticket.has_backlog(now),
            Stage::LastRound => ignores_queue || !ticket.is_empty_now(now),
            Stage::Queueing | Stage::Ending => false,
        };
        let has_turn = needs_no_turn || ticket.turn_at(now).is_some_and(|at| at <= now);
        if !has_turn {
            self.round.without_turn.insert(target.kind());
        }
        has_turn
    }

    fn knows_empty(&mut self, target: &Target, now: Instant) -> bool {
        let arrived = self.call.envelope.arrived;
        let is_empty = !self.ignores_queue(target) && self.ticket(target).was_empty(arrived, now);
        self.has_seen_empty |= is_empty;
        is_empty
    }

    /// The call leaves every queue while its attempt runs.
    fn begin_attempt(&mut self, target: &Target, now: Instant) -> Option<QueuedAttempt> {
        self.has_seen_cluster_up |= !target.route.is_down();
        if !self.needs_ticket(target) && !target.is_for_returning_player {
            self.first_attempt = FirstAttempt::ReportAtEnd;
            return None;
        }
        if self.first_attempt == FirstAttempt::NotMade {
            self.first_attempt = FirstAttempt::NeedsNoReport;
        }
        if target.is_for_returning_player {
            self.leave_queues();
            return None;
        }
        let is_first_round = self.stage == Stage::FirstRound;
        let ticket = self.ticket(target);
        let is_queueing = !is_first_round || ticket.has_backlog(now);
        let has_turn = is_queueing && ticket.turn_at(now).is_some_and(|at| at <= now);
        let queued = ticket.begin_attempt(has_turn, now);
        self.leave_queues();
        Some(queued)
    }

    fn note_attempt_ended(&mut self, attempt: &Attempt) {
        let (cluster, end) = (
            attempt.target.cluster,
            attempt.ended().expect("it has ended"),
        );
        if attempt.number == 0 && self.first_attempt == FirstAttempt::ReportAtEnd {
            let queued = self
                .ticket(&attempt.target)
                .begin_attempt(false, attempt.started);
            if !end.has_follow_up {
                queued.end(&end.outcome);
            }
        }
        self.rests_until = Some(end.at + MAX_REST.min(2 * (end.at - attempt.started)));
        match &end.outcome {
            Outcome::Empty => self.has_seen_empty |= !end.has_follow_up,
            Outcome::Invalid(message) => drop(self.rejections.insert(cluster, message.clone())),
            Outcome::Unknown(..) => {
                let tally = attempt.tally();
                self.has_seen_cluster_up |=
                    tally.last.is_some() && tally.why_unanswered().is_none();
                self.lost_answers.insert(cluster, end.at + OVERDUE);
            }
            _ => {}
        }
    }
}
