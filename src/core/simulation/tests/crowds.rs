//! Backfills that meet in one batch of Agones's allocator, which gives a server to only one of them.

use allocgate_api::Failure;

use super::within;
use crate::simulation::{Change::*, Speed::*, *};

/// One match with three free seats. Then one player comes, and three more in the next batch.
fn after_a_player(speed: Speed, deadline: u64, starts_no_match: bool) -> Run {
    let player = |at, starts_no_match| Caller {
        at,
        backfills: true,
        starts_no_match,
        party: 1,
        ..within(deadline)
    };
    Scenario::new(&[speed])
        .at(0, 0, Add(1))
        .call(
            1,
            Caller {
                deadline: 5000,
                ..player(0, false)
            },
        )
        .call(1, player(5400, starts_no_match))
        .call(3, player(5900, starts_no_match))
        .run(0)
}

#[test]
fn a_crowd_gets_every_free_seat_with_or_without_a_ready_selector() {
    for starts_no_match in [false, true] {
        let run = after_a_player(Batched(0), 10_000, starts_no_match);
        assert_eq!(run.served().len(), 4, "{starts_no_match}");
    }
}

#[test]
fn a_call_that_has_no_time_to_ask_again_is_told_no_server() {
    // A READY selector takes a batch of its own.
    for (deadline, starts_no_match) in [(450, true), (950, false)] {
        let run = after_a_player(Batched(0), deadline, starts_no_match);
        let refused = (run.calls.iter()).filter(|call| call.failed_with(Failure::NoServer));
        assert_eq!((run.served().len(), refused.count()), (3, 2), "{deadline}");
    }
}

#[test]
fn an_agent_is_asked_only_once() {
    let run = after_a_player(Agent(5), 10_000, true);
    assert_eq!((run.served().len(), run.attempts().len()), (4, 5));
}
