//! Why webpki refused a chain: the certificate that is the cause, and the way round.
//!
//! Nothing here decides whom to trust.

use super::certificate::{Certificate, quote};
use super::refusal::Remote;
use super::{Refusal, RefusalCause};
use std::time::SystemTime;
use webpki::Error;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::prelude::{GeneralName, ParsedExtension, X509Extension};
use x509_parser::public_key::PublicKey;

const LEAST_RSA_BITS: usize = 2048;

pub struct Refused<'a> {
    pub leaf: &'a Certificate,
    /// The certificates after the leaf, in the order in which the peer sent them.
    pub intermediates: Vec<Certificate>,
    /// The listed CA that was tried.
    pub ca: &'a Certificate,
    pub remote: Remote,
}

impl Refused<'_> {
    pub fn explain(&self, error: &Error, now: SystemTime) -> Refusal {
        let found = match error {
            _ if self.leaf.is_self_issued() => Some(untrusted(self.leaf, self.remote)),
            Error::UnknownIssuer | Error::EndEntityUsedAsCa => {
                Some(untrusted(self.leaf, self.remote))
            }
            Error::InvalidSignatureForPublicKey
            | Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                let weak = self.weak_key();
                Some(weak.unwrap_or_else(|| untrusted(self.leaf, self.remote)))
            }
            Error::CertExpired { .. } | Error::CertNotValidYet { .. } => {
                self.sent().find_map(|sent| sent.check_dates(now).err())
            }
            Error::CaUsedAsEndEntity => Some(RefusalCause::WrongUsage.because(format!(
                "certificate {} is a CA's; reissue it with CA:FALSE, or trust that exact certificate",
                self.leaf.label()
            ))),
            Error::RequiredEkuNotFoundContext(_) => {
                let culprit = self.sent().find(|sent| !sent.is_for(self.remote));
                Some(wrong_purpose(culprit.unwrap_or(self.leaf), self.remote))
            }
            Error::PathLenConstraintViolated => {
                let mut cas = self.intermediates.iter().enumerate();
                cas.find_map(|(below, ca)| ca.check_path_length(below).err())
            }
            Error::NameConstraintViolation => self.name_constraints(),
            Error::UnsupportedCriticalExtension => self.critical_extension(),
            Error::UnsupportedSignatureAlgorithmContext(context) => {
                self.signature_algorithm(&context.signature_algorithm_id)
            }
            _ => None,
        };
        found.unwrap_or_else(|| {
            let label = self.leaf.label();
            self.unverifiable(format!(
                "the chain of certificate {label} cannot be verified ({error}); reissue it, or"
            ))
        })
    }

    fn sent(&self) -> impl Iterator<Item = &Certificate> {
        std::iter::once(self.leaf).chain(&self.intermediates)
    }

    fn issuers(&self) -> impl Iterator<Item = &Certificate> {
        self.intermediates.iter().chain([self.ca])
    }

    /// A refusal that advises pinning the certificate, which works whatever is wrong with its
    /// chain.
    fn unverifiable(&self, cause: String) -> Refusal {
        let (label, place) = (self.leaf.label(), trust_place(self.remote));
        RefusalCause::BadCertificate.because(format!(
            "{cause} pin the peer: add its exact certificate, {label}, to {place}"
        ))
    }

    fn weak_key(&self) -> Option<Refusal> {
        let bits = |ca: &Certificate| match ca.x509().public_key().parsed() {
            Ok(PublicKey::RSA(key)) => Some(key.key_size()),
            _ => None,
        };
        let mut sizes = self.issuers().filter_map(|ca| Some((ca, bits(ca)?)));
        let (ca, bits) = sizes.find(|(_, bits)| *bits < LEAST_RSA_BITS)?;
        Some(self.unverifiable(format!(
            "CA {} has an RSA key of {bits} bits, and {LEAST_RSA_BITS} are needed; replace that CA, or",
            ca.label()
        )))
    }

    fn signature_algorithm(&self, identifier: &[u8]) -> Option<Refusal> {
        self.sent().find_map(|sent| {
            let algorithm = sent.x509().signature_algorithm.algorithm;
            // The identifier starts with the tag and length of its OID.
            identifier.get(2..)?.starts_with(algorithm.as_bytes()).then(|| {
                let (label, name) = (sent.label(), oid_name(&algorithm));
                self.unverifiable(format!(
                    "certificate {label} is signed with {name}, which is not supported; reissue it with SHA-256, or"
                ))
            })
        })
    }

    fn critical_extension(&self) -> Option<Refusal> {
        self.sent().find_map(|sent| {
            let parsed = sent.x509();
            let name = oid_name(&parsed.iter_extensions().find(|it| is_unchecked(it))?.oid);
            let label = sent.label();
            Some(self.unverifiable(format!(
                "certificate {label} has the critical extension {name}, which allocgate cannot check;"
            )))
        })
    }

    fn name_constraints(&self) -> Option<Refusal> {
        let names = self.leaf.alt_names();
        let has = |kind| names.iter().any(|(found, _)| *found == kind);
        let mut constraining = Vec::new();
        for ca in self.issuers() {
            let parsed = ca.x509();
            let Ok(Some(constraints)) = parsed.name_constraints() else {
                continue;
            };
            let lists = [
                &constraints.value.permitted_subtrees,
                &constraints.value.excluded_subtrees,
            ];
            let mut subtrees = lists.into_iter().flatten().flatten();
            let unchecked = subtrees.find_map(|subtree| match subtree.base {
                GeneralName::DirectoryName(_) => Some("directory names"),
                GeneralName::URI(_) if has("URI") => Some("URIs"),
                GeneralName::RFC822Name(_) if has("email") => Some("email addresses"),
                GeneralName::OtherName(..) if has("otherName") => Some("other names"),
                _ => None,
            });
            if let Some(kind) = unchecked {
                return Some(self.unverifiable(format!(
                    "CA {} has nameConstraints on {kind}, which allocgate cannot check;",
                    ca.label()
                )));
            }
            constraining.push(ca.label());
        }
        constraining.dedup();
        let names: Vec<_> = names.into_iter().map(|(_, name)| name).collect();
        Some(RefusalCause::WrongUsage.because(format!(
            "certificate {} is for {}, which the nameConstraints of CA {} do not allow; reissue it with names that they permit",
            self.leaf.label(),
            quote(&names.join(", ")),
            constraining.join(" or ")
        )))
    }
}

/// Whether the extension is critical and is not one that webpki reads.
fn is_unchecked(extension: &X509Extension) -> bool {
    use ParsedExtension::*;
    extension.critical
        && !matches!(
            extension.parsed_extension(),
            KeyUsage(_)
                | SubjectAlternativeName(_)
                | BasicConstraints(_)
                | NameConstraints(_)
                | CRLDistributionPoints(_)
                | ExtendedKeyUsage(_)
                | SCT(_)
        )
}

fn oid_name(oid: &x509_parser::oid_registry::Oid) -> String {
    oid2sn(oid, oid_registry()).map_or_else(|_| quote(&oid.to_id_string()), str::to_owned)
}

fn trust_place(remote: Remote) -> &'static str {
    match remote {
        Remote::Caller => "the client CA folder",
        Remote::Cluster => "the policy's serverCa or the secret's ca.crt",
    }
}

/// Rewords a refusal for a server that is not a cluster, where advice to edit a policy would be
/// wrong.
pub fn for_other_server(refusal: &Refusal) -> String {
    let message = &refusal.message;
    match (refusal.cause, message.rsplit_once("; ")) {
        (RefusalCause::WrongName, Some((cause, _))) => cause.to_owned(),
        _ => message.replace(trust_place(Remote::Cluster), "the CA file"),
    }
}

impl Refusal {
    /// Rewords a refusal for the connection to Redis, where the fix is in the URL or
    /// `--redis-ca-file`.
    pub fn for_redis(&self) -> String {
        const CA_FILE: &str = "--redis-ca-file";
        const NO_CLIENT_CERTIFICATE: &str =
            "allocgate shows Redis none, so set tls-auth-clients to no or optional";
        let what = self.message.split("; ").next().unwrap_or_default();
        match self.cause {
            RefusalCause::WrongName => format!(
                "{what}; make the URL's host a name in Redis's certificate, or put that exact \
                 certificate in {CA_FILE}"
            ),
            RefusalCause::RejectedByPeer => {
                format!("Redis wants a client certificate; {NO_CLIENT_CERTIFICATE}")
            }
            RefusalCause::NotTls => {
                "Redis does not speak TLS on this port; use redis://, or its tls-port".to_owned()
            }
            RefusalCause::Disconnected => {
                format!("{what}; if Redis has no TLS on this port, use redis://")
            }
            // TLS 1.2 has no alert of its own for a missing certificate.
            RefusalCause::Protocol => format!(
                "Redis ended the TLS handshake; it must offer TLS 1.2 or 1.3 with an ECDHE and AEAD \
                 cipher suite, and if it wants a client certificate, {NO_CLIENT_CERTIFICATE}"
            ),
            _ => self.message.replace(trust_place(Remote::Cluster), CA_FILE),
        }
    }
}

pub fn untrusted(leaf: &Certificate, remote: Remote) -> Refusal {
    let (label, place) = (leaf.label(), trust_place(remote));
    RefusalCause::Untrusted.because(if leaf.is_self_issued() {
        format!(
            "self-signed certificate {label} is not trusted; add that exact certificate to {place}"
        )
    } else {
        let issuer = quote(&leaf.x509().issuer().to_string());
        format!(
            "certificate {label}, issued by {issuer}, is not trusted; add its CA (with CA:TRUE) \
             to {place}, and have the peer send its intermediates"
        )
    })
}

pub fn wrong_purpose(certificate: &Certificate, remote: Remote) -> Refusal {
    let usage = match remote {
        Remote::Caller => "clientAuth",
        Remote::Cluster => "serverAuth",
    };
    RefusalCause::WrongUsage.because(format!(
        "certificate {} is for another purpose; reissue it with extendedKeyUsage={usage}",
        certificate.label()
    ))
}

pub fn wrong_name(leaf: &Certificate, name: &str) -> Refusal {
    let names: Vec<_> = leaf.alt_names().into_iter().map(|n| n.1).collect();
    let label = leaf.label();
    RefusalCause::WrongName.because(if names.is_empty() {
        format!(
            "the name {name} is not in certificate {label}, which has no SAN; \
             put that exact certificate in serverCa, or reissue it with the name"
        )
    } else {
        let names = quote(&names.join(", "));
        format!(
            "the name {name} is not in certificate {label}, which is for {names}; set the annotation \
             allocgate.dev/server-name to one of those, or put that exact certificate in serverCa"
        )
    })
}
