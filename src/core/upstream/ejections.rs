//! An address that answers a route with errors is *ejected*: for a while, that route uses only its
//! other addresses, as long as one of them works.
//!
//! A breaker is not enough for that. It serves every namespace, while an agent can refuse just one.
//! It does not see lookups, and each of its frequent trials can cost a player a call. Slowness ejects
//! nothing, because moving all the load to the other addresses would make them slow too.

use std::{sync::Arc, time::Duration};

use allocgate_telemetry::LogLimit;
use arc_swap::ArcSwap;
use tokio::time::Instant;

use super::{AddressHistory, Allocator, Route};

/// The time doubles whenever an address fails again after it has come back.
const FIRST_EJECTION: Duration = Duration::from_secs(3);
const LONGEST_EJECTION: Duration = Duration::from_secs(30);
/// An address that has been back for this long starts afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);

static LOG: LogLimit = LogLimit::new();

#[derive(Default)]
pub(super) struct Ejections(ArcSwap<Vec<Ejection>>);

#[derive(Clone)]
struct Ejection {
    address: Arc<AddressHistory>,
    length: Duration,
    until: Instant,
}

impl Route {
    pub(super) fn eject(&self, address: &Arc<AddressHistory>, error: &str) {
        let is_news = !(self.ejections.current().iter()).any(|it| Arc::ptr_eq(it, address));
        self.ejections.eject(address);
        if is_news
            && self.without_ejected().is_some()
            && let Some(suppressed) = LOG.allow()
        {
            let (cluster, namespace) = (&self.place.cluster, &self.place.namespace);
            let endpoint = &address.endpoint;
            tracing::warn!(
                cluster,
                namespace,
                endpoint,
                error,
                suppressed,
                "ejected an address"
            );
        }
    }

    /// `None` if no address is ejected, or no other works.
    pub(super) fn without_ejected(&self) -> Option<Arc<dyn Allocator>> {
        let ejected = Some(self.ejections.current()).filter(|all| !all.is_empty())?;
        self.allocator.as_ref().ok()?.without(ejected)
    }
}

impl Ejections {
    fn eject(&self, address: &Arc<AddressHistory>) {
        let now = Instant::now();
        self.0.rcu(|all| {
            let recent = all.iter().filter(|it| now < it.until + FORGIVEN_AFTER);
            let (own, mut all): (Vec<_>, Vec<_>) =
                (recent.cloned()).partition(|it| Arc::ptr_eq(&it.address, address));
            let for_time = |length| Ejection {
                address: address.clone(),
                length,
                until: now + length,
            };
            all.push(match own.first() {
                None => for_time(FIRST_EJECTION),
                // Requests that were already on their way show nothing new.
                Some(running) if now < running.until => running.clone(),
                Some(ended) => for_time(LONGEST_EJECTION.min(2 * ended.length)),
            });
            all
        });
    }

    fn current(&self) -> Vec<Arc<AddressHistory>> {
        let all = self.0.load();
        let running = all.iter().filter(|it| Instant::now() < it.until);
        Vec::from_iter(running.map(|it| it.address.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_address_stays_out_longer_each_time_until_it_has_worked_for_a_minute() {
        let (ejections, address) = (Ejections::default(), AddressHistory::new("eu:443"));
        let seconds_out = async || {
            let began = Instant::now();
            ejections.eject(&address);
            while !ejections.current().is_empty() {
                ejections.eject(&address);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            began.elapsed().as_secs()
        };
        for expected in [3, 6, 12, 24, 30, 30] {
            assert_eq!(seconds_out().await, expected);
        }
        tokio::time::sleep(FORGIVEN_AFTER).await;
        assert_eq!(seconds_out().await, 3);
    }
}
