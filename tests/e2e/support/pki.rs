//! Certificates that every gateway, cluster and caller uses unless a test says otherwise.

use std::{path::Path, sync::LazyLock};

use super::{Authority, Issued, write};

pub const LOOPBACK: &[&str] = &["localhost", "127.0.0.1", "::1"];

pub struct Pki {
    /// Signs `listener` and `matchmaker`.
    pub callers: Authority,
    /// Signs `allocator` and `secret`.
    pub clusters: Authority,
    /// What a gateway shows to its callers.
    pub listener: Issued,
    pub matchmaker: Issued,
    pub allocator: Issued,
    /// What a gateway shows to its clusters.
    pub secret: Issued,
}

pub static PKI: LazyLock<Pki> = LazyLock::new(|| {
    let (callers, clusters) = (Authority::new("callers"), Authority::new("clusters"));
    Pki {
        listener: callers.issue("allocgate", LOOPBACK),
        matchmaker: callers.issue("matchmaker", &[]),
        allocator: clusters.issue("allocator", LOOPBACK),
        secret: clusters.issue("allocgate", &[]),
        callers,
        clusters,
    }
});

/// Writes `tls.key` and `tls.crt`.
pub fn write_identity(folder: impl AsRef<Path>, identity: &Issued) {
    write(folder.as_ref().join("tls.key"), &identity.key_pem);
    write(folder.as_ref().join("tls.crt"), &identity.cert_pem);
}
