//! Why a handshake failed, in words that name the fix.

use rustls::{
    AlertDescription as Alert, CertificateError, Error, InvalidMessage, PeerIncompatible,
    PeerMisbehaved,
};
use std::io;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub cause: RefusalCause,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RefusalCause {
    /// The caller sent none.
    NoCertificate,
    /// Neither listed itself nor issued by a listed CA.
    Untrusted,
    Expired,
    NotYetValid,
    Version1,
    /// A cluster's certificate does not carry the name we dialled.
    WrongName,
    /// Issued for something else, such as a server's used by a client, or beyond its CA's limits.
    WrongUsage,
    /// The peer did not prove that it holds the certificate's key.
    KeyMismatch,
    /// Malformed, or with an algorithm, extension or chain that cannot be verified.
    BadCertificate,
    /// The peer refused our certificate.
    RejectedByPeer,
    /// The peer speaks something else, such as plain HTTP.
    NotTls,
    /// No common version, cipher suite or application protocol, or a broken handshake.
    Protocol,
    /// The peer just went away, as a TCP health check does.
    Disconnected,
}

impl RefusalCause {
    pub const ALL: [Self; 13] = [
        Self::NoCertificate,
        Self::Untrusted,
        Self::Expired,
        Self::NotYetValid,
        Self::Version1,
        Self::WrongName,
        Self::WrongUsage,
        Self::KeyMismatch,
        Self::BadCertificate,
        Self::RejectedByPeer,
        Self::NotTls,
        Self::Protocol,
        Self::Disconnected,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoCertificate => "no_certificate",
            Self::Untrusted => "untrusted",
            Self::Expired => "expired",
            Self::NotYetValid => "not_yet_valid",
            Self::Version1 => "v1",
            Self::WrongName => "wrong_name",
            Self::WrongUsage => "wrong_usage",
            Self::KeyMismatch => "key_mismatch",
            Self::BadCertificate => "bad_certificate",
            Self::RejectedByPeer => "rejected_by_peer",
            Self::NotTls => "not_tls",
            Self::Protocol => "protocol",
            Self::Disconnected => "disconnected",
        }
    }

    pub(super) fn because(self, message: impl Into<String>) -> Refusal {
        Refusal {
            cause: self,
            message: message.into(),
        }
    }
}

/// The TLS failure inside an I/O error on a connection to a cluster, if there is one. In TLS 1.3
/// a client learns that its certificate was refused only on its first read.
pub fn explain_io_error(error: &io::Error) -> Option<Refusal> {
    tls_error(error).map(|error| explain(error, Remote::Cluster))
}

/// Who is at the other end, which decides where the fix lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remote {
    Caller,
    Cluster,
}

pub fn explain_handshake(error: &io::Error, remote: Remote) -> Refusal {
    match tls_error(error) {
        Some(error) => explain(error, remote),
        None => RefusalCause::Disconnected.because(format!(
            "the connection closed during the TLS handshake: {error}"
        )),
    }
}

fn tls_error(error: &io::Error) -> Option<&Error> {
    let inner = error.get_ref()?;
    inner
        .downcast_ref()
        .or_else(|| tls_error(inner.downcast_ref()?))
}

fn explain(error: &Error, remote: Remote) -> Refusal {
    use RefusalCause::*;
    match error {
        Error::NoCertificatesPresented if remote == Remote::Caller => NoCertificate.because(
            "the caller sent no certificate; give it one that the client CA folder trusts",
        ),
        Error::InvalidCertificate(CertificateError::BadSignature) => KeyMismatch.because(
            "the peer's key does not match its certificate, or is RSA below 2048 bits; \
             give it a matching pair",
        ),
        Error::InvalidCertificate(reason) => BadCertificate.because(format!(
            "the peer's certificate cannot be used ({reason}); reissue it"
        )),
        Error::AlertReceived(alert) if refuses_certificate(*alert) => {
            RejectedByPeer.because(rejection(*alert, remote))
        }
        Error::InvalidMessage(
            InvalidMessage::CertificatePayloadTooLarge | InvalidMessage::HandshakePayloadTooLarge,
        ) => BadCertificate.because(
            "the peer's handshake is over 64 KiB; have it send only its certificate and intermediates",
        ),
        Error::InvalidMessage(InvalidMessage::InvalidServerName)
        | Error::PeerMisbehaved(PeerMisbehaved::ServerNameMustContainOneHostName) => Protocol
            .because("the caller's TLS server name (SNI) is not a host name; give it one without a port or scheme"),
        Error::AlertReceived(Alert::UnrecognisedName) => WrongName.because(
            "the endpoint serves no such name; set the annotation allocgate.dev/server-name to one that it does",
        ),
        Error::AlertReceived(Alert::NoApplicationProtocol) => Protocol.because(
            "the endpoint does not offer HTTP/2; use the allocator's gRPC port, or turn HTTP/2 on in its proxy",
        ),
        Error::NoApplicationProtocol => Protocol
            .because("the caller's ALPN offers no HTTP; have it offer h2 or http/1.1"),
        Error::PeerIncompatible(PeerIncompatible::NoSignatureSchemesInCommon) => Protocol.because(
            "the peer cannot verify the key type of our tls.crt; reissue ours with RSA or P-256",
        ),
        // TLS 1.2 has no alert of its own for a missing certificate.
        Error::AlertReceived(Alert::HandshakeFailure) if remote == Remote::Cluster => Protocol.because(
            "the cluster ended the handshake (HandshakeFailure); it needs a client certificate from the \
             policy's secretName, or offers no ECDHE and AEAD cipher suite",
        ),
        Error::InvalidMessage(_) => NotTls.because(match remote {
            Remote::Caller => "the caller does not speak TLS; have it use https:// or TLS credentials",
            Remote::Cluster => "the endpoint does not speak TLS; check its port, and that its allocator has TLS on",
        }),
        other => Protocol.because(format!(
            "TLS failed ({other}); the peer needs TLS 1.2 or 1.3 with an ECDHE and AEAD cipher suite, and HTTP"
        )),
    }
}

fn refuses_certificate(alert: Alert) -> bool {
    matches!(
        alert,
        Alert::AccessDenied
            | Alert::BadCertificate
            | Alert::CertificateExpired
            | Alert::CertificateRequired
            | Alert::CertificateRevoked
            | Alert::CertificateUnknown
            | Alert::DecryptError
            | Alert::UnknownCA
            | Alert::UnsupportedCertificate
    )
}

fn rejection(alert: Alert, remote: Remote) -> String {
    let (who, fix) = match (remote, alert) {
        (Remote::Caller, Alert::CertificateExpired) => (
            "caller",
            "it has expired or is not valid yet: renew tls.crt, or check the clocks",
        ),
        (Remote::Caller, _) => (
            "caller",
            "give the caller the CA of tls.crt, and have it dial a name in that certificate",
        ),
        (Remote::Cluster, Alert::CertificateRequired) => (
            "cluster",
            "it needs one: set the policy's secretName to a secret with tls.crt and tls.key",
        ),
        (Remote::Cluster, Alert::CertificateExpired) => (
            "cluster",
            "it has expired or is not valid yet: renew the secret's tls.crt, or check the clocks",
        ),
        (Remote::Cluster, _) => (
            "cluster",
            "add the secret's tls.crt, or its CA, to that allocator's client CAs",
        ),
    };
    format!("the {who} refused our certificate ({alert:?}); {fix}")
}
