//! The clusters: their routes, their health, and sending one request to one of them.
//!
//! - Nothing here retries a request. Each ends in one `Outcome`, and "certainly not sent" is never
//!   confused with "may have allocated".
//! - State is keyed by cluster name, and by endpoint and credentials, so it survives reloads.
//!
//! A [`Route`] is one policy's way into a [`Cluster`]. It sends through an [`Allocator`].

mod allocator;
mod cluster;
mod ejections;
mod failures;
mod http2;
mod listing;
mod lookups;
mod outages;
mod outcome;
mod registry;
mod resync;
mod route;
mod sent;
mod stalls;
mod ways;

pub use allocator::{
    AddressHistory, AddressReport, Allocator, Health, Method, Peer, RawReply, Stream,
};
pub use cluster::{Cluster, InFlightPermit};
pub use http2::{Pool, probe};
pub use listing::Listed;
pub use lookups::{Looked, Purpose};
pub use registry::{RouteSpec, Upstreams};
pub use route::{Place, Readiness, Route};
pub use sent::Sent;
pub use ways::Way;
