//! The fleets that scale through the gateway, with those that are short first.

use std::cmp::Reverse;

use allocgate_scaling::{Capacity, FleetCapacity, FleetState};

use super::words::{Tone, counted};

pub fn rows(Capacity { mut fleets, .. }: Capacity) -> Vec<FleetCapacity> {
    fleets.sort_by_key(|fleet| (fleet.tone(), Reverse((fleet.unmet, fleet.waiting))));
    fleets
}

/// How the page describes a fleet.
pub trait FleetWords {
    /// A sentence, if calls want servers that the fleet does not have.
    fn shortage(&self) -> Option<String>;
    fn tone(&self) -> Tone;
    fn state_words(&self) -> &'static str;
}

impl FleetWords for FleetCapacity {
    fn shortage(&self) -> Option<String> {
        let waiting = counted(self.waiting as usize, "call is", "calls are");
        let unmet = counted(self.unmet as usize, "server", "servers");
        let lack = match (self.waiting, self.unmet) {
            (0, 0) => return None,
            (_, 0) => format!("{waiting} waiting"),
            (0, _) => format!("no fleet has room for {unmet} that will be needed"),
            _ => format!("{waiting} waiting, and no fleet has room for {unmet}"),
        };
        Some(format!(
            "{} in {} is short: {lack}.",
            self.fleet, self.cluster
        ))
    }

    fn tone(&self) -> Tone {
        match self.state {
            _ if self.unmet > 0 && self.waiting > 0 => Tone::Bad,
            _ if self.unmet > 0 || self.waiting > 0 => Tone::Warn,
            FleetState::Scaling | FleetState::AtMax => Tone::Good,
            FleetState::Drained => Tone::Idle,
            FleetState::NotReporting if self.max == 0 => Tone::Idle,
            FleetState::NotDelivering | FleetState::NotReporting | FleetState::Down => Tone::Warn,
        }
    }

    fn state_words(&self) -> &'static str {
        match self.state {
            FleetState::Scaling if self.target == 0 => "at zero",
            FleetState::Scaling if self.waiting > 0 => "starting servers",
            FleetState::Scaling => "following demand",
            FleetState::AtMax => "at its maximum",
            FleetState::NotDelivering => "not delivering servers",
            FleetState::NotReporting => "stopped reporting",
            FleetState::Down => "cluster down",
            FleetState::Drained => "drained",
        }
    }
}
