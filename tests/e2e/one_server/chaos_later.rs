//! The rest of the chaos test's story: matches are played, joined, declined and ended under the
//! same faults, and then the reaper's rule is applied.

use std::{collections::HashSet, time::Instant};

use allocgate_kubernetes::reap::rule::{History, Phase, Players, Rule, Sighting, Verdict};
use futures_util::{StreamExt, stream};

use super::*;

pub const PLAYERS: &str = "players";
const GRACE: Duration = Duration::from_secs(120);

/// What became of the servers that one caller dealt with.
#[derive(Default)]
struct Fate {
    played: Option<String>,
    declined: Option<String>,
    released_late: bool,
}

async fn story(
    clusters: &[Cluster],
    gateways: &[Gateway],
    (name, handle): (&String, &String),
    mut random: fastrand::Rng,
) -> Fate {
    let kind = random.u8(..5);
    let mut call = || gateways[random.usize(..gateways.len())].call();
    let home = |name: &str| {
        clusters
            .iter()
            .find(|cluster| name.starts_with(&cluster.name))
            .unwrap()
    };
    let is_sure =
        |reply: &Reply| reply.code != Code::Unavailable && reply.code != Code::DeadlineExceeded;
    // Only this server has the label, so the next caller is sure to reuse it.
    let this_one = |state| json!([{"gameServerState": state, "matchLabels": {"name": name}}]);
    home(name).edit_server(name, |server| {
        drop(server.labels.insert("name".into(), name.clone()))
    });
    let next = match kind {
        0 => {
            let reply = release(call(), handle, Via::Tonic).await;
            let declined = is_sure(&reply).then(|| name.clone());
            return Fate {
                declined,
                ..Fate::default()
            };
        }
        1 => find(call(), handle, Via::Tonic).await,
        2 => call().header(HANDLE, handle).grpc().await,
        3 => {
            call()
                .field("gameServerSelectors", this_one("ALLOCATED"))
                .grpc()
                .await
        }
        _ => {
            home(name).return_to_ready(name);
            call()
                .field("gameServerSelectors", this_one("READY"))
                .grpc()
                .await
        }
    };
    assert_ne!(next.code, Code::NotFound, "{name} is live");
    if !next.is_allocated() {
        return Fate::default();
    }
    assert_eq!(next.server(), name);
    home(name).set_players(name, PLAYERS, 2);
    let released_late = kind > 1;
    if released_late {
        release(call(), handle, Via::Tonic).await;
    }
    Fate {
        played: Some(name.clone()),
        declined: None,
        released_late,
    }
}

/// `handed` gives each server's name and handle. The gateways are not those that allocated them.
pub async fn live_and_reap<'a>(
    clusters: &[Cluster],
    gateways: &[Gateway],
    handed: impl Iterator<Item = (&'a String, &'a String)>,
    mut random: fastrand::Rng,
) {
    let stories =
        stream::iter(handed).map(|server| story(clusters, gateways, server, random.fork()));
    let fates: Vec<_> = stories.buffer_unordered(64).collect().await;
    clusters.iter().for_each(|cluster| cluster.heal());
    let allocated = || clusters.iter().flat_map(|cluster| cluster.allocated());
    let played: HashSet<_> = fates
        .iter()
        .filter_map(|fate| fate.played.clone())
        .collect();
    let declined: HashSet<_> = fates
        .iter()
        .filter_map(|fate| fate.declined.clone())
        .collect();
    let labelled = || HashSet::from_iter(clusters.iter().flat_map(orphans));
    eventually("every release to be carried out", async || {
        declined.is_subset(&labelled())
    })
    .await;
    futures_util::future::join_all(gateways.iter().map(stop)).await;
    assert!(
        played.is_disjoint(&labelled()),
        "a release labelled another's match"
    );

    let (rule, now) = (
        Rule {
            grace: GRACE,
            unjoined_after: Some(GRACE),
        },
        Instant::now(),
    );
    let mut reaped = [0; 2];
    for cluster in clusters {
        for server in cluster.allocated() {
            let sighting = Sighting {
                phase: Phase::Allocated,
                label: server.label(ATTEMPT_LABEL).expect("a stamp").into(),
                generation: 1,
                players: Some(Players {
                    total: server.counters[PLAYERS].count as u64,
                    ..Players::default()
                }),
                ..Sighting::default()
            };
            let history = History::after(None, sighting, now);
            if let Verdict::Delete(reason) = rule.verdict(&history, true, now, now + GRACE) {
                cluster.delete_server(&server.name);
                reaped[reason as usize] += 1;
            }
        }
    }
    assert_eq!(
        HashSet::from_iter(allocated().map(|server| server.name)),
        played
    );
    let late = fates.iter().filter(|fate| fate.released_late).count();
    assert!(
        late > 0 && !declined.is_empty(),
        "the stories did not happen"
    );
    println!(
        "then {} played ({late} despite a late release), {} declined; reaped {} orphaned and {} unjoined",
        played.len(),
        declined.len(),
        reaped[0],
        reaped[1],
    );
}
