//! An issuer's public keys, and the check of a token against them.

use jsonwebtoken::{Header, Validation};
use serde::Deserialize;
use serde_json::Value;

use super::{
    denial::Flaw,
    jwk::{self, Jwk},
};
use crate::policy::{Claims, Lines, quote};

/// `exp` and `nbf` are checked with this much leeway, because clocks differ.
pub const LEEWAY_SECONDS: u64 = 10;
/// Bounds the work for a token whose `kid` does not pick one key.
const MAX_TRIES: usize = 16;

#[derive(Default)]
pub struct KeySet(Vec<Entry>);

struct Entry {
    id: Option<String>,
    /// The key, or why it is skipped.
    key: Result<Jwk, String>,
}

impl KeySet {
    /// Reads a JWKS. A key that cannot be used leaves the others in use: see [`Self::skipped`].
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object")]
        struct Document {
            keys: Vec<Value>,
        }
        let document: Document = serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0)
            .map_err(|error| format!("not a JWKS, which is JSON with a list of keys: {error}"))?;
        let entry = |json| Entry {
            id: jwk::id(json),
            key: Jwk::read(json),
        };
        Ok(Self(document.keys.iter().map(entry).collect()))
    }

    /// How many keys can check a token.
    pub fn len(&self) -> usize {
        self.0.iter().filter(|entry| entry.key.is_ok()).count()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One line for each key that cannot be used, with the reason.
    pub fn skipped(&self) -> Lines {
        let describe = |(index, entry): (usize, &Entry)| {
            let reason = entry.key.as_ref().err()?;
            let name = (entry.id.as_deref()).map_or_else(|| format!("number {}", index + 1), quote);
            Some(format!("key {name} is skipped: {reason}"))
        };
        self.0.iter().enumerate().filter_map(describe).collect()
    }

    /// What to say of a set with no usable key.
    pub fn why_empty(&self) -> String {
        let first = self.skipped().to_vec().into_iter().next();
        let example = first.map(|line| format!("; {line}")).unwrap_or_default();
        format!("it publishes no signing key{example}")
    }

    /// The token's claims, if one of the keys signed it and it has an `exp`. Whether that time
    /// has passed, and whether the audience is right, is left to the caller.
    pub(super) fn verify(&self, token: &[u8], header: &Header) -> Result<Claims, Flaw> {
        let mut checks = Validation::new(header.alg);
        checks.set_required_spec_claims(&["exp"]);
        (checks.validate_exp, checks.validate_aud) = (false, false);
        checks.validate_nbf = true;
        checks.leeway = LEEWAY_SECONDS;

        // Several keys may share a kid, and either the token or a key may have none.
        let named = self.0.iter().filter(|entry| entry.id == header.kid);
        let unnamed = (self.0.iter()).filter(|entry| entry.id.is_none() != header.kid.is_none());
        let usable = (named.clone().chain(unnamed)).flat_map(|entry| &entry.key);
        let mut flaw = match (usable.clone().count(), named.count()) {
            (0, 0) => Flaw::Key,
            (0, _) => Flaw::SkippedKey,
            _ => Flaw::Algorithm,
        };
        let fitting = usable.filter(|key| key.algorithms.contains(&header.alg));
        for (tried, key) in fitting.enumerate() {
            if tried == MAX_TRIES {
                return Err(Flaw::TooManyKeys);
            }
            match jsonwebtoken::decode(token, &key.public, &checks).map_err(Flaw::from) {
                Err(Flaw::Signature) => flaw = Flaw::Signature,
                decided => return Ok(decided?.claims),
            }
        }
        Err(flaw)
    }
}
