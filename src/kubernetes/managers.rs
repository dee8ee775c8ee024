//! Reads from `managedFields` whether a server is still in the match that its labels name.
//!
//! This reveals a [reuse](crate::reuse) that no watch has shown. The API server records which
//! program last changed each field. The write that begins a match changes both the match label and
//! the state, so one program holds both until the match ends.

use serde::{Deserialize, de::IgnoredAny};

/// One program that has written the server, with those of its fields that matter here.
#[derive(Deserialize)]
pub struct Manager {
    operation: Option<String>,
    #[serde(rename = "fieldsV1", default)]
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    #[serde(rename = "f:metadata")]
    metadata: Metadata,
    #[serde(rename = "f:status")]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Metadata {
    #[serde(rename = "f:labels", default)]
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "f:allocgate.dev/match")]
    match_label: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(rename = "f:state")]
    state: Option<IgnoredAny>,
}

/// Only an `Update` shows who wrote the label, because an `Apply` also takes a share in the fields
/// that it leaves as they are. If `managedFields` have been cleared, the labels are believed.
pub fn state_changed_after_match_label(managers: &[Manager]) -> bool {
    let updates = (managers.iter()).filter(|it| it.operation.as_deref() == Some("Update"));
    let writer = (updates.map(|manager| &manager.fields))
        .find(|fields| fields.metadata.labels.match_label.is_some());
    writer.is_some_and(|fields| fields.status.state.is_none())
}

#[cfg(test)]
mod tests {
    use allocgate_api::MATCH_LABEL;
    use serde_json::{Value, json};

    use crate::game_server::GameServer;

    fn has_outlived(stamp: &str, managers: &[(&str, &[&Value])]) -> bool {
        let entry = |(operation, parts): &(&str, &[&Value])| {
            let fields = parts.iter().flat_map(|part| part.as_object().unwrap());
            let fields = fields.map(|(key, value)| (key.clone(), value.clone()));
            json!({"operation": operation, "fieldsV1": Value::from_iter(fields)})
        };
        let managers = Value::from_iter(managers.iter().map(entry));
        let metadata = json!({"labels": {MATCH_LABEL: stamp}, "managedFields": managers});
        let server: GameServer = serde_json::from_value(json!({"metadata": metadata})).unwrap();
        server.has_outlived_match
    }

    #[test]
    fn a_match_is_over_once_its_label_and_the_state_have_different_writers() {
        let label = &json!({"f:metadata": {"f:labels": {format!("f:{MATCH_LABEL}"): {}}}});
        let state = &json!({"f:status": {"f:state": {}}});
        let counters = &json!({"f:status": {"f:counters": {}}});
        let (began, ended) = (("Update", &[label, state][..]), ("Update", &[label][..]));
        assert!(has_outlived("a", &[ended, ("Update", &[state])]));
        assert!(has_outlived("a", &[("Apply", &[label, state]), ended]));
        assert!(!has_outlived("a", &[began, ("Update", &[counters])]));
        assert!(!has_outlived("a", &[("Apply", &[label]), began]));
        assert!(!has_outlived("a", &[("Update", &[state])]));
        assert!(!has_outlived("a", &[]));
        assert!(!has_outlived("orphaned", &[ended, ("Update", &[state])]));
    }
}
