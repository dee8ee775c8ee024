//! An agent's port: Agones's allocation API over gRPC and REST, and the list for gateways.

use std::{future::poll_fn, sync::Arc};

use allocgate_agent::{Agent, Refusal};
use allocgate_api::{
    Failure, GRPC_PATH, INVALID_REQUEST_STATUS, REST_PATH, SERVERS_PATH, grpc, headers, json,
};
use allocgate_core::gateway::Caller;
use allocgate_telemetry::Protocol;
use bytes::Bytes;
use http::{HeaderValue, Method, Response, StatusCode, header, request::Parts};
use prost::Message;

use super::{
    dispatch::Target,
    exchange::{Exchange, Transport},
    replies,
    session::Session,
};

/// `None` for gRPC's health and reflection, and for a gRPC method that does not exist.
pub fn target(protocol: Protocol, head: &Parts) -> Option<Target> {
    Some(match (protocol, &head.method, head.uri.path()) {
        (Protocol::Grpc, &Method::POST, GRPC_PATH) | (Protocol::Rest, &Method::POST, REST_PATH) => {
            Target::Allocate
        }
        (Protocol::Grpc, &Method::POST, SERVERS_PATH) => Target::List,
        (Protocol::Grpc, ..) => return None,
        (_, &Method::GET | &Method::HEAD, "/ready") => Target::Ready,
        (_, _, REST_PATH) => Target::Refused(Failure::Unimplemented("Method Not Allowed".into())),
        _ => Target::Refused(Failure::NotFound),
    })
}

impl Session {
    pub(super) async fn ask_agent(
        &self,
        agent: &Arc<Agent>,
        target: Target,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) {
        let protocol = exchange.protocol;
        let mut response = match target {
            Target::Ready => replies::readiness(self.edge.readiness(), &head.method),
            target => match self.agents_answer(agent, target, head, exchange).await {
                Ok(message) => with_content_type(protocol, encode(protocol, &message)),
                Err(refusal) => refuse(protocol, &refusal),
            },
        };
        if head.method == Method::HEAD {
            response.body_mut().clear();
        }
        mark(response.headers_mut());
        exchange.send(response);
    }

    async fn agents_answer(
        &self,
        agent: &Arc<Agent>,
        target: Target,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) -> Result<Vec<u8>, Refusal> {
        if let Target::Refused(failure) = target {
            return Err(failure.into());
        }
        self.check_trust()?;
        let message = self.message(&head.headers, exchange).await?;
        let answer = async {
            Ok(match target {
                Target::List => agent.serve_list(&message).await?.encode_to_vec(),
                _ => {
                    let within = headers::write_within(&head.headers);
                    agent.serve(&message, within).await?.encode_to_vec()
                }
            })
        };
        tokio::select! {
            biased;
            () = poll_fn(|cx| exchange.poll_gone(cx)) => Err(Failure::CallerGone.into()),
            answer = answer => answer,
        }
    }
}

/// Tells a gateway that an agent has answered.
pub fn mark(fields: &mut http::HeaderMap) {
    fields.insert(&headers::AGENT, HeaderValue::from_static("1"));
}

fn encode(protocol: Protocol, message: &[u8]) -> Bytes {
    match protocol {
        Protocol::Grpc => grpc::frame_with(message.len(), |out| out.extend_from_slice(message)),
        Protocol::Rest => json::write_response(message).expect("we encoded it").into(),
    }
}

fn with_content_type(protocol: Protocol, body: Bytes) -> Response<Bytes> {
    let response =
        Response::builder().header(header::CONTENT_TYPE, replies::content_type(protocol));
    response.body(body).expect("a constant header")
}

fn refuse(protocol: Protocol, Refusal { status, code }: &Refusal) -> Response<Bytes> {
    let mut response = with_content_type(protocol, Bytes::new());
    if protocol == Protocol::Grpc {
        status.add_grpc_headers(response.headers_mut());
        response.headers_mut().insert(&grpc::STATUS, (*code).into());
        return response;
    }
    // Agones's REST layer has no status for that code, and falls back to 500.
    *response.status_mut() = match *code {
        INVALID_REQUEST_STATUS => StatusCode::INTERNAL_SERVER_ERROR,
        _ => status.codes.http,
    };
    let body = serde_json::json!({"code": code, "message": status.message, "details": []});
    response.map(|_| body.to_string().into())
}
