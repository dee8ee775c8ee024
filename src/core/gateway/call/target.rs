//! Where one attempt goes, and which of the request's selectors it carries.

use std::{hash::BuildHasher, ops::Range, sync::Arc};

use allocgate_api::{Failure, Request, Selector};
use foldhash::quality::FixedState;
use tokio::time::Instant;

use super::Call;
use crate::{
    routing::{Choice, Kind, Outcome, Rules, timing::TWO_BATCHES},
    upstream::{Readiness, Route},
};

/// The most parts that a request may be split into, since each can cost an attempt at every cluster.
const MAX_PARTS: usize = 16;
/// How often a backfill asks again for an open match, while calls like it are being served.
const TRIES_IN_A_CROWD: usize = 3;
/// Each part repeats the metadata and the actions, so a large request goes in parts even to an agent.
const MAX_BYTES_OF_ALL_PARTS: usize = 256 << 10;

/// What a call asks clusters for. A reload can give a waiting call another.
pub struct Wanted {
    pub request: Request,
    /// The runs of selectors that go in separate attempts. Empty if the request goes whole.
    pub parts: Vec<Range<usize>>,
}

impl Wanted {
    pub fn new(request: Request, rules: &Rules) -> Result<Arc<Self>, Failure> {
        let parts = parts_of(&request, rules)?;
        Ok(Arc::new(Self { request, parts }))
    }
}

#[derive(Clone)]
pub struct Target {
    pub wanted: Arc<Wanted>,
    pub route: Arc<Route>,
    /// Equal for routes that share a `clusterName`.
    pub cluster: usize,
    /// Under `allocgate-prefer: selectors`, the position of the one selector to ask for.
    pub preferred: Option<u8>,
    /// Which of the call's parts to ask for, where they go one by one.
    part: usize,
    /// All the parts go in one request, which only an agent understands.
    pub has_all_parts: bool,
    /// Such a request was answered by Agones's own allocator after all.
    must_go_in_parts: bool,
    /// The plan has no other cluster, or the others have been tried.
    pub is_only_choice: bool,
    /// It asks only for a match that lists the call's player already. The answer says nothing about
    /// the cluster's room for other calls.
    pub is_for_returning_player: bool,
}

/// The runs of selectors that ask for the same state, if the request has both states.
///
/// Agones applies one patch whichever selector matched, and its answer does not say which did. A
/// Ready server must get a new match label and a running match must keep its own, so the two are
/// asked for in separate requests.
pub fn parts_of(request: &Request, rules: &Rules) -> Result<Vec<Range<usize>>, Failure> {
    if !request.is_backfill() || !(rules.stamped || request.withholds_capacity()) {
        return Ok(Vec::new());
    }
    let shares = Vec::from_iter(request.selectors_that_share());
    let runs = shares.chunk_by(PartialEq::eq).scan(0, |start, run| {
        *start += run.len();
        Some(*start - run.len()..*start)
    });
    let parts = Vec::from_iter(runs.take(MAX_PARTS + 1));
    match parts.len() {
        1 => Ok(Vec::new()),
        ..=MAX_PARTS => Ok(parts),
        _ => Err(Failure::BadRequest(format!(
            "the selectors may form {MAX_PARTS} runs of ALLOCATED or READY at most"
        ))),
    }
}

impl Target {
    pub fn new(wanted: Arc<Wanted>, route: Arc<Route>, choice: &Choice) -> Self {
        Self {
            wanted,
            route,
            cluster: choice.cluster,
            preferred: choice.selector,
            is_only_choice: false,
            part: 0,
            has_all_parts: false,
            must_go_in_parts: false,
            is_for_returning_player: false,
        }
    }

    /// The whole request, on a route that no plan chose.
    pub fn direct(request: Request, route: Arc<Route>) -> Self {
        let parts = Vec::new();
        Self {
            wanted: Arc::new(Wanted { request, parts }),
            cluster: Choice::cluster_named(&route.place.cluster),
            route,
            preferred: None,
            is_only_choice: true,
            part: 0,
            has_all_parts: false,
            must_go_in_parts: false,
            is_for_returning_player: false,
        }
    }

    pub fn for_returning_player(&self) -> Self {
        Self {
            is_for_returning_player: true,
            preferred: None,
            ..self.clone()
        }
    }

    /// Decides whether the attempt that is about to start carries all the parts.
    pub fn for_attempt(mut self) -> Self {
        self.has_all_parts = self.has_both_states()
            && self.all_parts().nth(1).is_some()
            && !self.must_go_in_parts
            && self.wanted.request.size() * self.wanted.parts.len() <= MAX_BYTES_OF_ALL_PARTS
            && self.route.is_agent();
        if self.has_all_parts {
            self.part = 0;
        }
        self
    }

    /// The parts for an agent. Those before a preferred selector have been asked for already, but a
    /// call like this one may have begun a match since.
    pub fn all_parts(&self) -> impl Iterator<Item = Range<usize>> {
        let end = self.preferred.map_or(usize::MAX, |at| usize::from(at) + 1);
        let parts = self.wanted.parts.iter();
        (parts.map(move |part| part.start..part.end.min(end))).filter(|part| !part.is_empty())
    }

    /// The positions of the selectors to send. `None` stands for all of them.
    pub fn selectors(&self) -> Option<Range<usize>> {
        if !self.goes_in_parts() {
            // A backfill that needs no parts repeats its earlier selectors, as in `all_parts`.
            let repeats = self.wanted.parts.is_empty() && self.wanted.request.is_backfill();
            let preferred = self.preferred.map(usize::from);
            return preferred.map(|at| if repeats { 0..at + 1 } else { at..at + 1 });
        }
        // After the last part come the further tries of the first `ALLOCATED` one.
        let first_shared = || {
            self.wanted
                .parts
                .iter()
                .find(|part| self.wanted.request.may_share(Some(part)))
        };
        self.wanted
            .parts
            .get(self.part)
            .or_else(first_shared)
            .cloned()
    }

    /// Whether a cluster that had no server for this attempt is to be asked for more, or again.
    pub fn has_follow_up(&self, now: Instant, deadline: Instant) -> bool {
        if self.has_all_parts || self.is_for_returning_player {
            return true;
        }
        // While calls like this one are being served, a miss may only mean that one of them hid an
        // open match, or has begun one since.
        let is_in_a_crowd = || {
            let served_at = self.route.cluster.availability.last_served(self.kind());
            served_at.is_some_and(|at| now < at + TWO_BATCHES)
        };
        let (next, parts) = (self.part + 1, self.wanted.parts.len());
        // A further try that cannot be answered in time would turn "no server" into a timeout.
        let may_try_again = next < parts + TRIES_IN_A_CROWD && now + TWO_BATCHES <= deadline;
        self.goes_in_parts() && (next < parts || may_try_again && is_in_a_crowd())
    }

    pub fn next_part(&self) -> Self {
        Self {
            part: self.part + 1,
            must_go_in_parts: self.must_go_in_parts || self.has_all_parts,
            ..self.clone()
        }
    }

    fn goes_in_parts(&self) -> bool {
        self.has_both_states() && self.preferred.is_none()
    }

    /// Only `ALLOCATED` selectors are sent to a drained cluster, or for a returning player.
    fn has_both_states(&self) -> bool {
        !self.wanted.parts.is_empty() && !self.route.drain && !self.is_for_returning_player
    }

    /// The key of its queue. It includes the endpoints, because one name can stand for two clusters.
    pub fn kind(&self) -> Kind {
        let request = &self.wanted.request;
        let preferred = self
            .preferred
            .and_then(|at| request.each_selector().nth(at.into()));
        let selectors = (
            request.selectors_hash(),
            preferred.as_ref().map(Selector::encoded),
        );
        FixedState::default().hash_one((selectors, &self.route.place, self.route.drain))
    }

    pub fn readiness(&self, now: Instant) -> Readiness {
        let availability = &self.route.cluster.availability;
        // A caller that prefers a selector wants it asked for, however recently that was in vain.
        self.route.readiness(now, || {
            self.preferred.is_none()
                && availability.defers_any()
                && availability.defers(self.kind(), now)
        })
    }

    /// Lets later calls know what the cluster said.
    pub fn remember(&self, call: &Call<'_>, outcome: &Outcome, now: Instant) {
        let availability = &self.route.cluster.availability;
        // Hashing the selectors is costly, so a success is noted only if a queue, a backfill or a
        // deferral would use it.
        let is_of_use = || {
            call.options.wait.is_some()
                || !self.wanted.parts.is_empty()
                || availability.defers_any()
        };
        match outcome {
            _ if call.joins.is_some() || self.is_for_returning_player => {}
            Outcome::Empty => {
                availability.note_empty(self.kind(), now, call.gateway.settings.remember_empty)
            }
            Outcome::Allocated(_) if is_of_use() => availability.note_served(self.kind(), now),
            _ => {}
        }
    }
}
