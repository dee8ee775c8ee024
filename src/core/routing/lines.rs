//! Whose turn it is among the waiting calls. There is one line for each cluster and kind of server.
//!
//! - While a cluster is empty, only the first call in its line polls it. A call that cannot ask
//!   that cluster, or is busy with another, is not in the line and holds nobody up.
//! - Each server that the line gets gives further calls a turn, so a long line drains in a few
//!   batches and a trickle is taken as it comes.
//! - All the lines of one cluster share one rate of polls, longest due first.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    Outcome,
    timing::{BURST_ANSWER, OVERDUE, PATIENCE},
};

/// Short enough for a poll to land in every batch.
const POLL_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Fifty polls a second for one cluster.
const POLL_SPACING: Duration = Duration::from_millis(20);
/// How long a poll is kept for a first call that is away at another cluster.
const PLACE_KEPT: Duration = Duration::from_millis(100);
/// About what an allocator serves in a second.
const MAX_TURNS: usize = 256;
/// The turns that one server gives: the first after an empty spell, one of a trickle, and one of
/// an unbroken run.
const TURNS_AFTER_A_POLL: usize = 4;
const TURNS_IN_A_TRICKLE: usize = 2;
const TURNS_IN_PLENTY: usize = 40;
const IDLE_LINE_LASTS: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LineId {
    pub cluster: usize,
    /// Equal for attempts that would find the same servers.
    pub kind: u64,
}

/// A call's place in every line: when it first came, and a tie-breaker.
pub type Place = (Instant, u64);

/// Held by each call that waits for a line's servers, also while it is away at another cluster.
pub type Membership = Arc<()>;

/// One attempt of a waiting call, to be given back with its outcome.
#[derive(Debug)]
pub struct Turn {
    pub line: LineId,
    pub taken_at: Instant,
}

/// What a line knows of its cluster. The default is that of a line that does not exist.
#[derive(Debug, Clone, Copy, Default)]
pub struct News {
    /// It has lately had too few servers, and calls still wait for them.
    pub is_short: bool,
    /// It has said "no server", and nothing since shows it to have plenty.
    pub was_empty: bool,
    /// That was its last word, and is so recent that asking again would tell nothing.
    pub is_empty_now: bool,
}

#[derive(Debug, Default)]
pub struct Lines {
    clusters: HashMap<usize, Cluster>,
    next_sweep: Option<Instant>,
}

#[derive(Debug)]
struct Cluster {
    lines: HashMap<u64, Line>,
    /// The lines that have calls in them, by when their next poll is due.
    due: BTreeSet<(Instant, u64)>,
    next_poll: Instant,
}

#[derive(Debug)]
struct Line {
    calls: BTreeMap<Place, Waker>,
    members: Membership,
    turns: usize,
    /// Attempts under way.
    out: usize,
    poll_due: Instant,
    /// When the poll that is under way began.
    polled_at: Option<Instant>,
    heard_at: Instant,
    empty_at: Option<Instant>,
    served_at: Option<Instant>,
    /// Servers since the last "no server".
    run: usize,
}

impl Lines {
    /// For a call that came at `arrived`.
    pub fn news(&self, now: Instant, id: LineId, arrived: Instant) -> News {
        let Some(line) = self.line(id) else {
            return News::default();
        };
        let within = |at: Option<Instant>, time| at.is_some_and(|at| now < at + time);
        let is_dry = line.empty_at.is_some() && line.empty_at >= line.served_at;
        let is_draining = !line.calls.is_empty() && within(line.served_at, OVERDUE);
        News {
            is_short: line.is_wanted() && within(line.empty_at, OVERDUE) || is_draining,
            was_empty: is_dry && line.empty_at >= Some(arrived) || within(line.empty_at, OVERDUE),
            is_empty_now: is_dry && within(line.empty_at, PATIENCE),
        }
    }

    pub fn membership(&self, id: LineId) -> Option<Membership> {
        Some(self.line(id)?.members.clone())
    }

    /// When this call may ask. `None`: others are ahead, and it will be woken once they are not.
    pub fn turn_at(&self, now: Instant, id: LineId, place: Place) -> Option<Instant> {
        let Some(cluster) = self.clusters.get(&id.cluster) else {
            return Some(now);
        };
        let line = cluster.lines.get(&id.kind);
        if line
            .and_then(Line::first)
            .is_some_and(|first| first < place)
        {
            return None;
        }
        if line.is_some_and(Line::has_turns) {
            return Some(now);
        }
        let due = line.map_or(now, |line| line.poll_due);
        let is_next = (cluster.due.first()).is_none_or(|&first| (due, id.kind) <= first);
        is_next.then(|| due.max(cluster.next_poll))
    }

    /// For a call whose turn has come.
    pub fn take_turn(&mut self, now: Instant, id: LineId) -> Turn {
        self.edit(now, id, |line, next_poll| {
            if line.has_turns() {
                line.turns -= 1;
            } else {
                // A poll that hangs must not stop the next for long.
                (line.polled_at, line.poll_due) = (Some(now), now + BURST_ANSWER);
                *next_poll = now + POLL_SPACING;
            }
            line.out += 1;
        });
        Turn {
            line: id,
            taken_at: now,
        }
    }

    /// For an attempt that goes without waiting for a turn.
    pub fn skip_turn(&mut self, now: Instant, id: LineId) -> Turn {
        if self.line(id).is_some() {
            self.edit(now, id, |line, _| line.out += 1);
        }
        Turn {
            line: id,
            taken_at: now,
        }
    }

    /// Without an outcome, the call has cut its attempt short.
    pub fn end_turn(&mut self, now: Instant, turn: Turn, outcome: Option<&Outcome>) {
        let served = matches!(outcome, Some(Outcome::Allocated(_)));
        if served && self.line(turn.line).is_none() {
            return;
        }
        self.edit(now, turn.line, |line, _| {
            line.polled_at.take_if(|at| *at == turn.taken_at);
            (line.out, line.heard_at) = (line.out.saturating_sub(1), now);
            if line.polled_at.is_none() {
                line.poll_due = match outcome.is_some_and(|outcome| !outcome.is_healthy()) {
                    true => now + PAUSE_AFTER_FAILURE,
                    false => now + POLL_PAUSE,
                };
            }
            if served {
                let ran_dry = |at| at + POLL_PAUSE / 2 > turn.taken_at;
                line.run += 1;
                let more = match line.run {
                    _ if line.empty_at.is_some_and(ran_dry) => TURNS_IN_A_TRICKLE,
                    1 => TURNS_AFTER_A_POLL,
                    2..TURNS_AFTER_A_POLL => TURNS_IN_A_TRICKLE,
                    _ => TURNS_IN_PLENTY,
                };
                (line.turns, line.served_at) = (MAX_TURNS.min(line.turns + more), Some(now));
            } else if line.served_at.is_none_or(|at| at + POLL_PAUSE < now) {
                line.turns = 0;
            }
            if matches!(outcome, Some(Outcome::Empty)) {
                (line.empty_at, line.run) = (Some(now), 0);
            }
        });
    }

    pub fn join(&mut self, now: Instant, id: LineId, place: Place, waker: &Waker) {
        self.edit(now, id, |line, _| {
            line.calls.insert(place, waker.clone());
        });
    }

    pub fn leave(&mut self, now: Instant, id: LineId, place: Place) {
        self.edit(now, id, |line, _| {
            if line.first() == Some(place) {
                // With fast clusters it is back at once, so servers go strictly in order.
                let latest = line.heard_at + POLL_PAUSE + PLACE_KEPT;
                line.poll_due = line.poll_due.max(latest.min(now + PLACE_KEPT));
            }
            line.calls.remove(&place);
        });
    }

    fn line(&self, id: LineId) -> Option<&Line> {
        self.clusters.get(&id.cluster)?.lines.get(&id.kind)
    }

    /// The one way to change a line. It wakes the calls whose turn may have come.
    fn edit(&mut self, now: Instant, id: LineId, change: impl FnOnce(&mut Line, &mut Instant)) {
        self.sweep(now);
        let cluster = self.clusters.entry(id.cluster).or_insert_with(|| Cluster {
            lines: HashMap::default(),
            due: BTreeSet::new(),
            next_poll: now,
        });
        let poller = |cluster: &Cluster| {
            let &(due, kind) = cluster.due.first()?;
            Some((due, kind, cluster.lines[&kind].first()))
        };
        let before = poller(cluster);
        let line = (cluster.lines.entry(id.kind)).or_insert_with(|| Line::new(now));
        cluster.due.remove(&(line.poll_due, id.kind));
        change(line, &mut cluster.next_poll);
        if !line.calls.is_empty() {
            cluster.due.insert((line.poll_due, id.kind));
        }
        if line.has_turns() {
            line.wake_first();
        }
        if let Some((_, kind, _)) = poller(cluster).filter(|&after| Some(after) != before) {
            cluster.lines[&kind].wake_first();
        }
    }

    fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|at| now < at) {
            return;
        }
        self.next_sweep = Some(now + IDLE_LINE_LASTS / 10);
        self.clusters.retain(|_, cluster| {
            let in_use = |line: &Line| line.is_wanted() || now < line.poll_due + IDLE_LINE_LASTS;
            cluster.lines.retain(|_, line| in_use(line));
            !cluster.lines.is_empty()
        });
    }
}

impl Line {
    fn new(now: Instant) -> Self {
        Self {
            calls: BTreeMap::new(),
            members: Membership::default(),
            turns: 0,
            out: 0,
            poll_due: now,
            polled_at: None,
            heard_at: now,
            empty_at: None,
            served_at: None,
            run: 0,
        }
    }

    fn first(&self) -> Option<Place> {
        self.calls.keys().next().copied()
    }

    fn is_wanted(&self) -> bool {
        !self.calls.is_empty() || Arc::strong_count(&self.members) > 1
    }

    fn has_turns(&self) -> bool {
        self.turns > 0 && self.out < MAX_TURNS
    }

    fn wake_first(&self) {
        self.calls.values().take(1).for_each(Waker::wake_by_ref);
    }
}
