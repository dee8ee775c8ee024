//! Asks a cluster about a server that was handed over.

use std::{sync::Arc, time::Instant};

use allocgate_api::{Failure, Handle, Lookup, Server, Stamp, Tenancy};
use tokio::time::sleep_until;

use crate::{
    gateway::Success,
    recovery::Doubt,
    routing::{
        Outcome,
        absence::{Misses, SPACING},
        timing::OVERDUE,
    },
    upstream::{Route, Upstreams},
};

pub const NO_ROUTE: &str = "no policy leads to the endpoints that this server came from";

pub struct Sought {
    pub stamp: Stamp,
    /// `false`: `stamp` did not begin the match, or did so before there were match labels. The
    /// server can then be found only while no later call has overwritten it.
    is_match_label: bool,
    pub handle: Option<Handle>,
    /// Best first, each with whether it is certain to reach the server's cluster.
    pub routes: Vec<(Arc<Route>, bool)>,
}

enum Heard<'r> {
    Server(Server, &'r Route),
    Miss,
    /// Agones picked the server, and another write got in first.
    Contention,
    /// Only routes that may lead to another cluster answered, and they missed.
    Unsure,
    Failed(String),
}

impl Sought {
    pub fn by_handle(handle: &Handle, upstreams: &Upstreams) -> Self {
        Self {
            stamp: handle.stamp(),
            is_match_label: true,
            handle: Some(handle.clone()),
            routes: upstreams.routes_for(handle),
        }
    }

    pub fn by_attempt(attempt: &Doubt, upstreams: &Upstreams) -> Self {
        if let Some(handle) = &attempt.handle {
            return Self::by_handle(handle, upstreams);
        }
        let judged = |route: Arc<Route>| {
            let is_certain = route.place.shares_an_endpoint(&attempt.place);
            (route, is_certain)
        };
        Self {
            stamp: attempt.backfilled.unwrap_or(attempt.stamp),
            is_match_label: attempt.backfilled.is_some(),
            handle: None,
            routes: upstreams
                .routes_to(&attempt.place)
                .into_iter()
                .map(judged)
                .collect(),
        }
    }

    /// Fails with [`Failure::Ended`], or as busy. Without a match label, a server that a later call has
    /// stamped looks like one that has ended: [`Failure::MayBeShared`].
    pub async fn find(&self) -> Result<Success, Failure> {
        let (lookup, if_absent) = match self.is_match_label {
            true => (Lookup::FindMatch, Failure::Ended),
            false => (Lookup::FindShared, Failure::MayBeShared),
        };
        let (mut misses, mut has_failed) = (Misses::default(), false);
        loop {
            let sent_at = Instant::now();
            let heard = self.ask(lookup).await;
            let failed_before =
                std::mem::replace(&mut has_failed, matches!(heard, Heard::Failed(_)));
            let next = match heard {
                Heard::Server(server, _) if server.tenancy == Tenancy::Orphaned => {
                    return Err(Failure::Ended);
                }
                Heard::Server(server, route) => {
                    return Ok(Success {
                        server,
                        cluster: route.cluster.header.clone(),
                        replayed: false,
                        handle: self.handle.clone(),
                    });
                }
                Heard::Miss => misses
                    .ask_again_at(Instant::now())
                    .ok_or(if_absent.clone())?,
                Heard::Unsure => misses
                    .ask_again_at(Instant::now())
                    .ok_or_else(|| Failure::busy(NO_ROUTE))?,
                Heard::Failed(why) if failed_before => {
                    return Err(Failure::busy(format!(
                        "the server's cluster cannot be asked: {why}"
                    )));
                }
                Heard::Failed(_) | Heard::Contention => sent_at + SPACING,
            };
            sleep_until(next.into()).await;
        }
    }

    /// Labels the server if no later call has stamped it. Fails as [`Self::find`] does, or
    /// with [`Failure::MayBeShared`].
    pub async fn release(&self) -> Result<(), Failure> {
        loop {
            match self.ask(Lookup::MarkOrphaned).await {
                Heard::Server(..) => return Ok(()),
                Heard::Failed(why) => return Err(Failure::busy(why)),
                Heard::Miss | Heard::Unsure | Heard::Contention => {}
            }
            if self.find().await?.server.tenancy == Tenancy::Shared && self.is_match_label {
                return Err(Failure::MayBeShared);
            }
        }
    }

    async fn ask(&self, lookup: Lookup) -> Heard<'_> {
        let mut cause = None;
        for (route, is_certain) in &self.routes {
            match route.ask(self.stamp, lookup, OVERDUE).await {
                Outcome::Allocated(server) => return Heard::Server(server, route),
                Outcome::Contention { .. } => return Heard::Contention,
                Outcome::Empty if *is_certain => return Heard::Miss,
                Outcome::Empty => {}
                failure => cause = cause.or_else(|| Some(failure.message().to_owned())),
            }
        }
        match cause {
            None if self.routes.is_empty() => Heard::Failed(NO_ROUTE.into()),
            cause => cause.map_or(Heard::Unsure, Heard::Failed),
        }
    }
}
