//! Finding, releasing and listing servers, through every client.

use prost::Message;

use super::*;

pub const HANDLE: &str = "allocgate-allocation";

#[track_caller]
pub fn handle_of(reply: &Reply) -> String {
    reply.server();
    reply.header(HANDLE).expect("a handle").into()
}

/// An empty handle goes by the call's key.
pub async fn find(call: Call, handle: &str, via: Via) -> Reply {
    about(call, handle, via, ("GET", "Get")).await
}

pub async fn release(call: Call, handle: &str, via: Via) -> Reply {
    about(call, handle, via, ("DELETE", "Release")).await
}

/// `GET /matches` with this query.
pub async fn list_matches(call: Call, query: &str) -> Reply {
    let call = call.path(&format!("/matches?{query}")).raw("");
    call.arguments(&["--request", "GET"]).rest().await
}

#[track_caller]
pub fn match_names(page: &Value) -> Vec<String> {
    let matches = page["matches"]
        .as_array()
        .unwrap_or_else(|| panic!("{page}"));
    let name = |each: &Value| each["server"]["gameServerName"].as_str().unwrap().into();
    matches.iter().map(name).collect()
}

async fn about(call: Call, handle: &str, via: Via, (verb, method): (&str, &str)) -> Reply {
    let rpc = call
        .clone()
        .path(&format!("/allocgate.v1.Allocations/{method}"));
    let call = match via {
        Via::Tonic => rpc.raw(handle.to_owned().encode_to_vec()),
        Via::Grpcurl => rpc.json(json!({"handle": handle})),
        _ => {
            let path = format!("/allocations/{handle}");
            call.path(path.trim_end_matches('/'))
                .raw("")
                .arguments(&["--request", verb])
        }
    };
    call.via(via).await
}
