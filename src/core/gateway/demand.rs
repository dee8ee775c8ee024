//! Keeps a call's entry in the scaling ledger in step with its plan and its fate.

use std::{sync::Arc, time::Duration};

use allocgate_api::Request;
use allocgate_scaling::{Counted, End, Kind, Scaling};

use super::course::Planned;
use crate::routing::{Placement, Plan};

pub struct Demand<'d> {
    scaling: &'d Scaling,
    request: &'d Request,
    /// The caller's scope and its idempotency key.
    key: Option<(String, &'d [u8])>,
    /// How long the call would wait.
    patience: Duration,
    plan: Option<Arc<Plan>>,
    counted: Option<(Kind, Counted<'d>)>,
}

impl<'d> Demand<'d> {
    pub fn new(
        scaling: &'d Scaling,
        request: &'d Request,
        key: Option<(String, &'d [u8])>,
        patience: Duration,
    ) -> Self {
        Self {
            scaling,
            request,
            key,
            patience,
            plan: None,
            counted: None,
        }
    }

    /// A reload can give a waiting call other clusters.
    pub fn follow(&mut self, planned: Option<&Planned>, is_waiting: bool) {
        let plan = planned.map(|planned| &planned.plan);
        if plan.map(Arc::as_ptr) != self.plan.as_ref().map(Arc::as_ptr) {
            self.plan = plan.cloned();
            let kind = planned.and_then(|planned| self.kind(planned));
            if kind.as_ref() != self.counted.as_ref().map(|(kind, _)| kind) {
                self.end(End::Withdrawn);
                let key = self.key.as_ref().map(|(scope, key)| (&**scope, *key));
                self.counted = kind.map(|kind| (kind.clone(), self.scaling.count(kind, key)));
            }
        }
        if let Some((_, counted)) = self.counted.as_mut().filter(|_| is_waiting) {
            counted.waits();
        }
    }

    pub fn end(&mut self, end: End<'_>) {
        if let Some((_, mut counted)) = self.counted.take() {
            counted.end(end);
        }
    }

    fn kind(&self, planned: &Planned) -> Option<Kind> {
        let policies = planned.snapshot.policies.all();
        // Only a policy without endpoints gives the local allocator a name that fleets report under.
        let local = planned.local.as_ref().map(|route| {
            let mut policies_here = policies.iter();
            let home = policies_here.position(|policy| {
                policy.endpoints.is_empty() && policy.target_namespace == route.place.namespace
            });
            Plan::new(policies, home.as_slice(), &Placement::default(), false)
        });
        let plan = local.as_ref().unwrap_or(&planned.plan);
        Kind::of(
            plan,
            policies,
            self.request.decoded_selectors(),
            self.patience,
        )
    }
}
