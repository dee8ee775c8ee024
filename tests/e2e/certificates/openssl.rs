//! Keys and certificates from the `openssl` command, in the shapes that users have.

use std::process::Command;

use tempfile::TempDir;

use crate::support::*;

pub const CA: &str = "basicConstraints=critical,CA:TRUE";
pub const LEAF: &str = "basicConstraints=critical,CA:FALSE";
pub const ON_LOOPBACK: &str = "subjectAltName=IP:127.0.0.1";

/// Runs in a new folder that holds these files. No argument has a space in it.
pub fn openssl(arguments: &str, files: &[(&str, &str)]) -> String {
    let folder = TempDir::new().unwrap();
    write(
        folder.path().join("config"),
        "[req]\ndistinguished_name=dn\n[dn]\n",
    );
    for (name, content) in files {
        write(folder.path().join(name), content);
    }
    let mut command = Command::new(program("openssl"));
    command
        .args(arguments.split_whitespace())
        .current_dir(&folder);
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "openssl {arguments}: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn p256() -> String {
    openssl(
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
        &[],
    )
}

pub fn rsa_pkcs1() -> String {
    openssl("genrsa -traditional 2048", &[])
}

/// Every supported type of key, and every encoding.
pub fn every_key() -> Vec<(&'static str, String)> {
    let keys = [
        (
            "rsa-2048-pkcs1",
            "genrsa -traditional 2048",
            "BEGIN RSA PRIVATE",
        ),
        ("rsa-4096-pkcs8", "genrsa 4096", "BEGIN PRIVATE"),
        (
            "p256-sec1",
            "ecparam -genkey -name prime256v1",
            "BEGIN EC PARAMETERS",
        ),
        (
            "p384-pkcs8",
            "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384",
            "BEGIN PRIVATE",
        ),
        (
            "p521-sec1",
            "ecparam -genkey -noout -name secp521r1",
            "BEGIN EC PRIVATE",
        ),
        ("ed25519", "genpkey -algorithm ed25519", "BEGIN PRIVATE"),
    ];
    let generate = |(name, arguments, marker)| {
        let key = openssl(arguments, &[]);
        assert!(key.contains::<&str>(marker), "{name} has another encoding");
        (name, key)
    };
    keys.map(generate).into()
}

/// Self-signed without an issuer, and X.509 v1 without extensions.
pub fn certify(key: &str, subject: &str, extensions: &[&str], issuer: Option<&Issued>) -> Issued {
    let mut arguments = format!("req -config config -x509 -days 90 -key key -subj {subject}");
    let mut files = vec![("key", key)];
    for extension in extensions {
        arguments += &format!(" -addext {extension}");
    }
    if let Some(issuer) = issuer {
        arguments += " -CA ca.crt -CAkey ca.key";
        files.extend([("ca.crt", &*issuer.cert_pem), ("ca.key", &*issuer.key_pem)]);
    }
    // From 3.2 on, OpenSSL writes v1 only when asked.
    let writes_v1 = || {
        ["3.0.", "3.1."]
            .iter()
            .any(|v| openssl("version", &[]).contains(&format!("OpenSSL {v}")))
    };
    if extensions.is_empty() && !writes_v1() {
        arguments += " -x509v1";
    }
    Issued {
        cert_pem: openssl(&arguments, &files),
        key_pem: key.into(),
    }
}

pub fn root(subject: &str) -> Issued {
    certify(&p256(), subject, &[CA], None)
}

/// The client certificate of Agones's chart: self-signed, with no subject and no SAN.
pub fn chart_client() -> Issued {
    let usage = "keyUsage=critical,digitalSignature,keyEncipherment";
    let purposes = "extendedKeyUsage=serverAuth,clientAuth";
    certify(&rsa_pkcs1(), "/", &[LEAF, usage, purposes], None)
}

/// A leaf followed by its intermediate, as cert-manager writes them.
pub fn with_intermediate(root: &Issued) -> Issued {
    let intermediate = certify(&p256(), "/CN=intermediate", &[CA], Some(root));
    let mut leaf = certify(
        &p256(),
        "/CN=leaf",
        &[LEAF, ON_LOOPBACK],
        Some(&intermediate),
    );
    leaf.cert_pem += &intermediate.cert_pem;
    leaf
}
