//! Throwaway P-256 certificates, in the folders that `allocgate serve` reads.
//! One CA signs everything; every server and every client uses the same pair.

use std::{
    fs,
    path::{Path, PathBuf},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair,
    PKCS_ECDSA_P256_SHA256,
};
use rustls::{ClientConfig, ServerConfig};

use crate::{
    error::{Error, Result},
    tls,
};

pub const SECRET_NAME: &str = "client";

pub struct Pki {
    pub ca: PathBuf,
    pub server_cert: PathBuf,
    pub server_key: PathBuf,
    pub client_cert: PathBuf,
    pub client_key: PathBuf,
    dir: PathBuf,
}

impl Pki {
    /// The files of a folder that [`Pki::create`] has filled.
    pub fn at(dir: &Path) -> Self {
        let secret = dir.join("secrets").join(SECRET_NAME);
        Self {
            ca: dir.join("client-ca/ca.crt"),
            server_cert: dir.join("tls/tls.crt"),
            server_key: dir.join("tls/tls.key"),
            client_cert: secret.join("tls.crt"),
            client_key: secret.join("tls.key"),
            dir: dir.into(),
        }
    }

    pub fn create(dir: &Path) -> Result<Self> {
        let pki = Self::at(dir);
        let ca = CertifiedIssuer::self_signed(authority("loadtest CA")?, new_key()?)?;
        write(&pki.ca, &ca.pem())?;
        write(&pki.client_cert.with_file_name("ca.crt"), &ca.pem())?;
        for (name, cert_path, key_path) in [
            ("server", &pki.server_cert, &pki.server_key),
            ("matchmaker", &pki.client_cert, &pki.client_key),
        ] {
            let mut params = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?;
            params.distinguished_name.push(DnType::CommonName, name);
            let key = new_key()?;
            let (cert, key) = (params.signed_by(&key, &ca)?.pem(), key.serialize_pem());
            write(cert_path, &cert)?;
            write(key_path, &key)?;
            write(&Self::bundle(cert_path), &(cert + &key))?;
        }
        Ok(pki)
    }

    /// The file that holds this certificate together with its key, as HAProxy wants.
    pub fn bundle(cert: &Path) -> PathBuf {
        cert.with_extension("bundle")
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds or replaces a second, unused client CA, so that the gateway reloads its trust.
    pub fn rotate_spare_ca(&self) -> Result<()> {
        let spare = authority("spare CA")?.self_signed(&new_key()?)?;
        write(&self.ca.with_file_name("spare.crt"), &spare.pem())
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        tls::client_config(Some(&self.ca), Some((&self.client_cert, &self.client_key)))
    }

    pub fn server_config(&self) -> Result<ServerConfig> {
        tls::server_config(&self.ca, (&self.server_cert, &self.server_key))
    }
}

/// The curve is named because it sets the cost of a handshake, and rcgen's default is P-384.
fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

fn authority(name: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new([])?;
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    Ok(params)
}

fn write(path: &Path, text: &str) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, text))
        .map_err(Error::in_file(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keys_are_on_the_curve_that_the_report_names() {
        let dir = tempfile::tempdir().unwrap();
        let pki = Pki::create(dir.path()).unwrap();
        for path in [&pki.server_key, &pki.client_key] {
            let key = KeyPair::from_pem(&fs::read_to_string(path).unwrap()).unwrap();
            assert_eq!(key.algorithm(), &PKCS_ECDSA_P256_SHA256);
        }
    }
}
