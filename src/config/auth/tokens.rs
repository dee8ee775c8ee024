//! From an `authorization` header to what its token proves.

use std::{path::Path, sync::Arc};

use foldhash::{HashMap, HashSet};
use http::{HeaderMap, HeaderValue, header};
use jsonwebtoken::{dangerous::insecure_decode_claims, decode_header, get_current_timestamp};
use parking_lot::RwLock;
use serde::Deserialize;
use serde_json::Value;
use tokio::runtime::Handle;

use super::{Denial, IssuerReport, KeySet, denial::Flaw, issuer::Issuer, keys::LEEWAY_SECONDS};
use crate::policy::{Claims, ClientsReading, GOOGLE, KeySource, Token, TokenHash};

const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_REMEMBERED: usize = 10_000;

/// The tokens that one version of the clients file takes.
#[derive(Default)]
pub struct Tokens {
    issuers: Vec<Issuer>,
    listed: HashMap<TokenHash, Arc<Proof>>,
    /// The claims that some entry asks about. The rest are not kept.
    asked: HashSet<String>,
    /// The tokens that have been checked. Checking a signature costs several times as much as a
    /// whole call, so it is done once.
    remembered: RwLock<HashMap<TokenHash, Arc<Proof>>>,
}

/// A call's `authorization` header. It is kept while the call runs, to judge the call again.
pub struct Authorization(Result<Option<HeaderValue>, Flaw>);

/// A token that is listed, or whose signature and audience are right. It may have expired.
pub(super) struct Proof {
    pub token: Token,
    /// Whom the token stands for. This is a part of stored key scopes, so its spelling must not
    /// change.
    pub caller: String,
    /// Anyone can get a token from its issuer.
    pub is_public: bool,
    signed: Option<Signed>,
}

struct Signed {
    /// The issuer's index in [`Tokens::issuers`].
    issuer: usize,
    keys: Arc<KeySet>,
    last_second: u64,
}

impl Tokens {
    /// `key_files` has the keys of each issuer that names a `jwksFile`, by the issuer's name.
    pub fn new(
        file: &ClientsReading,
        key_files: &HashMap<String, Arc<KeySet>>,
        folder: &Path,
        previous: &Tokens,
        runtime: &Handle,
    ) -> Self {
        let issuers = file.issuers.iter().map(|rule| match &rule.keys {
            KeySource::File(_) => Issuer::with_keys(rule, key_files[&rule.name].clone()),
            KeySource::Remote(remote) => {
                Issuer::fetching(rule, remote, folder.into(), &previous.issuers, runtime)
            }
        });
        let matchers = || file.rules.iter().flat_map(|rule| &rule.matchers);
        let claims = matchers().flat_map(|matcher| &matcher.claims);
        let asked = claims.map(|claim| claim.path[0].clone());
        let listed = matchers().filter_map(|entry| entry.token_sha256);
        let proof = |hash| Proof {
            token: Token::Static(hash),
            caller: by_hash(&hash),
            is_public: false,
            signed: None,
        };
        Self {
            issuers: issuers.collect(),
            listed: listed.map(|hash| (hash, proof(hash).into())).collect(),
            asked: asked.chain(["sub".into()]).collect(),
            remembered: RwLock::default(),
        }
    }

    pub fn are_in_use(&self) -> bool {
        !self.issuers.is_empty() || !self.listed.is_empty()
    }

    pub fn issuers(&self) -> Vec<IssuerReport> {
        self.issuers.iter().map(Issuer::report).collect()
    }

    /// Checks a new call's token, and fetches its issuer's keys if that may help. Returns `None` if
    /// there is no bearer token, or the file takes none.
    pub(super) async fn prove(
        &self,
        authorization: &Authorization,
    ) -> Result<Option<Arc<Proof>>, Denial> {
        let proof = match self.prove_at_once(authorization) {
            Err(denial) => {
                let issuer = self.may_have_new_keys(&denial).ok_or(denial)?;
                Box::pin(issuer.refresh()).await;
                self.prove_at_once(authorization)?
            }
            Ok(proof) => proof,
        };
        match proof.as_ref().and_then(|proof| proof.signed.as_ref()) {
            Some(signed) if get_current_timestamp() > signed.last_second => {
                Err(self.issuers[signed.issuer].deny(Flaw::Expired))
            }
            _ => Ok(proof),
        }
    }

    /// Checks a token with the keys at hand, and ignores its expiry.
    pub(super) fn prove_at_once(
        &self,
        authorization: &Authorization,
    ) -> Result<Option<Arc<Proof>>, Denial> {
        if !self.are_in_use() {
            return Ok(None);
        }
        let Some(token) = authorization.bearer()? else {
            return Ok(None);
        };
        let hash = TokenHash::of(token);
        let recalled = || self.remembered.read().get(&hash).cloned();
        let known = self.listed.get(&hash).cloned().or_else(recalled);
        if let Some(proof) = known.filter(|proof| self.still_holds(proof)) {
            return Ok(Some(proof));
        }
        let (proof, mut remembered) =
            (Arc::new(self.check(token, &hash)?), self.remembered.write());
        if remembered.len() == MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(hash, proof.clone());
        Ok(Some(proof))
    }

    /// Whether a proof of this version of the file rests on keys that are still in use.
    pub(super) fn still_holds(&self, proof: &Proof) -> bool {
        proof.signed.as_ref().is_none_or(|signed| {
            let keys = self.issuers[signed.issuer].keys.load();
            (keys.as_ref()).is_some_and(|keys| Arc::ptr_eq(keys, &signed.keys))
        })
    }

    /// The issuer whose newer keys might overturn this denial. A wrong signature counts too, since
    /// some issuers replace a key and keep its `kid`.
    fn may_have_new_keys(&self, denial: &Denial) -> Option<&Issuer> {
        match denial {
            Denial::Unproven {
                flaw: Flaw::NoKeys | Flaw::Key | Flaw::Algorithm | Flaw::Signature,
                issuer: Some(name),
                ..
            } => self.issuers.iter().find(|issuer| issuer.rule.name == *name),
            _ => None,
        }
    }

    fn check(&self, token: &[u8], hash: &TokenHash) -> Result<Proof, Denial> {
        let index = self.issuer_of(token)?;
        let issuer = &self.issuers[index];
        let (rule, deny) = (&issuer.rule, |flaw| issuer.deny(flaw));
        let header = decode_header(token).map_err(|_| deny(Flaw::Header))?;
        let keys = issuer.keys.load_full().ok_or_else(|| deny(Flaw::NoKeys))?;
        let mut claims = keys.verify(token, &header).map_err(deny)?;
        if !rule.is_audience_of(&claims) {
            return Err(deny(Flaw::Audience));
        }
        let expiry = claims.get("exp").and_then(Value::as_f64);
        let caller = by_subject(&rule.issuer, &claims).unwrap_or_else(|| by_hash(hash));
        claims.retain(|name, _| self.asked.contains(name));
        Ok(Proof {
            token: Token::Signed {
                issuer: rule.name.clone(),
                claims,
            },
            caller,
            is_public: rule.public().is_some(),
            signed: Some(Signed {
                issuer: index,
                keys,
                last_second: (expiry.unwrap_or_default() as u64).saturating_add(LEEWAY_SECONDS),
            }),
        })
    }

    /// The index of the issuer that the token names. Only its signature can confirm that claim.
    fn issuer_of(&self, token: &[u8]) -> Result<usize, Flaw> {
        #[derive(Deserialize)]
        struct Origin {
            iss: Option<String>,
        }
        let has_signature = !token.ends_with(b".");
        let origin = insecure_decode_claims::<Origin>(token).ok();
        let origin = origin.filter(|_| has_signature).ok_or(Flaw::Unknown)?;
        let iss = origin.iss.ok_or(Flaw::Issuer)?;
        // Google documents both spellings.
        let iss = if iss == "accounts.google.com" {
            [&iss, GOOGLE]
        } else {
            [&*iss; 2]
        };
        (self.issuers.iter())
            .position(|issuer| iss.contains(&&*issuer.rule.issuer))
            .ok_or(Flaw::Issuer)
    }
}

/// Names a caller so that all its tokens from one issuer give the same name. A machine's token may
/// have no `sub`, and then its `client_id` is the caller.
fn by_subject(issuer: &str, claims: &Claims) -> Option<String> {
    ["sub", "client_id"].into_iter().find_map(|name| {
        let value = claims.get(name)?;
        let is_a_name = value.is_number() || value.as_str().is_some_and(|text| !text.is_empty());
        is_a_name.then(|| format!("issuer:{issuer}\n{name}:{value}"))
    })
}

fn by_hash(hash: &TokenHash) -> String {
    format!("token:{}", hex::encode(hash.0))
}

impl Authorization {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(header::AUTHORIZATION).iter();
        Self(match (values.next(), values.next()) {
            (value, None) => Ok(value.cloned()),
            _ => Err(Flaw::SeveralHeaders),
        })
    }

    /// The bearer token. A header with another scheme, such as a proxy's `Basic`, counts as absent.
    fn bearer(&self) -> Result<Option<&[u8]>, Flaw> {
        let Some(value) = self.0.as_ref().map_err(|flaw| *flaw)? else {
            return Ok(None);
        };
        let value = value.as_bytes();
        let space = value.iter().position(u8::is_ascii_whitespace);
        let (scheme, token) = value.split_at(space.unwrap_or(value.len()));
        match token.trim_ascii() {
            _ if !scheme.eq_ignore_ascii_case(b"bearer") => Ok(None),
            [] => Err(Flaw::Unknown),
            token if token.len() > MAX_TOKEN_BYTES => Err(Flaw::TooLong),
            token => Ok(Some(token)),
        }
    }
}
