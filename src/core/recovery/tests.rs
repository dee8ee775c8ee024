//! Recovery on a paused clock, against simulated clusters.

use super::queue::{MAX_AT_ONCE, MAX_PER_LANE, SPACING};
use super::search::{MAX_SEARCH_TIME, WITHOUT_A_ROUTE};
use super::*;
use crate::routing::Evidence;
use crate::simulation::{Bench, Fault, ms, seconds, unanswered};
use crate::store::{Memory, Write};

fn shared_store() -> Arc<Store> {
    Arc::new(Store::Memory(Memory::default()))
}

/// What a replica that has died leaves behind.
async fn leave_behind(store: &Store, id: &str, body: impl Into<bytes::Bytes>) {
    let put = Some(Put {
        body: body.into(),
        due_in: Duration::ZERO,
    });
    let write = Write {
        table: Table::Recoveries,
        id,
        expected: None,
        put,
        recoveries: vec![],
        may_overfill: false,
    };
    store.write(write).await.unwrap();
}

async fn leave_attempt_behind(store: &Arc<Store>, attempt: &SentAttempt) {
    let (id, put) = Mirror::new(store.clone()).record(attempt);
    leave_behind(store, &id, put.body).await;
}

async fn is_shared(store: &Store, attempt: &SentAttempt) -> bool {
    store
        .read(Table::Recoveries, &attempt.stamp.to_string())
        .await
        .unwrap()
        .is_some()
}

fn shortest_gap(bench: &Bench) -> Duration {
    let lookups = bench.lookups();
    ms(lookups
        .windows(2)
        .map(|pair| pair[1].at - pair[0].at)
        .min()
        .unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_server_allocated_a_minute_late_is_labelled_once() {
    let (bench, late) = (Bench::new(None), unanswered("eu"));
    bench.recovery.submit(late.clone());
    bench.recovery.submit(late.clone());
    sleep(seconds(70)).await;
    assert_eq!(bench.recovery.pending().by_cluster["eu"], 1);
    bench.allocate_for(late.stamp);
    sleep(seconds(60)).await;
    assert_eq!(bench.labelled(), [late.stamp]);
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
    assert!(bench.recovery.pending().by_cluster.is_empty());
    assert!(bench.lookups().len() <= 10 && shortest_gap(&bench) >= ms(600));
}

#[tokio::test(start_paused = true)]
async fn a_server_is_labelled_at_once_and_again_as_soon_as_a_late_answer_names_it() {
    let bench = Bench::new(None);
    let (known, cancelled) = (bench.allocated(), unanswered("eu"));
    bench.recovery.submit(known.clone());
    bench.recovery.submit(cancelled.clone());
    sleep(ms(350)).await;
    assert_eq!(bench.labelled(), [known.stamp]);

    bench.allocate_for(cancelled.stamp);
    bench.recovery.submit(SentAttempt {
        evidence: Evidence::Server,
        ..cancelled.clone()
    });
    sleep(ms(350)).await;
    assert_eq!(bench.labelled(), [known.stamp, cancelled.stamp]);
    assert_eq!(bench.counted(UnknownResult::Orphaned), 2);
}

#[tokio::test(start_paused = true)]
async fn the_search_outlasts_an_outage() {
    let bench = Bench::new(None);
    bench.eu.state().lookup_fault = Some(Fault::Hang);
    bench.recovery.submit(bench.allocated());
    sleep(seconds(6 * 3600)).await;
    bench.eu.state().lookup_fault = None;
    sleep(seconds(30)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
}

#[tokio::test(start_paused = true)]
async fn giving_up_tells_a_missing_server_from_a_silent_cluster() {
    let bench = Bench::new(None);
    for cluster in ["eu", "dead", "dead"] {
        bench.recovery.submit(unanswered(cluster));
    }
    sleep(MAX_SEARCH_TIME - seconds(1)).await;
    assert_eq!(bench.recovery.pending().total, 2);
    sleep(seconds(60)).await;
    assert_eq!(bench.counted(UnknownResult::NotFound), 1);
    assert_eq!(bench.counted(UnknownResult::Abandoned), 2);
    assert_eq!(bench.recovery.pending().total, 0);
}

#[tokio::test(start_paused = true)]
async fn a_backfill_attempt_is_counted_and_never_looked_for() {
    let bench = Bench::new(None);
    let backfill = SentAttempt {
        backfill: true,
        ..bench.allocated()
    };
    bench.recovery.submit(backfill.clone());
    bench.recovery.submit_recorded(backfill);
    sleep(WITHOUT_A_ROUTE).await;
    assert_eq!(bench.counted(UnknownResult::Exempt), 2);
    assert!(bench.lookups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_cluster_fills_only_its_own_share() {
    let bench = Bench::new(None);
    (0..MAX_PER_LANE + 7).for_each(|_| bench.recovery.submit(unanswered("dead")));
    assert_eq!(bench.counted(UnknownResult::Abandoned), 7);
    sleep(seconds(3)).await;
    assert_eq!(bench.lookups().len(), MAX_AT_ONCE);
    bench.recovery.submit(bench.allocated());
    sleep(seconds(1)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
    // The cluster's counts start again from zero when it is forgotten.
    bench.load_policies(&[&bench.eu]);
    sleep(WITHOUT_A_ROUTE + seconds(60)).await;
    assert_eq!(bench.counted(UnknownResult::Abandoned), MAX_PER_LANE);
}

#[tokio::test(start_paused = true)]
async fn many_dead_clusters_leave_room_for_a_working_one() {
    let bench = Bench::new(None);
    for cluster in ["a", "b", "c", "d", "e"] {
        (0..MAX_PER_LANE).for_each(|_| bench.recovery.submit(unanswered(cluster)));
    }
    bench.recovery.submit(bench.allocated());
    sleep(seconds(1)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_allocated_nothing_costs_few_lookups() {
    for (evidence, lookups, most) in [
        (Evidence::Error, 0, 3),
        (Evidence::Error, 2, 3),
        (Evidence::Interruption, 1, 3),
        (Evidence::Silence, 0, 10),
        (Evidence::Silence, 9, 10),
    ] {
        let bench = Bench::new(None);
        bench.recovery.submit(SentAttempt {
            evidence,
            lookups,
            ..unanswered("eu")
        });
        sleep(WITHOUT_A_ROUTE).await;
        assert_eq!(lookups + bench.lookups().len(), most);
        assert_eq!(bench.counted(UnknownResult::NotFound), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_debris_of_an_outage_does_not_delay_a_real_orphan() {
    for evidence in [Evidence::Error, Evidence::Silence] {
        let bench = Bench::new(None);
        bench.eu.state().lookup_fault = Some(Fault::Hang);
        (0..1500).for_each(|_| {
            bench.recovery.submit(SentAttempt {
                evidence,
                ..unanswered("eu")
            })
        });
        sleep(seconds(30)).await;
        assert!(bench.lookups().len() < 100);
        bench.eu.state().lookup_fault = None;
        bench.recovery.submit(bench.allocated());
        sleep(seconds(3)).await;
        assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn lookups_keep_to_the_rate() {
    let bench = Bench::new(None);
    (0..500).for_each(|_| bench.recovery.submit(bench.allocated()));
    sleep(seconds(12)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 500);
    assert!(shortest_gap(&bench) >= SPACING);
}

#[tokio::test(start_paused = true)]
async fn shutdown_makes_a_last_effort_and_counts_the_rest() {
    let (bench, late) = (Bench::new(None), unanswered("eu"));
    bench.recovery.submit(late.clone());
    bench.recovery.submit(unanswered("eu"));
    sleep(seconds(100)).await;
    bench.allocate_for(late.stamp);
    bench.recovery.submit(bench.allocated());
    bench.recovery.submit(unanswered("dead"));
    let began = Instant::now();
    bench.recovery.shut_down().await;
    assert_eq!(began.elapsed(), ms(900) + LAST_EFFORT);
    assert_eq!(bench.counted(UnknownResult::Orphaned), 2);
    assert_eq!(bench.counted(UnknownResult::NotFound), 1);
    assert_eq!(bench.counted(UnknownResult::Abandoned), 1);
}

#[tokio::test(start_paused = true)]
async fn a_living_replica_keeps_its_recovery_and_leaves_it_at_shutdown() {
    let store = shared_store();
    let (first, second) = (Bench::new(Some(&store)), Bench::new(Some(&store)));
    let only_second_finds = second.allocated();
    first.recovery.submit(only_second_finds.clone());
    sleep(seconds(100)).await;
    assert!(second.lookups().is_empty());
    first.recovery.shut_down().await;
    sleep(seconds(2)).await;
    assert!(
        UnknownResult::ALL
            .iter()
            .all(|result| first.counted(*result) == 0)
    );
    assert_eq!(second.labelled(), [only_second_finds.stamp]);
    assert!(!is_shared(&store, &only_second_finds).await);
}

#[tokio::test(start_paused = true)]
async fn a_replica_without_a_route_leaves_the_job_until_it_is_hopeless() {
    let store = shared_store();
    let (bench, job) = (Bench::new(Some(&store)), unanswered("elsewhere"));
    leave_attempt_behind(&store, &job).await;
    sleep(WITHOUT_A_ROUTE - seconds(1)).await;
    assert!(is_shared(&store, &job).await);
    sleep(seconds(3)).await;
    assert!(!is_shared(&store, &job).await);
    assert_eq!(bench.counted(UnknownResult::Abandoned), 1);
    assert!(bench.lookups().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_replica_gives_nothing_up_before_its_policies_have_loaded() {
    let store = shared_store();
    let bench = Bench::without_policies(Some(&store));
    leave_attempt_behind(&store, &bench.allocated()).await;
    sleep(WITHOUT_A_ROUTE * 2).await;
    bench.load_policies(&[&bench.eu]);
    sleep(seconds(3)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
}

#[tokio::test(start_paused = true)]
async fn records_of_a_newer_format_stay_and_hide_nothing() {
    let store = shared_store();
    for id in 0..1500 {
        leave_behind(&store, &id.to_string(), r#"{"format":2}"#).await;
    }
    sleep(seconds(1)).await;
    let bench = Bench::new(Some(&store));
    leave_attempt_behind(&store, &bench.allocated()).await;
    sleep(seconds(3)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
    let kept = store.read(Table::Recoveries, "0").await.unwrap().unwrap();
    assert_eq!(kept.body, r#"{"format":2}"#);
}

#[tokio::test(start_paused = true)]
async fn a_version_1_record_is_finished() {
    let store = shared_store();
    let fixture = include_str!("../fixtures/records-v1/recovery.json");
    let json: serde_json::Value = serde_json::from_str(fixture).unwrap();
    let id = json["attempt"]["stamp"].as_str().unwrap();
    let on_the_bench = fixture.replace("eu-1", "eu").replace("games", "default");
    leave_behind(&store, id, on_the_bench).await;
    let bench = Bench::new(Some(&store));
    bench.allocate_for(id.parse().unwrap());
    sleep(seconds(3)).await;
    assert_eq!(bench.counted(UnknownResult::Orphaned), 1);
}
