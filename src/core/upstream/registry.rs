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

use super::{Allocator, Cluster, Place, Route, Way, lookups::Lookups, ways::Source};

const MAX_RETIRED_ROUTES: usize = 50_000;
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

/// One policy, and how to reach its cluster.
pub struct RouteSpec<'a> {
    pub policy: &'a policy::Policy,
    /// The error says why the policy cannot be used.
    pub allocator: Result<Arc<dyn Allocator>, String>,
    pub local: bool,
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
    retired: HashMap<RouteKey, (Arc<Route>, Instant)>,
}

/// The callers' namespace, and the place.
type RouteKey = (String, Place);

fn key(route: &Route) -> RouteKey {
    (route.serves.clone(), route.place.clone())
}

impl State {
    fn all(&self) -> impl Iterator<Item = &Arc<Route>> {
        let retired = self.retired.values().map(|(route, _)| route);
        self.current.values().flatten().chain(retired)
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
        let before = HashMap::<_, _>::from_iter(state.all().map(|route| (key(route), route)));
        let mut routes = Vec::new();
        for spec in specs {
            let mut route = self.route(spec, &state, &next);
            // A route that an edit leaves as it was keeps what it has learnt.
            if let Some(same) = before.get(&key(&route)) {
                route.failures = same.failures.clone();
                route.resyncs = same.resyncs.clone();
                route.ejections = same.ejections.clone();
                route.former_endpoints = same.former_endpoints.clone();
            }
            let (siblings, route) = (
                next.current.entry(route.place.cluster.clone()),
                Arc::new(route),
            );
            siblings.or_default().push(route.clone());
            routes.push(route);
        }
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

    fn route(&self, spec: &RouteSpec<'_>, previous: &State, next: &State) -> Route {
        let policy = spec.policy;
        let name = &policy.cluster_name;
        let known = [next, previous]
            .into_iter()
            .find_map(|state| state.current.get(name)?.first());
        let cluster = known.map_or_else(
            || Cluster::new(name, self.metrics.cluster(name)),
            |route| route.cluster.clone(),
        );
        // The in-flight permits belong to the cluster, so its routes share their lookups' half of them.
        let siblings = [next, previous]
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
        Route {
            cluster,
            place,
            drain: policy.drain,
            max_in_flight: policy.max_in_flight,
            serves: policy.namespace.clone(),
            local: spec.local,
            is_retired: false,
            failures: Arc::default(),
            resyncs: Arc::default(),
            ejections: Arc::default(),
            former_endpoints: Arc::default(),
            lookups,
            allocator: spec.allocator.clone(),
            via: self.via.clone(),
        }
    }

    fn retire(&self, previous: State, state: &mut State) {
        state.retired = previous.retired;
        let in_use: HashSet<_> = state.current.values().flatten().map(|it| key(it)).collect();
        state.retired.retain(|key, _| !in_use.contains(key));
        let until = Instant::now() + self.retention;
        for (name, routes) in previous.current {
            let mut still_reachable = false;
            for route in routes.iter().filter(|route| route.unusable().is_none()) {
                if !in_use.contains(&key(route)) && state.retired.len() < MAX_RETIRED_ROUTES {
                    route.failures.keep_only_if_slow();
                    let retired = Route {
                        is_retired: true,
                        former_endpoints: Arc::default(),
                        ..Route::clone(route)
                    };
                    state.retired.insert(key(route), (Arc::new(retired), until));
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

    /// The ways to reach the place of an earlier attempt, best first. All routes are scanned only if
    /// its cluster's name no longer leads to one of its endpoints.
    pub fn ways_to(&self, place: &Place) -> Vec<Way> {
        let endpoints = Vec::from_iter(place.endpoints.iter().map(|it| protocol::fingerprint(it)));
        let source = Source {
            cluster: &place.cluster,
            namespace: &place.namespace,
            endpoints: &endpoints,
        };
        let state = self.state.lock();
        let ways = source.ways(state.current.get(&place.cluster).into_iter().flatten());
        match (ways.iter()).any(|way| source.shares_an_endpoint_with(&way.route)) {
            true => ways,
            false => source.ways(state.all()),
        }
    }

    /// The ways to a handle's server, best first. A handle is the caller's text, so it only chooses
    /// among the routes of its namespace. This scans every route, under the lock.
    pub fn ways_for(&self, handle: &protocol::Handle) -> Vec<Way> {
        let source = Source {
            cluster: handle.cluster(),
            namespace: handle.cluster_namespace(),
            endpoints: handle.endpoints(),
        };
        let namespaces = (handle.namespace(), handle.cluster_namespace());
        let may_use = |route: &&Arc<Route>| match route.serves.as_str() {
            "" => namespaces.0 == namespaces.1 && policy::is_namespace(namespaces.0),
            serves => (serves, &*route.place.namespace) == namespaces,
        };
        source.ways(self.state.lock().all().filter(may_use))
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
        for ((_, place), _) in retired.extract_if(|_, (_, until)| *until <= now) {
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
        let policy = policy::Policy::default();
        let spec = spec(&policy, &SimulatedCluster::new("eu", Speed::Steady(1)));
        let allocator = Arc::downgrade(spec.allocator.as_ref().unwrap());
        upstreams.replace(&[spec]);

        tokio::task::yield_now().await;
        upstreams.replace(&[]);
        assert!(allocator.upgrade().is_some());
        tokio::time::sleep(2 * TIDY_INTERVAL).await;
        assert!(allocator.upgrade().is_none());
    }

    fn handle_from(route: &Route) -> protocol::Handle {
        protocol::Handle::new(protocol::Origin {
            namespace: &route.serves,
            cluster: &route.place.cluster,
            cluster_namespace: &route.place.namespace,
            endpoints: &route.place.endpoints,
            key: None,
            now: std::time::SystemTime::now(),
        })
    }

    fn spec<'a>(policy: &'a policy::Policy, cluster: &Arc<SimulatedCluster>) -> RouteSpec<'a> {
        RouteSpec {
            policy,
            allocator: Ok(cluster.allocator()),
            local: false,
        }
    }

    #[tokio::test]
    async fn policies_that_share_an_endpoint_each_keep_their_own_handles_even_when_deleted() {
        let upstreams = Upstreams::new(Duration::from_secs(60), Metrics::new());
        let cluster = SimulatedCluster::new("eu", Speed::Steady(1));
        let policies =
            [("alpha", "eu"), ("beta", "eu"), ("beta", "europe")].map(|(namespace, name)| {
                policy::Policy {
                    namespace: namespace.into(),
                    ..crate::simulation::policy(name)
                }
            });
        let routes = upstreams.replace(&policies.each_ref().map(|it| spec(it, &cluster)));
        for _ in 0..2 {
            for route in &routes {
                let ways = upstreams.ways_for(&handle_from(route));
                assert_eq!((ways.len(), &ways[0].route.place), (1, &route.place));
            }
            upstreams.replace(&[]);
        }
    }

    #[tokio::test]
    async fn a_renamed_cluster_is_reached_only_under_its_new_name() {
        let upstreams = Upstreams::new(Duration::from_secs(60), Metrics::new());
        let cluster = SimulatedCluster::new("eu", Speed::Steady(1));
        let [old, new] = ["eu", "europe"]
            .map(crate::simulation::policy)
            .map(|policy| upstreams.replace(&[spec(&policy, &cluster)]).remove(0));
        for ways in [
            upstreams.ways_for(&handle_from(&old)),
            upstreams.ways_to(&old.place),
        ] {
            assert_eq!((ways.len(), &ways[0].route.place), (1, &new.place));
        }
    }

    #[tokio::test]
    async fn a_former_endpoint_that_is_given_to_another_cluster_is_not_taken_for_the_first() {
        let upstreams = Upstreams::new(Duration::from_secs(60), Metrics::new());
        let [blue, green] = ["blue", "green"].map(crate::simulation::policy);
        let [a, b] = ["a", "b"].map(|it| SimulatedCluster::new(it, Speed::Steady(1)));
        let began = handle_from(&upstreams.replace(&[spec(&blue, &a)])[0]);
        upstreams.replace(&[spec(&blue, &b)]);
        upstreams.ways_for(&began)[1].note_server_found();
        let sure = |handle| {
            let ways = upstreams.ways_for(handle).into_iter();
            let sure = ways.filter(|way| way.is_same_cluster);
            Vec::from_iter(sure.map(|way| way.route.place.endpoints[0][..1].to_owned()))
        };

        upstreams.replace(&[spec(&blue, &b)]);
        assert_eq!(sure(&began), ["b"]);
        b.state().is_down = true;
        assert_eq!(sure(&began), ["a", "b"]);
        let routes = upstreams.replace(&[spec(&blue, &b), spec(&green, &a)]);
        assert_eq!(sure(&handle_from(&routes[1])), ["a"]);
    }

    #[tokio::test]
    async fn old_endpoints_do_not_crowd_out_the_one_in_use() {
        let upstreams = Upstreams::new(Duration::from_secs(60), Metrics::new());
        let policy = crate::simulation::policy("eu");
        let clusters = ["a", "b", "c", "d"].map(|it| SimulatedCluster::new(it, Speed::Steady(1)));
        let routes = (clusters.each_ref()).map(|it| upstreams.replace(&[spec(&policy, it)]));
        let old = routes[..3].iter().flat_map(|it| &it[0].place.endpoints);
        let place = Place {
            endpoints: old.cloned().collect(),
            ..routes[0][0].place.clone()
        };
        assert_eq!(upstreams.ways_to(&place)[3].route.place, routes[3][0].place);
    }
}
