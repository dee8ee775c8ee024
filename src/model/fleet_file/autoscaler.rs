//! Agones `FleetAutoscaler` objects. What Agones refuses is an error; what it takes and
//! the simulator does not model is skipped with a warning.

use std::time::Duration;

use allocgate_api::pb::priority::Type;
use allocgate_config::policy::{Field, server_ca};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use percent_encoding::percent_decode_str;

use super::{choice, each_item, namespace, open_metadata};
use crate::{Autoscaler, Buffer, BufferSize, Fleet, RoomBuffer, ScalingPolicy, Webhook};

const DEFAULT_SYNC_SECONDS: u32 = 30;
const MAX_NUMBER: u32 = i32::MAX as u32;

const SPEC: &[&str] = &["fleetName", "policy", "sync"];
const POLICY: &[&str] = &[
    "type", "id", "buffer", "webhook", "chain", "counter", "list", "schedule", "wasm",
];
const BUFFER: &[&str] = &["bufferSize", "minReplicas", "maxReplicas"];
const ROOM: &[&str] = &["bufferSize", "minCapacity", "maxCapacity", "key"];
const WEBHOOK: &[&str] = &["url", "caBundle", "service"];
const HOMES: &[(&str, &[&str])] = &[
    ("spec", SPEC),
    ("policy", POLICY),
    ("buffer", BUFFER),
    ("webhook", WEBHOOK),
];
const TYPES: &[(&str, &str)] = &[
    ("Buffer", "buffer"),
    ("Webhook", "webhook"),
    ("Chain", "chain"),
    ("Counter", "counter"),
    ("List", "list"),
    ("Schedule", "schedule"),
    ("Wasm", "wasm"),
];

/// An autoscaler and the fleet that it names, which may be in another file.
#[derive(Clone, Debug, PartialEq)]
pub struct Unattached {
    pub namespace: String,
    pub fleet: String,
    pub autoscaler: Autoscaler,
}

impl Unattached {
    pub fn names(&self, fleet: &Fleet) -> bool {
        self.namespace == fleet.namespace && self.fleet == fleet.name
    }
}

pub fn read(object: &Field<'_>) -> Option<Unattached> {
    let metadata = object.get("metadata").and_then(open_metadata);
    let spec = object.require("spec", "{fleetName: arena, policy: ...}")?;
    spec.map_of(SPEC, HOMES)?;
    let seconds = spec.get("sync").and_then(read_sync);
    let fleet = spec
        .require("fleetName", "arena")
        .and_then(|field| field.name());
    let chain = read_policy(spec.require("policy", "{type: Buffer, buffer: ...}")?)?;
    Some(Unattached {
        namespace: namespace(metadata),
        fleet: fleet?.into(),
        autoscaler: Autoscaler {
            interval: Duration::from_secs(seconds.unwrap_or(DEFAULT_SYNC_SECONDS).into()),
            chain,
        },
    })
}

fn read_sync(sync: Field<'_>) -> Option<u32> {
    sync.map_of(&["type", "fixedInterval"], HOMES)?;
    if let Some(kind) = sync.get("type") {
        choice(kind, &[("FixedInterval", ())]);
    }
    let interval = sync.get("fixedInterval")?.map_of(&["seconds"], HOMES)?;
    interval.get("seconds")?.whole_number(1..=MAX_NUMBER)
}

fn read_policy(policy: Field<'_>) -> Option<Vec<ScalingPolicy>> {
    policy.map_of(POLICY, HOMES)?;
    let key = choice(policy.require("type", "Buffer")?, TYPES)?;
    let settings = policy.require(key, "...")?;
    match key {
        "buffer" => Some(vec![ScalingPolicy::Buffer(read_buffer(settings, BUFFER)?)]),
        "counter" => Some(vec![read_room(settings, Type::Counter)?]),
        "list" => Some(vec![read_room(settings, Type::List)?]),
        "webhook" => Some(vec![ScalingPolicy::Webhook(read_webhook(settings)?)]),
        "chain" => Some(each_item(Some(settings), read_policy).concat()),
        _ => {
            settings.warn("skipped; Schedule and Wasm policies are not simulated");
            None
        }
    }
}

fn read_room(settings: Field<'_>, kind: Type) -> Option<ScalingPolicy> {
    let buffer = read_buffer(settings, ROOM)?;
    let key = settings.require("key", "players")?.name()?.into();
    Some(ScalingPolicy::Room(RoomBuffer { kind, key, buffer }))
}

/// The first three of `keys` must name the size, the minimum and the maximum.
fn read_buffer(buffer: Field<'_>, keys: &'static [&'static str]) -> Option<Buffer> {
    buffer.map_of(keys, HOMES)?;
    let (min_key, max_key) = (keys[1], keys[2]);
    let number = |field: Field<'_>| Some(field.whole_number(0..=MAX_NUMBER)? as usize);
    let size = buffer.require("bufferSize", "5").and_then(read_size);
    let min = buffer.get(min_key).map_or(Some(0), number);
    let max = buffer.require(max_key, "100").and_then(number);
    let (size, min, max) = (size?, min?, max?);
    buffer.refuse(match size {
        _ if min > max => format!("{min_key} is above {max_key}"),
        BufferSize::Fixed(spare) if spare > max => format!("bufferSize is above {max_key}"),
        BufferSize::Fixed(spare) if spare > min && min > 0 => {
            format!("bufferSize is above {min_key}")
        }
        BufferSize::Percent(_) if min == 0 => format!("a percentage needs {min_key} of at least 1"),
        _ => return Some(Buffer { size, min, max }),
    })
}

fn read_size(size: Field<'_>) -> Option<BufferSize> {
    let Some(percent) = size.short_text()?.strip_suffix('%') else {
        return Some(BufferSize::Fixed(
            size.whole_number(1..=MAX_NUMBER)? as usize
        ));
    };
    match percent.trim().parse() {
        Ok(percent @ 1..=99) => Some(BufferSize::Percent(percent)),
        _ => size.refuse("a percentage must be a whole number from 1% to 99%"),
    }
}

fn read_webhook(webhook: Field<'_>) -> Option<Webhook> {
    webhook.map_of(WEBHOOK, HOMES)?;
    if let Some(service) = webhook.get("service") {
        service.warn("skipped; the simulator has no Services, so give a url");
        return None;
    }
    let ca_pem = webhook.get("caBundle").and_then(|field| server_ca(&field));
    let field = webhook.require("url", "https://localhost:8444/autoscale?max=100")?;
    // The message leaves the text out: it may hold a token.
    let (url, authorization) = split_credentials(field.text()?.trim())
        .or_else(|| field.refuse("is not an http:// or https:// URL"))?;
    Some(Webhook {
        url,
        authorization,
        ca_pem,
    })
}

/// As Go's client does, turns a URL's user and password into Basic authorization.
fn split_credentials(text: &str) -> Option<(Uri, Option<String>)> {
    let mut url = text.parse::<Uri>().ok()?.into_parts();
    if !matches!(url.scheme.as_ref()?.as_str(), "http" | "https") {
        return None;
    }
    let authority = url.authority.clone()?;
    let mut authorization = None;
    if let Some((credentials, host)) = authority.as_str().rsplit_once('@') {
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let pair: Vec<_> = percent_decode_str(&format!("{user}:{password}")).collect();
        authorization = Some(format!("Basic {}", BASE64_STANDARD.encode(pair)));
        url.authority = Some(host.parse().ok()?);
    }
    Some((Uri::from_parts(url).ok()?, authorization))
}
