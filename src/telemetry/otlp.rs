//! Turns the standard `OTEL_` variables into a tracer provider.
//!
//! Spans leave from the SDK's own thread through a bounded queue, so a slow
//! or absent collector costs spans, never calls. The SDK reads the sampler,
//! batch, header and resource variables itself.

use std::{env, fs, time::Duration};

use allocgate_net::tls;
use opentelemetry::{Key, KeyValue};
use opentelemetry_http::hyper::HyperClient;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use tokio::runtime::Handle;
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::LogLimit;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum OtlpError {
    #[error("OTEL_EXPORTER_OTLP_PROTOCOL is {0:?}; use grpc, http/protobuf or http/json")]
    Protocol(String),
    #[error("OTEL_TRACES_EXPORTER is {0:?}; use otlp or none")]
    Exporter(String),
    #[error("cannot read {path}, named by OTEL_EXPORTER_OTLP_{setting}: {cause}")]
    File {
        setting: &'static str,
        path: String,
        cause: std::io::Error,
    },
    #[error("the certificates for the trace collector are not usable: {0}")]
    Tls(#[from] tls::TlsError),
    #[error("cannot export traces: {0}")]
    Build(#[from] opentelemetry_otlp::ExporterBuildError),
}

/// None while the environment does not ask for traces. Needs a running tokio runtime.
pub fn provider_from_env() -> Result<Option<SdkTracerProvider>, OtlpError> {
    if !is_wanted()? {
        return Ok(None);
    }
    let exporter = match setting("PROTOCOL")
        .map(|name| name.to_lowercase())
        .as_deref()
    {
        None | Some("http/protobuf") => http_exporter(Protocol::HttpBinary)?,
        Some("http/json") => http_exporter(Protocol::HttpJson)?,
        Some("grpc") => grpc_exporter()?,
        Some(other) => return Err(OtlpError::Protocol(other.to_owned())),
    };
    let exporter = Exporter {
        inner: exporter,
        runtime: Handle::current(),
    };
    let provider = SdkTracerProvider::builder()
        .with_resource(resource())
        .with_batch_exporter(exporter);
    Ok(Some(provider.build()))
}

fn is_wanted() -> Result<bool, OtlpError> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    match variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase()) {
        None => Ok(setting("ENDPOINT").is_some()),
        Some(names) if names == "none" => Ok(false),
        Some(names) if names.split(',').any(|name| name.trim() == "otlp") => Ok(true),
        Some(names) => Err(OtlpError::Exporter(names)),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// An exporter setting. The one for traces wins over the one for all signals.
fn setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn file(name: &'static str) -> Result<Option<Vec<u8>>, OtlpError> {
    let read = |path: String| {
        fs::read(&path).map_err(|cause| OtlpError::File {
            setting: name,
            path,
            cause,
        })
    };
    setting(name).map(read).transpose()
}

fn resource() -> Resource {
    let service_name = Resource::builder().build().get(&Key::new("service.name"));
    let is_named = service_name.is_some_and(|name| !name.as_str().starts_with("unknown_service"));
    let builder = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if is_named {
        builder.build()
    } else {
        builder.with_service_name("allocgate").build()
    }
}

fn grpc_exporter() -> Result<opentelemetry_otlp::SpanExporter, OtlpError> {
    let builder = opentelemetry_otlp::SpanExporter::builder().with_tonic();
    // tonic loads the system's roots even for a plaintext endpoint, and a bare image has none.
    let is_plaintext =
        setting("ENDPOINT").is_none_or(|endpoint| match endpoint.split_once("://") {
            Some((scheme, _)) => scheme.eq_ignore_ascii_case("http"),
            None => setting("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true")),
        });
    if is_plaintext {
        return Ok(builder.build()?);
    }
    let mut tls = match file("CERTIFICATE")? {
        Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((cert, key)) = file("CLIENT_CERTIFICATE")?.zip(file("CLIENT_KEY")?) {
        tls = tls.identity(Identity::from_pem(cert, key));
    }
    Ok(builder.with_tls_config(tls).build()?)
}

fn http_exporter(protocol: Protocol) -> Result<opentelemetry_otlp::SpanExporter, OtlpError> {
    let identity = file("CLIENT_CERTIFICATE")?.zip(file("CLIENT_KEY")?);
    let identity = identity.map(|(cert, key)| tls::Identity::from_pem(&cert, &key));
    let connector = tls::https::connector(
        identity.transpose()?.as_ref(),
        file("CERTIFICATE")?.as_deref(),
    )?;
    let timeout = setting("TIMEOUT")
        .and_then(|millis| millis.parse().ok())
        .map_or(DEFAULT_TIMEOUT, Duration::from_millis);
    Ok(opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_protocol(protocol)
        .with_http_client(HyperClient::new(connector, timeout, None))
        .build()?)
}

/// Runs exports on tokio, since the SDK's own thread has no runtime, and logs the failures that the
/// SDK would swallow.
#[derive(Debug)]
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        static LIMIT: LogLimit = LogLimit::new();
        let spans = batch.len();
        let result = self.runtime.block_on(self.inner.export(batch));
        if let Err(error) = &result
            && let Some(suppressed) = LIMIT.allow()
        {
            tracing::warn!(%error, spans, suppressed, "could not export traces");
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
