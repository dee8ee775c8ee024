//! Asks a cluster's agent for its Allocated servers.

use allocgate_api::{Server, grpc, v1};
use http::HeaderMap;
use prost::Message;
use tokio::time::Instant;
use tonic::Code;

use super::{Health, Method, RawReply, Route, Stream, outcome};

/// Servers in the order of their names, as callers see them.
#[derive(Default)]
pub struct Listed {
    pub servers: Vec<Server>,
    pub has_more: bool,
}

impl Route {
    /// A list is no attempt, so no breaker or metric sees it. The error is for the caller.
    pub async fn list(&self, request: &v1::ServersRequest) -> Result<Listed, String> {
        let allocator = self.allocator.clone()?;
        if allocator.health(Instant::now()) == Health::Down {
            return Err(format!("it is down: {}", self.why_down()));
        }
        let frame = grpc::frame_with(request.encoded_len(), |out| {
            out.extend(request.encode_to_vec())
        });
        let other_agents = || {
            self.without_ejected()
                .filter(|others| others.is_agent() == Some(true))
        };
        let (reply, address) = loop {
            let agents = other_agents().unwrap_or(allocator.clone());
            let Stream { address, send } = agents.connect().await?;
            let reply = send(Method::Servers, HeaderMap::new(), frame.clone()).await;
            if reply.refuses_the_namespace() {
                self.eject(&address, "its agent refuses the namespace");
            }
            if !reply.refuses_the_namespace() || other_agents().is_none() {
                break (reply, address);
            }
        };
        let source = self.source(&address);
        let message = match reply {
            RawReply::Message { message, .. } => message,
            RawReply::Status { code, .. } if code == Code::Unimplemented as u32 => {
                return Err("it has no agent".into());
            }
            failed => return Err(outcome::of_reply(failed, source).message().into()),
        };
        let answer = v1::ServersResponse::decode(message)
            .map_err(|error| format!("malformed answer: {error}"))?;
        let for_caller =
            |server: &_| Server::from_cluster(&Message::encode_to_vec(server), source).ok()?;
        Ok(Listed {
            servers: answer.servers.iter().filter_map(for_caller).collect(),
            has_more: answer.has_more,
        })
    }
}
