//! How many of the calls that may share a server do share one.
//!
//! At first that is taken from the servers' capacity. But many games start a match before its lobby
//! is full. So if calls miss, what is seen takes over. If they do not, lobbies may only be short of
//! players for now, and the capacity still says what a crowd would need.

use serde::{Deserialize, Serialize};

use super::{Seconds, sharing::Fit};

/// Where nothing tells how many calls share a server, it is taken to be this many at first.
const ASSUMED_SEATS: f64 = 10.0;
/// A capacity counts as much as seeing this many servers filled, at first.
const CAPACITY_WEIGHT: f64 = 10.0;
/// That weight fades as about this many lobbies open after a miss.
const CAPACITY_MEMORY: f64 = 2.5;
/// Lobbies that open within this time count as one for that. They may be a crowd that Agones's
/// allocator has spread out, and can still fill up.
const ONE_OPENING: Seconds = 5.0;
/// How full the servers get is measured over about this many of them.
const MEMORY: f64 = 20.0;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Seats {
    /// Fading sums of the seats and of the servers that the served calls took.
    seats: f64,
    servers: f64,
    /// How many lobbies have opened after a miss.
    openings: f64,
    /// For how much longer a new lobby counts as one with the last.
    same_opening_for: Seconds,
    /// A call has missed since the last opening that was counted.
    has_missed: bool,
    /// The unused servers' capacity, and how many servers have been taken since it last changed.
    capacity: f64,
    servers_at_capacity: f64,
}

impl Seats {
    /// Notes that such calls have taken these `seats`, and `servers` new ones, in this `time`.
    pub fn note(&mut self, seats: f64, servers: f64, time: Seconds) {
        if self.seats + seats > 0.0 {
            let fading = (-servers / MEMORY).exp();
            self.seats = self.seats * fading + seats;
            self.servers = self.servers * fading + servers;
            self.same_opening_for -= time;
            if servers > 0.0 && self.same_opening_for <= 0.0 && self.has_missed {
                self.openings += servers.min((time / ONE_OPENING).max(1.0));
                (self.same_opening_for, self.has_missed) = (ONE_OPENING, false);
            }
        }
    }

    /// Forgets what was seen if the Fleet has been given another capacity. A game that sets its own as it
    /// starts changes the figure all the time, so only one that held for most of the servers counts.
    pub fn note_capacity(&mut self, capacity: f64, servers: f64) {
        if capacity == self.capacity {
            self.servers_at_capacity += servers;
            return;
        }
        if self.servers_at_capacity > self.servers / 2.0 {
            *self = Self::default();
        }
        (self.capacity, self.servers_at_capacity) = (capacity, 0.0);
    }

    pub fn note_miss(&mut self) {
        self.has_missed = true;
    }

    pub fn is_unmeasured(&self) -> bool {
        self.seats == 0.0
    }

    /// The part of a server that one call needs.
    pub fn servers_per_call(&self, fit: Option<Fit>) -> f64 {
        let (calls, seats, weight) = fit.map_or((ASSUMED_SEATS, 1.0, 1.0), |it| {
            (it.calls, it.seats, CAPACITY_WEIGHT)
        });
        let weight = weight * (-self.openings / CAPACITY_MEMORY).exp();
        let seen = (self.servers + weight) / (self.seats / seats + weight * calls);
        // As players leave, a server may serve far more calls than it holds. A crowd cannot count on that.
        let least = fit
            .filter(|it| !it.may_be_a_flag)
            .map_or(0.0, |it| 1.0 / it.calls);
        seen.clamp(least, 1.0)
    }
}
