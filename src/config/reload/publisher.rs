//! Decides which policies go live, joins them with their secrets, and reports both.
//!
//! It works the same for every source of policies. Refused policies leave the last good set in use,
//! and that set's secrets go on being renewed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use allocgate_telemetry::{CertificateRole, ConfigHealth, ConfigKind};

use super::access::{Resolver, Routing};
use super::reporter::Reporter;
use super::routing::RoutingSources;
use super::secrets::Secret;
use crate::policy::{Lines, Policy, PolicySet, Reading, changes};

pub struct Publisher {
    resolver: Resolver,
    publish: Box<dyn Fn(Routing) + Send + Sync>,
    health: Arc<ConfigHealth>,
    policy_report: Reporter,
    secret_report: Reporter,
    secret_errors: Lines,
    has_published: bool,
}

impl Publisher {
    pub fn new(
        sources: &RoutingSources,
        health: Arc<ConfigHealth>,
        publish: impl Fn(Routing) + Send + Sync + 'static,
    ) -> Self {
        Publisher {
            resolver: Resolver::new(
                sources.local_allocator.clone(),
                sources.local_allocator_secret.clone(),
            ),
            publish: Box::new(publish),
            policy_report: Reporter::new(ConfigKind::Policy, Arc::clone(&health)),
            secret_report: Reporter::new(ConfigKind::Secrets, Arc::clone(&health)),
            health,
            secret_errors: Lines::default(),
            has_published: false,
        }
    }

    /// The set in use.
    pub fn policies(&self) -> &Arc<PolicySet> {
        &self.resolver.routing().policies
    }

    /// Publishes at most once: the first time always, and later if something changed.
    ///
    /// `reading` is `None` when the policies are as last offered. One with errors, or with no
    /// policy where there were some, is refused. For `lookup`, see [`Resolver::update`].
    pub fn update(
        &mut self,
        reading: Option<Reading>,
        lookup: impl FnMut(Option<&str>, &str) -> Secret,
    ) {
        let admitted = reading.and_then(|reading| self.admit(reading));
        self.apply(admitted, lookup);
    }

    /// Like [`Self::update`], for a source that has judged each policy alone: the reading's errors
    /// are reported, and its policies go live all the same, even if there are none.
    pub fn update_despite_errors(
        &mut self,
        reading: Option<Reading>,
        lookup: impl FnMut(Option<&str>, &str) -> Secret,
    ) {
        let errors = reading
            .as_ref()
            .map(|reading| reading.findings.errors.clone());
        let errors = errors.filter(|errors| !errors.is_empty());
        let loads =
            |reading: &Reading| errors.is_none() || reading.policies != self.policies().all();
        self.apply(reading.filter(loads), lookup);
        if let Some(errors) = errors {
            self.policy_report.refused_in_part(&errors);
        }
    }

    fn apply(
        &mut self,
        reading: Option<Reading>,
        lookup: impl FnMut(Option<&str>, &str) -> Secret,
    ) {
        let is_first = !std::mem::replace(&mut self.has_published, true);
        let before = Arc::clone(self.policies());
        let (policies, findings) = reading
            .map(|reading| (reading.policies, reading.findings))
            .unzip();
        let changed_secrets = self
            .resolver
            .update(policies.or(is_first.then(Vec::new)), lookup);

        if is_first || findings.is_some() || !changed_secrets.is_empty() {
            (self.publish)(self.resolver.routing().clone());
            self.health.set_expiries(
                CertificateRole::ClusterClient,
                self.resolver.client_expiries(),
            );
            self.health
                .set_expiries(CertificateRole::ClusterCa, self.resolver.ca_expiries());
            self.report_secrets(&changed_secrets, is_first);
        }
        if let Some(mut findings) = findings {
            let now = Arc::clone(self.policies());
            findings.warnings.absorb(&self.resolver.skipped(now.all()));
            if now.all().is_empty() {
                findings.warnings.push(
                    "there is no policy yet, so multi-cluster calls fail until one is added"
                        .to_owned(),
                );
            }
            let changes = changes(before.all(), now.all()).join("; ");
            self.health
                .set_content(ConfigKind::Policy, now.all().iter().map(content));
            self.policy_report.note(&findings.notes);
            self.policy_report
                .loaded(now.summary(), &changes, &findings.warnings);
        }
        // Expiry warnings can appear with no change to any secret.
        self.secret_report
            .warn(&self.resolver.warnings(SystemTime::now()));
        self.policy_report.remind();
        self.secret_report.remind();
    }

    fn admit(&mut self, mut reading: Reading) -> Option<Reading> {
        let errors = &mut reading.findings.errors;
        if errors.is_empty() && reading.policies.is_empty() && !self.policies().all().is_empty() {
            errors.push("no policy is left, which is taken as an accident; to stop using every cluster, drain them".to_owned());
        }
        if errors.is_empty() {
            return Some(reading);
        }
        self.policy_report.refused(errors);
        None
    }

    fn report_secrets(&mut self, changed: &BTreeSet<String>, is_first: bool) {
        let secrets = self.resolver.secrets();
        let certificates = secrets
            .usable()
            .map(|(name, credentials)| (name, &credentials.files.cert, &credentials.files.ca));
        self.health.set_content(ConfigKind::Secrets, certificates);
        let errors = self.resolver.errors();
        if !is_first && changed.is_empty() && errors == self.secret_errors {
            return;
        }
        let changes = changed.iter().cloned().collect::<Lines>().join(", ");
        let summary = secrets.summary();
        if errors.is_empty() {
            self.secret_report.loaded(
                summary,
                &changes,
                &self.resolver.warnings(SystemTime::now()),
            );
        } else {
            tracing::info!(
                kind = ConfigKind::Secrets.as_str(),
                changes,
                "secrets changed"
            );
            self.health.loaded_in_part(ConfigKind::Secrets, summary);
            self.secret_report.refused_in_part(&errors);
        }
        self.secret_errors = errors;
    }
}

/// A policy's content for comparisons, which leaves out where it was read.
fn content(policy: &Policy) -> (String, &Option<Vec<u8>>) {
    let rest = Policy {
        origin: String::new(),
        server_ca: None,
        ..policy.clone()
    };
    (format!("{rest:?}"), &policy.server_ca)
}
