//! The credentials and trust with which one cluster, or Redis, is dialled.

use super::certificate::{Certificate, quote};
use super::refusal::Remote;
use super::verifier::{self, Verifier};
use super::{Identity, PROVIDER, Refusal, RefusalCause, TlsError, Trust, sha256};
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

pub(super) static SYSTEM_ROOTS: LazyLock<Arc<Trust>> = LazyLock::new(|| {
    let mut trust = Trust::default();
    let roots = rustls_native_certs::load_native_certs().certs;
    for root in roots.iter().filter_map(|der| Certificate::parse(der)) {
        trust.add("system", root);
    }
    Arc::new(trust)
});

pub(super) fn verifier(trust: Arc<Trust>) -> Arc<Verifier> {
    Arc::new(Verifier {
        trust,
        is_mandatory: true,
    })
}

pub(super) fn config(identity: Option<&Identity>, trust: Arc<Trust>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the provider supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(verifier(trust));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
        None => builder.with_no_client_auth(),
    };
    config.resumption = Resumption::disabled();
    config
}

pub struct ClientTls {
    connector: TlsConnector,
    /// Without it, the system's roots are trusted.
    own_trust: Option<Arc<Trust>>,
    fingerprint: [u8; 32],
}

impl ClientTls {
    /// Trusts the certificates in all of `ca_pems` or, given none, the system's roots.
    pub fn new(identity: Option<&Identity>, ca_pems: &[&[u8]]) -> Result<Self, TlsError> {
        Self::offering(vec![b"h2".to_vec()], identity, ca_pems)
    }

    /// Makes the settings for a server that does not speak HTTP, and is shown no certificate.
    pub fn without_http(ca_pem: Option<&[u8]>) -> Result<Self, TlsError> {
        Self::offering(Vec::new(), None, ca_pem.as_slice())
    }

    fn offering(
        protocols: Vec<Vec<u8>>,
        identity: Option<&Identity>,
        ca_pems: &[&[u8]],
    ) -> Result<Self, TlsError> {
        let mut trust = Trust::default();
        for pem in ca_pems {
            trust.add_pem("", pem)?;
        }
        let ours = identity.map(Identity::fingerprint).unwrap_or_default();
        let fingerprint = sha256([ours, trust.fingerprint()].as_flattened());

        let own_trust = (!ca_pems.is_empty()).then(|| Arc::new(trust));
        let trust = own_trust.clone().unwrap_or_else(|| SYSTEM_ROOTS.clone());
        if trust.is_empty() {
            return Err(TlsError::NoSystemRoots);
        }
        let mut config = config(identity, trust);
        config.alpn_protocols = protocols;
        Ok(Self {
            connector: Arc::new(config).into(),
            own_trust,
            fingerprint,
        })
    }

    /// A hash that is equal for two configurations with the same identity and trusted certificates.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.fingerprint
    }

    /// The earliest end among the trusted certificates; `None` for the system's roots.
    pub fn ca_not_after(&self) -> Option<SystemTime> {
        let expiries = self.own_trust.as_ref()?.expiries();
        expiries.into_iter().map(|(_, end)| end).min()
    }

    /// Which of the trusted certificates stop working, now or soon.
    pub fn ca_warnings(&self, now: SystemTime) -> Vec<String> {
        let warnings = self.own_trust.iter().flat_map(|trust| trust.warnings(now));
        warnings.map(|(_, warning)| warning).collect()
    }

    /// Has no timeout of its own.
    pub async fn connect(
        &self,
        socket: TcpStream,
        server_name: &str,
    ) -> Result<TlsStream<TcpStream>, Refusal> {
        let name = ServerName::try_from(server_name.to_owned()).map_err(|_| {
            RefusalCause::WrongName.because(format!(
                "{} is neither a DNS name nor an IP address; set the annotation allocgate.dev/server-name to one",
                quote(server_name)
            ))
        })?;
        let connect = self.connector.connect(name, socket);
        Ok(verifier::handshake(Remote::Cluster, connect).await?.0)
    }
}

impl std::fmt::Debug for ClientTls {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ClientTls({})", hex::encode(&self.fingerprint[..8]))
    }
}
