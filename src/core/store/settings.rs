//! Which store to use, and what can be wrong with that choice.

use std::path::PathBuf;

/// It has no `Debug`, because the URL may hold a password.
#[derive(Clone)]
pub struct Settings {
    /// `memory`, or a Redis URL.
    pub location: String,
    /// Trusted for a `rediss://` server in place of the system's roots.
    pub ca_file: Option<PathBuf>,
    /// Redis has each write on its disk before it answers, so a restart need not lose any.
    pub is_durable: bool,
    /// Go on using a Redis that may evict keys. Its keys then hold for as long as they last.
    pub tolerate_eviction: bool,
}

impl Settings {
    /// `None` for the location `memory`.
    pub(super) fn redis_url(&self) -> Option<&str> {
        Some(self.location.trim()).filter(|location| !location.eq_ignore_ascii_case("memory"))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BadSettings {
    #[error(
        "--idempotency-store must be `memory` or a URL such as redis://:PASSWORD@HOST:6379/0 \
         (rediss:// for TLS); percent-encode any of / ? # @ % in the password"
    )]
    Url,
    #[error(
        "--idempotency-store: Redis is always verified; remove #insecure, and put its CA or its \
         own certificate in --redis-ca-file"
    )]
    Insecure,
    #[error("--redis-ca-file needs a rediss:// URL in --idempotency-store")]
    CaWithoutTls,
    #[error("{0}")]
    CaFile(String),
    #[error(
        "--idempotency-store: this build leaves out Redis; build without --no-default-features"
    )]
    NotBuilt,
}
