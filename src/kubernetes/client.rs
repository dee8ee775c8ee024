//! The connection to the API server.

use std::time::Duration;

use allocgate_net::tls::https::trust_only;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{ConfigExt, retry::RetryPolicy};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder, retry::RetryLayer};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// When a load balancer fails over, all connections die silently, and a request that takes one can
/// only time out. Dropping the idle ones this soon makes way for new ones.
const IDLE_TIME: Duration = Duration::from_secs(5);

/// Connects by `KUBECONFIG`, or else as the pod. It never reads `~/.kube/config`, because a service
/// must not follow whichever context someone last used.
pub async fn connect() -> Result<Client, String> {
    client_for(configuration().await?)
}

/// kube repeats a request after a 504, although that write may have landed. This client does not.
pub async fn connect_without_retries() -> Result<Client, String> {
    let mut config = configuration().await?;
    config.default_retry = false;
    client_for(config)
}

async fn configuration() -> Result<Config, String> {
    let from_file = |error| format!("KUBECONFIG: {error}");
    let mut config = match Kubeconfig::from_env().map_err(from_file)? {
        Some(file) => Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
            .await
            .map_err(from_file)?,
        None => Config::incluster().map_err(|error| {
            format!("set KUBECONFIG, or run in a pod with a service account token ({error})")
        })?,
    };
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    Ok(config)
}

fn client_for(config: Config) -> Result<Client, String> {
    let client = match config.proxy_url {
        Some(_) => Client::try_from(config).map_err(BoxError::from),
        None => direct_client(&config),
    };
    client.map_err(|error| format!("the Kubernetes client: {error}"))
}

/// kube's client, but with our rules of trust, and without the delay that TCP puts on small packets.
fn direct_client(config: &Config) -> Result<Client, BoxError> {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let mut tls = config.rustls_client_config()?;
    // Like kubectl, our rules accept a server that presents its self-signed CA certificate as its
    // own. A pod's CA file is left to kube, which reloads it.
    if let Some(roots) = &config.root_cert
        && config.root_cert_file.is_none()
        && !config.accept_invalid_certs
    {
        trust_only(&mut tls, roots);
    }
    let mut https = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = FixedServerNameResolver::new(name.clone().try_into()?);
        https = https.with_server_name_resolver(name);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIME)
        .build(https.enable_http1().wrap_connector(tcp));
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(
            config
                .default_retry
                .then(|| RetryLayer::new(RetryPolicy::server_retry())),
        )
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}
