//! Records are JSON objects with a `format` number. During an upgrade two versions share one
//! store, so a record that this version cannot read is never changed or deleted.

use allocgate_telemetry::LogLimit;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raise this when an older version would misread a record, or harm it by writing it back.
const FORMAT: u32 = 1;
/// A record's buffer starts with room for an answer, so that writing one seldom reallocates.
const USUAL_BYTES: usize = 2048;

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    record: &'a T,
}

#[derive(Deserialize)]
struct Version {
    format: u32,
}

pub fn encode<T: Serialize>(record: &T) -> Bytes {
    let versioned = Versioned {
        format: FORMAT,
        record,
    };
    let mut json = Vec::with_capacity(USUAL_BYTES);
    serde_json::to_writer(&mut json, &versioned).expect("records hold only strings and numbers");
    Bytes::copy_from_slice(&json)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    static LOG: LogLimit = LogLimit::new();
    let format = serde_json::from_slice::<Version>(body)
        .ok()
        .map(|version| version.format);
    let record = match format {
        Some(FORMAT) => serde_json::from_slice(body).ok(),
        _ => None,
    };
    if record.is_none()
        && let Some(suppressed) = LOG.allow()
    {
        tracing::warn!(
            format,
            known_format = FORMAT,
            suppressed,
            "left alone a record in the idempotency store that this version cannot read"
        );
    }
    record
}
