//! One unary gRPC call on an HTTP/2 stream.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use allocgate_api::{
    clip, grpc,
    headers::{self, find},
};
use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{ResponseFuture, SendRequest};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version, header};
use percent_encoding::percent_decode;

use super::{Address, BodyError, link::Slot, read_body};
use crate::upstream::{self, Peer, RawReply, Stream};

/// This is the largest message that gRPC clients accept by default.
const MAX_ANSWER_BYTES: usize = 4 << 20;
const MAX_MESSAGE_BYTES: usize = 1000;

/// A request that is on its way. Dropping it resets the stream.
pub struct Exchange(ResponseFuture);

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    /// The protocol guarantees that the peer did not act on the request.
    #[error("not processed: {0}")]
    Returned(h2::Error),
    #[error("the answer was lost: {0}")]
    Lost(h2::Error),
    #[error("malformed answer: {0}")]
    Malformed(String),
}

/// A stream in a slot that is reserved on one of the address's links.
pub fn stream(address: &Arc<Address>, (slot, mut sender): (Slot, SendRequest<Bytes>)) -> Stream {
    let (history, address) = (address.history.clone(), address.clone());
    let send = move |method, headers, frame| {
        let uri = match method {
            upstream::Method::Allocate => &address.dialer.allocate_uri,
            upstream::Method::Servers => &address.dialer.servers_uri,
        };
        let started = Exchange::start(&mut sender, uri, headers, frame);
        let reply = async move {
            let reply = match started {
                Ok(exchange) => exchange.reply().await,
                Err(fault) => Err(fault),
            };
            reply.unwrap_or_else(|fault| fault.into_reply(&slot))
        };
        reply.boxed()
    };
    Stream {
        address: history,
        send: Box::new(send),
    }
}

impl Fault {
    fn into_reply(self, slot: &Slot) -> RawReply {
        let why = self.to_string();
        match self {
            Self::Returned(error) => RawReply::Returned {
                why,
                is_its_fault: error.is_reset(),
            },
            Self::Lost(error) => RawReply::Lost {
                why,
                is_its_fault: error.is_reset() || !slot.link.blamed.swap(true, Relaxed),
            },
            Self::Malformed(_) => RawReply::Lost {
                why,
                is_its_fault: true,
            },
        }
    }
}

impl Exchange {
    pub(super) fn start(
        sender: &mut SendRequest<Bytes>,
        uri: &Uri,
        mut headers: HeaderMap,
        frame: Bytes,
    ) -> Result<Self, Fault> {
        headers.insert(header::CONTENT_TYPE, grpc::CONTENT_TYPE);
        headers.insert(header::TE, const { HeaderValue::from_static("trailers") });
        let mut request = http::Request::new(());
        *request.method_mut() = Method::POST;
        *request.version_mut() = Version::HTTP_2;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers;
        let (response, mut body) = sender
            .send_request(request, false)
            .map_err(Fault::Returned)?;
        // A cluster cannot allocate from headers alone, so a failure here is safe to retry.
        body.send_data(frame, true).map_err(Fault::Returned)?;
        Ok(Self(response))
    }

    pub(super) async fn reply(self) -> Result<RawReply, Fault> {
        let (head, mut stream) = self.0.await.map_err(before_headers)?.into_parts();
        if let Some(status) = find(&head.headers, &grpc::STATUS).filter(|status| *status != "0") {
            return error_status(status, &head.headers);
        }
        if head.status != StatusCode::OK {
            return Ok(RawReply::Http(head.status));
        }
        let body = read_body(&mut stream, MAX_ANSWER_BYTES)
            .await
            .map_err(|error| match error {
                BodyError::TooLarge => Fault::Malformed("larger than 4 MiB".into()),
                BodyError::Stream(error) => Fault::Lost(error),
            })?;
        let trailers = stream.trailers().await.map_err(Fault::Lost)?;
        let Some((status, trailers)) = trailers
            .as_ref()
            .and_then(|all| Some((find(all, &grpc::STATUS)?, all)))
        else {
            return Err(Fault::Malformed("no grpc-status after the message".into()));
        };
        if status != "0" {
            return error_status(status, trailers);
        }
        // We offer no compression, so none may come back.
        let message = grpc::unframe(body, false, 0);
        message
            .map(|message| RawReply::Message {
                message,
                from: peer(&head.headers),
            })
            .map_err(|error| Fault::Malformed(error.to_string()))
    }
}

/// h2 reports a peer's GOAWAY only to the streams above its last id, which the peer has not
/// processed. So such a request is safe to send again, as is one that got REFUSED_STREAM.
fn before_headers(error: h2::Error) -> Fault {
    let refused = error.reason() == Some(h2::Reason::REFUSED_STREAM);
    if error.is_remote() && (error.is_go_away() || refused) {
        Fault::Returned(error)
    } else {
        Fault::Lost(error)
    }
}

fn peer(fields: &HeaderMap) -> Peer {
    let by_name = fields.keys().find_map(|name| match name {
        name if name == headers::ATTEMPTS => Some(Peer::Gateway),
        name if name == headers::AGENT => Some(Peer::Agent),
        _ => None,
    });
    by_name.unwrap_or(Peer::Allocator)
}

fn error_status(status: &HeaderValue, fields: &HeaderMap) -> Result<RawReply, Fault> {
    let code = status.to_str().ok().and_then(|status| status.parse().ok());
    let message = fields
        .get(&grpc::MESSAGE)
        .map_or(&[][..], HeaderValue::as_bytes);
    Ok(RawReply::Status {
        code: code.ok_or_else(|| Fault::Malformed("grpc-status is not a number".into()))?,
        message: clip(
            &percent_decode(message).decode_utf8_lossy(),
            MAX_MESSAGE_BYTES,
        ),
        from: peer(fields),
    })
}
