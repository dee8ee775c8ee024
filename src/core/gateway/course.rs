//! The policies and the clusters, as the call machine sees them for one request.

use std::{
    hash::BuildHasher,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use allocgate_api::{ClusterReport, Failure, Handle, Request, Stamp};
use foldhash::quality::FixedState;

use super::{Gateway, snapshot::Snapshot};
use crate::{
    recovery::Doubt,
    routing::{Choice, Placement, Plan, Standing, World},
    upstream::Route,
};

/// The most parts that a request may be split into, since each can cost an attempt at every cluster.
const MAX_PARTS: usize = 16;
/// How often a call in a crowd asks again for an open match, before it leaves the cluster.
const SECOND_TRIES: usize = 3;

pub struct Course<'c> {
    gateway: &'c Gateway,
    request: &'c Request,
    placement: Option<&'c Placement>,
    /// A join's only route.
    joined: Option<Arc<Route>>,
    /// See [`parts_of`]. Empty if the request goes whole.
    parts: Vec<Range<usize>>,
    /// `None` until the first round, and while the policies leave no cluster.
    pub planned: Option<Planned>,
}

pub struct Planned {
    pub snapshot: Arc<Snapshot>,
    pub plan: Arc<Plan>,
    /// For a request that goes to `--local-allocator` alone, and for a join.
    pub local: Option<Arc<Route>>,
}

/// Where one attempt goes, and what it carries.
pub struct Target {
    pub route: Arc<Route>,
    /// Under `allocgate-prefer: selectors`, the one that the plan chose.
    pub selector: Option<u8>,
    /// The positions of the selectors that it carries. `None`: all.
    pub selectors: Option<Range<usize>>,
    /// `None` until it is sent, and when tracking is off and the call has no key.
    pub stamp: Option<Stamp>,
    pub handle: Option<Handle>,
    /// Set if an earlier call with the same key made it.
    pub earlier: Option<Box<Doubt>>,
}

impl<'c> Course<'c> {
    pub fn new(
        gateway: &'c Gateway,
        request: &'c Request,
        placement: Option<&'c Placement>,
        joined: Option<Arc<Route>>,
    ) -> Self {
        Self {
            gateway,
            request,
            placement,
            joined,
            parts: match gateway.settings.rules.stamped && request.is_backfill() {
                true => parts_of(request),
                false => Vec::new(),
            },
            planned: None,
        }
    }

    pub fn route(&self, choice: &Choice) -> &Arc<Route> {
        let Planned {
            snapshot, local, ..
        } = self.planned.as_ref().expect("a choice has a plan");
        local
            .as_ref()
            .unwrap_or_else(|| &snapshot.routes[choice.policy])
    }

    pub fn report_down(&self, choice: &Choice) -> ClusterReport {
        let route = self.route(choice);
        ClusterReport {
            cluster: route.place.cluster.clone(),
            outcome: "unreachable",
            message: format!("not tried, known to be down: {}", route.why_down()),
        }
    }

    pub fn report_too_slow(&self, choice: &Choice) -> ClusterReport {
        ClusterReport {
            cluster: self.route(choice).place.cluster.clone(),
            outcome: "unasked",
            message: "not asked: it could not have answered before the deadline".into(),
        }
    }

    /// A drained cluster gets only `ALLOCATED` selectors, so its request is of one state already.
    fn is_sent_in_parts(&self, route: &Route, preferred: Option<u8>) -> bool {
        self.parts.len() > 1 && preferred.is_none() && !route.drain
    }

    /// The parts after the last one are second tries of the first `ALLOCATED` one.
    fn part(&self, number: u8) -> Option<&Range<usize>> {
        let shares = |part: &&Range<usize>| self.request.may_share(Some(part));
        (self.parts.get(usize::from(number))).or_else(|| self.parts.iter().find(shares))
    }

    /// Equal for requests that would find the same servers. A name alone can stand for two clusters.
    pub fn kind_at(&self, route: &Route, selector: Option<u8>) -> u64 {
        let selectors = (self.request.selectors_hash(), selector);
        FixedState::default().hash_one((selectors, &route.place, route.drain))
    }
}

/// The runs of selectors that ask for the same state, up to one more than the limit.
///
/// Agones applies one patch whichever selector matched, and its answer does not say which did. A
/// Ready server must get a new match label and a running match must keep its own, so the two are
/// asked for in separate attempts.
fn parts_of(request: &Request) -> Vec<Range<usize>> {
    let shares = Vec::from_iter(request.selectors_that_share());
    let runs = shares.chunk_by(PartialEq::eq).scan(0, |start, run| {
        *start += run.len();
        Some(*start - run.len()..*start)
    });
    runs.take(MAX_PARTS + 1).collect()
}

impl World for Course<'_> {
    type Target = Target;

    fn plan(&mut self) -> Result<Arc<Plan>, Failure> {
        if self.parts.len() > MAX_PARTS {
            return Err(Failure::BadRequest(format!(
                "the selectors may form {MAX_PARTS} runs of ALLOCATED or READY at most"
            )));
        }
        let snapshot = self.gateway.snapshot();
        let unchanged = (self.planned.take()).filter(|old| Arc::ptr_eq(&old.snapshot, &snapshot));
        let planned = match unchanged {
            Some(planned) => planned,
            None => {
                let (plan, local) = match &self.joined {
                    Some(route) => (
                        Arc::new(Plan::only(&route.place.cluster)),
                        Some(route.clone()),
                    ),
                    None => snapshot.course(self.request, self.placement)?,
                };
                Planned {
                    snapshot,
                    plan,
                    local,
                }
            }
        };
        Ok(self.planned.insert(planned).plan.clone())
    }

    fn is_down(&self, choice: &Choice) -> bool {
        self.route(choice).is_down()
    }

    fn standing(&self, now: Instant, choice: &Choice) -> Standing {
        let route = self.route(choice);
        // A caller that prefers a selector wants it asked for, however recently it was in vain.
        let kind = || self.kind_at(route, None);
        route.standing(now, || {
            choice.selector.is_none() && route.cluster.empties.defers(kind, now)
        })
    }

    fn pace(&self, now: Instant, choice: &Choice) -> Option<Duration> {
        self.route(choice).cluster.pace.usual(now)
    }

    fn kind(&self, choice: &Choice) -> u64 {
        self.kind_at(self.route(choice), choice.selector)
    }

    fn target(&self, choice: &Choice) -> Target {
        let preferred = choice.selector.map(usize::from).map(|at| at..at + 1);
        let part = (self.part(choice.part))
            .filter(|_| self.is_sent_in_parts(self.route(choice), choice.selector));
        Target {
            route: self.route(choice).clone(),
            selector: choice.selector,
            selectors: preferred.or(part.cloned()),
            stamp: None,
            handle: None,
            earlier: None,
        }
    }

    fn has_part(&self, now: Instant, last: &Target, part: u8) -> bool {
        // While calls like this one are being served, a miss may only mean that one of them hid
        // an open match, or has begun one since.
        let is_in_a_crowd = || {
            let kind = self.kind_at(&last.route, None);
            last.route.cluster.served.has_served(kind, now)
        };
        let part = usize::from(part);
        self.is_sent_in_parts(&last.route, last.selector)
            && (part < self.parts.len()
                || part < self.parts.len() + SECOND_TRIES && is_in_a_crowd())
    }

    fn is_shutting_down(&self) -> bool {
        self.gateway.is_shutting_down()
    }
}
