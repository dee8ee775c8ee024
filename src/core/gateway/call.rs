//! What every part of a call shares: who is calling, for what, and under which key.

use std::{sync::Arc, time::Instant};

use allocgate_api::{Handle, Origin, Request};
use allocgate_config::auth::Principal;
use allocgate_telemetry::{CallTrace, Protocol};
use http::{HeaderMap, HeaderValue};

use super::{Gateway, turns::Turn};
use crate::{
    idempotency::Claim,
    recovery::Doubt,
    upstream::{Place, Route},
};

pub struct Call<'c, C> {
    pub gateway: &'c Gateway,
    pub caller: &'c mut C,
    pub protocol: Protocol,
    pub arrived: Instant,
    pub headers: &'c HeaderMap,
    pub principal: &'c Principal,
    /// `None` if it could not be read.
    pub request: Option<&'c Request>,
    pub trace: Option<Box<CallTrace>>,
    pub request_id: HeaderValue,
    pub key: Option<Box<Key>>,
    pub join: Option<Box<Join>>,
}

/// The one server that a join goes to.
pub struct Join {
    pub handle: Handle,
    pub route: Arc<Route>,
    pub turn: Turn,
    /// The attempts that found no server so far.
    pub missed: usize,
}

/// An idempotency key that the call holds.
pub struct Key {
    pub claim: Claim,
    /// Names it among this replica's [`Retries`](super::retries::Retries).
    pub id: u64,
    /// Equal for calls that would get the same answer from the clusters.
    pub question: u64,
}

impl<C> Call<'_, C> {
    /// Attempts of earlier calls under the same key, whose servers must be looked for first.
    pub fn earlier_attempts(&self) -> impl Iterator<Item = &Doubt> {
        // A join is not sent before they are settled, so one that has missed is done with them.
        let is_done = self.join.as_ref().is_some_and(|join| join.missed > 0);
        let earlier = self.key.iter().flat_map(|key| key.claim.earlier());
        earlier.filter(move |doubt| !doubt.cleared && !is_done)
    }

    /// The handle that an attempt at this place would hand over with its server. One that
    /// `shares` may land on another caller's match, and has none.
    pub fn handle_at(&self, place: &Place, request: &Request, shares: bool) -> Option<Handle> {
        if let Some(join) = &self.join {
            return Some(join.handle.clone());
        }
        (self.gateway.settings.rules.stamped && !shares).then(|| {
            Handle::new(Origin {
                namespace: request.namespace(),
                cluster: &place.cluster,
                cluster_namespace: &place.namespace,
                endpoints: &place.endpoints,
                key: self.key.as_ref().map(|key| key.claim.id.as_str()),
            })
        })
    }
}
