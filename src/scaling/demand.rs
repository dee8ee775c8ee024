//! The calls whose first choice is one fleet.

use std::{ops::Range, sync::Arc};

use super::{
    Seconds,
    forecast::{Forecast, Terms},
    kind::Kind,
    ledger::Try,
    retries::Retries,
    shortage::Pace,
};

/// A fleet remembers this many kinds of call, to know where its overflow would go.
const MAX_KINDS: usize = 32;
/// A kind's weight among those fades over about this many later calls.
const KIND_MEMORY: f64 = 100.0;

#[derive(Clone, Debug)]
pub struct Demand {
    pub forecast: Forecast,
    pub retries: Retries,
    /// The kinds of the latest calls, each with its weight.
    pub kinds: Vec<(Arc<Kind>, f64)>,
    /// Every call so far, with a caller's retries as one: those served at once, and the others.
    pub at_once: f64,
    pub not_at_once: f64,
    /// The part of a server that the latest call wanted.
    servers_per_call: f64,
}

/// Some calls of one kind, as far as they fall on one fleet.
#[derive(Clone, Copy)]
pub struct Calls {
    pub count: f64,
    /// The fleet's part of each call, where a tier has several fleets.
    pub part: f64,
    pub servers_per_call: f64,
}

/// How a call began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Served,
    /// It got a server at once, from a later choice. That is a miss for this fleet's margin.
    ServedElsewhere,
    Unserved,
}

impl Calls {
    pub fn servers(self) -> f64 {
        self.count * self.part * self.servers_per_call
    }
}

impl Demand {
    pub fn new(forecast: Forecast) -> Self {
        Self {
            forecast,
            retries: Retries::default(),
            kinds: Vec::new(),
            at_once: 0.0,
            not_at_once: 0.0,
            servers_per_call: 1.0,
        }
    }

    /// Counts calls that got a server or began to wait, or that have a key.
    pub fn come(&mut self, now: Seconds, calls: Calls, attempt: Try, start: Start) {
        self.count_refused(now);
        let new = self.retries.come(now, calls.servers(), attempt);
        self.note_size(calls);
        self.forecast.count(new, start != Start::Served);
        let counted = match attempt == Try::Unknown && self.retries.counts_every_call() {
            true => calls.servers(),
            false => new,
        };
        match start {
            Start::Unserved => self.not_at_once += counted / self.servers_per_call,
            _ => self.at_once += counted / self.servers_per_call,
        }
    }

    /// Counts calls without a key that were refused.
    pub fn refuse(&mut self, now: Seconds, calls: Calls, time: Range<Seconds>) {
        if calls.servers_per_call != self.servers_per_call {
            self.count_refused(now);
        }
        self.note_size(calls);
        self.retries.refuse(now, time, calls.servers());
        if self.retries.counts_every_call() {
            self.not_at_once += calls.count * calls.part;
        }
    }

    /// Counts servers that calls took since `from`, unseen by the gateway. Callers that were refused
    /// here, and so have been counted, may have got them from another replica.
    pub fn count_unseen(&mut self, from: Seconds, now: Seconds, servers: f64) {
        self.count_refused(now);
        let new = self.retries.come_unseen(now, servers);
        self.forecast.count_unseen(from, now, new);
    }

    pub fn note_kind(&mut self, kind: &Arc<Kind>, calls: f64) {
        let fading = (-calls / KIND_MEMORY).exp();
        self.kinds
            .iter_mut()
            .for_each(|(_, weight)| *weight *= fading);
        if let Some((_, weight)) = self.kinds.iter_mut().find(|(it, _)| Arc::ptr_eq(it, kind)) {
            *weight += calls;
            return;
        }
        if self.kinds.len() == MAX_KINDS {
            self.kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
            self.kinds.pop();
        }
        self.kinds.push((kind.clone(), calls));
    }

    pub fn update(&mut self, now: Seconds, startup: Seconds, terms: Terms, has_ready: bool) {
        self.count_refused(now);
        let pace = Pace {
            startup,
            horizon: terms.horizon,
            call_size: self.forecast.call_size(),
            has_ready,
        };
        // These callers came some time ago, so they must not look like a rise in the traffic.
        let hidden = self.retries.find_hidden_callers(now, pace.call_size);
        self.not_at_once += hidden / self.servers_per_call;
        self.retries.update(now, pace);
        let least_rate = self.retries.believed_rate();
        self.forecast.update(now, terms, least_rate);
    }

    fn note_size(&mut self, calls: Calls) {
        self.servers_per_call = calls.servers_per_call;
        (self.forecast).set_call_size(calls.part * calls.servers_per_call);
    }

    /// Counts the new callers among the latest refusals.
    fn count_refused(&mut self, now: Seconds) {
        let new = self.retries.count_refused(now);
        self.forecast.count(new, true);
        if !self.retries.counts_every_call() {
            self.not_at_once += new / self.servers_per_call;
        }
    }
}
