//! What a selector needs of a Ready server's lists and counters, and whether a fleet's servers have it.

use allocgate_api::pb;
use serde::{Deserialize, Serialize};

use super::{review::Report, sharing::Room};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Needs(Vec<Need>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Need {
    room: Room,
    least: i64,
    /// As in Agones, zero is no maximum.
    most: i64,
}

impl Needs {
    pub fn of(selector: &pb::GameServerSelector) -> Self {
        let need = |room, least, most| Need { room, least, most };
        let lists = (selector.lists.iter())
            .map(|(name, it)| need(Room::list(name), it.min_available, it.max_available));
        let counters = selector.counters.iter().flat_map(|(name, it)| {
            [
                need(Room::counter(name), it.min_available, it.max_available),
                need(Room::countdown(name), it.min_count, it.max_count),
            ]
        });
        Self(lists.chain(counters).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A fleet whose Ready servers have not been seen yet may meet any.
    pub fn may_be_met_by(&self, fleet: &Report) -> bool {
        fleet.free_when_ready.as_ref().is_none_or(|free| {
            self.0.iter().all(|Need { room, least, most }| {
                (free.get(room)).is_some_and(|free| free >= least && (*most == 0 || free <= most))
            })
        })
    }
}
