//! Who may call, how often, and how many calls the gateway holds at once.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use allocgate_api::{Failure, Operation, Request};
use allocgate_config::auth::{
    Client, ClientCertificate, Clients, Denial, IssuerMetrics, IssuerReport, Principal,
};
use allocgate_telemetry::{LogLimit, label_enum, register};
use arc_swap::ArcSwapOption;
use http::HeaderMap;
use prometheus::{IntCounterVec, Opts, PullingGauge, Registry};

use super::Gateway;

const RETRY_WHEN_FULL: Duration = Duration::from_secs(1);
/// The part of a shared limit that is kept for callers below their even share of it.
const RESERVE_DIVISOR: usize = 5;

static REFUSAL_LOG: LogLimit = LogLimit::new();

label_enum! {
    Refusal {
        Unauthenticated = "unauthenticated",
        Forbidden = "forbidden",
        OverRate = "over_rate",
        Overloaded = "overloaded",
    }
}

pub struct Admission {
    max_in_flight: usize,
    in_flight: Arc<AtomicUsize>,
    /// `None` without a clients file.
    clients: Arc<ArcSwapOption<Clients>>,
    refusals: IntCounterVec,
}

/// A call's place among those in flight.
pub struct Permit<'a> {
    admission: &'a Admission,
    client: Option<Arc<Client>>,
    /// How many clients share the gateway.
    clients: usize,
}

impl Gateway {
    pub fn publish_clients(&self, clients: Arc<Clients>) {
        self.admission.set_clients(clients);
    }

    /// Counts a request that the edge refused for lack of memory, before it came to admission.
    pub fn count_overload(&self, principal: &Principal) {
        let client = principal.client().map(|(client, _)| &**client);
        self.admission.count(client, Refusal::Overloaded);
    }

    pub fn issuers(&self) -> Vec<IssuerReport> {
        issuers(&self.admission.clients)
    }

    /// Finds out who a request is from, by its certificate and headers, so that a stranger's body
    /// need not be read. A refusal is counted and logged here.
    pub async fn identify(
        &self,
        address: SocketAddr,
        certificate: &Arc<ClientCertificate>,
        headers: &HeaderMap,
        operation: Option<Operation>,
    ) -> Principal {
        let clients = self.admission.clients.load();
        let principal = Principal::identify(
            address,
            certificate.clone(),
            headers,
            operation,
            clients.as_deref(),
        )
        .await;
        if let Some(denial) = principal.denial() {
            let reason = match denial {
                Denial::Unproven { .. } => Refusal::Unauthenticated.as_str(),
                Denial::Stranger { .. } => Refusal::Forbidden.as_str(),
            };
            let refusals = &self.admission.refusals;
            refusals.with_label_values(&["", reason]).inc();
            denial.log(reason, address, certificate.peer.load().as_deref());
        }
        principal
    }
}

fn issuers(clients: &ArcSwapOption<Clients>) -> Vec<IssuerReport> {
    let clients = clients.load();
    clients
        .iter()
        .flat_map(|all| all.tokens.issuers())
        .collect()
}

impl Admission {
    pub fn new(max_in_flight: usize, registry: &Registry) -> Self {
        let in_flight = Arc::new(AtomicUsize::new(0));
        let count = in_flight.clone();
        let read = Box::new(move || count.load(Relaxed) as f64);
        register(
            registry,
            PullingGauge::new(
                "allocgate_in_flight",
                "Calls that count toward --max-in-flight.",
                read,
            ),
        );
        let refusals = Opts::new(
            "allocgate_client_refusals_total",
            "Calls refused before routing, by caller and reason.",
        );
        let refusals = register(
            registry,
            IntCounterVec::new(refusals, &["client", "reason"]),
        );
        for reason in Refusal::ALL {
            refusals.with_label_values(&["", reason.as_str()]);
        }
        let clients = Arc::new(ArcSwapOption::empty());
        let scraped = clients.clone();
        registry
            .register(Box::new(IssuerMetrics::new(move || issuers(&scraped))))
            .expect("metric names used once");
        Self {
            max_in_flight,
            in_flight,
            clients,
            refusals,
        }
    }

    fn set_clients(&self, clients: Arc<Clients>) {
        let previous = self.clients.swap(Some(clients.clone()));
        let names: foldhash::HashSet<_> =
            clients.all().iter().map(|client| client.name()).collect();
        let previous = previous.iter().flat_map(|previous| previous.all());
        for gone in previous.filter(|client| !names.contains(client.name())) {
            for reason in Refusal::ALL {
                let _ = self
                    .refusals
                    .remove_label_values(&[gone.name(), reason.as_str()]);
            }
        }
        for name in names {
            // An unauthenticated caller has no name, so no client gets a series for that reason.
            for reason in Refusal::ALL
                .into_iter()
                .filter(|reason| *reason != Refusal::Unauthenticated)
            {
                self.refusals.with_label_values(&[name, reason.as_str()]);
            }
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    pub fn admit(&self, principal: &Principal, request: &Request) -> Result<Permit<'_>, Failure> {
        self.admit_to(principal, Some(request.namespace()))
    }

    /// Checks the caller's right to the namespace, and counts the call against the caller's rate
    /// and against `--max-in-flight`.
    pub fn admit_to(
        &self,
        principal: &Principal,
        namespace: Option<&str>,
    ) -> Result<Permit<'_>, Failure> {
        principal.check()?;
        let (client, clients) = principal.client().unzip();
        if let Some(client) = client {
            self.authorize(client, principal.operation, namespace)?;
        }
        // The caller was identified before its body came, and may have lost its rights since.
        self.recheck(principal, namespace)?;
        let permit = Permit {
            client: client.cloned(),
            clients: clients.unwrap_or(1),
            admission: self,
        };
        let others = self.in_flight.fetch_add(1, Relaxed);
        if let Some(client) = &permit.client {
            client.in_flight.fetch_add(1, Relaxed);
        }
        if others >= permit.part_of(self.max_in_flight) {
            self.count(permit.client.as_deref(), Refusal::Overloaded);
            let reason = "the gateway has too many calls in flight".into();
            return Err(Failure::Busy {
                reason,
                retry_after: RETRY_WHEN_FULL,
            });
        }
        Ok(permit)
    }

    /// Judges a running call as a new one would be, without taking from its rate. With no
    /// namespace, the right to any one will do.
    pub fn recheck(&self, principal: &Principal, namespace: Option<&str>) -> Result<(), Failure> {
        // Without a clients file, there is none to load.
        let clients = principal.client().map(|_| self.clients.load());
        principal.recheck(clients.as_ref().and_then(|all| all.as_deref()), namespace)
    }

    fn authorize(
        &self,
        client: &Client,
        operation: Option<Operation>,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        let name = client.name();
        if let Err(failure) = client.check_right(operation, namespace) {
            self.count(Some(client), Refusal::Forbidden);
            return Err(failure);
        }
        if let Err(retry_after) = client.admit() {
            self.count(Some(client), Refusal::OverRate);
            let reason = format!("caller {name:?} is over its request rate");
            return Err(Failure::Busy {
                reason,
                retry_after,
            });
        }
        Ok(())
    }

    fn count(&self, client: Option<&Client>, reason: Refusal) {
        let (client, reason) = (client.map_or("", Client::name), reason.as_str());
        self.refusals.with_label_values(&[client, reason]).inc();
        if let Some(suppressed) = REFUSAL_LOG.allow() {
            tracing::warn!(client, reason, suppressed, "call refused");
        }
    }
}

impl Permit<'_> {
    /// How much of a shared limit may be in use before this caller is turned away.
    pub fn part_of(&self, limit: usize) -> usize {
        let Some(client) = &self.client else {
            return limit;
        };
        let even_share = (limit / self.clients).max(1);
        if self.clients == 1 || client.in_flight.load(Relaxed) <= even_share {
            limit
        } else {
            limit - limit / RESERVE_DIVISOR
        }
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.admission.in_flight.fetch_sub(1, Relaxed);
        if let Some(client) = &self.client {
            client.in_flight.fetch_sub(1, Relaxed);
        }
    }
}
