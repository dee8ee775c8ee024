//! Reads a FleetAutoscaler's review: the URL's query, and Agones's JSON.

use std::collections::{BTreeMap, BTreeSet};

use allocgate_api::parse_duration;
use allocgate_config::policy::{closest, is_secret_name, quote};
use serde::{Deserialize, Serialize};

use super::{Seconds, kind::Pool, sharing::Room};

const KEYS: &[&str] = &[
    "max", "min", "buffer", "startup", "at-once", "seats", "labels",
];
pub const FLEET_LABEL: &str = "agones.dev/fleet";
const MAX_QUERY_BYTES: usize = 2048;
const MAX_NAME_BYTES: usize = 253;
const MAX_STARTUP_SECONDS: f64 = 3600.0;
/// Of a Fleet's own labels, and of the names of its lists and counters, this many bytes are kept.
const MAX_KEPT_BYTES: usize = 1024;

type Labels = BTreeMap<String, String>;

/// One review: the fleet, its figures, and the webhook URL's query.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub pool: Pool,
    pub name: String,
    pub limits: Limits,
    pub status: Status,
    /// The Fleet's own labels. Its servers often have the same, but Agones does not copy them.
    pub fleet_labels: Labels,
    /// The mean capacity of a server's lists and counters.
    pub capacities: BTreeMap<Room, f64>,
    /// The capacities of a server that is not Allocated, added up. No call has changed those.
    pub unused_capacity: Option<f64>,
    /// The capacities of a Ready server, as they were last seen.
    pub ready_capacities: Option<BTreeMap<Room, i64>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max: u32,
    pub min: u32,
    pub buffer: u32,
    pub startup: Seconds,
    pub at_once: f64,
    pub seats: Option<u32>,
    /// The labels that the fleet's servers carry, `agones.dev/fleet` included.
    pub labels: Labels,
}

/// A fleet's status, as Agones sends it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub replicas: u32,
    pub ready_replicas: u32,
    pub reserved_replicas: u32,
    pub allocated_replicas: u32,
    /// A running count of the servers that became Allocated. It is always 0 before Agones 1.59.
    pub allocations: u64,
}

impl Report {
    /// The value that the fleet's servers are taken to have for a label.
    pub fn label(&self, key: &str) -> Option<&String> {
        (self.limits.labels.get(key)).or_else(|| self.fleet_labels.get(key))
    }
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    name: String,
    namespace: String,
    status: WholeStatus,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
struct WholeStatus {
    #[serde(flatten)]
    servers: Status,
    lists: Option<BTreeMap<String, Total>>,
    counters: Option<BTreeMap<String, Total>>,
}

/// A list or a counter, summed over all of a fleet's servers.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Total {
    capacity: f64,
    allocated_capacity: f64,
    count: f64,
    allocated_count: f64,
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
    let labels = request.labels.into_iter().flatten();
    let report = Report {
        pool: Pool {
            cluster: cluster.into(),
            namespace: request.namespace,
        },
        name: request.name,
        limits,
        status: request.status.servers,
        fleet_labels: first_few(labels, |(key, value)| key.len() + value.len()).collect(),
        unused_capacity: request.status.unused_capacity(),
        capacities: request.status.capacities(),
        ready_capacities: request.status.ready_capacities(),
    };
    Ok((request.uid, report))
}

impl WholeStatus {
    /// The mean of a server that is not Allocated, if there is one. `total` is of all such servers.
    fn per_unused_server(&self, total: f64) -> Option<f64> {
        let servers = (self.servers.replicas).saturating_sub(self.servers.allocated_replicas);
        Some(total / f64::from(servers)).filter(|mean| mean.is_finite())
    }

    fn unused_capacity(&self) -> Option<f64> {
        let totals = self.lists.iter().chain(&self.counters).flatten();
        self.per_unused_server(
            totals
                .map(|(_, it)| it.capacity - it.allocated_capacity)
                .sum(),
        )
    }

    /// The mean capacities of the servers that are not Allocated, if there are any.
    fn ready_capacities(&self) -> Option<BTreeMap<Room, i64>> {
        let (lists, counters) = (self.lists.iter().flatten(), self.counters.iter().flatten());
        let capacity = |total: &Total| match total.capacity as i64 {
            // Agones cuts a larger sum to this, so the servers' own capacities are unknown.
            i64::MAX => Some(i64::MAX),
            _ => (self.per_unused_server(total.capacity - total.allocated_capacity))
                .map(|mean| mean.ceil() as i64),
        };
        let rooms = (lists.map(|(name, total)| (Room::list(name), total)))
            .chain(counters.map(|(name, total)| (Room::counter(name), total)))
            .filter_map(|(room, total)| Some((room, capacity(total)?)));
        let has_any = self.servers.replicas > self.servers.allocated_replicas;
        has_any.then(|| first_few(rooms, |(room, _)| room.as_str().len()).collect())
    }

    fn capacities(&self) -> BTreeMap<Room, f64> {
        let mean = |total: &Total| total.capacity / f64::from(self.servers.replicas);
        let first_count = |it: &Total| {
            self.per_unused_server(it.count - it.allocated_count)
                .unwrap_or(mean(it))
        };
        let (lists, counters) = (self.lists.iter().flatten(), self.counters.iter().flatten());
        let rooms = (lists.map(|(name, total)| (Room::list(name), mean(total))))
            .chain((counters.clone()).map(|(name, total)| (Room::counter(name), mean(total))))
            .chain(counters.map(|(name, total)| (Room::countdown(name), first_count(total))))
            .filter(|(_, capacity)| capacity.is_finite() && *capacity > 0.0);
        first_few(rooms, |(room, _)| room.as_str().len()).collect()
    }
}

fn first_few<T>(all: impl Iterator<Item = T>, bytes: fn(&T) -> usize) -> impl Iterator<Item = T> {
    let mut kept = 0;
    all.take_while(move |item| {
        // Even an empty entry takes memory.
        kept += bytes(item).max(32);
        kept <= MAX_KEPT_BYTES
    })
}

pub fn limits(query: &str) -> Result<Limits, String> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(format!("longer than {MAX_QUERY_BYTES} bytes"));
    }
    let mut limits = Limits {
        startup: 30.0,
        at_once: 0.99,
        ..Limits::default()
    };
    let mut seen = BTreeSet::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        let (key, value) = (key.trim(), value.trim());
        let read = match key {
            "max" => count(value).map(|max| limits.max = max),
            "min" => count(value).map(|min| limits.min = min),
            "buffer" => count(value).map(|buffer| limits.buffer = buffer),
            "startup" => startup(value).map(|startup| limits.startup = startup),
            "at-once" => share(value).map(|share| limits.at_once = share),
            "seats" => seats(value).map(|seats| limits.seats = Some(seats)),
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

fn seats(text: &str) -> Result<u32, String> {
    let seats = count(text).ok().filter(|seats| *seats > 0);
    seats.ok_or_else(|| format!("expected a whole number from 1 to {}", i32::MAX))
}

fn share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|it| (0.5..=0.9999).contains(it));
    share.ok_or_else(|| "expected a share from 0.5 to 0.9999, such as 0.99 for 99%".into())
}

fn startup(text: &str) -> Result<f64, String> {
    match parse_duration(text)?.as_secs_f64() {
        seconds @ ..=MAX_STARTUP_SECONDS => Ok(seconds),
        _ => Err("the limit is 1h".into()),
    }
}

fn labels(text: &str) -> Result<Labels, String> {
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
