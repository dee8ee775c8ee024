//! Which caller is which client, what it may use, and how fast.

use std::num::NonZeroU32;
use std::time::Duration;

use allocgate_api::Operation;
use allocgate_net::tls::Peer;

use super::token::{Claim, Token, TokenHash};
use super::{DEFAULT_NAMESPACE, entry_changes};

/// One entry of the clients file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientRule {
    pub name: String,
    /// A caller is this client if any one of these matches it.
    pub matchers: Vec<Matcher>,
    /// The namespaces that it may use, sorted. `None` allows all.
    pub namespaces: Option<Vec<String>>,
    /// What it may do there, sorted.
    pub operations: Vec<Operation>,
    pub rate: Option<Rate>,
    /// All callers that match share the entry's idempotency keys, whether or not it names them.
    pub shared_keys: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// The time from one call to the next, at the sustained rate.
    pub period: Duration,
    pub burst: NonZeroU32,
}

/// Every condition given must hold. With none, everyone matches, even without any proof.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matcher {
    pub common_name: Option<String>,
    pub dns_name: Option<String>,
    pub uri: Option<String>,
    pub sha256: Option<[u8; 32]>,
    pub trusted_by: Option<String>,
    pub token_sha256: Option<TokenHash>,
    /// The name of one of the file's issuers.
    pub issuer: Option<String>,
    /// The conditions on a token's claims, sorted. They need `issuer`, and the subject is one of
    /// them.
    pub claims: Vec<Claim>,
}

impl Matcher {
    pub fn matches_everyone(&self) -> bool {
        *self == Matcher::default()
    }

    pub fn needs_token(&self) -> bool {
        self.issuer.is_some() || self.token_sha256.is_some()
    }

    pub fn subject(&self) -> Option<&str> {
        let subject = self.claims.iter().find(|claim| claim.path == ["sub"]);
        subject.map(|claim| claim.value.as_str())
    }

    /// Beside an issuer, a certificate's name does not count: it may be a load balancer's.
    fn names_one_caller(&self) -> bool {
        if self.issuer.is_some() {
            return self.subject().is_some();
        }
        let names = [&self.common_name, &self.dns_name, &self.uri];
        names.iter().any(|name| name.is_some())
            || self.sha256.is_some()
            || self.token_sha256.is_some()
    }

    fn matches(&self, peer: Option<&Peer>, token: Option<&Token>) -> bool {
        self.matches_token(token) && self.matches_certificate(peer)
    }

    fn matches_token(&self, token: Option<&Token>) -> bool {
        match token {
            _ if !self.needs_token() => true,
            Some(Token::Static(hash)) => self.token_sha256 == Some(*hash),
            Some(Token::Signed { issuer, claims }) => {
                self.issuer.as_ref() == Some(issuer)
                    && self.claims.iter().all(|claim| claim.holds_in(claims))
            }
            None => false,
        }
    }

    fn matches_certificate(&self, peer: Option<&Peer>) -> bool {
        let Some(peer) = peer else {
            let names = [
                &self.common_name,
                &self.dns_name,
                &self.uri,
                &self.trusted_by,
            ];
            return names.iter().all(|name| name.is_none()) && self.sha256.is_none();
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

impl ClientRule {
    pub fn matches(&self, peer: Option<&Peer>, token: Option<&Token>) -> bool {
        self.matchers.iter().any(|one| one.matches(peer, token))
    }

    /// Whether one of the entry's matches accepts this token by itself, with no certificate.
    pub fn matches_by_token(&self, token: Option<&Token>) -> bool {
        (self.matchers.iter()).any(|one| one.needs_token() && one.matches(None, token))
    }

    /// Whether this caller is accepted by a match that names exactly one caller.
    pub fn names(&self, peer: Option<&Peer>, token: Option<&Token>) -> bool {
        (self.matchers.iter()).any(|one| one.names_one_caller() && one.matches(peer, token))
    }

    pub fn names_anyone(&self) -> bool {
        self.matchers.iter().any(Matcher::names_one_caller)
    }

    pub fn is_shut_out(&self) -> bool {
        self.namespaces.as_ref().is_some_and(Vec::is_empty) || self.operations.is_empty()
    }

    pub fn allows(&self, namespace: &str) -> bool {
        let namespace = if namespace.is_empty() {
            DEFAULT_NAMESPACE
        } else {
            namespace
        };
        self.namespaces.as_ref().is_none_or(|allowed| {
            allowed
                .binary_search_by(|own| own.as_str().cmp(namespace))
                .is_ok()
        })
    }
}

/// One phrase for each client that differs.
pub fn client_changes(previous: &[ClientRule], rules: &[ClientRule]) -> Vec<String> {
    let differences = |old: &ClientRule, rule: &ClientRule| {
        let parts = [
            (old.matchers != rule.matchers, "match"),
            (old.namespaces != rule.namespaces, "namespaces"),
            (old.operations != rule.operations, "operations"),
            (old.rate != rule.rate, "rate"),
            (old.shared_keys != rule.shared_keys, "sharedKeys"),
        ];
        let differing = parts.into_iter().filter(|(differs, _)| *differs);
        differing.map(|(_, part)| part.to_owned()).collect()
    };
    entry_changes(previous, rules, |rule| &rule.name, differences)
}
