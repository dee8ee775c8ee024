use allocgate_api::{Forward, grpc, json, pb};
use http::HeaderMap;
use prost::Message;
use serde_json::{Value, json};

use super::*;

fn queues(text: &str) -> Queues {
    let reading = read("queues.yaml", text.as_bytes());
    assert_eq!(reading.findings.errors.to_vec(), [""; 0]);
    Queues::new(&reading.rules, &Queues::default())
}

fn request(body: Value) -> Request {
    Request::parse(
        json::read_request(body.to_string().as_bytes())
            .unwrap()
            .message
            .into(),
    )
    .unwrap()
}

/// The selectors as a cluster would get them, each with its labels, and `+` if it is `ALLOCATED`.
fn selectors(request: &Request) -> Vec<String> {
    let frame = request.forward(Forward {
        namespace: "games",
        stamp: None,
        now: std::time::SystemTime::now(),
        allocated_only: false,
        returning_only: false,
        selectors: None,
    });
    let sent = pb::AllocationRequest::decode(grpc::unframe(frame, false, 0).unwrap()).unwrap();
    assert!(sent.required_game_server_selector.is_none());
    let text = |it: &pb::GameServerSelector| {
        selector_text(&it.match_labels) + ["", "+"][it.game_server_state as usize]
    };
    sent.game_server_selectors.iter().map(text).collect()
}

const VERSIONS: &str = "queues:
  - name: arena
    versions:
      - {matchLabels: {v: '3'}, weight: 10}
      - {matchLabels: {v: '0', old: 'yes'}, weight: 0}
      - {matchLabels: {v: '1'}, weight: 20}
      - {matchLabels: {v: '2'}, weight: 70}";

#[test]
fn each_ready_selector_gets_the_drawn_version_and_then_the_others_by_weight() {
    let all = queues(VERSIONS);
    let narrowed = |body| {
        let narrowed = all.all()[0].narrow(&request(body), Lot(0)).unwrap();
        narrowed.map(|(request, _)| selectors(&request).join(" "))
    };
    let list = |selectors| json!({"gameServerSelectors": selectors});
    let (a, b) = (
        json!({"matchLabels": {"m": "a"}}),
        json!({"matchLabels": {"m": "b"}}),
    );
    let both = "m=a,v=3 m=a,v=2 m=a,v=1 m=b,v=3 m=b,v=2 m=b,v=1";
    let running = json!({"gameServerState": "ALLOCATED"});
    let own = json!({"matchLabels": {"v": "0"}});
    let deprecated = json!({"preferredGameServerSelectors": [a], "requiredGameServerSelector": b});
    for (body, expected) in [
        (json!({}), Some("v=3 v=2 v=1")),
        (list(json!([a, b])), Some(both)),
        (deprecated, Some(both)),
        (list(json!([running, {}])), Some("+ v=3 v=2 v=1")),
        (list(json!([own, {}])), Some("v=0 v=3 v=2 v=1")),
        (list(json!([running])), None),
        (list(json!([own])), None),
        (
            list(json!([{"matchExpressions": [{"key": "old", "operator": "Exists"}]}])),
            None,
        ),
    ] {
        assert_eq!(narrowed(body.clone()).as_deref(), expected, "{body}");
    }
    let many = request(list(json!(vec![json!({}); 6000])));
    let refusal = all.all()[0].narrow(&many, Lot(0)).unwrap_err();
    assert!(format!("{refusal:?}").contains("128 KiB"), "{refusal:?}");
}

#[test]
fn a_label_that_every_version_has_is_no_choice_of_version() {
    let all = queues(
        "queues: [{name: a, versions: [
           {matchLabels: {game: x, v: '1'}, weight: 1}, {matchLabels: {game: x, v: '2'}, weight: 0}]}]",
    );
    let narrowed = |game: &str| {
        let call = request(json!({"gameServerSelectors": [{"matchLabels": {"game": game}}]}));
        all.all()[0]
            .narrow(&call, Lot(0))
            .unwrap()
            .map(|(it, _)| selectors(&it).join(" "))
    };
    assert_eq!(
        (narrowed("x").as_deref(), narrowed("y")),
        (Some("game=x,v=1"), None)
    );
}

#[test]
fn settings_that_undo_each_other_are_a_warning() {
    for (entry, expected) in [
        (
            "match: {selects: {v: a}}, versions: [{matchLabels: {v: b}, weight: 1}]",
            "no weight applies",
        ),
        (
            "headers: {allocgate-max-latency: 80}",
            "without allocgate-latency get 400",
        ),
        (
            "headers: {allocgate-wait: 2m, grpc-timeout: 5S}",
            "cuts its wait of 120s short",
        ),
        (
            "headers: {allocgate-max-latency: 80, allocgate-latency: {header: pings}}",
            "none",
        ),
    ] {
        let reading = read(
            "q.yaml",
            format!("queues: [{{name: a, {entry}}}]").as_bytes(),
        );
        let warnings = reading.findings.warnings.join("; ");
        assert!(
            reading.rules.len() == 1 && warnings.contains(expected),
            "{entry}: {warnings}"
        );
    }
}

#[test]
fn narrowing_changes_nothing_but_the_selectors() {
    let sent = request(json!({
        "namespace": "games",
        "multiClusterSetting": {"enabled": true, "policySelector": {"matchLabels": {"a": "b"}}},
        "metaPatch": {"annotations": {"match-id": "7"}},
        "lists": {"players": {"addValues": ["ana"]}},
        "scheduling": "Distributed",
    }));
    let (narrowed, _) = queues(VERSIONS).all()[0]
        .narrow(&sent, Lot(7))
        .unwrap()
        .unwrap();
    let mut decoded = narrowed.decoded();
    decoded.game_server_selectors.clear();
    assert_eq!(decoded, sent.decoded());
    assert_eq!(
        (narrowed.namespace(), narrowed.annotation("match-id")),
        ("games", Some(&b"7"[..]))
    );
}

#[test]
fn evenly_spread_lots_draw_each_version_by_its_weight() {
    let (all, mut drawn) = (queues(VERSIONS), [0; 4]);
    for step in 0..1000 {
        drawn[all.all()[0]
            .draw(Lot(u32::MAX / 1000 * step + 1000))
            .unwrap()] += 1;
    }
    assert_eq!(drawn, [100, 0, 200, 700]);
    assert_eq!(all.all()[0].draw(Lot(u32::MAX)), Some(3));
}

#[test]
fn the_index_finds_the_queue_that_going_through_the_list_finds() {
    let mut found = [0; 2];
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let word = |random: &mut fastrand::Rng| random.char('a'..='c').to_string();
        let labels = |random: &mut fastrand::Rng| {
            BTreeMap::from_iter((0..random.u8(..4)).map(|_| (word(random), word(random))))
        };
        let rules = Vec::from_iter((0..random.u8(1..12)).map(|number| Rule {
            name: number.to_string(),
            matcher: Matcher {
                namespace: random.bool().then(|| word(&mut random)),
                client: random.bool().then(|| word(&mut random)),
                selects: labels(&mut random),
            },
            versions: Vec::new(),
            headers: Vec::new(),
        }));
        let all = Queues::new(&rules, &Queues::default());
        for _ in 0..20 {
            let (namespace, client) = (word(&mut random), random.bool().then(|| word(&mut random)));
            let wanted = Vec::from_iter((0..random.u8(1..4)).map(|_| labels(&mut random)));
            let expected = rules.iter().find(|Rule { matcher, .. }| {
                let has_all = |own: &BTreeMap<_, _>| {
                    (matcher.selects.iter()).all(|(key, value)| own.get(key) == Some(value))
                };
                matcher.namespace.as_ref().is_none_or(|it| *it == namespace)
                    && (matcher.client.is_none() || matcher.client == client)
                    && wanted.iter().any(has_all)
            });
            let wanted = Vec::from_iter(wanted.iter().map(|it| json!({"matchLabels": it})));
            let call = request(json!({"namespace": namespace, "gameServerSelectors": wanted}));
            let queue = all.for_call(&call, client.as_deref());
            assert_eq!(queue.map(|it| &it.rule), expected, "seed {seed}");
            found[usize::from(queue.is_some())] += 1;
        }
    }
    assert!(found.iter().all(|count| *count > 1000), "{found:?}");
}

#[test]
fn a_header_is_added_only_where_the_caller_sent_none_and_its_source_has_a_value() {
    let all = queues(
        "queues:
  - name: arena
    headers:
      Allocgate-Wait: 30s
      allocgate-regions: {header: Region}
      idempotency-key: {annotation: id}
      allocgate-clusters: {label: id}",
    );
    let complete = |sent: &[(&'static str, &str)], metadata: Value| {
        let sent = sent
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        let (sent, call) = (
            HeaderMap::from_iter(sent),
            request(json!({"metadata": metadata})),
        );
        match all.all()[0]
            .headers_for(&sent, &call)
            .collect::<Result<Vec<_>, _>>()
        {
            Ok(all) => Vec::from_iter(all.iter().map(|(name, value)| format!("{name}={value:?}")))
                .join(" "),
            Err(failure) => format!("{failure:?}"),
        }
    };
    assert_eq!(complete(&[], json!({})), r#"allocgate-wait="30s""#);
    assert_eq!(
        complete(
            &[("allocgate-wait", "0"), ("region", "eu")],
            json!({"annotations": {"id": "7"}, "labels": {"id": "x"}})
        ),
        r#"allocgate-regions="eu" idempotency-key="7" allocgate-clusters="x""#
    );
    let twice = complete(&[("region", "eu"), ("region", "us")], json!({}));
    assert!(
        twice.contains("given more than once (taken from the header region)"),
        "{twice}"
    );
    for (id, cause) in [
        ("", "1 to 255 bytes"),
        (&"k".repeat(256), "not 256"),
        ("a\r\nb: c", "line break"),
    ] {
        let refusal = complete(&[], json!({"annotations": {"id": id}}));
        assert!(
            refusal.contains(cause) && refusal.contains("taken from the annotation id"),
            "{refusal}"
        );
    }
}

#[test]
fn each_mistake_is_one_error_with_its_line_and_field() {
    for (entry, expected) in [
        (
            "match: {client: }",
            "3: queues[0].match.client: has no value",
        ),
        ("match:", "3: queues[0].match: has no value"),
        ("match: {client: '*'}", "not a wildcard"),
        (
            "match: {namespace: Default}",
            "match.namespace: \"Default\" is not",
        ),
        (
            "match: {selects: {matchLabels: {a: b}}}",
            "write the labels here without it",
        ),
        ("namespace: default", "namespace belongs under match"),
        ("version: []", "did you mean versions?"),
        ("versions:", "queues[0].versions: has no value"),
        (
            "versions: [{matchLabels: {v: a}}]",
            "versions[0].weight: missing",
        ),
        (
            "versions: [{matchLabels: {v: a}, weight: 5%}]",
            "not a whole number",
        ),
        (
            "versions: [{matchLabels: {v: a}, weight: 0}]",
            "every weight is 0",
        ),
        ("versions: [{matchLabels: {}, weight: 1}]", "needs a label"),
        (
            "versions: [{matchLabels: {v: a b}, weight: 1}]",
            "matchLabels.v: Invalid value",
        ),
        (
            "versions: [&a {matchLabels: {v: a}, weight: 1}, *a]",
            "has the same labels",
        ),
        (
            "headers: {allocgate-wait: 30}",
            "headers[\"allocgate-wait\"]: expected a duration",
        ),
        (
            "headers: {allocgate-latency: eu}",
            "expected region=milliseconds",
        ),
        ("headers: {grpc-timeout: 1m}", "m means milliseconds"),
        (
            "headers: {allocgate-regions: [eu, us]}",
            "such as \"eu,us\"",
        ),
        (
            "versions: [{version: v2, weight: 5}]",
            "put its labels under matchLabels",
        ),
        ("match: {selects: {game:arena}}", "a colon and a space"),
        ("headers: {wait: 30s}", "did you mean allocgate-wait?"),
        ("headers: {authorization: Bearer x}", "a queue can set only"),
        ("headers: {allocgate-allocation: {label: a}}", "a queue can"),
        (
            "headers: {idempotency-key: match-id}",
            "must differ from call to call",
        ),
        (
            "headers: {idempotency-key: {header: Authorization}}",
            "holds a secret",
        ),
        (
            "headers: {idempotency-key: {label: a, header: b}}",
            "one of {header: NAME}",
        ),
        (
            "headers: {idempotency-key: {anotation: a}}",
            "did you mean annotation?",
        ),
        (
            "headers: {grpc-timeout: 3S, Grpc-Timeout: 3S}",
            "given twice",
        ),
    ] {
        let text = format!("queues:\n  - name: arena\n    {entry}\n");
        let errors = read("q.yaml", text.as_bytes()).findings.errors.to_vec();
        let is_right = |error: &String| error.starts_with("q.yaml:3: ") && error.contains(expected);
        assert!(
            errors.len() == 1 && is_right(&errors[0]),
            "{entry}: {errors:?}"
        );
    }
    for (text, expected) in [
        ("queues:\n", "queues: []"),
        ("# nothing\n", "queues: []"),
        ("clients: []", "one key is queues"),
        ("queues: [{name: a}, {name: a}]", "also used at q.yaml:1"),
    ] {
        let errors = read("q.yaml", text.as_bytes()).findings.errors.join("; ");
        assert!(errors.contains(expected), "{text}: {errors}");
    }
}

#[test]
fn a_queue_that_an_earlier_one_covers_is_a_warning() {
    let text = "queues:
  - {name: a, match: {selects: {game: arena}}}
  - {name: b, match: {client: lobby}}
  - {name: c, match: {namespace: eu, selects: {game: arena, mode: duel}}}";
    let warnings = read("q.yaml", text.as_bytes()).findings.warnings.to_vec();
    assert!(
        warnings.len() == 1
            && warnings[0].starts_with("q.yaml:4: queues[2]: never reached, because a "),
        "{warnings:?}"
    );
}
