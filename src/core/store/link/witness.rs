//! Tells a restart of a durable Redis, which loses nothing, from a return to older data.
//!
//! Redis cannot tell them apart, because a copy of its disk looks just like the disk after a crash.
//! The replicas can. Redis counts its writes, and each replica remembers the last count that it
//! was told and sends it with every operation. After a restart, `witness.lua` trusts the earlier
//! records if some replica saw the last run and none saw more than is there.
//!
//! A Redis that is not durable can lose a write that only one replica saw, in a failure that takes
//! that replica too. So this is not used for it.

use std::sync::Arc;

use parking_lot::Mutex;

pub const KEY: &str = "allocgate:history";

/// The latest state of Redis that this replica knows of. `run` is empty until it knows one.
#[derive(Clone, Default, PartialEq)]
pub struct Seen {
    pub run: Arc<str>,
    pub writes: u64,
}

#[derive(Default)]
pub struct Witness(Mutex<Seen>);

impl Witness {
    pub fn wrap(script: &str) -> String {
        let witness = include_str!("witness.lua");
        format!("local function operate(KEYS, ARGV)\n{script}\nend\n{witness}")
    }

    pub fn seen(&self) -> Seen {
        self.0.lock().clone()
    }

    /// Takes note of the answer to an operation that was sent with `told`. Answers can be read out
    /// of order, so an earlier run is forgotten only once Redis has been told all of it.
    pub fn observe(&self, told: &Seen, answer: Seen) {
        let mut seen = self.0.lock();
        if seen.run == answer.run {
            seen.writes = seen.writes.max(answer.writes);
        } else if *seen == *told {
            *seen = answer;
        }
    }
}
