use std::sync::Arc;
use std::time::UNIX_EPOCH;

use allocgate_net::tls::Peer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::assert_one_line;
use crate::policy::{ClientRule, Token, TokenHash, client_changes, read_clients};

#[track_caller]
fn clients(list: &str) -> Vec<ClientRule> {
    let reading = read_clients("c.yaml", format!("clients: [{list}]").as_bytes());
    assert_eq!(reading.findings.errors.to_vec(), [""; 0]);
    reading.rules
}

fn peer() -> Peer {
    Peer {
        common_name: Some("matchmaker".into()),
        dns_names: vec!["a.example.com".into(), "mm.example.com".into()],
        uris: vec!["spiffe://studio/mm".into()],
        sha256: [0xab; 32],
        trusted_by: vec!["studio.crt".into()],
        identity: String::new(),
        not_after: UNIX_EPOCH,
        chain: Arc::new([]),
    }
}

#[test]
fn every_condition_given_must_hold() {
    let openssl = format!("{{sha256: 'sha256 Fingerprint={}'}}", ["AB"; 32].join(":"));
    let hex = |pair: &str| format!("{{sha256: {}}}", pair.repeat(32));
    for (conditions, expected) in [
        ("{commonName: matchmaker}", true),
        ("{commonName: Matchmaker}", false),
        ("{dnsName: MM.example.com}", true),
        ("{dnsName: example.com}", false),
        ("{uri: 'spiffe://studio/mm'}", true),
        ("{uri: 'spiffe://studio'}", false),
        (&openssl, true),
        (&hex("ab"), true),
        (&hex("00"), false),
        ("{commonName: matchmaker, trustedBy: studio.crt}", true),
        ("{commonName: matchmaker, trustedBy: partner.crt}", false),
        ("[{commonName: other}, {trustedBy: studio.crt}]", true),
        ("[]", false),
    ] {
        let clients = clients(&format!("{{name: a, match: {conditions}}}"));
        assert_eq!(
            clients[0].matches(Some(&peer()), None),
            expected,
            "{conditions}"
        );
        assert!(!clients[0].matches(None, None), "{conditions}");
    }
}

#[test]
fn namespaces_absent_is_all_and_empty_is_none() {
    for (key, expected) in [
        ("", [true; 3]),
        ("namespaces: []", [false; 3]),
        ("namespaces: [test, default, a]", [true, true, false]),
    ] {
        let clients = clients(&format!("{{name: a, match: {{}}, {key}}}"));
        assert_eq!(
            ["", "test", "prod"].map(|namespace| clients[0].allows(namespace)),
            expected,
            "{key}"
        );
    }
}

#[test]
fn a_change_is_told_by_name() {
    let before = clients("{name: a, match: {}}, {name: b, match: {}}");
    let now = clients("{name: a, match: {}, namespaces: [prod]}, {name: c, match: {}}");
    assert_eq!(
        client_changes(&before, &now),
        ["changed a (namespaces)", "added c", "removed b"]
    );
}

#[test]
#[rustfmt::skip]
fn no_slip_widens_a_clients_rights() {
    for (rest, field, fix) in [
        ("", "clients[0].match", "missing"),
        ("match: {commonName: }", "clients[0].match.commonName", "must not be blank"),
        ("match: {commonname: a}", "clients[0].match.commonname", "did you mean commonName?"),
        ("match: {}, commonName: a", "clients[0].commonName", "belongs under match"),
        ("match: {sha256: abcd}", "clients[0].match.sha256", "64 hex digits"),
        ("match: {trustedBy: certs/ca.crt}", "clients[0].match.trustedBy", "is a path"),
        ("match: {tokenSha256: agt_secret}", "clients[0].match.tokenSha256", "not the token"),
        ("match: {tokenSha256: }", "clients[0].match.tokenSha256", "64 hex digits"),
        ("match: {subject: a}", "clients[0].match", "add issuer"),
        ("match: {issuer: cloud}", "clients[0]", "not the name of an item under issuers"),
        ("match: {issuer: cloud, subject: }", "clients[0].match.subject", "must not be blank"),
        ("match: {issuer: cloud, claims: }", "clients[0].match.claims", "must name a claim"),
        ("match: {issuer: cloud, claims: {a: }}", "clients[0].match.claims.a", "must not be blank"),
        ("match: {issuer: cloud, claims: {a: {}}}", "clients[0].match.claims.a", "must be text"),
        ("match: {issuer: cloud, claims: {a: [b, c]}}", "clients[0].match.claims.a", "give one value"),
        ("match: {}, namespace: [a]", "clients[0].namespace", "did you mean namespaces?"),
        ("match: {}, namespaces: ", "clients[0].namespaces", "has no value"),
        ("match: {}, operations: ", "clients[0].operations", "has no value"),
        ("match: {}, operations: [get]", "clients[0].operations[0]", "allocate, find, release and list"),
        ("match: {}, namespaces: ['*']", "clients[0].namespaces[0]", "not a wildcard"),
        ("match: {}, requestsPerSecond: 0", "clients[0].requestsPerSecond", "remove the key for no limit"),
        ("match: {}, requestsPerSecond: NaN", "clients[0].requestsPerSecond", "not a number"),
        ("match: {}, sharedKeys: all", "clients[0].sharedKeys", "neither"),
        ("match: {}, burst: 5", "clients[0].burst", "without requestsPerSecond"),
        ("match: {}}, {name: a, match: {}", "clients[1]", "also used at c.yaml:2"),
    ] {
        let reading = read_clients("c.yaml", format!("clients:\n  [{{name: a, {rest}}}]").as_bytes());
        assert_one_line(&reading.findings.errors, &format!("c.yaml:2: {field}: "), fix);
    }
}

#[test]
#[rustfmt::skip]
fn a_slip_in_an_issuer_is_one_error() {
    for (rest, field, fix) in [
        ("issuer: 'https://a'", "issuers[0].audiences", "missing"),
        ("issuer: 'https://a', audiences: []", "issuers[0].audiences", "is empty"),
        ("issuer: 'https://a', audience: [a]", "issuers[0].audience", "did you mean audiences?"),
        ("issuer: 'http://a', audiences: [a]", "issuers[0].issuer", "add jwksUri or jwksFile"),
        ("issuer: a, audiences: [a], jwksUri: 'http://a'", "issuers[0].jwksUri", "https://"),
        ("issuer: a, audiences: [a], jwksUri: 'https://u:p@a'", "issuers[0].jwksUri", "no user name"),
        ("issuer: a, audiences: [a], jwksFile: a, jwksUri: 'https://a'", "issuers[0].jwksUri", "no effect"),
        ("issuer: 'https://a', audiences: [a], refreshInterval: 1ms", "issuers[0].refreshInterval", "1s or more"),
        ("issuer: 'https://a', audiences: [a], keepKeysFor: 24", "issuers[0].keepKeysFor", "with a unit"),
        ("issuer: 'https://a', audiences: [a], audienceClaim: ''", "issuers[0].audienceClaim", "must not be blank"),
        ("issuer: 'https://a', audiences: [a]}, {name: b, issuer: 'https://a', audiences: [b]", "issuers[1]", "list it once"),
    ] {
        let file = format!("clients: [{{name: c, match: {{issuer: a}}}}]\n---\nissuers: [{{name: a, {rest}}}]");
        assert_one_line(&read_clients("c.yaml", file.as_bytes()).findings.errors, &format!("c.yaml:3: {field}: "), fix);
    }
}

#[test]
#[rustfmt::skip]
fn a_match_on_a_public_issuer_must_name_an_account() {
    let (google, github) = ("https://accounts.google.com", "https://token.actions.githubusercontent.com");
    let personal = "https://login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0";
    for (issuer, conditions, is_refused) in [
        (google, "{issuer: i}", true),
        ("accounts.google.com", "{issuer: i}", true),
        (google, "{issuer: i, claims: {email_verified: true}}", true),
        (google, "[{issuer: i, subject: 1}, {issuer: i}]", true),
        (google, "{issuer: i, subject: 1}", false),
        (google, "{issuer: i, claims: {hd: studio.example}}", false),
        (google, "{issuer: i, commonName: balancer}", true),
        (google, "{issuer: i}, namespaces: []", false),
        (google, "{}}, {name: b, match: {issuer: i, subject: 1}", false),
        (google, "{issuer: i, claims: {google: {compute_engine: {zone: z}}}}", true),
        (google, "{issuer: i, claims: {google: {compute_engine: {instance_name: n}}}}", true),
        (google, "{issuer: i, claims: {google: {compute_engine: {zone: z, project_id: p}}}}", false),
        (google, "{issuer: i, claims: {google: {compute_engine: {project_number: 1}}}}", false),
        (google, "{issuer: i, claims: {google: {compute_engine: {instance_id: 1}}}}", false),
        (google, "{issuer: i, claims: {google.compute_engine.project_id: p}}", true),
        (google, "{issuer: i, claims: {azp: our-game}}", true),
        ("https://gitlab.com", "{issuer: i, claims: {user_login: ann}}", true),
        ("https://gitlab.com", "{issuer: i, claims: {namespace_id: 1}}", false),
        ("https://appleid.apple.com", "{issuer: i}", true),
        ("https://appleid.apple.com", "{issuer: i, claims: {email: a@studio.example}}", false),
        (personal, "{issuer: i, claims: {email: a@studio.example}}", true),
        (personal, "{issuer: i, claims: {oid: 1}}", false),
        ("https://sts.windows.net/9188040d-6c67-4c5b-b112-36a304b66dad/", "{issuer: i}", true),
        (&personal.replace("9188040d", "aaaabbbb"), "{issuer: i}", false),
        ("https://cognito-identity.amazonaws.com", "{issuer: i, claims: {amr: authenticated}}", true),
        ("https://cognito-identity.amazonaws.com", "{issuer: i, subject: 1}", false),
        (github, "{issuer: i, claims: {actor: ann}}", true),
        (github, "{issuer: i, claims: {ref: refs/heads/main}}", true),
        (github, "{issuer: i, claims: {repository: studio/game}}", false),
        (&format!("{github}/studio"), "{issuer: i}", false),
    ] {
        let file = format!("issuers: [{{name: i, issuer: '{issuer}', audiences: [a], jwksFile: k}}]\nclients: [{{name: a, match: {conditions}}}]");
        let findings = read_clients("c.yaml", file.as_bytes()).findings;
        assert_eq!((findings.errors.len(), findings.warnings.len()), (is_refused.into(), 0), "{conditions}");
    }
}

/// Every caller that the conditions below can tell apart, with all that one can have many of.
fn callers() -> Vec<(Peer, Token)> {
    let mut callers = Vec::new();
    for (name, digest) in [("a", 0xaa), ("a", 0xbb), ("b", 0xaa), ("b", 0xbb)] {
        let peer = Peer {
            common_name: Some(name.into()),
            sha256: [digest; 32],
            ..peer()
        };
        let signed =
            [("a", "a"), ("a", "b"), ("b", "a"), ("b", "b")].map(|(issuer, sub)| Token::Signed {
                issuer: issuer.into(),
                claims: json!({"sub": sub, "role": ["a", "b"]})
                    .as_object()
                    .unwrap()
                    .clone(),
            });
        let listed = [0xaa, 0xbb].map(|digest| Token::Static(TokenHash([digest; 32])));
        callers.extend(
            signed
                .into_iter()
                .chain(listed)
                .map(|token| (peer.clone(), token)),
        );
    }
    callers
}

fn conditions() -> impl Strategy<Value = String> {
    let parts: [&[&str]; 4] = [
        &["", "commonName: a,", "commonName: b,"],
        &["", "sha256: AA,", "sha256: BB,"],
        &["", "dnsName: a.example.com,", "dnsName: mm.example.com,"],
        &[
            "",
            "",
            "tokenSha256: AA",
            "tokenSha256: BB",
            "issuer: a",
            "issuer: b, subject: a",
            "issuer: a, subject: a, claims: {role: a}",
            "issuer: a, claims: {sub: b, role: b}",
        ],
    ];
    parts.map(select).prop_map(|parts| {
        let text = parts.concat().replace("AA", &"aa".repeat(32));
        format!("{{{}}}", text.replace("BB", &"bb".repeat(32)))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_shut_out_entry_is_warned_of_exactly_when_a_caller_can_match_an_earlier_one(
        entries in vec((vec(conditions(), 1..3), any::<bool>()), 2..6),
    ) {
        let mut file = "issuers: [{name: a, issuer: a, audiences: [x], jwksFile: k}, {name: b, issuer: b, audiences: [x], jwksFile: k}]\nclients:\n".to_owned();
        for (index, (matches, is_shut_out)) in entries.iter().enumerate() {
            let rights = if *is_shut_out { "namespaces: []" } else { "" };
            file += &format!("- {{name: e{index}, match: [{}], {rights}}}\n", matches.join(", "));
        }
        let reading = read_clients("c.yaml", file.as_bytes());
        prop_assert!(reading.findings.errors.is_empty(), "{:?}", reading.findings.errors);
        let (warnings, callers) = (reading.findings.warnings.join("\n"), callers());
        for (index, rule) in reading.rules.iter().enumerate() {
            let shadows = |earlier: &&ClientRule| {
                let matches_both = |(peer, token): &(Peer, Token)| {
                    [rule, earlier].iter().all(|entry| entry.matches(Some(peer), Some(token)))
                };
                rule.is_shut_out() && !earlier.is_shut_out() && callers.iter().any(matches_both)
            };
            let start = format!("e{index} may not be shut out: ");
            match reading.rules[..index].iter().find(shadows) {
                Some(earlier) => prop_assert!(warnings.contains(&(start + &earlier.name))),
                None => prop_assert!(!warnings.contains(&start)),
            }
        }
    }
}
