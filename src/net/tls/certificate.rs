//! The few facts about one X.509 certificate that trust decisions and messages need.

use super::refusal::Remote;
use super::{Refusal, RefusalCause, TlsError, pem};
use rustls::pki_types::CertificateDer;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};
use x509_parser::prelude::*;

pub const VERSION_1_FIX: &str = "reissue it as v3 by giving `openssl x509 -req` an extension, as in \
     `-extfile <(echo subjectAltName=DNS:its.name)`";

const NEAR_END: Duration = Duration::from_secs(14 * 24 * 3600);

#[derive(Debug, Clone)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub is_ca: bool,
    pub is_version_1: bool,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(der).ok()?;
        Some(Self {
            der: der.to_vec().into(),
            is_ca: parsed.is_ca(),
            is_version_1: parsed.version() == X509Version::V1,
            not_before: parsed.validity().not_before.to_datetime().into(),
            not_after: parsed.validity().not_after.to_datetime().into(),
        })
    }

    pub fn all_in(pem: &[u8], what: &'static str) -> Result<Vec<Self>, TlsError> {
        pem::certificates(pem, what)?
            .iter()
            .map(|der| Self::parse(der).ok_or(TlsError::NotX509(what)))
            .collect()
    }

    pub fn x509(&self) -> X509Certificate<'_> {
        X509Certificate::from_der(&self.der)
            .expect("parsed when it was made")
            .1
    }

    pub fn is_self_issued(&self) -> bool {
        let parsed = self.x509();
        parsed.subject().as_raw() == parsed.issuer().as_raw()
    }

    /// Subject alternative names, as (kind, value), with the kinds spelt as OpenSSL does.
    pub fn alt_names(&self) -> Vec<(&'static str, String)> {
        let parsed = self.x509();
        let Ok(Some(extension)) = parsed.subject_alternative_name() else {
            return Vec::new();
        };
        let names = extension.value.general_names.iter();
        names
            .map(|name| match name {
                GeneralName::DNSName(name) => ("DNS", name.to_string()),
                GeneralName::URI(uri) => ("URI", uri.to_string()),
                GeneralName::RFC822Name(address) => ("email", address.to_string()),
                GeneralName::IPAddress(bytes) => ("IP", ip_address(bytes)),
                GeneralName::OtherName(oid, value) => {
                    ("otherName", format!("{oid}:{}", hex::encode(value)))
                }
                other => ("other", other.to_string()),
            })
            .collect()
    }

    /// A short name for messages.
    pub fn label(&self) -> String {
        let subject = self.x509().subject().to_string();
        if subject.is_empty() {
            format!("sha256:{}", hex::encode(&super::sha256(&self.der)[..8]))
        } else {
            quote(&subject)
        }
    }

    pub fn check_dates(&self, now: SystemTime) -> Result<(), Refusal> {
        if now > self.not_after {
            let (label, end) = (self.label(), date(self.not_after));
            return Err(RefusalCause::Expired
                .because(format!("certificate {label} expired at {end}; renew it")));
        }
        if now < self.not_before {
            let (label, start) = (self.label(), date(self.not_before));
            return Err(RefusalCause::NotYetValid.because(format!(
                "certificate {label} is not valid before {start}; check the clocks here and at its issuer"
            )));
        }
        Ok(())
    }

    /// Whether its extended key usage, if it has one, allows this side of a connection.
    pub fn is_for(&self, remote: Remote) -> bool {
        let parsed = self.x509();
        parsed.extended_key_usage().is_ok_and(|usage| {
            usage.map(|usage| usage.value).is_none_or(|usage| {
                usage.any
                    || match remote {
                        Remote::Caller => usage.client_auth,
                        Remote::Cluster => usage.server_auth,
                    }
            })
        })
    }

    pub fn check_may_sign(&self) -> Result<(), Refusal> {
        let parsed = self.x509();
        match parsed.key_usage() {
            Ok(None) => Ok(()),
            Ok(Some(usage)) if usage.value.key_cert_sign() => Ok(()),
            _ => Err(RefusalCause::WrongUsage.because(format!(
                "CA {} may not sign certificates; reissue it with keyUsage=keyCertSign, \
                 or trust the peer's exact certificate",
                self.label()
            ))),
        }
    }

    /// `below` is the number of CAs between this one and the leaf.
    pub fn check_path_length(&self, below: usize) -> Result<(), Refusal> {
        let parsed = self.x509();
        let constraints = parsed.basic_constraints().ok().flatten();
        match constraints.and_then(|constraints| constraints.value.path_len_constraint) {
            Some(most) if below > most as usize => Err(RefusalCause::WrongUsage.because(format!(
                "CA {} has pathlen:{most}, but the chain has {below} more below it; \
                 trust the CA that issued the peer's certificate, or shorten the chain",
                self.label()
            ))),
            _ => Ok(()),
        }
    }

    /// Warns of a certificate that is out of date or near its end. "Near" scales with the lifetime,
    /// so that a one-hour certificate is not always warned of.
    pub fn date_warning(&self, now: SystemTime) -> Option<String> {
        if let Err(refusal) = self.check_dates(now) {
            return Some(refusal.message);
        }
        let lifetime = self.not_after.duration_since(self.not_before).ok()?;
        let left = self.not_after.duration_since(now).ok()?;
        (left < NEAR_END.min(lifetime / 5)).then(|| {
            let (label, end) = (self.label(), date(self.not_after));
            format!("certificate {label} expires soon, at {end}; renew it")
        })
    }
}

/// Clips and escapes text that a peer chose.
pub fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(200).collect::<String>())
}

fn date(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time)
        .unwrap_or(jiff::Timestamp::MAX)
        .to_string()
}

fn ip_address(bytes: &[u8]) -> String {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .map_or_else(|_| hex::encode(bytes), |address| address.to_string())
}
