//! What a bearer token has proved, and the conditions on its claims.

use std::hash::{Hash, Hasher};

use aws_lc_rs::{constant_time::verify_slices_are_equal, digest};
use serde_json::Value;

pub type Claims = serde_json::Map<String, Value>;

#[derive(Debug)]
pub enum Token {
    Static(TokenHash),
    Signed {
        /// Its name in the clients file.
        issuer: String,
        claims: Claims,
    },
}

/// A token's SHA-256. Two are compared in constant time.
#[derive(Clone, Copy, Debug, Eq)]
pub struct TokenHash(pub [u8; 32]);

impl TokenHash {
    pub fn of(token: &[u8]) -> Self {
        let digest = digest::digest(&digest::SHA256, token);
        Self(digest.as_ref().try_into().expect("SHA-256 is 32 bytes"))
    }
}

impl PartialEq for TokenHash {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}

impl Hash for TokenHash {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// A claim must be this value or, if it is a list, hold it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Claim {
    /// Never empty. It is longer for a claim inside an object.
    pub path: Vec<String>,
    pub value: String,
}

impl Claim {
    pub fn holds_in(&self, claims: &Claims) -> bool {
        let (name, inner) = (&self.path[0], &self.path[1..]);
        let found = claims.get(name);
        let found = found.and_then(|claim| inner.iter().try_fold(claim, |at, key| at.get(key)));
        let is_it = |value: &Value| match value {
            Value::String(text) => *text == self.value,
            Value::Bool(truth) => self.value.eq_ignore_ascii_case(&truth.to_string()),
            Value::Number(number) => self.value == number.to_string(),
            _ => false,
        };
        found.is_some_and(|found| match found {
            Value::Array(values) => values.iter().any(is_it),
            // OAuth writes a list of scopes with spaces.
            Value::String(scopes) if name == "scope" || name == "scp" => {
                is_it(found) || scopes.split(' ').any(|scope| scope == self.value)
            }
            _ => is_it(found),
        })
    }
}
