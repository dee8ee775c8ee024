//! Each mistake gets one message, with its place and its fix.

use allocgate_net::tls::dev::Authority;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;

#[test]
#[rustfmt::skip]
fn errors() {
    for (from, to, place, fix) in [
        ("weight:", "wieght:", "12: spec.wieght", "did you mean weight?"),
        ("priority:", "Priority:", "11: spec.Priority", "did you mean priority?"),
        ("allocationEndpoints", "allocation_endpoint", "16: spec.connectionInfo[\"allocation_endpoint\"]", "did you mean allocationEndpoints?"),
        ("    secretName", "  secretName", "17: spec.secretName", "belongs under spec.connectionInfo"),
        ("weight: 100", "weight: 100\n  drain: true", "13: spec.drain", "belongs under metadata.annotations"),
        ("weight: 100", "weight: 100\n  colour: red", "13: spec.colour", "the keys here are priority, weight"),
        ("annotations:", "anotations:", "8: metadata.anotations", "did you mean annotations?"),
        ("  annotations:", "annotations:", "8: annotations", "belongs under metadata"),
        ("    allocgate.dev/region", "  allocgate.dev/region", "9: metadata[\"allocgate.dev/region\"]", "belongs under metadata.annotations"),
        ("dev/region: eu", "dev/drian: \"true\"", "9: metadata.annotations[\"allocgate.dev/drian\"]", "did you mean allocgate.dev/drain?"),
        ("dev/region: eu", "dev/drain: maybe", "9: metadata.annotations", "neither \"true\" nor \"false\""),
        ("dev/region: eu", "dev/drain:", "9: metadata.annotations", "neither \"true\" nor \"false\""),
        ("dev/region: eu", "dev/max-in-flight: 0", "9: metadata.annotations", "from 1 to"),
        ("dev/region: eu", "dev/scaling-token-sha256: hunter2", "9: metadata.annotations", "]: must be 64 hex digits"),
        ("dev/region: eu", "dev/scaling-token-sha256:", "9: metadata.annotations", "]: must be 64 hex digits"),
        ("dev/region: eu", "dev/server-name: a.example.com:443", "9: metadata.annotations", "no port"),
        ("region: eu", "region: eu,us", "9: metadata.annotations", "cannot be named in a header"),
        ("  weight: 100\n", "", "10: spec.weight", "missing; add it"),
        ("    namespace: games\n", "", "13: spec.connectionInfo.namespace", "missing; add it"),
        ("weight: 100", "weight: -1", "12: spec.weight", "not a whole number"),
        ("weight: 100", "weight: 5%", "12: spec.weight", "not a whole number"),
        ("weight: 100", "weight: 1.000", "12: spec.weight", "not a whole number"),
        ("weight: 100", "weight: 010", "12: spec.weight", "octal"),
        ("\"eu-1.example.com\"", "\"https://eu-1.example.com\"", "16: spec.connectionInfo.allocationEndpoints[0]", "no scheme"),
        ("[\"eu-1.example.com\"]", "eu-1.example.com", "16: spec.connectionInfo.allocationEndpoints", "must be a list"),
        ("allocator-client", "../tls", "17: spec.connectionInfo.secretName", "is a path"),
        ("allocator-client", "/etc/ssl", "17: spec.connectionInfo.secretName", "is a path"),
        ("allocator-client", "..", "17: spec.connectionInfo.secretName", "is a path"),
        ("namespace: prod", "namespace: ..", "5: metadata.namespace", "not a Kubernetes name"),
        ("namespace: prod", "namespace: Prod", "5: metadata.namespace", "63 lower-case"),
        ("namespace: games", "namespace: games.", "15: spec.connectionInfo.namespace", "63 lower-case"),
        ("apiVersion: ", "apiVersion:\u{a0}", "2: not valid YAML", "no-break space"),
        ("apiVersion", "```yaml\napiVersion", "1: not valid YAML", "Markdown fence"),
        ("[\"eu-1.example.com\"]", "\n    - [::1]:443", "17: ", "in quotes"),
        ("clusterName: eu-1", "clusterName: \"a\\r\\nb\"", "14: spec.connectionInfo.clusterName", "\"a\\r\\nb\" holds an invisible"),
        ("cloud: metal", "cloud: \u{201c}metal\u{201d}", "7: metadata.labels.cloud", "curly quotes"),
        ("cloud: metal", "cloud:metal", "6: metadata.labels", "space after each colon"),
        ("AllocationPolicy", "AlocationPolicy", "2: kind", "did you mean GameServerAllocationPolicy?"),
        ("kind: GameServerAllocationPolicy\n", "", "1: kind", "missing"),
        ("dev/v1", "dev/v1alpha1", "1: apiVersion", "use multicluster.agones.dev/v1"),
        ("weight: 100", "weight: 100\n  weight: 5", "13: the key \"weight\"", "appears twice"),
        ("  priority", "\tpriority", "11: not valid YAML", "spaces, not tabs"),
        ("weight: 100", "weight: *absent", "12: not valid YAML", "anchor"),
    ] {
        assert_one_line(&read(edited(from, to)).findings.errors, &format!("p.yaml:{place}"), fix);
    }
}

#[test]
#[rustfmt::skip]
fn warnings() {
    for (from, to, place, cause) in [
        ("weight: 100", "weight: 0", "12: spec.weight", "never chosen"),
        ("clusterName: eu-1", "clusterName: \"\"", "13: spec.connectionInfo", "clusterName is blank"),
        ("    secretName: allocator-client\n", "", "13: spec.connectionInfo", "no client certificate"),
        ("\"eu-1.example.com\"", "a.example.com, a.example.com:443", "16: ", "listed twice"),
        ("cloud: metal", "allocgate.dev/drain: \"true\"", "7: ", "belongs under metadata.annotations"),
        ("allocgate.dev/region", "allocgate.io/region", "9: ", "did you mean allocgate.dev/region?"),
        ("allocgate.dev/region", "region", "9: ", "did you mean allocgate.dev/region?"),
        ("allocgate.dev/region", "allocgate.dev.region", "9: ", "did you mean allocgate.dev/region?"),
        ("allocgate.dev/region", "allocgate-region", "9: ", "did you mean allocgate.dev/region?"),
    ] {
        let reading = read(edited(from, to));
        assert_one_line(&reading.findings.warnings, &format!("p.yaml:{place}"), cause);
        assert_eq!((reading.policies.len(), reading.findings.errors.len()), (1, 0));
    }
}

#[test]
fn a_bad_server_ca_says_what_it_is() {
    let pem = Authority::new("ca").cert_pem();
    for (value, cause) in [
        ("not base64!".to_owned(), "not valid base64"),
        (format!("{pem:?}"), "is PEM, not base64"),
        (STANDARD.encode("hello"), "no PEM certificate"),
        (STANDARD.encode(&pem[..200]), "cut short"),
    ] {
        let errors = read(format!("{POLICY}    serverCa: {value}\n"))
            .findings
            .errors;
        assert_one_line(&errors, "p.yaml:18: spec.connectionInfo.serverCa: ", cause);
    }
}

#[test]
fn names_are_compared_across_files_within_a_namespace() {
    let with = |other: &str| {
        combine([
            &read_file("a.yaml", POLICY.as_bytes()),
            &read_file("b.yaml", other.as_bytes()),
        ])
        .findings
    };
    assert_one_line(
        &with(POLICY).errors,
        "b.yaml:1: metadata.name",
        "prod/eu-1, first defined at a.yaml:1",
    );
    assert_one_line(
        &with(&edited("name: eu-1", "name: other")).warnings,
        "b.yaml:1: spec.connectionInfo.clusterName",
        "also used at a.yaml:1",
    );
    assert_eq!(with(&edited("prod", "test")), Default::default());
}

#[test]
fn damaged_files_are_errors_but_comments_alone_are_not() {
    assert_one_line(&read("").findings.errors, "p.yaml: ", "half-written");
    assert_one_line(
        &read("404: Not Found").findings.errors,
        "p.yaml:1: ",
        "kind: missing",
    );
    assert_one_line(
        &read("apiVers").findings.errors,
        "p.yaml:1: ",
        "not a Kubernetes object",
    );
    assert_one_line(
        &read(POLICY.repeat(2)).findings.errors,
        "p.yaml:18: ",
        "--- between two objects",
    );
    assert_one_line(
        &read("// a note\n{}").findings.errors,
        "p.yaml:1: ",
        "a comment starts with #",
    );
    assert!(!read([0; 512]).findings.errors.is_empty());
    assert!(
        !read([POLICY.as_bytes(), &[0; 512]].concat())
            .findings
            .errors
            .is_empty()
    );
    assert_eq!(read("# all commented out\n"), Reading::default());
}

#[test]
fn bombs_are_refused() {
    let levels = |line: fn(usize) -> String| {
        (1..40)
            .map(line)
            .fold("l0: &l0 {a: b}\n".to_owned(), |text, line| text + &line)
    };
    let laughs = levels(|n| format!("l{n}: &l{n} [{}]\n", format!("*l{}, ", n - 1).repeat(9)));
    let merges = levels(|n| {
        format!(
            "l{n}: &l{n} {{<<: [{}]}}\n",
            format!("*l{}, ", n - 1).repeat(9)
        )
    });
    let long_text = format!(
        "a: &a {}\nb: [{}]\n",
        "x".repeat(100_000),
        "*a, ".repeat(10_000)
    );
    let deep_aliases = levels(|n| format!("l{n}: &l{n} [[*l{}]]\n", n - 1));
    for (text, cause) in [
        (laughs, "aliases expanded"),
        (merges, "aliases expanded"),
        (long_text, "aliases expanded"),
        (deep_aliases, "nested too deeply"),
        ("- ".repeat(100_000), "nested too deeply"),
        ("[".repeat(100_000), "limit"),
        ("a: &a [*a]".to_owned(), "inside its own anchor"),
    ] {
        assert_one_line(&read(text).findings.errors, "p.yaml:", cause);
    }
}

#[test]
fn a_flood_of_errors_is_counted_not_listed() {
    let errors = read("- x\n".repeat(5000)).findings.errors.to_vec();
    assert_eq!((errors.len(), errors[100].as_str()), (101, "and 4900 more"));
}
