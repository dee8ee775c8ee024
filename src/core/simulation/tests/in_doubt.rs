//! Waiting calls whose key has attempts in doubt.

use allocgate_api::Failure;
use tonic::Code;

use super::{waits, within};
use crate::simulation::{Change::*, Fault::*, Speed::*, *};

fn with_key(at: u64, caller: Caller) -> Caller {
    Caller {
        at,
        key: Some(1),
        ..caller
    }
}

#[test]
fn a_waiting_retry_returns_to_a_cluster_however_long_its_outage_was() {
    for returns_at in [20_000, 35_000, 65_000, 85_000] {
        for outage in [Internal, Hang] {
            let run = Scenario::new(&[Batched(0), Batched(0)])
                .at(0, 0, Add(10))
                .at(0, 0, FailNext(Hang))
                .at(0, 0, FailLookups(Some(outage)))
                .at(returns_at, 0, FailLookups(None))
                .call(1, with_key(0, within(4000)))
                .call(1, with_key(11_000, waits(95_000)))
                .run(0);
            assert!(
                matches!(run.served()[..], [(at, 0)] if at <= returns_at + 6000),
                "{returns_at} {outage:?}: {:?}",
                run.calls
            );
        }
    }
}

#[test]
fn a_keyed_wait_gets_its_own_server_that_was_allocated_late() {
    for delay in [2500, 6000, 10_600] {
        // The server starts so late that none of the call's polls can take it first.
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, FailNext(Reset(delay)))
            .at(BATCH + delay - 1, 0, Add(1))
            .call(1, with_key(0, waits(30_000)))
            .run(0);
        assert!(run.last_served() <= delay + 4500, "{:?}", run.served());
        assert!(run.attempts()[0].1.server.is_some(), "{delay}");
        assert!(run.labelled().is_empty());
    }
}

#[test]
fn a_keyed_wait_stops_looking_once_its_attempt_is_cleared() {
    let run = Scenario::new(&[Batched(0)])
        .at(0, 0, FailNext(Reset(0)))
        .call(1, with_key(0, waits(60_000)))
        .run(0);
    assert_eq!(run.failed_with(Failure::NoServer), 1);
    let requests = run.clusters[0].requests.iter();
    let lookups = requests.filter(|request| request.is_lookup && !request.labels);
    let times = Vec::from_iter(lookups.map(|lookup| lookup.at));
    assert!(
        times.len() <= 10 && matches!(times[..], [.., 15_000..16_000]),
        "{times:?}"
    );
}

#[test]
fn a_long_wait_keeps_its_record_small_and_loses_no_server() {
    // Each reset allocates a server that the call cannot find. The invariants check their labels.
    for fault in [Contention(Code::Unknown), Reset(0)] {
        let mut world = Scenario::new(&[Steady(100), Steady(100)])
            .at(0, 0, Add(200))
            .at(0, 0, Fail(Some(fault)))
            .at(0, 0, FailLookups(Some(Internal)))
            .call(1, with_key(0, waits(200_000)));
        world.replicas = Some(2);
        let run = world.run(0);
        assert!(run.asked(0, 0..u64::MAX) > 40, "{fault:?}");
        assert!(run.largest_record < 8000, "{}", run.largest_record);
        assert_eq!(run.abandoned, 0);
    }
}

#[test]
fn contention_elsewhere_does_not_push_a_lost_server_out_of_its_key() {
    let run = Scenario::new(&[Steady(100), Steady(100)])
        .at(0, 0, Add(1))
        .at(0, 0, FailNext(Reset(0)))
        .at(0, 0, FailLookups(Some(Internal)))
        .at(0, 1, Fail(Some(Contention(Code::Unknown))))
        .at(40_000, 0, FailLookups(None))
        .call(1, with_key(0, waits(60_000)))
        .run(0);
    assert!(run.last_served() < 44_000);
}

#[test]
fn without_tracking_a_key_returns_to_its_cluster_once_the_lost_attempt_cannot_allocate() {
    for (fail_on_unknown, served) in [(false, 1), (true, 0)] {
        let mut world = Scenario::new(&[Batched(0)]);
        (world.rules.stamped, world.rules.fail_on_unknown) = (false, fail_on_unknown);
        let caller = Caller {
            retries: Some(500),
            ..within(3000)
        };
        let world = world.at(0, 0, Add(5)).at(0, 0, FailNext(Reset(0)));
        let run = world.call(1, caller).run(0);
        assert_eq!(run.served().len(), served);
        assert_eq!(run.asked(0, 1..15_000), 0);
    }
}
