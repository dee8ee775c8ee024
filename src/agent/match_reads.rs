//! Asks the API server for the servers of matches that the view does not have.
//!
//! The API server may have to go through every GameServer for such a list. So a namespace has one
//! round of lists at a time, and the matches that are asked for meanwhile share the next round.

use std::{collections::hash_map::Entry, sync::Arc};

use foldhash::HashMap;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use crate::{Agent, NO_ANSWER, REQUEST_TIME};

/// This many stamps make a URL of about 7 KB.
const MATCHES_IN_A_LIST: usize = 200;
const LISTS_IN_A_ROUND: usize = 4;

type Waiting = (String, oneshot::Sender<Result<(), String>>);

/// By namespace. An entry exists while a task is reading for that namespace.
#[derive(Default)]
pub struct MatchReads(Mutex<HashMap<String, Vec<Waiting>>>);

impl Agent {
    /// Afterwards the view has this match's server, if there is one.
    pub(crate) async fn read_match(
        self: &Arc<Self>,
        namespace: &str,
        stamp: &str,
    ) -> Result<(), String> {
        let (tell, told) = oneshot::channel();
        match self.match_reads.0.lock().entry(namespace.into()) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push((stamp.into(), tell)),
            Entry::Vacant(place) => {
                place.insert(vec![(stamp.into(), tell)]);
                self.tasks
                    .spawn(self.clone().read_matches(namespace.into()));
            }
        }
        told.await.unwrap_or_else(|_| Err(NO_ANSWER.into()))
    }

    /// Ends when nobody is waiting.
    async fn read_matches(self: Arc<Self>, namespace: String) {
        while let Some(round) = self.match_reads.next_round(&namespace) {
            let stamps = Vec::from_iter(round.iter().map(|(stamp, _)| stamp.as_str()));
            let lists = (stamps.chunks(MATCHES_IN_A_LIST))
                .map(|some| self.api.in_matches(&namespace, some));
            let found = timeout(REQUEST_TIME, try_join_all(lists)).await;
            let result = found.unwrap_or(Err(NO_ANSWER.into())).map(|lists| {
                (lists.into_iter().flatten()).for_each(|stored| self.view.learn(Arc::new(stored)))
            });
            for (_, tell) in round {
                let _ = tell.send(result.clone());
            }
        }
    }
}

impl MatchReads {
    fn next_round(&self, namespace: &str) -> Option<Vec<Waiting>> {
        let mut all = self.0.lock();
        let waiting = all.get_mut(namespace)?;
        waiting.retain(|(_, tell)| !tell.is_closed());
        if waiting.is_empty() {
            all.remove(namespace);
            return None;
        }
        let count = waiting.len().min(MATCHES_IN_A_LIST * LISTS_IN_A_ROUND);
        Some(waiting.drain(..count).collect())
    }
}
