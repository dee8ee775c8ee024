//! Reads a FleetAutoscaler's review: the URL's query, and Agones's JSON.

use std::collections::{BTreeMap, BTreeSet};

use allocgate_api::parse_duration;
use allocgate_config::policy::{closest, is_secret_name, quote};
use serde::Deserialize;

use super::{
    fleet::{Limits, Report, Status},
    kind::Pool,
};

const KEYS: &[&str] = &["max", "min", "buffer", "startup", "labels"];
const FLEET_LABEL: &str = "agones.dev/fleet";
const MAX_QUERY_BYTES: usize = 2048;
const MAX_NAME_BYTES: usize = 253;
const MAX_STARTUP_SECONDS: f64 = 3600.0;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    name: String,
    namespace: String,
    status: Status,
}

/// The review's `uid`, and its report. The error is the cause.
pub fn read(cluster: &str, query: &str, body: &[u8]) -> Result<(String, Report), String> {
    let mut limits = limits(query).map_err(|cause| format!("query: {cause}"))?;
    let Review { request } = serde_json::from_slice(body)
        .map_err(|error| format!("the body is not a FleetAutoscaleReview: {error}"))?;
    for (field, name) in [("name", &request.name), ("namespace", &request.namespace)] {
        if name.len() > MAX_NAME_BYTES || !is_secret_name(name) {
            return Err(format!("request.{field} is not a Kubernetes name"));
        }
    }
    // The answer repeats it, and is held until it has been read.
    if request.uid.len() > MAX_NAME_BYTES {
        return Err(format!("request.uid is longer than {MAX_NAME_BYTES} bytes"));
    }
    (limits.labels).insert(FLEET_LABEL.into(), request.name.clone());
    let report = Report {
        pool: Pool {
            cluster: cluster.into(),
            namespace: request.namespace,
        },
        name: request.name,
        limits,
        status: request.status,
    };
    Ok((request.uid, report))
}

fn limits(query: &str) -> Result<Limits, String> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(format!("longer than {MAX_QUERY_BYTES} bytes"));
    }
    let mut limits = Limits {
        max: 0,
        min: 0,
        buffer: 0,
        startup: 30.0,
        labels: BTreeMap::new(),
    };
    let mut seen = BTreeSet::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let (key, value) = (key.trim(), value.trim());
        let read = match key {
            "max" => count(value).map(|max| limits.max = max),
            "min" => count(value).map(|min| limits.min = min),
            "buffer" => count(value).map(|buffer| limits.buffer = buffer),
            "startup" => startup(value).map(|startup| limits.startup = startup),
            "labels" => labels(value).map(|labels| limits.labels = labels),
            _ => {
                let advice = match closest(key, KEYS) {
                    Some(meant) => format!("did you mean {meant}?"),
                    None => format!("the keys are {}", KEYS.join(", ")),
                };
                return Err(format!("unknown key {}; {advice}", quote(key)));
            }
        };
        read.map_err(|cause| format!("{key}: {cause}"))?;
        if !seen.insert(key.to_owned()) {
            return Err(format!("{key}: given more than once"));
        }
    }
    if !seen.contains("max") {
        return Err("max is required, as in /autoscale?max=300".into());
    }
    if limits.min > limits.max {
        return Err("min is above max".into());
    }
    Ok(limits)
}

/// Agones keeps replicas in 32 signed bits.
fn count(text: &str) -> Result<u32, String> {
    let number = text.parse::<i32>().ok().and_then(|n| n.try_into().ok());
    number.ok_or_else(|| format!("expected a whole number from 0 to {}", i32::MAX))
}

fn startup(text: &str) -> Result<f64, String> {
    match parse_duration(text)?.as_secs_f64() {
        seconds @ ..=MAX_STARTUP_SECONDS => Ok(seconds),
        _ => Err("the limit is 1h".into()),
    }
}

fn labels(text: &str) -> Result<BTreeMap<String, String>, String> {
    let is_label = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    let mut labels = BTreeMap::new();
    for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = (pair.split_once(':'))
            .map(|(key, value)| (key.trim(), value.trim()))
            .filter(|(key, value)| !key.is_empty() && is_label(key) && is_label(value))
            .ok_or("expected key:value pairs, separated by commas")?;
        if labels.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(format!("{} is given more than once", quote(key)));
        }
    }
    Ok(labels)
}
