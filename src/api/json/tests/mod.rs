mod edges;
mod oracle;
mod recorded;
mod slips;

use prost::Message;

use super::read_request;
use crate::pb::AllocationRequest;

fn request(body: &str) -> AllocationRequest {
    let read = read_request(body.as_bytes()).unwrap_or_else(|error| panic!("{body}: {error}"));
    AllocationRequest::decode(read.message.as_slice()).unwrap()
}
