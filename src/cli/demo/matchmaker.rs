//! The demo's caller: REST over mTLS, as a matchmaker would call.

use std::{net::SocketAddr, path::Path, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::sync::watch;

use crate::{cli::Error, protocol::REST_PATH};

pub const REQUEST: &str = r#"{"multiClusterSetting":{"enabled":true},"gameServerSelectors":[{"matchLabels":{"agones.dev/fleet":"arena"}}]}"#;
/// One cluster alone can carry this rate, so a failover loses no call.
const BETWEEN_CALLS: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Matchmaker {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    url: String,
}

impl Matchmaker {
    pub fn new(certs: &Path, gateway: SocketAddr) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(certs.join("ca.crt"))?)?;
        let chain = vec![CertificateDer::from_pem_file(certs.join("tls.crt"))?];
        let key = PrivateKeyDer::from_pem_file(certs.join("tls.key"))?;
        let tls = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_only()
            .enable_http2()
            .build();
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector),
            url: format!("https://{gateway}{REST_PATH}"),
        })
    }

    pub async fn allocate(&self) -> Result<serde_json::Value, Error> {
        let request = http::Request::post(&self.url).body(REQUEST.into())?;
        let (head, body) = self.client.request(request).await?.into_parts();
        let answer = serde_json::from_slice(&body.collect().await?.to_bytes())?;
        if !head.status.is_success() {
            return Err(format!("the gateway answered {}: {answer}", head.status).into());
        }
        Ok(answer)
    }

    /// Calls at a steady rate while `wanted`. Failures are left for the status page to show.
    pub async fn keep_calling(&self, mut wanted: watch::Receiver<bool>) {
        while wanted.wait_for(|wanted| *wanted).await.is_ok() {
            let caller = self.clone();
            tokio::spawn(async move { caller.allocate().await });
            tokio::time::sleep(BETWEEN_CALLS).await;
        }
    }
}
