//! What is wrong with the store of idempotency keys, in words.

use allocgate_core::store::{Health, Risk};
use serde::Serialize;

#[derive(Serialize)]
pub struct Problem {
    pub headline: &'static str,
    pub detail: String,
}

pub fn problems(health: Health) -> Vec<Problem> {
    let failing = health.failure.map(|detail| Problem {
        headline: "Redis is failing",
        detail,
    });
    let evicting = health.eviction.map(|risk| {
        let (policy, cure) = match &risk {
            Risk::Policy(policy) => (&**policy, "Set the policy to noeviction"),
            Risk::PolicyUnseen => ("hidden", "Grant +info to the gateway's Redis user"),
        };
        Problem {
            headline: "Redis may evict keys",
            detail: format!(
                "Its maxmemory-policy is {policy}, so new keys are refused unless \
                 --idempotency-fail-open is set. {cure}."
            ),
        }
    });
    let full = health.full.then(|| Problem {
        headline: "The key store is full",
        detail: "New keys are refused. Shorten --idempotency-ttl, or give the keys a Redis with more memory."
            .to_owned(),
    });
    [failing, evicting, full].into_iter().flatten().collect()
}
