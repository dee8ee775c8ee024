//! One version of the policies with their routes and of the queues, and the plans made from it so far.

use std::sync::Arc;

use allocgate_api::{Failure, Request, clip, headers::PREFER};
use allocgate_config::policy::{Policy, PolicySet, is_namespace};
use arc_swap::ArcSwap;
use smallvec::SmallVec;

use crate::{
    queues::Queues,
    routing::{Choice, Placement, Plan},
    upstream::Route,
};

const LOCAL_CLUSTER: &str = "local";
const MAX_KEY_BYTES: usize = 1024;
/// Under `allocgate-prefer: selectors`, each selector can cost an attempt at every cluster, so
/// their number is limited.
const MAX_PREFERRED_SELECTORS: usize = 16;
const MAX_CACHED_PLANS: usize = 1024;
const MAX_CACHED_POLICIES: usize = 200_000;

#[derive(Default)]
pub struct Snapshot {
    pub policies: Arc<PolicySet>,
    /// One route for each of `policies.all()`, in the same order.
    pub routes: Vec<Arc<Route>>,
    /// `--local-allocator`, and a plan with it as the only choice.
    local: Option<(Arc<Route>, Arc<Plan>)>,
    pub queues: Arc<Queues>,
    plans: ArcSwap<PlanCache>,
}

#[derive(Default, Clone)]
struct PlanCache {
    plans: foldhash::HashMap<Arc<[u8]>, Arc<Plan>>,
    policies: usize,
}

/// The plan for one call, with the routes that its choices stand for.
pub struct Planned {
    pub snapshot: Arc<Snapshot>,
    pub plan: Arc<Plan>,
    /// For a request that goes to `--local-allocator` alone, this stands for the plan's only choice.
    pub local: Option<Arc<Route>>,
}

impl Planned {
    pub fn route(&self, choice: &Choice) -> &Arc<Route> {
        (self.local.as_ref()).unwrap_or_else(|| &self.snapshot.routes[choice.policy])
    }
}

/// The policy that `--local-allocator` behaves as.
pub fn local_policy() -> Policy {
    Policy {
        cluster_name: LOCAL_CLUSTER.into(),
        weight: 1,
        ..Policy::default()
    }
}

impl Snapshot {
    /// `routes` has one route for each policy, and then one for `--local-allocator` if that is set.
    pub(super) fn new(policies: Arc<PolicySet>, mut routes: Vec<Arc<Route>>) -> Self {
        let local = routes.split_off(policies.all().len()).pop();
        let local = local.map(|route| (route, Arc::new(Plan::only(local_policy()))));
        Self {
            policies,
            routes,
            local,
            ..Self::default()
        }
    }

    pub(super) fn with_queues(&self, queues: Arc<Queues>) -> Self {
        Self {
            policies: self.policies.clone(),
            routes: self.routes.clone(),
            local: self.local.clone(),
            queues,
            plans: ArcSwap::default(),
        }
    }

    pub fn local_route(&self) -> Option<&Arc<Route>> {
        self.local.as_ref().map(|(route, _)| route)
    }

    /// Where one call may go. A call with placement headers has its plan built anew, and the others
    /// share one for each namespace and policy selector.
    pub(super) fn plan_for(
        self: Arc<Self>,
        request: &Request,
        placement: Option<&Placement>,
    ) -> Result<Planned, Failure> {
        if let Some((route, plan)) = self.local.as_ref().filter(|_| !request.multi_cluster()) {
            // No policy has vouched for this namespace, and it will go into logs and recovery
            // records, so it is checked here.
            if !is_namespace(request.namespace()) {
                return Err(Failure::BadRequest(
                    "the namespace is not a Kubernetes namespace name".into(),
                ));
            }
            let (plan, local) = (plan.clone(), Some(route.in_namespace(request.namespace())));
            return Ok(Planned {
                snapshot: self,
                plan,
                local,
            });
        }
        let mut plan = match placement {
            Some(placement) => Arc::new(self.plan(request, placement)?),
            None => self.cached_plan(request)?,
        };
        if plan.tiers.is_empty() {
            return Err(Failure::NoCluster(plan.why_no_cluster(self.policies.all())));
        }
        if placement.is_some_and(|placement| placement.prefers_selectors) {
            plan = Arc::new(self.by_selector(&plan, request)?);
        }
        Ok(Planned {
            snapshot: self,
            plan,
            local: None,
        })
    }

    fn by_selector(&self, plan: &Plan, request: &Request) -> Result<Plan, Failure> {
        let shares: Vec<_> = request.selectors_that_share().collect();
        if shares.len() > MAX_PREFERRED_SELECTORS {
            return Err(Failure::BadRequest(format!(
                "{PREFER}: a request may have {MAX_PREFERRED_SELECTORS} selectors at most"
            )));
        }
        let may_ask = |policy: usize, at: u8| shares[usize::from(at)] || !self.routes[policy].drain;
        Ok(plan.by_selector(shares.len() as u8, may_ask))
    }

    fn plan(&self, request: &Request, placement: &Placement) -> Result<Plan, Failure> {
        let (namespace, selector) = (request.namespace(), request.policy_selector());
        let mut selected = self.policies.select(namespace, &selector);
        // A policy without endpoints means the local allocator, and is skipped where there is none.
        selected.retain(|&index| {
            self.local.is_some() || !self.policies.all()[index].endpoints.is_empty()
        });
        if selected.is_empty() {
            let labels: Vec<_> = selector
                .iter()
                .map(|(key, value)| format!("{key}={value}"))
                .collect();
            return Err(Failure::NoPolicy {
                namespace: clip(namespace, 253),
                selector: labels.join(","),
                multi_cluster: request.multi_cluster(),
            });
        }
        Ok(Plan::new(
            self.policies.all(),
            &selected,
            placement,
            request.is_backfill(),
        ))
    }

    /// Returns the plan for a call without placement headers. Callers choose the policy selectors,
    /// so the cache is bounded: it keeps only those that match a policy, and is emptied when full.
    fn cached_plan(&self, request: &Request) -> Result<Arc<Plan>, Failure> {
        let namespace = request.namespace().as_bytes();
        let mut key = SmallVec::<[u8; 128]>::new();
        key.push(request.is_backfill().into());
        key.extend_from_slice(&namespace.len().to_ne_bytes());
        key.extend_from_slice(namespace);
        request
            .policy_selector_bytes()
            .for_each(|piece| key.extend_from_slice(piece));
        if let Some(plan) = self.plans.load().plans.get(key.as_slice()) {
            return Ok(plan.clone());
        }

        let plan = Arc::new(self.plan(request, &Placement::default())?);
        let size = plan.choices().count() + plan.left_out.len();
        if key.len() <= MAX_KEY_BYTES {
            self.plans.rcu(|cache| {
                let has_room = cache.plans.len() < MAX_CACHED_PLANS
                    && cache.policies + size <= MAX_CACHED_POLICIES;
                let mut cache = if has_room {
                    PlanCache::clone(cache)
                } else {
                    PlanCache::default()
                };
                cache.plans.insert(key.as_slice().into(), plan.clone());
                cache.policies += size;
                cache
            });
        }
        Ok(plan)
    }
}
