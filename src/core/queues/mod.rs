//! The queues of `--queues-file`: one pure step that rewrites a call before it is routed.
//!
//! 1. [`Queues::for_call`] finds the first queue that matches the call.
//! 2. [`Queue::headers_for`] gives the headers that the caller did not send.
//! 3. [`Queue::narrow`] draws a version, and puts its labels into the selectors.
//!
//! What comes out is a call that the caller could have sent itself, and it is checked and routed
//! as one. These are not the queues in which calls wait for a server; those are in `routing`.

mod file;
mod headers;
mod index;
pub mod reload;
mod series;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, iter::once, sync::Arc};

use allocgate_api::{Failure, MatchLabels, Request, Server};
use foldhash::HashMap;
use http::{HeaderName, HeaderValue};

use self::index::Index;
pub use self::{
    file::{Reading, read},
    headers::Source,
    series::{Counts, QueueCollector, QueueOutcome, Series},
};
use crate::upstream::Cluster;

/// One entry of the file.
#[derive(Debug, Clone, PartialEq)]
pub struct Rule {
    pub name: String,
    pub matcher: Matcher,
    pub versions: Vec<Version>,
    pub headers: Vec<(&'static HeaderName, Source)>,
}

/// Every condition that is given must hold.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Matcher {
    pub namespace: Option<String>,
    pub client: Option<String>,
    /// One of the call's selectors has all these labels.
    pub selects: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Version {
    /// Its labels as `kubectl --selector` has them, such as `version=v2`.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub weight: u32,
    encoded: MatchLabels,
}

#[derive(Default)]
pub struct Queues {
    all: Vec<Arc<Queue>>,
    index: Index,
}

pub struct Queue {
    pub rule: Rule,
    /// In the file.
    position: usize,
    /// The name as `allocgate-queue` carries it.
    pub header: HeaderValue,
    /// The positions of the versions that have a weight, the heaviest first.
    in_use: Vec<usize>,
    total_weight: u64,
    series: Vec<Arc<Series>>,
}

/// A call's random number. A call keeps it, so its version changes only if the weights do.
#[derive(Debug, Clone, Copy)]
pub struct Lot(pub u32);

impl Queues {
    /// A version that is also in `previous` keeps its counts, so a reload resets no metric.
    pub fn new(rules: &[Rule], previous: &Self) -> Self {
        let series = previous.all.iter().flat_map(|queue| &queue.series);
        let series = HashMap::from_iter(series.map(|series| (series.names(), series)));
        let series_for = |queue: &str, version: &str| match series.get(&(queue, version)) {
            Some(known) => Arc::clone(known),
            None => Arc::new(Series::new(queue, version)),
        };
        let mut queues = Self::default();
        for rule in rules {
            let position = queues.all.len();
            queues.index.add(&rule.matcher, position);
            (queues.all).push(Arc::new(Queue::new(rule.clone(), position, series_for)));
        }
        queues
    }

    pub fn all(&self) -> &[Arc<Queue>] {
        &self.all
    }

    /// Whether the queue is from this reading of the file. Each reload makes every queue anew.
    pub fn has(&self, queue: &Arc<Queue>) -> bool {
        (self.all.get(queue.position)).is_some_and(|own| Arc::ptr_eq(own, queue))
    }

    /// `client` is the caller's name. The time does not grow with the number of queues.
    pub fn for_call(&self, request: &Request, client: Option<&str>) -> Option<&Arc<Queue>> {
        if self.all.is_empty() {
            return None;
        }
        let first_for = |selector: allocgate_api::Selector<'_>| {
            (self.index).first_match(Some(request.namespace()), client, selector.labels())
        };
        Some(&self.all[request.each_selector().filter_map(first_for).min()?])
    }
}

impl Rule {
    /// Whether a selector with this condition chooses its own version. A label that every version
    /// has, such as the game's name, chooses none.
    fn is_a_choice(&self, key: &[u8], value: Option<&[u8]>) -> bool {
        let mut values = self.versions.iter().map(|version| {
            let label = version.labels.iter().find(|(own, _)| own.as_bytes() == key);
            label.map(|(_, own)| own.as_bytes())
        });
        values.clone().any(|own| own.is_some()) && values.any(|own| own.is_none() || own != value)
    }
}

impl Queue {
    fn new(rule: Rule, position: usize, series_for: impl Fn(&str, &str) -> Arc<Series>) -> Self {
        let versions = &rule.versions;
        let mut in_use = Vec::from_iter((0..versions.len()).filter(|at| versions[*at].weight > 0));
        in_use.sort_by_key(|at| Reverse(versions[*at].weight));
        let names = versions.iter().map(|it| it.name.as_str()).chain([""]);
        Self {
            header: Cluster::header_for(&rule.name),
            position,
            in_use,
            total_weight: versions.iter().map(|it| u64::from(it.weight)).sum(),
            series: names.map(|name| series_for(&rule.name, name)).collect(),
            rule,
        }
    }

    /// The request with the drawn version first and the others as fallbacks, and that version's
    /// position. `None` if the request stays as it is.
    pub fn narrow(&self, request: &Request, lot: Lot) -> Result<Option<(Request, usize)>, Failure> {
        let Some(drawn) = self.draw(lot) else {
            return Ok(None);
        };
        let fallbacks = self.in_use.iter().copied().filter(|at| *at != drawn);
        let choices = (once(drawn).chain(fallbacks)).map(|at| &self.rule.versions[at].encoded);
        let narrowed = request.narrowed(choices, |selector| {
            (selector.conditions()).any(|(key, value)| self.rule.is_a_choice(key, value))
        })?;
        Ok(narrowed.map(|request| (request, drawn)))
    }

    fn draw(&self, Lot(lot): Lot) -> Option<usize> {
        let (point, mut reached) = ((u64::from(lot) * self.total_weight) >> u32::BITS, 0);
        self.rule.versions.iter().position(|version| {
            reached += u64::from(version.weight);
            point < reached
        })
    }

    /// The position of this server's version. If it fits several, the `drawn` one comes first.
    pub fn version_on(&self, server: &Server, drawn: Option<usize>) -> Option<usize> {
        let versions = &self.rule.versions;
        let mut candidates = drawn.into_iter().chain(0..versions.len());
        candidates.find(|at| versions[*at].is_on(server))
    }

    /// The part of the calls that draw this version, from 0 to 1.
    pub fn share(&self, version: &Version) -> f64 {
        f64::from(version.weight) / self.total_weight as f64
    }
}

impl Version {
    pub fn new(labels: BTreeMap<String, String>, weight: u32) -> Self {
        Self {
            name: selector_text(&labels),
            encoded: MatchLabels::new(&labels),
            labels,
            weight,
        }
    }

    fn is_on(&self, server: &Server) -> bool {
        (self.labels.iter()).all(|(key, value)| server.label(key) == Some(value.as_bytes()))
    }
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let selects = (!self.selects.is_empty()).then(|| selector_text(&self.selects));
        let conditions = [
            ("namespace", &self.namespace),
            ("client", &self.client),
            ("selects", &selects),
        ];
        let given = (conditions.iter())
            .filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?)));
        match Vec::from_iter(given).join(", ").as_str() {
            "" => out.write_str("every call"),
            text => out.write_str(text),
        }
    }
}

fn selector_text(labels: &BTreeMap<String, String>) -> String {
    Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
}
