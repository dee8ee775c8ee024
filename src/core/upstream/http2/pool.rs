//! The endpoints of all policies. One that stays through a reload keeps its connections and health.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use allocgate_config::{
    policy::{self, Policy},
    reload::Access,
};
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::runtime::Handle;

use super::{
    Endpoints,
    endpoint::{Endpoint, Keep},
};
use crate::upstream::{Allocator, RouteSpec};

/// Past this many, endpoints connect on their first call: each one costs a socket and a check a second.
const WARM_ENDPOINTS: usize = 512;

/// The endpoint, its server name, and the fingerprint of its credentials.
type Key = (policy::Endpoint, Option<String>, [u8; 32]);

pub struct Pool {
    connect_timeout: Duration,
    tls_refusals: IntCounterVec,
    /// Reloads come from other threads, and start health checks here.
    runtime: Handle,
    endpoints: Mutex<HashMap<Key, Arc<Endpoint>>>,
}

impl Pool {
    pub fn new(connect_timeout: Duration, tls_refusals: IntCounterVec) -> Self {
        Self {
            connect_timeout,
            tls_refusals,
            runtime: Handle::current(),
            endpoints: Mutex::default(),
        }
    }

    /// Makes these policies' endpoints the ones in use, and returns a route for each, in order.
    pub fn replace<'p>(
        &self,
        policies: impl Iterator<Item = (&'p Policy, &'p Result<Access, String>)>,
    ) -> Vec<RouteSpec<'p>> {
        let _runtime = self.runtime.enter();
        let mut current = self.endpoints.lock();
        let previous = std::mem::take(&mut *current);
        let (mut specs, mut by_priority) = (Vec::new(), Vec::new());
        for (policy, access) in policies {
            let allocator = access.as_ref().map_err(String::clone).map(|access| {
                let endpoints = Vec::from_iter(access.endpoints.iter().map(|target| {
                    let key = (
                        target.clone(),
                        policy.server_name.clone(),
                        access.tls.fingerprint(),
                    );
                    let kept = previous.get(&key).cloned();
                    let kept_or_new =
                        || kept.unwrap_or_else(|| self.endpoint(target, policy, access));
                    current.entry(key).or_insert_with(kept_or_new).clone()
                }));
                by_priority.extend(endpoints.iter().map(|each| (policy.priority, each.clone())));
                Arc::new(Endpoints {
                    all: endpoints,
                    ejected: Vec::new(),
                }) as Arc<dyn Allocator>
            });
            let local = access.as_ref().is_ok_and(|access| access.local);
            specs.push(RouteSpec {
                policy,
                allocator,
                local,
            });
        }

        by_priority.sort_by_key(|(priority, _)| *priority);
        let mut seen = HashSet::new();
        for (_, endpoint) in &by_priority {
            if seen.insert(Arc::as_ptr(endpoint)) {
                let is_warm = seen.len() <= WARM_ENDPOINTS;
                endpoint.keep(if is_warm { Keep::Warm } else { Keep::OnDemand });
            }
        }
        for (_, gone) in previous
            .iter()
            .filter(|(key, _)| !current.contains_key(key))
        {
            gone.keep(Keep::Retired);
        }
        specs
    }

    fn endpoint(
        &self,
        target: &policy::Endpoint,
        policy: &Policy,
        access: &Access,
    ) -> Arc<Endpoint> {
        Endpoint::new(
            target,
            policy.server_name.as_deref(),
            access.tls.clone(),
            self.connect_timeout,
            self.tls_refusals.clone(),
        )
    }
}
