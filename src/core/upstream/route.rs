//! One policy's way into a cluster: whether to try it, and getting a stream on it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use allocgate_api::{Lookup, Stamp, headers};
use futures_util::{FutureExt, future::select_ok};
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};

use super::{AddressReport, Cluster, Lease, address::Address, endpoint::Endpoint};
use crate::routing::{Evidence, Found, Outcome, Standing};

/// Enough to find a cluster again, on any replica and after a reload. Stored in Redis records.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub cluster: String,
    /// The namespace in that cluster.
    pub namespace: String,
    pub endpoints: Vec<String>,
}

impl Place {
    pub fn shares_an_endpoint(&self, other: &Self) -> bool {
        self.endpoints
            .iter()
            .any(|own| other.endpoints.contains(own))
    }
}

#[derive(Clone)]
pub struct Route {
    pub cluster: Arc<Cluster>,
    pub place: Place,
    pub drain: bool,
    pub(super) max_in_flight: Option<u32>,
    /// The namespace of the callers who may use it. Empty: `--local-allocator`, which takes any.
    pub(super) serves: String,
    pub(super) local: bool,
    /// `Err`: why the policy cannot be used, such as a missing secret.
    pub(super) endpoints: Result<Vec<Arc<Endpoint>>, String>,
    pub(super) via: HeaderValue,
}

impl Route {
    pub fn in_namespace(&self, namespace: &str) -> Arc<Self> {
        let mut route = self.clone();
        namespace.clone_into(&mut route.place.namespace);
        Arc::new(route)
    }

    pub fn unusable(&self) -> Option<&str> {
        self.endpoints.as_ref().err().map(String::as_str)
    }

    pub(super) fn endpoints(&self) -> &[Arc<Endpoint>] {
        self.endpoints.as_deref().unwrap_or_default()
    }

    pub fn is_up(&self) -> bool {
        !self.cluster.is_shunned() && self.endpoints().iter().any(|endpoint| endpoint.is_up())
    }

    /// Known to be, which a route that is still connecting is not.
    pub fn is_down(&self) -> bool {
        let now = Instant::now();
        let works = |address: &Address| !address.breaker.is_failing(now);
        self.cluster.is_shunned()
            || !self
                .endpoints()
                .iter()
                .any(|endpoint| endpoint.has_address(works))
    }

    pub fn report(&self) -> Vec<AddressReport> {
        self.endpoints()
            .iter()
            .flat_map(|endpoint| endpoint.report())
            .collect()
    }

    /// Why [`standing`](Self::standing) is `Down`.
    pub fn why_down(&self) -> String {
        let from_check = || {
            self.report()
                .into_iter()
                .filter(|report| report.down)
                .find_map(|report| report.last_error)
        };
        let from_call = || self.cluster.last_error().map(|(_, error)| error);
        let why = self
            .unusable()
            .map(str::to_owned)
            .or_else(from_check)
            .or_else(from_call);
        why.unwrap_or_default()
    }

    /// `Ready` may use up a breaker's trial, so the caller must go on to try the route.
    pub fn standing(&self, now: Instant, recently_empty: impl FnOnce() -> bool) -> Standing {
        let any = |usable: &dyn Fn(&Address) -> bool| {
            self.endpoints()
                .iter()
                .any(|endpoint| endpoint.has_address(usable))
        };
        let admits = any(&|address| address.breaker.would_admit(now));
        if !admits && !any(&|_| true) {
            return Standing::Down;
        }
        if !admits || !self.cluster.breaker.would_admit(now) {
            // A quick failure costs little, so that cluster still gets the last word.
            return if self.cluster.is_hanging() {
                Standing::Down
            } else {
                Standing::Later
            };
        }
        if self.is_crowded() {
            return Standing::Crowded;
        }
        if recently_empty() || !self.cluster.breaker.admit(now) {
            return Standing::Later;
        }
        Standing::Ready
    }

    fn is_crowded(&self) -> bool {
        self.max_in_flight
            .is_some_and(|limit| !self.cluster.has_seat(limit))
    }

    /// A stream on an open link to a healthy address, if that takes no waiting.
    pub fn lease_now(&self, now: Instant) -> Option<Lease> {
        let seat = match self.max_in_flight {
            Some(limit) => Some(self.cluster.take_seat(limit)?),
            None => None,
        };
        self.reserve(|address| address.breaker.admit(now))
            .map(|lease| lease.seated(seat))
    }

    /// A stream, after waiting for a seat and connecting if need be. Sends nothing, so it is
    /// safe to drop.
    pub async fn lease(self: Arc<Self>, by: Instant) -> Result<Lease, Outcome> {
        // Its own statement, so that a seat that it held is free again before we look.
        let leased = tokio::time::timeout_at(by.into(), self.wait_for_lease()).await;
        let error = match leased {
            Ok(Ok(lease)) => return Ok(lease),
            Ok(Err(error)) => error,
            Err(_) if self.is_crowded() => return Err(Outcome::Crowded),
            Err(_) => "no connection in time".into(),
        };
        // One policy's missing secret is no fault of the cluster's.
        if self.unusable().is_none() {
            self.cluster.note_error(&error);
        }
        Err(Outcome::Unreachable(error))
    }

    async fn wait_for_lease(&self) -> Result<Lease, String> {
        let seat = match self.max_in_flight {
            Some(limit) => Some(self.cluster.wait_for_seat(limit).await),
            None => None,
        };
        let lease = match self.reserve(|address| address.breaker.admit(Instant::now())) {
            Some(lease) => lease,
            None => self.connect().await?,
        };
        Ok(lease.seated(seat))
    }

    fn reserve(&self, admits: impl Fn(&Address) -> bool) -> Option<Lease> {
        let endpoints = self.endpoints();
        endpoints.iter().for_each(Endpoint::touch);
        from_a_random_start(endpoints).find_map(|endpoint| {
            from_a_random_start(&endpoint.addresses.load())
                .filter(|address| !address.is_down() && admits(address))
                .find_map(|address| Some(Lease::new(address, address.reserve()?)))
        })
    }

    /// Races the addresses, so that a silent one holds nothing up. Uses up no breaker's trial:
    /// lookups come this way, and only an attempt can close a breaker.
    async fn connect(&self) -> Result<Lease, String> {
        let endpoints = self.endpoints.as_ref().map_err(String::clone)?;
        if let Some(lease) = self.reserve(|address| !address.breaker.is_open()) {
            return Ok(lease);
        }
        let by_preference: [fn(&Address) -> bool; 2] = [
            |address| !address.is_down() && !address.breaker.is_open(),
            |address| !address.is_down(),
        ];
        let wanted = by_preference
            .into_iter()
            .find(|wanted| {
                endpoints
                    .iter()
                    .any(|endpoint| endpoint.has_address(wanted))
            })
            .unwrap_or(|_| true);
        let connect = async |endpoint: &Arc<Endpoint>| {
            let addresses = endpoint.resolve().await?;
            let addresses = from_a_random_start(&addresses).filter(|address| wanted(address));
            first_to_connect(
                addresses
                    .map(|address| async move {
                        let label = &address.dialer.label;
                        let reserved = address
                            .connect()
                            .await
                            .map_err(|error| format!("{label}: {error}"))?;
                        Ok(Lease::new(address, reserved))
                    })
                    .collect(),
            )
            .await
        };
        first_to_connect(from_a_random_start(endpoints).map(connect).collect()).await
    }

    /// Asks for the server that carries `stamp`. It is no attempt: no breaker or metric sees it.
    pub async fn look_up(&self, stamp: Stamp, lookup: Lookup, timeout: Duration) -> Found {
        self.ask(stamp, lookup, timeout).await.into()
    }

    /// [`Self::look_up`], for a caller who tells contention from a miss.
    pub async fn ask(&self, stamp: Stamp, lookup: Lookup, timeout: Duration) -> Outcome {
        let ask = async {
            let lease = self.connect().await.map_err(Outcome::Unreachable)?;
            let headers = HeaderMap::from_iter([(headers::VIA.clone(), self.via.clone())]);
            let mut sent = lease.send(headers, lookup.frame(&self.place.namespace, stamp))?;
            Ok(sent.outcome_unjudged(self).await)
        };
        match tokio::time::timeout(timeout, ask).await {
            Ok(Ok(outcome) | Err(outcome)) => outcome,
            Err(_) => Outcome::Unknown(Evidence::Silence, "no answer in time".into()),
        }
    }
}

/// Spreads load without a counter that every core would have to share.
fn from_a_random_start<T>(items: &[T]) -> impl Iterator<Item = &T> {
    let start = if items.len() > 1 {
        fastrand::usize(..items.len())
    } else {
        0
    };
    items[start..].iter().chain(&items[..start])
}

async fn first_to_connect(
    tries: Vec<impl Future<Output = Result<Lease, String>> + Send>,
) -> Result<Lease, String> {
    if tries.is_empty() {
        return Err("every address is down".into());
    }
    Ok(select_ok(tries.into_iter().map(FutureExt::boxed)).await?.0)
}
