use std::time::Duration;

use super::*;
use crate::{Autoscaler, Buffer, BufferSize, ScalingPolicy, Webhook};

const EXAMPLE: &str = include_str!("../fixtures/arena.yaml");

fn read(text: &str) -> Result<Vec<Fleet>, Vec<String>> {
    FleetReading::of_file("f.yaml", text.as_bytes()).into_fleets()
}

fn edited(from: &str, to: &str) -> String {
    assert!(EXAMPLE.contains(from), "{from}");
    EXAMPLE.replacen(from, to, 1)
}

#[test]
fn the_example_reads_as_written() {
    let fleet = read(EXAMPLE).unwrap().remove(0);
    let mut expected = Fleet::new("arena", 200)
        .namespace("games")
        .label("open", "true")
        .label("version", "1.0")
        .counter("rooms", 0, 4)
        .list("players", 8);
    expected
        .overflow
        .labels
        .insert("open".into(), "false".into());
    expected.priorities = vec![Priority {
        r#type: Type::List.into(),
        key: "players".into(),
        order: Order::Descending.into(),
    }];
    expected.template.source = fleet.template.source.clone();
    assert_eq!(fleet, expected);
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let other = "apiVersion: v1\nkind: Service\n";
    for text in [
        format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n")),
        format!("---\n---\n{EXAMPLE}---\n{other}---\n"),
        edited("replicas: 200", "replicas: \"200\""),
        edited("Descending", "descending"),
        edited(
            "  name: arena\n",
            "  name: arena\n  uid: x\n  generation: 3\n",
        ) + "status: {replicas: 1}\n",
    ] {
        assert_eq!(read(&text), read(EXAMPLE), "{text}");
    }
}

#[test]
fn only_an_edit_under_template_is_a_new_template() {
    let template = |text: &str| read(text).unwrap().remove(0).template;
    assert_eq!(
        template(&edited("replicas: 200", "replicas: 1")),
        template(EXAMPLE)
    );
    assert_ne!(
        template(&edited("arena:1.0", "arena:1.1")),
        template(EXAMPLE)
    );
}

#[test]
fn defaults_and_port_policies_are_agones_s() {
    let text = "kind: Fleet\nmetadata: {name: a}\nspec:\n  template:\n    spec:
      ports: [{portPolicy: Static, hostPort: 1, containerPort: 2}, {portPolicy: None, containerPort: 3}, {containerPort: 4}]
      counters: {rooms: {}, dropped: null, huge: {capacity: 9223372036854775807}}
      lists: {players: {values: [a, a]}, dropped: null}";
    let fleet = read(text).unwrap().remove(0);
    assert_eq!(
        (&*fleet.namespace, fleet.replicas, fleet.scheduling),
        ("default", 0, Packed)
    );
    let Template {
        ports,
        counters,
        lists,
        ..
    } = fleet.template;
    assert_eq!(
        ports.iter().map(|port| port.fixed).collect::<Vec<_>>(),
        [Some(1), Some(3), None]
    );
    assert_eq!(
        (counters["rooms"].capacity, counters["huge"].capacity),
        (1000, i64::MAX)
    );
    assert_eq!(
        (lists["players"].available(), lists["players"].capacity),
        (999, 1000)
    );
    assert_eq!((counters.len(), lists.len()), (2, 1));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let heavy = format!(
        "      annotations: {{a: {}}}\n      labels:",
        "x".repeat(2 << 20)
    );
    for (text, expected) in [
        (
            edited("replicas:", "replica:"),
            "f.yaml:9: spec.replica: unknown key; did you mean replicas?",
        ),
        (
            edited("replicas: 200", "replicas: 100001"),
            "from 0 to 100000",
        ),
        (edited("Packed", "Pack"), "not one of Packed, Distributed"),
        (edited("kind: Fleet", "kind: fleet"), "did you mean Fleet?"),
        (
            edited("kind: Fleet", "kind: Ｆｌｅｅｔ"),
            "did you mean Fleet?",
        ),
        (
            edited("namespace:", "Namespace:"),
            "did you mean namespace?",
        ),
        (
            edited("open: \"true\"", "open: wide open"),
            "Invalid value: \"wide open\"",
        ),
        (edited("      labels:", &heavy), "256 MiB"),
        (
            format!("{EXAMPLE}---\n{EXAMPLE}"),
            "games/arena is defined twice",
        ),
        (String::new(), "empty"),
    ] {
        let errors = read(&text).unwrap_err().join("\n");
        assert!(errors.contains(expected), "{errors}");
    }
}

const AUTOSCALER: &str = "---
kind: FleetAutoscaler
metadata: {name: arena, namespace: games}
spec:
  fleetName: arena
  sync: {type: FixedInterval, fixedInterval: {seconds: 2}}
  policy:
    type: Chain
    chain:
      - {id: event, type: Schedule, schedule: {}}
      - type: Webhook
        webhook: {url: 'https://eu-1:s%40fe@localhost:8444/autoscale?max=9&labels=a:b'}
      - type: Buffer
        buffer: {bufferSize: 30%, minReplicas: 2, maxReplicas: 50}
";

#[test]
fn an_autoscaler_joins_its_fleet_without_the_policies_that_are_not_simulated() {
    let reading = FleetReading::of_file("f.yaml", format!("{EXAMPLE}{AUTOSCALER}").as_bytes());
    assert!(
        matches!(&reading.warnings()[..], [only] if only.contains("chain[0].schedule: skipped"))
    );
    let webhook = Webhook {
        url: "https://localhost:8444/autoscale?max=9&labels=a:b"
            .parse()
            .unwrap(),
        authorization: Some("Basic ZXUtMTpzQGZl".into()),
        ca_pem: None,
    };
    let buffer = Buffer {
        size: BufferSize::Percent(30),
        min: 2,
        max: 50,
    };
    assert_eq!(
        [0, 7, 8, 40].map(|allocated| buffer.replicas(allocated)),
        [2, 10, 12, 50]
    );
    let expected = Autoscaler {
        interval: Duration::from_secs(2),
        chain: vec![
            ScalingPolicy::Webhook(webhook),
            ScalingPolicy::Buffer(buffer),
        ],
    };
    assert_eq!(reading.into_fleets().unwrap()[0].autoscaler, Some(expected));
}

#[test]
fn a_count_above_its_capacity_is_kept_with_a_warning() {
    let reading = FleetReading::of_file("f.yaml", edited("count: 0", "count: 5").as_bytes());
    assert!(reading.warnings().concat().contains("above the capacity 4"));
    let fleet = reading.into_fleets().unwrap().remove(0);
    assert_eq!(fleet.template.counters["rooms"].count, 5);
}

#[test]
fn an_autoscaler_without_its_fleet_is_a_warning() {
    let text = format!("{EXAMPLE}{}", AUTOSCALER.replace(", namespace: games", ""));
    let reading = FleetReading::of_file("f.yaml", text.as_bytes());
    assert!(reading.warnings()[1].contains("default/arena, and there is none"));
    assert_eq!(reading.into_fleets(), read(EXAMPLE));
}

#[test]
fn a_mistake_in_an_autoscaler_is_named_and_shows_no_token() {
    for (from, to, expected) in [
        (
            "FleetAutoscaler",
            "FleetAutoScaler",
            "did you mean FleetAutoscaler?",
        ),
        ("fleetName", "fleetname", "did you mean fleetName?"),
        ("seconds: 2", "seconds: 2s", "not a whole number"),
        ("type: Buffer", "type: Counter", "counter: missing"),
        (
            "Buffer\n        buffer: {bufferSize: 30%, minReplicas: 2, maxReplicas: 50}",
            "List\n        list: {key: players, bufferSize: 9, maxCapacity: 8}",
            "bufferSize is above maxCapacity",
        ),
        ("30%", "100%", "from 1% to 99%"),
        ("30%", "0", "from 1 to"),
        ("30%", "3", "bufferSize is above minReplicas"),
        ("minReplicas: 2", "minReplicas: 0", "needs minReplicas"),
        ("maxReplicas: 50", "maxReplicas: 1", "above maxReplicas"),
        ("https://", "", "not an http:// or https:// URL"),
        (
            "{url",
            "{caBundle: '?', url",
            "caBundle: is not valid base64",
        ),
        (
            "---\n",
            &format!("{AUTOSCALER}---\n"),
            "has two autoscalers",
        ),
    ] {
        let text = format!("{EXAMPLE}{}", AUTOSCALER.replacen(from, to, 1));
        let errors = read(&text).unwrap_err().join("\n");
        assert!(
            errors.contains(expected) && !errors.contains("s%40fe"),
            "{errors}"
        );
    }
}

#[test]
fn generate_name_gives_each_fleet_a_name_that_a_reload_keeps() {
    let one = edited("name: arena", "generateName: arena-");
    let two = read(&format!("{one}---\n{one}")).unwrap();
    assert!(two.iter().all(|fleet| fleet.name.starts_with("arena-")));
    assert_ne!(two[0].name, two[1].name);
    assert_eq!(
        read(&format!("# moved\n{one}")).unwrap()[0].name,
        two[0].name
    );
    let long = edited("name: arena", &format!("generateName: {}-", "a".repeat(70)));
    assert_eq!(read(&long).unwrap()[0].name.len(), 63);
}
