//! Turns each version of the policies into routes, keeping the state of all that stays.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use allocgate_api as protocol;
use allocgate_config::policy;
use allocgate_net::tls::ClientTls;
use allocgate_telemetry::Metrics;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{
    Cluster, Place, Route,
    endpoint::{Endpoint, Keep},
};

/// Past this many, endpoints connect on their first call: each one costs a socket and a check a second.
const WARM_ENDPOINTS: usize = 512;
/// Tried in turn for one lookup.
const MAX_ROUTES: usize = 3;
const MAX_RETIRED_ROUTES: usize = 50_000;
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub connect_timeout: Duration,
    /// How long recoveries can still reach a cluster that has left the policies.
    pub retention: Duration,
}

/// One policy, as far as connecting goes.
pub struct RouteSpec<'a> {
    pub policy: &'a policy::Policy,
    /// The endpoints and credentials, or why the policy cannot be used.
    pub access: Result<(&'a [policy::Endpoint], &'a Arc<ClientTls>), &'a str>,
    pub local: bool,
}

pub struct Upstreams {
    settings: Settings,
    metrics: Arc<Metrics>,
    /// Reloads come from other threads, and start health checks here.
    runtime: Handle,
    via: HeaderValue,
    state: Mutex<State>,
}

/// Endpoint, server name and credentials.
type EndpointKey = (policy::Endpoint, Option<String>, [u8; 32]);

#[derive(Default)]
struct State {
    endpoints: HashMap<EndpointKey, Arc<Endpoint>>,
    /// By cluster name.
    current: HashMap<String, Vec<Arc<Route>>>,
    retired: HashMap<Place, (Arc<Route>, Instant)>,
}

impl Upstreams {
    pub fn new(settings: Settings, metrics: Arc<Metrics>) -> Arc<Self> {
        let via = HeaderValue::try_from(format!("{:016x}", fastrand::u64(..)));
        let upstreams = Arc::new(Self {
            settings,
            metrics,
            runtime: Handle::current(),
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
        let _runtime = self.runtime.enter();
        let mut state = self.state.lock();
        let mut next = State::default();
        let routes: Vec<_> = specs
            .iter()
            .map(|spec| self.route(spec, &state, &mut next))
            .collect();

        let mut by_priority: Vec<_> = specs.iter().zip(&routes).collect();
        by_priority.sort_by_key(|(spec, _)| spec.policy.priority);
        let mut seen = HashSet::new();
        for endpoint in by_priority.iter().flat_map(|(_, route)| route.endpoints()) {
            if seen.insert(Arc::as_ptr(endpoint)) {
                endpoint.keep(if seen.len() <= WARM_ENDPOINTS {
                    Keep::Warm
                } else {
                    Keep::OnDemand
                });
            }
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
        let endpoints = spec.access.map_err(str::to_owned).map(|(targets, tls)| {
            let endpoint = |target: &policy::Endpoint| {
                let key = (
                    target.clone(),
                    policy.server_name.clone(),
                    tls.fingerprint(),
                );
                let kept = previous.endpoints.get(&key).cloned();
                let create = || {
                    let (timeout, refusals) = (
                        self.settings.connect_timeout,
                        self.metrics.tls_refusals().clone(),
                    );
                    Endpoint::new(
                        target,
                        policy.server_name.as_deref(),
                        tls.clone(),
                        timeout,
                        refusals,
                    )
                };
                next.endpoints
                    .entry(key)
                    .or_insert_with(|| kept.unwrap_or_else(create))
                    .clone()
            };
            targets.iter().map(endpoint).collect::<Vec<_>>()
        });
        let labels = endpoints
            .iter()
            .flatten()
            .map(|endpoint| endpoint.dialer.label.clone());
        let place = Place {
            cluster: name.clone(),
            namespace: policy.target_namespace.clone(),
            endpoints: labels.collect(),
        };
        let route = Arc::new(Route {
            cluster,
            place,
            drain: policy.drain,
            max_in_flight: policy.max_in_flight,
            serves: policy.namespace.clone(),
            local: spec.local,
            endpoints,
            via: self.via.clone(),
        });
        next.current
            .entry(name.clone())
            .or_default()
            .push(route.clone());
        route
    }

    fn retire(&self, previous: State, state: &mut State) {
        for (_, endpoint) in previous
            .endpoints
            .iter()
            .filter(|(key, _)| !state.endpoints.contains_key(key))
        {
            endpoint.keep(Keep::Retired);
        }
        state.retired = previous.retired;
        let in_use: HashSet<_> = state
            .current
            .values()
            .flatten()
            .map(|route| &route.place)
            .collect();
        state.retired.retain(|place, _| !in_use.contains(place));
        let until = Instant::now() + self.settings.retention;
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
    /// endpoints, then through whatever its cluster's name leads to now.
    pub fn routes_to(&self, place: &Place) -> Vec<Arc<Route>> {
        let state = self.state.lock();
        let retired = state.retired.get(place).map(|(route, _)| route);
        let current = state.current.get(&place.cluster).into_iter().flatten();
        let mut routes: Vec<_> = retired
            .into_iter()
            .chain(current)
            .filter(|route| route.unusable().is_none())
            .collect();
        routes.sort_by_key(|route| {
            (
                route.place.endpoints != place.endpoints,
                route.place.namespace != place.namespace,
            )
        });
        routes.dedup_by_key(|route| &route.place.endpoints);
        routes
            .iter()
            .take(MAX_ROUTES)
            .map(|route| route.in_namespace(&place.namespace))
            .collect()
    }

    /// The ways to a handle's server, best first, each with whether it shares an endpoint with the
    /// first way there. A handle is the caller's text: it only chooses among its namespace's routes.
    pub fn routes_for(&self, handle: &protocol::Handle) -> Vec<(Arc<Route>, bool)> {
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
        let best = routes.into_iter().take(MAX_ROUTES);
        best.map(|(route, is_same)| (route.in_namespace(namespaces.1), is_same))
            .collect()
    }

    /// Brings `allocgate_cluster_up` up to date and drops expired routes. Also called before a scrape.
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
    use allocgate_net::tls::dev::Authority;

    #[tokio::test(start_paused = true)]
    async fn a_retired_route_is_freed_without_a_scrape() {
        let settings = Settings {
            connect_timeout: Duration::from_secs(1),
            retention: Duration::ZERO,
        };
        let upstreams = Upstreams::new(settings, Metrics::new());
        let ca = Authority::new("ca").cert_pem();
        let tls = Arc::new(ClientTls::new(None, &[ca.as_bytes()]).unwrap());
        let spec = RouteSpec {
            policy: &policy::Policy::default(),
            access: Ok((&[], &tls)),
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
