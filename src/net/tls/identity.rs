//! A certificate chain with the key that matches its leaf: what we present to a peer.

use super::certificate::{Certificate, VERSION_1_FIX};
use super::{PROVIDER, TlsError, pem, sha256};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use std::sync::Arc;
use std::time::SystemTime;

#[derive(Clone)]
pub struct Identity {
    chain: Arc<[Certificate]>,
    resolver: Arc<SingleCertAndKey>,
    fingerprint: [u8; 32],
}

impl Identity {
    pub fn from_pem(cert: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        let chain = Certificate::all_in(cert, "certificate file")?;
        let key = PROVIDER
            .key_provider
            .load_private_key(pem::private_key(key)?)
            .map_err(|_| TlsError::UnsupportedKey)?;

        // We compare the keys ourselves, because rustls refuses a v1 leaf, which Agones accepts
        // from us.
        let public_key = key.public_key().ok_or(TlsError::UnsupportedKey)?;
        let owns_key = |cert: &Certificate| cert.x509().public_key().raw == public_key.as_ref();
        match chain.iter().position(owns_key) {
            Some(0) => {}
            Some(_) => return Err(TlsError::LeafNotFirst),
            None => return Err(TlsError::KeyMismatch),
        }

        let ders: Vec<_> = chain.iter().map(|cert| cert.der.clone()).collect();
        let digests: Vec<_> = ders.iter().map(|der| sha256(der)).collect();
        Ok(Self {
            chain: chain.into(),
            resolver: Arc::new(CertifiedKey::new(ders, key).into()),
            fingerprint: sha256(digests.as_flattened()),
        })
    }

    /// The earliest end in the chain.
    pub fn not_after(&self) -> SystemTime {
        let ends = self.chain.iter().map(|cert| cert.not_after);
        ends.min().expect("a chain has a leaf")
    }

    /// The leaf's subject, for messages.
    pub fn label(&self) -> String {
        self.chain[0].label()
    }

    /// Why every peer would refuse it now: it has ended, or has not begun.
    pub fn out_of_date(&self, now: SystemTime) -> Option<String> {
        self.chain[0]
            .check_dates(now)
            .err()
            .map(|refusal| refusal.message)
    }

    /// Why this identity must not replace the one in use: it is out of date, and that one is not.
    pub fn cannot_replace(&self, in_use: Option<&Self>, now: SystemTime) -> Option<String> {
        let in_use_works = in_use?.out_of_date(now).is_none();
        self.out_of_date(now).filter(|_| in_use_works)
    }

    /// Why peers may refuse it, now or soon.
    pub fn warnings(&self, now: SystemTime) -> Vec<String> {
        let dates = self.chain.iter().filter_map(|cert| cert.date_warning(now));
        let version = self.chain[0].is_version_1.then(|| {
            let label = self.label();
            format!("certificate {label} is X.509 v1, which many peers refuse; {VERSION_1_FIX}")
        });
        dates.chain(version).collect()
    }

    pub(super) fn resolver(&self) -> Arc<SingleCertAndKey> {
        self.resolver.clone()
    }

    /// A hash of the chain. It stands for the key too, since only one key matches the leaf.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.fingerprint
    }
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Identity({})", self.label())
    }
}
