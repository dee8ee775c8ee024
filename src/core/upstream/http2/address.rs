//! One IP address of an endpoint: its links and its health.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use allocgate_net::tls::{ClientTls, RefusalCause};
use allocgate_telemetry::LogLimit;
use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all, select_ok},
};
use h2::client::SendRequest;
use http::Uri;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use super::link::{DialError, Link, Slot};
use crate::upstream::AddressHistory;

const MAX_LINKS: usize = 256;
const MAX_DIALS_AT_ONCE: usize = 8;
/// A thread that has sent this many calls over another's link gets its own.
const BORROWS_BEFORE_OWN_LINK: u32 = 256;

static HEALTH_LOG: LogLimit = LogLimit::new();

/// How to reach one endpoint, shared by its addresses.
pub struct Dialer {
    /// `host:port`, as the policy names it.
    pub label: String,
    pub server_name: String,
    pub tls: Arc<ClientTls>,
    pub allocate_uri: Uri,
    pub servers_uri: Uri,
    pub health_uri: Uri,
    pub timeout: Duration,
    pub tls_refusals: IntCounterVec,
    pub link_closed: Arc<Notify>,
}

type Dial = Shared<BoxFuture<'static, Result<(), String>>>;

pub struct Address {
    pub socket: SocketAddr,
    pub dialer: Arc<Dialer>,
    pub history: Arc<AddressHistory>,
    links: ArcSwap<Vec<Arc<Link>>>,
    dial: Mutex<Option<Dial>>,
    down: AtomicBool,
    /// Whether an agent answered its latest health check, if any has been answered.
    pub is_agent: Mutex<Option<bool>>,
    last_error: Mutex<Option<String>>,
}

impl Address {
    pub fn new(socket: SocketAddr, dialer: Arc<Dialer>) -> Arc<Self> {
        Arc::new(Self {
            socket,
            history: AddressHistory::new(&dialer.label),
            dialer,
            links: ArcSwap::default(),
            dial: Mutex::default(),
            down: AtomicBool::new(false),
            is_agent: Mutex::default(),
            last_error: Mutex::default(),
        })
    }

    /// Whether the last connect or health check failed.
    pub fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    pub fn last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    pub fn mark_down(&self, error: &str) {
        let before = self.last_error.lock().replace(error.to_owned());
        // A cluster that comes back with a bad certificate is still down, but for a new reason.
        if (!self.down.swap(true, Relaxed) || before.as_deref() != Some(error))
            && let Some(suppressed) = HEALTH_LOG.allow()
        {
            let (endpoint, address) = (&self.dialer.label, self.socket);
            tracing::warn!(endpoint, %address, error, suppressed, "endpoint is down");
        }
    }

    pub fn mark_up(&self) {
        if self.down.swap(false, Relaxed)
            && let Some(suppressed) = HEALTH_LOG.allow()
        {
            let (endpoint, address) = (&self.dialer.label, self.socket);
            tracing::info!(endpoint, %address, suppressed, "endpoint is up");
        }
    }

    /// The open links, oldest first.
    pub fn links(&self) -> Arc<Vec<Arc<Link>>> {
        if self.links.load().iter().any(|link| link.is_closed()) {
            self.links.rcu(|links| {
                Vec::from_iter(links.iter().filter(|link| !link.is_closed()).cloned())
            });
        }
        self.links.load_full()
    }

    /// A stream on a link that is already open, this thread's own if it has one.
    pub fn reserve(self: &Arc<Self>) -> Option<(Slot, SendRequest<Bytes>)> {
        let links = self.links.load();
        let own = links
            .iter()
            .filter(|link| link.is_on_this_thread())
            .find_map(Link::reserve);
        let (slot, sender) = own.or_else(|| {
            let (slot, sender) = links.iter().find_map(Link::reserve)?;
            if (slot.link.borrowed.fetch_add(1, Relaxed) + 1)
                .is_multiple_of(BORROWS_BEFORE_OWN_LINK)
            {
                drop(self.dial(1));
            }
            Some((slot, sender))
        })?;
        slot.link.idle_rounds.store(0, Relaxed);
        Some((slot, sender))
    }

    /// A stream, opening links as needed. Dropping this leaves a dial running for the next call.
    pub async fn connect(self: &Arc<Self>) -> Result<(Slot, SendRequest<Bytes>), String> {
        // Other calls can fill a new link before we get to it, or it can close. So this dials
        // again, but a limited number of times.
        for _ in 0..MAX_LINKS / MAX_DIALS_AT_ONCE {
            if let Some(reserved) = self.reserve() {
                return Ok(reserved);
            }
            self.dial(self.links().len().clamp(1, MAX_DIALS_AT_ONCE))
                .await?;
        }
        Err("no connection has a free stream".into())
    }

    /// Opens `count` more links on this thread, or joins the dial that is under way.
    pub fn dial(self: &Arc<Self>, count: usize) -> Dial {
        let mut under_way = self.dial.lock();
        let dial = under_way.get_or_insert_with(|| {
            let address = self.clone();
            // Ends within the connect timeout.
            let task = tokio::spawn(async move {
                let (began, time_limit) = (Instant::now(), address.dialer.timeout);
                let results = join_all((0..count).map(|_| address.add_link())).await;
                let mut result = results.into_iter().reduce(Result::or).unwrap_or(Ok(()));
                // A load balancer goes on sending some connections to a copy that has just died. So the
                // address is down only if several more fail too, where that is quick to find out.
                if result.as_ref().is_err_and(DialError::is_refused_or_closed)
                    && began.elapsed() < time_limit / 4
                    && !address.is_down()
                    && address.links().is_empty()
                {
                    let dials = (0..MAX_DIALS_AT_ONCE).map(|_| address.add_link().boxed());
                    if let Ok(Ok(_)) = timeout_at(began + time_limit, select_ok(dials)).await {
                        result = Ok(());
                    }
                }
                let result = result.map_err(|error| error.to_string());
                if let Err(error) = &result
                    && address.links().is_empty()
                {
                    address.mark_down(error);
                }
                *address.dial.lock() = None;
                result
            });
            let result = task.map(|ended| ended.unwrap_or_else(|error| Err(error.to_string())));
            result.boxed().shared()
        });
        dial.clone()
    }

    async fn add_link(&self) -> Result<(), DialError> {
        if self.links().len() >= MAX_LINKS {
            return Err(DialError::TooMany(MAX_LINKS));
        }
        let Dialer {
            tls,
            server_name,
            timeout,
            link_closed,
            tls_refusals,
            ..
        } = &*self.dialer;
        let dial = Link::dial(self.socket, tls, server_name, link_closed.clone());
        let dialled = tokio::time::timeout(*timeout, dial).await;
        let link = dialled
            .unwrap_or(Err(DialError::Timeout))
            .inspect_err(|error| {
                if let DialError::Tls(refusal) = error
                    && refusal.cause != RefusalCause::Disconnected
                {
                    tls_refusals
                        .with_label_values(&["cluster", refusal.cause.as_str()])
                        .inc();
                }
            })?;
        self.links
            .rcu(|links| [links.as_slice(), std::slice::from_ref(&link)].concat());
        Ok(())
    }
}
