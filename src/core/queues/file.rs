//! Reads the queues file into rules.
//!
//! A slip must not send calls to other servers in silence. So an unknown key is an error, and so is
//! a key with no value, which is what a file that was cut short ends with.

use std::{collections::BTreeMap, time::Duration};

use allocgate_api::{grpc, headers, parse_duration};
use allocgate_config::policy::{
    Field, Findings, Report, closest, documents, namespace_name, quote,
};
use allocgate_model::{check_key, check_label};
use foldhash::HashMap;
use http::HeaderName;

use super::{
    Matcher, Rule, Source, Version,
    headers::{SECRET, checked, settable},
    index::Index,
};

const MAX_QUEUES: usize = 10_000;
const MAX_VERSIONS: usize = 16;
const MAX_LABELS: usize = 16;
const MAX_WEIGHT: u32 = 1_000_000;
/// A shorter `grpc-timeout` was probably meant in minutes.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);

const QUEUE: &[&str] = &["name", "match", "versions", "headers"];
const MATCH: &[&str] = &["namespace", "client", "selects"];
const VERSION: &[&str] = &["matchLabels", "weight"];
const SOURCE: &[&str] = &["header", "label", "annotation"];
const HOMES: &[(&str, &[&str])] = &[
    ("match", MATCH),
    ("an item of queues", QUEUE),
    ("an item of versions", VERSION),
];

/// The rules may be used only if `findings` has no errors.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Reading {
    pub rules: Vec<Rule>,
    pub findings: Findings,
}

/// `file` is only for messages.
pub fn read(file: &str, bytes: &[u8]) -> Reading {
    let report = Report::new(file);
    let documents = documents(&report, bytes);
    let written = documents.iter().filter(|document| !document.is_null());
    let roots = Vec::from_iter(written.filter_map(|node| report.root(node).map()));
    let (mut list, mut has_list) = (List::default(), false);
    for field in roots.iter().flat_map(Field::members) {
        match field.key() {
            "queues" if field.node.is_null() => {}
            "queues" => {
                has_list = true;
                list.read(&field);
            }
            key if key.starts_with("x-") || key.starts_with('.') => {}
            _ => field.error("unknown key; the file's one key is queues, with a list under it"),
        }
    }
    if !has_list && report.error_count() == 0 {
        let advice =
            "no queue is listed, which is taken as an accident; for none, write queues: []";
        report.error(0, advice);
    }
    Reading {
        rules: list.rules,
        findings: report.finish(),
    }
}

#[derive(Default)]
struct List {
    rules: Vec<Rule>,
    index: Index,
    /// Where each name is first used.
    places: HashMap<String, String>,
}

impl List {
    fn read(&mut self, queues: &Field<'_>) {
        for item in queues.items().into_iter().flatten() {
            if self.rules.len() == MAX_QUEUES {
                return queues.error(format_args!("too many; the limit is {MAX_QUEUES}"));
            }
            let Some(rule) = filled_map(item, QUEUE).and_then(|queue| read_rule(&queue)) else {
                continue;
            };
            if let Some(first) = self.places.insert(rule.name.clone(), item.place()) {
                let name = quote(&rule.name);
                item.error(format_args!("the name {name} is also used at {first}"));
            }
            if let Some(earlier) = self.first_that_covers(&rule.matcher) {
                item.warn(format_args!(
                    "never reached, because {} comes first and matches every call that {} does",
                    earlier.name, rule.name
                ));
            }
            warn_of_conflicts(&item, &rule);
            self.index.add(&rule.matcher, self.rules.len());
            self.rules.push(rule);
        }
    }

    fn first_that_covers(&self, matcher: &Matcher) -> Option<&Rule> {
        let labels =
            (matcher.selects.iter()).map(|(key, value)| (key.as_bytes(), value.as_bytes()));
        let (namespace, client) = (matcher.namespace.as_deref(), matcher.client.as_deref());
        Some(&self.rules[self.index.first_match(namespace, client, labels)?])
    }
}

/// Settings that are each right, and together do not do what they seem to.
fn warn_of_conflicts(item: &Field<'_>, rule: &Rule) {
    let mut selects = rule.matcher.selects.iter();
    if let Some((key, _)) =
        selects.find(|(key, value)| rule.is_a_choice(key.as_bytes(), Some(value.as_bytes())))
    {
        item.warn(format_args!(
            "selects and versions both have the label {key}, so the selectors that it matches keep their own choice, and no weight applies"
        ));
    }
    let sets = |name: &HeaderName| rule.headers.iter().any(|(own, _)| own == name);
    if sets(&headers::MAX_LATENCY) && !sets(&headers::LATENCY) {
        item.warn("it sets allocgate-max-latency, so calls without allocgate-latency get 400");
    }
    let wait = rule
        .constant(&headers::WAIT)
        .and_then(|it| parse_duration(it).ok());
    let timeout = (rule.constant(&grpc::TIMEOUT)).and_then(|it| grpc::parse_timeout(it.as_bytes()));
    if let Some((wait, timeout)) = wait.zip(timeout).filter(|(wait, timeout)| timeout < wait) {
        item.warn(format_args!(
            "its grpc-timeout of {timeout:?} cuts its wait of {wait:?} short"
        ));
    }
}

/// A map of these keys alone, each with a value.
fn filled_map<'a>(field: Field<'a>, keys: &[&str]) -> Option<Field<'a>> {
    let map = field.map_of(keys, HOMES)?;
    let mut is_filled = true;
    for member in map.members() {
        if member.node.is_null() && keys.contains(&member.key()) {
            member.error("has no value; give it one, or remove the key");
            is_filled = false;
        }
    }
    is_filled.then_some(map)
}

/// Reads a key that may be left out. `None` means that it has an error.
fn optional<T: Default>(
    map: &Field<'_>,
    key: &str,
    read: impl FnOnce(Field<'_>) -> Option<T>,
) -> Option<T> {
    map.get(key).map_or_else(|| Some(T::default()), read)
}

/// Reads every item, so that one run shows every mistake. `None` if any has one.
fn all<T, C: FromIterator<T>>(items: impl Iterator<Item = Option<T>>) -> Option<C> {
    Vec::from_iter(items).into_iter().collect()
}

fn read_rule(queue: &Field<'_>) -> Option<Rule> {
    let name = queue.require("name", "arena").and_then(|it| it.name());
    let matcher = optional(queue, "match", read_matcher);
    let versions = optional(queue, "versions", read_versions);
    let headers = optional(queue, "headers", read_headers);
    Some(Rule {
        name: name?.to_owned(),
        matcher: matcher?,
        versions: versions?,
        headers: headers?,
    })
}

fn read_matcher(field: Field<'_>) -> Option<Matcher> {
    let map = filled_map(field, MATCH)?;
    let namespace = optional(&map, "namespace", |it| namespace_name(&it).map(Some));
    let client = optional(&map, "client", |it| match it.name()? {
        "*" => it.refuse("* is not a wildcard; remove the key to match every client"),
        name => Some(Some(name.to_owned())),
    });
    let selects = optional(&map, "selects", read_labels);
    Some(Matcher {
        namespace: namespace?,
        client: client?,
        selects: selects?,
    })
}

fn read_labels(field: Field<'_>) -> Option<BTreeMap<String, String>> {
    let map = field.map()?;
    if map.members().count() > MAX_LABELS {
        return map.refuse(format_args!("too many labels; the limit is {MAX_LABELS}"));
    }
    all(map.members().map(|label| {
        if label.node.is_null() && label.key().contains([':', '=']) {
            return label.refuse("write a colon and a space between the key and the value");
        }
        if label.node.is_null() {
            return label.refuse("has no value; for an empty one, write \"\"");
        }
        if label.key() == "matchLabels" && label.node.text().is_none() {
            return label.refuse("write the labels here without it, as in {game: arena}");
        }
        let (key, value) = (label.key(), label.short_text()?);
        match check_label(key, value) {
            Ok(()) => Some((key.to_owned(), value.to_owned())),
            Err(fault) => label.refuse(allocgate_api::clip(&fault, 400)),
        }
    }))
}

fn read_versions(list: Field<'_>) -> Option<Vec<Version>> {
    if list.items()?.count() > MAX_VERSIONS {
        return list.refuse(format_args!("too many; the limit is {MAX_VERSIONS}"));
    }
    let mut places = HashMap::default();
    let versions: Vec<_> = all(list.items()?.map(|item| {
        let version = read_version(item)?;
        match places.insert(version.name.clone(), item.place()) {
            Some(first) => item.refuse(format_args!("has the same labels as the one at {first}")),
            None => Some(version),
        }
    }))?;
    if !versions.is_empty() && versions.iter().all(|version| version.weight == 0) {
        return list.refuse("every weight is 0, so no call could get a server; give one a weight");
    }
    Some(versions)
}

fn read_version(item: Field<'_>) -> Option<Version> {
    let is_label = |it: Field<'_>| it.node.text().is_some() && closest(it.key(), VERSION).is_none();
    if item.get("matchLabels").is_none() && item.members().any(is_label) {
        return item.refuse(
            "put its labels under matchLabels, as in {matchLabels: {version: v2}, weight: 5}",
        );
    }
    let map = filled_map(item, VERSION)?;
    let labels =
        map.require("matchLabels", "{version: v2}")
            .and_then(|field| {
                let labels = read_labels(field)?;
                match labels.is_empty() {
                    true => field
                        .refuse("needs a label, or it would match the servers of every version"),
                    false => Some(labels),
                }
            });
    let weight = (map.require("weight", "100")).and_then(|it| it.whole_number(0..=MAX_WEIGHT));
    Some(Version::new(labels?, weight?))
}

fn read_headers(field: Field<'_>) -> Option<Vec<(&'static HeaderName, Source)>> {
    let (map, mut seen) = (field.map()?, Vec::new());
    all(map.members().map(|header| {
        let name = settable_name(&header)?;
        if seen.contains(&name) {
            return header.refuse("is given twice; letter case does not count in a header's name");
        }
        seen.push(name);
        let source = match header.node.text() {
            _ if header.node.is_null() => header.refuse("has no value; give it one, or remove it"),
            Some(_) => read_constant(name, &header),
            None => read_source(header),
        };
        Some((name, source?))
    }))
}

fn settable_name(header: &Field<'_>) -> Option<&'static HeaderName> {
    let (key, names) = (
        header.key(),
        Vec::from_iter(settable().map(HeaderName::as_str)),
    );
    let found = settable().find(|name| name.as_str().eq_ignore_ascii_case(key));
    found.or_else(|| {
        let meant = closest(key, &names).or_else(|| closest(&format!("allocgate-{key}"), &names));
        header.refuse(match meant {
            Some(meant) => format!("a queue cannot set this header; did you mean {meant}?"),
            None => format!("a queue can set only {}", names.join(", ")),
        })
    })
}

fn read_constant(name: &HeaderName, header: &Field<'_>) -> Option<Source> {
    if name == headers::IDEMPOTENCY_KEY || name == headers::REQUEST_ID {
        return header.refuse(
            "must differ from call to call; take it from the request, as in {annotation: match-id}",
        );
    }
    match checked(name, header.text()?.as_bytes()) {
        Ok(value)
            if name == grpc::TIMEOUT
                && grpc::parse_timeout(value.as_bytes()) < Some(SHORTEST_TIMEOUT) =>
        {
            header.refuse("is under 100 ms; here m means milliseconds, S seconds and M minutes")
        }
        Ok(value) => Some(Source::Constant(value)),
        Err(fault) => header.refuse(fault.strip_prefix(&format!("{name}: ")).unwrap_or(&fault)),
    }
}

fn read_source(header: Field<'_>) -> Option<Source> {
    if header.node.entries().len() != 1 {
        return header.refuse(
            "must be one text, such as \"eu,us\", or exactly one of {header: NAME}, {label: KEY} and {annotation: KEY}",
        );
    }
    let map = filled_map(header, SOURCE)?;
    let from = map.members().find(|it| SOURCE.contains(&it.key()))?;
    let text = from.name()?;
    if from.key() == "header" {
        return match HeaderName::try_from(text) {
            Ok(name) if SECRET.contains(&name.as_str()) => {
                from.refuse("holds a secret, which must not be copied into another header")
            }
            Ok(name) => Some(Source::Header(name)),
            Err(_) => from.refuse(format_args!("{} is not a header's name", quote(text))),
        };
    }
    // An annotation's key may have capitals in its prefix.
    match (from.key(), check_key(&text.to_ascii_lowercase())) {
        (_, Err(fault)) => from.refuse(fault),
        ("label", _) => Some(Source::Label(text.into())),
        _ => Some(Source::Annotation(text.into())),
    }
}
