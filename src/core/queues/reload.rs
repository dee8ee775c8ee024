//! Keeps the queues in step with `--queues-file`. A version with any error changes nothing.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use allocgate_config::{
    policy::{Lines, MAX_FILE_BYTES, entry_changes},
    reload::{FileCache, FileVersion, Invalid, Reporter, watch::Watch},
};
use allocgate_telemetry::{ConfigHealth, ConfigKind};

use super::{Reading, Rule};

pub struct QueuesFile {
    path: PathBuf,
    cache: FileCache<Reading>,
}

impl QueuesFile {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            cache: FileCache::new(MAX_FILE_BYTES),
        }
    }

    pub fn read(&mut self) -> Arc<Reading> {
        let name = self.path.to_string_lossy();
        let parse = |bytes: Vec<u8>| super::read(&name, &bytes);
        let read = FileVersion::of(&self.path)
            .and_then(|version| self.cache.read(&self.path, version, parse));
        read.unwrap_or_else(|error| {
            let mut reading = Reading::default();
            (reading.findings.errors).push(format!("{name}: cannot read the queues file: {error}"));
            Arc::new(reading)
        })
    }
}

/// Publishes once before it returns, and again on each change until the watch is dropped.
pub fn start(
    path: &Path,
    health: Arc<ConfigHealth>,
    publish: impl Fn(&[Rule]) + Send + 'static,
) -> Result<Watch, Invalid> {
    let mut file = QueuesFile::new(path);
    let mut last = file.read();
    Invalid::check(&last.findings)?;
    let mut report = Reporter::new(ConfigKind::Queues, health.clone());
    let mut in_use = Arc::<Reading>::default();
    let mut offer = move |reading: &Arc<Reading>, report: &mut Reporter| {
        if !reading.findings.errors.is_empty() {
            return report.refused(&reading.findings.errors);
        }
        publish(&reading.rules);
        health.set_content(ConfigKind::Queues, [format!("{:?}", reading.rules)]);
        let changes = changes(&in_use.rules, &reading.rules).join("; ");
        report.loaded(reading.summary(), &changes, &reading.findings.warnings);
        in_use = reading.clone();
    };
    offer(&last, &mut report);
    Ok(Watch::start(vec![path.to_owned()], move || {
        let reading = file.read();
        if reading != last {
            offer(&reading, &mut report);
            last = reading;
        }
        report.remind();
    }))
}

impl Reading {
    pub fn summary(&self) -> String {
        match self.rules.len() {
            1 => "1 queue".to_owned(),
            count => format!("{count} queues"),
        }
    }
}

/// One phrase for each queue that differs. New weights are spelt out, as a rollout's record.
fn changes(before: &[Rule], now: &[Rule]) -> Lines {
    let differences = |old: &Rule, rule: &Rule| {
        let weights = (rule.versions.iter()).map(|it| format!("{} at {}", it.name, it.weight));
        let versions = || format!("versions: {}", Vec::from_iter(weights).join(", "));
        let parts = [
            (old.matcher != rule.matcher).then(|| "match".to_owned()),
            (old.headers != rule.headers).then(|| "headers".to_owned()),
            (old.versions != rule.versions).then(versions),
        ];
        parts.into_iter().flatten().collect()
    };
    Lines::from_iter(entry_changes(before, now, |rule| &rule.name, differences))
}
