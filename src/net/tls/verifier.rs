//! Puts [`Trust`] behind rustls's verifier traits. Handshake signatures stay with rustls.

use super::refusal::{Remote, explain_handshake};
use super::trust::Verified;
use super::{Refusal, RefusalCause, Trust, advice, signature};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use std::cell::Cell;
use std::io;
use std::sync::Arc;

tokio::task_local! {
    /// A verifier can tell rustls only which alert to send. The rest of its answer waits here.
    static VERDICT: Cell<Option<Result<Verified, Refusal>>>;
}

/// Runs a handshake, and returns it with what the verifier found, if it ran.
pub async fn handshake<S>(
    remote: Remote,
    handshake: impl Future<Output = io::Result<S>>,
) -> Result<(S, Option<Verified>), Refusal> {
    let judged = async {
        let outcome = handshake.await;
        let verified = VERDICT.with(Cell::take).transpose()?;
        let stream = outcome.map_err(|error| explain_handshake(&error, remote))?;
        Ok((stream, verified))
    };
    VERDICT.scope(Cell::new(None), judged).await
}

fn record(verdict: Result<Verified, Refusal>) -> Result<(), Error> {
    // Outside `handshake`, a library is dialling, and only the error can carry the details.
    if let (Err(refusal), Err(_)) = (&verdict, VERDICT.try_with(|_| ())) {
        return Err(Error::General(advice::for_other_server(refusal)));
    }
    let alert = verdict.as_ref().err().map(|refusal| match refusal.cause {
        RefusalCause::Untrusted => CertificateError::UnknownIssuer,
        RefusalCause::Expired => CertificateError::Expired,
        RefusalCause::NotYetValid => CertificateError::NotValidYet,
        RefusalCause::WrongUsage => CertificateError::InvalidPurpose,
        RefusalCause::WrongName => CertificateError::NotValidForName,
        _ => CertificateError::UnhandledCriticalExtension,
    });
    let _ = VERDICT.try_with(|slot| slot.set(Some(verdict)));
    alert.map_or(Ok(()), |alert| Err(alert.into()))
}

#[derive(Debug)]
pub struct Verifier {
    pub trust: Arc<Trust>,
    /// Whether a caller without a certificate fails the handshake.
    pub is_mandatory: bool,
}

/// Defines the methods that rustls's client and server verifier traits have in common.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            signature::verify_tls12(message, cert, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            cert: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            signature::verify_tls13(message, cert, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            signature::algorithms().supported_schemes()
        }
    };
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.is_mandatory
    }

    /// Gives no hints, because a Go client withholds a certificate whose issuer is not among them.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        record(self.trust.verify(leaf, intermediates, None, now))?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        record(self.trust.verify(leaf, intermediates, Some(name), now))?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}
