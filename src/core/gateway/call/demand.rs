//! Tells scaling of a call: which clusters it could use, whether it waits, and how it ends.

use std::time::Duration;

use allocgate_api::{Failure, Request};
use allocgate_scaling::{Counted, End, FLEET_LABEL, Kind};
use tokio::time::{Instant, sleep};

use super::{Call, Served};
use crate::{
    gateway::snapshot::Planned,
    routing::{Placement, Plan},
};

/// It does nothing without `--scaling-port`.
pub struct Demand<'c> {
    call: &'c Call<'c>,
    counted: Option<Box<Counted<'c>>>,
}

impl<'c> Demand<'c> {
    pub fn of(call: &'c Call<'c>) -> Self {
        Self {
            call,
            counted: None,
        }
    }

    /// Counts the call for this request and these clusters. A reload can give a waiting call others.
    pub fn follow(&mut self, routed: Option<(&Request, &Planned)>) {
        let Some(scaling) = &self.call.gateway.scaling else {
            return;
        };
        match (
            routed.and_then(|(request, planned)| self.kind(request, planned)),
            &mut self.counted,
        ) {
            (None, _) => self.end_as(End::Withdrawn),
            (Some(kind), Some(counted)) => counted.follow(kind),
            (Some(kind), None) => {
                let Call {
                    options, envelope, ..
                } = self.call;
                let key = options.key.map(|key| (envelope.principal.key_scope(), key));
                let key = (key.as_ref()).map(|(scope, key)| (scope.as_str(), key.as_bytes()));
                self.counted = Some(Box::new(scaling.count(kind, key)));
            }
        }
    }

    pub fn waits(&mut self) {
        if let Some(counted) = &mut self.counted {
            counted.waits();
        }
    }

    /// Slows down a caller that retries in a quick loop, by up to half a second.
    pub async fn hold_refusal(&self, failure: &Failure) {
        let (Some(counted), Failure::NoServer | Failure::Unavailable(_)) = (&self.counted, failure)
        else {
            return;
        };
        // The refusal must still reach the caller in time, or it would look like an unknown outcome.
        let longest = (self.call.options.deadline - Instant::now()) / 2;
        let hold = counted.hold_for_refusal(self.call.request).min(longest);
        if !hold.is_zero() {
            Box::pin(sleep(hold)).await;
        }
    }

    pub fn end(&mut self, result: &Result<Served, Failure>) {
        match result {
            _ if self.counted.is_none() => {}
            Ok(served) => {
                let metadata = served.server().decoded().metadata.unwrap_or_default();
                self.end_as(End::Served {
                    cluster: &served.route().cluster.name,
                    fleet: metadata.labels.get(FLEET_LABEL).map_or("", String::as_str),
                });
            }
            // More servers would not help these calls.
            Err(Failure::Invalid(_) | Failure::PartyWasCut(_) | Failure::Cancelled) => {
                self.end_as(End::Withdrawn)
            }
            Err(_) => self.end_as(End::Unserved),
        }
    }

    fn end_as(&mut self, end: End<'_>) {
        if let Some(mut counted) = self.counted.take() {
            counted.end(end);
        }
    }

    fn kind(&self, request: &Request, planned: &Planned) -> Option<Kind> {
        let policies = planned.snapshot.policies.all();
        // Only a policy without endpoints gives the local allocator a name that fleets report under.
        let local = planned.local.as_ref().map(|route| {
            let home = policies.iter().position(|policy| {
                policy.endpoints.is_empty() && policy.target_namespace == route.place.namespace
            });
            Plan::new(policies, home.as_slice(), &Placement::default(), false)
        });
        let Call {
            options, envelope, ..
        } = self.call;
        let patience = options
            .wait
            .map_or(Duration::ZERO, |wait| wait.until - envelope.arrived);
        let plan = local.as_ref().unwrap_or(&planned.plan);
        Kind::of(
            plan,
            policies,
            request.decoded_selectors(),
            || request.decoded(),
            patience,
        )
    }
}
