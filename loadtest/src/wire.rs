//! The part of Agones's allocation API that the generator and the backend use.
//!
//! Strings are `Bytes` and maps are lists of pairs. The encoding is the same, and
//! decoding copies nothing, which keeps both ends cheaper than the proxy between them.

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

pub const GRPC_PATH: &str = "/allocation.AllocationService/Allocate";
pub const HEALTH_PATH: &str = "/grpc.health.v1.Health/Check";
pub const REST_PATH: &str = "/gameserverallocation";
pub const ATTEMPT_LABEL: &str = "allocgate.dev/attempt";
/// Unique to each call. It ties an answer to its call, and marks the server for clean-up.
pub const CALL_LABEL: &str = "loadtest.allocgate.dev/call";
pub const STATE_ALLOCATED: i32 = 1;

const FRAME_HEADER: usize = 5;
pub const MAX_BODY: usize = 4 << 20;

#[derive(Clone, Message)]
pub struct Pair {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

impl Pair {
    pub fn new(key: impl Into<Bytes>, value: impl Into<Bytes>) -> Self {
        Self {
            key: key.into(),
            value: value.into(),
        }
    }
}

#[derive(Message)]
pub struct Request {
    #[prost(bytes = "bytes", tag = "1")]
    pub namespace: Bytes,
    #[prost(message, optional, tag = "2")]
    pub multi_cluster: Option<MultiCluster>,
    #[prost(message, optional, tag = "7")]
    pub metadata: Option<Metadata>,
    #[prost(message, repeated, tag = "8")]
    pub selectors: Vec<Selector>,
}

#[derive(Message)]
pub struct MultiCluster {
    #[prost(bool, tag = "1")]
    pub enabled: bool,
    #[prost(message, optional, tag = "2")]
    pub policy_selector: Option<Selector>,
}

/// A `GameServerSelector`; without a state, also a `LabelSelector`.
#[derive(Message)]
pub struct Selector {
    #[prost(message, repeated, tag = "1")]
    pub match_labels: Vec<Pair>,
    #[prost(int32, tag = "2")]
    pub state: i32,
}

#[derive(Message)]
pub struct Metadata {
    #[prost(message, repeated, tag = "1")]
    pub labels: Vec<Pair>,
    #[prost(message, repeated, tag = "2")]
    pub annotations: Vec<Pair>,
}

#[derive(Message)]
pub struct Response {
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(message, repeated, tag = "3")]
    pub ports: Vec<Port>,
    #[prost(bytes = "bytes", tag = "4")]
    pub address: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    pub node_name: Bytes,
    #[prost(bytes = "bytes", tag = "6")]
    pub source: Bytes,
    #[prost(message, optional, tag = "7")]
    pub metadata: Option<Metadata>,
    #[prost(message, repeated, tag = "8")]
    pub addresses: Vec<Pair>,
}

#[derive(Message)]
pub struct Port {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(int32, tag = "2")]
    pub port: i32,
}

/// A message as the body of a unary gRPC call.
pub fn frame(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut body = Vec::with_capacity(FRAME_HEADER + length);
    body.put_u8(0);
    body.put_u32(length as u32);
    message.encode(&mut body).expect("a Vec grows as needed");
    body.into()
}

/// `None` unless the body is exactly one uncompressed, well-formed message.
pub fn unframe<M: Message + Default>(mut body: Bytes) -> Option<M> {
    let (compressed, length) = (body.try_get_u8().ok()?, body.try_get_u32().ok()?);
    if compressed != 0 || length as usize != body.len() {
        return None;
    }
    M::decode(body).ok()
}

/// Reads a stream's data to its end. A body in one piece, the usual case, is not copied.
pub async fn read_body(stream: &mut h2::RecvStream) -> Result<Bytes, h2::Error> {
    let mut body = Bytes::new();
    while let Some(chunk) = stream.data().await {
        let chunk = chunk?;
        stream.flow_control().release_capacity(chunk.len())?;
        if body.is_empty() {
            body = chunk;
        } else if body.len() + chunk.len() > MAX_BODY {
            return Err(h2::Reason::ENHANCE_YOUR_CALM.into());
        } else if !chunk.is_empty() {
            let mut joined = Vec::from(body);
            joined.extend_from_slice(&chunk);
            body = joined.into();
        }
    }
    Ok(body)
}
