use pb::allocation_request::SchedulingStrategy::Distributed;

use super::*;

fn fleet(replicas: usize) -> Fleet {
    let mut fleet = Fleet::new("a", replicas)
        .label("accepting", "yes")
        .counter("rooms", 0, 10);
    fleet
        .overflow
        .labels
        .insert("accepting".into(), "no".into());
    fleet
        .overflow
        .annotations
        .insert("event".into(), "overflow".into());
    fleet
}

fn by_rooms(order: &str, fleet: Fleet) -> Fleet {
    let priorities = request(json!({"priorities": [{"key": "rooms", "order": order}]})).priorities;
    Fleet {
        priorities,
        ..fleet
    }
}

fn distributed(fleet: Fleet) -> Fleet {
    Fleet {
        scheduling: Distributed,
        ..fleet
    }
}

/// Allocates one server for each number, and uses that many of its rooms.
fn playing(fleet: Fleet, rooms: &[i64]) -> Cluster {
    let mut cluster = cluster(&[fleet]);
    // No server has this counter, so they are taken by name and not at random.
    let by_name = json!([{"key": "absent"}]);
    for amount in rooms {
        let action = json!({"rooms": {"action": "Increment", "amount": amount}});
        cluster
            .take(
                json!({"scheduling": "Distributed", "priorities": by_name, "counters": action}),
                START,
            )
            .unwrap();
    }
    cluster
}

impl Cluster {
    fn marked(&mut self) -> Vec<u64> {
        let marked = self
            .servers(seconds(9))
            .filter(|server| server.carries(&fleet(0).overflow));
        marked.map(|server| number(&server.name)).collect()
    }

    fn marked_after(&mut self, fleet: Fleet) -> Vec<u64> {
        self.apply(vec![fleet], seconds(9));
        self.marked()
    }
}

#[test]
fn nothing_is_marked_until_allocated_exceeds_desired() {
    let mut cluster = playing(fleet(6), &[0; 3]);
    assert_eq!(cluster.marked_after(fleet(4)), [0; 0]);
    assert_eq!(cluster.marked_after(fleet(3)), [0; 0]);
    assert_eq!(cluster.marked_after(fleet(2)), [1]);
}

#[test]
fn only_the_difference_is_marked_counting_earlier_marks() {
    let mut cluster = playing(fleet(3), &[0; 3]);
    assert_eq!(cluster.marked_after(fleet(2)), [1]);
    assert_eq!(cluster.marked_after(fleet(2)), [1]);
    assert_eq!(cluster.marked_after(fleet(1)), [1, 2]);
    assert_eq!(
        cluster.marked_after(fleet(3)),
        [1, 2],
        "marks are never taken off"
    );
}

#[test]
fn a_server_counts_as_marked_only_with_both_labels_and_annotations() {
    let mut cluster = playing(fleet(4), &[0]);
    let labels = json!({"accepting": "no"});
    cluster.take(json!({"metadata": {"labels": labels}}), START);
    cluster.take(
        json!({"metadata": {"labels": labels, "annotations": {"event": "overflow"}}}),
        START,
    );
    assert_eq!(cluster.marked_after(fleet(2)), [3]);
    assert_eq!(cluster.marked_after(fleet(1)), [1, 3]);
}

#[test]
fn packed_marks_the_least_full_node_first() {
    // Servers 1 to 3 share a node; 4 and 5 have the other.
    let mut cluster = playing(fleet(5), &[9, 9, 9, 0, 0]);
    assert_eq!(
        cluster.marked_after(by_rooms("Ascending", fleet(3))),
        [4, 5]
    );
}

#[test]
fn packed_breaks_ties_by_node_name_then_priorities_then_server_name() {
    let mut cluster = playing(fleet(6), &[1, 1, 5, 9, 9, 9]);
    assert_eq!(cluster.marked_after(by_rooms("Ascending", fleet(5))), [3]);
    assert_eq!(
        cluster.marked_after(by_rooms("Ascending", fleet(4))),
        [1, 3]
    );
}

#[test]
fn distributed_marks_by_priorities_then_earliest_creation() {
    let mut cluster = playing(distributed(fleet(3)), &[5, 5, 1]);
    cluster.apply(vec![distributed(fleet(4))], seconds(1));
    cluster.take(
        json!({"counters": {"rooms": {"action": "Increment", "amount": 1}}}),
        seconds(1),
    );
    assert_eq!(
        cluster.marked_after(by_rooms("Descending", distributed(fleet(3)))),
        [3]
    );
    assert_eq!(
        cluster.marked_after(by_rooms("Descending", distributed(fleet(1)))),
        [1, 3, 4]
    );
}

#[test]
fn a_template_change_marks_every_match_of_the_old_set() {
    let mut cluster = playing(fleet(3), &[0; 2]);
    assert_eq!(cluster.marked_after(fleet(3).label("version", "2")), [1, 2]);
    assert_eq!(cluster.numbers(State::Ready, seconds(9)), [4]);
    cluster.end_matches(|server| number(&server.name) == 1, seconds(9));
    cluster.fill(seconds(9));
    assert_eq!(cluster.numbers(State::Allocated, seconds(9)), [2, 4, 5]);
    assert_eq!(cluster.marked(), [2]);
}

#[test]
fn a_mark_that_an_allocation_overwrites_is_made_again() {
    let mut cluster = playing(fleet(2), &[0; 2]);
    cluster.marked_after(fleet(1));
    let reopen = json!({
        "gameServerSelectors": [{"gameServerState": "ALLOCATED", "matchLabels": {"accepting": "no"}}],
        "metadata": {"labels": {"accepting": "yes"}},
    });
    assert_eq!(cluster.take(reopen, seconds(9)), Some(1));
    assert_eq!(cluster.marked(), [1]);
}
