//! Takes the TTL off the records that release 0.1 writes, which a `volatile-*` policy would evict.
//!
//! This is the migration of those stored records, so it must stay for as long as a Redis that 0.1 has
//! written to can be upgraded. Without it, an evicted key would give its retry a second server.
//!
//! The old replicas may write at any point of a rollout, so one pass is not enough. A key that has just
//! been answered falls due last of all, so a short pass over the end of the index finds it. Whole
//! passes find the rest, such as the keys of a replica with a shorter `--idempotency-ttl`.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::link::Link;
use super::redis::keys;
use super::{StoreError, Sweep, Table};

/// The passes end this long after the start, or after the last TTL that they found.
const LONGEST_ROLLOUT: Duration = Duration::from_secs(24 * 3600);
const PAUSE: Duration = Duration::from_millis(500);
/// A whole pass is followed by a rest this many times as long, which bounds its share of Redis's
/// time however many records there are.
const REST: u32 = 100;
/// The rest is shorter after a pass that found a TTL, since more are then likely to come.
const SHORT_REST: u32 = 5;
const BEFORE_ALL: f64 = -1.0;

pub async fn remove(link: &Link) {
    let mut tables = [Table::Keys, Table::Recoveries].map(|table| Passes {
        table,
        next_whole: Instant::now(),
        latest_due: BEFORE_ALL,
    });
    let mut last_found = Instant::now();
    while last_found.elapsed() < LONGEST_ROLLOUT {
        for table in &mut tables {
            // A pass that failed may have missed some.
            if table.pass(link).await != Ok(0) {
                last_found = Instant::now();
            }
        }
        sleep(PAUSE).await;
    }
}

struct Passes {
    table: Table,
    next_whole: Instant,
    /// The latest due time that the last pass saw, in milliseconds.
    latest_due: f64,
}

impl Passes {
    /// Returns how many records had a TTL.
    async fn pass(&mut self, link: &Link) -> Result<usize, StoreError> {
        let (index, began) = (keys(self.table, []), Instant::now());
        let is_whole = began >= self.next_whole;
        // More records may have come in the last pass's final millisecond.
        let mut after = if is_whole {
            BEFORE_ALL
        } else {
            self.latest_due - 1.0
        };
        let mut count = 0;
        loop {
            let page = link.query("page", &index, (after, Sweep::PAGE));
            let (last, ids): (f64, Vec<String>) = page.await?;
            if !ids.is_empty() {
                let keys = keys(self.table, ids.iter().map(String::as_str));
                count += link.query::<usize>("persist", &keys, "").await?;
            }
            after = last;
            if ids.len() < Sweep::PAGE {
                break;
            }
        }
        self.latest_due = after;
        if is_whole {
            let rest = if count > 0 { SHORT_REST } else { REST };
            self.next_whole = Instant::now() + began.elapsed() * rest;
        }
        Ok(count)
    }
}
