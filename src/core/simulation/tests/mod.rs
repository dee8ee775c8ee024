mod agents;
mod crowds;
mod edits;
mod failed_writes;
mod failover;
mod in_doubt;
mod keys_and_lookups;
mod random;
mod returning;
mod waiting;

use super::Caller;

fn within(deadline: u64) -> Caller {
    Caller {
        deadline,
        ..Caller::default()
    }
}

fn waits(wait: u64) -> Caller {
    Caller {
        wait: Some(wait),
        ..within(wait.max(30_000))
    }
}
