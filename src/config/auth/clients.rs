//! The clients file in force: its entries, each with what it has used.
//!
//! Each client has a limiter of its own, so one's flood takes nothing from another's rate. A reload
//! keeps a client's in-flight counter, and its limiter unless the rate changed: saving the file
//! hands nobody a fresh burst.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use allocgate_api::{Failure, Operation, clip};
use allocgate_net::tls::Peer;
use foldhash::HashMap;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};

use super::{
    Denial, Tokens,
    denial::Flaw,
    tokens::{Authorization, Proof},
};
use crate::policy::{ClientRule, Rate, Token};

const MAX_SUBJECT_BYTES: usize = 253;
const MAX_NAMESPACE_BYTES: usize = 63;

pub struct Client {
    pub rule: ClientRule,
    pub in_flight: Arc<AtomicUsize>,
    limiter: Option<Arc<DefaultDirectRateLimiter>>,
}

impl Client {
    fn new(rule: &ClientRule, before: Option<&Client>) -> Self {
        let limiter = |rate: Rate| {
            let quota = Quota::with_period(rate.period).expect("rates are bounded");
            Arc::new(RateLimiter::direct(quota.allow_burst(rate.burst)))
        };
        Self {
            rule: rule.clone(),
            in_flight: before.map_or_else(Arc::default, |before| before.in_flight.clone()),
            limiter: match before {
                Some(before) if before.rule.rate == rule.rate => before.limiter.clone(),
                _ => rule.rate.map(limiter),
            },
        }
    }

    pub fn name(&self) -> &str {
        &self.rule.name
    }

    /// Checks that the client may do this in `namespace` or, given `None`, in at least one namespace.
    pub fn check_right(
        &self,
        operation: Option<Operation>,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        let name = self.name();
        if let Some(operation) = operation.filter(|it| !self.rule.operations.contains(it)) {
            return Err(Failure::Forbidden(format!(
                "caller {name:?} may not {}; see its operations in the clients file",
                operation.as_str()
            )));
        }
        let what = match namespace {
            Some(namespace) if !self.rule.allows(namespace) => {
                format!("namespace {:?}", clip(namespace, MAX_NAMESPACE_BYTES))
            }
            None if self.rule.is_shut_out() => "any namespace".into(),
            _ => return Ok(()),
        };
        Err(Failure::Forbidden(format!(
            "caller {name:?} may not use {what}"
        )))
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

/// A caller's entry, and what it was chosen by.
pub(super) struct Matched {
    pub client: Arc<Client>,
    version: u64,
    peer: Option<Arc<Peer>>,
    proof: Option<Arc<Proof>>,
}

impl Matched {
    /// The scope of this caller's idempotency keys: the entry's name, followed by the caller's own
    /// unless the entry's callers share keys. A name has no line break, so no two scopes are spelt
    /// alike.
    pub fn key_scope(&self) -> String {
        let (rule, peer) = (&self.client.rule, self.peer.as_deref());
        let entry = format!("client:{}", rule.name);
        let token = self.proof.as_ref().map(|proof| &proof.token);
        match (&self.proof, peer) {
            _ if rule.shared_keys || rule.names(peer, token) => entry,
            // The token comes first, since the certificate may be a load balancer's.
            (Some(proof), _) => format!("{entry}\n{}", proof.caller),
            (None, Some(peer)) => format!("{entry}\ncertificate:{}", peer.identity),
            // Callers with no proof cannot be told from each other, only from the named ones.
            (None, None) if rule.names_anyone() => format!("{entry}\nanonymous"),
            (None, None) => entry,
        }
    }
}

#[derive(Default)]
pub struct Clients {
    /// Counts the loads of the file.
    version: u64,
    clients: Vec<Arc<Client>>,
    pub tokens: Tokens,
    /// Whether a caller must show a certificate or a token. If not, one with neither can match
    /// `{}`.
    needs_proof: bool,
}

impl Clients {
    pub fn new(
        rules: &[ClientRule],
        tokens: Tokens,
        needs_proof: bool,
        previous: &Clients,
    ) -> Self {
        let version = previous.version + 1;
        let previous: HashMap<_, _> = (previous.clients.iter())
            .map(|client| (client.name(), &**client))
            .collect();
        let build = |rule: &ClientRule| Client::new(rule, previous.get(&*rule.name).copied());
        Self {
            version,
            clients: rules.iter().map(build).map(Arc::new).collect(),
            tokens,
            needs_proof,
        }
    }

    /// The first client that matches. A bad token is refused even beside a good certificate.
    pub(super) async fn find(
        &self,
        peer: Option<Arc<Peer>>,
        authorization: &Authorization,
    ) -> Result<Matched, Denial> {
        self.first_match(peer, self.tokens.prove(authorization).await?)
    }

    /// As [`Self::find`], for a running call, whose token may have expired by now.
    pub(super) fn find_again(
        &self,
        peer: Option<Arc<Peer>>,
        authorization: &Authorization,
    ) -> Result<Matched, Denial> {
        self.first_match(peer, self.tokens.prove_at_once(authorization)?)
    }

    /// Whether the file, the certificate and the keys that `matched` was chosen by are unchanged.
    pub(super) fn still_holds(&self, matched: &Matched, peer: Option<&Arc<Peer>>) -> bool {
        matched.version == self.version
            && matched.peer.as_ref().map(Arc::as_ptr) == peer.map(Arc::as_ptr)
            && (matched.proof.as_ref()).is_none_or(|proof| self.tokens.still_holds(proof))
    }

    fn first_match(
        &self,
        peer: Option<Arc<Peer>>,
        proof: Option<Arc<Proof>>,
    ) -> Result<Matched, Denial> {
        let token = proof.as_ref().map(|proof| &proof.token);
        let is_anonymous = peer.is_none() && token.is_none();
        // Anyone can get a public issuer's token, so alone it is no proof for `match: {}`.
        let could_be_anyone =
            self.needs_proof && peer.is_none() && proof.as_ref().is_some_and(|it| it.is_public);
        let matches = |client: &&Arc<Client>| {
            if could_be_anyone && !client.rule.is_shut_out() {
                client.rule.matches_by_token(token)
            } else {
                client.rule.matches(peer.as_deref(), token)
            }
        };
        match (self.clients.iter().find(matches), token) {
            _ if is_anonymous && self.needs_proof => Err(Flaw::NoProof.into()),
            (Some(client), _) => Ok(Matched {
                client: client.clone(),
                version: self.version,
                peer,
                proof,
            }),
            _ if is_anonymous && self.tokens.are_in_use() => Err(Flaw::NoProof.into()),
            (None, Some(Token::Signed { issuer, claims })) => Err(Denial::Stranger {
                issuer: Some(issuer.clone()),
                subject: claims
                    .get("sub")
                    .and_then(|sub| Some(clip(sub.as_str()?, MAX_SUBJECT_BYTES))),
            }),
            (None, _) => Err(Denial::Stranger {
                issuer: None,
                subject: None,
            }),
        }
    }

    pub fn all(&self) -> &[Arc<Client>] {
        &self.clients
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::read_clients;

    #[test]
    fn a_reload_refills_the_burst_only_when_the_rate_changes() {
        let slow = |rest: &str, previous: &Clients| {
            let file =
                format!("clients: [{{name: a, match: {{}}, requestsPerSecond: 0.001, {rest}}}]");
            Clients::new(
                &read_clients("c.yaml", file.as_bytes()).rules,
                Tokens::default(),
                false,
                previous,
            )
        };
        let admitted =
            |clients: &Clients| (0..10).filter(|_| clients.all()[0].admit().is_ok()).count();
        let first = slow("burst: 3", &Clients::default());
        assert_eq!(admitted(&first), 3);
        assert!(first.all()[0].admit().unwrap_err() > Duration::from_secs(500));

        let same_rate = slow("burst: 3, namespaces: [prod]", &first);
        assert_eq!(admitted(&same_rate), 0);

        let new_rate = slow("burst: 5", &same_rate);
        assert_eq!(admitted(&new_rate), 5);
        assert!(Arc::ptr_eq(
            &first.all()[0].in_flight,
            &new_rate.all()[0].in_flight
        ));
    }
}
