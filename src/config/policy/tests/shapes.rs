//! The same policy, as different people and tools write it.

use allocgate_net::tls::dev::Authority;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::*;
use crate::policy::yaml::read_documents;
use crate::policy::{changes, read_object};

fn as_json(yaml: &str) -> Value {
    read_documents(yaml).unwrap()[0].to_json()
}

#[test]
fn every_field_is_read() {
    let ca = Authority::new("ca").cert_pem();
    let annotations = "region: eu\n    allocgate.dev/drain: \"true\"\n    allocgate.dev/max-in-flight: \"50\"\n    allocgate.dev/server-name: Allocator.internal";
    let text =
        edited("region: eu", annotations) + &format!("    serverCa: {}\n", STANDARD.encode(&ca));
    let expected = Policy {
        namespace: "prod".into(),
        name: "eu-1".into(),
        cluster_name: "eu-1".into(),
        target_namespace: "games".into(),
        region: "eu".into(),
        labels: [("cloud".into(), "metal".into())].into(),
        priority: 1,
        weight: 100,
        endpoints: vec!["eu-1.example.com:443".parse().unwrap()],
        secret_name: Some("allocator-client".into()),
        server_ca: Some(ca.into_bytes()),
        server_name: Some("allocator.internal".into()),
        drain: true,
        spill_after: None,
        max_in_flight: Some(50),
        scaling_tokens: Vec::new(),
        origin: "p.yaml:1".into(),
    };
    assert_eq!(
        read(text),
        Reading {
            policies: vec![expected],
            ..Reading::default()
        }
    );
}

#[test]
fn scaling_tokens_read_as_people_paste_them() {
    let (old, new) = ("0a".repeat(32), "1B".repeat(32));
    for value in [
        format!("{old},{new}"),
        format!("\"{old}  -, {new}  -\""),
        format!("|\n      {old},\n      {new},"),
    ] {
        let text = edited("region: eu", &format!("scaling-token-sha256: {value}"));
        assert_eq!(policies(text)[0].scaling_tokens, [[0x0a; 32], [0x1b; 32]]);
    }
}

#[test]
fn namespace_and_region_have_defaults() {
    let policy =
        &policies(edited("  namespace: prod\n", "").replace("    allocgate.dev/region: eu\n", ""))
            [0];
    assert_eq!((&*policy.namespace, &*policy.region), ("default", "eu-1"));
}

#[test]
fn ways_of_saving_a_file_change_nothing() {
    let utf16: Vec<u8> = format!("\u{feff}{POLICY}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let json = as_json(POLICY);
    let saved: [Vec<u8>; _] = [
        POLICY.replace('\n', "\r\n").into(),
        POLICY.replace('\n', "  \n\n").into(),
        POLICY.trim_end().into(),
        format!("\u{feff}{POLICY}").into(),
        utf16,
        [b"# caf\xe9, in Latin-1\n", POLICY.as_bytes()].concat(),
        format!("%YAML 1.1\n---\n# nothing\n---\n{POLICY}...\n---\n").into(),
        edited("weight: 100", "weight: \"100\" # quoted").into(),
        edited("weight: 100", "weight: 100.0").into(),
        edited("[\"eu-1.example.com\"]", "\n    - EU-1.example.com:443").into(),
        format!("{POLICY}    serverCa: \"\"\nstatus: {{}}\n").into(),
        json.to_string().into(),
        format!("{json:#}")
            .replace("  ", "\t")
            .replace('/', "\\/")
            .into(),
        json!([json]).to_string().into(),
    ];
    for bytes in saved {
        assert_eq!(
            policies(&bytes),
            policies(POLICY),
            "{}",
            String::from_utf8_lossy(&bytes)
        );
    }
}

#[test]
fn a_label_keeps_the_text_that_was_written() {
    for text in ["1.10", "true", "no", "007", "1e3"] {
        assert_eq!(policies(edited("metal", text))[0].labels["cloud"], text);
    }
}

#[test]
fn server_ca_may_be_wrapped_as_base64_prints_it() {
    let ca = Authority::new("ca").cert_pem();
    let encoded = STANDARD.encode(&ca);
    let lines: Vec<_> = encoded
        .as_bytes()
        .chunks(76)
        .map(String::from_utf8_lossy)
        .collect();
    let text = format!(
        "{POLICY}    serverCa: |\n      {}\n",
        lines.join("\n      ")
    );
    assert_eq!(policies(text)[0].server_ca, Some(ca.into_bytes()));
}

#[test]
fn a_kubectl_list_loads_without_a_word() {
    let mut item = as_json(POLICY);
    item["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] =
        format!("{item}\n").into();
    for (key, value) in [
        ("creationTimestamp", json!("2026-01-01T00:00:00Z")),
        ("generation", json!(2)),
        ("resourceVersion", json!("812")),
        ("uid", json!("0b1f6f0e-3c53-4f5e-9d55-0d6f6a1f7b10")),
        (
            "managedFields",
            json!([{"fieldsV1": {"f:spec": {".": {}}}, "manager": "kubectl"}]),
        ),
    ] {
        item["metadata"][key] = value;
    }
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [item], "metadata": {"resourceVersion": ""}});
    for text in [list.to_string(), serde_saphyr::to_string(&list).unwrap()] {
        assert_eq!(read(&text).findings, Default::default());
        assert_eq!(policies(&text), policies(POLICY));
    }
    assert_eq!(
        read("apiVersion: v1\nkind: List\nitems: []\n"),
        Reading::default()
    );
}

#[test]
fn json_objects_may_follow_one_another() {
    let text = format!(
        "{}\n{}\n",
        as_json(POLICY),
        as_json(&POLICY.replace("eu-1", "eu-2"))
    );
    let origins: Vec<_> = read(text)
        .policies
        .into_iter()
        .map(|policy| (policy.name, policy.origin))
        .collect();
    assert_eq!(
        origins,
        [
            ("eu-1".into(), "p.yaml:1".into()),
            ("eu-2".into(), "p.yaml:2".into())
        ]
    );
}

#[test]
fn own_keys_win_over_merged_ones_and_earlier_maps_over_later() {
    let text = r#"
kind: List
x-heavy: &heavy {weight: 900}
items:
  - &first
    apiVersion: multicluster.agones.dev/v1
    kind: GameServerAllocationPolicy
    metadata: {name: a}
    spec: &spec
      priority: 1
      weight: 100
      connectionInfo: &connection {clusterName: a, namespace: games}
  - metadata: {name: b}
    <<: *first
    spec:
      <<: [*heavy, *spec]
      connectionInfo: {<<: *connection, clusterName: b}
"#;
    let all = policies(text);
    let expected = Policy {
        name: "b".into(),
        cluster_name: "b".into(),
        region: "b".into(),
        weight: 900,
        ..all[0].clone()
    };
    assert_eq!((all[0].weight, &all[1]), (100, &expected));
}

#[test]
fn other_kinds_are_skipped_with_a_note() {
    let reading = read(format!(
        "apiVersion: agones.dev/v1\nkind: Fleet\nspec: {{replicas: 2}}\n---\n{POLICY}"
    ));
    assert_one_line(&reading.findings.notes, "p.yaml:1: ", "kind \"Fleet\"");
    assert_eq!(
        (reading.policies.len(), reading.findings.errors.len()),
        (1, 0)
    );
}

#[test]
fn an_api_object_needs_no_kind_and_has_no_line() {
    let mut object = as_json(POLICY);
    object
        .as_object_mut()
        .unwrap()
        .retain(|key, _| key == "metadata" || key == "spec");
    let expected = Policy {
        origin: "prod/eu-1".into(),
        ..policies(POLICY).remove(0)
    };
    assert_eq!(read_object("prod/eu-1", &object).policies, [expected]);
    object["spec"]["weight"] = json!(-1);
    assert_one_line(
        &read_object("prod/eu-1", &object).findings.errors,
        "prod/eu-1: spec.weight: ",
        "whole number",
    );
}

#[test]
fn changes_name_the_policy_and_both_values() {
    let named = |name| POLICY.replace("eu-1", name);
    let old = read([named("same"), named("gone"), named("edited")].join("---\n"));
    let new = read(
        [
            named("edited").replace("100", "5"),
            named("new"),
            named("same"),
        ]
        .join("---\n"),
    );
    assert_eq!(
        changes(&old.policies, &new.policies).to_vec(),
        [
            "changed prod/edited (weight 100 -> 5)",
            "added prod/new",
            "removed prod/gone"
        ]
    );
}

#[test]
fn generate_name_stands_in_for_a_missing_name() {
    let generated = edited("name: eu-1", "generateName: eu-");
    let two = policies(format!("{generated}---\n{generated}"));
    assert!(two[0].name.starts_with("eu-") && two[0].name != two[1].name);
    let blank = edited("name: eu-1", "name: \"\"\n  generateName: eu-");
    assert_eq!(policies(blank)[0].name, two[0].name);
    let both = edited("name: eu-1", "name: eu-1\n  generateName: us-");
    assert_eq!(policies(both), policies(POLICY));
    let wrong = read(edited("name: eu-1", "generateName: ../eu-"));
    let start = "p.yaml:4: metadata.generateName";
    assert_one_line(&wrong.findings.errors, start, "not a Kubernetes name");
}
