//! Connections to the clusters, and exactly one attempt at a time over them.
//!
//! - Nothing here retries a request. Each attempt ends in one `Outcome`, and "certainly not
//!   sent" is never confused with "may have allocated".
//! - State is keyed by cluster name, and by endpoint and credentials, so it survives reloads.
//!
//! A [`Route`] is one policy's way into a [`Cluster`]. It has endpoints; an endpoint resolves to
//! addresses; an address has links, which are HTTP/2 connections; a [`Lease`] is one stream.

mod address;
mod body;
mod cluster;
mod endpoint;
mod exchange;
mod health;
mod link;
mod outcome;
mod registry;
mod route;
mod stream;

use body::{BodyError, read_body};
pub use cluster::Cluster;
pub use endpoint::AddressReport;
pub use health::probe;
pub use registry::{RouteSpec, Settings, Upstreams};
pub use route::{Place, Route};
pub use stream::{Lease, Sent};
