//! The answer about calls.

use super::*;

const NONE: [u64; ENDINGS] = [0; ENDINGS];

fn world(last_minute: [u64; ENDINGS], latest: [u64; ENDINGS], waiting: u64) -> World {
    let mut world = World::of(&["eu"]);
    world.traffic = Traffic {
        last_minute: counts(last_minute),
        latest: counts(latest),
        waiting,
    };
    world
}

fn said(last_minute: [u64; ENDINGS], latest: [u64; ENDINGS], waiting: u64) -> String {
    lines(&world(last_minute, latest, waiting).diagnose().summary.calls).join("\n")
}

#[test]
fn a_failover_is_a_success_and_one_lost_call_is_never_hidden() {
    for (counts, expected) in [
        (NONE, "idle | No calls | None has ended in the last minute."),
        (
            [1, 2, 0, 0, 0],
            "good | 100% got a server | 3 calls in the last minute · 2 failed over",
        ),
        (
            [99_999, 0, 0, 0, 1],
            "warn | 99.9% got a server | 100,000 calls in the last minute · 1 failed",
        ),
        (
            [2, 0, 1, 1, 0],
            "bad | 50% got a server | 4 calls in the last minute · 1 no server · 1 refused",
        ),
    ] {
        assert_eq!(said(counts, counts, 0), expected);
        assert_eq!(said(counts, NONE, 0), expected);
    }
}

#[test]
fn the_start_and_the_end_of_an_outage_show_at_once() {
    assert_eq!(
        said([240, 0, 0, 0, 60], [0, 0, 0, 0, 40], 0),
        "bad | 0% got a server | of the latest 40 calls, and 80% of 300 calls in the last minute · 60 failed"
    );
    assert_eq!(
        said([240, 0, 0, 0, 60], [40, 0, 0, 0, 0], 0),
        "warn | 80% got a server | 300 calls in the last minute · 60 failed · but 100% of the latest 40 calls"
    );
}

#[test]
fn calls_that_wait_are_never_good_news() {
    assert!(said([9, 0, 0, 0, 0], NONE, 16).starts_with("warn | 16 calls are waiting | Of those"));
    assert!(said(NONE, NONE, 1).starts_with("warn | 1 call is waiting"));
    let failing = said([0, 0, 9, 0, 0], NONE, 2);
    assert!(failing.starts_with("bad | 0%") && failing.contains("warn | 2 calls are waiting"));
}

#[test]
fn a_failing_redis_is_as_urgent_as_what_it_does_to_keyed_calls() {
    let mut world = world([9, 0, 0, 0, 0], NONE, 0);
    world.key_store.failure = Some("connection refused".into());
    assert_eq!(
        lines(&world.diagnose().summary.calls),
        [
            "bad | Redis is failing | New calls with an idempotency key are refused. The cause: connection refused"
        ]
    );
    world.keys_fail_open = true;
    let said = line(&world.diagnose().summary.calls.main);
    assert!(
        said.starts_with("warn | Redis is failing | A retry"),
        "{said}"
    );
    // Failing open does not cover a store that is full.
    world.key_store.full = true;
    let said = line(&world.diagnose().summary.calls.main);
    assert!(said.starts_with("bad | The key store is full"), "{said}");
}
