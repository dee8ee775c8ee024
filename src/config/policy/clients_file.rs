//! Reads the clients file into rules.
//!
//! A slip must never widen a client's rights, so unknown keys are errors, and so is a key with no
//! value wherever leaving the key out would allow more.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use allocgate_api::Operation;
use foldhash::HashMap;

use super::clients::{ClientRule, Matcher, Rate};
use super::document::Value;
use super::fields::{Field, Report};
use super::findings::{Findings, quote};
use super::issuers::{ISSUER, IssuerRule, read_issuers};
use super::object::namespace_name;
use super::public_issuers::PublicIssuer;
use super::reader::documents;
use super::shadows::Shadows;
use super::token::{Claim, TokenHash};

const MAX_CLIENTS: usize = 10_000;
const RATES: RangeInclusive<f64> = 0.001..=1_000_000.0;
const MAX_BURST: u32 = 1_000_000;
const NO_WILDCARD: &str = "is compared as it stands: * is not a wildcard";

const CLIENT: &[&str] = &[
    "name",
    "match",
    "namespaces",
    "operations",
    "requestsPerSecond",
    "burst",
    "sharedKeys",
];
const MATCH: &[&str] = &[
    "commonName",
    "dnsName",
    "uri",
    "sha256",
    "trustedBy",
    "tokenSha256",
    "issuer",
    "subject",
    "claims",
];
const HOMES: &[(&str, &[&str])] = &[
    ("match", MATCH),
    ("an item of clients", CLIENT),
    ("an item of issuers", ISSUER),
];

/// The rules may be used only if `findings` has no errors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientsReading {
    pub rules: Vec<ClientRule>,
    /// Whether `clients` has a value, if only `[]`. A file that was cut short has none.
    pub has_list: bool,
    pub issuers: Vec<IssuerRule>,
    pub findings: Findings,
}

impl ClientsReading {
    /// The error to report on a gateway that demands no certificate or token, where `match: {}`
    /// would admit anyone. A public issuer suggests that the internet reaches the port, and that
    /// the author expects a check.
    pub fn fault_without_proof(&self) -> Option<String> {
        let issuer = self.issuers.iter().find(|it| it.public().is_some())?;
        let first = self.rules.iter().find(|rule| rule.matches(None, None));
        let open = first.filter(|rule| !rule.is_shut_out())?;
        Some(format!(
            "mTLS is off, so the match: {{}} of {} admits anyone, with no token or with any from the public issuer {}; name its callers, as in match: {{issuer: {}, subject: ID}}, or shut it out with namespaces: []",
            open.name, issuer.name, issuer.name
        ))
    }
}

/// `file` is only for messages.
pub fn read_clients(file: &str, bytes: &[u8]) -> ClientsReading {
    let report = Report::new(file);
    let mut list = List::default();
    let documents = documents(&report, bytes);
    let written = documents.iter().filter(|document| !document.is_null());
    let roots: Vec<_> = written.filter_map(|node| report.root(node).map()).collect();
    for field in roots.iter().flat_map(Field::members) {
        match field.key() {
            "issuers" if !field.node.is_null() => read_issuers(&field, &mut list.issuers),
            "issuers" | "clients" => {}
            key if key.starts_with("x-") || key.starts_with('.') => {}
            _ => field.error(
                "unknown key; the file's keys are clients and issuers, each with a list under it",
            ),
        }
    }
    list.has_every_issuer = report.error_count() == 0;
    for clients in roots.iter().filter_map(|root| root.get("clients")) {
        list.read(&clients);
    }
    ClientsReading {
        rules: list.rules,
        has_list: roots.iter().any(|root| root.get("clients").is_some()),
        issuers: list.issuers,
        findings: report.finish(),
    }
}

#[derive(Default)]
struct List {
    rules: Vec<ClientRule>,
    issuers: Vec<IssuerRule>,
    /// Whether every issuer could be read. If not, a match that names an unknown issuer is not
    /// reported, since that would be a second error for one mistake.
    has_every_issuer: bool,
    shadows: Shadows,
    places: HashMap<String, String>,
    catch_all: Option<String>,
    /// The first client with each match.
    owners: HashMap<Matcher, String>,
}

impl List {
    fn read(&mut self, clients: &Field<'_>) {
        for item in clients.items().into_iter().flatten() {
            if self.rules.len() == MAX_CLIENTS {
                return clients.error(format_args!("too many; the limit is {MAX_CLIENTS}"));
            }
            let Some(rule) = item
                .map_of(CLIENT, HOMES)
                .and_then(|client| read_rule(&client))
            else {
                continue;
            };
            if let Some(first) = self.places.insert(rule.name.clone(), item.place()) {
                item.error(format_args!("the name {} is also used at {first}; to give one client several certificates or tokens, make its match a list", quote(&rule.name)));
            }
            self.check_issuers(&item, &rule);
            if rule.is_shut_out()
                && let Some(earlier) = self.shadows.over(&rule, &self.rules)
            {
                let (name, earlier) = (&rule.name, &earlier.name);
                item.warn(format_args!(
                    "{name} may not be shut out: {earlier} comes first and can match the same caller; move {name} above it"
                ));
                self.rules.push(rule);
                continue;
            }
            let is_public = |matcher| self.public_issuer_of(matcher).is_some();
            match &self.catch_all {
                // This entry is reachable, because `match: {}` does not accept a public issuer's
                // token.
                Some(_) if rule.matchers.iter().any(is_public) => {}
                Some(earlier) => item.warn(format_args!(
                    "never reached, because {earlier} matches every caller first"
                )),
                None if rule.matchers.iter().any(Matcher::matches_everyone) => {
                    self.catch_all = Some(rule.name.clone())
                }
                None => self.warn_of_repeats(&item, &rule),
            }
            self.rules.push(rule);
        }
    }

    fn check_issuers(&self, item: &Field<'_>, rule: &ClientRule) {
        for matcher in &rule.matchers {
            if let Some(name) = &matcher.issuer
                && self.has_every_issuer
                && !self.issuers.iter().any(|issuer| issuer.name == *name)
            {
                item.error(format_args!(
                    "its issuer {} is not the name of an item under issuers",
                    quote(name)
                ));
            }
            if let Some(public) = self.public_issuer_of(matcher)
                && !rule.is_shut_out()
                && !(matcher.claims.iter()).any(|claim| public.names_an_account(claim))
            {
                item.error(format_args!(
                    "anyone can get a token that matches {}, since its issuer is public; add {}",
                    rule.name,
                    public.advice()
                ));
            }
        }
    }

    fn public_issuer_of(&self, matcher: &Matcher) -> Option<&'static PublicIssuer> {
        let name = matcher.issuer.as_ref()?;
        let issuer = self.issuers.iter().find(|issuer| issuer.name == *name)?;
        issuer.public()
    }

    fn warn_of_repeats(&mut self, item: &Field<'_>, rule: &ClientRule) {
        if rule.matchers.is_empty() {
            item.warn("its match is an empty list, so it matches nobody");
        }
        for matcher in &rule.matchers {
            let owner = self
                .owners
                .entry(matcher.clone())
                .or_insert_with(|| rule.name.clone());
            if *owner != rule.name {
                return item.warn(format_args!(
                    "repeats a match of {owner}, which comes first and wins"
                ));
            }
        }
    }
}

fn read_rule(client: &Field<'_>) -> Option<ClientRule> {
    let name = client
        .require("name", "eu-matchmaker")
        .and_then(|field| field.name());
    let matchers = client
        .require(
            "match",
            "{commonName: matchmaker}, or match: {} for every caller",
        )
        .and_then(|field| read_matchers(&field));
    let namespaces = client
        .members()
        .find(|field| field.key() == "namespaces")
        .and_then(|field| read_namespaces(&field));
    let operations = client
        .members()
        .find(|field| field.key() == "operations")
        .and_then(|field| read_operations(&field));
    let rate = read_rate(client);
    let shared_keys = client.get("sharedKeys").and_then(|field| field.boolean());
    Some(ClientRule {
        name: name?.to_owned(),
        matchers: matchers?,
        namespaces,
        operations: operations.unwrap_or(Operation::ALL.into()),
        rate,
        shared_keys: shared_keys.unwrap_or(false),
    })
}

fn read_matchers(field: &Field<'_>) -> Option<Vec<Matcher>> {
    match field.node.value {
        Value::List(_) => field.items()?.map(read_matcher).collect(),
        _ => Some(vec![read_matcher(*field)?]),
    }
}

fn read_matcher(field: Field<'_>) -> Option<Matcher> {
    let errors_before = field.report.error_count();
    let field = field.map_of(MATCH, HOMES)?;
    let mut matcher = Matcher::default();
    for condition in field.members() {
        let text = || condition.name().map(str::to_owned);
        match condition.key() {
            "commonName" => matcher.common_name = text(),
            "dnsName" => matcher.dns_name = text(),
            "uri" => matcher.uri = text(),
            "sha256" => matcher.sha256 = read_fingerprint(&condition),
            "trustedBy" => matcher.trusted_by = text(),
            "tokenSha256" => matcher.token_sha256 = read_token_hash(&condition),
            "issuer" => matcher.issuer = text(),
            "subject" => matcher.claims.extend(text().map(|value| Claim {
                path: vec!["sub".into()],
                value,
            })),
            "claims" => read_claims(&condition, &[], &mut matcher.claims),
            _ => continue,
        }
        match condition.node.text() {
            Some(path) if condition.key() == "trustedBy" && path.contains('/') => {
                condition.error("is a path; give only the name of a file in --client-ca-dir")
            }
            Some(pattern) if pattern.contains('*') => condition.warn(NO_WILDCARD),
            _ => {}
        }
    }
    if field.report.error_count() > errors_before {
        return None;
    }
    matcher.claims.sort_unstable();
    match (&matcher.issuer, &matcher.token_sha256) {
        (Some(_), Some(_)) => field.refuse("a static token has no issuer; to take either kind, make the match a list"),
        (None, _) if !matcher.claims.is_empty() => field.refuse("any issuer can sign any subject or claim; add issuer, with the name of one under issuers"),
        _ => Some(matcher),
    }
}

fn read_claims(field: &Field<'_>, path: &[String], claims: &mut Vec<Claim>) {
    let mut add = |value: &Field<'_>| {
        if value.node.text().is_some_and(|text| text.contains('*')) {
            value.warn(NO_WILDCARD);
        }
        claims.extend(value.name().map(|value| Claim {
            path: path.to_vec(),
            value: value.into(),
        }));
    };
    match &field.node.value {
        Value::Map(members) if !members.is_empty() => {
            for member in field.members() {
                read_claims(&member, &[path, &[member.key().into()]].concat(), claims);
            }
        }
        _ if path.is_empty() => {
            field.error("must name a claim and its value, as in {team: matchmaking}")
        }
        Value::List(values) if values.len() != 1 => {
            field.error("give one value; for any one of several, make the match a list")
        }
        Value::List(_) => field
            .items()
            .into_iter()
            .flatten()
            .for_each(|item| add(&item)),
        _ => add(field),
    }
}

/// Takes `sha256sum`'s output too. The error does not repeat the text, which may be the token.
fn read_token_hash(field: &Field<'_>) -> Option<TokenHash> {
    let digits = field.text()?.split_whitespace().next().unwrap_or_default();
    let mut hash = [0; 32];
    match hex::decode_to_slice(digits, &mut hash) {
        Ok(()) => Some(TokenHash(hash)),
        Err(_) => field.refuse("must be the token's SHA-256 as 64 hex digits, not the token; `allocgate token NAME` makes both"),
    }
}

/// Takes bare hex, `sha256:HEX`, and openssl's `sha256 Fingerprint=AB:CD:...`.
fn read_fingerprint(field: &Field<'_>) -> Option<[u8; 32]> {
    let text = field.name()?.to_ascii_lowercase();
    let digits = text
        .trim_start_matches("sha256")
        .trim_start_matches(" fingerprint=")
        .replace(':', "");
    let digest = hex::decode(digits)
        .ok()
        .and_then(|bytes| bytes.try_into().ok());
    digest.or_else(|| field.refuse("must be 64 hex digits; use the output of: openssl x509 -noout -fingerprint -sha256 -in tls.crt"))
}

fn read_namespaces(field: &Field<'_>) -> Option<Vec<String>> {
    if field.node.is_null() {
        return field.refuse("has no value; write [] for no namespace, or remove the key for all");
    }
    let read = |item: Field<'_>| match item.node.text() {
        Some("*") => {
            item.refuse("* is not a wildcard; to allow every namespace, remove the namespaces key")
        }
        _ => namespace_name(&item),
    };
    let mut namespaces: Vec<_> = field.items()?.filter_map(read).collect();
    namespaces.sort_unstable();
    Some(namespaces)
}

fn read_operations(field: &Field<'_>) -> Option<Vec<Operation>> {
    if field.node.is_null() {
        return field.refuse("has no value; write [] for no operation, or remove the key for all");
    }
    let read = |item: Field<'_>| {
        let name = item.name()?;
        let mut known = Operation::ALL.into_iter();
        let found = known.find(|operation| operation.as_str().eq_ignore_ascii_case(name));
        found.or_else(|| {
            let name = quote(name);
            item.refuse(format_args!(
                "{name} is not one of allocate, find, release and list"
            ))
        })
    };
    let mut operations: Vec<_> = field.items()?.filter_map(read).collect();
    operations.sort_unstable();
    Some(operations)
}

fn read_rate(client: &Field<'_>) -> Option<Rate> {
    let burst = client.get("burst");
    let Some(field) = client
        .members()
        .find(|field| field.key() == "requestsPerSecond")
    else {
        return burst?.refuse("has no effect without requestsPerSecond; add that, or remove this");
    };
    let text = field.node.text().unwrap_or_default().trim();
    let Some(rate) = text.parse().ok().filter(|rate| RATES.contains(rate)) else {
        let (least, most) = RATES.into_inner();
        return field.refuse(format_args!("{} is not a number from {least} to {most}; remove the key for no limit, or write namespaces: [] to shut the client out", quote(text)));
    };
    let burst = match burst {
        Some(field) => field.whole_number(1..=MAX_BURST)?,
        None => f64::ceil(rate) as u32,
    };
    Some(Rate {
        period: Duration::from_secs_f64(1.0 / rate),
        burst: NonZeroU32::new(burst)?,
    })
}
