//! The worker on a paused clock, against scripted clusters.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allocgate_api::Server;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::queue::{MAX_AT_ONCE, MAX_PER_CLUSTER, SPACING};
use super::search::PATIENCE;
use super::*;
use crate::routing::Found;
use crate::store::{Memory, Write};

/// Clusters by name: `dead` fails slowly, and every other one answers in 300 ms.
#[derive(Default)]
pub struct Scripted {
    /// Servers that exist, by stamp.
    pub servers: Mutex<HashSet<Stamp>>,
    pub labelled: Mutex<Vec<Stamp>>,
    counts: Mutex<HashMap<String, usize>>,
    looks: Mutex<Vec<(Stamp, Instant)>>,
    down_until: Option<Instant>,
    routeless: bool,
    awaiting_policies: AtomicBool,
}

impl Scripted {
    pub fn counted(&self, result: UnknownResult) -> usize {
        self.counts
            .lock()
            .get(&format!("{result:?}"))
            .copied()
            .unwrap_or(0)
    }

    pub fn allocated(&self, cluster: &str) -> Doubt {
        let doubt = doubt(cluster);
        self.servers.lock().insert(doubt.stamp);
        doubt
    }

    pub fn recovery(self: &Arc<Self>, shared: Option<&Arc<Store>>) -> Arc<Recovery> {
        let gauge = IntGauge::new("pending", "pending").unwrap();
        Arc::new(Recovery::start(self.clone(), shared.cloned(), gauge))
    }
}

impl Clusters for Scripted {
    fn knows_any(&self) -> bool {
        !self.awaiting_policies.load(Relaxed)
    }

    fn knows(&self, _: &Place) -> bool {
        self.knows_any() && !self.routeless
    }

    fn label<'a>(&'a self, doubt: &'a Doubt) -> BoxFuture<'a, Found> {
        Box::pin(async move {
            self.looks.lock().push((doubt.stamp, Instant::now()));
            if doubt.place.cluster == "dead" || self.down_until > Some(Instant::now()) {
                sleep(seconds(15)).await;
                return Found::Failed("timed out".into());
            }
            sleep(Duration::from_millis(300)).await;
            if !self.servers.lock().remove(&doubt.stamp) {
                return Found::Miss;
            }
            self.labelled.lock().push(doubt.stamp);
            Found::Server(Server::from_message(&[]))
        })
    }

    fn count(&self, _: &str, result: UnknownResult) {
        *self.counts.lock().entry(format!("{result:?}")).or_default() += 1;
    }
}

pub fn doubt(cluster: &str) -> Doubt {
    let endpoints = vec![format!("{cluster}.example.com:443")];
    let place = Place {
        cluster: cluster.into(),
        namespace: "games".into(),
        endpoints,
    };
    Doubt {
        stamp: Stamp::new(),
        place,
        backfill: false,
        untracked: false,
        sent_at: SystemTime::now(),
        evidence: Evidence::Silence,
        lookups: 0,
        cleared: false,
        handle: None,
        backfilled: None,
        request_id: String::new(),
    }
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn setup() -> (Arc<Scripted>, Arc<Recovery>) {
    let clusters = Arc::new(Scripted::default());
    let recovery = clusters.recovery(None);
    (clusters, recovery)
}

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
    };
    store.write(write).await.unwrap();
}

async fn leave_doubt_behind(store: &Arc<Store>, doubt: &Doubt) {
    let (id, put) = Mirror::new(store.clone()).record(doubt);
    leave_behind(store, &id, put.body).await;
}

async fn is_shared(store: &Store, doubt: &Doubt) -> bool {
    store
        .read(Table::Recoveries, &doubt.stamp.to_string())
        .await
        .unwrap()
        .is_some()
}

#[tokio::test(start_paused = true)]
async fn a_server_allocated_a_minute_late_is_labelled_once() {
    let (clusters, recovery) = setup();
    let late = doubt("eu");
    recovery.submit(late.clone());
    recovery.submit(late.clone());
    sleep(seconds(70)).await;
    assert_eq!(recovery.pending().by_cluster["eu"], 1);
    clusters.servers.lock().insert(late.stamp);
    sleep(seconds(60)).await;
    assert_eq!(*clusters.labelled.lock(), [late.stamp]);
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
    assert!(recovery.pending().by_cluster.is_empty());
    let looks = clusters.looks.lock();
    assert!(looks.len() <= 10, "no backoff: {} lookups", looks.len());
    assert!(
        looks
            .windows(2)
            .all(|pair| pair[1].1 - pair[0].1 >= Duration::from_millis(300))
    );
}

#[tokio::test(start_paused = true)]
async fn the_search_outlasts_an_outage() {
    let down_until = Some(Instant::now() + seconds(480));
    let clusters = Arc::new(Scripted {
        down_until,
        ..Default::default()
    });
    clusters.recovery(None).submit(clusters.allocated("eu"));
    sleep(PATIENCE).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
}

#[tokio::test(start_paused = true)]
async fn giving_up_tells_a_missing_server_from_a_silent_cluster() {
    let (clusters, recovery) = setup();
    recovery.submit(doubt("eu"));
    recovery.submit(doubt("dead"));
    recovery.submit(doubt("dead"));
    sleep(PATIENCE - seconds(1)).await;
    assert_eq!(recovery.pending().total, 2);
    sleep(seconds(60)).await;
    assert_eq!(clusters.counted(UnknownResult::NotFound), 1);
    assert_eq!(clusters.counted(UnknownResult::Abandoned), 2);
    assert_eq!(recovery.pending().total, 0);
}

#[tokio::test(start_paused = true)]
async fn a_backfill_attempt_is_counted_and_never_looked_for() {
    let (clusters, recovery) = setup();
    let backfill = Doubt {
        backfill: true,
        ..clusters.allocated("eu")
    };
    recovery.submit(backfill.clone());
    recovery.submit_recorded(backfill);
    sleep(PATIENCE).await;
    assert_eq!(clusters.counted(UnknownResult::Exempt), 2);
    assert!(clusters.looks.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_dead_cluster_fills_only_its_own_share() {
    let (clusters, recovery) = setup();
    (0..MAX_PER_CLUSTER + 7).for_each(|_| recovery.submit(doubt("dead")));
    assert_eq!(clusters.counted(UnknownResult::Abandoned), 7);
    sleep(seconds(3)).await;
    assert_eq!(clusters.looks.lock().len(), MAX_AT_ONCE);
    recovery.submit(clusters.allocated("eu"));
    sleep(seconds(1)).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
    sleep(PATIENCE + seconds(60)).await;
    assert_eq!(
        clusters.counted(UnknownResult::Abandoned),
        MAX_PER_CLUSTER + 7
    );
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_allocated_nothing_costs_few_lookups() {
    for (evidence, in_the_call, most) in [
        (Evidence::Error, 0, 3),
        (Evidence::Error, 2, 3),
        (Evidence::Interruption, 1, 3),
        (Evidence::Silence, 0, 10),
        (Evidence::Silence, 9, 10),
    ] {
        let (clusters, recovery) = setup();
        recovery.submit(Doubt {
            evidence,
            lookups: in_the_call,
            ..doubt("eu")
        });
        sleep(PATIENCE).await;
        assert_eq!(in_the_call + clusters.looks.lock().len(), most);
        assert_eq!(clusters.counted(UnknownResult::NotFound), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_debris_of_an_outage_does_not_delay_a_real_orphan() {
    for evidence in [Evidence::Error, Evidence::Silence] {
        let clusters = Arc::new(Scripted {
            down_until: Some(Instant::now() + seconds(30)),
            ..Default::default()
        });
        let recovery = clusters.recovery(None);
        (0..1500).for_each(|_| {
            recovery.submit(Doubt {
                evidence,
                ..doubt("eu")
            })
        });
        sleep(seconds(30)).await;
        assert!(clusters.looks.lock().len() < 100);
        recovery.submit(clusters.allocated("eu"));
        sleep(seconds(3)).await;
        assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn lookups_keep_to_the_rate() {
    let (clusters, recovery) = setup();
    (0..500).for_each(|_| recovery.submit(clusters.allocated("eu")));
    sleep(seconds(12)).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 500);
    assert!(
        clusters
            .looks
            .lock()
            .windows(2)
            .all(|pair| pair[1].1 - pair[0].1 >= SPACING)
    );
}

#[tokio::test(start_paused = true)]
async fn shutdown_makes_a_last_effort_and_counts_the_rest() {
    let (clusters, recovery) = setup();
    let late = doubt("eu");
    recovery.submit(late.clone());
    recovery.submit(doubt("eu"));
    sleep(seconds(100)).await;
    clusters.servers.lock().insert(late.stamp);
    recovery.submit(clusters.allocated("eu"));
    recovery.submit(doubt("dead"));
    let began = Instant::now();
    recovery.shut_down(seconds(3)).await;
    assert_eq!(began.elapsed(), seconds(3));
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 2);
    assert_eq!(clusters.counted(UnknownResult::NotFound), 1);
    assert_eq!(clusters.counted(UnknownResult::Abandoned), 1);
}

#[tokio::test(start_paused = true)]
async fn a_living_replica_keeps_its_recovery_and_leaves_it_at_shutdown() {
    let store = shared_store();
    let (first, second) = (Arc::new(Scripted::default()), Arc::new(Scripted::default()));
    let (recovery, _other) = (first.recovery(Some(&store)), second.recovery(Some(&store)));
    let only_second_finds = second.allocated("eu");
    recovery.submit(only_second_finds.clone());
    sleep(seconds(100)).await;
    assert!(second.looks.lock().is_empty());
    recovery.shut_down(seconds(3)).await;
    sleep(seconds(2)).await;
    assert!(first.counts.lock().is_empty());
    assert_eq!(*second.labelled.lock(), [only_second_finds.stamp]);
    assert!(!is_shared(&store, &only_second_finds).await);
}

#[tokio::test(start_paused = true)]
async fn a_replica_without_a_route_leaves_the_job_until_it_is_hopeless() {
    let store = shared_store();
    let routeless = Arc::new(Scripted {
        routeless: true,
        ..Default::default()
    });
    let _recovery = routeless.recovery(Some(&store));
    let job = doubt("eu");
    leave_doubt_behind(&store, &job).await;
    sleep(PATIENCE - seconds(1)).await;
    assert!(is_shared(&store, &job).await);
    sleep(seconds(3)).await;
    assert!(!is_shared(&store, &job).await);
    assert_eq!(routeless.counted(UnknownResult::Abandoned), 1);
    assert!(routeless.looks.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_replica_gives_nothing_up_before_its_policies_have_loaded() {
    let (store, clusters) = (shared_store(), Arc::new(Scripted::default()));
    clusters.awaiting_policies.store(true, Relaxed);
    leave_doubt_behind(&store, &clusters.allocated("eu")).await;
    let _recovery = clusters.recovery(Some(&store));
    sleep(PATIENCE * 2).await;
    clusters.awaiting_policies.store(false, Relaxed);
    sleep(seconds(3)).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
}

#[tokio::test(start_paused = true)]
async fn records_of_a_newer_format_stay_and_hide_nothing() {
    let (store, clusters) = (shared_store(), Arc::new(Scripted::default()));
    for id in 0..1500 {
        leave_behind(&store, &id.to_string(), r#"{"format":2}"#).await;
    }
    sleep(seconds(1)).await;
    leave_doubt_behind(&store, &clusters.allocated("eu")).await;
    let _recovery = clusters.recovery(Some(&store));
    sleep(seconds(3)).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
    let kept = store.read(Table::Recoveries, "0").await.unwrap().unwrap();
    assert_eq!(kept.body, r#"{"format":2}"#);
}

#[tokio::test(start_paused = true)]
async fn a_version_1_record_is_finished() {
    let (store, clusters) = (shared_store(), Arc::new(Scripted::default()));
    let fixture = include_str!("../fixtures/records-v1/recovery.json");
    let json: serde_json::Value = serde_json::from_str(fixture).unwrap();
    let id = json["attempt"]["stamp"].as_str().unwrap();
    clusters.servers.lock().insert(id.parse().unwrap());
    leave_behind(&store, id, fixture).await;
    let _recovery = clusters.recovery(Some(&store));
    sleep(seconds(3)).await;
    assert_eq!(clusters.counted(UnknownResult::Orphaned), 1);
}
