//! One connection that is never remade, so that a test sees what happens to it.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, HandshakeKind, RootCertStore, SupportedProtocolVersion,
    crypto::aws_lc_rs::{default_provider, sign::any_supported_type},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::support::*;

/// Does not check that the key matches. Its clones share a session cache, and would resume.
pub fn config(identity: &Issued, version: &'static SupportedProtocolVersion) -> ClientConfig {
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(&PKI.callers.cert_pem())).unwrap();
    let key = PrivateKeyDer::from_pem_slice(identity.key_pem.as_bytes()).unwrap();
    let pair = CertifiedKey::new(
        vec![certificate(&identity.cert_pem)],
        any_supported_type(&key).unwrap(),
    );
    ClientConfig::builder_with_provider(default_provider().into())
        .with_protocol_versions(&[version])
        .unwrap()
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(pair)))
}

pub async fn dial(
    gateway: &Gateway,
    mut config: ClientConfig,
    alpn: &str,
) -> Option<TlsStream<TcpStream>> {
    config.alpn_protocols = vec![alpn.into()];
    let socket = TcpStream::connect(gateway.http.unwrap()).await.unwrap();
    socket.set_nodelay(true).unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    connector
        .connect("localhost".try_into().unwrap(), socket)
        .await
        .ok()
}

pub async fn one_call(gateway: &Gateway, config: ClientConfig) -> Option<u16> {
    Connection::open(gateway, config, "http/1.1")
        .await?
        .call()
        .await
}

pub struct Connection {
    sender: Sender,
    pub resumed: bool,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Connection {
    pub async fn open(gateway: &Gateway, config: ClientConfig, alpn: &str) -> Option<Self> {
        let stream = dial(gateway, config, alpn).await?;
        let resumed = stream.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed);
        let stream = TokioIo::new(stream);
        let sender = if alpn == "h2" {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), stream).await.ok()?;
            tokio::spawn(driver);
            Sender::Http2(sender)
        } else {
            let (sender, driver) = http1::handshake(stream).await.ok()?;
            tokio::spawn(driver);
            Sender::Http1(sender)
        };
        Some(Self { sender, resumed })
    }

    /// The HTTP status of one allocation, if it was answered.
    pub async fn call(&mut self) -> Option<u16> {
        let request = http::Request::post("https://localhost/gameserverallocation")
            .header("host", "localhost")
            .body(Full::from(r#"{"multiClusterSetting": {"enabled": true}}"#))
            .unwrap();
        let response = match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await.ok()?;
                sender.send_request(request).await
            }
            Sender::Http2(sender) => sender.send_request(request).await,
        };
        let (head, body) = response.ok()?.into_parts();
        body.collect().await.ok()?;
        Some(head.status.as_u16())
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender) => sender.is_closed(),
        }
    }
}
