//! The configuration in use, the edits that were refused, and the certificates.

use std::time::SystemTime;

use allocgate_api::clip;
use allocgate_telemetry::{CertificateRole, ConfigKind, ConfigReport};
use serde::Serialize;

use super::{
    view::{MAX_MESSAGES, Shown},
    words::{Moment, Tone},
};

const MAX_MESSAGE_BYTES: usize = 2000;
/// A certificate this close to its expiry is an alarm. cert-manager would have renewed it by now,
/// even if its lifetime is only an hour.
const EXPIRY_ALARM_SECONDS: i64 = 15 * 60;
const EXPIRY_NOTICE_SECONDS: i64 = 7 * 86_400;

#[derive(Serialize)]
pub struct Configuration {
    pub kind: ConfigKind,
    /// The version in use.
    pub loaded: Option<Loaded>,
    /// A later edit that is not in use, or not all of it.
    pub refused: Option<Refused>,
}

#[derive(Serialize)]
pub struct Loaded {
    pub at: Moment,
    pub summary: String,
    pub warnings: Shown<String>,
}

#[derive(Serialize)]
pub struct Refused {
    pub at: Moment,
    pub errors: Shown<String>,
    pub in_part: bool,
}

#[derive(Serialize)]
pub struct Certificate {
    pub role: CertificateRole,
    pub name: String,
    pub expires: Moment,
}

pub fn parts(report: &ConfigReport, now: SystemTime) -> Vec<Configuration> {
    let messages = |all: &[String]| {
        Shown::first(
            MAX_MESSAGES,
            all.iter()
                .map(|text| clip(text, MAX_MESSAGE_BYTES))
                .collect(),
        )
    };
    let parts = ConfigKind::ALL.map(|kind| Configuration {
        kind,
        loaded: report.loaded.get(&kind).map(|loaded| Loaded {
            at: Moment::new(loaded.at, now),
            summary: clip(&loaded.summary, MAX_MESSAGE_BYTES),
            warnings: messages(&loaded.warnings),
        }),
        refused: report.refused.get(&kind).map(|refused| Refused {
            at: Moment::new(refused.at, now),
            errors: messages(&refused.errors),
            in_part: refused.in_part,
        }),
    });
    parts
        .into_iter()
        .filter(|part| part.loaded.is_some() || part.refused.is_some())
        .collect()
}

/// The certificate that expires soonest is first.
pub fn certificates(report: ConfigReport, now: SystemTime) -> Vec<Certificate> {
    let mut certificates = Vec::new();
    for (role, ends) in report.expiries {
        certificates.extend(ends.into_iter().map(|(name, end)| Certificate {
            role,
            name,
            expires: Moment::new(end, now),
        }));
    }
    certificates.sort_by_key(|certificate| -certificate.expires.seconds_ago);
    certificates
}

pub fn title(kind: ConfigKind) -> &'static str {
    match kind {
        ConfigKind::Policy => "Policies",
        ConfigKind::Tls => "Server certificate",
        ConfigKind::ClientCa => "Client CAs",
        ConfigKind::Secrets => "Secrets",
        ConfigKind::Clients => "Clients file",
        ConfigKind::Queues => "Queues file",
    }
}

impl Configuration {
    pub fn title(&self) -> &'static str {
        title(self.kind)
    }

    /// What serves calls after an edit that went live but for its errors.
    pub fn serving_in_part(&self) -> &'static str {
        match self.kind {
            ConfigKind::Secrets => {
                "The policies that name them are live. Each line says what became of their clusters."
            }
            _ => {
                "Each policy is live in its last good version. One that never had any is left out."
            }
        }
    }
}

impl Certificate {
    pub fn purpose(&self) -> &'static str {
        match self.role {
            CertificateRole::Server => "shown to callers",
            CertificateRole::ClientCa => "trusted for callers",
            CertificateRole::ClusterClient => "shown to clusters",
            CertificateRole::ClusterCa => "trusted for clusters",
        }
    }

    pub fn tone(&self) -> Tone {
        match -self.expires.seconds_ago {
            ..EXPIRY_ALARM_SECONDS => Tone::Bad,
            EXPIRY_ALARM_SECONDS..EXPIRY_NOTICE_SECONDS => Tone::Warn,
            _ => Tone::Idle,
        }
    }
}
