//! One `host:port` with one set of credentials: its addresses, and the task that watches them.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use allocgate_api::{GRPC_PATH, SERVERS_PATH};
use allocgate_config::policy;
use allocgate_net::tls::ClientTls;
use allocgate_telemetry::LogLimit;
use arc_swap::ArcSwap;
use futures_util::future::join_all;
use http::Uri;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    address::{Address, Dialer},
    health,
};
use crate::upstream::{AddressReport, Health};

const CHECK_INTERVAL_MS: std::ops::Range<u64> = 900..1100;
/// A closed link is replaced at once, but not faster than this.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RESOLVE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 32;

static RESOLVE_LOG: LogLimit = LogLimit::new();

/// How many health checks without a call an endpoint stays connected for.
#[derive(Debug, Clone, Copy)]
#[repr(u32)]
pub enum Keep {
    /// No policy names it any more.
    Retired = 2,
    /// There are too many endpoints to keep all connected, so this one connects on its first call.
    OnDemand = 300,
    Warm = u32::MAX,
}

pub struct Endpoint {
    target: policy::Endpoint,
    pub dialer: Arc<Dialer>,
    pub addresses: ArcSwap<Vec<Arc<Address>>>,
    /// When the name was last resolved. Held while resolving, so that calls share one query.
    resolved_at: tokio::sync::Mutex<Option<Instant>>,
    resolve_error: Mutex<Option<String>>,
    watched: AtomicBool,
    idle_rounds: AtomicU32,
    keep_rounds: AtomicU32,
}

impl Endpoint {
    pub fn new(
        target: &policy::Endpoint,
        server_name: Option<&str>,
        tls: Arc<ClientTls>,
        timeout: Duration,
        tls_refusals: IntCounterVec,
    ) -> Arc<Self> {
        let server_name = server_name.unwrap_or(&target.host).to_owned();
        let authority = policy::Endpoint {
            host: server_name.clone(),
            port: target.port,
        };
        // The default URI is never used: a name that is not valid in a URI fails its TLS handshake
        // first, with a message that says so.
        let uri = |path| Uri::try_from(format!("https://{authority}{path}")).unwrap_or_default();
        let dialer = Dialer {
            label: target.to_string(),
            allocate_uri: uri(GRPC_PATH),
            servers_uri: uri(SERVERS_PATH),
            health_uri: uri("/grpc.health.v1.Health/Check"),
            server_name,
            tls,
            timeout,
            tls_refusals,
            link_closed: Arc::default(),
        };
        Arc::new(Self {
            target: target.clone(),
            dialer: Arc::new(dialer),
            addresses: ArcSwap::default(),
            resolved_at: tokio::sync::Mutex::default(),
            resolve_error: Mutex::default(),
            watched: AtomicBool::new(false),
            idle_rounds: AtomicU32::new(0),
            keep_rounds: AtomicU32::new(Keep::Retired as u32),
        })
    }

    pub fn keep(self: &Arc<Self>, keep: Keep) {
        self.keep_rounds.store(keep as u32, Relaxed);
        if matches!(keep, Keep::Warm) {
            self.touch();
        }
    }

    /// Notes a use, and starts the watcher if it is not running.
    pub fn touch(self: &Arc<Self>) {
        // Reading first keeps a busy endpoint's cache line shared between cores.
        if self.idle_rounds.load(Relaxed) != 0 {
            self.idle_rounds.store(0, Relaxed);
        }
        if !self.watched.load(Relaxed) && !self.watched.swap(true, Relaxed) {
            tokio::spawn(self.clone().watch());
        }
    }

    /// Whether `usable` holds for an address that is not down. An endpoint that has not been
    /// tried yet counts as usable.
    pub fn has_address(&self, usable: impl Fn(&Address) -> bool) -> bool {
        let addresses = self.addresses.load();
        if addresses.is_empty() {
            return self.resolve_error.lock().is_none();
        }
        addresses
            .iter()
            .any(|address| !address.is_down() && usable(address))
    }

    /// An endpoint is as healthy as its best address.
    pub fn health(&self, now: Instant) -> Health {
        let addresses = self.addresses.load();
        let each = addresses.iter().map(|address| match address.is_down() {
            true => Health::Down,
            false => Health::of(&address.history.breaker, now),
        });
        each.min()
            .unwrap_or_else(|| match *self.resolve_error.lock() {
                Some(_) => Health::Down,
                None => Health::Working,
            })
    }

    /// An endpoint that connects only on demand counts as connected until it has been tried.
    pub fn is_connected(&self) -> bool {
        let has_link = |address: &Arc<Address>| !address.is_down() && !address.links().is_empty();
        !self.watched.load(Relaxed) || self.addresses.load().iter().any(has_link)
    }

    pub fn report(&self) -> Vec<AddressReport> {
        let resolve_error = self.resolve_error.lock().clone();
        let unresolved = AddressReport {
            endpoint: self.dialer.label.clone(),
            address: None,
            down: resolve_error.is_some(),
            breaker_open: false,
            agent: false,
            connections: 0,
            last_error: resolve_error,
        };
        let addresses = self.addresses.load();
        if addresses.is_empty() {
            return vec![unresolved];
        }
        let report = |address: &Arc<Address>| AddressReport {
            address: Some(address.socket),
            down: address.is_down(),
            breaker_open: address.history.breaker.is_failing(Instant::now()),
            agent: *address.is_agent.lock() == Some(true),
            connections: address.links().len(),
            last_error: address.last_error(),
            ..unresolved.clone()
        };
        addresses.iter().map(report).collect()
    }

    /// The addresses, asking DNS if there are none yet.
    pub async fn resolve(&self) -> Result<Arc<Vec<Arc<Address>>>, String> {
        if self.addresses.load().is_empty() {
            self.refresh(MIN_CHECK_INTERVAL).await;
        }
        let addresses = self.addresses.load_full();
        if addresses.is_empty() {
            return Err(self
                .resolve_error
                .lock()
                .clone()
                .unwrap_or("the name is not resolved yet".into()));
        }
        Ok(addresses)
    }

    /// Asks DNS unless the last answer is younger than `max_age`. A failure keeps the old addresses.
    async fn refresh(&self, max_age: Duration) {
        let mut resolved_at = self.resolved_at.lock().await;
        if resolved_at.is_some_and(|at| at.elapsed() < max_age) {
            return;
        }
        let query = tokio::net::lookup_host((self.target.host.as_str(), self.target.port));
        let answer = timeout(self.dialer.timeout, query)
            .await
            .map_err(std::io::Error::from);
        *resolved_at = Some(Instant::now());
        match answer.flatten() {
            Ok(sockets) => {
                self.set_addresses(sockets.collect());
                *self.resolve_error.lock() = None;
            }
            Err(error) => {
                let error = format!("the name does not resolve: {error}");
                let is_news = self.resolve_error.lock().replace(error.clone()).is_none();
                if is_news && let Some(suppressed) = RESOLVE_LOG.allow() {
                    tracing::warn!(
                        endpoint = self.dialer.label,
                        error,
                        suppressed,
                        "DNS lookup failed"
                    );
                }
            }
        }
    }

    /// An address that stays keeps its links and its health.
    fn set_addresses(&self, sockets: BTreeSet<SocketAddr>) {
        let known = self.addresses.load();
        let addresses = sockets.into_iter().take(MAX_ADDRESSES).map(|socket| {
            let kept = known
                .iter()
                .find(|address| address.socket == socket)
                .cloned();
            kept.unwrap_or_else(|| Address::new(socket, self.dialer.clone()))
        });
        self.addresses.store(Arc::new(addresses.collect()));
    }

    /// Ends when the endpoint has been idle for as long as it is kept.
    async fn watch(self: Arc<Self>) {
        while self.idle_rounds.fetch_add(1, Relaxed) <= self.keep_rounds.load(Relaxed) {
            let started = Instant::now();
            let addresses = self.resolve().await.unwrap_or_default();
            let max_age = if addresses.iter().all(|address| address.is_down()) {
                Duration::from_millis(CHECK_INTERVAL_MS.start)
            } else {
                RESOLVE_INTERVAL
            };
            tokio::join!(
                join_all(addresses.iter().map(health::check)),
                self.refresh(max_age)
            );
            let next = started + Duration::from_millis(fastrand::u64(CHECK_INTERVAL_MS));
            if timeout_at(next, self.dialer.link_closed.notified())
                .await
                .is_ok()
            {
                sleep_until(started + MIN_CHECK_INTERVAL).await;
            }
        }
        // Without checks the addresses and their health would go stale, so they are forgotten.
        // Streams in flight keep their own links alive.
        let mut resolved_at = self.resolved_at.lock().await;
        (*resolved_at, *self.resolve_error.lock()) = (None, None);
        self.addresses.store(Arc::default());
        self.watched.store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use allocgate_net::tls::dev::Authority;
    use allocgate_telemetry::Metrics;

    #[test]
    fn a_new_dns_answer_keeps_the_state_of_addresses_that_stay() {
        let tls =
            Arc::new(ClientTls::new(None, &[Authority::new("ca").cert_pem().as_bytes()]).unwrap());
        let refusals = Metrics::new().tls_refusals().clone();
        let endpoint = Endpoint::new(
            &"localhost:1".parse().unwrap(),
            None,
            tls,
            Duration::ZERO,
            refusals,
        );
        let socket = |last| SocketAddr::from(([127, 0, 0, last], 1));
        endpoint.set_addresses([socket(1), socket(2)].into());
        endpoint.addresses.load()[1].mark_down("refused");
        endpoint.set_addresses([socket(2), socket(3)].into());
        let seen: Vec<_> = endpoint
            .report()
            .iter()
            .map(|report| (report.address.unwrap(), report.down))
            .collect();
        assert_eq!(seen, [(socket(2), true), (socket(3), false)]);
    }
}
