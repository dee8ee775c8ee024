//! Names as people type them, which the gateway minds and Agones ignores.

use super::request;
use crate::json::{read_request, read_request_as_agones};

const CLEAN: &str = r#"{"namespace":"a_B","multiClusterSetting":{"policySelector":{"matchLabels":{"a_B":"c"}}},
    "gameServerSelectors":[{"gameServerState":"ALLOCATED","counters":{"a_B":{"minAvailable":2.0}},
        "matchExpressions":[{"key":"k","operator":"DoesNotExist"}]}],
    "requiredGameServerSelector":{},"preferredGameServerSelectors":[{}],"scheduling":"Distributed"}"#;

#[test]
fn another_spelling_means_the_same_and_agones_ignores_it() {
    for (clean, typed) in [
        ("namespace", "NameSpace"),
        ("namespace", " namespace "),
        ("multiClusterSetting", "multi-cluster-setting"),
        ("matchLabels", "MATCH_LABELS"),
        ("minAvailable", "min_available"),
        ("gameServerSelectors", "selectors"),
        ("requiredGameServerSelector", "Required"),
        ("preferredGameServerSelectors", "preferred"),
        ("ALLOCATED", "Allocated"),
        ("DoesNotExist", "DOES_NOT_EXIST"),
        ("Distributed", "distributed"),
    ] {
        let body = CLEAN.replace(clean, typed);
        assert_eq!(request(&body), request(CLEAN), "{typed}");
        let as_agones = read_request_as_agones(body.as_bytes()).unwrap();
        assert_eq!(as_agones.ignored.len(), 1, "{typed}");
    }
}

#[test]
fn a_near_miss_is_refused_without_its_value_and_agones_ignores_it() {
    for (body, message) in [
        (
            r#"{"namepsace":"secret"}"#,
            "namepsace is not a field; did you mean namespace?",
        ),
        (
            r#"{"priority":[]}"#,
            "priority is not a field; did you mean priorities?",
        ),
        (
            r#"{"selector":{}}"#,
            "selector is not a field; did you mean gameServerSelectors?",
        ),
        (
            r#"{"multi_cluster_settings":{}}"#,
            "multi_cluster_settings is not a field; did you mean multiClusterSetting?",
        ),
        (
            r#"{"counters":{"secret":{"ammount":1}}}"#,
            "counters.*.ammount is not a field; did you mean amount?",
        ),
        (
            r#"{"selectors":[{"lists":{"a":{"maxAvailble":1}}}]}"#,
            "selectors[0].lists.*.maxAvailble is not a field; did you mean maxAvailable?",
        ),
        (
            r#"{"spec":{"selectors":[]}}"#,
            "spec is not a field of the request; put its fields at the top of the body",
        ),
        (
            r#"{"matchLabels":{}}"#,
            "matchLabels is not a field of the request; it belongs in gameServerSelectors",
        ),
        (
            r#"{"namespace":"a","Namespace":"b"}"#,
            "Namespace is given twice",
        ),
        (
            r#"{"scheduling":"Distribute"}"#,
            "scheduling must be one of Packed, Distributed",
        ),
        (
            r#"{"required":{"gameServerState":"secret"}}"#,
            "required.gameServerState must be one of READY, ALLOCATED",
        ),
        (
            r#"{"required":{"matchExpressions":[{"operator":"!="}]}}"#,
            "required.matchExpressions[0].operator must be one of In, NotIn, Exists, DoesNotExist",
        ),
    ] {
        assert_eq!(
            read_request(body.as_bytes()).unwrap_err().to_string(),
            message
        );
        assert!(read_request_as_agones(body.as_bytes()).is_ok(), "{body}");
    }
}

#[test]
fn keys_that_are_no_slips_stay_harmless() {
    let keys = "apiVersion kind status name country region players requestId referrer limits \
        gameServerName XXX_unrecognized $schema _comment _gameServerSelectors //namespace #spec";
    for key in keys.split(' ') {
        let read = read_request(format!(r#"{{"{key}":{{"matchLabel":1}}}}"#).as_bytes()).unwrap();
        assert!(read.message.is_empty(), "{key}");
        assert_eq!(read.ignored, [key]);
    }
}

#[test]
fn a_slip_is_found_behind_any_number_of_unknown_keys() {
    let unknown: String = (0..50_000).map(|n| format!(r#""unknown{n}":0,"#)).collect();
    let body = format!(r#"{{{unknown}"{}":0,"list":{{}}}}"#, "a".repeat(100_000));
    assert_eq!(
        read_request(body.as_bytes()).unwrap_err().to_string(),
        "list is not a field; did you mean lists?"
    );
}
