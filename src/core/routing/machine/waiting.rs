//! A waiting call's own state: how far along it is, and the lines that it stands in.

use std::{
    task::Waker,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::routing::{
    Choice, Outcome,
    lines::{LineId, Lines, Membership, News, Place, Turn},
    timing::{ANSWER, BURST_ANSWER, OVERDUE, PATIENCE},
};

/// How soon a call that is far back in line notices a reload, an outage or a shutdown.
const RECHECK: Duration = Duration::from_secs(1);
/// After its turn at one cluster, a call saves itself for the others: for twice the time that
/// the turn took, up to this. Otherwise the first in line could poll an empty cluster for ever
/// while those behind it are served by another.
const REST: Duration = Duration::from_millis(800);
/// The most clusters behind `spill-after` that the last round makes time for.
const SPILLS_ALLOWED_FOR: u32 = 3;

/// What `allocgate-wait` asks for.
#[derive(Debug)]
pub struct Wait<'l> {
    pub lines: &'l Mutex<Lines>,
    /// Woken when the call's turn may have come.
    pub waker: Waker,
    pub arrived: Instant,
    /// Its place in line: before `arrived` for a retry under the same key.
    pub first_came: Instant,
    pub until: Instant,
    /// Shutdown does not sit it out.
    pub is_long: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Arriving,
    /// It asks without a turn wherever no line has formed.
    FirstWalk,
    InLine,
    /// It asks without a turn wherever nobody has just asked, and this walk gives the verdict.
    LastWalk,
    /// In line again, for the time that the last walk has left.
    Ending,
}

#[derive(Debug)]
pub(super) struct Waiting<'l> {
    pub wait: Wait<'l>,
    place: Place,
    stage: Stage,
    /// A cluster has said "no server", to this call or to its line.
    pub saw_empty: bool,
    /// The walk is over, and the next step begins another.
    pub is_idle: bool,
    rests_until: Option<Instant>,
    standing_in: Vec<LineId>,
    member_of: HashMap<LineId, Membership>,
    walk: Walk,
}

/// What one walk has passed over.
#[derive(Debug, Default)]
struct Walk {
    /// The first tier that can be asked. `spill-after` holds back only those behind it.
    front: Option<usize>,
    without_turn: Vec<LineId>,
    /// When the first of the clusters that are held back opens.
    opens_at: Option<Instant>,
    spills: u32,
}

impl<'l> Waiting<'l> {
    pub fn new(wait: Wait<'l>, tie_breaker: u64) -> Self {
        Self {
            place: (wait.first_came, tie_breaker),
            wait,
            stage: Stage::Arriving,
            saw_empty: false,
            is_idle: false,
            rests_until: None,
            standing_in: Vec::new(),
            member_of: HashMap::default(),
            walk: Walk::default(),
        }
    }

    /// Returns whether a new round begins too, in which every cluster may be asked again.
    pub fn begin_walk(&mut self, now: Instant, deadline: Instant, front: Option<usize>) -> bool {
        self.stage = match self.stage {
            Stage::LastWalk | Stage::Ending => Stage::Ending,
            _ if now >= self.last_walk_at(deadline) => Stage::LastWalk,
            Stage::Arriving => Stage::FirstWalk,
            Stage::FirstWalk | Stage::InLine => Stage::InLine,
        };
        self.walk = Walk {
            front,
            ..Walk::default()
        };
        self.is_idle = false;
        self.rests_until.take_if(|at| now >= *at);
        self.rests_until.is_none()
    }

    pub fn has_verdict(&self) -> bool {
        self.stage == Stage::Ending
    }

    pub fn is_in_line(&self) -> bool {
        self.stage > Stage::FirstWalk
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.stage >= Stage::LastWalk && now >= self.wait.until
    }

    /// Whether this walk passed over a cluster that the call may come to later.
    pub fn has_more_to_ask(&self) -> bool {
        !self.walk.without_turn.is_empty() || self.walk.opens_at.is_some()
    }

    /// How long one cluster may keep the call from the others.
    pub fn patience(&self) -> Duration {
        match self.stage {
            Stage::Arriving | Stage::FirstWalk => OVERDUE,
            Stage::InLine => PATIENCE,
            Stage::LastWalk | Stage::Ending => BURST_ANSWER,
        }
    }

    pub fn is_within_cap(&self, now: Instant, choice: &Choice) -> bool {
        now >= self.wait.arrived + choice.within_cap_after
    }

    /// Whether the call has waited long enough for this cluster.
    pub fn may_come(&mut self, now: Instant, choice: &Choice) -> bool {
        let is_behind = self.walk.front.is_some_and(|front| front < choice.tier);
        let spills = is_behind && self.stage < Stage::LastWalk;
        let spill_after = if spills {
            choice.spill_after
        } else {
            Duration::ZERO
        };
        let opens_at = self.wait.arrived + spill_after.max(choice.within_cap_after);
        if now < opens_at {
            self.walk.opens_at = Some(self.walk.opens_at.map_or(opens_at, |at| at.min(opens_at)));
            self.walk.spills += u32::from(!spill_after.is_zero());
        }
        now >= opens_at
    }

    pub fn news(&self, now: Instant, line: LineId) -> News {
        self.wait.lines.lock().news(now, line, self.wait.arrived)
    }

    /// If not, the call will stand in that line.
    pub fn has_turn(&mut self, now: Instant, line: LineId) -> bool {
        let lines = self.wait.lines.lock();
        if self.is_in_line() {
            (self.member_of).extend(lines.membership(line).map(|member| (line, member)));
        }
        let has_turn = self.skips(lines.news(now, line, self.wait.arrived))
            || self.is_called(&lines, now, line);
        if !has_turn && !self.walk.without_turn.contains(&line) {
            self.walk.without_turn.push(line);
        }
        has_turn
    }

    /// The call leaves every line while its attempt runs.
    pub fn take_turn(&mut self, now: Instant, line: LineId) -> Turn {
        let mut lines = self.wait.lines.lock();
        let is_open =
            self.stage == Stage::FirstWalk && !lines.news(now, line, self.wait.arrived).is_short;
        let turn = match !is_open && self.is_called(&lines, now, line) {
            true => lines.take_turn(now, line),
            false => lines.skip_turn(now, line),
        };
        drop(lines);
        self.leave_lines(now);
        turn
    }

    pub fn end_turn(&mut self, now: Instant, turn: Turn, outcome: Option<&Outcome>) {
        self.rests_until = Some(now + REST.min(2 * (now - turn.taken_at)));
        self.wait.lines.lock().end_turn(now, turn, outcome);
        self.saw_empty |= matches!(outcome, Some(Outcome::Empty));
    }

    /// Ends the walk, and returns when the next is due.
    pub fn stand_in_line(&mut self, now: Instant, deadline: Instant) -> Instant {
        self.is_idle = true;
        let end = match self.stage < Stage::LastWalk {
            true => self.last_walk_at(deadline),
            false => self.wait.until,
        };
        if now >= end || self.walk.without_turn.is_empty() && self.rests_until.take().is_some() {
            return now;
        }
        let (wanted, mut lines) = (&self.walk.without_turn, self.wait.lines.lock());
        if self.standing_in != *wanted {
            for &line in self
                .standing_in
                .iter()
                .filter(|line| !wanted.contains(line))
            {
                lines.leave(now, line, self.place);
            }
            for &line in wanted
                .iter()
                .filter(|line| !self.standing_in.contains(line))
            {
                lines.join(now, line, self.place, &self.wait.waker);
            }
            self.standing_in.clone_from(wanted);
        }
        let turns = (wanted.iter()).filter_map(|&line| lines.turn_at(now, line, self.place));
        let times = turns.chain(self.walk.opens_at).chain(self.rests_until);
        times.fold(end.min(now + RECHECK), Instant::min)
    }

    pub fn leave_lines(&mut self, now: Instant) {
        for line in self.standing_in.drain(..) {
            self.wait.lines.lock().leave(now, line, self.place);
        }
    }

    fn skips(&self, news: News) -> bool {
        match self.stage {
            Stage::FirstWalk => !news.is_short,
            Stage::LastWalk => !news.is_empty_now,
            _ => false,
        }
    }

    fn is_called(&self, lines: &Lines, now: Instant, line: LineId) -> bool {
        let turn_at = lines.turn_at(now, line, self.place);
        turn_at.is_some_and(|at| at <= now)
    }

    /// At the wait's end, or early enough for the answers to beat the deadline.
    fn last_walk_at(&self, deadline: Instant) -> Instant {
        let needed = PATIENCE + ANSWER * self.walk.spills.min(SPILLS_ALLOWED_FOR);
        let in_time = self.wait.arrived + (deadline - self.wait.arrived).saturating_sub(needed);
        self.wait.until.min(in_time)
    }
}

/// A call that panics must not stay at the front of a line.
impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.leave_lines(self.wait.arrived);
    }
}
