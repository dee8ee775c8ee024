//! Reads Agones's `Fleet` and `FleetAutoscaler` files into fleets.
//!
//! In the parts that the simulator acts on, an unknown key is an error, because a misspelling there
//! would simulate something other than was meant. The pod's template is not read.

mod autoscaler;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};

use allocgate_api::pb::{
    Priority,
    allocation_request::SchedulingStrategy::{Distributed, Packed},
    priority::{Order, Type},
};
use allocgate_config::policy::{
    DEFAULT_NAMESPACE, Field, Findings, Report, closest, documents, objects, quote,
};

use self::autoscaler::Unattached;
use crate::{
    Counter, Fleet, Labels, List, MAX_SERVER_BYTES, MAX_SERVERS, Metadata, Port, Template,
    check_key, check_label,
};

const MAX_FLEETS: usize = 1000;
const MAX_PORTS: usize = 50;
/// Agones's capacity for a counter or list that names none.
const DEFAULT_CAPACITY: i64 = 1000;

const KINDS: &[&str] = &["Fleet", "FleetAutoscaler"];
const TOP: &[&str] = &["apiVersion", "kind", "metadata", "spec", "status"];
const SPEC: &[&str] = &[
    "replicas",
    "scheduling",
    "strategy",
    "priorities",
    "allocationOverflow",
    "template",
];
const SERVER_SPEC: &[&str] = &[
    "ports",
    "counters",
    "lists",
    "template",
    "container",
    "health",
    "scheduling",
    "sdkServer",
    "players",
    "eviction",
];
const PORT: &[&str] = &[
    "name",
    "portPolicy",
    "hostPort",
    "containerPort",
    "container",
    "protocol",
    "range",
];
const METADATA: &[&str] = &["labels", "annotations", "name", "generateName", "namespace"];
const HOMES: &[(&str, &[&str])] = &[("spec", SPEC), ("spec.template.spec", SERVER_SPEC)];

/// The fleets may be used only if `findings` has no errors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetReading {
    fleets: Vec<Fleet>,
    autoscalers: Vec<Unattached>,
    pub findings: Findings,
}

impl FleetReading {
    /// `file` is only for messages.
    pub fn of_file(file: &str, bytes: &[u8]) -> Self {
        let report = Report::new(file);
        let documents = documents(&report, bytes);
        let mut reading = Self::default();
        for node in objects(&documents) {
            let Some(object) = report.root(node).map() else {
                continue;
            };
            match kind(&object) {
                Some("Fleet") => reading.fleets.extend(read_fleet(&object)),
                Some(_) => reading.autoscalers.extend(autoscaler::read(&object)),
                None => {}
            }
            if reading.fleets.len().max(reading.autoscalers.len()) > MAX_FLEETS {
                object.error(format_args!(
                    "too many objects; the limit is {MAX_FLEETS} fleets"
                ));
                break;
            }
        }
        reading.findings = report.finish();
        reading
    }

    pub fn absorb(&mut self, other: &Self) {
        self.fleets.extend_from_slice(&other.fleets);
        self.autoscalers.extend_from_slice(&other.autoscalers);
        self.findings.absorb(&other.findings);
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.findings.warnings.clone();
        for each in &self.autoscalers {
            if !self.fleets.iter().any(|fleet| each.names(fleet)) {
                let (namespace, name) = (&each.namespace, &each.fleet);
                warnings.push(format!(
                    "an autoscaler names the fleet {namespace}/{name}, and there is none"
                ));
            }
        }
        warnings.to_vec()
    }

    /// The fleets, if they are usable as one cluster; else every error.
    pub fn into_fleets(self) -> Result<Vec<Fleet>, Vec<String>> {
        let Self {
            mut fleets,
            autoscalers,
            findings,
        } = self;
        let (mut errors, mut names) = (findings.errors, HashSet::new());
        for Fleet {
            namespace, name, ..
        } in &fleets
        {
            if !names.insert((namespace, name)) {
                errors.push(format!(
                    "the fleet {namespace}/{name} is defined twice; rename or remove one"
                ));
            }
        }
        for each in autoscalers {
            if let Some(fleet) = fleets.iter_mut().find(|fleet| each.names(fleet))
                && fleet.autoscaler.replace(each.autoscaler).is_some()
            {
                let (namespace, name) = (each.namespace, each.fleet);
                errors.push(format!(
                    "the fleet {namespace}/{name} has two autoscalers; remove one"
                ));
            }
        }
        let servers: usize = fleets.iter().map(|fleet| fleet.replicas).sum();
        if fleets.len() > MAX_FLEETS || servers > MAX_SERVERS {
            errors.push(format!("the cluster is too large; the limit is {MAX_FLEETS} fleets and {MAX_SERVERS} servers"));
        }
        let bytes = fleets
            .iter()
            .map(|fleet| fleet.replicas * fleet.bytes_per_server());
        if bytes.sum::<usize>() > MAX_SERVER_BYTES {
            let limit = MAX_SERVER_BYTES >> 20;
            errors.push(format!("the servers' labels, annotations, counters and lists are too large; the limit is {limit} MiB in all"));
        }
        if errors.is_empty() {
            Ok(fleets)
        } else {
            Err(errors.to_vec())
        }
    }
}

/// One of [`KINDS`].
fn kind<'a>(object: &'a Field<'_>) -> Option<&'a str> {
    let field = object
        .require("kind", "Fleet")
        .or_else(|| object.refuse("not a Kubernetes object"))?;
    let kind = field.name()?;
    if KINDS.contains(&kind) {
        return object.map_of(TOP, HOMES).and(Some(kind));
    }
    match closest(kind, KINDS).or((!kind.is_ascii()).then_some("Fleet")) {
        Some(meant) => field.error(format_args!(
            "{} is not known; did you mean {meant}?",
            quote(kind)
        )),
        None => object.warn(format_args!(
            "skipped an object of kind {}; only Fleets and FleetAutoscalers are simulated",
            quote(kind)
        )),
    }
    None
}

fn read_fleet(object: &Field<'_>) -> Option<Fleet> {
    let mut fleet = Fleet::new("", 0);
    if let Some(metadata) = object
        .require("metadata", "{name: arena}")
        .and_then(open_metadata)
    {
        fleet.name = metadata
            .object_name("arena", checked_name)
            .unwrap_or_default();
        fleet.namespace = namespace(Some(metadata));
        fleet.metadata = read_metadata(metadata);
    }
    let spec = object
        .require("spec", "{replicas: 5, template: ...}")?
        .map_of(SPEC, HOMES)?;
    let replicas = spec
        .get("replicas")
        .and_then(|field| field.whole_number(0..=MAX_SERVERS as u32));
    if spec.get("replicas").is_none() {
        spec.warn("no replicas, so the fleet starts with no servers");
    }
    fleet.replicas = replicas.unwrap_or(0) as usize;
    let scheduling = spec
        .get("scheduling")
        .and_then(|field| choice(field, &[("Packed", Packed), ("Distributed", Distributed)]));
    fleet.scheduling = scheduling.unwrap_or(Packed);
    fleet.priorities = each_item(spec.get("priorities"), read_priority);
    let overflow = spec
        .get("allocationOverflow")
        .and_then(|field| field.map_of(&["labels", "annotations"], HOMES));
    fleet.overflow = overflow.map(read_metadata).unwrap_or_default();
    fleet.template = read_template(spec.require("template", "{spec: {ports: ...}}")?)?;
    Some(fleet)
}

fn read_template(template: Field<'_>) -> Option<Template> {
    let template = template.map_of(&["metadata", "spec"], HOMES)?;
    let metadata = template
        .get("metadata")
        .and_then(open_metadata)
        .map(read_metadata);
    let spec = template
        .require("spec", "{ports: ...}")?
        .map_of(SERVER_SPEC, HOMES)?;
    let ports = each_item(spec.get("ports"), read_port);
    if ports.len() > MAX_PORTS {
        spec.error(format_args!("too many ports; the limit is {MAX_PORTS}"));
    }
    Some(Template {
        metadata: metadata.unwrap_or_default(),
        ports,
        counters: each_member(spec.get("counters"), read_counter),
        lists: each_member(spec.get("lists"), read_list),
        source: template.node.to_json(),
    })
}

fn namespace(metadata: Option<Field<'_>>) -> String {
    let field = metadata
        .as_ref()
        .and_then(|metadata| metadata.get("namespace"));
    let field = field.filter(|field| field.node.text() != Some(""));
    field
        .and_then(object_name)
        .unwrap_or_else(|| DEFAULT_NAMESPACE.into())
}

/// Servers and tools add keys of their own here, so only a near miss is an error.
fn open_metadata(metadata: Field<'_>) -> Option<Field<'_>> {
    for member in metadata.map()?.members() {
        if let Some(meant) = closest(member.key(), METADATA).filter(|meant| *meant != member.key())
        {
            member.error(format_args!("unknown key; did you mean {meant}?"));
        }
    }
    Some(metadata)
}

fn read_metadata(metadata: Field<'_>) -> Metadata {
    let labels: Labels = each_member(metadata.get("labels"), |field| {
        let value = field.short_text()?;
        checked(field, check_label(field.key(), value), value)
    });
    let annotations = each_member(metadata.get("annotations"), |field| {
        checked(
            field,
            check_key(&field.key().to_ascii_lowercase()),
            field.text()?,
        )
    });
    Metadata {
        labels,
        annotations,
    }
}

fn object_name(field: Field<'_>) -> Option<String> {
    checked_name(field, field.name()?)
}

fn checked_name(field: Field<'_>, name: &str) -> Option<String> {
    checked(field, check_label("name", name), name)
}

fn checked(field: Field<'_>, check: Result<(), String>, value: &str) -> Option<String> {
    check.map_or_else(|fault| field.refuse(fault), |()| Some(value.into()))
}

fn read_priority(priority: Field<'_>) -> Option<Priority> {
    priority.map_of(&["type", "key", "order"], HOMES)?;
    let kind = choice(
        priority.require("type", "Counter")?,
        &[("Counter", Type::Counter), ("List", Type::List)],
    );
    let order = priority.get("order").and_then(|field| {
        choice(
            field,
            &[
                ("Ascending", Order::Ascending),
                ("Descending", Order::Descending),
            ],
        )
    });
    Some(Priority {
        key: priority.require("key", "rooms")?.name()?.into(),
        r#type: kind?.into(),
        order: order.unwrap_or(Order::Ascending).into(),
    })
}

fn read_port(port: Field<'_>) -> Option<Port> {
    port.map_of(PORT, HOMES)?;
    let numbered_by = [
        ("Dynamic", None),
        ("Passthrough", None),
        ("Static", Some("hostPort")),
        ("None", Some("containerPort")),
    ];
    let fixed = match port
        .get("portPolicy")
        .and_then(|field| choice(field, &numbered_by)?)
    {
        Some(key) => Some(
            port.require(key, "7777")?
                .whole_number(1..=u16::MAX.into())? as u16,
        ),
        None => None,
    };
    let protocol = port.get("protocol");
    let is_split = protocol.is_some_and(|field| field.node.text() == Some("TCPUDP"));
    let name = port.get("name").and_then(|field| field.short_text());
    Some(Port {
        name: name.unwrap_or_default().into(),
        fixed,
        is_split,
    })
}

fn unless_null(field: Field<'_>) -> Option<Field<'_>> {
    if field.node.is_null() {
        field.warn("dropped, as Kubernetes drops a key with no value; write {} for the defaults");
        return None;
    }
    Some(field)
}

fn read_counter(counter: Field<'_>) -> Option<Counter> {
    unless_null(counter)?.map_of(&["count", "capacity"], HOMES)?;
    // A counter is 64 bits wide, and "no limit" is often written as a huge capacity.
    let number = |key| {
        let field = counter.get(key)?;
        let huge = field.node.text().and_then(|text| text.parse().ok());
        let huge = huge.filter(|number: &i64| *number > u32::MAX.into());
        huge.or_else(|| field.whole_number(0..=u32::MAX).map(i64::from))
    };
    let count = number("count").unwrap_or(0);
    let capacity = number("capacity").unwrap_or(DEFAULT_CAPACITY);
    if count > capacity {
        counter.warn(format_args!(
            "the count {count} is above the capacity {capacity}"
        ));
    }
    Some(Counter { count, capacity })
}

fn read_list(list: Field<'_>) -> Option<List> {
    unless_null(list)?.map_of(&["values", "capacity"], HOMES)?;
    let capacity = list
        .get("capacity")
        .and_then(|field| field.whole_number(0..=List::MAX_CAPACITY as u32));
    let capacity = capacity.map_or(DEFAULT_CAPACITY, i64::from);
    let mut seen = HashSet::new();
    let mut values = each_item(list.get("values"), |field| field.text().map(String::from));
    values.retain(|value| seen.insert(value.clone()));
    if values.len() as i64 > capacity {
        list.warn(format_args!(
            "there are more values than the capacity {capacity}"
        ));
    }
    Some(List { values, capacity })
}

/// Reads one of `choices`, in any letter case.
fn choice<T: Copy>(field: Field<'_>, choices: &[(&str, T)]) -> Option<T> {
    let text = field.short_text()?;
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|(_, value)| *value).or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        field.refuse(format_args!(
            "{} is not one of {}",
            quote(text),
            names.join(", ")
        ))
    })
}

fn each_item<T>(list: Option<Field<'_>>, read: impl Fn(Field<'_>) -> Option<T>) -> Vec<T> {
    let items = list.iter().filter_map(Field::items).flatten();
    items.filter_map(read).collect()
}

fn each_member<T>(
    map: Option<Field<'_>>,
    read: impl Fn(Field<'_>) -> Option<T>,
) -> BTreeMap<String, T> {
    let map = map.and_then(Field::map);
    let members = map.iter().flat_map(Field::members);
    members
        .filter_map(|field| Some((field.key().to_owned(), read(field)?)))
        .collect()
}
