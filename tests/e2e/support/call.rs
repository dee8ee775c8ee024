//! One request, described once and sent by any of four clients that we did not write.

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use serde_json::{Value, json};

use super::{Issued, PKI, Reply, grpc, programs};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    Tonic,
    Grpcurl,
    CurlHttp1,
    CurlHttp2,
}

impl Via {
    pub const ALL: [Self; 4] = [Self::Tonic, Self::Grpcurl, Self::CurlHttp1, Self::CurlHttp2];
    /// One client for each protocol.
    pub const BOTH: [Self; 2] = [Self::Tonic, Self::CurlHttp2];

    pub fn is_rest(self) -> bool {
        matches!(self, Self::CurlHttp1 | Self::CurlHttp2)
    }
}

/// Owns all it needs, so `tokio::spawn(call.grpc())` works, and aborting that
/// task is a caller hanging up.
#[derive(Clone)]
pub struct Call {
    pub(super) grpc_address: Option<SocketAddr>,
    pub(super) http_address: Option<SocketAddr>,
    /// `None`: plaintext.
    pub(super) ca_pem: Option<String>,
    pub(super) identity: Option<Issued>,
    pub(super) channel: Arc<OnceLock<grpc::Channel>>,
    pub(super) json: Value,
    pub(super) raw: Option<Bytes>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) timeout: Option<Duration>,
    pub(super) path: Option<String>,
    pub(super) arguments: Vec<String>,
}

impl Call {
    /// A multi-cluster request for any server, from the trusted matchmaker.
    pub fn to(grpc_address: Option<SocketAddr>, http_address: Option<SocketAddr>) -> Self {
        Self {
            grpc_address,
            http_address,
            ca_pem: Some(PKI.callers.cert_pem()),
            identity: Some(PKI.matchmaker.clone()),
            channel: Arc::default(),
            json: json!({"multiClusterSetting": {"enabled": true}}),
            raw: None,
            headers: Vec::new(),
            timeout: None,
            path: None,
            arguments: Vec::new(),
        }
    }

    /// Sets one top-level field of the request.
    pub fn field(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.json[name] = value.into();
        self
    }

    /// Replaces the whole request.
    pub fn json(mut self, request: Value) -> Self {
        self.json = request;
        self
    }

    /// Sends exactly these bytes: protobuf from tonic, the body from curl and grpcurl.
    pub fn raw(mut self, bytes: impl Into<Bytes>) -> Self {
        self.raw = Some(bytes.into());
        self
    }

    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends `grpc-timeout` but keeps waiting, so the reply is the server's own.
    pub fn deadline(self, deadline: Duration) -> Self {
        self.header("grpc-timeout", format!("{}m", deadline.as_millis()))
    }

    /// Hangs up after this long, having told the server nothing (grpcurl does tell it).
    pub fn hang_up_after(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Another URL path, or another gRPC method as `/package.Service/Method`.
    pub fn path(mut self, path: &str) -> Self {
        self.path = Some(path.into());
        self
    }

    /// More arguments for curl or grpcurl.
    pub fn arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments
            .extend(arguments.iter().map(ToString::to_string));
        self
    }

    pub fn identity(mut self, identity: &Issued) -> Self {
        self.identity = Some(identity.clone());
        self.new_connection()
    }

    /// Shows no client certificate.
    pub fn anonymous(mut self) -> Self {
        self.identity = None;
        self.new_connection()
    }

    /// The CA to verify the server with.
    pub fn trust(mut self, ca_pem: &str) -> Self {
        self.ca_pem = Some(ca_pem.into());
        self.new_connection()
    }

    pub fn plaintext(mut self) -> Self {
        self.ca_pem = None;
        self.new_connection()
    }

    /// Gives this call, and its later clones, a gRPC connection of their own.
    pub fn new_connection(mut self) -> Self {
        self.channel = Arc::default();
        self
    }

    pub(super) fn origin(&self, address: SocketAddr) -> String {
        let scheme = if self.ca_pem.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{address}")
    }

    pub async fn grpc(self) -> Reply {
        self.via(Via::Tonic).await
    }

    pub async fn rest(self) -> Reply {
        self.via(Via::CurlHttp2).await
    }

    pub async fn via(self, client: Via) -> Reply {
        match client {
            Via::Tonic => grpc::send(self).await,
            Via::Grpcurl => programs::grpcurl(self).await,
            Via::CurlHttp1 => programs::curl(self, "--http1.1").await,
            Via::CurlHttp2 => programs::curl(self, "--http2-prior-knowledge").await,
        }
    }

    /// This many gRPC calls at once.
    pub async fn burst(self, calls: usize) -> Vec<Reply> {
        futures_util::future::join_all((0..calls).map(|_| self.clone().grpc())).await
    }
}
