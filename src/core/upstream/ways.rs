//! Which routes may lead to a server that was allocated earlier, under policies that have changed.
//!
//! A route that has one of the server's endpoints surely leads to its cluster. One that has only its
//! cluster's name may lead there, or an edit may have pointed the name at another cluster. It becomes
//! sure once it has found any server that came through those endpoints under that name. Routes that
//! have left the policies are *retired*, and are used only if no route in use is sure, or if those
//! that became sure by finding a server are down.

use std::{collections::HashSet, sync::Arc};

use allocgate_api::fingerprint;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Health, Route};

/// How many routes in use one lookup tries in turn, and how many retired ones.
const MAX_ROUTES: usize = 3;

/// A route by which to look for a server that was allocated earlier.
#[derive(Clone)]
pub struct Way {
    pub route: Arc<Route>,
    /// Whether it surely leads to the server's cluster, so that a miss there counts.
    pub is_same_cluster: bool,
    /// The server's endpoints. If it is found this way, they were once the route's own.
    source_endpoints: Vec<u32>,
}

/// The fingerprints of the endpoints that a route's cluster had before, as its hits have shown.
pub(super) type FormerEndpoints = Mutex<HashSet<u32>>;

/// Where a server came from, as its handle or its attempt's record says.
pub struct Source<'a> {
    pub cluster: &'a str,
    pub namespace: &'a str,
    /// The fingerprints of the endpoints that it was allocated through.
    pub endpoints: &'a [u32],
}

impl Way {
    /// For a server that has just been asked for by this very route.
    pub fn own(route: Arc<Route>) -> Self {
        Self {
            route,
            is_same_cluster: true,
            source_endpoints: Vec::new(),
        }
    }

    /// Finding the server shows that its endpoints and this route lead to the same cluster.
    /// A caller cannot forge this proof, because the server's stamp is a hash of its whole handle.
    pub fn note_server_found(&self) {
        if !self.is_same_cluster {
            (self.route.former_endpoints.lock()).extend(&self.source_endpoints);
        }
    }
}

impl Source<'_> {
    pub fn shares_an_endpoint_with(&self, route: &Route) -> bool {
        let mut endpoints = route.place.endpoints.iter();
        endpoints.any(|endpoint| self.endpoints.contains(&fingerprint(endpoint)))
    }

    /// The name must match too, because an old address can be given to another cluster.
    fn is_reached_by(&self, route: &Route) -> bool {
        let was_its_own = |endpoint| route.former_endpoints.lock().contains(endpoint);
        self.shares_an_endpoint_with(route)
            || route.place.cluster == self.cluster && self.endpoints.iter().any(was_its_own)
    }

    /// The ways among these routes, best first.
    pub fn ways<'r>(&self, routes: impl Iterator<Item = &'r Arc<Route>>) -> Vec<Way> {
        let is_sure = |route: &Route| self.is_reached_by(route);
        let (retired, mut in_use): (Vec<_>, Vec<_>) = (routes.map(Arc::as_ref))
            .filter(|route| route.unusable().is_none())
            .partition(|route| route.is_retired);

        // The cluster may have been renamed before its endpoints changed.
        let sure = in_use.iter().chain(&retired).filter(|route| is_sure(route));
        let names = sure.map(|&route| &*route.place.cluster);
        let names: HashSet<_> = names.chain([self.cluster]).collect();
        in_use.retain(|route| names.contains(&*route.place.cluster));

        let mut ways = self.best_of(in_use);
        // While a cluster's new endpoints are down, its old ones may still serve their matches.
        let is_down = |way: &Way| way.route.health(Instant::now()) == Health::Down;
        let is_enough = |way: &Way| {
            self.shares_an_endpoint_with(&way.route) || way.is_same_cluster && !is_down(way)
        };
        if !ways.iter().any(is_enough) {
            ways.extend(self.best_of(retired.into_iter().filter(|it| is_sure(it)).collect()));
        }
        // Of those that have failed, the one that did so last is asked last.
        ways.sort_by_cached_key(|way| {
            (
                way.route.failures.latest(),
                is_down(way),
                !way.is_same_cluster,
            )
        });
        ways
    }

    /// The first few routes with different endpoints.
    fn best_of(&self, mut routes: Vec<&Route>) -> Vec<Way> {
        routes.sort_by_cached_key(|route| {
            (
                !self.is_reached_by(route),
                route.place.cluster != self.cluster,
                route.place.namespace != self.namespace,
            )
        });
        let mut seen = HashSet::new();
        routes.retain(|&route| seen.insert(&route.place.endpoints));
        let ways = routes.into_iter().take(MAX_ROUTES).map(|route| Way {
            route: route.in_namespace(self.namespace),
            is_same_cluster: self.is_reached_by(route),
            source_endpoints: match route.place.cluster == self.cluster {
                true => self.endpoints.to_vec(),
                false => Vec::new(),
            },
        });
        ways.collect()
    }
}
