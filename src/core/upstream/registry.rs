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

impl State {
    /// The routes, in use or retired, that may lead to a server's cluster. Those are the ones with its
    /// endpoints, and the ones with any name that these endpoints have had.
    fn related(
        &self,
        name: &str,
        has_its_endpoint: impl Fn(&Route) -> bool,
        may_use: impl Fn(&Route) -> bool,
    ) -> Vec<&Arc<Route>> {
        let retired = self.retired.values().map(|(route, _)| route);
        let all = self.current.values().flatten().chain(retired);
        let mut routes = Vec::from_iter(all.filter(|it| may_use(it) && it.unusable().is_none()));
        let same = routes.iter().filter(|route| has_its_endpoint(route));
        let names: HashSet<_> = same.map(|&it| &*it.place.cluster).chain([name]).collect();
        routes.retain(|route| names.contains(&*route.place.cluster));
        routes
    }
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
            let (mut still_reachable, mut cluster) = (false, None);
            for route in routes
                .into_iter()
                .filter(|route| route.unusable().is_none())
            {
                if !in_use.contains(&route.place) && state.retired.len() < MAX_RETIRED_ROUTES {
                    // What fails at the old endpoints must not count against the new ones.
                    let cluster = cluster
                        .get_or_insert_with(|| Cluster::new(&name, route.cluster.metrics.clone()));
                    let route = Arc::new(Route {
                        cluster: cluster.clone(),
                        ..Route::clone(&route)
                    });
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

    /// The ways to reach the place of an earlier attempt, best first: through its own endpoints,
    /// then through whatever its cluster's name leads to now. All routes are scanned only if that
    /// name no longer has the same endpoints.
    pub fn ways_to(&self, place: &Place) -> Vec<Way> {
        let state = self.state.lock();
        let is_same = |route: &Route| route.place.shares_an_endpoint(place);
        let named = state.current.get(&place.cluster).into_iter().flatten();
        let mut routes = Vec::from_iter(named.filter(|route| route.unusable().is_none()));
        if !routes
            .iter()
            .any(|route| route.place.endpoints == place.endpoints)
        {
            routes = state.related(&place.cluster, is_same, |_| true);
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
        let is_same = |route: &Route| handle.came_through(&route.place.endpoints);
        let mut routes = state.related(handle.cluster(), is_same, may_use);
        routes.sort_by_key(|route| (route.is_down(), !is_same(route)));
        routes.dedup_by_key(|route| &route.place.endpoints);
        let best = routes.iter().take(MAX_ROUTES).map(|route| Way {
            route: route.in_namespace(namespaces.1),
            is_same_cluster: is_same(route),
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
        let allocator = Arc::downgrade(spec.allocator.as_ref().unwrap());
        upstreams.replace(&[spec]);

        tokio::task::yield_now().await;
        upstreams.replace(&[]);
        assert!(allocator.upgrade().is_some());
        tokio::time::sleep(2 * TIDY_INTERVAL).await;
        assert!(allocator.upgrade().is_none());
    }
}
