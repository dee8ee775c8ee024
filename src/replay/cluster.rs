//! One Agones fleet on one node, which jumps from event to event.
//!
//! The simulator's model keeps every GameServer with its labels. This one mostly counts them,
//! because a search for the best buffer plays a million calls twenty times.

use std::{cmp::Reverse, collections::BinaryHeap};

use allocgate_scaling::{LoneFleet, Status};

use crate::{
    Millis, Scheduling, Settings, calls::Call, millis, report::Axis, seconds, starting::Starting,
};

const NEVER: Millis = Millis::MAX;

pub enum Autoscaler {
    Webhook(Box<LoneFleet>),
    /// Agones's Buffer policy, with this `bufferSize`.
    Buffer(u32),
}

/// What became of a fleet's calls under one autoscaler.
#[derive(Clone, Default)]
pub struct Outcome {
    pub at_once: usize,
    /// The waits of the calls that got a server later.
    pub waits: Vec<Millis>,
    pub gave_up: usize,
    /// Calls that found the fleet scaled down to zero. Those before its first match do not count.
    pub found_empty: usize,
    /// Servers that went from Ready to Allocated.
    pub matches: u64,
    /// The most servers that the fleet had.
    pub peak: u32,
    /// For each step of the axis, the server-milliseconds spent Ready or starting.
    pub idle: Vec<f64>,
    /// For each step of the axis, the calls that found no server.
    pub missed: Vec<f64>,
}

/// The Allocated server that still has seats. It ends when its last player leaves.
struct Lobby {
    free_seats: u32,
    ends: Millis,
}

pub struct Cluster<'a> {
    settings: &'a Settings,
    axis: Axis,
    calls: &'a [Call],
    autoscaler: Autoscaler,
    startup: Millis,
    wait: Millis,
    now: Millis,
    /// The step of the axis that `now` is in, and when it ends.
    step: (usize, Millis),
    next_review: Millis,
    /// The calls that wait are `calls[first_waiting..arrived]`.
    first_waiting: usize,
    arrived: usize,
    replicas: u32,
    starting: Starting,
    ready: u32,
    lobby: Option<Lobby>,
    /// When each full server's match ends.
    full: BinaryHeap<Reverse<Millis>>,
    outcome: Outcome,
}

impl<'a> Cluster<'a> {
    /// The fleet just before its first call, with what its autoscaler keeps when nobody calls.
    pub fn new(settings: &'a Settings, axis: Axis, calls: &'a [Call], scaler: Autoscaler) -> Self {
        let buffer = match scaler {
            Autoscaler::Webhook(_) => settings.buffer,
            Autoscaler::Buffer(size) => size,
        };
        let replicas = buffer.clamp(settings.min, settings.limit());
        let now = calls[0].at;
        Self {
            settings,
            axis,
            calls,
            autoscaler: scaler,
            startup: millis(settings.startup),
            wait: millis(settings.wait),
            now,
            step: (axis.step(now), axis.end_of(axis.step(now))),
            next_review: now,
            first_waiting: 0,
            arrived: 0,
            replicas,
            starting: Starting::new(),
            ready: replicas,
            lobby: None,
            full: BinaryHeap::new(),
            outcome: Outcome {
                peak: replicas,
                idle: vec![0.0; Axis::STEPS],
                missed: vec![0.0; Axis::STEPS],
                ..Outcome::default()
            },
        }
    }

    /// Plays every call to its end, or returns `None` once over `max_missed` have found no server.
    /// Now and then it tells `progress` how many calls have arrived.
    pub fn play(mut self, max_missed: usize, mut progress: impl FnMut(usize)) -> Option<Outcome> {
        let mut events = 0_u64;
        while self.first_waiting < self.calls.len() {
            self.next_event();
            if self.arrived - self.outcome.at_once > max_missed {
                return None;
            }
            events += 1;
            if events.is_multiple_of(1 << 14) {
                progress(self.arrived);
            }
        }
        Some(self.outcome)
    }

    /// Events of one instant happen in the order of the branches.
    fn next_event(&mut self) {
        let [ready, end, give_up, arrival] = self.coming();
        let now = (ready.min(end).min(give_up).min(arrival)).min(self.next_review);
        self.advance(now);
        if now == ready {
            self.starting.remove_oldest();
            self.ready += 1;
            self.serve_waiting();
        } else if now == end {
            if self.lobby.take_if(|lobby| lobby.ends == now).is_none() {
                self.full.pop();
            }
            self.reconcile();
        } else if now == give_up {
            self.first_waiting += 1;
            self.outcome.gave_up += 1;
        } else if now == self.next_review {
            self.review();
        } else {
            self.arrive();
        }
    }

    /// When the next server is Ready, match ends, call gives up and call arrives.
    fn coming(&self) -> [Millis; 4] {
        let full = self.full.peek().map_or(NEVER, |end| end.0);
        let waiting = &self.calls[self.first_waiting..self.arrived];
        [
            self.starting.next_ready().unwrap_or(NEVER),
            full.min(self.lobby.as_ref().map_or(NEVER, |lobby| lobby.ends)),
            waiting.first().map_or(NEVER, |call| call.at + self.wait),
            self.calls.get(self.arrived).map_or(NEVER, |call| call.at),
        ]
    }

    /// Moves the clock, and adds up the idle servers' time until the last call.
    fn advance(&mut self, to: Millis) {
        if self.arrived < self.calls.len() {
            let idle = f64::from(self.ready + self.starting.count());
            while self.step.1 <= to {
                let (step, end) = self.step;
                self.outcome.idle[step] += idle * (end - self.now) as f64;
                (self.now, self.step) = (end, (step + 1, self.axis.end_of(step + 1)));
            }
            self.outcome.idle[self.step.0] += idle * (to - self.now) as f64;
        }
        self.now = to;
    }

    fn arrive(&mut self) {
        let at_once = self.seat(self.calls[self.arrived]);
        self.arrived += 1;
        if at_once {
            self.first_waiting += 1;
            self.outcome.at_once += 1;
        } else {
            self.outcome.missed[self.step.0] += 1.0;
            self.outcome.found_empty += usize::from(self.size() == 0 && self.outcome.matches > 0);
        }
        if let Autoscaler::Webhook(rule) = &mut self.autoscaler {
            rule.call(seconds(self.now - self.calls[0].at), at_once);
        }
    }

    /// It runs whenever a server becomes Ready, so a new call never finds a seat while others wait.
    fn serve_waiting(&mut self) {
        while self.first_waiting < self.arrived && self.seat(self.calls[self.first_waiting]) {
            (self.outcome.waits).push(self.now - self.calls[self.first_waiting].at);
            self.first_waiting += 1;
        }
    }

    fn seat(&mut self, call: Call) -> bool {
        let mut lobby = match self.lobby.take() {
            Some(lobby) => lobby,
            None if self.ready == 0 => return false,
            None => {
                self.ready -= 1;
                self.outcome.matches += 1;
                Lobby {
                    free_seats: self.settings.seats.unwrap_or(1),
                    ends: self.now,
                }
            }
        };
        lobby.free_seats -= 1;
        lobby.ends = lobby.ends.max(self.now + call.duration);
        match lobby.free_seats {
            0 => self.full.push(Reverse(lobby.ends)),
            _ => self.lobby = Some(lobby),
        }
        true
    }

    fn allocated(&self) -> u32 {
        self.full.len() as u32 + u32::from(self.lobby.is_some())
    }

    fn size(&self) -> u32 {
        self.allocated() + self.ready + self.starting.count()
    }

    fn review(&mut self) {
        let status = Status {
            replicas: self.size(),
            ready_replicas: self.ready,
            allocated_replicas: self.allocated(),
            allocations: self.outcome.matches,
            ..Status::default()
        };
        self.replicas = match &mut self.autoscaler {
            Autoscaler::Webhook(rule) => {
                let waiting = (self.arrived - self.first_waiting) as u32;
                rule.review(seconds(self.now - self.calls[0].at), status, waiting)
            }
            Autoscaler::Buffer(size) => {
                (status.allocated_replicas + *size).clamp(self.settings.min, self.settings.limit())
            }
        };
        self.reconcile();

        let sync = millis(self.settings.sync);
        self.next_review += sync;
        // The Buffer policy repeats its answer until something happens, so those reviews are skipped.
        if let Autoscaler::Buffer(_) = self.autoscaler {
            let next_event = self.coming().into_iter().fold(NEVER, Millis::min);
            self.next_review += (next_event - self.next_review).max(0) / sync * sync;
        }
    }

    /// Brings the fleet to `replicas` servers, as far as it can without deleting an Allocated one.
    fn reconcile(&mut self) {
        let size = self.size();
        for _ in size..self.replicas {
            self.starting.start(self.now + self.startup);
        }
        self.outcome.peak = self.outcome.peak.max(self.replicas);

        let excess = size.saturating_sub(self.replicas);
        match self.settings.scheduling {
            Scheduling::Packed => {
                let starting = excess.min(self.starting.count());
                (0..starting).for_each(|_| self.starting.remove_first_by_name());
                self.ready = self.ready.saturating_sub(excess - starting);
            }
            // The oldest go first, and every Ready server is older than every starting one.
            Scheduling::Distributed => {
                let ready = excess.min(self.ready);
                self.ready -= ready;
                let starting = (excess - ready).min(self.starting.count());
                (0..starting).for_each(|_| self.starting.remove_oldest());
            }
        }
    }
}
