//! Turns each version of the policies into routes. A cluster that stays through a reload keeps its
//! state, and a route that leaves is kept for a while for lookups.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use allocgate_api as protocol;
use allocgate_config::policy;
use allocgate_telemetry::Metrics;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Allocator, Cluster, Place, Route, lookups::Lookups};

/// How many routes one lookup tries in turn.
const MAX_ROUTES: usize = 3;
const MAX_RETIRED_ROUTES: usize = 50_000;
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

/// One policy, and how to reach its cluster.
pub struct RouteSpec<'a> {
    pub policy: &'a policy::Policy,
    /// The error says why the policy cannot be used.
    pub allocator: Result<Arc<dyn Allocator>, String>,
    pub local: bool,
}

/// A route by which to look for a server that was allocated earlier.
#[derive(Clone)]
pub struct Way {
    pub route: Arc<Route>,
    /// Whether this route shares an endpoint with the one that the server came through. If not,
    /// only the name is the same, and a policy edit may have pointed that at another cluster.
    pub is_same_cluster: bool,
}

pub struct Upstreams {
    /// How long lookups can still reach a cluster that has left the policies.
    retention: Duration,
    metrics: Arc<Metrics>,
    via: HeaderValue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By cluster name.
    current: HashMap<String, Vec<Arc<Route>>>,
    retired: HashMap<Place, (Arc<Route>, Instant)>,
}

impl Upstreams {
    pub fn new(retention: Duration, metrics: Arc<Metrics>) -> Arc<Self> {
        let via = HeaderValue::try_from(format!("{:016x}", fastrand::u64(..)));
        let upstreams = Arc::new(Self {
            retention,
            metrics,
            via: via.expect("hexadecimal digits"),
            state: Mutex::default(),
        });
        let weak = Arc::downgrade(&upstreams);
        // Ends when the upstreams are dropped.
        tokio::spawn(async move {
            while weak.upgrade().map(|upstreams| upstreams.tidy()).is_some() {
                tokio::time::sleep(TIDY_INTERVAL).await;
            }
        });
        upstreams
    }

    /// This process's name in `allocgate-via`.
    pub fn via(&self) -> &HeaderValue {
        &self.via
    }

    /// Makes `specs` the routes in use, and returns them in the same order.
    pub fn replace(&self, specs: &[RouteSpec<'_>]) -> Vec<Arc<Route>> {
        let mut state = self.state.lock();
        let mut next = State::default();
        let routes: Vec<_> = specs
            .iter()
            .map(|spec| self.route(spec, &state, &mut next))
            .collect();
        let open = (specs.iter().map(|spec| spec.policy)).filter(|it| !it.drain && it.weight > 0);
        let open: HashSet<_> = open.map(|policy| &policy.cluster_name).collect();
        for (name, routes) in &next.current {
            let metrics = &routes[0].cluster.metrics;
            metrics.drained.set((!open.contains(name)).into());
        }
        let previous = std::mem::replace(&mut *state, next);
        self.retire(previous, &mut state);
        routes
    }

    fn route(&self, spec: &RouteSpec<'_>, previous: &State, next: &mut State) -> Arc<Route> {
        let policy = spec.policy;
        let name = &policy.cluster_name;
        let known = [&*next, previous]
            .into_iter()
            .find_map(|state| state.current.get(name)?.first());
        let cluster = known.map_or_else(
            || Cluster::new(name, self.metrics.cluster(name)),
            |route| route.cluster.clone(),
        );
        // The in-flight permits belong to the cluster, so its routes share their lookups' half of them.
        let siblings = [&*next, previous]
            .into_iter()
            .filter_map(|state| state.current.get(name));
        let same_limit = siblings
            .flatten()
            .find(|route| route.max_in_flight == policy.max_in_flight);
        let lookups = same_limit.map_or_else(
            || Lookups::new(policy.max_in_flight),
            |route| route.lookups.clone(),
        );
        let endpoints = spec.allocator.iter().flat_map(|all| all.endpoints());
        let place = Place {
            cluster: name.clone(),
            namespace: policy.target_namespace.clone(),
            endpoints: endpoints.collect(),
        };
        let route = Arc::new(Route {
            cluster,
            place,
            drain: policy.drain,
            max_in_flight: policy.max_in_flight,
            serves: policy.namespace.clone(),
            local: spec.local,
            lookups,
            allocator: spec.allocator.clone(),
            via: self.via.clone(),
        });
        next.current
            .entry(name.clone())
            .or_default()
            .push(route.clone());
        route
    }

    fn retire(&self, previous: State, state: &mut State) {
        state.retired = previous.retired;
        let in_use: HashSet<_> = state
            .current
            .values()
            .flatten()
            .map(|route| &route.place)
            .collect();
        state.retired.retain(|place, _| !in_use.contains(place));
        let until = Instant::now() + self.retention;
        for (name, routes) in previous.current {
            let mut still_reachable = false;
            for route in routes
                .into_iter()
                .filter(|route| route.unusable().is_none())
            {
                if !in_use.contains(&route.place) && state.retired.len() < MAX_RETIRED_ROUTES {
                    state.retired.insert(route.place.clone(), (route, until));
                    still_reachable = true;
                }
            }
            if !state.current.contains_key(&name) {
                self.metrics.retire_cluster(&name);
                if !still_reachable {
                    self.metrics.forget_unknown_outcomes(&name);
                }
            }
        }
    }

    pub fn has_routes(&self) -> bool {
        !self.state.lock().current.is_empty()
    }

    /// The ways to reach the place of an earlier attempt, best first: through its own
    /// endpoints, then through whatever its cluster's name leads to now. Only if neither has one of
    /// its endpoints are all routes scanned, because the cluster may have been renamed.
    pub fn ways_to(&self, place: &Place) -> Vec<Way> {
        let state = self.state.lock();
        let retired = state.retired.get(place).map(|(route, _)| route);
        let current = state.current.get(&place.cluster).into_iter().flatten();
        let mut routes: Vec<_> = retired
            .into_iter()
            .chain(current)
            .filter(|route| route.unusable().is_none())
            .collect();
        let is_same = |route: &&Arc<Route>| route.place.shares_an_endpoint(place);
        if !routes.iter().any(is_same) {
            let all = state.current.values().flatten();
            routes.extend(all.filter(|route| is_same(route) && route.unusable().is_none()));
        }
        routes.sort_by_key(|route| {
            (
                !is_same(route),
                route.place.endpoints != place.endpoints,
                route.place.namespace != place.namespace,
            )
        });
        routes.dedup_by_key(|route| &route.place.endpoints);
        let best = routes.iter().take(MAX_ROUTES).map(|route| Way {
            route: route.in_namespace(&place.namespace),
            is_same_cluster: route.place.shares_an_endpoint(place),
        });
        best.collect()
    }

    /// The ways to a handle's server, best first. A handle is the caller's text, so it only chooses
    /// among the routes of its namespace. This scans every route, under the lock.
    pub fn ways_for(&self, handle: &protocol::Handle) -> Vec<Way> {
        let namespaces = (handle.namespace(), handle.cluster_namespace());
        let may_use = |route: &Route| match route.serves.as_str() {
            "" => namespaces.0 == namespaces.1 && policy::is_namespace(namespaces.0),
            serves => (serves, &*route.place.namespace) == namespaces,
        };
        let state = self.state.lock();
        let retired = state.retired.values().map(|(route, _)| route);
        let mut routes: Vec<_> = (state.current.values().flatten().chain(retired))
            .filter(|route| may_use(route) && route.unusable().is_none())
            .map(|route| (route, handle.came_through(&route.place.endpoints)))
            .filter(|(route, is_same)| *is_same || route.place.cluster == handle.cluster())
            .collect();
        routes.sort_by_key(|(route, is_same)| (route.is_down(), !is_same));
        routes.dedup_by_key(|(route, _)| &route.place.endpoints);
        let best = routes
            .into_iter()
            .take(MAX_ROUTES)
            .map(|(route, is_same_cluster)| Way {
                route: route.in_namespace(namespaces.1),
                is_same_cluster,
            });
        best.collect()
    }

    /// Brings `allocgate_cluster_up` up to date, and drops the retired routes that have expired. It
    /// runs every minute, and before each scrape.
    pub fn tidy(&self) {
        let State {
            current, retired, ..
        } = &mut *self.state.lock();
        for routes in current.values() {
            let up = routes.iter().any(|route| route.is_up());
            routes[0].cluster.metrics.up.set(up.into());
        }
        let now = Instant::now();
        for (place, _) in retired.extract_if(|_, (_, until)| *until <= now) {
            if !current.contains_key(&place.cluster) {
                self.metrics.forget_unknown_outcomes(&place.cluster);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::{SimulatedCluster, Speed};

    #[tokio::test(start_paused = true)]
    async fn a_retired_route_is_freed_without_a_scrape() {
        let upstreams = Upstreams::new(Duration::ZERO, Metrics::new());
        let spec = RouteSpec {
            policy: &policy::Policy::default(),
            allocator: Ok(SimulatedCluster::new("eu", Speed::Steady(1)).allocator()),
            local: false,
        };
        let route = Arc::downgrade(&upstreams.replace(&[spec])[0]);
        tokio::task::yield_now().await;
        upstreams.replace(&[]);
        assert!(route.upgrade().is_some());
        tokio::time::sleep(2 * TIDY_INTERVAL).await;
        assert!(route.upgrade().is_none());
    }
}
