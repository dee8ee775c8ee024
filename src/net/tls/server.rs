//! One version of the listener's certificate and client trust. It never changes: a reload makes
//! another.

use super::refusal::Remote;
use super::verifier::{self, Verifier};
use super::{Identity, PROVIDER, Peer, Refusal, Trust};
use rustls::pki_types::UnixTime;
use rustls::server::{NoServerSessionStorage, WantsServerCert};
use rustls::{ConfigBuilder, ServerConfig};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const LINGER_TIME: Duration = Duration::from_millis(250);
const LINGER_BYTES: u64 = 64 * 1024;

pub struct ServerTls {
    acceptor: TlsAcceptor,
    for_anyone: TlsAcceptor,
    callers: Option<Arc<Trust>>,
}

impl ServerTls {
    /// Without `callers`, no client certificate is asked for.
    pub fn new(identity: &Identity, callers: Option<Arc<Trust>>) -> Self {
        Self::asking(identity, callers, true)
    }

    /// Unless `is_mandatory`, a caller may show no certificate. One that it shows must be trusted.
    pub fn asking(identity: &Identity, callers: Option<Arc<Trust>>, is_mandatory: bool) -> Self {
        let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect("the provider supports the default versions");
        let acceptor = |builder: ConfigBuilder<_, WantsServerCert>, protocols: &[&str]| {
            let mut config: ServerConfig = builder.with_cert_resolver(identity.resolver());
            config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Arc::new(config).into()
        };
        let anyone = builder.clone().with_no_client_auth();
        let builder = match &callers {
            Some(trust) => builder.with_client_cert_verifier(Arc::new(Verifier {
                trust: trust.clone(),
                is_mandatory,
            })),
            None => anyone.clone(),
        };
        Self {
            acceptor: acceptor(builder, &["h2", "http/1.1", "http/1.0"]),
            for_anyone: acceptor(anyone, &["http/1.1"]),
            callers,
        }
    }

    /// Accepts an HTTP/1.1 caller with the same server certificate, and asks it for no certificate.
    pub async fn accept_anyone(&self, socket: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
        self.for_anyone.accept(socket).await
    }

    /// Has no timeout of its own. The peer is `None` only when no certificate is demanded.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        socket: S,
    ) -> Result<(TlsStream<S>, Option<Peer>), Refusal> {
        let accept = async {
            let accepting = self.acceptor.accept(socket).into_fallible();
            accepting.await.map_err(|(error, socket)| {
                // Only a refusal by TLS has sent an alert.
                if error.kind() == std::io::ErrorKind::InvalidData {
                    tokio::spawn(linger(socket));
                }
                error
            })
        };
        let (stream, verified) = verifier::handshake(Remote::Caller, accept).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let peer = verified.map(|verified| Peer::new(verified, chain.into()));
        Ok((stream, peer))
    }

    /// Judges a peer that was let in before a reload by the trust of this version.
    pub fn recheck(&self, peer: &Peer) -> Result<Peer, Refusal> {
        let Some(trust) = &self.callers else {
            return Ok(peer.clone());
        };
        let (leaf, intermediates) = peer.chain.split_first().expect("a peer has a leaf");
        let verified = trust.verify(leaf, intermediates, None, UnixTime::now())?;
        Ok(Peer::new(verified, peer.chain.clone()))
    }
}

/// A TLS 1.3 caller is already sending its request when we refuse it. Closing on unread bytes
/// would reset the connection, and it would report "broken pipe" in place of our alert.
/// Ends when the caller closes, or at either limit.
async fn linger(mut socket: impl AsyncRead + AsyncWrite + Unpin) {
    let drain = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket.take(LINGER_BYTES), &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER_TIME, drain).await;
}
