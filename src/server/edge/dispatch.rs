//! Takes a request from its head and body to the gateway, in the same way for HTTP/1.1 and HTTP/2.

use allocgate_api::{
    Failure, GRPC_PATH, MAX_REQUEST_BYTES, Operation, REST_PATH, clip, grpc, json,
};
use allocgate_core::gateway::{Gateway, Incoming, check_header_name};
use allocgate_scaling::{is_review, refuse_misdirected_review};
use allocgate_telemetry::{LogLimit, Protocol};
use bytes::Bytes;
use http::{HeaderMap, Method, Response, header, request::Parts};

use super::{
    Backend, agent, allocations,
    exchange::{Exchange, Transport},
    matches, replies,
    session::Session,
};

static IGNORED_LOG: LogLimit = LogLimit::new();

pub enum Target {
    Allocate,
    /// A find or a release.
    Allocation(Operation),
    List,
    Capacity,
    /// A load balancer's probe, which needs no proof.
    Ready,
    /// A FleetAutoscaler whose URL has this port in place of the scaling port.
    MisdirectedReview,
    /// The request is not an allocation, so it is refused without being counted as one.
    Refused(Failure),
}

impl Session {
    /// What the request asks for. Returns `None` for gRPC's health and reflection, and for a gRPC
    /// method that does not exist.
    pub fn target(&self, head: &Parts, is_http2: bool) -> Option<(Protocol, Target)> {
        let path = head.uri.path();
        let content_type = head.headers.get(header::CONTENT_TYPE);
        let says_grpc =
            content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"));
        let unimplemented = |why: &str| Target::Refused(Failure::Unimplemented(why.into()));
        let is_grpc = is_http2 && says_grpc && path != REST_PATH;
        if let Backend::Agent(_) = self.edge.backend {
            let protocol = if is_grpc {
                Protocol::Grpc
            } else {
                Protocol::Rest
            };
            return Some((protocol, agent::target(protocol, head)?));
        }
        if is_grpc {
            let target = match (self.serves.grpc, path) {
                (true, GRPC_PATH) if head.method == Method::POST => Target::Allocate,
                (true, matches::GRPC_PATH) if head.method == Method::POST => Target::List,
                (true, _) => allocations::target(Protocol::Grpc, head)?,
                (false, _) => unimplemented("this port serves REST only"),
            };
            return Some((Protocol::Grpc, target));
        }
        let target = match (self.serves.rest, path) {
            (true, REST_PATH) if head.method == Method::POST => Target::Allocate,
            (_, "/ready") if [Method::GET, Method::HEAD].contains(&head.method) => Target::Ready,
            _ if is_review(&head.method, &head.uri) => Target::MisdirectedReview,
            (true, "/capacity") if head.method == Method::GET => Target::Capacity,
            (true, matches::REST_PATH) if head.method == Method::GET => Target::List,
            (true, REST_PATH | "/capacity" | matches::REST_PATH) => {
                unimplemented("Method Not Allowed")
            }
            (true, _) => allocations::target(Protocol::Rest, head)
                .unwrap_or(Target::Refused(Failure::NotFound)),
            _ => Target::Refused(Failure::NotFound),
        };
        Some((Protocol::Rest, target))
    }

    /// Answers one request. Ends with its call, which the deadline and the attempt timeout bound.
    pub async fn dispatch(
        &self,
        (protocol, target): (Protocol, Target),
        head: Parts,
        transport: impl Transport,
    ) {
        let mut exchange = Exchange::new(self, transport, protocol, &head);
        let gateway = match &self.edge.backend {
            Backend::Gateway(gateway) => gateway,
            Backend::Agent(agent) => {
                Box::pin(self.ask_agent(agent, target, &head, &mut exchange)).await;
                return exchange.finish(head).await;
            }
        };
        match target {
            Target::Allocate => self.allocate(gateway, &head.headers, &mut exchange).await,
            Target::Allocation(operation) => {
                Box::pin(self.inquire(gateway, operation, &head, &mut exchange)).await
            }
            Target::List => Box::pin(self.list(gateway, &head, &mut exchange)).await,
            Target::Capacity => {
                let response = exchange
                    .before_body(self.capacity(gateway, &head.headers))
                    .await;
                exchange.send(response);
            }
            Target::Ready => {
                exchange.send(replies::readiness(self.edge.readiness(), &head.method));
            }
            Target::MisdirectedReview => {
                exchange.send(refuse_misdirected_review());
            }
            Target::Refused(failure) => {
                let mut response = replies::refusal(gateway, protocol, &head.headers, failure);
                if head.method == Method::HEAD {
                    response.body_mut().clear();
                }
                exchange.send(response);
            }
        }
        exchange.finish(head).await;
    }

    async fn capacity(&self, gateway: &Gateway, headers: &HeaderMap) -> Response<Bytes> {
        let principal = self.identify(gateway, headers, None).await;
        let names = headers.keys().try_for_each(check_header_name);
        if let Err(failure) = self.check_trust().and(principal.check()).and(names) {
            return replies::refusal(gateway, Protocol::Rest, headers, failure);
        }
        let capacity = match &gateway.scaling {
            Some(scaling) => scaling.capacity_for_caller().await,
            None => Default::default(),
        };
        replies::json(capacity.to_json(|namespace| principal.allows(namespace)))
    }

    async fn allocate(
        &self,
        gateway: &Gateway,
        headers: &HeaderMap,
        exchange: &mut Exchange<'_, impl Transport>,
    ) {
        let principal = exchange
            .before_body(self.identify(gateway, headers, Some(Operation::Allocate)))
            .await;
        // The body of a caller who is refused by its head is not read.
        let message = match self.check_trust().and_then(|()| principal.check()) {
            Ok(()) => self
                .message(headers, exchange)
                .await
                .inspect_err(|failure| {
                    if matches!(failure, Failure::Busy { .. }) {
                        gateway.count_overload(&principal);
                    }
                }),
            Err(failure) => Err(failure),
        };
        let incoming = Incoming {
            protocol: exchange.protocol,
            arrived: exchange.arrived,
            principal: &principal,
            headers,
            message,
        };
        gateway.serve(incoming, exchange).await;
    }

    /// The request's message, as protobuf. The caller may lose its trust while that arrives.
    pub(super) async fn message(
        &self,
        headers: &HeaderMap,
        exchange: &mut Exchange<'_, impl Transport>,
    ) -> Result<Bytes, Failure> {
        let message = exchange.body(headers).await.and_then(|body| {
            exchange.hold(match exchange.protocol {
                Protocol::Grpc => grpc_message(headers, body)?,
                Protocol::Rest => self.rest_message(&body)?,
            })
        });
        self.check_trust().and(message)
    }

    fn rest_message(&self, body: &[u8]) -> Result<Bytes, Failure> {
        let request =
            json::read_request(body).map_err(|error| Failure::BadRequest(error.to_string()))?;
        if !request.ignored.is_empty() {
            self.edge.ignored_keys.inc_by(request.ignored.len() as u64);
            if let Some(suppressed) = IGNORED_LOG.allow() {
                let keys = request.ignored.join(", ");
                tracing::warn!(
                    keys,
                    suppressed,
                    "ignored JSON keys that the API does not have; check their spelling"
                );
            }
        }
        Ok(request.message.into())
    }
}

pub fn grpc_message(headers: &HeaderMap, body: Bytes) -> Result<Bytes, Failure> {
    let compressed = body.first() == Some(&1);
    let encoding = compressed.then(|| headers.get(&grpc::ENCODING)).flatten();
    let gzip = match encoding.map(|encoding| encoding.as_bytes()) {
        None | Some(b"identity") => false,
        Some(b"gzip") => true,
        Some(other) => {
            let other = clip(&String::from_utf8_lossy(other), 40);
            return Err(Failure::Unimplemented(format!(
                "grpc-encoding {other:?} is not supported; use gzip"
            )));
        }
    };
    grpc::unframe(body, gzip, MAX_REQUEST_BYTES).map_err(|error| match error {
        grpc::FrameError::TooLarge => Failure::TooLarge,
        error => Failure::BadRequest(error.to_string()),
    })
}
