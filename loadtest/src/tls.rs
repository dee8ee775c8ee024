//! TLS settings from PEM files. The server is always verified.

use std::{fs, path::Path, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};

use crate::error::{Error, Result};

/// A certificate chain's file and its key's file.
pub type Identity<'a> = (&'a Path, &'a Path);

/// Without `ca`, the system's roots are trusted.
pub fn client_config(ca: Option<&Path>, identity: Option<Identity>) -> Result<ClientConfig> {
    let trusted = match ca {
        Some(ca) => read_certificates(ca)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let chains = WebPkiServerVerifier::builder_with_provider(roots(&trusted), provider())
        .build()
        .map_err(|_| {
            Error::Usage("there is no usable CA certificate; give one with --ca".into())
        })?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ExactOrSigned { trusted, chains }));
    let mut config = match identity {
        Some((cert, key)) => {
            builder.with_client_auth_cert(read_certificates(cert)?, read_key(key)?)?
        }
        None => builder.with_no_client_auth(),
    };
    // Every connection stands for a new client, so every handshake is a full one.
    config.resumption = Resumption::disabled();
    Ok(config)
}

/// An HTTP/2 server that requires a client certificate signed by `ca`.
pub fn server_config(ca: &Path, (cert, key): Identity) -> Result<ServerConfig> {
    let roots = roots(&read_certificates(ca)?);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider())
        .build()
        .map_err(|error| unusable(ca, error))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(read_certificates(cert)?, read_key(key)?)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}

/// X25519 comes first because every proxy compared has it: all then do the same work.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider
        .kx_groups
        .sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    Arc::new(provider)
}

fn roots(certificates: &[CertificateDer<'static>]) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.iter().cloned());
    Arc::new(roots)
}

fn read_pem(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).map_err(Error::in_file(path))?;
    // Editors add a byte order mark, and YAML leaves pasted text indented.
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|error| unusable(path, error))?;
    if certificates.is_empty() {
        return Err(unusable(path, "holds no PEM certificate"));
    }
    Ok(certificates)
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes())
        .map_err(|_| unusable(path, "holds no unencrypted PEM private key"))
}

fn unusable(path: &Path, problem: impl ToString) -> Error {
    Error::Pem {
        path: path.into(),
        problem: problem.to_string(),
    }
}

/// Also accepts a server whose own certificate is in the CA file. Agones's guides make
/// self-signed ones, marked as a CA or without a name, which webpki refuses.
#[derive(Debug)]
struct ExactOrSigned {
    trusted: Vec<CertificateDer<'static>>,
    chains: Arc<WebPkiServerVerifier>,
}

impl ServerCertVerifier for ExactOrSigned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusted.contains(leaf) {
            return Ok(ServerCertVerified::assertion());
        }
        self.chains
            .verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
