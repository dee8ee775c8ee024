//! What holds on every run of the simulation, judged by the clusters' own record.

use std::collections::{BTreeSet, HashMap};

use allocgate_api::Failure;

use super::{
    Call, Change, Fault, Request, Run, Scenario, Speed, Then, cluster::SEATS,
    scenario::WATCH_INTERVAL,
};

/// How long an attempt that failed can keep its call or its key from that cluster, in milliseconds.
const IN_DOUBT_FOR: u64 = 15_000;
/// The longest time between two lookups of a call that is looking for a lost server.
const LOOKUP_INTERVAL: u64 = 3000;

pub fn check(scenario: &Scenario, run: &Run, seed: u64) {
    let mut made = vec![Vec::new(); run.calls.len()];
    for (cluster, request) in run.attempts() {
        made[request.call.unwrap()].push((cluster, request));
    }
    for (call, made) in run.calls.iter().zip(&made) {
        let context = || {
            format!(
                "seed {seed}: {call:?} made {made:?} in {:?}",
                scenario.changes
            )
        };
        let is_in_time = |(at, _): &(u64, _)| *at <= call.arrived + call.caller.deadline;
        assert!(
            call.reply.as_ref().is_some_and(is_in_time),
            "no reply by the deadline: {}",
            context()
        );
        attempts_keep_to_the_rules(scenario, run, call, made, context);
        if call.then.is_none()
            && call.failed_with(Failure::NoServer)
            && call.caller.headers.is_empty()
        {
            no_working_cluster_had_a_server(scenario, run, call, context);
            its_key_had_no_server(scenario, run, call, context);
        }
    }
    lookups_are_few(scenario, run, seed);
    each_server_has_one_owner(scenario, run, seed);
    each_key_has_one_server(scenario, run, seed);
    later_calls_are_told_the_truth(scenario, run, seed);
}

fn has(scenario: &Scenario, is_wanted: impl Fn(Change) -> bool) -> bool {
    scenario
        .changes
        .iter()
        .any(|(.., change)| is_wanted(*change))
}

/// When this edit was made to a policy that leads to the cluster, at that time or another.
fn edits(scenario: &Scenario, cluster: usize, edit: Change) -> impl Iterator<Item = u64> {
    let made_to = move |policy: usize, wanted: Change| {
        let changes = scenario.changes.iter();
        changes.filter(move |(_, index, change)| (*index, *change) == (policy, wanted))
    };
    let leads_there = move |policy: &usize| {
        *policy == cluster || made_to(*policy, Change::Repoint(cluster)).count() > 0
    };
    let policies = (0..scenario.policies.len()).filter(leads_there);
    policies.flat_map(move |policy| made_to(policy, edit).map(|(at, ..)| *at))
}

fn is_renamed(scenario: &Scenario, cluster: usize) -> bool {
    edits(scenario, cluster, Change::Rename).count() > 0
}

/// Whether edits may have left a replica that has restarted with no route to the cluster's servers.
fn may_lose_its_route(scenario: &Scenario, cluster: usize) -> bool {
    let is_repointed = scenario.changes.iter().any(|&(_, policy, change)| {
        matches!(change, Change::Repoint(to) if policy == cluster || to == cluster)
    });
    let has_new_endpoint = edits(scenario, cluster, Change::NewEndpoint).count() > 0;
    scenario.retention.is_zero()
        && (is_repointed || is_renamed(scenario, cluster) && has_new_endpoint)
}

/// A cluster's count of abandoned servers goes with its name.
fn loses_its_metrics(scenario: &Scenario, cluster: usize) -> bool {
    scenario.retention.is_zero() && is_renamed(scenario, cluster)
}

fn loses_the_answer(request: &Request) -> bool {
    matches!(
        request.fault,
        Some(Fault::Hang | Fault::LoseAnswer | Fault::Reset(_) | Fault::Internal)
    )
}

/// A gateway knows a cluster's pace by its name, for a minute from its last answer. The record does
/// not say which replica got an answer, so with several only the first minute counts.
fn pace_is_known(scenario: &Scenario, run: &Run, cluster: usize, at: u64) -> bool {
    let has_new_name = [Change::Rename, Change::Repoint(cluster)]
        .into_iter()
        .any(|edit| edits(scenario, cluster, edit).any(|made| made <= at));
    let attempts = run.clusters[cluster].requests.iter();
    let answered = attempts.filter(|it| !it.is_lookup && it.fault.is_none());
    let last_answer = answered
        .filter_map(|it| it.answered_at)
        .filter(|it| *it <= at)
        .max()
        .filter(|_| scenario.replicas.is_none());
    !has_new_name && at < last_answer.unwrap_or(0) + 60_000
}

fn attempts_keep_to_the_rules(
    scenario: &Scenario,
    run: &Run,
    call: &Call,
    made: &[(usize, &Request)],
    context: impl Fn() -> String,
) {
    for (nth, (cluster, request)) in made.iter().enumerate() {
        assert!(
            request.at <= call.replied_at(),
            "sent after the reply: {}",
            context()
        );
        if let (1.., Speed::Steady(takes)) = (nth, scenario.speeds[*cluster])
            && pace_is_known(scenario, run, *cluster, request.at)
        {
            let deadline = call.arrived + call.caller.deadline;
            assert!(
                request.at + takes <= deadline,
                "sent too late: {}",
                context()
            );
        }
        let mut later = made[nth + 1..].iter();
        if loses_the_answer(request) && (scenario.rules.fail_on_unknown || call.then.is_some()) {
            assert!(later.next().is_none(), "failed over: {}", context());
        } else if loses_the_answer(request)
            && let Some((_, again)) = later.find(|(next, _)| next == cluster)
        {
            let has_aged_out = call.caller.wait.is_some() && again.at >= request.at + 3000;
            // To the gateway, a second name that leads there is another cluster.
            let has_a_second_name = scenario.changes.iter().any(|&(at, policy, change)| {
                change == Change::Repoint(*cluster) && policy != *cluster && at <= again.at
            }) || edits(scenario, *cluster, Change::Rename)
                .any(|at| (call.arrived..=again.at).contains(&at));
            assert!(
                has_aged_out || has_a_second_name,
                "asked again while in doubt: {}",
                context()
            );
        }
    }
}

/// Nobody is told "no server" while a working cluster has had one for the whole call or, for a
/// waiting call, for its last few seconds.
fn no_working_cluster_had_a_server(
    scenario: &Scenario,
    run: &Run,
    call: &Call,
    context: impl Fn() -> String,
) {
    // A queue's word may be two batches old, and each cluster may keep the call for three.
    let (replied, round) = (call.replied_at(), 2200 + 1600 * run.clusters.len() as u64);
    // A duplicate shares the answer of the call that it waited behind.
    let with_its_key = run
        .allocations()
        .filter(|other| call.caller.key.is_some() && other.caller.key == call.caller.key);
    let arrived = with_its_key
        .map(|other| other.arrived)
        .fold(call.arrived, u64::min);
    let since = call
        .caller
        .wait
        .map_or(arrived, |_| replied.saturating_sub(round));
    for (index, cluster) in run.clusters.iter().enumerate() {
        let at_first = cluster.ready.iter().rfind(|(at, _)| *at < since);
        let later = cluster
            .ready
            .iter()
            .filter(|(at, _)| (since..=replied).contains(at));
        let had_one = at_first.is_some()
            && at_first
                .into_iter()
                .chain(later)
                .all(|(_, ready)| *ready > 0);

        let keeps_it_away = |request: &Request| {
            let by = request.call.map(|other| &run.calls[other]);
            let is_its_own = by.is_some_and(|other| {
                other.by == call.by
                    || other.caller.key.is_some() && other.caller.key == call.caller.key
            });
            // A cluster that has called the request invalid is not asked again.
            let still_matters = || {
                request.at + IN_DOUBT_FOR >= since
                    || request.fault == Some(Fault::Invalid)
                    || lookups_failed(&cluster.requests, request, since)
            };
            request.fault.is_some() && is_its_own && still_matters()
        };
        let is_excused = call.caller.game.is_some()
            || cluster.requests.iter().any(keeps_it_away)
            || call.caller.wait.is_some()
                && was_jammed(scenario, index, &cluster.requests, replied)
            || was_out_of_use(scenario, index, since, replied)
            || cluster.shunned_at.iter().any(|at| {
                (since.saturating_sub(WATCH_INTERVAL)..=replied + WATCH_INTERVAL).contains(at)
            });
        assert!(
            !had_one || is_excused,
            "cluster {index} had a server: {}; it got {:?}",
            context(),
            cluster.requests
        );
    }
}

/// A keyed call does not wait to its end for nothing while one of its key's attempts has a server.
fn its_key_had_no_server(
    scenario: &Scenario,
    run: &Run,
    call: &Call,
    context: impl Fn() -> String,
) {
    let (key, replied) = (call.caller.key(call.by), call.replied_at());
    let since = replied.saturating_sub(2 * LOOKUP_INTERVAL);
    // A backfill's server can be hidden, and one that cut the party is of no use.
    let can_be_found = scenario.rules.stamped
        && !scenario.callers.iter().any(|caller| caller.backfills)
        && call.party.len() <= SEATS
        && !has(scenario, |change| {
            matches!(change, Change::WipeStore | Change::MaxInFlight(Some(..=1)))
        });
    if key.is_none() || since < call.arrived || !can_be_found {
        return;
    }
    for (index, attempt) in run.attempts() {
        let by = &run.calls[attempt.call.unwrap()];
        let had_one =
            by.caller.key(by.by) == key && attempt.allocated_at.is_some_and(|at| at < since);
        assert!(
            !had_one
                || lookups_failed(&run.clusters[index].requests, attempt, since)
                || was_out_of_use(scenario, index, since, replied),
            "{attempt:?} had a server: {}",
            context()
        );
    }
}

/// Whether a lookup for this attempt's server failed at about the given time, or later.
fn lookups_failed(requests: &[Request], attempt: &Request, since: u64) -> bool {
    requests.iter().any(|lookup| {
        (lookup.is_lookup && !lookup.labels && lookup.stamp == attempt.stamp)
            && lookup.fault.is_some()
            && lookup.at + LOOKUP_INTERVAL >= since
    })
}

/// Whether a hung request may have held the cluster's only in-flight permit, so that no queue could
/// poll it.
fn was_jammed(scenario: &Scenario, cluster: usize, requests: &[Request], at: u64) -> bool {
    let is_limit = |(_, index, change): &(u64, usize, Change)| {
        *index == cluster && matches!(change, Change::MaxInFlight(Some(..=1)))
    };
    let is_hung = |request: &Request| {
        request.answered_at.is_none()
            && request.fault.is_some()
            && (request.at..request.at + 11_000).contains(&at)
    };
    scenario.changes.iter().any(is_limit) && requests.iter().any(is_hung)
}

/// Whether the cluster was drained, down, failing or allowed no request at any time between the two.
fn was_out_of_use(scenario: &Scenario, cluster: usize, since: u64, until: u64) -> bool {
    let mut changes = Vec::from_iter(
        scenario
            .changes
            .iter()
            .filter(|(at, index, _)| *index == cluster && *at <= until),
    );
    changes.sort_by_key(|(at, ..)| *at);
    let mut troubles = [false; 5];
    for (at, _, change) in changes {
        if *at >= since && troubles.contains(&true) {
            return true;
        }
        match change {
            Change::Drain(is_so) => troubles[0] = *is_so,
            Change::Down(is_so) => troubles[1] = *is_so,
            Change::Fail(fault) => troubles[2] = fault.is_some(),
            Change::Repoint(_) | Change::EndMatches => troubles[3] = true,
            Change::MaxInFlight(limit) => troubles[4] = *limit == Some(0),
            _ => {}
        }
    }
    troubles.contains(&true)
}

/// A call leaves the last lookup to recovery, and makes none without tracking. One with a key also
/// looks for as long as it runs: a few times quickly, and then at an even pace.
fn lookups_are_few(scenario: &Scenario, run: &Run, seed: u64) {
    for cluster in &run.clusters {
        let mut lookups = HashMap::<_, Vec<u64>>::new();
        for lookup in cluster.requests.iter().filter(|request| request.is_lookup) {
            assert!(scenario.rules.stamped, "seed {seed}: {lookup:?}");
            lookups
                .entry(&lookup.stamp)
                .or_default()
                .extend((!lookup.labels).then_some(lookup.at));
        }
        for attempt in cluster.requests.iter().filter(|request| !request.is_lookup) {
            let call = &run.calls[attempt.call.unwrap()];
            let replied = call.replied_at();
            let all = lookups.get(&attempt.stamp).into_iter().flatten();
            let most = if attempt.fault == Some(Fault::Internal) {
                2
            } else {
                9
            };
            let with_a_key = (call.caller.key(call.by))
                .map_or(0, |_| 5 + (replied - attempt.at) / LOOKUP_INTERVAL);
            assert!(
                all.filter(|at| **at < replied).count() as u64 <= most + with_a_key,
                "seed {seed}: {attempt:?}"
            );
        }
    }
}

/// Each server is handed to one match, or labelled an orphan, and never both unless it was released.
fn each_server_has_one_owner(scenario: &Scenario, run: &Run, seed: u64) {
    let mut owners = HashMap::<_, Vec<&Call>>::new();
    for call in run.allocations() {
        owners.entry(call.server()).or_default().push(call);
    }
    let mut leaked = Vec::new();
    for server in run.clusters.iter().flat_map(|cluster| &cluster.allocated) {
        let calls = owners.remove(&Some(&server.name)).unwrap_or_default();
        let context = || {
            format!(
                "seed {seed}: {} {:?} {calls:#?}",
                server.name, server.labels
            )
        };
        let matches = calls.iter().filter(|call| !call.caller.backfills);
        let matches =
            BTreeSet::from_iter(matches.map(|call| call.caller.key(call.by).ok_or(call.by)));
        assert!(matches.len() <= 1, "two owners: {}", context());

        let is_release_by =
            |later: &Call, call: &Call| later.by == call.by && later.then == Some(Then::Release);
        let was_released = calls
            .iter()
            .any(|call| run.calls.iter().any(|later| is_release_by(later, call)));
        assert!(
            calls.is_empty() || was_released || !server.is_orphaned(),
            "a live match is labelled: {}",
            context()
        );
        let holds_its_party = |call: &&Call| {
            call.party
                .iter()
                .all(|player| server.lists["players"].values.contains(player))
        };
        assert!(
            calls.iter().all(holds_its_party),
            "half a party: {}",
            context()
        );
        // A backfill may have landed on it, and is then never labelled.
        let is_shared = server
            .labels
            .keys()
            .any(|label| label.starts_with("allocgate.dev/share-"));
        if calls.is_empty() && !server.is_orphaned() && !is_shared {
            leaked.push(&server.name);
        }
    }
    owners.remove(&None);
    assert!(
        owners.is_empty() || has(scenario, |change| change == Change::EndMatches),
        "seed {seed}: no such server: {owners:#?}"
    );

    let (was_wiped, mut counted) = (has(scenario, |change| change == Change::WipeStore), 0);
    for (index, attempt) in run.attempts() {
        if !attempt
            .server
            .as_ref()
            .is_some_and(|server| leaked.contains(&server))
        {
            continue;
        }
        let call = &run.calls[attempt.call.unwrap()];
        let is_keyed = call.caller.key(call.by).is_some();
        let store_failed = is_keyed
            && (was_wiped || has(scenario, |change| matches!(change, Change::PauseStore(_))));
        assert!(
            !scenario.rules.stamped || may_lose_its_route(scenario, index) || store_failed,
            "seed {seed}: leaked: {attempt:?} in {:?}",
            scenario.changes
        );
        // Only a store that has lost its data can lose a server without a word.
        counted += usize::from(!was_wiped && !loses_its_metrics(scenario, index));
    }
    assert!(
        counted <= run.abandoned,
        "seed {seed}: {counted} leaked, and {} were counted",
        run.abandoned
    );
}

fn each_key_has_one_server(scenario: &Scenario, run: &Run, seed: u64) {
    if has(scenario, |change| {
        matches!(change, Change::WipeStore | Change::EndMatches)
    }) {
        return;
    }
    let mut by_key = HashMap::<_, (BTreeSet<_>, BTreeSet<_>, bool)>::new();
    for call in &run.calls {
        let (handed, _, was_released) = by_key.entry(call.caller.key(call.by)).or_default();
        handed.extend(call.server().filter(|_| call.then.is_none()));
        *was_released |= call.then == Some(Then::Release);
    }
    for (_, attempt) in run.attempts() {
        let call = &run.calls[attempt.call.unwrap()];
        let (_, allocated, _) = by_key.get_mut(&call.caller.key(call.by)).unwrap();
        allocated.extend(attempt.server.as_ref().filter(|_| {
            call.then.is_none() && !call.caller.backfills && call.party.len() <= SEATS
        }));
    }
    for (key, (handed, allocated, was_released)) in by_key {
        let most_allocated = if scenario.rules.fail_on_unknown {
            1
        } else {
            usize::MAX
        };
        let is_right = handed.len() <= 1 && allocated.len() <= most_allocated;
        assert!(
            is_right || key.is_none() || was_released,
            "seed {seed}: key {key:?}: {handed:?} of {allocated:?}"
        );
    }
}

/// A find or a join reaches the caller's own server and gives no handle but the caller's own, a party
/// is added whole or not at all, only a release ends a match, and a release that was acknowledged is
/// carried out.
fn later_calls_are_told_the_truth(scenario: &Scenario, run: &Run, seed: u64) {
    if has(scenario, |change| change == Change::EndMatches) {
        return;
    }
    for call in run.calls.iter().filter(|call| call.then.is_some()) {
        let (first, name) = run
            .allocations()
            .filter(|first| first.by == call.by)
            .find_map(|first| Some((first, first.server()?)))
            .unwrap();
        let mut servers = run.clusters[Run::cluster_of(name)].allocated.iter();
        let server = servers.find(|server| server.name == *name).unwrap();
        let context = || {
            format!(
                "seed {seed}: {call:?} {:?} {:?}",
                server.labels, server.lists
            )
        };
        let is_shared = server
            .labels
            .keys()
            .any(|label| label.starts_with("allocgate.dev/share-"));

        let party = &call.party;
        let seated = party
            .iter()
            .filter(|player| server.lists["players"].values.contains(player))
            .count();
        assert!(
            seated == 0 || seated == party.len(),
            "half a party: {}",
            context()
        );
        match (call.then, call.server()) {
            (Some(Then::Release), Some(_)) => {
                let cluster = Run::cluster_of(name);
                let has_lost_its_route = may_lose_its_route(scenario, cluster)
                    && (run.abandoned > 0 || loses_its_metrics(scenario, cluster));
                let may_be_lost = is_shared
                    || has_lost_its_route
                    || has(scenario, |change| change == Change::WipeStore);
                assert!(
                    server.is_orphaned() || may_be_lost,
                    "not released: {}",
                    context()
                );
            }
            (_, Some(answered)) => {
                assert!(answered == name && seated == party.len(), "{}", context());
                assert!(call.handle == first.handle, "wrong handle: {}", context());
            }
            _ if call.failed_with(Failure::Ended) => {
                let may_be_hidden = is_shared
                    && scenario.callers.iter().any(|caller| caller.backfills)
                    && !matches!(scenario.speeds[Run::cluster_of(name)], Speed::Agent(_));
                assert!(
                    server.is_orphaned() || may_be_hidden,
                    "not ended: {}",
                    context()
                );
            }
            _ if call.failed_with(Failure::DoesNotFit(String::new())) => {
                let room = server.lists["players"].available() as usize;
                assert!(
                    seated == 0 && room < party.len(),
                    "it would have fitted: {}",
                    context()
                );
            }
            _ => {}
        }
    }
}
