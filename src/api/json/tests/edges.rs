//! Corners that the recordings do not reach, taken from protojson's and grpc-gateway's source.

use serde_json::{Value, json};

use super::request;
use crate::json::{JsonError, MAX_DEPTH, MAX_IGNORED, read_request, write_response};

fn refusal(body: &str) -> String {
    read_request(body.as_bytes()).expect_err(body).to_string()
}

fn ignored(body: &str) -> Vec<String> {
    read_request(body.as_bytes()).unwrap().ignored
}

fn with_amount(number: &str) -> String {
    format!(r#"{{"counters":{{"rooms":{{"amount" : {number}}}}}}}"#)
}

#[test]
fn an_empty_body_is_an_empty_request() {
    for body in ["", " \r\n", "\u{feff}", "{}", "\u{feff}{}\n"] {
        let read = read_request(body.as_bytes()).unwrap();
        assert!(
            read.message.is_empty() && read.ignored.is_empty(),
            "{body:?}"
        );
    }
}

#[test]
fn whole_numbers_are_exact_in_every_spelling_quoted_or_not() {
    for (text, value) in [
        ("-0", 0),
        ("0e999", 0),
        ("20e-1", 2),
        ("0.05E+2", 5),
        ("1e18", 1_000_000_000_000_000_000),
        ("9007199254740993.0", 9_007_199_254_740_993),
        ("9.223372036854775807e18", i64::MAX),
        ("-9223372036854775808", i64::MIN),
    ] {
        for text in [text.to_owned(), format!("\"{text}\"")] {
            assert_eq!(
                request(&with_amount(&text)).counters["rooms"].amount,
                Some(value),
                "{text}"
            );
        }
    }
    let body = r#"{"gameServerSelectors":[{"players":{"maxAvailable":18446744073709551615}}]}"#;
    assert_eq!(
        request(body).game_server_selectors[0]
            .players
            .unwrap()
            .max_available,
        u64::MAX
    );
}

#[test]
fn other_numbers_are_refused() {
    let bare = [
        "1.5",
        "1e-1",
        "1.00000000000000000001",
        "9223372036854775808",
        "-9223372036854775809",
        "1e40",
        "true",
    ];
    let quoted = [
        "",
        " 1",
        "1 ",
        "+1",
        "01",
        "1.",
        ".5",
        "1e",
        "0x10",
        "1,000",
        "1e2147483647",
        "--1",
    ];
    for text in bare
        .map(String::from)
        .into_iter()
        .chain(quoted.map(|text| format!("\"{text}\"")))
    {
        assert_eq!(
            refusal(&with_amount(&text)),
            "counters.*.amount must be a whole number of at most 64 bits"
        );
    }
}

#[test]
fn a_refusal_names_the_field_and_never_the_value() {
    for (body, message) in [
        ("null", "the body must be an object"),
        (r#""secret""#, "the body must be an object"),
        (r#"{"namespace":7}"#, "namespace must be a string"),
        (
            r#"{"scheduling":2147483648}"#,
            "scheduling must be the name or number of an enum value",
        ),
        (r#"{"priorities":"secret"}"#, "priorities must be a list"),
        (
            r#"{"priorities":[{},[]]}"#,
            "priorities[1] must be an object",
        ),
        (
            r#"{"metadata":{"labels":["secret"]}}"#,
            "metadata.labels must be an object",
        ),
        (
            r#"{"metadata":{"labels":{"secret":null}}}"#,
            "metadata.labels.* must be a string",
        ),
        (
            r#"{"lists":{"secret":{"addValues":[1]}}}"#,
            "lists.*.addValues[0] must be a string",
        ),
        (
            r#"{"metadata":null,"metadata":{}}"#,
            "metadata is given twice",
        ),
        (
            r#"{"lists":{"a":{},"\u0061":{}}}"#,
            "lists has the same key twice",
        ),
        (
            r#"{"namespace":secret}"#,
            "the body is not JSON: expected value at line 1 column 14",
        ),
    ] {
        assert_eq!(refusal(body), message);
    }
    assert_eq!(
        read_request(b"{\"namespace\":\"caf\xe9\"}").unwrap_err(),
        JsonError::Encoding(17)
    );
}

#[test]
fn what_is_ignored_is_reported_without_values_or_map_keys() {
    let body = r#"{"colour":{"enabled":true},"scheduling":"secret",
        "counters":{"secret":{"step":1}},"gameServerSelectors":[{},{"gameServerState":""}]} {}"#;
    assert_eq!(
        ignored(body),
        [
            "colour",
            "scheduling",
            "counters.*.step",
            "gameServerSelectors[1].gameServerState",
            "text after the closing brace"
        ]
    );
}

#[test]
fn the_report_of_ignored_keys_is_bounded() {
    let key = "é".repeat(1000);
    let ignored = ignored(&format!(
        "{{{}}}",
        vec![format!("\"{key}\":1"); 100].join(",")
    ));
    assert_eq!(ignored, vec!["é".repeat(64); MAX_IGNORED]);
}

#[test]
fn ignored_values_keep_to_the_depth_limit() {
    for (open, close) in [("[", "]"), ("{\"a\":", "}")] {
        let nested = |depth: usize| {
            format!(
                "{{\"x\":{}1{}}}",
                open.repeat(depth - 1),
                close.repeat(depth - 1)
            )
        };
        assert_eq!(ignored(&nested(MAX_DEPTH)), ["x"]);
        for depth in [MAX_DEPTH + 1, 100_000] {
            assert_eq!(refusal(&nested(depth)), "x nests deeper than 64 levels");
        }
    }
}

#[test]
fn a_large_map_is_read_whole_and_its_duplicates_are_found() {
    let entries: Vec<_> = (0..50_000).map(|n| format!("\"k{n}\":\"\"")).collect();
    let body = |extra: &str| {
        format!(
            r#"{{"metadata":{{"labels":{{{}{extra}}}}}}}"#,
            entries.join(",")
        )
    };
    assert_eq!(request(&body("")).metadata.unwrap().labels.len(), 50_000);
    for twice in [r#","k0":"""#, r#","k49999":"""#] {
        assert_eq!(
            refusal(&body(twice)),
            "metadata.labels has the same key twice"
        );
    }
}

#[test]
fn an_answer_leaves_out_unknown_fields_and_writes_unset_wrappers_as_null() {
    // The name, field 99, the name as a number, and a counter with no value.
    let message = b"\x12\x01a\x98\x06\x01\x10\x07\x4a\x03\x0a\x01c";
    let answer: Value = serde_json::from_slice(&write_response(message).unwrap()).unwrap();
    assert_eq!(answer["gameServerName"], "a");
    assert_eq!(
        answer["counters"],
        json!({"c": {"count": null, "capacity": null}})
    );
    assert_eq!(answer.as_object().unwrap().len(), 8);
}

#[test]
fn a_broken_answer_is_an_error() {
    for message in [&b"\x12\x05a"[..], b"\x12\x01\xff", b"\x3a\x02\x0a\x09"] {
        assert_eq!(write_response(message), Err(JsonError::MalformedResponse));
    }
}
