//! Certificates, trust and handshakes, for the listener and for clusters.
//!
//! - A peer is trusted when its whole certificate is listed, or when it chains to a listed CA.
//!   Nothing turns verification off.
//! - Every handshake is a full one. A resumed session would skip the verifier, and would keep
//!   presenting a certificate that its owner has since renewed.
//! - Nothing here logs, counts or watches files.

mod advice;
mod certificate;
mod client;
pub mod dev;
mod error;
pub mod generated;
pub mod https;
mod identity;
mod peer;
mod pem;
mod refusal;
mod server;
mod signature;
mod trust;
mod unconfirmed;
mod verifier;

#[cfg(test)]
mod tests;

pub use client::ClientTls;
pub use error::TlsError;
pub use identity::Identity;
pub use peer::Peer;
pub use refusal::{Refusal, RefusalCause, explain_io_error};
pub use server::ServerTls;
pub use trust::Trust;
pub use unconfirmed::Unconfirmed;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use std::sync::{Arc, LazyLock};

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

fn sha256(bytes: &[u8]) -> [u8; 32] {
    let digest = ::aws_lc_rs::digest::digest(&::aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().try_into().expect("SHA-256 is 32 bytes")
}
