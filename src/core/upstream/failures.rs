//! The recent failures of one route, which decide where its next request goes.
//!
//! Breakers do not show these, because they count only attempts and serve every namespace. An
//! endpoint that passes its health checks can still fail lookups, refuse one namespace, or be able
//! to read but not to write.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tokio::time::Instant;

use super::Allocator;
use crate::routing::timing::TWO_BATCHES;

/// How long a route does without an endpoint, if it has another that works.
const EJECTION_TIME: Duration = Duration::from_secs(60);

/// While requests succeed, they take no lock and write nothing.
#[derive(Default)]
pub(super) struct Failures(ArcSwap<State>);

#[derive(Default, Clone)]
struct State {
    /// Any success clears this.
    latest: Option<Failed>,
    /// Only a write clears this.
    latest_write: Option<Failed>,
    ejected: Vec<Ejected>,
}

#[derive(Clone, Copy)]
struct Failed {
    at: Instant,
    was_slow: bool,
}

#[derive(Clone)]
struct Ejected {
    endpoint: String,
    until: Instant,
    from: Requests,
}

/// What a request does to its server. A read that works says nothing about writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
}

/// Which requests stay away from an ejected endpoint.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Requests {
    Lookups,
    All,
}

impl Failures {
    pub fn latest(&self) -> Option<Instant> {
        self.0.load().latest.map(|latest| latest.at)
    }

    pub fn includes_a_write(&self) -> bool {
        self.0.load().latest_write.is_some()
    }

    pub fn failed(&self, access: Access, sent_at: Instant) {
        self.set_latest(
            access,
            Some(Failed {
                at: Instant::now(),
                was_slow: sent_at.elapsed() >= TWO_BATCHES,
            }),
        );
    }

    pub fn succeeded(&self, access: Access) {
        if self.latest().is_some() || access == Access::Write && self.includes_a_write() {
            self.set_latest(access, None);
        }
    }

    fn set_latest(&self, access: Access, latest: Option<Failed>) {
        self.change(|state| {
            state.latest = latest;
            if access == Access::Write {
                state.latest_write = latest;
            }
        });
    }

    /// For a route that is retired. If it fails quickly, it costs little to ask it first once more.
    pub fn keep_only_if_slow(&self) {
        self.change(|state| {
            state.latest.take_if(|it| !it.was_slow);
            state.latest_write.take_if(|it| !it.was_slow);
        });
    }

    pub fn eject(&self, endpoint: &str, from: Requests) {
        let ejected = Ejected {
            endpoint: endpoint.to_owned(),
            until: Instant::now() + EJECTION_TIME,
            from,
        };
        self.change(|state| {
            state.ejected.retain(|other| other.endpoint != endpoint);
            state.ejected.insert(0, ejected.clone());
        });
    }

    /// The newest is first.
    pub fn ejected(&self, from: Requests) -> Vec<String> {
        let state = self.0.load();
        let ejected =
            (state.ejected.iter()).filter(|it| it.from >= from && Instant::now() < it.until);
        Vec::from_iter(ejected.map(|it| it.endpoint.clone()))
    }

    /// The endpoints that are not ejected from these requests, or `None` to use them all. If none of
    /// those works, the ones that were ejected first are taken back.
    pub fn spared(&self, all: &dyn Allocator, from: Requests) -> Option<Arc<dyn Allocator>> {
        let ejected = self.ejected(from);
        (1..=ejected.len())
            .rev()
            .find_map(|count| all.without(&ejected[..count]))
    }

    fn change(&self, change: impl Fn(&mut State)) {
        self.0.rcu(|state| {
            let mut state = State::clone(state);
            change(&mut state);
            state
        });
    }
}
