//! `/allocations`, and its gRPC twin `allocgate.v1.Allocations`.

use std::future::poll_fn;

use allocgate_api::{Failure, Operation, wire};
use allocgate_core::gateway::{Caller, Gateway, Inquiry, Reply, Success, request_id};
use allocgate_telemetry::Protocol;
use bytes::Bytes;
use http::{Method, request::Parts};

use super::{
    dispatch::{Target, grpc_message},
    exchange::{Exchange, Transport},
    replies,
    session::Session,
};

const REST_PATH: &str = "/allocations";
/// The handle's field number in `AllocationReference`.
const HANDLE_FIELD: u32 = 1;

pub fn target(protocol: Protocol, head: &Parts) -> Option<Target> {
    let path = head.uri.path();
    let operation = match (protocol, &head.method, path) {
        (Protocol::Grpc, &Method::POST, "/allocgate.v1.Allocations/Get") => Operation::Find,
        (Protocol::Grpc, &Method::POST, "/allocgate.v1.Allocations/Release") => Operation::Release,
        _ if protocol == Protocol::Grpc || handle_in(path).is_none() => return None,
        (_, &Method::GET, _) => Operation::Find,
        (_, &Method::DELETE, _) => Operation::Release,
        _ => {
            return Some(Target::Refused(Failure::Unimplemented(
                "Method Not Allowed".into(),
            )));
        }
    };
    Some(Target::Allocation(operation))
}

fn handle_in(path: &str) -> Option<&str> {
    match path.strip_prefix(REST_PATH)? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

impl Session {
    pub(super) async fn inquire(
        &self,
        gateway: &Gateway,
        operation: Operation,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) {
        let protocol = exchange.protocol;
        let result = self.carry_out(gateway, operation, head, exchange).await;
        gateway.count_inquiry(operation, result.as_ref().err());
        let request_id = &request_id(&head.headers);
        exchange.send(match result {
            Ok(Some(found)) => replies::response(
                protocol,
                Reply {
                    result: Ok(&found),
                    attempts: 0,
                    request_id,
                    queue: None,
                },
            ),
            Ok(None) => replies::accepted(protocol, request_id),
            Err(failure) => replies::refusal(gateway, protocol, &head.headers, failure),
        });
    }

    async fn carry_out(
        &self,
        gateway: &Gateway,
        operation: Operation,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) -> Result<Option<Success>, Failure> {
        let headers = &head.headers;
        let principal = exchange
            .before_body(self.identify(gateway, headers, Some(operation)))
            .await;
        self.check_trust()?;
        principal.check()?;
        let body = exchange.body(headers).await?;
        let handle = match exchange.protocol {
            Protocol::Rest => {
                Bytes::copy_from_slice(handle_in(head.uri.path()).unwrap_or_default().as_bytes())
            }
            Protocol::Grpc => {
                let message = exchange.hold(grpc_message(headers, body)?)?;
                if wire::fields(&message).any(|field| field.is_err()) {
                    return Err(Failure::BadRequest(
                        "the message is not a valid AllocationReference".into(),
                    ));
                }
                message.slice_ref(
                    wire::payloads(&message, HANDLE_FIELD)
                        .last()
                        .unwrap_or_default(),
                )
            }
        };
        let inquiry = Inquiry {
            arrived: exchange.arrived,
            principal: &principal,
            headers,
            handle: &handle,
        };
        if operation == Operation::Release {
            return gateway.release(&inquiry).await.map(|()| None);
        }
        tokio::select! {
            found = gateway.find(&inquiry) => found.map(Some),
            () = poll_fn(|cx| exchange.poll_gone(cx)) => Err(Failure::CallerGone),
        }
    }
}
