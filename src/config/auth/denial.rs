//! Why a caller is not let in.

use allocgate_api::Failure;
use allocgate_net::tls::Peer;
use allocgate_telemetry::LogLimit;
use jsonwebtoken::errors::{Error, ErrorKind};

/// What is wrong with a token. The text goes to the caller and to the log, so it holds nothing of
/// the token itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("the call has neither a client certificate nor a bearer token")]
    NoProof,
    #[error("the call has more than one authorization header")]
    SeveralHeaders,
    #[error("the token is longer than 16 KiB")]
    TooLong,
    #[error("the token is neither a listed static token nor a signed JWT")]
    Unknown,
    #[error("the token's iss is missing or is not exactly that of a listed issuer")]
    Issuer,
    #[error("the keys of the token's issuer have not been fetched, or are too old to trust")]
    NoKeys,
    #[error("the token's kid is not among its issuer's keys")]
    Key,
    #[error("the token's kid is not that of a usable key; the gateway's log says why")]
    SkippedKey,
    #[error("the token's kid does not pick one key, and its issuer has too many to try")]
    TooManyKeys,
    #[error("the token's header is malformed, or its alg is not one that the gateway supports")]
    Header,
    #[error("the token's alg is not that of its key")]
    Algorithm,
    #[error("the token's signature is wrong")]
    Signature,
    #[error(
        "the token's aud names none of its issuer's audiences (audienceClaim can put another claim in place of aud)"
    )]
    Audience,
    #[error("the token has no exp")]
    NoExpiry,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet")]
    Early,
    #[error("the token is not a well-formed JWT")]
    Malformed,
}

impl Flaw {
    fn describe(self, claim: Option<&str>) -> String {
        match (self, claim) {
            (Self::Audience, Some(claim)) => format!(
                "the token's {claim} names none of its issuer's audiences (audienceClaim has put that claim in place of aud)"
            ),
            _ => self.to_string(),
        }
    }
}

impl From<Error> for Flaw {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidSignature => Self::Signature,
            ErrorKind::ImmatureSignature => Self::Early,
            ErrorKind::MissingRequiredClaim(_) => Self::NoExpiry,
            _ => Self::Malformed,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Denial {
    Unproven {
        flaw: Flaw,
        /// The issuer's name in the clients file.
        issuer: Option<String>,
        /// The claim that is wrong, if the issuer's `audienceClaim` has put one in place of `aud`.
        claim: Option<String>,
    },
    /// The proof is good, and no entry matches it.
    Stranger {
        issuer: Option<String>,
        subject: Option<String>,
    },
}

impl From<Flaw> for Denial {
    fn from(flaw: Flaw) -> Self {
        Self::Unproven {
            flaw,
            issuer: None,
            claim: None,
        }
    }
}

/// Each flaw has its own limit, so that a scanner's lines cannot hide a matchmaker's expired token.
static FLAW_LOGS: [LogLimit; Flaw::Malformed as usize + 1] = [const { LogLimit::new() }; _];
static STRANGER_LOG: LogLimit = LogLimit::new();

impl Denial {
    pub fn failure(&self) -> Failure {
        match self {
            Self::Unproven { flaw, claim, .. } => {
                Failure::Unauthenticated(flaw.describe(claim.as_deref()))
            }
            Self::Stranger { .. } => {
                Failure::Forbidden("no entry of the clients file matches this caller".into())
            }
        }
    }

    /// The log tells which certificate it was without repeating the names in it.
    pub fn log(&self, reason: &str, from: std::net::SocketAddr, peer: Option<&Peer>) {
        match self {
            Self::Unproven {
                flaw,
                issuer,
                claim,
            } => {
                if let Some(suppressed) = FLAW_LOGS[*flaw as usize].allow() {
                    let flaw = flaw.describe(claim.as_deref());
                    tracing::warn!(reason, %from, issuer, suppressed, "call refused: {flaw}");
                }
            }
            Self::Stranger { issuer, subject } => {
                if let Some(suppressed) = STRANGER_LOG.allow() {
                    tracing::warn!(
                        reason,
                        %from,
                        sha256 = peer.map(|peer| hex::encode(peer.sha256)),
                        trusted_by = peer.map(|peer| peer.trusted_by.join(", ")),
                        issuer,
                        subject,
                        suppressed,
                        "call refused: no entry of the clients file matches"
                    );
                }
            }
        }
    }
}
