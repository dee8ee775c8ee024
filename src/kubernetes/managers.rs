//! Reads from `managedFields` whether a server is still in the match that its labels name.
//!
//! This reveals a [reuse](crate::reuse) that no watch has shown. The API server records which
//! program last changed each field. The write that begins a match changes the state, the match label
//! and the annotation `allocgate.dev/began`, so one program holds them all until the match ends.

use allocgate_api::ORPHANED;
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
    #[serde(rename = "f:annotations", default)]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "f:allocgate.dev/match")]
    match_label: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "f:allocgate.dev/began")]
    began: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(rename = "f:state")]
    state: Option<IgnoredAny>,
}

/// Only an `Update` shows who wrote a field, because an `Apply` also takes a share in the fields
/// that it leaves as they are. If `managedFields` have been cleared, the labels are believed.
pub fn state_changed_after_match_began(match_label: &str, managers: &[Manager]) -> bool {
    // An orphan's label is written later, and perhaps by another program.
    let began_the_match = |fields: &&Fields| match match_label {
        ORPHANED => fields.metadata.annotations.began.is_some(),
        _ => fields.metadata.labels.match_label.is_some(),
    };
    let updates = (managers.iter()).filter(|it| it.operation.as_deref() == Some("Update"));
    let writer = updates.map(|manager| &manager.fields).find(began_the_match);
    writer.is_some_and(|fields| fields.status.state.is_none())
}

#[cfg(test)]
mod tests {
    use allocgate_api::{BEGAN_ANNOTATION, MATCH_LABEL};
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
    }

    #[test]
    fn an_orphan_s_match_is_over_once_its_start_time_and_the_state_have_different_writers() {
        let label = &json!({"f:metadata": {"f:labels": {format!("f:{MATCH_LABEL}"): {}}}});
        let time = &json!({"f:metadata": {"f:annotations": {format!("f:{BEGAN_ANNOTATION}"): {}}}});
        let state = &json!({"f:status": {"f:state": {}}});
        let is_over = |writers: &[&[&Value]]| {
            let managers = Vec::from_iter(writers.iter().map(|fields| ("Update", *fields)));
            has_outlived("orphaned", &managers)
        };
        assert!(is_over(&[&[time], &[label], &[state]]));
        assert!(is_over(&[&[time], &[label, state]]));
        assert!(!is_over(&[&[time, state], &[label]]));
        assert!(!is_over(&[&[label], &[state]]));
    }
}
