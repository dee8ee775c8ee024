//! Who one call is from, whatever proved it.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use allocgate_api::{Failure, Operation};
use allocgate_net::tls::Peer;
use http::HeaderMap;

use super::{Client, ClientCertificate, Clients, Denial, clients::Matched, tokens::Authorization};

/// The caller of one call. Rights, rates, key scopes, logs and metrics all go by it.
pub struct Principal {
    /// The other end of the connection, which may be a load balancer.
    pub address: SocketAddr,
    /// What the call is for. It is `None` for a page that every caller may read.
    pub operation: Option<Operation>,
    certificate: Arc<ClientCertificate>,
    standing: Standing,
    /// Set once the call has used a key.
    key_scope: OnceLock<String>,
}

enum Standing {
    /// There is no clients file, so the caller may do everything.
    Unlisted(Option<Arc<Peer>>),
    Listed {
        matched: Matched,
        authorization: Authorization,
        /// How many clients share the gateway.
        among: usize,
    },
    Refused(Box<Denial>),
}

impl Principal {
    /// `clients` is `None` without a clients file.
    pub async fn identify(
        address: SocketAddr,
        certificate: Arc<ClientCertificate>,
        headers: &HeaderMap,
        operation: Option<Operation>,
        clients: Option<&Clients>,
    ) -> Self {
        let peer = certificate.peer.load_full();
        let standing = match clients {
            None => Standing::Unlisted(peer),
            Some(clients) => {
                let authorization = Authorization::of(headers);
                match Box::pin(clients.find(peer, &authorization)).await {
                    Ok(matched) => Standing::Listed {
                        matched,
                        authorization,
                        among: clients.all().len(),
                    },
                    Err(denial) => Standing::Refused(Box::new(denial)),
                }
            }
        };
        Self {
            address,
            operation,
            certificate,
            standing,
            key_scope: OnceLock::new(),
        }
    }

    pub fn denial(&self) -> Option<&Denial> {
        match &self.standing {
            Standing::Refused(denial) => Some(denial),
            _ => None,
        }
    }

    /// Whether the caller may do anything at all. Known before its body is read.
    pub fn check(&self) -> Result<(), Failure> {
        self.denial().map_or(Ok(()), |denial| Err(denial.failure()))
    }

    /// Judges a running call as a new one would be judged, by the trust, the clients file and the
    /// keys of now. A token that has only expired since still counts, because a caller cannot
    /// renew the token of a running call. This is cheap while nothing has changed.
    pub fn recheck(
        &self,
        clients: Option<&Clients>,
        namespace: Option<&str>,
    ) -> Result<(), Failure> {
        self.certificate.check_trust()?;
        let (
            Standing::Listed {
                matched,
                authorization,
                ..
            },
            Some(clients),
        ) = (&self.standing, clients)
        else {
            return self.check();
        };
        let peer = self.certificate.peer.load();
        if clients.still_holds(matched, peer.as_ref()) {
            return matched.client.check_right(self.operation, namespace);
        }
        let now = clients.find_again(peer.clone(), authorization);
        let now = now.map_err(|denial| denial.failure())?;
        now.client.check_right(self.operation, namespace)?;
        // The caller is still allowed, but its key scope has changed, so this call's key is no
        // longer its own.
        if (self.key_scope.get()).is_some_and(|scope| *scope != now.key_scope()) {
            return Err(Failure::busy(
                "this caller's entry in the clients file changed during the call; repeat the call",
            ));
        }
        Ok(())
    }

    pub fn allows(&self, namespace: &str) -> bool {
        match &self.standing {
            Standing::Unlisted(_) => true,
            Standing::Listed { matched, .. } => {
                matched.client.rule.allows(namespace) && !matched.client.rule.is_shut_out()
            }
            Standing::Refused(_) => false,
        }
    }

    /// Its entry in the clients file, and how many entries there are.
    pub fn client(&self) -> Option<(&Arc<Client>, usize)> {
        match &self.standing {
            Standing::Listed { matched, among, .. } => Some((&matched.client, *among)),
            _ => None,
        }
    }

    /// The caller's name. With a clients file it is the entry's, and otherwise the certificate's.
    pub fn name(&self) -> Option<&str> {
        match &self.standing {
            Standing::Listed { matched, .. } => Some(matched.client.name()),
            Standing::Unlisted(Some(peer)) => {
                let names = peer.common_name.iter().chain(&peer.uris);
                names.chain(&peer.dns_names).next().map(String::as_str)
            }
            _ => None,
        }
    }

    /// Whose idempotency keys these are. Stored keys are found by it, so its spelling is fixed.
    pub fn key_scope(&self) -> String {
        let scope = self.key_scope.get_or_init(|| match &self.standing {
            Standing::Listed { matched, .. } => matched.key_scope(),
            Standing::Unlisted(Some(peer)) => format!("certificate:{}", peer.identity),
            _ => String::new(),
        });
        scope.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{auth::Tokens, policy::read_clients};

    #[tokio::test]
    async fn key_scopes_keep_the_spelling_of_stored_records() {
        let peer = Peer {
            common_name: Some("mm".into()),
            dns_names: Vec::new(),
            uris: Vec::new(),
            sha256: [0; 32],
            trusted_by: Vec::new(),
            identity: "subject".into(),
            not_after: std::time::UNIX_EPOCH,
            chain: Arc::new([]),
        };
        let (mixed, own) = ("[{}, {commonName: mm}]", "client:a\ncertificate:subject");
        for (conditions, has_certificate, scope) in [
            (None, true, "certificate:subject"),
            (None, false, ""),
            (Some("{commonName: mm}"), true, "client:a"),
            (Some("{}, sharedKeys: true"), true, "client:a"),
            (Some("{}"), true, own),
            (Some("{}"), false, "client:a"),
            (Some(mixed), true, "client:a"),
            (Some(mixed), false, "client:a\nanonymous"),
        ] {
            let clients = conditions.map(|conditions| {
                let file = format!("clients: [{{name: a, match: {conditions}}}]");
                let rules = read_clients("c.yaml", file.as_bytes()).rules;
                Clients::new(&rules, Tokens::default(), false, &Clients::default())
            });
            let certificate = ClientCertificate::new(has_certificate.then(|| peer.clone()));
            let (address, headers) = (([127, 0, 0, 1], 1).into(), HeaderMap::new());
            let principal =
                Principal::identify(address, certificate, &headers, None, clients.as_ref());
            assert_eq!(principal.await.key_scope(), scope, "{conditions:?}");
        }
    }
}
