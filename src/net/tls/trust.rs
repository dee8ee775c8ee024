//! Which certificates are trusted, and the one decision made with them.
//!
//! - A leaf that equals a listed certificate byte for byte is trusted while its dates hold.
//! - Any other must chain, through webpki, to a listed certificate that is a CA and in date.
//!   webpki reads only the name constraints of an anchor, and no CA's key usage. We add the rest.
//! - This says nothing about who holds the key: the handshake signature does.

use super::advice::{self, Refused};
use super::certificate::{Certificate, VERSION_1_FIX};
use super::refusal::Remote;
use super::{PROVIDER, Refusal, RefusalCause, TlsError, sha256};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use std::time::SystemTime;
use webpki::{EndEntityCert, KeyUsage};

#[derive(Debug, Default)]
pub struct Trust {
    entries: Vec<Entry>,
}

#[derive(Debug)]
struct Entry {
    source: String,
    certificate: Certificate,
    subject: Vec<u8>,
    /// Only a CA's certificate has an anchor.
    anchor: Option<TrustAnchor<'static>>,
}

pub struct Verified {
    pub leaf: Certificate,
    pub trusted_by: Vec<String>,
    pub not_after: SystemTime,
}

impl Trust {
    /// Adds all of a PEM bundle or, on an error, none of it.
    pub fn add_pem(&mut self, source: &str, pem: &[u8]) -> Result<(), TlsError> {
        for certificate in Certificate::all_in(pem, "CA bundle")? {
            self.add(source, certificate);
        }
        Ok(())
    }

    pub(super) fn add(&mut self, source: &str, certificate: Certificate) {
        let anchor = webpki::anchor_from_trusted_cert(&certificate.der)
            .ok()
            .filter(|_| certificate.is_ca)
            .map(|anchor| anchor.to_owned());
        let subject = certificate.x509().subject().as_raw().to_vec();
        self.entries.push(Entry {
            source: source.to_owned(),
            subject,
            certificate,
            anchor,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn admits_anyone(&self, now: SystemTime) -> bool {
        let mut certificates = self.entries.iter().map(|entry| &entry.certificate);
        certificates
            .any(|certificate| !certificate.is_version_1 && certificate.check_dates(now).is_ok())
    }

    /// Each source with the earliest end in it.
    pub fn expiries(&self) -> Vec<(String, SystemTime)> {
        let sources = self.entries.chunk_by(|a, b| a.source == b.source);
        sources
            .filter_map(|entries| {
                let ends = entries.iter().map(|entry| entry.certificate.not_after);
                Some((entries[0].source.clone(), ends.min()?))
            })
            .collect()
    }

    /// Each source that lets nobody in, now or soon, with the reason.
    pub fn warnings(&self, now: SystemTime) -> Vec<(&str, String)> {
        let warning = |certificate: &Certificate| {
            if certificate.is_version_1 {
                let label = certificate.label();
                return Some(format!(
                    "certificate {label} is X.509 v1, so it trusts nobody; {VERSION_1_FIX}"
                ));
            }
            certificate.date_warning(now)
        };
        let entries = self.entries.iter();
        entries
            .filter_map(|entry| Some((entry.source.as_str(), warning(&entry.certificate)?)))
            .collect()
    }

    /// A hash that is equal for the same certificates, in any order or spelling.
    pub(super) fn fingerprint(&self) -> [u8; 32] {
        fingerprint(&self.entries)
    }

    pub fn source_fingerprints(&self) -> impl Iterator<Item = (String, [u8; 32])> {
        let sources = self.entries.chunk_by(|a, b| a.source == b.source);
        sources.map(|entries| (entries[0].source.clone(), fingerprint(entries)))
    }

    /// Verifies a cluster's chain when given the name it was dialled by, else a caller's.
    pub(super) fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: Option<&ServerName<'_>>,
        now: UnixTime,
    ) -> Result<Verified, Refusal> {
        let chain = Chain::parse(leaf, intermediates, server_name, now)?;
        let mut trusted_by: Vec<String> = Vec::new();
        let mut not_after = None;
        let mut refusal: Option<Refusal> = None;
        let is_untrusted = |refusal: &Refusal| refusal.cause == RefusalCause::Untrusted;

        // Each entry is tried alone: a caller's rights may depend on any file that trusts it.
        for entry in &self.entries {
            match chain.verify_against(entry) {
                Some(Ok(end)) => {
                    not_after = not_after.max(Some(end));
                    if trusted_by.last() != Some(&entry.source) {
                        trusted_by.push(entry.source.clone());
                    }
                }
                // A CA's successor often has the same name. Its "untrusted" must not replace the
                // more exact cause that the real issuer gave.
                Some(Err(reason)) if refusal.as_ref().is_none_or(is_untrusted) => {
                    refusal = Some(reason)
                }
                Some(Err(_)) | None => {}
            }
        }
        match not_after {
            Some(not_after) => Ok(Verified {
                leaf: chain.leaf,
                trusted_by,
                not_after,
            }),
            None => Err(refusal.unwrap_or_else(|| advice::untrusted(&chain.leaf, chain.remote()))),
        }
    }
}

/// What a peer presented, and what for.
struct Chain<'a> {
    leaf: Certificate,
    der: &'a CertificateDer<'a>,
    intermediates: &'a [CertificateDer<'a>],
    issuers: Vec<Vec<u8>>,
    server_name: Option<&'a ServerName<'a>>,
    now: UnixTime,
}

impl<'a> Chain<'a> {
    fn parse(
        der: &'a CertificateDer<'a>,
        intermediates: &'a [CertificateDer<'a>],
        server_name: Option<&'a ServerName<'a>>,
        now: UnixTime,
    ) -> Result<Self, Refusal> {
        let leaf = Certificate::parse(der).ok_or_else(|| {
            RefusalCause::BadCertificate.because("the peer's certificate is not X.509; reissue it")
        })?;
        if leaf.is_version_1 {
            let label = leaf.label();
            return Err(RefusalCause::Version1
                .because(format!("certificate {label} is X.509 v1; {VERSION_1_FIX}")));
        }
        leaf.check_dates(system_time(now))?;
        let issuer = |der: &CertificateDer| {
            let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
            Some(parsed.issuer().as_raw().to_vec())
        };
        let issuers = std::iter::once(der).chain(intermediates);
        let issuers = issuers.filter_map(issuer).collect();
        Ok(Self {
            leaf,
            der,
            intermediates,
            issuers,
            server_name,
            now,
        })
    }

    /// When the trust ends, or `None` if the entry has nothing to do with this chain.
    fn verify_against(&self, entry: &Entry) -> Option<Result<SystemTime, Refusal>> {
        // The very certificate was listed, so no name is needed to tell it from another.
        if entry.certificate.der == self.leaf.der {
            return Some(Ok(self.leaf.not_after));
        }
        let anchor = entry.anchor.as_ref()?;
        let named = self.issuers.contains(&entry.subject);
        named.then(|| self.verify_path(anchor, &entry.certificate))
    }

    fn verify_path(&self, anchor: &TrustAnchor, ca: &Certificate) -> Result<SystemTime, Refusal> {
        let usage = match self.remote() {
            Remote::Caller => KeyUsage::client_auth(),
            Remote::Cluster => KeyUsage::server_auth(),
        };
        let explain = |error| self.explain(&error, ca);
        let end_entity = EndEntityCert::try_from(self.der).map_err(explain)?;
        let path = end_entity
            .verify_for_usage(
                PROVIDER.signature_verification_algorithms.all,
                std::slice::from_ref(anchor),
                self.intermediates,
                self.now,
                usage,
                None,
                None,
            )
            .map_err(explain)?;
        let between: Vec<_> = path
            .intermediate_certificates()
            .filter_map(|cert| Certificate::parse(&cert.der()))
            .collect();
        let issuers = || between.iter().chain([ca]);
        issuers().try_for_each(Certificate::check_may_sign)?;
        ca.check_dates(system_time(self.now))?;
        // A CA that certifies its own next key does not lengthen the path.
        ca.check_path_length(between.iter().filter(|it| !it.is_self_issued()).count())?;
        if !ca.is_for(self.remote()) {
            return Err(advice::wrong_purpose(ca, self.remote()));
        }
        if let Some(name) = self.server_name {
            end_entity
                .verify_is_valid_for_subject_name(name)
                .map_err(|_| advice::wrong_name(&self.leaf, &name.to_str()))?;
        }
        let ends = issuers().map(|issuer| issuer.not_after);
        Ok(ends.fold(self.leaf.not_after, SystemTime::min))
    }

    fn remote(&self) -> Remote {
        self.server_name.map_or(Remote::Caller, |_| Remote::Cluster)
    }

    fn explain(&self, error: &webpki::Error, ca: &Certificate) -> Refusal {
        let intermediates = self.intermediates.iter();
        let refused = Refused {
            leaf: &self.leaf,
            intermediates: intermediates
                .filter_map(|der| Certificate::parse(der))
                .collect(),
            ca,
            remote: self.remote(),
        };
        refused.explain(error, system_time(self.now))
    }
}

fn fingerprint(entries: &[Entry]) -> [u8; 32] {
    let entries = entries.iter();
    let mut digests: Vec<_> = entries.map(|e| sha256(&e.certificate.der)).collect();
    digests.sort_unstable();
    digests.dedup();
    sha256(digests.as_flattened())
}

fn system_time(time: UnixTime) -> SystemTime {
    SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(time.as_secs())
}
