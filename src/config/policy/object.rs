//! Reads one `GameServerAllocationPolicy` object into a [`Policy`].
//!
//! Under `spec`, every unknown key is an error. At the top level and under `metadata`, servers and
//! tools add keys of their own, so only a key that looks like a misspelling is an error there.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use x509_parser::pem::Pem;

use super::fields::{Field, advise};
use super::findings::quote;
use super::{DEFAULT_NAMESPACE, Endpoint, Policy, annotations};

pub const API_VERSION: &str = "multicluster.agones.dev/v1";
const MAX_ENDPOINTS: usize = 64;

const TOP: &[&str] = &["apiVersion", "kind", "metadata", "spec", "status"];
const METADATA: &[&str] = &["name", "namespace", "labels", "annotations"];
const SERVER_METADATA: &[&str] = &[
    "uid",
    "resourceVersion",
    "generation",
    "generateName",
    "selfLink",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "ownerReferences",
    "finalizers",
    "managedFields",
];
const SPEC: &[&str] = &["priority", "weight", "connectionInfo"];
const CONNECTION: &[&str] = &[
    "clusterName",
    "allocationEndpoints",
    "secretName",
    "namespace",
    "serverCa",
];
const HOMES: &[(&str, &[&str])] = &[
    ("spec", SPEC),
    ("spec.connectionInfo", CONNECTION),
    ("metadata", METADATA),
    (
        "metadata.annotations, with allocgate.dev/ before it",
        annotations::NAMES,
    ),
];

/// `None` when the object has errors.
pub fn read(object: &Field<'_>) -> Option<Policy> {
    let errors_before = object.report.error_count();
    let mut policy = Policy {
        origin: object.place(),
        ..Policy::default()
    };
    check_other_keys(object, TOP, &[]);
    if let Some(field) = object.require("apiVersion", API_VERSION)
        && let Some(version) = field.text()
        && version.trim() != API_VERSION
    {
        field.error(format_args!(
            "{} is not known; use {API_VERSION}",
            quote(version)
        ));
    }
    if let Some(metadata) = object
        .require("metadata", "{name: eu-1}")
        .and_then(Field::map)
    {
        read_metadata(&metadata, &mut policy);
    }
    let spec = object.require("spec", "{priority: 1, weight: 100, connectionInfo: ...}");
    if let Some(spec) = spec.and_then(|spec| spec.map_of(SPEC, HOMES)) {
        read_spec(&spec, &mut policy);
    }
    if policy.region.is_empty() {
        policy.region.clone_from(&policy.cluster_name);
    }
    (object.report.error_count() == errors_before).then_some(policy)
}

fn check_other_keys(map: &Field<'_>, known: &[&str], ignored: &[&str]) {
    for field in map.members() {
        let key = field.key();
        // By convention such keys only hold anchors.
        if known.contains(&key)
            || ignored.contains(&key)
            || key.starts_with("x-")
            || key.starts_with('.')
        {
            continue;
        }
        match advise(key, known, HOMES) {
            Some(advice) => field.error(format_args!("unknown key; {advice}")),
            None if annotations::is_ours(key) => {
                field.error("unknown key; it belongs under metadata.annotations")
            }
            None => field.warn("unknown key, ignored"),
        }
    }
}

fn read_metadata(metadata: &Field<'_>, policy: &mut Policy) {
    check_other_keys(metadata, METADATA, SERVER_METADATA);
    policy.name = metadata
        .object_name("eu-1", checked_name)
        .unwrap_or_default();
    let namespace = filled(metadata.get("namespace")).and_then(|field| namespace_name(&field));
    policy.namespace = namespace.unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned());
    if let Some(labels) = metadata.get("labels").and_then(Field::map) {
        policy.labels = read_labels(&labels);
    }
    if let Some(annotations) = metadata.get("annotations").and_then(Field::map) {
        annotations::read(&annotations, policy);
    }
}

fn read_labels(labels: &Field<'_>) -> BTreeMap<String, String> {
    let read = |field: Field<'_>| {
        if annotations::is_ours(field.key()) {
            field.warn("as a label this only serves selectors; to take effect it belongs under metadata.annotations");
        }
        if field.node.is_null() && field.key().contains([':', '=']) {
            field.error("write a label as key: value, with a space after the colon");
        }
        Some((field.key().to_owned(), field.short_text()?.to_owned()))
    };
    labels.members().filter_map(read).collect()
}

fn read_spec(spec: &Field<'_>, policy: &mut Policy) {
    let priority = spec
        .require("priority", "1")
        .and_then(|field| field.whole_number(0..=i32::MAX.unsigned_abs()));
    policy.priority = priority.unwrap_or_default();
    if let Some(field) = spec.require("weight", "100")
        && let Some(weight) = field.whole_number(0..=u32::MAX)
    {
        policy.weight = weight;
        if weight == 0 {
            field.warn("a cluster of weight 0 is never chosen, even when all others are full");
        }
    }
    let connection = spec.require(
        "connectionInfo",
        "{clusterName: eu-1, namespace: games, ...}",
    );
    if let Some(connection) = connection.and_then(|field| field.map_of(CONNECTION, HOMES)) {
        read_connection(&connection, policy);
    }
}

fn read_connection(connection: &Field<'_>, policy: &mut Policy) {
    match filled(connection.get("clusterName")) {
        Some(field) => policy.cluster_name = field.name().unwrap_or_default().to_owned(),
        None => connection.warn("clusterName is blank; a namespace's policies without one count as one cluster, so name it"),
    }
    let namespace = connection
        .require("namespace", "games")
        .and_then(|field| namespace_name(&field));
    policy.target_namespace = namespace.unwrap_or_default();
    if let Some(field) = connection.get("allocationEndpoints") {
        policy.endpoints = read_endpoints(&field).unwrap_or_default();
    }
    match filled(connection.get("secretName")) {
        Some(field) => policy.secret_name = secret_name(&field),
        None if policy.endpoints.is_empty() => {}
        None => connection.warn("no secretName, so this cluster is shown no client certificate"),
    }
    policy.server_ca = filled(connection.get("serverCa")).and_then(|field| server_ca(&field));
}

/// Treats an empty string as absent, because Go writes an unset string as `""`.
fn filled(field: Option<Field<'_>>) -> Option<Field<'_>> {
    field.filter(|field| field.node.text().is_none_or(|text| !text.trim().is_empty()))
}

fn read_endpoints(list: &Field<'_>) -> Option<Vec<Endpoint>> {
    let mut endpoints = Vec::new();
    for (index, item) in list.items()?.enumerate() {
        if index == MAX_ENDPOINTS {
            return list.refuse(format_args!("too many; the limit is {MAX_ENDPOINTS}"));
        }
        let Some(text) = item.text() else { continue };
        match text.parse() {
            Ok(endpoint) if endpoints.contains(&endpoint) => {
                item.warn(format_args!("{endpoint} is listed twice"))
            }
            Ok(endpoint) => endpoints.push(endpoint),
            Err(error) => item.error(format_args!("{} is not an endpoint: {error}", quote(text))),
        }
    }
    Some(endpoints)
}

/// Secret names and namespaces name folders, so neither may lead out of `--secrets-dir`.
pub fn is_secret_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

pub fn is_namespace(name: &str) -> bool {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    name.len() <= 63 && name.bytes().all(allowed)
}

/// Reads a namespace strictly, because `Default` would be a namespace that no request names.
pub fn namespace_name(field: &Field<'_>) -> Option<String> {
    let name = object_name(field)?;
    if !is_namespace(&name) {
        return field.refuse(format_args!(
            "{} is not a Kubernetes namespace; use up to 63 lower-case letters, digits and -",
            quote(&name)
        ));
    }
    Some(name)
}

fn object_name(field: &Field<'_>) -> Option<String> {
    checked_name(*field, field.name()?)
}

fn checked_name(field: Field<'_>, name: &str) -> Option<String> {
    if !is_secret_name(name) {
        return field.refuse(format_args!("{} is not a Kubernetes name; use letters, digits, - and ., starting with a letter or digit", quote(name)));
    }
    Some(name.to_owned())
}

fn secret_name(field: &Field<'_>) -> Option<String> {
    match field.node.text() {
        Some(path) if path.contains(['/', '\\']) || path.starts_with('.') => {
            field.refuse(format_args!(
                "{} is a path; give only the name of a folder in --secrets-dir",
                quote(path)
            ))
        }
        _ => object_name(field),
    }
}

pub fn server_ca(field: &Field<'_>) -> Option<Vec<u8>> {
    const FIX: &str = "use the output of: base64 < ca.crt";
    let text = field.text()?;
    if text.contains("-----BEGIN") {
        return field.refuse(format_args!("is PEM, not base64 of PEM; {FIX}"));
    }
    let Ok(pem) = STANDARD_PAD_INDIFFERENT.decode(text.split_whitespace().collect::<String>())
    else {
        return field.refuse(format_args!("is not valid base64; {FIX}"));
    };
    let text = super::yaml::decode_text(&pem);
    let mut certificates = 0;
    for block in Pem::iter_from_buffer(text.as_bytes()) {
        match block {
            Ok(block) if block.label != "CERTIFICATE" => {}
            Ok(block) if block.parse_x509().is_ok() => certificates += 1,
            _ => {
                return field.refuse(format_args!(
                    "holds a certificate that is damaged or cut short; {FIX}"
                ));
            }
        }
    }
    if certificates == 0 {
        return field.refuse(format_args!("holds no PEM certificate; {FIX}"));
    }
    Some(pem)
}
