//! Backfills that meet in one batch of Agones's allocator, which gives a server to only one of them.

use allocgate_api::Failure;

use super::within;
use crate::simulation::{Change::*, Speed::*, *};

#[test]
fn a_crowd_asks_again_for_the_free_seats_only_while_it_has_time() {
    let player = |at, deadline| Caller {
        at,
        backfills: true,
        party: 1,
        ..within(deadline)
    };
    for (deadline, served, refused) in [(10_000, 4, 1), (950, 3, 2)] {
        // A match has three free seats. One player comes, and three more in the next batch.
        let run = Scenario::new(&[Batched(0)])
            .at(0, 0, Add(1))
            .call(1, player(0, 5000))
            .call(1, player(5400, deadline))
            .call(3, player(5900, deadline))
            .run(0);
        let told = (run.calls.iter()).filter(|call| call.failed_with(Failure::NoServer));
        assert_eq!((run.served().len(), told.count()), (served, refused));
    }
}
