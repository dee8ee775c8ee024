//! Which caller is which client, what it may use, and how fast.
//!
//! Each client has a limiter of its own, so one's flood takes nothing from another's rate. A reload
//! keeps a client's in-flight counter, and its limiter unless the rate changed: saving the file
//! hands nobody a fresh burst.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use foldhash::HashMap;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};

use super::DEFAULT_NAMESPACE;
use crate::tls::Peer;

/// One entry of the clients file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientRule {
    pub name: String,
    /// Any one of these is enough.
    pub matchers: Vec<Matcher>,
    /// Sorted. `None`: all.
    pub namespaces: Option<Vec<String>>,
    pub quota: Option<Quota>,
}

/// Every condition given must hold. With none, everyone matches, even without a certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matcher {
    pub common_name: Option<String>,
    pub dns_name: Option<String>,
    pub uri: Option<String>,
    pub sha256: Option<[u8; 32]>,
    pub trusted_by: Option<String>,
}

impl Matcher {
    pub fn matches_everyone(&self) -> bool {
        *self == Matcher::default()
    }

    fn matches(&self, peer: Option<&Peer>) -> bool {
        let Some(peer) = peer else {
            return self.matches_everyone();
        };
        (self.common_name.is_none() || self.common_name == peer.common_name)
            && self.dns_name.as_ref().is_none_or(|name| {
                peer.dns_names
                    .iter()
                    .any(|own| own.eq_ignore_ascii_case(name))
            })
            && self.uri.as_ref().is_none_or(|uri| peer.uris.contains(uri))
            && self.sha256.is_none_or(|digest| digest == peer.sha256)
            && self
                .trusted_by
                .as_ref()
                .is_none_or(|file| peer.trusted_by.contains(file))
    }
}

#[derive(Debug)]
pub struct Client {
    pub name: String,
    pub in_flight: Arc<AtomicUsize>,
    rule: ClientRule,
    limiter: Option<Arc<DefaultDirectRateLimiter>>,
}

impl Client {
    pub fn allows(&self, namespace: &str) -> bool {
        let namespace = if namespace.is_empty() {
            DEFAULT_NAMESPACE
        } else {
            namespace
        };
        let allowed = self.rule.namespaces.as_ref();
        allowed.is_none_or(|allowed| {
            allowed
                .binary_search_by(|own| own.as_str().cmp(namespace))
                .is_ok()
        })
    }

    /// Takes one call from the client's rate, or says how long until there is one.
    pub fn admit(&self) -> Result<(), Duration> {
        let Some(limiter) = &self.limiter else {
            return Ok(());
        };
        limiter
            .check()
            .map_err(|refusal| refusal.wait_time_from(limiter.clock().now()))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Clients {
    clients: Vec<Arc<Client>>,
}

impl Clients {
    pub fn new(rules: &[ClientRule], previous: &Clients) -> Self {
        let previous = previous.by_name();
        let build = |rule: &ClientRule| {
            let before = previous.get(rule.name.as_str());
            let limiter = match before {
                Some(before) if before.rule.quota == rule.quota => before.limiter.clone(),
                _ => rule.quota.map(|quota| Arc::new(RateLimiter::direct(quota))),
            };
            let in_flight = before
                .map(|before| Arc::clone(&before.in_flight))
                .unwrap_or_default();
            Arc::new(Client {
                name: rule.name.clone(),
                in_flight,
                rule: rule.clone(),
                limiter,
            })
        };
        Clients {
            clients: rules.iter().map(build).collect(),
        }
    }

    /// The first client that matches. `peer` is `None` without mTLS.
    pub fn find(&self, peer: Option<&Peer>) -> Option<&Arc<Client>> {
        self.clients.iter().find(|client| {
            client
                .rule
                .matchers
                .iter()
                .any(|matcher| matcher.matches(peer))
        })
    }

    pub fn all(&self) -> &[Arc<Client>] {
        &self.clients
    }

    pub fn summary(&self) -> String {
        match self.clients.len() {
            1 => "1 client".to_owned(),
            count => format!("{count} clients"),
        }
    }

    /// One phrase for each client that differs.
    pub fn changes_since(&self, previous: &Clients) -> Vec<String> {
        let (before, now) = (previous.by_name(), self.by_name());
        let describe = |client: &Arc<Client>| {
            let Some(old) = before.get(client.name.as_str()) else {
                return Some(format!("added {}", client.name));
            };
            let parts = [
                (old.rule.matchers != client.rule.matchers, "match"),
                (old.rule.namespaces != client.rule.namespaces, "namespaces"),
                (old.rule.quota != client.rule.quota, "rate"),
            ];
            let parts: Vec<_> = parts
                .iter()
                .filter(|(differs, _)| *differs)
                .map(|(_, part)| *part)
                .collect();
            (!parts.is_empty()).then(|| format!("changed {} ({})", client.name, parts.join(", ")))
        };
        let removed = previous
            .names()
            .filter(|name| !now.contains_key(name))
            .map(|name| format!("removed {name}"));
        let kept_in_order = self
            .names()
            .filter(|name| before.contains_key(name))
            .eq(previous.names().filter(|name| now.contains_key(name)));
        let reordered = (!kept_in_order).then(|| "changed the order".to_owned());
        self.clients
            .iter()
            .filter_map(describe)
            .chain(removed)
            .chain(reordered)
            .collect()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.clients.iter().map(|client| client.name.as_str())
    }

    fn by_name(&self) -> HashMap<&str, &Client> {
        self.clients
            .iter()
            .map(|client| (client.name.as_str(), &**client))
            .collect()
    }
}
