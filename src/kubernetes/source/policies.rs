//! The policy objects of the watched namespaces, each in its last good version.

use std::collections::BTreeSet;
use std::sync::Arc;

use allocgate_config::policy::{Policy, Reading, combine, read_object};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use crate::{Mirror, Status};

pub struct Policies(Vec<Mirror<Judged>>);

struct Judged {
    uid: Option<String>,
    /// The findings are about the latest version, even where the policy is an earlier one.
    reading: Reading,
}

impl Policies {
    /// An empty list of namespaces means all of them.
    pub async fn list(
        client: &Client,
        namespaces: &[String],
        changed: &Arc<Notify>,
    ) -> Result<Self, String> {
        let kind = GroupVersionKind::gvk(
            "multicluster.agones.dev",
            "v1",
            "GameServerAllocationPolicy",
        );
        let kind = ApiResource::from_gvk_with_plural(&kind, "gameserverallocationpolicies");
        let mut apis: Vec<_> = distinct(namespaces)?
            .into_iter()
            .map(|namespace| Api::namespaced_with(client.clone(), namespace, &kind))
            .collect();
        if apis.is_empty() {
            apis.push(Api::all_with(client.clone(), &kind));
        }
        let start = |api| Mirror::start(api, None, judge, Arc::clone(changed));
        let mut policies = Policies(apis.into_iter().map(start).collect());
        for mirror in &mut policies.0 {
            mirror.started().await;
        }
        policies.failures().pop_first().map_or(Ok(policies), Err)
    }

    /// Returns the policies as they are now, or those `in_use` if there are too many to take.
    pub fn read(&self, in_use: &[Policy]) -> Reading {
        let failures = self.failures();
        let seen: Vec<_> = self.0.iter().map(Mirror::seen).collect();
        let objects = seen.iter().flat_map(|seen| seen.objects.values());
        let mut readings = objects.map(|judged| &judged.reading);
        let mut set = combine(readings.clone());
        if set.policies.is_empty() && readings.any(|reading| !reading.policies.is_empty()) {
            set.policies = in_use.to_vec();
        }
        for failure in failures {
            set.findings.errors.push(failure);
        }
        set
    }

    fn failures(&self) -> BTreeSet<String> {
        let failure = |mirror: &Mirror<Judged>| match &mirror.seen().status {
            Status::Stale(cause) => Some(format!(
                "cannot watch GameServerAllocationPolicy objects: {cause}"
            )),
            Status::Starting | Status::Current => None,
        };
        self.0.iter().filter_map(failure).collect()
    }
}

/// The API server lists nothing, without complaint, for a name that no namespace can have.
fn distinct(namespaces: &[String]) -> Result<BTreeSet<&str>, String> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let names = namespaces.iter().map(|name| name.trim());
    names
        .filter(|name| !name.is_empty())
        .map(|name| {
            name.chars().all(is_allowed).then_some(name).ok_or_else(|| {
                format!("--kubernetes-namespaces: {name:?} is not a namespace; use a-z, 0-9 and -")
            })
        })
        .collect()
}

fn judge(object: DynamicObject, before: Option<&Judged>) -> Judged {
    let origin = format!(
        "{}/{}",
        object.namespace().unwrap_or_default(),
        object.name_any()
    );
    let uid = object.uid();
    let mut reading = read_object(&origin, &serde_json::json!(object));
    // An object that was deleted and made again has no last good version.
    if let Some(before) = before.filter(|before| before.uid == uid)
        && !reading.findings.errors.is_empty()
    {
        reading.policies.clone_from(&before.reading.policies);
    }
    Judged { uid, reading }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(uid: &str, weight: i32) -> DynamicObject {
        let object = json!({
            "metadata": {"name": "eu", "namespace": "games", "uid": uid},
            "spec": {"priority": 1, "weight": weight, "connectionInfo": {"namespace": "games"}},
        });
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn only_the_same_object_keeps_its_last_good_version() {
        let good = judge(object("first", 7), None);
        let bad = judge(object("first", -1), Some(&good));
        let still_bad = judge(object("first", -2), Some(&bad)).reading;
        assert_eq!(still_bad.policies[0].weight, 7);
        let errors = still_bad.findings.errors.to_vec();
        assert!(errors[0].starts_with("games/eu: spec.weight"), "{errors:?}");
        let remade = judge(object("second", -1), Some(&good));
        assert_eq!(remade.reading.policies, []);
    }

    #[test]
    fn namespaces_are_read_as_people_list_them() {
        let listed = ["b", " a", "b ", ""].map(String::from);
        assert_eq!(distinct(&listed), Ok(BTreeSet::from(["a", "b"])));
        for wrong in ["Games", "a b", "a/b"] {
            assert!(distinct(&[wrong.to_owned()]).unwrap_err().contains(wrong));
        }
    }
}
