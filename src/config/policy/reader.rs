//! Reads files and API objects into policies, and makes the checks that span a whole set.
//!
//! Each file is read on its own, so that a reload parses only the files that changed.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::document::{Node, Value, objects};
use super::fields::{Field, Report};
use super::findings::{Findings, closest, quote};
use super::yaml::{decode_text, hint, read_documents};
use super::{Policy, object};

const KIND: &str = "GameServerAllocationPolicy";
const MAX_POLICIES: usize = 100_000;

/// The valid policies of some input. They may be used only if `findings` has no errors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub policies: Vec<Policy>,
    pub findings: Findings,
}

impl Reading {
    pub fn failed(error: String) -> Self {
        let mut reading = Reading::default();
        reading.findings.errors.push(error);
        reading
    }
}

/// `file` is only for messages.
pub fn read_file(file: &str, bytes: &[u8]) -> Reading {
    let report = Report::new(file);
    let documents = documents(&report, bytes);
    let objects = objects(&documents).into_iter();
    let policies = objects
        .filter_map(|node| read_any(&report.root(node), file))
        .take(MAX_POLICIES + 1)
        .collect();
    Reading {
        policies,
        findings: report.finish(),
    }
}

/// One object from the Kubernetes API, whose lists may leave out `apiVersion` and `kind`.
pub fn read_object(origin: &str, json: &serde_json::Value) -> Reading {
    let mut json = json.clone();
    if let Some(members) = json.as_object_mut() {
        members
            .entry("apiVersion")
            .or_insert(object::API_VERSION.into());
    }
    let (report, node) = (Report::new(origin), Node::from_json(&json));
    let policies = report
        .root(&node)
        .map()
        .and_then(|root| object::read(&root))
        .into_iter()
        .collect();
    Reading {
        policies,
        findings: report.finish(),
    }
}

pub fn documents(report: &Report<'_>, bytes: &[u8]) -> Vec<Node> {
    if bytes.is_empty() {
        report.error(
            0,
            "the file is empty (zero bytes), so it is taken as half-written; fill it or delete it",
        );
    }
    read_documents(&decode_text(bytes)).unwrap_or_else(|error| {
        report.error(error.line, error.message);
        Vec::new()
    })
}

/// Reads an object of any kind. It skips only what is clearly no policy, because a policy that lost
/// its `kind` must not vanish in silence.
fn read_any(root: &Field<'_>, file: &str) -> Option<Policy> {
    if !matches!(root.node.value, Value::Map(_)) {
        let hint = root
            .node
            .text()
            .and_then(hint)
            .unwrap_or("a policy starts with apiVersion: and kind: lines");
        return root.refuse(format_args!("not a Kubernetes object; {hint}"));
    }
    let api_version = root
        .node
        .get("apiVersion")
        .and_then(Node::text)
        .unwrap_or_default();
    let is_policy = api_version.starts_with("multicluster.agones.dev/")
        || root
            .node
            .get("spec")
            .is_some_and(|spec| spec.get("connectionInfo").is_some());
    let Some(field) = root.get("kind") else {
        if !is_policy && root.node.get("clients").is_some() {
            root.note("skipped a clients file");
        } else if !is_policy
            && (file.ends_with("kustomization.yaml") || file.ends_with("kustomization.yml"))
        {
            root.note("skipped a Kustomization");
        } else {
            root.error(format_args!(
                "kind: missing; add kind: {KIND}, or move the file out of the policy folder"
            ));
        }
        return None;
    };
    match field.name()? {
        KIND => object::read(root),
        kind if kind.ends_with("List") => field.refuse("a list needs its objects under items:"),
        kind if is_policy || closest(kind, &[KIND]).is_some() => field.refuse(format_args!(
            "{} is not known; did you mean {KIND}?",
            quote(kind)
        )),
        kind => {
            root.note(format_args!("skipped an object of kind {}", quote(kind)));
            None
        }
    }
}

/// Joins readings into one set, in the order given. Of two policies with one name, the first stays.
pub fn combine<'a>(readings: impl IntoIterator<Item = &'a Reading>) -> Reading {
    let mut set = Reading::default();
    let mut by_name = HashMap::<(&str, &str), &Policy>::default();
    let mut by_cluster = HashMap::<(&str, &str), &Policy>::default();
    let mut by_cluster_anywhere = HashMap::<&str, &Policy>::default();
    for reading in readings {
        set.findings.absorb(&reading.findings);
        for policy in &reading.policies {
            if set.policies.len() == MAX_POLICIES {
                return Reading::failed(format!(
                    "{}: too many policies; the limit is {MAX_POLICIES}",
                    policy.origin
                ));
            }
            match by_name.entry((&policy.namespace, &policy.name)) {
                Entry::Vacant(slot) => slot.insert(policy),
                Entry::Occupied(first) => {
                    set.findings.errors.push(format!("{}: metadata.name: duplicate policy {}, first defined at {}; rename or remove one", policy.origin, policy.id(), first.get().origin));
                    continue;
                }
            };
            let first = *by_cluster
                .entry((&policy.namespace, &policy.cluster_name))
                .or_insert(policy);
            if first.name != policy.name && !policy.cluster_name.is_empty() {
                set.findings.warnings.push(format!(
                    "{}: spec.connectionInfo.clusterName: {} is also used at {}; a call that matches both treats them as one cluster and tries it once",
                    policy.origin, quote(&policy.cluster_name), first.origin
                ));
            }
            let namesake = *by_cluster_anywhere
                .entry(&policy.cluster_name)
                .or_insert(policy);
            if is_another_cluster(namesake, policy) {
                set.findings.warnings.push(format!(
                    "{}: spec.connectionInfo.clusterName: {} has other endpoints at {}; the two share their metrics, breaker and in-flight limit, so give different clusters different names",
                    policy.origin, quote(&policy.cluster_name), namesake.origin
                ));
            }
            set.policies.push(policy.clone());
        }
    }
    set
}

/// Within one namespace, any repeat of a name has a warning of its own.
fn is_another_cluster(first: &Policy, namesake: &Policy) -> bool {
    let shared = |endpoint| first.endpoints.contains(endpoint);
    first.namespace != namesake.namespace
        && !first.cluster_name.is_empty()
        && first.endpoints != namesake.endpoints
        && !namesake.endpoints.iter().any(shared)
}
