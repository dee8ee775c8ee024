//! A connection's client certificate, as the trusted CAs judge it now.

use std::sync::{Arc, OnceLock};

use allocgate_api::Failure;
use allocgate_net::tls::Peer;
use arc_swap::ArcSwapOption;

/// The connection keeps it up to date, and the calls on that connection read it.
pub struct ClientCertificate {
    /// `None` if the caller showed none. Its `trusted_by` follows the client CA folder.
    pub peer: ArcSwapOption<Peer>,
    /// Why the certificate is no longer trusted, once a reload has withdrawn its trust.
    shut_out: OnceLock<String>,
}

impl ClientCertificate {
    pub fn new(peer: Option<Peer>) -> Arc<Self> {
        Arc::new(Self {
            peer: ArcSwapOption::from_pointee(peer),
            shut_out: OnceLock::new(),
        })
    }

    pub fn shut_out(&self, why: String) {
        let _ = self.shut_out.set(why);
    }

    pub fn check_trust(&self) -> Result<(), Failure> {
        (self.shut_out.get()).map_or(Ok(()), |why| Err(Failure::Forbidden(why.clone())))
    }
}
