//! One policy's way into a cluster: whether to try it, and getting a stream on it.

use std::sync::Arc;

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{
    AddressHistory, AddressReport, Allocator, Cluster, Health, InFlightPermit, Stream,
    ejections::Ejections, failures::Failures, lookups::Lookups, resync::Resyncs,
    ways::FormerEndpoints,
};
use crate::routing::Outcome;

/// Enough to find a cluster again, on any replica and after a reload. Stored in Redis records.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub cluster: String,
    /// The namespace in that cluster.
    pub namespace: String,
    pub endpoints: Vec<String>,
}

impl Place {
    /// Whether both may lead to the same servers. An edit can change a name or its endpoints.
    pub fn may_be(&self, other: &Self) -> bool {
        self.cluster == other.cluster
            || self.namespace == other.namespace && self.shares_an_endpoint(other)
    }

    pub fn shares_an_endpoint(&self, other: &Self) -> bool {
        self.endpoints
            .iter()
            .any(|own| other.endpoints.contains(own))
    }
}

#[derive(Clone)]
pub struct Route {
    pub cluster: Arc<Cluster>,
    pub place: Place,
    pub drain: bool,
    pub(super) max_in_flight: Option<u32>,
    pub(super) lookups: Arc<Lookups>,
    /// The namespace of the callers who may use it. It is empty for `--local-allocator`, which
    /// serves every namespace.
    pub(super) serves: String,
    pub(super) local: bool,
    /// It has left the policies, and is kept for the servers that came through it.
    pub is_retired: bool,
    pub failures: Arc<Failures>,
    pub(super) resyncs: Arc<Resyncs>,
    pub(super) ejections: Arc<Ejections>,
    pub(super) former_endpoints: Arc<FormerEndpoints>,
    /// The error says why the policy cannot be used, such as a missing secret.
    pub(super) allocator: Result<Arc<dyn Allocator>, String>,
    pub(super) via: HeaderValue,
}

/// Where a cluster goes in a call's order, by what is known before trying it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// It is asked in its place.
    Ready,
    /// It was recently empty or failing, so it is asked after the others.
    Deferred,
    /// It is at its in-flight limit. It is asked last, because that means waiting for a permit.
    Crowded,
    /// It is asked only if no other cluster answers.
    Down,
}

impl Route {
    pub fn in_namespace(&self, namespace: &str) -> Arc<Self> {
        let mut route = self.clone();
        namespace.clone_into(&mut route.place.namespace);
        Arc::new(route)
    }

    pub fn unusable(&self) -> Option<&str> {
        self.allocator.as_ref().err().map(String::as_str)
    }

    /// The cluster whose health this route speaks for. What fails at a cluster's old endpoints must
    /// not count against its new ones.
    pub(super) fn speaks_for(&self) -> Option<&Arc<Cluster>> {
        (!self.is_retired).then_some(&self.cluster)
    }

    /// The worse of what its addresses and its cluster's breaker say.
    pub(super) fn health(&self, now: Instant) -> Health {
        let addresses = (self.allocator.as_ref()).map_or(Health::Down, |all| all.health(now));
        (self.speaks_for()).map_or(addresses, |it| addresses.max(Health::of(&it.breaker, now)))
    }

    /// A route that is still making its first connection is neither up nor down.
    pub fn is_up(&self) -> bool {
        !self.is_down() && (self.allocator.as_ref()).is_ok_and(|all| all.is_connected())
    }

    pub fn is_down(&self) -> bool {
        self.health(Instant::now()) != Health::Working
    }

    /// An answer says for itself whether it is an agent's. This is for choosing how to ask.
    pub fn is_agent(&self) -> bool {
        (self.allocator.as_ref()).is_ok_and(|all| all.is_agent() == Some(true))
    }

    /// Just after a start or a reload, no health check has shown yet whether it leads to an agent.
    pub fn is_unchecked(&self) -> bool {
        !self.is_down() && (self.allocator.as_ref()).is_ok_and(|all| all.is_agent().is_none())
    }

    pub fn report(&self) -> Vec<AddressReport> {
        (self.allocator.as_ref()).map_or_else(|_| Vec::new(), |all| all.report())
    }

    pub fn why_down(&self) -> String {
        let from_check = || {
            self.report()
                .into_iter()
                .filter(|report| report.down)
                .find_map(|report| report.last_error)
        };
        let from_call = || self.cluster.last_error().map(|(_, error)| error);
        let why = self
            .unusable()
            .map(str::to_owned)
            .or_else(from_check)
            .or_else(from_call);
        why.unwrap_or_default()
    }

    /// `Ready` may use up a breaker's trial, so the caller must go on to try the route.
    pub fn readiness(&self, now: Instant, was_just_empty: impl FnOnce() -> bool) -> Readiness {
        match self.health(now) {
            Health::Down => Readiness::Down,
            Health::Failing if self.cluster.is_hanging() => Readiness::Down,
            // A quick failure costs little, so that cluster is still asked before the call fails.
            Health::Failing => Readiness::Deferred,
            _ if self.is_crowded() => Readiness::Crowded,
            _ if was_just_empty() || !self.cluster.breaker.admit(now) => Readiness::Deferred,
            _ => Readiness::Ready,
        }
    }

    fn is_crowded(&self) -> bool {
        (self.max_in_flight).is_some_and(|limit| !self.cluster.has_permit(limit))
    }

    /// A stream for an attempt, and its permit under `allocgate.dev/max-in-flight`. This sends
    /// nothing, so it is safe to drop.
    pub async fn connect(
        &self,
        now: Instant,
        by: Instant,
    ) -> Result<(Stream, Option<InFlightPermit>), Outcome> {
        // One policy's missing secret is no fault of the cluster's, so it is not noted there.
        let allocator =
            (self.allocator.as_ref()).map_err(|why| Outcome::Unreachable(why.clone()))?;
        let permit = match self.max_in_flight {
            None => None,
            Some(limit) => {
                let permit = Box::pin(timeout_at(by, self.cluster.permit(limit))).await;
                Some(permit.map_err(|_| Outcome::Crowded)?)
            }
        };
        let others = self.without_ejected();
        let allocator = others.as_ref().unwrap_or(allocator);
        if let Some(stream) = allocator.open_stream(now) {
            return Ok((stream, permit));
        }
        let error = match Box::pin(timeout_at(by, allocator.connect())).await {
            Ok(Ok(stream)) => return Ok((stream, permit)),
            Ok(Err(error)) => error,
            Err(_) => "no connection in time".into(),
        };
        self.cluster.note_error(&error);
        Err(Outcome::Unreachable(error))
    }

    /// The `source` field of an answer from this address.
    pub(super) fn source<'a>(&self, address: &'a AddressHistory) -> &'a str {
        if self.local {
            "local"
        } else {
            &address.endpoint
        }
    }
}
