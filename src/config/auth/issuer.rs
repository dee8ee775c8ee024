//! Keeps an issuer's keys fresh. While fetches fail, the last good ones stay in use for a time.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use arc_swap::ArcSwapOption;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use prometheus::{
    IntGaugeVec, Opts,
    core::{Collector, Desc},
    proto::MetricFamily,
};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Denial, KeySet, denial::Flaw, fetch_keys, outage::Outage};
use crate::policy::{IssuerRule, KeySource, Lines, Remote};

const RETRY: Duration = Duration::from_secs(5);
/// Anyone can cause a fetch by sending an unknown key id. These limits bound what that costs the
/// issuer and us.
const BETWEEN_DEMANDS: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const MAX_WAITING: usize = 256;

#[derive(Clone)]
pub struct Issuer {
    pub rule: IssuerRule,
    /// `None` until the first fetch succeeds, and once an outage has lasted too long.
    pub keys: Arc<ArcSwapOption<KeySet>>,
    /// `None` for a `jwksFile`.
    fetcher: Option<Arc<Fetcher>>,
}

struct Fetcher {
    progress: watch::Sender<Progress>,
    demands: DefaultDirectRateLimiter,
    waiting: Semaphore,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Progress {
    /// The number of the latest demand for a fetch. A fetch satisfies all demands made before it
    /// began.
    demanded: u64,
    met: Option<u64>,
    fetched_at: Option<SystemTime>,
    error: Option<String>,
    outage: Option<Outage>,
}

#[derive(Debug, Clone)]
pub struct IssuerReport {
    pub name: String,
    pub keys: usize,
    /// The keys that it publishes and that cannot be used, each with the reason.
    pub skipped: Lines,
    /// `None` for a file, and before the first good fetch.
    pub fetched_at: Option<SystemTime>,
    /// Why the latest fetch failed.
    pub error: Option<String>,
    /// When the keys go out of use, unless a fetch succeeds first.
    pub keys_end: Option<SystemTime>,
}

impl Issuer {
    pub fn with_keys(rule: &IssuerRule, keys: Arc<KeySet>) -> Self {
        Self {
            rule: rule.clone(),
            keys: Arc::new(Some(keys).into()),
            fetcher: None,
        }
    }

    /// Takes over the task of an issuer in `previous` that is unchanged, or else the keys of one
    /// with the same address, so that an edit during an outage neither loses them nor gives them
    /// more time.
    pub fn fetching(
        rule: &IssuerRule,
        remote: &Remote,
        folder: PathBuf,
        previous: &[Issuer],
        runtime: &Handle,
    ) -> Self {
        let rule = rule.clone();
        let is_same = |Issuer { rule: old, .. }: &&Issuer| {
            (&old.name, &old.issuer, &old.keys) == (&rule.name, &rule.issuer, &rule.keys)
        };
        if let Some(same) = previous.iter().find(is_same).cloned() {
            return Self { rule, ..same };
        }
        let at_same_address = previous.iter().find(|Issuer { rule: old, .. }| {
            old.issuer == rule.issuer
                && matches!(&old.keys, KeySource::Remote(old) if old.address == remote.address)
        });
        let known = at_same_address.and_then(|old| old.keys.load_full());
        let keys = Arc::new(ArcSwapOption::new(known));
        let fetcher = at_same_address.and_then(|old| old.fetcher.as_ref());
        let progress = watch::Sender::new(fetcher.map_or_else(Progress::default, |old| {
            let old = old.progress.borrow();
            Progress {
                fetched_at: old.fetched_at,
                error: old.error.clone(),
                outage: old.outage,
                ..Progress::default()
            }
        }));
        let task = keep_fresh(
            rule.clone(),
            remote.clone(),
            folder,
            keys.clone(),
            progress.clone(),
        );
        let fetcher = Fetcher {
            progress,
            demands: RateLimiter::direct(Quota::with_period(BETWEEN_DEMANDS).expect("not zero")),
            waiting: Semaphore::new(MAX_WAITING),
            _task: AbortOnDropHandle::new(runtime.spawn(task)),
        };
        Self {
            rule,
            keys,
            fetcher: Some(Arc::new(fetcher)),
        }
    }

    /// Asks for a fetch unless one was asked for just now, and waits a short time for a pending
    /// one.
    pub async fn refresh(&self) {
        let Some(fetcher) = &self.fetcher else {
            return;
        };
        if fetcher.demands.check().is_ok() {
            fetcher.progress.send_modify(|now| now.demanded += 1);
        }
        if let Ok(_place) = fetcher.waiting.try_acquire() {
            let mut progress = fetcher.progress.subscribe();
            let done = progress.wait_for(|now| now.met == Some(now.demanded));
            let _ = timeout(LONGEST_WAIT, done).await;
        }
    }

    pub fn deny(&self, flaw: Flaw) -> Denial {
        let issuer = Some(self.rule.name.clone());
        let claim = (self.rule.audience_claim())
            .filter(|claim| flaw == Flaw::Audience && *claim != "aud")
            .map(String::from);
        Denial::Unproven {
            flaw,
            issuer,
            claim,
        }
    }

    pub fn report(&self) -> IssuerReport {
        let keys = self.keys.load_full().unwrap_or_default();
        let mut report = IssuerReport {
            name: self.rule.name.clone(),
            keys: keys.len(),
            skipped: keys.skipped(),
            fetched_at: None,
            error: None,
            keys_end: None,
        };
        if let (Some(fetcher), KeySource::Remote(remote)) = (&self.fetcher, &self.rule.keys) {
            let now = fetcher.progress.borrow();
            (report.fetched_at, report.error) = (now.fetched_at, now.error.clone());
            report.keys_end = now.outage.filter(|_| !keys.is_empty()).map(|outage| {
                let end = outage.keys_end(remote.keep_keys_for);
                SystemTime::now() + end.saturating_duration_since(Instant::now())
            });
        }
        report
    }
}

/// Ends when the issuer leaves the clients file.
async fn keep_fresh(
    rule: IssuerRule,
    remote: Remote,
    folder: PathBuf,
    keys: Arc<ArcSwapOption<KeySet>>,
    progress: watch::Sender<Progress>,
) {
    let mut demands = progress.subscribe();
    loop {
        let demanded = progress.borrow().demanded;
        let fetched = fetch_keys(&rule.issuer, &remote, &folder).await;
        progress.send_modify(|now| {
            match fetched {
                Ok(fetched) if !fetched.is_empty() => now.succeeded(&rule.name, fetched, &keys),
                failed => now.failed(&rule.name, failed, &keys, remote.keep_keys_for),
            }
            now.met = Some(demanded);
        });
        let pause = match progress.borrow().error {
            Some(_) => remote.refresh.min(RETRY),
            None => remote.refresh,
        };
        let _ = timeout(pause, demands.wait_for(|now| now.demanded > demanded)).await;
    }
}

impl Progress {
    fn succeeded(&mut self, issuer: &str, fetched: KeySet, keys: &ArcSwapOption<KeySet>) {
        if self.met.is_none() || self.error.is_some() {
            tracing::info!(issuer, keys = fetched.len(), "fetched an issuer's keys");
        }
        let skipped = fetched.skipped();
        let before = keys.swap(Some(Arc::new(fetched))).unwrap_or_default();
        if skipped != before.skipped() {
            for line in skipped.to_vec() {
                tracing::warn!(issuer, "{line}");
            }
        }
        self.fetched_at = Some(SystemTime::now());
        (self.error, self.outage) = (None, None);
    }

    /// Records a failed fetch. An answer with no usable key counts as one, so that a single such
    /// answer does not wipe the good keys.
    fn failed(
        &mut self,
        issuer: &str,
        fetched: Result<KeySet, String>,
        keys: &ArcSwapOption<KeySet>,
        keep_keys_for: Duration,
    ) {
        let error = (fetched.as_ref()).map_or_else(String::clone, KeySet::why_empty);
        if self.error.as_ref() != Some(&error) {
            let message = "cannot fetch an issuer's keys; any earlier ones stay in use for a time";
            tracing::error!(issuer, error, "{message}");
        }
        let now = Instant::now();
        let outage = Outage::after_fetch(self.outage, now, fetched.is_ok());
        let has_keys = keys.load().as_ref().is_some_and(|keys| !keys.is_empty());
        let is_over = now >= outage.keys_end(keep_keys_for);
        if has_keys && is_over {
            let message = "an issuer's keys are too old to trust, so its tokens are refused";
            tracing::error!(issuer, error, "{message}");
        }
        if is_over || !has_keys {
            keys.store(fetched.ok().map(Arc::new));
        }
        (self.error, self.outage) = (Some(error), Some(outage));
    }
}

/// Reads the issuers at each scrape, so that a removed one leaves no series behind.
pub struct IssuerMetrics<F> {
    reports: F,
    described: [IntGaugeVec; 3],
}

impl<F> IssuerMetrics<F> {
    pub fn new(reports: F) -> Self {
        let described = Self::gauges();
        Self { reports, described }
    }

    fn gauges() -> [IntGaugeVec; 3] {
        [
            (
                "allocgate_issuer_up",
                "0 while a token issuer's keys cannot be fetched, or it has none.",
            ),
            (
                "allocgate_issuer_keys",
                "A token issuer's signing keys in use.",
            ),
            (
                "allocgate_issuer_keys_skipped",
                "Keys that a token issuer publishes and that cannot check a signature.",
            ),
        ]
        .map(|(name, help)| {
            IntGaugeVec::new(Opts::new(name, help), &["issuer"]).expect("a valid name")
        })
    }
}

impl<F: Fn() -> Vec<IssuerReport> + Send + Sync> Collector for IssuerMetrics<F> {
    fn desc(&self) -> Vec<&Desc> {
        self.described.iter().flat_map(Collector::desc).collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let [up, keys, skipped] = Self::gauges();
        for report in (self.reports)() {
            let is_up = report.error.is_none() && report.keys > 0;
            up.with_label_values(&[&report.name]).set(is_up.into());
            keys.with_label_values(&[&report.name])
                .set(report.keys as i64);
            (skipped.with_label_values(&[&report.name])).set(report.skipped.len() as i64);
        }
        [up, keys, skipped]
            .iter()
            .flat_map(Collector::collect)
            .collect()
    }
}
