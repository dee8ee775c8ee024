//! Finds out who a call is from, by matching its certificate and its token to the clients file.
//!
//! - A token is never logged, sent on, or kept after its call. A checked token is remembered only
//!   by its hash.
//! - A token chooses which configured issuer and which of its keys are tried. It cannot supply an
//!   address or a key, or an algorithm that the key does not have.
//! - A token that was checked before counts only until its expiry, and only while the clients file
//!   and its issuer's keys are the ones that it was checked against.
//! - A running call can be judged again at any time, by the rules for a new one.

mod certificate;
mod clients;
mod denial;
mod fetch;
mod issuer;
mod jwk;
mod keys;
mod outage;
mod principal;
mod proxy;
mod tokens;

pub use certificate::ClientCertificate;
pub use clients::{Client, Clients};
pub use denial::Denial;
pub use fetch::fetch_keys;
pub use issuer::{IssuerMetrics, IssuerReport};
pub use keys::KeySet;
pub use principal::Principal;
pub use tokens::Tokens;
