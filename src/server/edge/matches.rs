//! `GET /matches`, and its gRPC twin `List`.

use std::{collections::HashSet, future::poll_fn};

use allocgate_api::{Failure, Operation, clip, grpc, json, v1};
use allocgate_core::gateway::{Caller, Gateway, Matches, request_id};
use allocgate_telemetry::Protocol;
use bytes::Bytes;
use http::request::Parts;
use prost::Message;
use serde_json::{Value, json};

use super::{
    dispatch::grpc_message,
    exchange::{Exchange, Transport},
    replies,
    session::Session,
};

pub const REST_PATH: &str = "/matches";
pub const GRPC_PATH: &str = "/allocgate.v1.Allocations/List";

impl Session {
    pub(super) async fn list(
        &self,
        gateway: &Gateway,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) {
        let protocol = exchange.protocol;
        let result = self.matches(gateway, head, exchange).await;
        gateway.count_inquiry(Operation::List, result.as_ref().err());
        exchange.send(match result {
            Ok(page) => {
                let body = match protocol {
                    Protocol::Grpc => to_grpc(page),
                    Protocol::Rest => to_json(page),
                };
                replies::success(protocol, body, &request_id(&head.headers))
            }
            Err(failure) => replies::refusal(gateway, protocol, &head.headers, failure),
        });
    }

    async fn matches(
        &self,
        gateway: &Gateway,
        head: &Parts,
        exchange: &mut Exchange<'_, impl Transport>,
    ) -> Result<Matches, Failure> {
        let headers = &head.headers;
        let principal = exchange
            .before_body(self.identify(gateway, headers, Some(Operation::List)))
            .await;
        self.check_trust()?;
        principal.check()?;
        let body = exchange.body(headers).await?;
        let request = match exchange.protocol {
            Protocol::Rest => from_query(head.uri.query().unwrap_or_default())?,
            Protocol::Grpc => v1::ListRequest::decode(exchange.hold(grpc_message(headers, body)?)?)
                .map_err(|_| {
                    Failure::BadRequest("the message is not a valid ListRequest".into())
                })?,
        };
        tokio::select! {
            page = gateway.list(request, &principal, headers) => page,
            () = poll_fn(|cx| exchange.poll_gone(cx)) => Err(Failure::CallerGone),
        }
    }
}

/// A parameter that is misspelt or repeated is refused, because leaving it out would list more.
fn from_query(query: &str) -> Result<v1::ListRequest, Failure> {
    let (mut request, mut seen) = (v1::ListRequest::default(), HashSet::new());
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        let bad = |why: &str| Failure::BadRequest(format!("{:?} {why}", clip(&name, 40)));
        match &*name {
            _ if !seen.insert(name.clone()) => return Err(bad("is given more than once")),
            "namespace" => request.namespace = value.into(),
            "labelSelector" => request.label_selector = value.into(),
            "contains" => request.contains = value.into(),
            "cluster" => request.cluster = value.into(),
            "continue" => request.r#continue = value.into(),
            "limit" if value.is_empty() => {}
            "limit" => request.limit = value.parse().map_err(|_| bad("must be a whole number"))?,
            _ => {
                return Err(bad(
                    "is not one of namespace, labelSelector, contains, cluster, limit and continue",
                ));
            }
        }
    }
    Ok(request)
}

fn to_grpc(page: Matches) -> Bytes {
    let matches = page
        .servers
        .into_iter()
        .map(|(cluster, server)| v1::list_response::Match {
            cluster,
            server: Some(server.decoded()),
        });
    let response = v1::ListResponse {
        matches: matches.collect(),
        unanswered: page.unanswered,
        r#continue: page.next,
    };
    grpc::frame_with(response.encoded_len(), |out| {
        out.extend(response.encode_to_vec())
    })
}

fn to_json(page: Matches) -> Bytes {
    let matches = page.servers.iter().map(|(cluster, server)| {
        let text = json::write_response(server.message()).expect("it was checked when it arrived");
        let server: Value = serde_json::from_slice(&text).expect("we wrote it");
        json!({"cluster": cluster, "server": server})
    });
    let unanswered = page.unanswered.iter();
    let unanswered = unanswered.map(|it| json!({"cluster": it.cluster, "reason": it.reason}));
    let body = json!({
        "matches": Vec::from_iter(matches),
        "unanswered": Vec::from_iter(unanswered),
        "continue": page.next,
    });
    body.to_string().into()
}
