//! Why a certificate or key cannot be loaded. No message quotes the file: it may hold a key.

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TlsError {
    #[error("the {0} is empty; if it is still being written, it loads when it is complete")]
    Empty(&'static str),
    #[error(
        "the {0} has a PEM block that is cut off or damaged; copy it again, whole and with its line breaks"
    )]
    BrokenPem(&'static str),
    #[error(
        "the {0} has no `-----BEGIN CERTIFICATE-----` block; if it is DER, convert it with `openssl x509 -inform der`"
    )]
    NoCertificate(&'static str),
    #[error("the {0} has a CERTIFICATE block that is not an X.509 certificate; copy it again")]
    NotX509(&'static str),
    #[error(
        "the key file has no `PRIVATE KEY` block; write the key as PEM (PKCS#1, SEC1 or PKCS#8) with `openssl pkey`"
    )]
    NoKey,
    #[error("the key is encrypted; decrypt it with `openssl pkey -in encrypted.key -out tls.key`")]
    EncryptedKey,
    #[error(
        "the key is damaged or of an unsupported type; use RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519"
    )]
    UnsupportedKey,
    #[error(
        "the key does not match the certificate; install the key that this certificate was issued for"
    )]
    KeyMismatch,
    #[error(
        "the key does not match the first certificate but a later one; put the leaf first, then its intermediates"
    )]
    LeafNotFirst,
    #[error(
        "no CA is given and this system has no root certificates; set serverCa or add ca.crt to the secret"
    )]
    NoSystemRoots,
}
