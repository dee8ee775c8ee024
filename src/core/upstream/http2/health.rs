//! gRPC health checks. They stand in for PINGs, of which Agones allows one a minute.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use allocgate_api::{grpc, wire};
use allocgate_config::policy;
use allocgate_net::tls::ClientTls;
use allocgate_telemetry::Metrics;
use futures_util::future::join_all;
use http::HeaderMap;
use tonic::Code;

use super::{address::Address, endpoint, exchange::Exchange, link::Link};
use crate::upstream::{Peer, RawReply};

const SERVING: u64 = 1;
const STATUS_FIELD: u32 = 1;
/// Links beyond an address's first close after this many checks without a call.
const SPARE_LINK_ROUNDS: u32 = 60;

/// Checks every link of an address, dials if none is left, and records the result.
pub async fn check(address: &Arc<Address>) -> Result<(), String> {
    let links = address.links();
    for spare in links.iter().skip(1) {
        if spare.idle_rounds.fetch_add(1, Relaxed) >= SPARE_LINK_ROUNDS {
            spare.retire();
        }
    }
    // Behind a load balancer, a new link may reach a replica that is not the one draining.
    if check_links(address).await.is_err() {
        address.dial(1).await?;
        check_links(address)
            .await
            .inspect_err(|error| address.mark_down(error))?;
    }
    address.mark_up();
    Ok(())
}

/// Checks all of an address's links at once, and succeeds if any of them is healthy.
async fn check_links(address: &Arc<Address>) -> Result<(), String> {
    const SILENT: &str = "no answer to a health check within --connect-timeout";
    let links = address.links();
    let checks = links.iter().map(async |link| {
        let check = tokio::time::timeout(address.dialer.timeout, check_link(link, address));
        let Ok(result) = check.await else {
            // The calls waiting on a dead link fail over now, not at their own timeout.
            link.cut();
            if address.links().is_empty() {
                address.mark_down(SILENT);
            }
            return Err(SILENT.to_owned());
        };
        result.inspect_err(|_| link.retire())
    });
    let result = join_all(checks).await.into_iter().reduce(Result::or);
    result.unwrap_or_else(|| Err("the connection closed".into()))
}

async fn check_link(link: &Arc<Link>, address: &Address) -> Result<(), String> {
    let Some((_slot, mut sender)) = link.reserve_for_check() else {
        // The peer allows a single stream, and a call has it.
        return if link.is_closed() {
            Err("the connection closed".into())
        } else {
            Ok(())
        };
    };
    let request = grpc::frame_with(0, |_| {});
    let exchange = Exchange::start(
        &mut sender,
        &address.dialer.health_uri,
        HeaderMap::new(),
        request,
    );
    let reply = async { exchange?.reply().await }.await;
    let reply = reply.map_err(|fault| format!("health check: {fault}"))?;
    *address.is_agent.lock() = Some(reply.is_from(Peer::Agent));
    match reply {
        RawReply::Message { message, .. }
            if wire::number(&message, STATUS_FIELD) == Some(SERVING) =>
        {
            Ok(())
        }
        RawReply::Message {
            from: Peer::Agent, ..
        } => Err("health check: NOT_SERVING; the agent is stopping, or its view is stale".into()),
        RawReply::Message { .. } => Err("health check: NOT_SERVING".into()),
        RawReply::Status { code, message, .. } if code == Code::Unavailable as u32 => {
            Err(format!("health check: Unavailable: {message}"))
        }
        RawReply::Http(status) if status.is_server_error() => {
            Err(format!("health check: HTTP {status}"))
        }
        // Older allocators, and those behind a mesh, have no health service. So any other answer
        // counts as healthy.
        _ => Ok(()),
    }
}

/// Dials each address of an endpoint once and checks its health. Passes if any does.
pub async fn probe(
    endpoint: &policy::Endpoint,
    server_name: Option<&str>,
    tls: Arc<ClientTls>,
    timeout: Duration,
) -> Result<(), String> {
    let refusals = Metrics::new().tls_refusals().clone();
    let endpoint = endpoint::Endpoint::new(endpoint, server_name, tls, timeout, refusals);
    let addresses = endpoint.resolve().await?;
    let results = join_all(addresses.iter().map(check)).await;
    results.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}
