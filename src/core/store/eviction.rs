//! Whether Redis may evict our records when it is full.
//!
//! Records have no TTL, so the `volatile-*` policies leave them alone. The policy is read from
//! `INFO memory`, because managed servers often forbid `CONFIG`. A policy that cannot be seen
//! counts as one that may evict.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Risk;

/// The error is logged again this often, so that it cannot scroll out of sight.
const REMINDER: Duration = Duration::from_secs(60);

/// A safe policy is believed for this long, so that a busy gateway does not ask with every read. A
/// key would have to be evicted and retried within this time of the policy's change to be missed.
const SAFE_FOR: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Eviction {
    /// The risk that Redis last showed, and when that was logged.
    known: Mutex<Option<(Risk, Instant)>>,
    /// When the latest question was asked, if its answer showed no risk.
    safe_at: Mutex<Option<Instant>>,
}

impl Eviction {
    /// Takes note of an answer to `INFO memory`, and returns why Redis may evict, if it may.
    pub fn observe(&self, info: &str, asked_at: Instant) -> Option<Risk> {
        let (mut known, risk) = (self.known.lock(), risk_in(info));
        *self.safe_at.lock() = risk.is_none().then_some(asked_at);
        let Some(risk) = risk else {
            if known.take().is_some() {
                tracing::info!("Redis no longer evicts idempotency keys");
            }
            return None;
        };
        if known
            .as_ref()
            .is_none_or(|(logged, at)| *logged != risk || at.elapsed() >= REMINDER)
        {
            let (policy, cure) = match &risk {
                Risk::Policy(policy) => (&**policy, "set its maxmemory-policy to noeviction"),
                Risk::PolicyUnseen => ("unknown", "grant +info, so that its policy can be seen"),
            };
            tracing::error!(
                policy,
                "Redis may evict idempotency keys, and a retry would then get a second server; {cure}"
            );
            *known = Some((risk.clone(), Instant::now()));
        }
        Some(risk)
    }

    pub fn was_just_safe(&self) -> bool {
        self.safe_at
            .lock()
            .is_some_and(|at| at.elapsed() < SAFE_FOR)
    }

    pub fn risk(&self) -> Option<Risk> {
        self.known.lock().as_ref().map(|(risk, _)| risk.clone())
    }
}

fn risk_in(info: &str) -> Option<Risk> {
    let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
    let Some(policy) = field("maxmemory_policy:") else {
        return Some(Risk::PolicyUnseen);
    };
    let is_safe = policy == "noeviction" || policy.starts_with("volatile-");
    // A server that does not tell its limit is taken to have one.
    (!is_safe && field("maxmemory:") != Some("0")).then(|| Risk::Policy(policy.to_owned()))
}
