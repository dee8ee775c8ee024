use std::time::Duration;

use tokio::time::Instant;

use crate::routing::{Availability, Breaker};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_breaker_opens_on_failures_in_a_row_and_admits_one_trial_at_a_time() {
    let (breaker, start) = (Breaker::new(2), Instant::now());
    breaker.failed(start);
    breaker.succeeded();
    assert!(!breaker.failed(start) && breaker.admit(start));
    assert!(breaker.failed(start) && !breaker.admit(start + SECOND));
    breaker.failed(start + 2 * SECOND);
    assert!(breaker.admit(start + 3 * SECOND));
    assert!(!breaker.admit(start + 4 * SECOND));
    assert!(breaker.succeeded() && breaker.admit(start + 4 * SECOND));
}

#[test]
fn a_breaker_that_no_call_has_wanted_for_a_minute_is_not_reported() {
    let (breaker, start) = (Breaker::new(1), Instant::now());
    breaker.failed(start);
    assert!(breaker.is_failing(start + 62 * SECOND));
    assert!(!breaker.is_failing(start + 64 * SECOND));
    assert!(breaker.admit(start + 64 * SECOND) && !breaker.admit(start + 65 * SECOND));
    assert!(breaker.is_failing(start + 65 * SECOND));
}

#[test]
fn one_call_probes_an_empty_cluster_while_the_rest_go_elsewhere() {
    let (memory, start) = (Availability::new(Instant::now()), Instant::now());
    memory.note_empty(1, start, SECOND);
    assert!(memory.defers(1, start) && !memory.defers(2, start));
    assert!(!memory.defers(1, start + SECOND));
    assert!(memory.defers(1, start + SECOND));
    memory.note_served(1, start + SECOND);
    assert!(!memory.defers(1, start + SECOND));
}

#[test]
fn the_memory_of_empty_is_bounded_and_fades() {
    let (memory, start) = (Availability::new(Instant::now()), Instant::now());
    memory.note_empty(0, start, Duration::ZERO);
    assert!(!memory.defers(0, start));
    (0..1000).for_each(|key| memory.note_empty(key, start, SECOND));
    assert_eq!(
        (0..1000).filter(|&key| memory.defers(key, start)).count(),
        256
    );
    assert!(!memory.defers(999, start + 9 * SECOND));
    assert!(!memory.defers_any());
}
