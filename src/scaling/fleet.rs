//! A fleet's recent reports and our answers to them, and what follows from those alone.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Seconds, kind::Pool};

/// The sync interval is taken to be Agones's default until the reviews show the real one.
const ASSUMED_SYNC: Seconds = 30.0;
const GROWTH_SPAN: Seconds = 20.0;
const SAMPLES: f64 = 24.0;
/// A silent fleet is forgotten after this long. Nothing tells us when a fleet is deleted.
const FORGOTTEN_AFTER: Seconds = 900.0;

/// One review: the fleet, its figures, and the webhook URL's query.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub pool: Pool,
    pub name: String,
    pub limits: Limits,
    pub status: Status,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub max: u32,
    pub min: u32,
    pub buffer: u32,
    pub startup: Seconds,
    /// The labels that the fleet's servers carry, `agones.dev/fleet` included.
    pub labels: BTreeMap<String, String>,
}

/// A fleet's status, as Agones sends it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub replicas: u32,
    pub ready_replicas: u32,
    pub reserved_replicas: u32,
    pub allocated_replicas: u32,
    /// A running count of allocations. It is always 0 before Agones 1.59.
    pub allocations: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fleet {
    pub report: Report,
    /// Of two replicas' copies, the one with more reviews is newer.
    pub reviews: u64,
    /// The times between the latest reviews, newest first.
    gaps: Vec<Seconds>,
    /// The reviews, oldest first and thinned out. There is always at least one.
    samples: Vec<Sample>,
    pub grant: Grant,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub at: Seconds,
    pub ready: f64,
    pub taken: f64,
    /// The answer to this review.
    pub target: u32,
    /// Servers that calls have taken so far. A lower bound without [`Status::allocations`].
    pub took: f64,
    /// Servers that have become Ready so far, as far as `took` shows them.
    delivered: f64,
}

/// The servers that the last answer asked for beyond those in use.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub for_waiting: f64,
    pub spare: f64,
    /// How much longer the `spare` servers are kept even if they are not needed.
    pub held_for: Seconds,
    /// For this much longer, a rise in replicas that we did not order is taken to be a rolling
    /// update's surge.
    pub wary_for: Seconds,
    /// Whether the fleet was failing to deliver the servers that it had been asked for.
    pub was_slow: bool,
}

impl Status {
    /// Servers that no new match can have, and that scaling down leaves alone.
    pub fn taken(&self) -> f64 {
        f64::from(self.allocated_replicas) + f64::from(self.reserved_replicas)
    }
}

impl Fleet {
    /// The fleet after this report, with no answer yet.
    pub fn observe(known: Option<&Self>, report: Report, now: Seconds) -> Self {
        let status = report.status;
        let mut sample = Sample {
            at: now,
            ready: status.ready_replicas.into(),
            taken: status.taken(),
            target: status.replicas,
            took: 0.0,
            delivered: 0.0,
        };
        let Some(known) = known else {
            return Self {
                report,
                reviews: 1,
                gaps: Vec::new(),
                samples: vec![sample],
                grant: Grant::default(),
            };
        };
        let (last, before) = (known.last(), known.report.status);
        let took = (status.allocations.saturating_sub(before.allocations) as f64)
            .max(sample.taken - last.taken);
        sample.at = now.max(last.at);
        sample.took = last.took + took;
        sample.delivered = last.delivered + (sample.ready - last.ready + took).max(0.0);

        let mut fleet = Self {
            report,
            reviews: known.reviews + 1,
            ..known.clone()
        };
        fleet.gaps.truncate(2);
        fleet.gaps.insert(0, sample.at - last.at);
        let span = GROWTH_SPAN.max(2.0 * fleet.horizon());
        if let [.., older, newer] = fleet.samples[..]
            && newer.at - older.at < span / SAMPLES
        {
            fleet.samples.pop();
        }
        fleet.samples.push(sample);
        let old = fleet.samples.len() - fleet.since(span).len();
        fleet.samples.drain(..old);
        fleet
    }

    pub fn answer(&mut self, target: u32, grant: Grant) {
        self.samples.last_mut().expect("never empty").target = target;
        self.grant = grant;
    }

    /// Moves its times from another replica's clock to ours.
    pub fn shift(&mut self, by: Seconds) {
        self.samples.iter_mut().for_each(|sample| sample.at += by);
    }

    pub fn is_whole(&self) -> bool {
        !self.samples.is_empty()
    }

    pub fn id(&self) -> (&Pool, &str) {
        (&self.report.pool, &self.report.name)
    }

    pub fn last(&self) -> &Sample {
        self.samples.last().expect("never empty")
    }

    /// The autoscaler's sync interval. It is the median gap, since an edit brings a review early
    /// and an outage brings one late.
    pub fn sync(&self) -> Seconds {
        let mut gaps = self.gaps.clone();
        gaps.sort_by(f64::total_cmp);
        match gaps[..] {
            [] | [..0.5] => ASSUMED_SYNC,
            _ => gaps[gaps.len() / 2].max(1.0),
        }
    }

    /// How far ahead an answer must provide: a server that is not asked for now can serve no
    /// call before then.
    pub fn horizon(&self) -> Seconds {
        self.report.limits.startup + self.sync()
    }

    pub fn is_reporting(&self, now: Seconds) -> bool {
        now - self.last().at <= (3.0 * self.sync()).max(10.0)
    }

    pub fn is_forgotten(&self, now: Seconds) -> bool {
        !self.is_reporting(now - FORGOTTEN_AFTER)
    }

    /// The samples of the last `span` seconds, and the one before.
    pub fn since(&self, span: Seconds) -> &[Sample] {
        let from = self.last().at - span;
        let within = self.samples.partition_point(|sample| sample.at <= from);
        &self.samples[within.saturating_sub(1)..]
    }

    /// By how much a figure rose over the last `span` seconds.
    pub fn rise(&self, span: Seconds, figure: impl Fn(&Sample) -> f64) -> f64 {
        let (last, from) = (self.last(), self.last().at - span);
        let start = match self.since(span) {
            [a, b, ..] if a.at < from => {
                figure(a) + (figure(b) - figure(a)) * (from - a.at) / (b.at - a.at)
            }
            samples => figure(&samples[0]),
        };
        (figure(last) - start).max(0.0)
    }

    /// How fast the number of servers in use is rising, in servers a second.
    pub fn growth(&self) -> f64 {
        self.rise(GROWTH_SPAN, |sample| sample.taken) / GROWTH_SPAN
    }

    /// If the fleet has had ample time for the servers asked of it and has not delivered them,
    /// returns how many a second it does deliver. `serving` is how many a second we see calls take
    /// from it.
    pub fn slow_delivery(&self, serving: f64) -> Option<f64> {
        let patience = 1.5 * self.report.limits.startup + 2.0;
        let samples = self.since(patience);
        let (last, earlier) = samples.split_last()?;
        let first = earlier.first().filter(|s| s.at <= last.at - patience)?;
        let missing = |sample: &Sample| f64::from(sample.target) - sample.taken - sample.ready;
        let owed = earlier.iter().map(missing).fold(f64::MAX, f64::min);
        let (time, reported) = (last.at - first.at, last.delivered - first.delivered);
        let delivered = reported.max(last.ready - first.ready + serving * time);
        // Both counts can miss servers, so a fleet that always has one Ready is never called slow.
        let is_dry = reported == 0.0 || samples.iter().any(|sample| sample.ready == 0.0);
        let is_behind = self.grant.was_slow || delivered < owed;
        (owed >= 1.0 && is_behind && is_dry).then_some(delivered / time)
    }
}

/// Every fleet that is known, sorted by pool and name.
#[derive(Clone, Debug, Default)]
pub struct Fleets(Vec<Arc<Fleet>>);

impl Fleets {
    pub fn all(&self) -> &[Arc<Fleet>] {
        &self.0
    }

    /// The fleets of one pool, each with its index in [`all`](Self::all).
    pub fn in_pool(&self, pool: &Pool) -> impl Iterator<Item = (usize, &Fleet)> {
        let start = self.0.partition_point(|fleet| fleet.id().0 < pool);
        let rest = (start..).zip(self.0[start..].iter().map(|fleet| &**fleet));
        rest.take_while(move |(_, fleet)| fleet.id().0 == pool)
    }

    pub fn get(&self, id: (&Pool, &str)) -> Option<&Fleet> {
        self.find(id).ok().map(|place| &*self.0[place])
    }

    /// Adds or replaces a fleet, and returns its index.
    pub fn put(&mut self, fleet: Arc<Fleet>) -> usize {
        let found = self.find(fleet.id());
        match found {
            Ok(place) => self.0[place] = fleet,
            Err(place) => self.0.insert(place, fleet),
        }
        found.unwrap_or_else(|place| place)
    }

    pub fn retain(&mut self, keep: impl Fn(&Fleet) -> bool) {
        self.0.retain(|fleet| keep(fleet));
    }

    fn find(&self, id: (&Pool, &str)) -> Result<usize, usize> {
        self.0.binary_search_by(|fleet| fleet.id().cmp(&id))
    }
}
