//! Finds a stamped server, and writes nothing.

use std::sync::Arc;

use allocgate_api::{
    BEGAN_ANNOTATION, Failure, RECEIPTS_ANNOTATION, began_at, is_from_earlier_match, pb,
};
use allocgate_model::{GameServer, State};
use futures_util::future::try_join_all;
use tokio::time::timeout;

use crate::{
    Agent, CALL_TIME, NO_ANSWER, Stored,
    receipts::{Receipt, Receipts},
    request::{Lookup, WantedStamp},
};

impl Agent {
    pub(crate) async fn look_up(
        self: &Arc<Self>,
        Lookup { namespace, wanted }: Lookup,
    ) -> Result<pb::AllocationResponse, Failure> {
        self.view.check_current(&namespace)?;
        let found = timeout(CALL_TIME, self.locate_surely(&namespace, &wanted)).await;
        if let Some(found) = found.unwrap_or_else(|_| Err(cannot_read(NO_ANSWER.into())))? {
            return Ok(answer(&found.server));
        }
        // Only backfills and joins land on busy servers.
        let mut shared = wanted.iter().filter(|each| each.is_shared());
        if shared.any(|each| self.view.may_lack_receipt(&namespace, each)) {
            return Err(Failure::busy(
                "a busy server no longer has its receipts from the time of this attempt, so it may have happened",
            ));
        }
        Err(Failure::NoServer)
    }

    /// A caller who is told that a match has ended will not ask again, so that answer must not rest
    /// on the silence of a watch. The search for an attempt needs no such proof: its write could
    /// still land, so the gateway repeats that lookup anyway.
    async fn locate_surely(
        self: &Arc<Self>,
        namespace: &str,
        wanted: &[WantedStamp],
    ) -> Result<Option<Arc<Stored>>, Failure> {
        if let Some(found) = self.locate(namespace, wanted).await? {
            return Ok(Some(found));
        }
        let unproven = (wanted.iter())
            .filter(|each| each.is_match() && self.view.may_have_missed(namespace, each));
        let reads = unproven.map(|each| self.read_match(namespace, &each.stamp));
        if try_join_all(reads).await.map_err(cannot_read)?.is_empty() {
            return Ok(None);
        }
        self.prove_first(namespace, wanted).await
    }

    /// The server of the first stamp that has one in the view, as the API server has it now.
    pub(crate) async fn locate(
        self: &Arc<Self>,
        namespace: &str,
        wanted: &[WantedStamp],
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
        self.prove_first(namespace, wanted).await
    }

    async fn prove_first(
        &self,
        namespace: &str,
        wanted: &[WantedStamp],
    ) -> Result<Option<Arc<Stored>>, Failure> {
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
        wanted: &WantedStamp,
    ) -> Result<Option<Arc<Stored>>, Failure> {
        let Some(known) = self.view.find(namespace, wanted) else {
            return Ok(None);
        };
        let now = self.read(&known).await.map_err(cannot_read)?;
        Ok(now.filter(|stored| has_stamp(&stored.server, wanted)))
    }
}

/// An attempt's label may have been overwritten, so its receipt counts too.
pub fn has_stamp(server: &GameServer, wanted: &WantedStamp) -> bool {
    let has_receipt =
        || !wanted.is_match() && Receipts::on(server).contains(Receipt::of(&wanted.stamp));
    let is_outdated = || {
        let began = server.annotations.get(BEGAN_ANNOTATION);
        let began = began.and_then(|text| began_at(text.as_bytes()));
        wanted.is_shared() && is_from_earlier_match(wanted.sent_at, began)
    };
    let has_label = server.label(&wanted.label) == Some(&wanted.stamp) && !is_outdated();
    server.state == State::Allocated && (has_label || has_receipt())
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
