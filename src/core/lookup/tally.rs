//! What the lookups for one server have shown so far, and when that is enough to call it absent.

use tokio::time::Instant;

use super::NO_ROUTE;
use crate::upstream::Way;

/// How many misses show that a match has ended. When several replicas ask for one server, each of
/// Agones's batches gives it to one of them, and the others miss. They take turns, so a live server
/// is not missed this often unless about as many replicas want it at once.
pub const MISSES_FOR_A_MATCH: usize = 10;
/// Only the last of those lookups needs a resync.
pub const MISSES_BEFORE_RESYNC: usize = MISSES_FOR_A_MATCH - 1;
/// Nobody else asks for a server that was never handed over, but of two lookups at once, one may miss.
pub const MISSES_FOR_AN_ATTEMPT: usize = 2;

/// How a lookup ended that gave no server.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LookupEnd {
    Miss,
    /// Only routes that may lead to another cluster answered, and they missed.
    MissElsewhere,
    /// Agones picked the server, and another write got in first.
    Contention,
    Failed(String),
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    /// Every lookup that was begun.
    pub made: usize,
    pub last_began: Option<Instant>,
    /// The latest lookup that has ended.
    pub last: Option<LookupEnd>,
    pub failures_in_a_row: usize,
    /// Whether any lookup has failed, even if a later one was answered.
    pub has_failed: bool,
    /// The misses since the server was last known to exist, in its own cluster and elsewhere.
    pub misses: usize,
    misses_elsewhere: usize,
    /// When the first and the latest of those ended.
    pub missed_between: Option<(Instant, Instant)>,
    misses_in_a_row: usize,
    /// The latest miss was in the server's own cluster, and its agent said so.
    pub is_surely_absent: bool,
    last_miss_began: Option<Instant>,
}

impl Tally {
    pub fn begin(&mut self, now: Instant) {
        self.made += 1;
        self.last_began = Some(now);
    }

    pub fn end(&mut self, end: LookupEnd, now: Instant) {
        let in_a_row = |count: usize, continues: bool| if continues { count + 1 } else { 0 };
        self.misses_in_a_row = in_a_row(self.misses_in_a_row, end == LookupEnd::Miss);
        self.failures_in_a_row =
            in_a_row(self.failures_in_a_row, matches!(end, LookupEnd::Failed(_)));
        let missed_between = Some((self.missed_between.map_or(now, |(first, _)| first), now));
        match end {
            LookupEnd::Miss => {
                self.misses += 1;
                (self.missed_between, self.last_miss_began) = (missed_between, self.last_began);
            }
            LookupEnd::MissElsewhere => {
                self.misses_elsewhere += 1;
                self.missed_between = missed_between;
            }
            LookupEnd::Contention => {
                (self.misses, self.misses_elsewhere, self.missed_between) = (0, 0, None);
            }
            LookupEnd::Failed(_) => self.has_failed = true,
        }
        self.last = Some(end);
    }

    /// Counts a request that selects one server as a lookup does, such as a join, and found none.
    pub fn count_miss(&mut self, way: &Way, began: Instant) {
        let end = match way.is_same_cluster {
            true => LookupEnd::Miss,
            false => LookupEnd::MissElsewhere,
        };
        self.begin(began);
        self.end(end, Instant::now());
    }

    pub fn misses_anywhere(&self) -> usize {
        self.misses + self.misses_elsewhere
    }

    /// When the misses began, if Agones's allocator has given at least so many.
    pub fn missing_since(&self, misses: usize) -> Option<Instant> {
        let (first, _) = self.missed_between?;
        (self.misses >= misses && !self.is_surely_absent).then_some(first)
    }

    /// The error with which the latest lookup failed, if it did.
    pub fn last_error(&self) -> Option<&str> {
        match &self.last {
            Some(LookupEnd::Failed(why)) => Some(why),
            _ => None,
        }
    }

    /// Why the latest lookup got no answer from the server's own cluster, if it did not.
    pub fn why_unanswered(&self) -> Option<&str> {
        match self.last.as_ref()? {
            LookupEnd::Failed(why) => Some(why),
            LookupEnd::MissElsewhere => Some(NO_ROUTE),
            LookupEnd::Miss | LookupEnd::Contention => None,
        }
    }

    /// Whether an attempt that could allocate until the given time has no server.
    pub fn clears_attempt(&self, allocates_until: Instant) -> bool {
        self.misses_in_a_row >= MISSES_FOR_AN_ATTEMPT
            && self.last_miss_began >= Some(allocates_until)
    }

    /// Whether a match that was handed over has ended.
    pub fn shows_match_ended(&self) -> bool {
        self.is_surely_absent || self.misses >= MISSES_FOR_A_MATCH
    }
}
