//! Single calls from the journal.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use allocgate_telemetry::{Group, JournalEntry};
use serde::Serialize;

use super::words::Moment;

#[derive(Serialize)]
pub struct RecentCall {
    /// The id of its row, by which the page keeps that row in its place.
    #[serde(skip)]
    pub row: String,
    pub at: Moment,
    /// How many calls ended the same way. The entry is the latest of them.
    pub count: usize,
    /// Only in the result of a search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    #[serde(flatten)]
    pub call: Arc<JournalEntry>,
}

impl RecentCall {
    pub fn new(group: Group, now: SystemTime) -> Self {
        Self {
            row: format!("call-{}", group.number),
            at: Moment::new(group.latest.at, now),
            count: group.count,
            replica: None,
            call: group.latest,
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
