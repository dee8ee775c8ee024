//! Which replicas count, and which are behind.

use super::*;

/// The names of those that are behind, on which every replica's page must agree.
fn behind(reports: &[Report]) -> Vec<String> {
    let pages = reports.iter().map(|own| {
        let others = reports.iter().filter(|it| it.name != own.name);
        let world = World {
            replicas: seen_by(own, others.map(|it| (it, 1))).items,
            ..World::default()
        };
        let verdicts = world.replicas.iter().zip(world.diagnose().replicas);
        let behind = verdicts.filter(|(_, verdict)| !verdict.behind_in.is_empty());
        Vec::from_iter(behind.map(|(replica, _)| replica.report.name.clone()))
    });
    let pages = Vec::from_iter(pages);
    assert!(pages.iter().all(|page| *page == pages[0]), "{pages:?}");
    pages[0].clone()
}

#[test]
fn those_that_missed_an_edit_are_behind_even_if_they_are_most() {
    let edited = report("b", "v2", 50, Some("v1"));
    let reports = [
        report("a", "v1", 1, None),
        edited,
        report("c", "v1", 2, None),
    ];
    assert_eq!(behind(&reports), ["a", "c"]);
}

#[test]
fn a_restart_on_old_files_is_behind_however_many_edits_it_has_missed() {
    let mut edited = report("a", "v3", 50, Some("v2"));
    let content = edited.contents.get_mut("policy").unwrap();
    content.replaced.push("v1".into());
    for old in ["v1", "v2"] {
        assert_eq!(behind(&[edited.clone(), report("b", old, 90, None)]), ["b"]);
    }
}

#[test]
fn nobody_is_blamed_where_only_the_order_of_starts_differs() {
    for first in [
        report("a", "v2", 50, None),
        report("a", "v2", 50, Some("v0")),
    ] {
        let later = report("b", "v1", 90, None);
        assert_eq!(behind(&[first.clone(), later.clone()]), [""; 0]);
        let world = World {
            replicas: seen_by(&later, [(&first, 1)]).items,
            ..World::default()
        };
        let said = line(&world.diagnose().summary.configuration.main);
        assert!(
            said.starts_with("warn | Replicas differ | a differs from b in Policies."),
            "{said}"
        );
    }
}

#[test]
fn a_rollback_is_the_newest_version() {
    let reports = [
        report("a", "v1", 90, Some("v2")),
        report("b", "v2", 50, Some("v1")),
        report("c", "v1", 1, None),
    ];
    assert_eq!(behind(&reports), ["b"]);
}

#[test]
fn an_earlier_run_is_dropped_and_a_running_namesake_is_not() {
    let run = |started_ms, written_ms| Report {
        started_ms,
        written_ms,
        ..report("a", "v1", 0, None)
    };
    let (earlier, later, namesake) = (run(0, 100), run(200, 300), run(0, 250));
    assert_eq!(seen_by(&later, [(&earlier, 1)]).items.len(), 1);
    let third = report("b", "v1", 0, None);
    assert_eq!(seen_by(&third, [(&earlier, 1), (&later, 0)]).items.len(), 2);
    assert_eq!(seen_by(&later, [(&namesake, 1)]).items.len(), 2);
}

#[test]
fn a_dead_replica_has_no_waiting_calls_and_raises_no_alarm() {
    let mut dead = report("dead", "v1", 1, None);
    (dead.calls.waiting, dead.refused) = (7, vec!["policy".into()]);
    let all = seen_by(&report("new", "v2", 90, None), [(&dead, 8)]);
    assert_eq!(all.calls.waiting, 0);
    let world = World {
        replicas: all.items,
        ..World::default()
    };
    assert!(
        !world
            .diagnose()
            .summary
            .configuration
            .main
            .level
            .is_trouble()
    );
}
