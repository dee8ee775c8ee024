//! How hyper's client dials everything that is not a cluster.

use std::sync::Arc;

use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::{
    legacy::connect::{HttpConnector, proxy::Tunnel},
    proxy::matcher::Intercept,
};

use super::{Identity, TlsError, Trust, certificate::Certificate, client};

pub type Connector = HttpsConnector<HttpConnector>;

/// For `http` and `https` URLs. Trusts the certificates in `ca_pem` or, given none, the
/// system's roots.
pub fn connector(
    identity: Option<&Identity>,
    ca_pem: Option<&[u8]>,
) -> Result<Connector, TlsError> {
    over(tcp(), identity, ca_pem)
}

/// As [`connector`], through a proxy's CONNECT, so the proxy sees only the host's name. An `https`
/// proxy is itself checked against the system's roots.
pub fn tunnel(
    proxy: &Intercept,
    ca_pem: Option<&[u8]>,
) -> Result<HttpsConnector<Tunnel<Connector>>, TlsError> {
    let to_proxy = HttpsConnectorBuilder::new()
        .with_tls_config(client::config(None, client::SYSTEM_ROOTS.clone()))
        .https_or_http()
        .enable_http1()
        .wrap_connector(tcp());
    let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    over(tunnel, None, ca_pem)
}

fn over<T>(
    transport: T,
    identity: Option<&Identity>,
    ca_pem: Option<&[u8]>,
) -> Result<HttpsConnector<T>, TlsError> {
    let trust = match ca_pem {
        Some(pem) => {
            let mut trust = Trust::default();
            trust.add_pem("", pem)?;
            Arc::new(trust)
        }
        None => client::SYSTEM_ROOTS.clone(),
    };
    Ok(HttpsConnectorBuilder::new()
        .with_tls_config(client::config(identity, trust))
        .https_or_http()
        .enable_all_versions()
        .wrap_connector(transport))
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // hyper leaves Nagle's algorithm on. A request's body then waits for the acknowledgement
    // of its head, which the server's kernel delays by 40 ms.
    tcp.set_nodelay(true);
    tcp
}

/// Replaces the verifier of a configuration that a library made. `roots` are DER.
pub fn trust_only(config: &mut rustls::ClientConfig, roots: &[Vec<u8>]) {
    let mut trust = Trust::default();
    for root in roots.iter().filter_map(|der| Certificate::parse(der)) {
        trust.add("", root);
    }
    let verifier = client::verifier(Arc::new(trust));
    config.dangerous().set_certificate_verifier(verifier);
}

#[cfg(test)]
mod tests {
    use hyper_rustls::MaybeHttpsStream;
    use tower::ServiceExt;

    #[tokio::test]
    async fn its_sockets_send_small_writes_at_once() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", server.local_addr().unwrap());
        let dialled = super::connector(None, None)
            .unwrap()
            .oneshot(url.parse().unwrap());
        let MaybeHttpsStream::Http(socket) = dialled.await.unwrap() else {
            panic!("TLS for an http URL");
        };
        assert!(socket.inner().nodelay().unwrap());
    }
}
