//! A fleet's recent reports and our answers to them, and what follows from those alone.

use std::sync::Arc;

use super::{
    Seconds,
    cadence::Cadence,
    delivery::Delivery,
    demand::Demand,
    forecast::{Forecast, Terms},
    late::Late,
    others::Others,
    review::Report,
    rule::Answer,
    seats::Seats,
    sharing::Sharing,
    spread::Load,
};

/// Reviews that come closer together than this are one review that was sent twice.
const REPEATED_WITHIN: Seconds = 0.5;
const GROWTH_SPAN: Seconds = 20.0;
const SAMPLES: f64 = 24.0;
/// A silent fleet is forgotten after this long. Nothing tells us when a fleet is deleted.
const FORGOTTEN_AFTER: Seconds = 900.0;
/// More servers than this in one sync are a fault in the figures.
const MOST_TAKEN: f64 = 1e6;
/// Until an empty fleet's first server shows its capacity, that one is for this many calls.
const MOST_SEATS: f64 = 1000.0;

/// Whether new matches can be placed in a fleet's pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Open,
    Down,
    Drained,
}

#[derive(Clone, Debug)]
pub struct Fleet {
    pub report: Arc<Report>,
    pub answer: Answer,
    /// Whether the latest review came to this replica.
    pub is_ours: bool,
    pub access: Access,
    pub demand: Demand,
    pub load: Load,
    pub others: Others,
    /// When it last served a call that counts for a fleet which had no server.
    pub stood_in_at: Seconds,
    /// When a server was last seen Ready, or taken.
    pub worked_at: Seconds,
    pub delivery: Delivery,
    pub late: Late,
    pub seats: Seats,
    /// The replica that has lately wanted most beyond what we do, by how many servers, and when.
    dissent: (u64, f64, Seconds),
    pub cadence: Cadence,
    /// The reviews, oldest first and thinned out. There is always at least one.
    samples: Vec<Sample>,
    served: Served,
    /// Served calls that the fleet's figures have not shown yet. It is negative while the figures
    /// are ahead of the calls that we have heard of.
    unreported: f64,
}

/// The calls that a fleet has served since its last review.
#[derive(Clone, Copy, Debug, Default)]
struct Served {
    /// Those that got a server each.
    alone: f64,
    /// Those that may share one, the seats that they took, and the servers that we had provided for them.
    sharing: f64,
    seats: f64,
    provided: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub at: Seconds,
    pub ready: f64,
    pub starting: f64,
    /// Servers that no new match can have, and that scaling down leaves alone.
    pub in_use: f64,
    /// A running count of the servers that calls have taken.
    pub took: f64,
    /// A running count of the servers that were provided for sharing calls, less those that they took.
    untaken: f64,
    pub size: u32,
    pub protected: f64,
}

impl Sample {
    fn of(report: &Report, at: Seconds, took: f64) -> Self {
        let status = &report.status;
        let ready = f64::from(status.ready_replicas);
        let in_use = f64::from(status.allocated_replicas) + f64::from(status.reserved_replicas);
        Self {
            at,
            ready,
            starting: (f64::from(status.replicas) - ready - in_use).max(0.0),
            in_use,
            took,
            untaken: 0.0,
            size: status.replicas,
            protected: 0.0,
        }
    }

    /// How many servers have become Ready since then.
    pub fn delivered_since(&self, earlier: &Self) -> f64 {
        (self.ready - earlier.ready + self.took - earlier.took).max(0.0)
    }
}

impl Fleet {
    pub fn new(now: Seconds, report: Arc<Report>) -> Self {
        Self {
            samples: vec![Sample::of(&report, now, 0.0)],
            report,
            answer: Answer::default(),
            is_ours: false,
            access: Access::Open,
            demand: Demand::new(Forecast::new(now)),
            load: Load::default(),
            others: Others::default(),
            stood_in_at: f64::MIN,
            worked_at: now,
            delivery: Delivery::default(),
            late: Late::default(),
            dissent: (0, 0.0, f64::MIN),
            cadence: Cadence::default(),
            served: Served::default(),
            unreported: 0.0,
            seats: Seats::default(),
        }
    }

    pub fn note_served(&mut self, calls: f64, sharing: Option<&Sharing>) {
        let Some(sharing) = sharing else {
            self.served.alone += calls;
            return;
        };
        let fit = sharing.fit(&self.report.capacities);
        self.served.sharing += calls;
        self.served.seats += calls * fit.map_or(1.0, |it| it.seats);
        self.served.provided += calls * self.servers_per_call(Some(sharing));
    }

    pub fn served_since_review(&self) -> f64 {
        self.served.alone + self.served.sharing
    }

    /// Takes in a later review. Returns how many servers calls have taken since the last.
    /// We may yet hear of calls that were served up to `news_delay` before it.
    pub fn observe(&mut self, at: Seconds, report: Arc<Report>, news_delay: Seconds) -> f64 {
        let (last, before, status) = (*self.last(), self.report.status, report.status);
        let at = at.max(last.at);
        // An edit of the FleetAutoscaler brings a review at once, and Agones sometimes sends one twice.
        if report.limits == self.report.limits && at > last.at + REPEATED_WITHIN {
            self.cadence.note_gap(at - last.at);
        }
        self.report = report;

        // Before Agones 1.59 there is no count of allocations, and a match that ends hides one that
        // begins. Where there is one, it runs ahead of the Allocated servers, so the two must not mix.
        let (count, earlier) = match status.allocations {
            0 => (
                status.allocated_replicas.into(),
                before.allocated_replicas.into(),
            ),
            count => (count, before.allocations),
        };
        let reported = (count.saturating_sub(earlier) as f64).min(MOST_TAKEN);
        let Served {
            alone,
            sharing,
            seats,
            provided,
        } = std::mem::take(&mut self.served);
        self.unreported *= (-(at - last.at) / (8.0 * self.horizon())).exp();
        self.unreported += alone + sharing - reported;
        // A review can show a server as taken before we have heard of the call that took it. That call
        // would count twice, so the servers taken within `news_delay` are left until the next review.
        let still_explainable = reported * (news_delay / (at - last.at).max(1.0)).min(1.0);
        let unseen = -self.unreported - still_explainable;
        if unseen > 0.5 {
            self.advance(at);
            self.demand.count_unseen(last.at, at, unseen);
            (self.unreported, self.others.took_at) = (self.unreported + unseen, at);
        }
        let lobbies = (reported - alone).max(0.0);
        self.seats.note(seats, lobbies, at - last.at);
        if let Some(capacity) = self.report.unused_capacity {
            self.seats.note_capacity(capacity, lobbies);
        }

        let took = if status.allocations > 0 {
            reported
        } else {
            reported.max(alone)
        };
        if took > 0.0 || status.ready_replicas > 0 || before.replicas <= before.allocated_replicas {
            self.worked_at = at;
        }
        self.add_sample(Sample {
            untaken: last.untaken + provided - lobbies,
            ..Sample::of(&self.report, at, last.took + took)
        });
        let (mut delivery, mut late, startup) =
            (self.delivery, self.late, self.report.limits.startup);
        delivery.update(|span| self.since(span), startup);
        late.update(self.since(startup), startup, at - last.at);
        (self.delivery, self.late) = (delivery, late);
        took
    }

    pub fn note_answer(&mut self, answer: Answer) {
        let last = self.samples.last_mut().expect("never empty");
        (last.size, last.protected) = (
            answer.size,
            last.protected.max(answer.held.protected.into()),
        );
        self.answer = answer;
    }

    /// Takes in another replica's answer.
    pub fn hear_answer(&mut self, now: Seconds, replica: u64, answer: Answer) {
        self.is_ours = false;
        self.note_answer(answer);
        let beyond = (f64::from(answer.coming) - self.coming()).max(0.0);
        if replica == self.dissent.0 || beyond >= self.dissent(now) {
            self.dissent = (replica, beyond, now);
        }
    }

    /// The spare servers that this replica wants for the calls to come.
    pub fn coming(&self) -> f64 {
        self.demand.forecast.stock() + self.load.overflow
    }

    /// How many more another replica wants. Replicas hear of calls in different orders, so their
    /// forecasts can differ. Each keeps the largest, or one would delete what the other starts.
    pub fn dissent(&self, now: Seconds) -> f64 {
        let (_, servers, at) = self.dissent;
        let is_recent = now < at + self.horizon().max(10.0 * self.cadence.sync());
        if is_recent { servers } else { 0.0 }
    }

    /// Whether another replica's answer at that time is later than the last that we know of. The
    /// times are only roughly comparable, so the answers' numbers decide between close ones.
    pub fn is_behind(&self, at: Seconds, answer: &Answer) -> bool {
        let later_by = at - self.last().at;
        later_by > 0.5 || later_by > -0.5 && answer.number > self.answer.number
    }

    /// Moves the forecast's clock, before calls are counted.
    pub fn advance(&mut self, now: Seconds) {
        let (horizon, at_once) = (self.horizon(), self.report.limits.at_once);
        self.demand.forecast.advance(now, horizon, at_once);
    }

    /// Brings the forecast up to date.
    pub fn update(&mut self, now: Seconds) {
        let limits = &self.report.limits;
        let terms = Terms {
            horizon: self.horizon(),
            sync: self.cadence.sync(),
            at_once: limits.at_once,
            ending_rate: self.ending_rate(),
            late: self.late.servers(),
            ran_dry: (self.samples.windows(2)).any(|it| it[0].ready <= it[1].took - it[0].took),
            is_supplied: self.is_usable(now)
                && self.delivery.slow_rate.is_none()
                && self.answer.size < limits.max,
        };
        let has_ready = self.report.status.ready_replicas > 0;
        self.demand.update(now, limits.startup, terms, has_ready);
    }

    /// The part of a server that a call needs.
    pub fn servers_per_call(&self, sharing: Option<&Sharing>) -> f64 {
        let Some(sharing) = sharing else {
            return 1.0;
        };
        if let Some(seats) = self.report.limits.seats {
            return 1.0 / f64::from(seats);
        }
        match sharing.fit(&self.report.capacities) {
            None if sharing.takes_seats() && self.report.status.replicas == 0 => 1.0 / MOST_SEATS,
            fit => self.seats.servers_per_call(fit),
        }
    }

    /// How many servers' worth of calls have got, in a horizon, the seats that other players had left.
    pub fn refills(&self) -> f64 {
        let (first, last) = (self.since(self.horizon())[0], self.last());
        // Up to one server's worth may have gone to a lobby that had opened before.
        let refills = (last.untaken - first.untaken - 1.0).max(0.0);
        refills * self.horizon() / (last.at - first.at).max(self.horizon())
    }

    pub fn last(&self) -> &Sample {
        self.samples.last().expect("never empty")
    }

    /// How far ahead an answer must provide: a server that is not asked for now can serve no
    /// call before then.
    pub fn horizon(&self) -> Seconds {
        self.report.limits.startup + self.cadence.sync()
    }

    pub fn is_reporting(&self, now: Seconds) -> bool {
        now - self.last().at <= self.cadence.patience()
    }

    /// Whether calls can reach the fleet, and our answers size it.
    pub fn is_usable(&self, now: Seconds) -> bool {
        self.access == Access::Open && self.is_reporting(now)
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

    /// How fast the number of servers in use is rising, in servers a second.
    pub fn growth(&self) -> f64 {
        let (first, last) = (self.since(GROWTH_SPAN)[0], self.last());
        (last.in_use - first.in_use).max(0.0) / (last.at - first.at).max(GROWTH_SPAN)
    }

    /// The servers that the last review shows as taken, by calls that we still expect to hear of.
    pub fn taken_by_unheard_calls(&self) -> f64 {
        (-self.unreported).round().max(0.0)
    }

    /// Whether the fleet's figures may leave out servers that calls take.
    pub fn hides_allocations(&self) -> bool {
        let status = &self.report.status;
        status.allocations == 0 && status.allocated_replicas > 0
    }

    /// How many matches have lately ended in a second.
    fn ending_rate(&self) -> f64 {
        let (first, last) = (self.samples[0], self.last());
        let ended = (last.took - first.took) - (last.in_use - first.in_use);
        ended.max(0.0) / (last.at - first.at).max(self.horizon())
    }

    fn add_sample(&mut self, mut sample: Sample) {
        let span = GROWTH_SPAN.max(2.0 * self.horizon());
        if let [.., older, newer] = self.samples[..]
            && newer.at - older.at < span / SAMPLES
        {
            self.samples.pop();
            sample.protected = newer.protected;
        }
        self.samples.push(sample);
        let old = self.samples.len() - self.since(span).len();
        self.samples.drain(..old);
    }
}
