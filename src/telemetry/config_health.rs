//! Whether each kind of configuration loaded, and when its certificates end.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    iter::once,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry};

use super::{label_enum, register};

label_enum! {
    /// The parts of the configuration, each of which reloads on its own.
    ConfigKind {
        Policy = "policy",
        Tls = "tls",
        ClientCa = "client_ca",
        Secrets = "secrets",
        Clients = "clients",
        Queues = "queues",
    }
}

label_enum! {
    CertificateRole {
        /// The certificate that the listener presents.
        Server = "server",
        /// A certificate that callers are trusted by.
        ClientCa = "client_ca",
        /// A certificate that we present to a cluster.
        ClusterClient = "cluster_client",
        /// A certificate that a cluster is trusted by.
        ClusterCa = "cluster_ca",
    }
}

/// The version in use.
#[derive(Debug, Clone)]
pub struct Loaded {
    pub at: SystemTime,
    pub summary: String,
    pub warnings: Vec<String>,
}

/// What is on disk now, if it cannot be used.
#[derive(Debug, Clone)]
pub struct Refused {
    pub at: SystemTime,
    pub errors: Vec<String>,
    /// Whether the parts of the edit that had no errors went live.
    pub in_part: bool,
}

/// How many of its earlier contents a replica remembers.
const MAX_REPLACED: usize = 16;

/// What replicas compare, to find out whether they differ and which of them is behind.
#[derive(Debug, Clone)]
pub struct Content {
    pub digest: u64,
    /// When it came into use. A reload that changes nothing does not move this.
    pub since: SystemTime,
    /// The digests of the contents before it, latest first. Empty if the replica started with it.
    pub replaced: Vec<u64>,
}

#[derive(Debug, Clone, Default)]
pub struct ConfigReport {
    pub loaded: BTreeMap<ConfigKind, Loaded>,
    pub refused: BTreeMap<ConfigKind, Refused>,
    pub contents: BTreeMap<ConfigKind, Content>,
    pub expiries: BTreeMap<CertificateRole, BTreeMap<String, SystemTime>>,
}

pub struct ConfigHealth {
    reloads: IntCounterVec,
    valid: IntGaugeVec,
    expiry: IntGaugeVec,
    report: Mutex<ConfigReport>,
}

impl ConfigHealth {
    pub fn new(registry: &Registry) -> Arc<Self> {
        let reloads = Opts::new("allocgate_reloads_total", "Configuration loads, by result.");
        let valid = Opts::new(
            "allocgate_config_valid",
            "0 while what is on disk is refused.",
        );
        let expiry = Opts::new(
            "allocgate_certificate_expiry_timestamp_seconds",
            "When each certificate in use ends.",
        );
        let health = Self {
            reloads: register(registry, IntCounterVec::new(reloads, &["kind", "result"])),
            valid: register(registry, IntGaugeVec::new(valid, &["kind"])),
            expiry: register(registry, IntGaugeVec::new(expiry, &["role", "name"])),
            report: Mutex::default(),
        };
        for kind in ConfigKind::ALL.map(ConfigKind::as_str) {
            health.valid.with_label_values(&[kind]).set(1);
            for result in ["ok", "error"] {
                health.reloads.with_label_values(&[kind, result]);
            }
        }
        Arc::new(health)
    }

    pub fn loaded(&self, kind: ConfigKind, summary: String, warnings: Vec<String>) {
        let mut report = self.report.lock();
        let at = SystemTime::now();
        report.loaded.insert(
            kind,
            Loaded {
                at,
                summary,
                warnings,
            },
        );
        report.refused.remove(&kind);
        self.valid.with_label_values(&[kind.as_str()]).set(1);
        self.reloads.with_label_values(&[kind.as_str(), "ok"]).inc();
    }

    /// Records an edit of which only a part could be used.
    pub fn loaded_in_part(&self, kind: ConfigKind, summary: String) {
        let loaded = Loaded {
            at: SystemTime::now(),
            summary,
            warnings: Vec::new(),
        };
        self.report.lock().loaded.insert(kind, loaded);
    }

    /// Lets replicas compare what they have loaded. The order of the items does not count.
    pub fn set_content(&self, kind: ConfigKind, items: impl IntoIterator<Item = impl Hash>) {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let hashes = items.into_iter().map(|item| hasher.hash_one(item));
        let digest = hashes.fold(0, u64::wrapping_add);
        let contents = &mut self.report.lock().contents;
        let before = contents.get(&kind);
        if before.is_none_or(|before| before.digest != digest) {
            let replaced = (before.iter()).flat_map(|it| once(&it.digest).chain(&it.replaced));
            let replaced = replaced.take(MAX_REPLACED).copied().collect();
            let content = Content {
                digest,
                since: SystemTime::now(),
                replaced,
            };
            contents.insert(kind, content);
        }
    }

    /// Replaces the warnings without a reload, as when a certificate nears its expiry.
    pub fn set_warnings(&self, kind: ConfigKind, warnings: Vec<String>) {
        if let Some(loaded) = self.report.lock().loaded.get_mut(&kind) {
            loaded.warnings = warnings;
        }
    }

    pub fn refused(&self, kind: ConfigKind, errors: Vec<String>, in_part: bool) {
        let mut report = self.report.lock();
        let at = SystemTime::now();
        report.refused.insert(
            kind,
            Refused {
                at,
                errors,
                in_part,
            },
        );
        self.valid.with_label_values(&[kind.as_str()]).set(0);
        self.reloads
            .with_label_values(&[kind.as_str(), "error"])
            .inc();
    }

    /// Replaces a role's series. Of two certificates with one name, the earlier end counts.
    pub fn set_expiries(&self, role: CertificateRole, certificates: Vec<(String, SystemTime)>) {
        let mut ends = BTreeMap::new();
        for (name, end) in certificates {
            let earliest = ends.entry(name).or_insert(end);
            *earliest = end.min(*earliest);
        }
        let mut report = self.report.lock();
        let previous = report.expiries.entry(role).or_default();
        for name in previous.keys().filter(|name| !ends.contains_key(*name)) {
            let _ = self.expiry.remove_label_values(&[role.as_str(), name]);
        }
        for (name, end) in &ends {
            let seconds = end.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
            let series = self.expiry.with_label_values(&[role.as_str(), name]);
            series.set(seconds as i64);
        }
        *previous = ends;
    }

    pub fn report(&self) -> ConfigReport {
        self.report.lock().clone()
    }
}
