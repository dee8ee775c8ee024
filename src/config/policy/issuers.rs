//! The clients file's `issuers`: whose signed tokens count, and where their keys are.

use std::path::PathBuf;
use std::time::Duration;

use allocgate_api::parse_duration;
use http::Uri;

use super::fields::Field;
use super::findings::quote;
use super::public_issuers::PublicIssuer;
use super::token::{Claim, Claims};

const MAX_ISSUERS: usize = 100;
const DEFAULT_REFRESH: Duration = Duration::from_secs(60);
const SHORTEST_REFRESH: Duration = Duration::from_secs(1);
const DEFAULT_KEEP_KEYS_FOR: Duration = Duration::from_secs(24 * 3600);

pub const ISSUER: &[&str] = &[
    "name",
    "issuer",
    "audiences",
    "audienceClaim",
    "jwksFile",
    "jwksUri",
    "caFile",
    "tokenFile",
    "refreshInterval",
    "keepKeysFor",
];
const FOR_FETCHING: &[&str] = ISSUER.split_at(5).1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IssuerRule {
    pub name: String,
    /// A token's `iss`.
    pub issuer: String,
    /// One of these must hold in a token.
    audiences: Vec<Claim>,
    pub keys: KeySource,
}

impl IssuerRule {
    pub fn is_audience_of(&self, claims: &Claims) -> bool {
        (self.audiences.iter()).any(|audience| audience.holds_in(claims))
    }

    /// The claim in which a token must name one of the audiences.
    pub fn audience_claim(&self) -> Option<&str> {
        Some(self.audiences.first()?.path.first()?)
    }

    pub fn public(&self) -> Option<&'static PublicIssuer> {
        PublicIssuer::find(&self.issuer)
    }
}

/// Paths are as written: relative to the clients file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeySource {
    File(PathBuf),
    Remote(Remote),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: KeyAddress,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub refresh: Duration,
    /// How long the last good keys stay in use once fetches fail.
    pub keep_keys_for: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyAddress {
    Keys(Uri),
    /// The OpenID Connect document that says where the keys are.
    Discovery(Uri),
}

pub fn read_issuers(list: &Field<'_>, issuers: &mut Vec<IssuerRule>) {
    for item in list.items().into_iter().flatten() {
        if issuers.len() == MAX_ISSUERS {
            return list.error(format_args!("too many; the limit is {MAX_ISSUERS}"));
        }
        let Some(rule) = item.map_of(ISSUER, &[]).and_then(|item| read_issuer(&item)) else {
            continue;
        };
        for earlier in issuers.iter() {
            if earlier.name == rule.name {
                item.error(format_args!("the name {} is used twice", quote(&rule.name)));
            } else if earlier.issuer == rule.issuer {
                item.error(format_args!(
                    "has the same issuer as {}; list it once, with all its audiences",
                    earlier.name
                ));
            }
        }
        issuers.push(rule);
    }
}

fn read_issuer(item: &Field<'_>) -> Option<IssuerRule> {
    let name = item.require("name", "cloud").and_then(|name| name.name());
    let issuer = item.require("issuer", "https://accounts.example.com");
    let audiences = item.require("audiences", "[allocgate]").and_then(|list| {
        let names = list.items()?.map(|name| Some(name.name()?.to_owned()));
        match names.collect::<Option<Vec<_>>>()? {
            names if names.is_empty() => list.refuse("is empty; name the aud that tokens carry"),
            names => Some(names),
        }
    });
    let claim = (item.get("audienceClaim")).map_or(Some("aud"), |claim| claim.name());
    let audience = |value| {
        let path = vec![claim?.to_owned()];
        Some(Claim { path, value })
    };
    let issuer = issuer?;
    Some(IssuerRule {
        issuer: issuer.name()?.to_owned(),
        keys: read_source(item, &issuer)?,
        name: name?.to_owned(),
        audiences: (audiences?.into_iter().map(audience)).collect::<Option<_>>()?,
    })
}

fn read_source(item: &Field<'_>, issuer: &Field<'_>) -> Option<KeySource> {
    let path = |key| Some(PathBuf::from(item.get(key)?.name()?));
    if item.get("jwksFile").is_some() {
        for unused in FOR_FETCHING.iter().filter_map(|key| item.get(key)) {
            unused.error("has no effect with jwksFile; remove one of the two");
        }
        return path("jwksFile").map(KeySource::File);
    }
    let address = match item.get("jwksUri") {
        Some(field) => KeyAddress::Keys(
            https_url(field.text()?.trim())
                .or_else(|| field.refuse("must be an https:// URL with no user name"))?,
        ),
        None => {
            let base = issuer.name()?.trim_end_matches('/');
            let document = https_url(&format!("{base}/.well-known/openid-configuration"));
            KeyAddress::Discovery(document.or_else(|| {
                issuer.refuse(
                    "is no https:// URL, so its keys cannot be discovered; add jwksUri or jwksFile",
                )
            })?)
        }
    };
    let refresh = match item.get("refreshInterval") {
        Some(field) => parse_duration(field.name()?)
            .ok()
            .filter(|interval| *interval >= SHORTEST_REFRESH)
            .or_else(|| field.refuse("must be a duration of 1s or more, such as 5m"))?,
        None => DEFAULT_REFRESH,
    };
    let keep_keys_for = match item.get("keepKeysFor") {
        Some(field) => match parse_duration(field.name()?) {
            Ok(duration) => duration,
            Err(error) => return field.refuse(error),
        },
        None => DEFAULT_KEEP_KEYS_FOR,
    };
    Some(KeySource::Remote(Remote {
        address,
        ca_file: path("caFile"),
        token_file: path("tokenFile"),
        refresh,
        keep_keys_for,
    }))
}

/// Parses an HTTPS URL. One with a password is refused, because it would reach logs and the status
/// page.
pub fn https_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok()?;
    (url.scheme_str() == Some("https") && !url.authority()?.as_str().contains('@')).then_some(url)
}
