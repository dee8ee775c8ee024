//! Certificates for development, the demo and tests. A CA's key lives only in memory.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, SanType,
};
use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};

const LIFETIME: Duration = Duration::from_secs(365 * 24 * 3600);
pub(super) const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// The names in every development server certificate.
pub const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

#[derive(Clone)]
pub struct Issued {
    pub cert_pem: String,
    pub key_pem: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let params = ca_params(name, usual_validity());
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("a new key can sign"))
    }

    pub fn cert_pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for both clients and servers. A SAN is an IP address, a URI or a DNS name.
    ///
    /// # Panics
    /// If a SAN is not ASCII.
    pub fn issue(&self, common_name: &str, sans: &[&str]) -> Issued {
        self.issue_valid(common_name, sans, usual_validity())
    }

    pub fn issue_valid(
        &self,
        common_name: &str,
        sans: &[&str],
        validity: Range<SystemTime>,
    ) -> Issued {
        let params = leaf_params(common_name, sans, validity);
        let key = new_key();
        let cert = params.signed_by(&key, &self.0).expect("a new key can sign");
        Issued {
            cert_pem: cert.pem(),
            key_pem: key.serialize_pem(),
        }
    }
}

/// A new set of development files, as (path, content). Callers and clusters have a CA each, so
/// that a matchmaker's certificate does not open a cluster.
pub fn layout(extra_names: &[&str]) -> Vec<(&'static str, String)> {
    let names = [&LOOPBACK_NAMES[..], extra_names].concat();
    let front = Authority::new("allocgate development CA");
    let back = Authority::new("allocgate development cluster CA");
    let listener = front.issue("allocgate", &names);
    let caller = front.issue("matchmaker", &[]);
    let secret = back.issue("allocgate", &[]);
    let cluster = back.issue("allocator", &names);
    vec![
        ("tls/tls.crt", listener.cert_pem),
        ("tls/tls.key", listener.key_pem),
        ("client-ca/ca.crt", front.cert_pem()),
        ("client/tls.crt", caller.cert_pem),
        ("client/tls.key", caller.key_pem),
        ("client/ca.crt", front.cert_pem()),
        ("secrets/allocator-client/tls.crt", secret.cert_pem),
        ("secrets/allocator-client/tls.key", secret.key_pem),
        ("secrets/allocator-client/ca.crt", back.cert_pem()),
        ("cluster/tls/tls.crt", cluster.cert_pem),
        ("cluster/tls/tls.key", cluster.key_pem),
        ("cluster/client-ca/ca.crt", back.cert_pem()),
    ]
}

/// Writes a new [`layout`] under `dir`. Fails on a file that exists.
pub fn write_layout(dir: impl AsRef<Path>) -> io::Result<()> {
    layout(&[])
        .iter()
        .try_for_each(|(name, content)| write_new(&dir.as_ref().join(name), content))
}

/// Creates a file and its folders. A `.key` is for its owner alone from the first byte.
pub fn write_new(path: &Path, content: &str) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    if path.extension().is_some_and(|extension| extension == "key") {
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    let mut file = options.write(true).create_new(true).open(path)?;
    file.write_all(content.as_bytes())
}

fn usual_validity() -> Range<SystemTime> {
    let now = SystemTime::now();
    now - CLOCK_SKEW..now + LIFETIME
}

pub(super) fn ca_params(name: &str, validity: Range<SystemTime>) -> CertificateParams {
    let mut params = params(name, validity);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

pub(super) fn leaf_params(
    common_name: &str,
    sans: &[&str],
    validity: Range<SystemTime>,
) -> CertificateParams {
    let mut params = params(common_name, validity);
    params.subject_alt_names = sans.iter().map(|name| san(name)).collect();
    params.is_ca = IsCa::ExplicitNoCa;
    params.use_authority_key_identifier_extension = true;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![
        ExtendedKeyUsagePurpose::ServerAuth,
        ExtendedKeyUsagePurpose::ClientAuth,
    ];
    params
}

fn params(common_name: &str, validity: Range<SystemTime>) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    if !common_name.is_empty() {
        params
            .distinguished_name
            .push(DnType::CommonName, common_name);
    }
    params.not_before = validity.start.into();
    params.not_after = validity.end.into();
    params
}

fn san(name: &str) -> SanType {
    let text = || name.try_into().expect("a SAN is ASCII");
    match name.parse() {
        Ok(address) => SanType::IpAddress(address),
        Err(_) if name.contains("://") => SanType::URI(text()),
        Err(_) => SanType::DnsName(text()),
    }
}

pub(super) fn new_key() -> KeyPair {
    KeyPair::generate().expect("the system has randomness")
}
