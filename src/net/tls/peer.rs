//! A caller whose certificate was verified.

use super::certificate::Certificate;
use super::sha256;
use super::trust::Verified;
use rustls::pki_types::CertificateDer;
use std::sync::Arc;
use std::time::SystemTime;

#[derive(Debug, Clone)]
pub struct Peer {
    pub common_name: Option<String>,
    pub dns_names: Vec<String>,
    pub uris: Vec<String>,
    /// The SHA-256 of the leaf's DER.
    pub sha256: [u8; 32],
    /// Every file in the client CA folder that lets it in.
    pub trusted_by: Vec<String>,
    /// Names the caller by its subject and SANs, so that a renewal keeps the name. A certificate
    /// with neither is named by its fingerprint.
    pub identity: String,
    /// The earliest end in the verified chain, the CA's included.
    pub not_after: SystemTime,
    /// The chain as it was presented, which is verified again when trust changes.
    pub chain: Arc<[CertificateDer<'static>]>,
}

impl Peer {
    pub(super) fn new(verified: Verified, chain: Arc<[CertificateDer<'static>]>) -> Self {
        let leaf = &verified.leaf;
        let names = leaf.alt_names();
        let of_kind = |wanted| {
            let found = names.iter().filter(|(kind, _)| *kind == wanted);
            found.map(|(_, name)| name.clone()).collect()
        };
        // Go, and so Agones's users, take the last of several common names.
        let parsed = leaf.x509();
        let common_name = parsed.subject().iter_common_name().last();
        Self {
            common_name: common_name.and_then(|name| Some(name.as_str().ok()?.to_owned())),
            dns_names: of_kind("DNS"),
            uris: of_kind("URI"),
            sha256: sha256(&leaf.der),
            identity: identity(leaf, &names),
            trusted_by: verified.trusted_by,
            not_after: verified.not_after,
            chain,
        }
    }
}

/// Values are escaped, so that no two callers spell the same text. The order of the SANs and the
/// ASN.1 string types may change at a renewal, so they play no part.
fn identity(leaf: &Certificate, names: &[(&str, String)]) -> String {
    let mut parts: Vec<_> = names
        .iter()
        .map(|(kind, name)| format!("{kind}={name:?}"))
        .collect();
    parts.sort_unstable();
    parts.extend(leaf.x509().subject().iter_attributes().map(|attribute| {
        let value = attribute.as_slice().escape_ascii();
        format!("{}=\"{value}\"", attribute.attr_type())
    }));
    if parts.is_empty() {
        return format!("sha256={}", hex::encode(sha256(&leaf.der)));
    }
    parts.join(",")
}
