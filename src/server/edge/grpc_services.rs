//! gRPC health and reflection: tonic's services, on an h2 stream.

use std::future::poll_fn;

use allocgate_api::{
    DESCRIPTOR_SET, GATEWAY_DESCRIPTOR_SET, pb::allocation_service_server::SERVICE_NAME,
};
use futures_util::stream;
use h2::{Reason, RecvStream, SendStream, server::SendResponse};
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::time::timeout;
use tonic::{body::Body, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use tower::ServiceExt;

use super::{
    ANSWER_TIMEOUT, agent,
    exchange::{Outgoing, head_bytes},
    room::Reservation,
};

/// The empty name stands for the whole server.
const HEALTH_NAMES: [&str; 2] = ["", SERVICE_NAME];
/// The limit is small because a request to these services holds only one name.
const MAX_MESSAGE_BYTES: usize = 4 << 10;
/// A caller can send this much before we read any. Reflection reads no request while an answer is
/// unread.
const STREAM_WINDOW: usize = 64 << 10;

pub struct GrpcServices {
    routes: Routes,
    health: HealthReporter,
    is_agent: bool,
}

impl GrpcServices {
    pub async fn new(is_agent: bool) -> Self {
        let (health, health_service) = tonic_health::server::health_reporter();
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(if is_agent {
                    DESCRIPTOR_SET
                } else {
                    GATEWAY_DESCRIPTOR_SET
                })
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                // Without these, grpcurl shows a failure's details as base64.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let v1 = reflection().build_v1().expect("our own descriptors");
        let v1alpha = reflection().build_v1alpha().expect("our own descriptors");
        let routes = Routes::new(health_service.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(v1.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(v1alpha.max_decoding_message_size(MAX_MESSAGE_BYTES));
        let services = Self {
            routes: routes.prepare(),
            health,
            is_agent,
        };
        // An agent serves only once its view is current.
        services.set_serving(!is_agent).await;
        services
    }

    pub async fn set_serving(&self, is_serving: bool) {
        let status = match is_serving {
            true => ServingStatus::Serving,
            false => ServingStatus::NotServing,
        };
        for name in HEALTH_NAMES {
            self.health.set_service_status(name, status).await;
        }
    }

    /// Ends with the response, or when the caller resets the stream.
    pub async fn serve(
        &self,
        head: Parts,
        body: RecvStream,
        mut respond: SendResponse<Outgoing>,
        mut reservation: Reservation<'_>,
    ) {
        let is_reflection = head.uri.path().starts_with("/grpc.reflection.");
        let most = if is_reflection { STREAM_WINDOW } else { 0 } + MAX_MESSAGE_BYTES;
        if !reservation.resize(head_bytes(&head) + most) {
            return respond.send_reset(Reason::REFUSED_STREAM);
        }
        let request = Request::from_parts(head, body).map(|mut body| {
            StreamBody::new(stream::poll_fn(move |cx| {
                body.poll_data(cx).map_ok(|chunk| {
                    let _ = body.flow_control().release_capacity(chunk.len());
                    Frame::data(chunk)
                })
            }))
        });
        let Ok(response) = self.routes.clone().oneshot(request).await;
        let (mut head, body) = response.into_parts();
        if self.is_agent {
            agent::mark(&mut head.headers);
        }
        let ended = body.is_end_stream();
        if let Ok(stream) = respond.send_response(Response::from_parts(head, ()), ended)
            && !ended
        {
            pipe(body, stream).await;
        }
    }
}

async fn pipe(mut body: Body, mut stream: SendStream<Outgoing>) -> Option<()> {
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame?.ok()?,
            _ = poll_fn(|cx| stream.poll_reset(cx)) => return None,
        };
        match frame.into_data() {
            Ok(data) => {
                let (data, taken) = Outgoing::new(data);
                stream.send_data(data, false).ok()?;
                if timeout(ANSWER_TIMEOUT, taken).await.is_err() {
                    stream.send_reset(Reason::CANCEL);
                    return None;
                }
            }
            Err(frame) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
        }
    }
}
