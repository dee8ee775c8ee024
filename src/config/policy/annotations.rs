//! The `allocgate.dev/` annotations of a policy. Other tools' annotations are never read.

use std::{net::IpAddr, time::Duration};

use allocgate_api::parse_duration;

use super::Policy;
use super::endpoint::is_dns_name;
use super::fields::Field;
use super::findings::{closest, quote};

const DOMAIN: &str = "allocgate.dev";
pub const NAMES: &[&str] = &[
    "drain",
    "max-in-flight",
    "region",
    "scaling-token-sha256",
    "server-name",
    "spill-after",
];

pub fn read(annotations: &Field<'_>, policy: &mut Policy) {
    for field in annotations.members() {
        match field.key().split_once('/') {
            Some((DOMAIN, "drain")) => policy.drain = field.boolean().unwrap_or_default(),
            Some((DOMAIN, "max-in-flight")) => {
                policy.max_in_flight = field.whole_number(1..=u32::MAX)
            }
            Some((DOMAIN, "region")) => policy.region = region(&field).unwrap_or_default(),
            Some((DOMAIN, "scaling-token-sha256")) => {
                policy.scaling_tokens = token_digests(&field).unwrap_or_default()
            }
            Some((DOMAIN, "server-name")) => policy.server_name = server_name(&field),
            Some((DOMAIN, "spill-after")) => policy.spill_after = duration(&field),
            Some((domain, name)) if domain.eq_ignore_ascii_case(DOMAIN) => {
                match closest(name, NAMES) {
                    Some(meant) => field.error(format_args!(
                        "unknown annotation; did you mean {DOMAIN}/{meant}?"
                    )),
                    None => field.error(format_args!(
                        "unknown annotation; {DOMAIN}/ has {}",
                        NAMES.join(", ")
                    )),
                }
            }
            Some((domain, name)) if closest(domain, &[DOMAIN, "allocgate"]).is_some() => {
                warn_of_prefix(&field, name)
            }
            None => {
                let key = field
                    .key()
                    .trim_start_matches(DOMAIN)
                    .trim_start_matches("allocgate");
                warn_of_prefix(
                    &field,
                    key.trim_start_matches(|c: char| c.is_ascii_punctuation()),
                )
            }
            Some(_) => {}
        }
    }
}

fn warn_of_prefix(field: &Field<'_>, name: &str) {
    if NAMES.contains(&name) {
        field.warn(format_args!("has no effect; did you mean {DOMAIN}/{name}?"));
    }
}

pub fn is_ours(key: &str) -> bool {
    key.split_once('/')
        .is_some_and(|(domain, name)| domain == DOMAIN && NAMES.contains(&name))
}

/// Reads a region's name. It must not hold the characters that separate values in placement
/// headers.
fn region(field: &Field<'_>) -> Option<String> {
    let region = field.name()?;
    if region.contains(|c: char| !c.is_ascii_graphic() || ",;=".contains(c)) {
        return field.refuse(format_args!("{} cannot be named in a header; use ASCII with no space, comma, semicolon or equals sign", quote(region)));
    }
    Some(region.to_owned())
}

/// Reads SHA-256 digests, with or without the `-` that sha256sum adds. An error never quotes the
/// value, which may be the token itself.
fn token_digests(field: &Field<'_>) -> Option<Vec<[u8; 32]>> {
    let words = field.text()?.split(|c: char| c == ',' || c.is_whitespace());
    let digests: Option<Vec<_>> = words
        .filter(|word| !["", "-"].contains(word))
        .map(|word| hex::decode(word).ok()?.try_into().ok())
        .collect();
    digests.filter(|digests| !digests.is_empty()).or_else(|| {
        field.refuse("must be 64 hex digits for each token, separated by commas; use the output of: printf %s \"$TOKEN\" | sha256sum")
    })
}

fn duration(field: &Field<'_>) -> Option<Duration> {
    let text = field.name()?;
    let read = parse_duration(text);
    read.map_or_else(
        |cause| field.refuse(format_args!("{}: {cause}", quote(text))),
        Some,
    )
}

fn server_name(field: &Field<'_>) -> Option<String> {
    let name = field.name()?;
    if name.parse::<IpAddr>().is_err() && !is_dns_name(name) {
        return field.refuse(format_args!(
            "{} is not a DNS name or an IP address; write it with no port, scheme or wildcard",
            quote(name)
        ));
    }
    Some(name.to_ascii_lowercase())
}
