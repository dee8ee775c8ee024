//! Calls through tonic, as raw bytes, so that a test sees fields the schema lacks.

use std::{error::Error, sync::LazyLock};

use allocgate_api::DESCRIPTOR_SET;
use bytes::{Buf, BufMut, Bytes};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::Value;
use tonic::{
    Code, Status,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    metadata::MetadataMap,
};
use tower::ServiceExt;

use super::{Call, LIMIT, Reply};

pub const ALLOCATE: &str = "/allocation.AllocationService/Allocate";

/// One HTTP/2 connection, remade when it ends. tonic's own channel would race
/// the server to enforce `grpc-timeout`.
pub type Channel = Client<HttpsConnector<HttpConnector>, tonic::body::Body>;

pub async fn send(call: Call) -> Reply {
    let limit = call.timeout.unwrap_or(LIMIT);
    let reply = tokio::time::timeout(limit, exchange(call)).await;
    reply.unwrap_or_else(|_| Reply::unanswered("the caller hung up"))
}

async fn exchange(call: Call) -> Reply {
    let channel = call.channel.get_or_init(|| connect(&call)).clone();
    let message = call.raw.clone().unwrap_or_else(|| to_protobuf(&call.json));
    let path = call.path.as_deref().unwrap_or(ALLOCATE).parse().unwrap();
    let origin = call.origin(call.grpc_address.expect("gRPC is off"));
    // Headers go in beneath tonic, which would drop some of them.
    let headers = call.headers;
    let channel = channel.map_request(move |mut request: http::Request<_>| {
        for (name, value) in &headers {
            let name = http::HeaderName::try_from(name).unwrap();
            request
                .headers_mut()
                .append(name, value.try_into().unwrap());
        }
        request
    });
    let mut client = tonic::client::Grpc::with_origin(channel, origin.parse().unwrap());
    if let Err(error) = client.ready().await {
        return Reply::unanswered(&format!("{error:?}"));
    }
    match client.unary(tonic::Request::new(message), path, Raw).await {
        Ok(response) => {
            let (metadata, bytes, _) = response.into_parts();
            let json = to_json(bytes.clone());
            Reply {
                json,
                ..reply(Code::Ok, "", metadata, bytes)
            }
        }
        Err(status) if status.source().is_some() => Reply::unanswered(&format!("{status:?}")),
        Err(status) => {
            let details = Bytes::copy_from_slice(status.details());
            reply(
                status.code(),
                status.message(),
                status.metadata().clone(),
                details,
            )
        }
    }
}

fn reply(code: Code, message: &str, metadata: MetadataMap, bytes: Bytes) -> Reply {
    let headers = metadata.into_headers();
    let headers = headers.iter().map(|(name, value)| {
        (
            name.to_string(),
            String::from_utf8_lossy(value.as_bytes()).into(),
        )
    });
    Reply {
        headers: headers.collect(),
        bytes,
        ..Reply::new(code, message)
    }
}

fn connect(call: &Call) -> Channel {
    let certificates = |pem: &str| -> Vec<_> {
        CertificateDer::pem_slice_iter(pem.as_bytes())
            .map(Result::unwrap)
            .collect()
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(call.ca_pem.as_deref().unwrap_or_default()));
    let tls = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots);
    let tls = match &call.identity {
        Some(identity) => {
            let key = PrivateKeyDer::from_pem_slice(identity.key_pem.as_bytes()).unwrap();
            tls.with_client_auth_cert(certificates(&identity.cert_pem), key)
                .unwrap()
        }
        None => tls.with_no_client_auth(),
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = HttpsConnectorBuilder::new()
        .with_tls_config(tls)
        .https_or_http();
    let connector = connector.enable_http2().wrap_connector(tcp);
    Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build(connector)
}

fn descriptor(name: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTOR_SET).unwrap());
    POOL.get_message_by_name(name).unwrap()
}

fn to_protobuf(request: &Value) -> Bytes {
    let message = DynamicMessage::deserialize(descriptor("allocation.AllocationRequest"), request);
    message.unwrap().encode_to_vec().into()
}

fn to_json(answer: Bytes) -> Value {
    let options = SerializeOptions::new().skip_default_fields(false);
    let message = DynamicMessage::decode(descriptor("allocation.AllocationResponse"), answer);
    message.map_or(Value::Null, |message| {
        message
            .serialize_with_options(serde_json::value::Serializer, &options)
            .unwrap()
    })
}

struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
