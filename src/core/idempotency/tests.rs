//! The key logic on a paused clock. Redis itself is tested end to end.

use std::collections::HashSet;

use bytes::Bytes;
use prometheus::Registry;
use tokio::time::{Instant, sleep};

use std::sync::Arc;

use allocgate_api::Stamp;
use allocgate_telemetry::UnknownResult;

use super::keys::{MAX_KEY_BYTES, hash};
use super::ledger::LEASE;
use super::record::{MAX_IN_DOUBT, Record};
use super::*;
use crate::lookup::SentAttempt;
use crate::simulation::{Bench, seconds, unanswered};
use crate::store::Store;
use crate::store::{Memory, Put, Table, Write, format};

const TTL: Duration = Duration::from_secs(60);
const FIXTURE: &str = include_str!("../fixtures/records-v1/key.json");

struct Rig {
    keys: Keys,
    store: Arc<Store>,
    clusters: Bench,
}

impl Rig {
    fn new() -> Self {
        Self::on(Memory::default())
    }

    fn on(memory: Memory) -> Self {
        let (store, clusters) = (Arc::new(Store::Memory(memory)), Bench::new(None));
        let settings = Settings {
            ttl: TTL,
            orphan_after: TTL,
            fail_open: false,
        };
        let keys = Keys::start(
            store.clone(),
            clusters.recovery.clone(),
            &settings,
            &Registry::new(),
        );
        Self {
            keys: keys.unwrap(),
            store,
            clusters,
        }
    }

    async fn begin(&self, key: &str) -> Result<Begin, KeyError> {
        self.keys
            .begin(
                "caller",
                key.as_bytes(),
                b"request",
                Instant::now() + seconds(30),
                || false,
            )
            .await
    }

    async fn claim(&self, key: &str) -> Claim {
        match self.begin(key).await {
            Ok(Begin::Claimed(claim)) => claim,
            other => panic!("not claimed: {:?}", other.err()),
        }
    }

    async fn replay(&self, key: &str) -> Answer {
        match self.begin(key).await {
            Ok(Begin::Replay(answer)) => answer,
            other => panic!("not replayed: {:?}", other.err()),
        }
    }

    /// Sends an attempt that allocates.
    async fn allocate(&self, claim: &Claim) -> Answer {
        let attempt = self.clusters.allocated();
        claim.sending(attempt.clone()).await.unwrap();
        answer_to(attempt)
    }

    /// Changes a key's record behind its owner's back.
    async fn overwrite(&self, key: &str, change: impl FnOnce(Option<Bytes>) -> Option<Put>) {
        let id = &hash(&[b"caller", key.as_bytes()]);
        let current = self.store.read(Table::Keys, id).await.unwrap();
        let expected = current.as_ref().map(|stored| &stored.revision);
        let put = change(current.as_ref().map(|stored| stored.body.clone()));
        let write = Write {
            table: Table::Keys,
            id,
            expected,
            put,
            recoveries: vec![],
            may_overfill: false,
        };
        self.store.write(write).await.unwrap();
    }

    /// As if the owner had been unable to renew, and the sweeper had come by.
    async fn end_lease(&self, key: &str) {
        self.overwrite(key, |body| {
            let mut record: Record = format::decode(&body?)?;
            record.owner = None;
            Some(Put {
                body: format::encode(&record),
                due_in: TTL,
            })
        })
        .await;
    }

    async fn labelled_in_the_end(&self) -> HashSet<Stamp> {
        sleep(TTL + LEASE + seconds(30)).await;
        self.clusters.labelled().into_iter().collect()
    }
}

fn answer_to(attempt: SentAttempt) -> Answer {
    Answer {
        message: attempt.stamp.to_string().into(),
        cluster: "eu".into(),
        attempt: Some(attempt),
        namespace: None,
    }
}

fn stamp(answer: &Answer) -> Stamp {
    answer.attempt.as_ref().unwrap().stamp
}

async fn deliver(claim: Claim, answer: &Answer) {
    claim.hand_over(answer).await.unwrap();
    claim.finish(None).await;
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_waits_past_many_leases_and_gets_the_same_answer() {
    let rig = Rig::new();
    let claim = rig.claim("k").await;
    let lost = rig.allocate(&claim).await;
    let answer = rig.allocate(&claim).await;
    let first = async {
        sleep(LEASE * 5).await;
        deliver(claim, &answer).await;
    };
    assert_eq!(tokio::join!(first, rig.replay("k")).1, answer);
    assert_eq!(rig.labelled_in_the_end().await, [stamp(&lost)].into());
    assert!(
        rig.claim("k").await.stored().is_none(),
        "the key should have expired"
    );
}

#[tokio::test(start_paused = true)]
async fn a_hand_over_is_not_replayed_while_its_owner_can_take_it_back() {
    let rig = Rig::new();
    let claim = rig.claim("k").await;
    let answer = rig.allocate(&claim).await;
    claim.hand_over(&answer).await.unwrap();
    assert_eq!(rig.begin("k").await.err(), Some(KeyError::StillRunning));
    claim.finish(Some(answer.clone())).await;
    assert_eq!(rig.labelled_in_the_end().await, [stamp(&answer)].into());
}

#[tokio::test(start_paused = true)]
async fn a_stale_owner_can_neither_hand_over_nor_undo_a_hand_over() {
    let rig = Rig::new();
    let stale = rig.claim("k").await;
    let answer = rig.allocate(&stale).await;
    rig.end_lease("k").await;
    let retry = rig.claim("k").await;
    assert_eq!(retry.earlier(), [answer.attempt.clone().unwrap()]);
    deliver(retry, &answer).await;
    assert_eq!(stale.hand_over(&answer).await, Err(KeyError::StoreDown));
    stale.finish(Some(answer.clone())).await;
    assert_eq!(rig.replay("k").await, answer);
    assert!(rig.labelled_in_the_end().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_is_given_up_is_labelled_only_once_it_has_left_the_record() {
    for is_stale in [false, true] {
        let rig = Rig::new();
        let claim = rig.claim("k").await;
        let answer = rig.allocate(&claim).await;
        claim.update(Update::PassToRecovery(answer.attempt.clone().unwrap()));
        if is_stale {
            rig.end_lease("k").await;
            deliver(rig.claim("k").await, &answer).await;
        }
        assert_eq!(claim.sending(unanswered("eu")).await.is_err(), is_stale);
        sleep(seconds(2)).await;
        assert_eq!(rig.clusters.labelled().is_empty(), is_stale);
        claim.finish(None).await;
        assert_eq!(rig.labelled_in_the_end().await.is_empty(), is_stale);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_definite_failure_frees_the_key() {
    let rig = Rig::new();
    let other_request = || {
        rig.keys.begin(
            "caller",
            b"k",
            b"other",
            Instant::now() + seconds(1),
            || false,
        )
    };
    let (claim, attempt) = (rig.claim("k").await, unanswered("eu"));
    claim.sending(attempt.clone()).await.unwrap();
    claim.finish(None).await;
    assert_eq!(other_request().await.err(), Some(KeyError::OtherRequest));
    let claim = rig.claim("k").await;
    claim.update(Update::AllocatedNothing(attempt.stamp));
    claim.finish(None).await;
    assert!(matches!(other_request().await, Ok(Begin::Claimed(_))));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_the_store_lost_is_never_handed_over() {
    let rig = Rig::new();
    let claim = rig.claim("k").await;
    let answer = rig.allocate(&claim).await;
    rig.overwrite("k", |_| None).await;
    assert_eq!(claim.hand_over(&answer).await, Err(KeyError::StoreDown));
    claim.finish(Some(answer.clone())).await;
    assert_eq!(rig.labelled_in_the_end().await, [stamp(&answer)].into());
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_slept_through_its_keys_whole_life_labels_nothing() {
    let rig = Rig::new();
    let claim = rig.claim("k").await;
    let answer = rig.allocate(&claim).await;
    rig.overwrite("k", |_| None).await;
    tokio::time::advance(TTL * 2).await;
    claim.finish(Some(answer)).await;
    assert!(rig.labelled_in_the_end().await.is_empty());
    assert_eq!(rig.clusters.counted(UnknownResult::Abandoned), 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_store_still_learns_that_a_match_has_ended() {
    let (rig, began_by) = (Rig::on(Memory::with_limits(1, 100_000)), Stamp::new());
    let answer = answer_to(SentAttempt {
        backfilled: Some(began_by),
        ..unanswered("eu")
    });
    deliver(rig.claim("k").await, &answer).await;
    assert_eq!(rig.replay("k").await, answer);
    assert_eq!(rig.begin("other").await.err(), Some(KeyError::Full));
    rig.keys.note_match_ended(began_by).await;
    assert_eq!(rig.begin("k").await.err(), Some(KeyError::Full));
}

#[tokio::test(start_paused = true)]
async fn a_backfill_of_a_match_that_had_been_called_ended_is_replayed_until_the_next_end() {
    let (rig, began_by) = (Rig::new(), Stamp::new());
    let backfill = || {
        answer_to(SentAttempt {
            backfill: true,
            backfilled: Some(began_by),
            ..unanswered("eu")
        })
    };
    deliver(rig.claim("before").await, &backfill()).await;
    for key in ["after", "after the next end"] {
        sleep(seconds(1)).await;
        rig.keys.note_match_ended(began_by).await;
        sleep(seconds(1)).await;
        let answer = backfill();
        deliver(rig.claim(key).await, &answer).await;
        assert_eq!(rig.replay(key).await, answer);
    }
    rig.claim("before").await;
    rig.claim("after").await;
}

#[tokio::test(start_paused = true)]
async fn length_count_memory_and_attempts_in_doubt_are_bounded() {
    let rig = Rig::on(Memory::with_limits(2, 100_000));
    for bad in [String::new(), "k".repeat(MAX_KEY_BYTES + 1)] {
        assert!(matches!(rig.begin(&bad).await, Err(KeyError::Invalid(_))));
    }
    let longest = "k".repeat(MAX_KEY_BYTES);
    let (first, second) = (rig.claim(&longest).await, rig.claim("second").await);
    assert_eq!(rig.begin("third").await.err(), Some(KeyError::Full));
    second.finish(None).await;

    for _ in 0..MAX_IN_DOUBT + 3 {
        rig.allocate(&first).await;
    }
    first.finish(None).await;
    let first = rig.claim(&longest).await;
    assert_eq!(first.earlier().len(), MAX_IN_DOUBT);
    sleep(seconds(2)).await;
    assert_eq!(rig.clusters.counted(UnknownResult::Orphaned), 3);

    let large = Answer {
        message: vec![0; 100_000].into(),
        ..answer_to(unanswered("eu"))
    };
    deliver(first, &large).await;
    assert_eq!(rig.begin("third").await.err(), Some(KeyError::Full));
    assert_eq!(rig.replay(&longest).await, large);
    sleep(TTL + seconds(1)).await;
    rig.claim("third").await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_gives_up_what_memory_never_handed_over() {
    let rig = Rig::new();
    let (kept, handed) = (rig.claim("kept").await, rig.claim("handed").await);
    let (undelivered, delivered) = (rig.allocate(&kept).await, rig.allocate(&handed).await);
    kept.finish(Some(undelivered.clone())).await;
    deliver(handed, &delivered).await;
    rig.keys.shut_down();
    sleep(seconds(2)).await;
    assert_eq!(rig.clusters.labelled(), [stamp(&undelivered)]);
}

#[tokio::test(start_paused = true)]
async fn a_version_1_record_is_read_and_written_back_unchanged() {
    let record: Record = format::decode(FIXTURE.as_bytes()).unwrap();
    let json = |bytes: &[u8]| serde_json::from_slice::<serde_json::Value>(bytes).unwrap();
    assert_eq!(json(&format::encode(&record)), json(FIXTURE.as_bytes()));
    // Another hash would make every running key a stranger to the next version.
    assert_eq!(record.request, hash(&[b"request"]));

    let rig = Rig::new();
    rig.overwrite("k", |_| {
        Some(Put {
            body: FIXTURE.into(),
            due_in: LEASE,
        })
    })
    .await;
    assert_eq!(rig.replay("k").await.message, &b"\x0a\x06game-1"[..]);
    assert_eq!(
        rig.clusters.counted(UnknownResult::Abandoned),
        1,
        "its attempt in doubt may have been handed over"
    );
}

#[tokio::test(start_paused = true)]
async fn a_record_of_a_newer_format_is_left_alone() {
    let rig = Rig::new();
    let newer = FIXTURE.replace(r#""format": 1"#, r#""format": 2"#);
    rig.overwrite("k", |_| {
        Some(Put {
            body: newer.clone().into(),
            due_in: LEASE,
        })
    })
    .await;
    sleep(TTL * 2).await;
    assert_eq!(rig.begin("k").await.err(), Some(KeyError::StoreDown));
    rig.overwrite("k", |body| {
        assert_eq!(body.unwrap(), newer);
        None
    })
    .await;
}

/// Calls on one key that succeed, hang up, crash and lose their lease, in a seeded order.
#[tokio::test(start_paused = true)]
async fn whatever_the_order_a_handed_server_is_unlabelled_and_the_rest_are_labelled() {
    for seed in 0..100 {
        let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(seed));
        let (mut allocated, mut handed, mut marked) =
            (HashSet::new(), HashSet::new(), HashSet::new());
        let mut stale: Vec<(Claim, Answer)> = Vec::new();
        for _ in 0..12 {
            sleep([Duration::ZERO, seconds(1), TTL + seconds(7)][random.usize(..3)]).await;
            if random.bool()
                && let Some((claim, answer)) = stale.pop()
            {
                assert!(claim.hand_over(&answer).await.is_err(), "seed {seed}");
                claim.finish(Some(answer)).await;
            }
            let claim = match rig.begin("k").await.unwrap() {
                Begin::Claimed(claim) => claim,
                Begin::Replay(answer) => {
                    handed.insert(stamp(&answer));
                    continue;
                }
                Begin::Unguarded => unreachable!(),
            };
            let found = claim
                .earlier()
                .first()
                .filter(|_| random.bool())
                .cloned()
                .map(answer_to);
            let answer = match claim.stored().cloned().or(found) {
                Some(answer) => answer,
                None => rig.allocate(&claim).await,
            };
            allocated.insert(stamp(&answer));
            match random.u8(..7) {
                0 => {
                    handed.insert(stamp(&answer));
                    deliver(claim, &answer).await;
                }
                1 => claim.finish(None).await,
                2 => claim.finish(Some(answer)).await,
                3 => {
                    claim.hand_over(&answer).await.unwrap();
                    claim.finish(Some(answer)).await;
                }
                4 => {
                    claim.hand_over(&answer).await.unwrap();
                    marked.insert(stamp(&answer));
                }
                5 => {
                    rig.end_lease("k").await;
                    stale.push((claim, answer));
                }
                _ => drop(claim),
            }
        }
        let labelled = rig.labelled_in_the_end().await;
        assert_eq!(labelled, &(&allocated - &handed) - &marked, "seed {seed}");
        rig.keys.shut_down();
    }
}

#[tokio::test(start_paused = true)]
async fn cancelling_stops_the_owner_and_its_duplicates_but_not_the_next_call() {
    let (rig, id) = (Rig::new(), key_id("caller", b"k").unwrap());
    let running = rig.claim("k").await;
    let doomed = rig.allocate(&running).await;
    let cancel = async {
        sleep(seconds(1)).await;
        assert_eq!(rig.keys.cancel(&id).await, Ok(Held::Attempts));
        rig.claim("k").await
    };
    let (duplicate, next) = tokio::join!(rig.begin("k"), cancel);
    assert_eq!(duplicate.err(), Some(KeyError::Released));
    let wanted = rig.allocate(&next).await;
    deliver(next, &wanted).await;
    assert_eq!(running.hand_over(&doomed).await, Err(KeyError::Released));
    running.finish(Some(doomed.clone())).await;

    let deadline = Instant::now() + seconds(1);
    rig.keys
        .forget(&id, stamp(&doomed), deadline)
        .await
        .unwrap();
    assert_eq!(
        rig.keys.cancel(&id).await,
        Ok(Held::Server(wanted.clone().into()))
    );
    assert_eq!(
        rig.replay("k").await,
        wanted,
        "neither touches another server"
    );
    assert_eq!(rig.labelled_in_the_end().await, [stamp(&doomed)].into());
    assert!(rig.store.read(Table::Keys, &id).await.unwrap().is_none());
}
