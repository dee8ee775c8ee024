//! PEM text to DER. The only user of `rustls-pemfile`.

use super::TlsError;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// At least one certificate. `what` names the input in errors.
pub fn certificates(
    pem: &[u8],
    what: &'static str,
) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Vec<_> = rustls_pemfile::certs(&mut tidy(pem, what)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| TlsError::BrokenPem(what))?;
    if found.is_empty() {
        return Err(TlsError::NoCertificate(what));
    }
    Ok(found)
}

pub fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, TlsError> {
    const WHAT: &str = "key file";
    let text = tidy(pem, WHAT)?;
    if text.contains("BEGIN ENCRYPTED PRIVATE KEY") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(TlsError::EncryptedKey);
    }
    rustls_pemfile::private_key(&mut text.as_bytes())
        .map_err(|_| TlsError::BrokenPem(WHAT))?
        .ok_or(TlsError::NoKey)
}

/// Puts every marker at the start of its own line. The parser passes over any other in silence,
/// which would drop a block that was indented in YAML or joined to the one before it by `cat`.
fn tidy(pem: &[u8], what: &'static str) -> Result<String, TlsError> {
    let (text, ..) = encoding_rs::UTF_8.decode(pem);
    let mut tidied = String::with_capacity(text.len() + 1);
    for line in text.split(['\r', '\n', '\u{feff}']).map(str::trim) {
        if !line.is_empty() {
            tidied.push_str(line);
            tidied.push('\n');
        }
    }
    if tidied.is_empty() {
        return Err(TlsError::Empty(what));
    }
    Ok(tidied.replace("----------BEGIN ", "-----\n-----BEGIN "))
}
