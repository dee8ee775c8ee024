//! Gives scaling its view of the call path: a call's plan, a route's health and the other replicas.

use std::time::Duration;

use allocgate_scaling::{CallPlan, Candidate, Peers, Reachable};

use crate::{routing::Plan, store::roster::Roster, upstream::Route};

impl CallPlan for Plan {
    fn candidates(&self) -> impl Iterator<Item = Candidate> {
        self.choices().map(|choice| Candidate {
            policy: choice.policy,
            tier: choice.tier,
            weight: choice.weight,
            within_cap_after: choice.within_cap_after,
            by_selector: choice.selector.is_some(),
        })
    }
}

impl Reachable for Route {
    fn is_up(&self) -> bool {
        Route::is_up(self)
    }
}

impl Peers for Roster {
    async fn exchange(&self, own: Vec<u8>) -> Option<Vec<(Duration, Vec<u8>)>> {
        let others = self.exchange_bytes(own).await.ok()?.into_iter();
        Some(others.map(|posted| (posted.age, posted.document)).collect())
    }
}
