//! The certificates that a Helm release generates for itself: a CA, the listener's and a caller's.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use rcgen::{ExtendedKeyUsagePurpose, Issuer, KeyPair};
use rustls::pki_types::UnixTime;
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage};

use super::certificate::Certificate;
use super::dev::{self, Issued};
use super::{Identity, TlsError, pem};

const LIFETIME: Duration = Duration::from_secs(3650 * 24 * 3600);

pub fn new_ca(name: &str) -> Issued {
    self_signed(&dev::ca_params(name, validity()))
}

/// Self-signed, so that trusting it admits this one caller and no other.
pub fn new_caller(common_name: &str) -> Issued {
    let mut params = dev::leaf_params(common_name, &[], validity());
    params.use_authority_key_identifier_extension = false;
    self_signed(&params)
}

/// A CA that was stored earlier.
pub struct StoredCa {
    certificate: Certificate,
    issuer: Issuer<'static, KeyPair>,
}

impl StoredCa {
    pub fn from_pem(cert: &[u8], key: &[u8]) -> Result<Self, String> {
        let text = |error: TlsError| error.to_string();
        let pair = Identity::from_pem(cert, key).map_err(text)?;
        if let Some(reason) = pair.out_of_date(SystemTime::now()) {
            return Err(reason);
        }
        let mut chain = Certificate::all_in(cert, "certificate file").map_err(text)?;
        let certificate = chain.swap_remove(0);
        if !certificate.is_ca {
            return Err(format!("{} is not a CA", certificate.label()));
        }
        let issuer = KeyPair::try_from(&pem::private_key(key).map_err(text)?)
            .and_then(|key| Issuer::from_ca_cert_der(&certificate.der, key))
            .map_err(|error| error.to_string())?;
        Ok(Self {
            certificate,
            issuer,
        })
    }

    /// A server's certificate for these DNS names and IP addresses.
    pub fn issue(&self, names: &[String]) -> Result<Issued, String> {
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let mut params = dev::leaf_params("allocgate", &names, validity());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = dev::new_key();
        let signed = params.signed_by(&key, &self.issuer);
        Ok(Issued {
            cert_pem: signed.map_err(|error| error.to_string())?.pem(),
            key_pem: key.serialize_pem(),
        })
    }

    /// Whether this CA signed the certificate for exactly these names, and it is valid now.
    pub fn has_issued(&self, cert: &[u8], names: &[String]) -> bool {
        let Ok(chain) = Certificate::all_in(cert, "certificate file") else {
            return false;
        };
        let issued_for = chain[0].alt_names().into_iter().map(|(_, name)| name);
        let verify = || {
            let anchors = [webpki::anchor_from_trusted_cert(&self.certificate.der)?];
            let (now, usage) = (UnixTime::now(), KeyUsage::server_auth());
            EndEntityCert::try_from(&chain[0].der)?
                .verify_for_usage(ALL_VERIFICATION_ALGS, &anchors, &[], now, usage, None, None)
                .map(drop)
        };
        canonical(issued_for) == canonical(names.iter().cloned()) && verify().is_ok()
    }
}

/// Letter case and the spellings of an IPv6 address make no difference to a name.
fn canonical(names: impl Iterator<Item = String>) -> BTreeSet<String> {
    let spell = |name: String| match name.parse::<std::net::IpAddr>() {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => name.to_ascii_lowercase(),
    };
    names.map(spell).collect()
}

fn self_signed(params: &rcgen::CertificateParams) -> Issued {
    let key = dev::new_key();
    Issued {
        cert_pem: params.self_signed(&key).expect("a new key can sign").pem(),
        key_pem: key.serialize_pem(),
    }
}

fn validity() -> Range<SystemTime> {
    let now = SystemTime::now();
    now - dev::CLOCK_SKEW..now + LIFETIME
}
