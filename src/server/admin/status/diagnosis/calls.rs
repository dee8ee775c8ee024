//! Whether calls get servers, and what stands in their way apart from the clusters.

use allocgate_core::store::Risk;
use allocgate_telemetry::Ending;

use super::{Facts, Finding};
use crate::admin::status::{
    replicas::Traffic,
    words::{Tone, capitalized, count, ending_words, percent, waiting_calls},
};

/// Calls are shown as failing when less than this share of them gets a server.
const ALARM_BELOW: f64 = 0.95;
const REFUSED: &str = "New calls with an idempotency key are refused.";

pub fn findings(facts: &Facts, key_store: &[Finding]) -> Vec<Finding> {
    let ended = of_ended_calls(facts.traffic);
    let mut findings = key_store.to_vec();
    if facts.waiting() > 0 {
        // Trouble among the calls that ended is shown as a finding of its own.
        let detail = match ended.level {
            Tone::Good => format!("Of those that ended, {}: {}", ended.headline, ended.detail),
            _ => "No cluster has had a server for them yet.".into(),
        };
        findings.push(Finding::new(
            Tone::Warn,
            waiting_calls(facts.waiting()),
            detail,
        ));
    }
    findings.extend(facts.mismatches.iter().map(|calls| {
        let detail = format!(
            "Calls ask for {} in {}. {}.",
            calls.selectors,
            calls.clusters,
            capitalized(&calls.advice)
        );
        Finding::new(Tone::Warn, "A selector matches no fleet", detail)
    }));
    findings.push(ended);
    findings
}

/// These are alarms even before a call has failed. A replica that has lost Redis cannot see the
/// calls that the other replicas are refusing.
pub fn key_store_problems(facts: &Facts) -> Vec<Finding> {
    let (level, cost) = match facts.keys_fail_open {
        true => (
            Tone::Warn,
            "A retry with an idempotency key may get a second server.",
        ),
        false => (Tone::Bad, REFUSED),
    };
    let store = facts.key_store;
    let failing = store.failure.iter().map(|cause| {
        Finding::new(
            level,
            "Redis is failing",
            format!("{cost} The cause: {cause}"),
        )
    });
    let evicting = store.eviction.iter().map(|risk| {
        let (policy, cure) = match risk {
            Risk::Policy(policy) => (&**policy, "Set the policy to noeviction"),
            Risk::PolicyUnseen => ("hidden", "Grant +info to the gateway's Redis user"),
        };
        let detail = format!("{cost} Its maxmemory-policy is {policy}. {cure}.");
        Finding::new(level, "Redis may evict keys", detail)
    });
    let full = store.full.then(|| {
        let cure = "Shorten --idempotency-ttl, or give the keys a Redis with more memory.";
        Finding::new(
            Tone::Bad,
            "The key store is full",
            format!("{REFUSED} {cure}"),
        )
    });
    failing.chain(evicting).chain(full).collect()
}

/// The minute's average alone would hide an outage that has just begun, or just ended.
fn of_ended_calls(traffic: &Traffic) -> Finding {
    let (last_minute, latest) = (&traffic.last_minute, &traffic.latest);
    let mut detail = last_minute.words() + " in the last minute";
    for ending in Ending::ALL {
        if ending != Ending::Allocated && last_minute.of(ending) > 0 {
            let calls = count(last_minute.of(ending));
            detail += &format!(" · {calls} {}", ending_words(ending));
        }
    }
    let got = |part| format!("{} got a server", percent(part));
    let of_latest = || format!("of the latest {}", latest.words());
    match (last_minute.served(), latest.served()) {
        (None, _) => Finding::new(Tone::Idle, "No calls", "None has ended in the last minute."),
        (Some(minute), Some(now)) if now < minute.min(ALARM_BELOW) => {
            let detail = format!("{}, and {} of {detail}", of_latest(), percent(minute));
            Finding::new(Tone::Bad, got(now), detail)
        }
        (Some(minute @ ..ALARM_BELOW), Some(now @ ALARM_BELOW..)) => {
            let detail = format!("{detail} · but {} {}", percent(now), of_latest());
            Finding::new(Tone::Warn, got(minute), detail)
        }
        (Some(minute @ ..ALARM_BELOW), _) => Finding::new(Tone::Bad, got(minute), detail),
        (Some(minute @ ..1.0), _) => Finding::new(Tone::Warn, got(minute), detail),
        (Some(minute), _) => Finding::new(Tone::Good, got(minute), detail),
    }
}
