//! Reports each load or refusal of one kind of configuration to the log, the metrics and the status
//! page, so that the three agree.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allocgate_telemetry::{ConfigHealth, ConfigKind};

use crate::policy::{Findings, Lines};

/// A refusal is logged again this often, so that it cannot scroll out of sight.
const REMINDER: Duration = Duration::from_secs(60);
const ERRORS_IN_ONE_LINE: usize = 3;

/// Configuration that cannot be used at the start, when there is no earlier version to keep.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    pub fn check(findings: &Findings) -> Result<(), Invalid> {
        let shown: Vec<_> = findings
            .errors
            .to_vec()
            .into_iter()
            .take(ERRORS_IN_ONE_LINE)
            .collect();
        match findings.errors.len() - shown.len() {
            0 if shown.is_empty() => Ok(()),
            0 => Err(Invalid(shown.join(" | "))),
            more => Err(Invalid(format!(
                "{} | and {more} more, which `allocgate check` lists",
                shown.join(" | ")
            ))),
        }
    }
}

pub struct Reporter {
    kind: ConfigKind,
    health: Arc<ConfigHealth>,
    warnings: Vec<String>,
    errors: Vec<String>,
    errors_logged_at: Instant,
}

impl Reporter {
    pub fn new(kind: ConfigKind, health: Arc<ConfigHealth>) -> Self {
        Reporter {
            kind,
            health,
            warnings: Vec::new(),
            errors: Vec::new(),
            errors_logged_at: Instant::now(),
        }
    }

    /// Call it once the version is in use, so that whoever sees the report can rely on it.
    pub fn loaded(&mut self, summary: String, changes: &str, warnings: &Lines) {
        tracing::info!(
            kind = self.kind.as_str(),
            summary,
            changes,
            "configuration loaded"
        );
        self.warn(warnings);
        self.errors.clear();
        self.health
            .loaded(self.kind, summary, self.warnings.clone());
    }

    pub fn note(&self, notes: &Lines) {
        for note in notes.to_vec() {
            tracing::info!(kind = self.kind.as_str(), note, "configuration note");
        }
    }

    /// Logs the warnings that are new.
    pub fn warn(&mut self, warnings: &Lines) {
        let warnings = warnings.to_vec();
        for warning in warnings
            .iter()
            .filter(|warning| !self.warnings.contains(warning))
        {
            tracing::warn!(kind = self.kind.as_str(), warning, "configuration warning");
        }
        self.health.set_warnings(self.kind, warnings.clone());
        self.warnings = warnings;
    }

    pub fn refused(&mut self, errors: &Lines) {
        self.report_errors(errors, false);
    }

    /// Reports an edit whose parts without errors went live.
    pub fn refused_in_part(&mut self, errors: &Lines) {
        self.report_errors(errors, true);
    }

    fn report_errors(&mut self, errors: &Lines, in_part: bool) {
        self.errors = errors.to_vec();
        self.log_errors(self.errors.len());
        self.health.refused(self.kind, self.errors.clone(), in_part);
    }

    pub fn remind(&mut self) {
        if self.errors_logged_at.elapsed() >= REMINDER {
            self.log_errors(1);
        }
    }

    fn log_errors(&mut self, count: usize) {
        self.errors_logged_at = Instant::now();
        let message = match self.kind {
            ConfigKind::Secrets => "a cluster's credentials cannot be used",
            _ => "configuration refused; the last good one stays in use",
        };
        for error in self.errors.iter().take(count) {
            tracing::error!(kind = self.kind.as_str(), error, "{message}");
        }
    }
}
