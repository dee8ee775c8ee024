//! The handshake signature, by which a peer proves that it holds its certificate's key.
//!
//! rustls finds the key by parsing the certificate with webpki, which refuses any critical
//! extension that it does not know. Such a certificate gets here only if it is pinned, and then
//! its bare key is used.

use super::PROVIDER;
use super::certificate::Certificate;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, Error};
use webpki::{EndEntityCert, RawPublicKeyEntity};

pub fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &PROVIDER.signature_verification_algorithms
}

pub fn verify_tls12(
    message: &[u8],
    cert: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let Some(key) = bare_key(cert) else {
        return crypto::verify_tls12_signature(message, cert, signed, algorithms());
    };
    let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    let schemes = algorithms().mapping.iter();
    let mut candidates = schemes
        .filter(|(scheme, _)| *scheme == signed.scheme)
        .flat_map(|(_, algorithms)| *algorithms);
    match candidates.any(|&it| {
        key.verify_signature(it, message, signed.signature())
            .is_ok()
    }) {
        true => Ok(HandshakeSignatureValid::assertion()),
        false => Err(CertificateError::BadSignature.into()),
    }
}

pub fn verify_tls13(
    message: &[u8],
    cert: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    match bare_key(cert) {
        Some(key) => {
            crypto::verify_tls13_signature_with_raw_key(message, &key, signed, algorithms())
        }
        None => crypto::verify_tls13_signature(message, cert, signed, algorithms()),
    }
}

/// The certificate's public key, if webpki cannot parse the certificate. Otherwise rustls finds the
/// key by itself.
fn bare_key(cert: &CertificateDer<'_>) -> Option<SubjectPublicKeyInfoDer<'static>> {
    let Err(webpki::Error::UnsupportedCriticalExtension) = EndEntityCert::try_from(cert) else {
        return None;
    };
    Some(
        Certificate::parse(cert)?
            .x509()
            .public_key()
            .raw
            .to_vec()
            .into(),
    )
}
