//! Whether each token issuer's keys are at hand.

use std::time::SystemTime;

use allocgate_config::auth::IssuerReport;
use serde::Serialize;

use super::words::{Moment, Tone, counted};

#[derive(Serialize)]
pub struct Issuer {
    pub name: String,
    pub keys: usize,
    /// Why each of its other keys cannot be used.
    pub skipped: Vec<String>,
    /// `None` for a `jwksFile`, and before the first good fetch.
    pub fetched: Option<Moment>,
    pub error: Option<String>,
    /// While fetches fail, when the keys go out of use.
    pub expires: Option<Moment>,
}

impl Issuer {
    pub fn new(report: IssuerReport, now: SystemTime) -> Self {
        Self {
            name: report.name,
            keys: report.keys,
            skipped: report.skipped.to_vec(),
            fetched: report.fetched_at.map(|at| Moment::new(at, now)),
            error: report.error,
            expires: report.keys_end.map(|at| Moment::new(at, now)),
        }
    }

    pub fn tone(&self) -> Tone {
        match (self.keys, &self.error) {
            (0, _) => Tone::Bad,
            (_, Some(_)) => Tone::Warn,
            (_, None) => Tone::Idle,
        }
    }

    pub fn state(&self) -> String {
        let keys = counted(self.keys, "key", "keys");
        let state = match self.expires {
            _ if self.keys == 0 => "no key, so its tokens are refused".into(),
            Some(end) => format!(
                "{keys} from before the fetches failed, in use until {}",
                end.utc()
            ),
            None => keys,
        };
        [&[state], &*self.skipped].concat().join("; ")
    }
}
