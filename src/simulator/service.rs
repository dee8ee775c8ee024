//! gRPC, its health and reflection, and REST, as Agones serves them on one port.
//!
//! Allocate is framed by hand: tonic can neither show a request's raw bytes nor
//! send a status outside gRPC's own.

use std::{convert::Infallible, future::pending, sync::Arc};

use allocgate_api::{DESCRIPTOR_SET, GRPC_PATH, REST_PATH, SERVERS_PATH, headers, json};
use bytes::{BufMut, Bytes};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use tokio::sync::Notify;
use tonic::{Code, body::Body, service::Routes};
use tonic_health::pb::{HealthCheckResponse, health_check_response::ServingStatus};
use tower::ServiceExt;

use super::{
    allocator::{Allocator, Caller, Reply, STATUSES},
    faults::Health,
};

type Request = http::Request<Incoming>;
type Response = http::Response<Body>;

const HEALTH_PATH: &str = "/grpc.health.v1.Health/Check";
/// grpc-go's default, which Agones keeps.
const MAX_BODY: usize = 4 << 20;

pub fn reflection() -> Result<Routes, tonic_reflection::server::Error> {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(builder().build_v1()?).add_service(builder().build_v1alpha()?))
}

/// Serves the calls of one connection.
pub struct Service {
    pub allocator: Arc<Allocator>,
    pub reflection: Routes,
    pub caller: Caller,
    /// Tells the connection's task to cut it.
    pub disconnect: Notify,
}

impl Service {
    /// An error resets the stream with its reason.
    pub async fn call(self: Arc<Self>, request: Request) -> Result<Response, h2::Error> {
        let content_type = request.headers().get(CONTENT_TYPE);
        let is_grpc =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
        let reply = match (is_grpc, request.uri().path()) {
            (true, GRPC_PATH) => self.allocate(request, unframe).await,
            (true, HEALTH_PATH) => self.health(request).await,
            (true, SERVERS_PATH) if let Some(agent) = &self.allocator.agent => {
                match read_body(request.into_body()).await.and_then(unframe) {
                    Ok(message) => Reply::from_agent(agent.current().serve_list(&message).await),
                    Err(reply) => reply,
                }
            }
            (true, _) => {
                let Ok(response) = self.reflection.clone().oneshot(request).await;
                return Ok(response);
            }
            (false, REST_PATH) if request.method() == Method::POST => {
                self.allocate(request, from_json).await
            }
            (false, REST_PATH) => {
                discard_body(request).await;
                Reply::status(Code::Unimplemented, "Method Not Allowed")
            }
            (false, _) => {
                discard_body(request).await;
                Reply::status(Code::NotFound, "Not Found")
            }
        };
        let status = if is_grpc { grpc_status } else { rest_status };
        let mut response = match reply {
            Reply::Message(message) if is_grpc => Ok(grpc_message(&message)),
            Reply::Message(message) => Ok(match json::write_response(&message) {
                Ok(body) => rest(200, body),
                Err(error) => rest_status(Code::Internal as u32, &error.to_string()),
            }),
            Reply::Status(code, message) => Ok(status(code, &message)),
            // It lacks an agent's mark, with which it would mean that nothing was allocated.
            Reply::ProxyError => {
                return Ok(status(Code::Unavailable as u32, "the answer was lost"));
            }
            Reply::Http(status) => Ok(rest(status, Vec::new())),
            Reply::Reset(reason) => Err(reason.into()),
            Reply::Disconnect => {
                self.disconnect.notify_one();
                pending().await
            }
            Reply::Never => pending().await,
        };
        if let (Ok(response), Some(_)) = (&mut response, &self.allocator.agent) {
            response.headers_mut().insert(&headers::AGENT, 1.into());
        }
        response
    }

    async fn allocate(&self, request: Request, read: fn(Bytes) -> Result<Bytes, Reply>) -> Reply {
        let (head, body) = request.into_parts();
        match read_body(body).await.and_then(read) {
            Ok(message) => {
                self.allocator
                    .call(message, head.headers, &self.caller)
                    .await
            }
            Err(reply) => reply,
        }
    }

    async fn health(&self, request: Request) -> Reply {
        discard_body(request).await;
        let health = self.allocator.faults.lock().health;
        self.allocator.journal.lock().health_checks += 1;
        let status = match health {
            Health::Serving => ServingStatus::Serving.into(),
            Health::NotServing => ServingStatus::NotServing.into(),
            Health::Unimplemented => return Reply::status(Code::Unimplemented, "unknown service"),
        };
        Reply::Message(HealthCheckResponse { status }.encode_to_vec().into())
    }
}

async fn read_body(body: Incoming) -> Result<Bytes, Reply> {
    match Limited::new(body, MAX_BODY).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) => Err(Reply::status(Code::InvalidArgument, error.to_string())),
    }
}

/// An unread body would reset the stream, and some clients report that in place of the answer.
async fn discard_body(request: Request) {
    let _ = read_body(request.into_body()).await;
}

fn unframe(body: Bytes) -> Result<Bytes, Reply> {
    match body.split_first_chunk::<5>() {
        Some(([0, length @ ..], message))
            if u32::from_be_bytes(*length) as usize == message.len() =>
        {
            Ok(body.slice(5..))
        }
        Some(([1, _, _, _, _], _)) => Err(Reply::status(
            Code::Unimplemented,
            "no decompressor is installed",
        )),
        _ => Err(Reply::status(
            Code::Internal,
            "the body is not one gRPC message",
        )),
    }
}

fn from_json(body: Bytes) -> Result<Bytes, Reply> {
    match json::read_request_as_agones(&body) {
        Ok(request) => Ok(request.message.into()),
        Err(error) => Err(Reply::status(Code::InvalidArgument, error.to_string())),
    }
}

fn grpc_message(message: &[u8]) -> Response {
    let mut framed = vec![0];
    framed.put_u32(message.len() as u32);
    framed.put_slice(message);
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    let body =
        Full::<Bytes>::from(framed).with_trailers(async { Some(Ok::<_, Infallible>(trailers)) });
    respond("application/grpc", Body::new(body))
}

fn grpc_status(code: u32, message: &str) -> Response {
    let mut response = respond("application/grpc", Body::empty());
    response.headers_mut().insert("grpc-status", code.into());
    if let Ok(message) = utf8_percent_encode(message, NON_ALPHANUMERIC)
        .to_string()
        .try_into()
    {
        response.headers_mut().insert("grpc-message", message);
    }
    response
}

fn rest_status(code: u32, message: &str) -> Response {
    let status = match STATUSES.iter().find(|(_, paired)| *paired == code) {
        Some((status, _)) => *status,
        None if code == Code::Aborted as u32 => 409,
        None => 500,
    };
    let body = serde_json::json!({"code": code, "message": message, "details": []});
    rest(status, body.to_string().into())
}

fn rest(status: u16, body: Vec<u8>) -> Response {
    let mut response = respond("application/json", Body::new(Full::<Bytes>::from(body)));
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

fn respond(content_type: &'static str, body: Body) -> Response {
    let mut response = Response::new(body);
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
