//! Single calls from the journal.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use allocgate_telemetry::{Group, JournalEntry};
use serde::Serialize;

use super::words::Moment;

#[derive(Serialize)]
pub struct RecentCall {
    pub at: Moment,
    /// How many calls ended the same way. The entry is the latest of them.
    pub count: usize,
    #[serde(flatten)]
    pub call: Arc<JournalEntry>,
}

/// The calls with one `x-request-id`.
#[derive(Serialize)]
pub struct Search {
    #[serde(skip)]
    pub id: String,
    pub recent_calls: Vec<RecentCall>,
}

impl RecentCall {
    pub fn new(Group { count, latest }: Group, now: SystemTime) -> Self {
        Self {
            at: Moment::new(latest.at, now),
            count,
            call: latest,
        }
    }
}

/// The clusters that, in the last minute, served calls which had tried `cluster` first.
pub fn moved_from(cluster: &str, calls: &[RecentCall]) -> BTreeSet<String> {
    let left = calls.iter().filter(|recent| {
        let mut attempts = recent.call.attempts.iter();
        recent.at.seconds_ago < 60 && attempts.any(|attempt| attempt.cluster == cluster)
    });
    left.filter_map(|recent| recent.call.cluster.clone())
        .filter(|served_by| served_by != cluster)
        .collect()
}
