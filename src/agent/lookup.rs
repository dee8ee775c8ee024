//! Finds a stamped server, and writes nothing.

use std::sync::Arc;

use allocgate_api::{Failure, RECEIPTS_ANNOTATION, SHARE_LABEL, Stamp, pb};
use allocgate_model::{GameServer, State};
use futures_util::future::try_join_all;
use tokio::time::timeout;

use crate::{
    Agent, CALL_TIME, NO_ANSWER, Stored,
    receipts::{Receipt, Receipts},
    request::{Lookup, Wanted},
};

impl Agent {
    pub(crate) async fn look_up(
        self: &Arc<Self>,
        Lookup { namespace, wanted }: Lookup,
    ) -> Result<pb::AllocationResponse, Failure> {
        self.view.check_current(&namespace)?;
        if let Some(found) = self.locate(&namespace, &wanted).await? {
            return Ok(answer(&found.server));
        }
        // Only the stamp of a backfill or a join tells its time, and only those land on busy servers.
        let shared = wanted.iter().filter(|it| it.label.starts_with(SHARE_LABEL));
        let mut made_at = shared.filter_map(|it| it.stamp.parse().ok().map(Stamp::made_at));
        if made_at.any(|time| self.view.may_lack_receipts_from(&namespace, time)) {
            return Err(Failure::busy(
                "a busy server no longer has its receipts from the time of this attempt, so it may have happened",
            ));
        }
        Err(Failure::NoServer)
    }

    /// The server of the first stamp that has one, as the API server has it now.
    pub(crate) async fn locate(
        self: &Arc<Self>,
        namespace: &str,
        wanted: &[Wanted],
    ) -> Result<Option<Arc<Stored>>, Failure> {
        let located = timeout(CALL_TIME, self.search(namespace, wanted)).await;
        located.unwrap_or_else(|_| Err(cannot_read(NO_ANSWER.into())))
    }

    async fn search(
        self: &Arc<Self>,
        namespace: &str,
        wanted: &[Wanted],
    ) -> Result<Option<Arc<Stored>>, Failure> {
        for each in wanted {
            self.running.until_ended(Receipt::of(&each.stamp)).await;
        }
        if let Some(found) = self.prove(namespace, &wanted[0]).await? {
            return Ok(Some(found));
        }
        if wanted.iter().all(|each| self.view.saw_end(each)) {
            return Ok(None);
        }
        self.catch_up(namespace).await?;
        // A caller who is told that a match has ended will not ask again, so a match that the view
        // has never had is also looked for in the API server. The search for an attempt needs no
        // such proof: its write could still land, so the gateway repeats that lookup anyway.
        let is_unknown = |each: &&Wanted| {
            each.is_match() && !self.view.saw_end(each) && self.view.find(namespace, each).is_none()
        };
        let reads = wanted.iter().filter(is_unknown);
        let reads = reads.map(|each| self.read_match(namespace, &each.stamp));
        try_join_all(reads).await.map_err(cannot_read)?;
        for each in wanted {
            if let Some(found) = self.prove(namespace, each).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Reads the server that the view has for this stamp, if it has one.
    async fn prove(
        &self,
        namespace: &str,
        wanted: &Wanted,
    ) -> Result<Option<Arc<Stored>>, Failure> {
        let Some(known) = self.view.find(namespace, wanted) else {
            return Ok(None);
        };
        let now = self.read(&known).await.map_err(cannot_read)?;
        Ok(now.filter(|stored| has_stamp(&stored.server, wanted)))
    }
}

/// An attempt's label may have been overwritten, so its receipt counts too.
pub fn has_stamp(server: &GameServer, wanted: &Wanted) -> bool {
    let has_receipt =
        || !wanted.is_match() && Receipts::on(server).contains(Receipt::of(&wanted.stamp));
    server.state == State::Allocated
        && (server.label(&wanted.label) == Some(&wanted.stamp) || has_receipt())
}

/// The server as a caller sees it.
pub fn answer(server: &GameServer) -> pb::AllocationResponse {
    let mut answer = server.to_answer();
    if let Some(metadata) = &mut answer.metadata {
        metadata.annotations.remove(RECEIPTS_ANNOTATION);
    }
    answer
}

fn cannot_read(why: String) -> Failure {
    Failure::busy(format!("the GameServer could not be read: {why}"))
}
