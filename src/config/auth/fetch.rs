//! One fetch of an issuer's keys: HTTPS only, no redirects, bounded in size and time.
//!
//! The token of `tokenFile` goes only to the host and port that the clients file names, never to
//! one that a discovery document names.

use std::{error::Error, path::Path, time::Duration};

use allocgate_api::clip;
use allocgate_net::tls::https;
use bytes::Bytes;
use http::{HeaderValue, Request, Uri, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{
    client::{legacy::Client, proxy::matcher::Intercept},
    rt::TokioExecutor,
};
use serde::Deserialize;
use tokio::{task::spawn_blocking, time::timeout};

use super::{KeySet, proxy};
use crate::policy::{KeyAddress, Remote, https_url, quote};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
const MAX_ERROR_BYTES: usize = 700;

/// `folder` is the clients file's. The files that `remote` names are read anew each time.
pub async fn fetch_keys(issuer: &str, remote: &Remote, folder: &Path) -> Result<KeySet, String> {
    let fetch = async {
        let client = Https::new(remote, folder).await?;
        match &remote.address {
            KeyAddress::Keys(address) => client.get(address, KeySet::parse).await,
            KeyAddress::Discovery(at) => {
                let address = client.get(at, |body| keys_address(issuer, body)).await?;
                client.discovered_keys(&address).await
            }
        }
    };
    fetch
        .await
        .map_err(|error: String| clip(&error, MAX_ERROR_BYTES))
}

fn keys_address(issuer: &str, document: &[u8]) -> Result<Uri, String> {
    #[derive(Deserialize)]
    struct Discovery {
        issuer: String,
        jwks_uri: String,
    }
    let found: Discovery = serde_json::from_str(&encoding_rs::UTF_8.decode(document).0)
        .map_err(|error| format!("not an OpenID Connect discovery document: {error}"))?;
    if found.issuer != issuer {
        let found = quote(&found.issuer);
        return Err(format!(
            "it calls itself {found}; set issuer to exactly that"
        ));
    }
    https_url(&found.jwks_uri).ok_or_else(|| "its jwks_uri is no https:// URL".into())
}

/// A client for one issuer. Every address given to it has passed [`https_url`].
struct Https<'r> {
    /// The address in the clients file.
    configured: &'r Uri,
    ca: Option<Bytes>,
    authorization: Option<HeaderValue>,
}

impl<'r> Https<'r> {
    async fn new(remote: &'r Remote, folder: &Path) -> Result<Self, String> {
        let read = async |file: Option<&Path>| {
            let Some(path) = file.map(|file| folder.join(file)) else {
                return Ok(None);
            };
            let bytes = timeout(TIMEOUT, tokio::fs::read(&path)).await;
            (bytes.unwrap_or_else(|late| Err(late.into())).map(Some))
                .map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let ca = read(remote.ca_file.as_deref()).await?;
        let token = read(remote.token_file.as_deref()).await?;
        let bearer = |token: Vec<u8>| {
            let token = encoding_rs::UTF_8.decode(&token).0;
            let mut value = HeaderValue::try_from(format!("Bearer {}", token.trim()))
                .map_err(|_| "tokenFile must hold one line")?;
            value.set_sensitive(true);
            Ok::<_, String>(value)
        };
        let (KeyAddress::Keys(configured) | KeyAddress::Discovery(configured)) = &remote.address;
        Ok(Self {
            configured,
            ca: ca.map(Bytes::from),
            authorization: token.map(bearer).transpose()?,
        })
    }

    fn is_configured_host(&self, address: &Uri) -> bool {
        let origin = |url: &Uri| (url.host().map(str::to_ascii_lowercase), proxy::port(url));
        origin(address) == origin(self.configured)
    }

    /// Kubernetes's discovery names the API server by another address than its issuer's, and
    /// wants the token there too. The same path on the issuer's own host serves the same keys.
    async fn discovered_keys(&self, address: &Uri) -> Result<KeySet, String> {
        let error = match self.get(address, KeySet::parse).await {
            Err(error) if self.authorization.is_some() && !self.is_configured_host(address) => {
                error
            }
            fetched => return fetched,
        };
        let mut parts = address.clone().into_parts();
        parts.authority = self.configured.authority().cloned();
        let on_own_host = Uri::from_parts(parts).map_err(|error| error.to_string())?;
        self.get(&on_own_host, KeySet::parse).await.map_err(|_| {
            format!("{error}; tokenFile is not sent to a host that only discovery names, so if this one needs it, give the address as jwksUri")
        })
    }

    async fn get<T>(
        &self,
        address: &Uri,
        read: impl FnOnce(&[u8]) -> Result<T, String>,
    ) -> Result<T, String> {
        let proxy = proxy::for_address(address)?;
        let route = match &proxy {
            Some(proxy) => format!("{address} through HTTPS_PROXY {}", proxy.uri()),
            None => address.to_string(),
        };
        let found = match timeout(TIMEOUT, self.body(address, proxy)).await {
            Ok(Ok(body)) => read(&body),
            Ok(Err(error)) => Err(root_cause(&*error)),
            Err(_) => Err(format!("no answer within {TIMEOUT:?}")),
        };
        found.map_err(|error| format!("{route}: {error}"))
    }

    async fn body(
        &self,
        address: &Uri,
        proxy: Option<Intercept>,
    ) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
        // Some providers' firewalls turn away a request with no user agent.
        let mut request = Request::get(address).header(header::USER_AGENT, "allocgate");
        if let Some(authorization) = &self.authorization
            && self.is_configured_host(address)
        {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let (request, ca) = (request.body(Empty::<Bytes>::new())?, self.ca.clone());
        // The first use of the system's roots parses them all, so this is kept off the runtime.
        let send = move || {
            let (client, ca) = (Client::builder(TokioExecutor::new()), ca.as_deref());
            match proxy {
                Some(proxy) => {
                    https::tunnel(&proxy, ca).map(|it| client.build(it).request(request))
                }
                None => https::connector(None, ca).map(|it| client.build(it).request(request)),
            }
        };
        let response = (spawn_blocking(send).await?).map_err(|error| format!("caFile: {error}"))?;
        let response = response.await?;
        let advice = match response.status().as_u16() {
            200 => {
                let body = Limited::new(response.into_body(), MAX_DOCUMENT_BYTES);
                return Ok(body.collect().await?.to_bytes());
            }
            300..=399 => "; redirects are not followed, so give the final address as jwksUri",
            401 | 403 => "; if it wants a token, as Kubernetes does, name one in tokenFile",
            _ => "",
        };
        Err(format!("answered {}{advice}", response.status()).into())
    }
}

fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(cause) = error.source() {
        error = cause;
    }
    // rustls puts this prefix before our verifier's advice.
    error.to_string().replace("unexpected error: ", "")
}
