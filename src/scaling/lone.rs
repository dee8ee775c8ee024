//! The rule for one fleet that gets all the calls, on a clock that its user supplies.

use std::sync::Arc;

use super::{
    Seconds,
    demand::{Calls, Start},
    fleet::Fleet,
    ledger::Try,
    review::{self, Report, Status},
    rule,
    sharing::Sharing,
};

pub struct LoneFleet {
    /// The report of the last review, with which the next begins.
    report: Arc<Report>,
    /// `None` until the first call or review.
    fleet: Option<Fleet>,
    is_reviewed: bool,
    /// Calls that were not served at once, and that no review has yet seen end.
    waiting: u32,
}

impl LoneFleet {
    /// `query` is that of the webhook's URL. The error is the cause.
    pub fn new(query: &str) -> Result<Self, String> {
        let report = Report {
            limits: review::limits(query)?,
            ..Report::default()
        };
        Ok(Self {
            report: Arc::new(report),
            fleet: None,
            is_reviewed: false,
            waiting: 0,
        })
    }

    /// Counts a call, once, when it arrives. `at_once` is whether it found a server.
    pub fn call(&mut self, now: Seconds, at_once: bool) {
        let fleet = (self.fleet).get_or_insert_with(|| Fleet::new(now, self.report.clone()));
        let sharing = sharing(fleet);
        let calls = Calls {
            count: 1.0,
            part: 1.0,
            servers_per_call: fleet.servers_per_call(sharing.as_ref()),
        };
        let start = if at_once {
            Start::Served
        } else {
            Start::Unserved
        };
        fleet.advance(now);
        fleet.demand.come(now, calls, Try::First, start);
        match at_once {
            true => fleet.note_served(1.0, sharing.as_ref()),
            false => self.waiting += 1,
        }
    }

    /// Returns the fleet's new size. `waiting` counts the calls that wait for a server.
    pub fn review(&mut self, now: Seconds, status: Status, waiting: u32) -> u32 {
        let report = Arc::new(Report {
            status,
            ..Report::clone(&self.report)
        });
        let fleet = (self.fleet).get_or_insert_with(|| Fleet::new(now, report.clone()));
        let sharing = sharing(fleet);
        // The calls that no longer wait are taken to have been served.
        let served = std::mem::replace(&mut self.waiting, waiting).saturating_sub(waiting);
        if served > 0 {
            fleet.note_served(served.into(), sharing.as_ref());
        }
        let change = match std::mem::replace(&mut self.is_reviewed, true) {
            true => Some(rule::observe(fleet, now, report, 0.0)),
            false => {
                let demand = fleet.demand.clone();
                *fleet = Fleet::new(now, report);
                fleet.demand = demand;
                None
            }
        };
        fleet.update(now);
        fleet.load.waiting = f64::from(waiting) * fleet.servers_per_call(sharing.as_ref());
        rule::answer(fleet, now, change)
    }
}

fn sharing(fleet: &Fleet) -> Option<Sharing> {
    fleet.report.limits.seats.map(|_| Sharing::default())
}
