//! What one replica knows of all calls and fleets. It has no clock and no lock of its own.
//!
//! [`Planner::plan`] does the work that depends on how many fleets and kinds of call there are. A
//! review then reads only its own fleet.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Seconds,
    cadence::Cadence,
    demand::Demand,
    fleet::{Access, Fleet},
    fleets::{Fleets, TooManyFleets},
    forecast::Forecast,
    kind::{Kind, Pool},
    ledger::{Event, KeyNews, Tallies},
    needs,
    paths::Paths,
    review::Report,
    rule::{self, Change},
    share::{NEWS_LIFETIME, News, Review, Share},
    spread::{ByKind, spread},
    unmatched::{Missed, Unmatched},
};

/// A replica that has said nothing for this long is taken to be dead.
pub const SHARE_LIFETIME: Seconds = 5.0;
/// Up to this many fleets and kinds of call, planning is so quick that each review can begin with it.
const FEW: usize = 32;

#[derive(Default)]
pub struct Planner {
    /// Tells this replica's shares from the others'.
    id: u64,
    pub fleets: Fleets,
    pub unmatched: Unmatched,
    /// The waiting calls of all replicas.
    pub waiting: ByKind,
    /// This replica's calls that found no server, and whose selectors no fleet meets.
    pub unmatched_calls: u64,
    paths: Paths,
    own_waiting: ByKind,
    news: News,
    peers: BTreeMap<u64, Peer>,
    /// When a share last told of every fleet that this replica has reviewed.
    told_all_at: Option<Seconds>,
    /// When the other replicas' shares were last read.
    heard_at: Option<Seconds>,
}

struct Peer {
    /// When its share was written, by our clock.
    at: Seconds,
    /// The number of its last batch of events that we have counted.
    batch: u64,
    waiting: Vec<(Arc<Kind>, u32)>,
}

/// A review that has been taken in, and not yet answered.
pub struct Asked {
    fleet: usize,
    change: Option<Change>,
}

impl Planner {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            ..Self::default()
        }
    }

    pub fn is_small(&self) -> bool {
        self.fleets.all().len() <= FEW && self.paths.count() <= FEW
    }

    /// The longest time from a call to our hearing of it. With only a [`FEW`] fleets, this replica's
    /// calls are counted before each review. Otherwise they lag, as other replicas' calls always do.
    fn news_delay(&self) -> Seconds {
        match self.is_small() && self.peers.is_empty() {
            true => 0.0,
            false => SHARE_LIFETIME,
        }
    }

    /// Counts what this replica's ledger has handed over.
    pub fn count(&mut self, now: Seconds, (tallies, keys): (Tallies, Vec<KeyNews>)) {
        self.own_waiting.clear();
        for (kind, tally) in &tallies {
            if tally.waiting > 0 {
                self.own_waiting.insert(kind.clone(), tally.waiting.into());
            }
            for (event, calls) in &tally.events {
                let is_matched = self.count_event(now, kind, event, *calls);
                if !is_matched && matches!(event, Event::Waits(_) | Event::Refused { .. }) {
                    self.unmatched_calls += u64::from(*calls);
                }
            }
        }
        self.news.add(now, tallies, keys);
    }

    /// Brings every fleet's forecast and load up to date.
    pub fn plan(&mut self, now: Seconds, access: impl Fn(&Pool) -> Access) {
        let mut accesses = BTreeMap::new();
        for fleet in self.fleets.all_mut() {
            let pool = &fleet.report.pool;
            fleet.access = match accesses.get(pool) {
                Some(known) => *known,
                None => *accesses.entry(pool.clone()).or_insert(access(pool)),
            };
        }
        let (fleets, paths) = (&self.fleets, &mut self.paths);
        let is_met = |kind: &Arc<Kind>| paths.get(now, kind, fleets).is_met(now, fleets);
        for entry in self.unmatched.tidy(now, is_met) {
            let path = self.paths.get(now, &entry.kind, &self.fleets);
            for missed in entry.events {
                path.count(now, &mut self.fleets, &missed.event, missed.calls.into());
            }
        }
        (self.fleets.all_mut().iter_mut()).for_each(|fleet| fleet.update(now));

        self.peers.retain(|_, peer| now < peer.at + SHARE_LIFETIME);
        self.waiting.clone_from(&self.own_waiting);
        for (kind, calls) in self.peers.values().flat_map(|peer| &peer.waiting) {
            *self.waiting.entry(kind.clone()).or_default() += f64::from(*calls);
        }
        self.note_unmatched_waiting(now);
        spread(now, &mut self.fleets, &mut self.paths, &self.waiting);
        self.paths.tidy(now);
    }

    /// An edit can leave calls without a fleet after they have begun to wait, and no event tells of that.
    fn note_unmatched_waiting(&mut self, now: Seconds) {
        for kind in self.waiting.keys() {
            let path = self.paths.get(now, kind, &self.fleets);
            if !path.is_met(now, &self.fleets) {
                self.unmatched.add_waiting(now, kind, &self.waiting);
            }
        }
    }

    /// Drops the fleets that have long been silent, or whose pool is no longer `known`.
    pub fn tidy(&mut self, now: Seconds, known: impl Fn(&Pool) -> bool) {
        (self.fleets).retain(|fleet| !fleet.is_forgotten(now) && known(&fleet.report.pool));
    }

    pub fn ask(&mut self, now: Seconds, mut report: Report) -> Result<Asked, TooManyFleets> {
        Ok(match self.fleets.find(&report.pool, &report.name) {
            Some(fleet) => {
                let report = self.fleets.follow(fleet, report);
                let news_delay = self.news_delay();
                let change = Some(rule::observe(
                    &mut self.fleets[fleet],
                    now,
                    report,
                    news_delay,
                ));
                Asked { fleet, change }
            }
            None => {
                needs::carry_over(&mut report, None);
                let mut fleet = Fleet::new(now, Arc::new(report));
                fleet.others.heard_at = self.heard_at.unwrap_or(f64::MIN);
                let (fleet, change) = (self.fleets.add(now, fleet)?, None);
                Asked { fleet, change }
            }
        })
    }

    pub fn answer(&mut self, now: Seconds, Asked { fleet, change }: Asked) -> u32 {
        let fleet = &mut self.fleets[fleet];
        fleet.is_ours = true;
        fleet.update(now);
        rule::answer(fleet, now, change)
    }

    pub fn share(&mut self, now: Seconds) -> Share {
        // Older reviews are of use only to a replica that has just started, so most shares leave
        // them out.
        let tells_all = self.told_all_at.is_none_or(|at| now > at + NEWS_LIFETIME);
        self.told_all_at = self.told_all_at.filter(|_| !tells_all).or(Some(now));
        let ours = self.fleets.all().iter().filter(|fleet| fleet.is_ours);
        let told = ours.filter(|it| tells_all || now < it.last().at + NEWS_LIFETIME);
        let reviews = Vec::from_iter(told.map(|fleet| Review {
            at: fleet.last().at,
            report: fleet.report.clone(),
            answer: fleet.answer,
            lessons: fleet.demand.forecast.lessons(now),
            seats: fleet.seats,
        }));
        let (fleets, paths) = (&self.fleets, &mut self.paths);
        let has_fleet = |kind: &Arc<Kind>| paths.get(now, kind, fleets).fleets().next().is_some();
        Share {
            replica: self.id,
            now,
            kinds: self.news.kinds(&self.own_waiting, has_fleet),
            keys: self.news.keys(),
            reviews,
        }
    }

    /// Takes in the other replicas' shares, which must have been moved to our clock.
    pub fn hear(&mut self, now: Seconds, shares: Vec<Share>) {
        self.heard_at = Some(now);
        (self.fleets.all_mut().iter_mut()).for_each(|fleet| fleet.others.heard_at = now);
        // Calls go first, so that the servers which a review shows as taken are known to be theirs.
        let mut reviews = Vec::new();
        for share in shares {
            let heard = self.peers.get(&share.replica).map_or(0, |peer| peer.batch);
            let mut peer = Peer {
                at: share.now,
                batch: heard,
                waiting: Vec::new(),
            };
            for (kind, calls) in share.kinds {
                for (batch, event, calls) in calls.events.iter().filter(|it| it.0 > heard) {
                    peer.batch = peer.batch.max(*batch);
                    self.count_event(now, &kind, event, *calls);
                }
                peer.waiting
                    .extend((calls.waiting > 0).then_some((kind, calls.waiting)));
            }
            self.peers.insert(share.replica, peer);
            reviews.extend(share.reviews.into_iter().map(|it| (share.replica, it)));
        }
        reviews.sort_by(|a, b| a.1.at.total_cmp(&b.1.at));
        for (replica, review) in reviews {
            self.hear_review(now, replica, review);
        }
    }

    fn hear_review(&mut self, now: Seconds, replica: u64, review: Review) {
        let (at, report) = (review.at.min(now), review.report);
        let number = match self.fleets.find(&report.pool, &report.name) {
            Some(number) if !self.fleets[number].is_behind(at, &review.answer) => return,
            Some(number) => {
                let report = self.fleets.follow(number, Arc::unwrap_or_clone(report));
                let news_delay = self.news_delay();
                self.fleets[number].observe(at, report, news_delay);
                number
            }
            None => {
                let mut fleet = Fleet::new(at, report);
                fleet.cadence = Cadence::assumed(review.answer.sync.into());
                fleet.seats = review.seats;
                fleet.demand = Demand::new(Forecast::taught(now, fleet.horizon(), review.lessons));
                fleet.update(now);
                let Ok(number) = self.fleets.add(now, fleet) else {
                    return;
                };
                number
            }
        };
        self.fleets[number].hear_answer(now, replica, review.answer);
    }

    /// Returns whether a fleet meets the calls' selectors.
    fn count_event(&mut self, now: Seconds, kind: &Arc<Kind>, event: &Event, calls: u32) -> bool {
        let path = self.paths.get(now, kind, &self.fleets);
        let is_matched = path.count(now, &mut self.fleets, event, calls.into());
        if !is_matched {
            let is_lost = path.fleets().next().is_none() && !matches!(event, Event::Served { .. });
            let missed = Missed {
                at: now,
                event: event.clone(),
                calls,
            };
            self.unmatched.note(&path.kind, missed, is_lost);
        }
        is_matched
    }
}
